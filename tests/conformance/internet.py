"""Stands in for the internet, in a network namespace of a test's own.

It serves its folder on ports 80 and 8080, hashes what is posted, and echoes datagrams on port 7. On ports 1000 to
1199 it answers a datagram with its source port, but only once a later one has said "now".

On port 8000, and with TLS on 443, it keeps connections open, repeats each request's credentials, and notes the request
in the file `seen`. On port 22 it speaks first, and then echoes.
"""

import hashlib
import http.server
import select
import socket
import socketserver
import ssl
import subprocess
import threading


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        digest = hashlib.md5(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + digest.encode())


class Repeater(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        said = f"{self.command} {self.headers['Host']}{self.path} {self.headers.get('Authorization', '-')}\n"
        with open("seen", "a") as seen:
            seen.write(said)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "https://shared.test/")
        self.send_header("Content-Length", len(said))
        self.end_headers()
        self.wfile.write(said.encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


class Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"SSH-2.0-server\r\n")
        while data := self.request.recv(99):
            if data == b"reset":
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
                return self.request.close()
            self.request.sendall(data)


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
new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=sites -keyout key.pem -out cert.pem"
names = "subjectAltName=DNS:site.test,DNS:shared.test,DNS:*.wild.test"
subprocess.run(["openssl", *new.split(), "-addext", names], check=True, capture_output=True)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
tls.set_ecdh_curve("secp384r1")  # no client's first guess, so each sends a second hello
secure = Server(("::", 443), Repeater)
secure.socket = tls.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
for server in (secure, Server(("::", 8000), Repeater), Server(("::", 22), Greeter)):
    threading.Thread(target=server.serve_forever).start()
open("seen", "w").close()
echo = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
echo.bind(("", 7))
open("ready", "w").close()
while True:
    echo.sendto(*echo.recvfrom(65536))
