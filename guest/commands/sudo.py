#!/usr/bin/python3 -IS
"""Has the agent run sudo as root, with this process's streams. guest/commands/sudo.h says why."""

import os
import signal
import socket
import sys

SUDO = "/usr/bin/sudo"

signal.signal(signal.SIGINT, signal.SIG_DFL)
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent:
    if os.geteuid() == 0 or agent.connect_ex("/run/sandpool/sudoer/socket"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(SUDO, sys.argv)
    # Fields that NUL separates: the folder, the variables, an empty one, and the command line.
    fields = [os.getcwd(), *map("=".join, os.environ.items()), "", SUDO, *sys.argv[1:]]
    request = os.memfd_create("sudo")
    os.write(request, os.fsencode("\0".join(fields)))
    socket.send_fds(agent, [b"?"], [0, 1, 2, request])
    answer = agent.recv(1)
    sys.exit(answer[0] if answer else "sudo: the sandbox did not run the command")
