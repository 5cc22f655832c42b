"""The web app of the example. It runs in the sandbox."""

import socket

import bottle  # type: ignore[import-not-found]


def hello() -> str:
    return f"Hello from {socket.gethostname()}\n"


bottle.route("/", callback=hello)
bottle.run(host="127.0.0.1", port=8000)
