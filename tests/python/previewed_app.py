"""A web app for the tests of previews. It runs in a sandbox, and needs the package websockets there."""

import hashlib
import http.server
import json
import threading

from websockets.sync.server import serve

PAGE = b"""<!doctype html><script src="/assets/app.js"></script><h1>The app</h1>"""
turns = threading.Semaphore(0)
paths = []


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        paths.append(self.path)
        if self.path == "/":
            self.answer(PAGE, Content_Type="text/html")
        elif self.path == "/assets/app.js":
            self.answer(b"window.loaded = true", Content_Type="text/javascript")
        elif self.path.startswith("/login?"):
            cookie = f"user={self.path[7:]}; Domain=preview.test; Path=/"
            self.answer(b"", 302, Location="http://localhost:8000/seen", Set_Cookie=cookie)
        elif self.path == "/events":
            self.answer(b"data: first\n\n", Content_Type="text/event-stream")
            turns.acquire()
            self.wfile.write(b"data: second\n\n")
        else:
            self.answer(json.dumps({"paths": paths} | {k.lower(): v for k, v in self.headers.items()}).encode())

    def do_POST(self):
        if self.path == "/go-on":
            turns.release()
        self.answer(hashlib.md5(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest().encode())


def echo(peer):
    for message in peer:
        if message == "bye":
            peer.close(4000, "as asked")
        else:
            peer.send(message)


threading.Thread(target=serve(echo, "127.0.0.1", 8001, subprotocols=["hmr"], max_size=None).serve_forever).start()
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("ready", flush=True)
server.serve_forever()
