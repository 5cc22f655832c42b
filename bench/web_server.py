"""The server of the benchmark `network`, on the loopback. `GET /N` gives N bytes, and so does `PUT` after its body.

It makes its certificate in its folder, and then writes its plain port and its TLS port to the file `ports`.
"""

import http.server
import ssl
import subprocess
import threading
from pathlib import Path

PIECE = memoryview(b"x" * (1 << 20))


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        left = int(self.path[1:])
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % left)
        while left > 0:
            left -= self.wfile.write(PIECE[:left])

    def do_PUT(self) -> None:
        left = int(self.headers["Content-Length"])
        while left > 0 and (data := self.rfile.read(min(left, len(PIECE)))):
            left -= len(data)
        self.do_GET()


new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site -keyout key.pem -out cert.pem"
subprocess.run(["openssl", *new.split(), "-addext", "subjectAltName=DNS:site.test"], check=True, capture_output=True)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
plain, secure = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
secure.socket = tls.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
threading.Thread(target=plain.serve_forever).start()
Path("new").write_text(f"{plain.server_port} {secure.server_port}")
Path("new").rename("ports")
secure.serve_forever()
