"""Stands in for the internet, in a network namespace of a test's own.

It serves its folder on ports 80 and 8080, hashes what is posted, and echoes datagrams on port 7.
"""

import hashlib
import http.server
import socket
import threading


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        digest = hashlib.md5(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + digest.encode())


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
    request_queue_size = 128


for port in (80, 8080):
    threading.Thread(target=Server(("::", port), Handler).serve_forever).start()
echo = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
echo.bind(("", 7))
open("ready", "w").close()
while True:
    echo.sendto(*echo.recvfrom(65536))
