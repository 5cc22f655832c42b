"""Stands in for the internet, in a network namespace of a test's own.

It serves its folder on ports 80 and 8080, hashes what is posted, and echoes datagrams on port 7. On ports 1000 to
1199 it answers a datagram with its source port, but only once a later one has said "now".
"""

import hashlib
import http.server
import select
import socket
import threading


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        digest = hashlib.md5(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + digest.encode())


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
    request_queue_size = 128


def answer_late(sockets: list[socket.socket]) -> None:
    askers = []
    while True:
        select.select(sockets, [], [])  # its one pass can miss a port that became ready before one that it finds
        ready = select.select(sockets, [], [])[0][0]  # lower ports first
        text, asker = ready.recvfrom(99)
        askers.append((ready, asker))
        while text == b"now" and askers:
            one, asker = askers.pop(0)
            one.sendto(b"%d" % asker[1], asker)


late = [socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) for _ in range(200)]
for port, one in enumerate(late, 1000):
    one.bind(("::", port))
threading.Thread(target=answer_late, args=(late,)).start()
for port in (80, 8080):
    threading.Thread(target=Server(("::", port), Handler).serve_forever).start()
echo = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
echo.bind(("", 7))
open("ready", "w").close()
while True:
    echo.sendto(*echo.recvfrom(65536))
