"""The command line of `sandpool-gateway`."""

from __future__ import annotations

import argparse
import logging
import os
import re
import resource
import socket
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from .. import Client, PermissionDenied, SandpoolError, Unavailable, __version__
from .._daemon import default_socket
from .._urls import is_loopback
from . import keys
from .previews.site import Site

if TYPE_CHECKING:
    from .cluster.store import Store

MOST_CONNECTIONS = 2048
DRAIN = 5


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d*) ?(?:([KMG])(?:i?B)?|B)?", text.strip(), re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it as 512KiB, 16MiB or 1GiB")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _rules(text: str) -> list[str]:
    return [] if text == "none" else [rule.strip() for rule in text.split(",")]


def _site(text: str) -> Site:
    try:
        return Site.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sandpool-gateway",
        description="Serves the APIs of E2B and Arrakis from a sandpool daemon, behind API keys.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option = parser.add_argument
    option("--version", action="version", version=__version__)
    option("--keys", type=Path, metavar="FILE", default=keys.default_file(), help="the file of API keys")
    option(
        "--socket", metavar="PATH", default=default_socket(), help="the daemon's, if not SANDPOOL_SOCKET or its default"
    )
    option("--host", default="127.0.0.1", help="the address to listen on")
    option("--port", type=int, default=7070, help="0 takes any that is free")
    option("--tls-cert", metavar="FILE", help="serve HTTPS with this certificate chain")
    option("--tls-key", metavar="FILE", help="its private key, if that is in another file")
    option("--internet", type=_rules, metavar="RULES", default="public", help="what sandboxes may reach, or none")
    option("--arrakis-template", metavar="NAME", default="default", help="what Arrakis's VMs start from")
    option("--max-body", type=_size, metavar="SIZE", default="16MiB", help="of a request")
    option("--max-upload", type=_size, metavar="SIZE", default="1GiB", help="of an upload to E2B's API or a preview")
    option("--preview-url", type=_site, metavar="URL", help="https://*.DOMAIN, if previews are not at *.localhost")
    option("--novnc", type=Path, metavar="DIR", default="/usr/share/novnc", help="where noVNC is")
    option("--cluster", action="store_true", help="serve the SDK's cluster client, and /ready without a key")
    option("--store", metavar="URL", help="https://HOST/BUCKET, where a cluster's nodes share checkpoints")
    key = parser.add_subparsers(metavar="[key]").add_parser("key", help="manage API keys instead of serving")
    actions = key.add_subparsers(dest="action", required=True)
    for name, about in (("add", "print a new key for a tenant"), ("rm", "revoke its key"), ("ls", "list the tenants")):
        action = actions.add_parser(name, help=about)
        action.add_argument("--keys", type=Path, metavar="FILE", default=argparse.SUPPRESS)
        if name != "ls":
            action.add_argument("tenant")
    return parser


def _check_daemon(path: str | None, tenant: str) -> None:
    with Client(path, tenant=tenant, patience=10) as client:
        try:
            client.sandboxes()
        except Unavailable as error:
            keys.log.warning("%s", error)
        except PermissionDenied:
            remedy = f"put `proxy_uids = [{os.geteuid()}]` in its configuration, and send it SIGHUP"
            sys.exit(f"sandpool-gateway: the daemon does not let this user act for tenants; {remedy}")


def _listen(options: argparse.Namespace) -> socket.socket:
    six = ":" in options.host
    try:
        listener = socket.create_server((options.host, options.port), family=socket.AF_INET6 if six else socket.AF_INET)
    except (OSError, OverflowError) as error:
        sys.exit(f"sandpool-gateway: cannot listen: {error}; choose another --host or --port")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


def _open_store(url: str) -> Store:
    try:
        from .cluster.store import Store

        return Store(url)
    except ImportError as error:
        sys.exit(f"sandpool-gateway: --store needs the package {error.name}; install sandpool with its extra [store]")
    except ValueError as error:
        sys.exit(f"sandpool-gateway: cannot use --store: {error}")


def _serve(options: argparse.Namespace) -> None:
    # Here, so that managing keys need not wait for them.
    import uvicorn

    from .app import make_app
    from .state import Gateway, Settings

    known = keys.Keys(options.keys)
    if not known.tenants():
        raise keys.KeysError(f"there are no keys in {options.keys}; make one with `sandpool-gateway key add NAME`")
    _check_daemon(options.socket, known.tenants()[0])
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    store = _open_store(options.store) if options.store else None
    given = {one.name: getattr(options, one.name) for one in fields(Settings) if one.name not in ("store", "previews")}
    listener = _listen(options)
    host, port = listener.getsockname()[:2]
    scheme = "https" if options.tls_cert else "http"
    previews = options.preview_url or Site.parse(f"{scheme}://*.localhost:{port}")
    settings = Settings(**given, store=store, previews=previews)
    config = uvicorn.Config(
        make_app(Gateway(settings, known)),
        log_config=None,
        log_level="warning",
        access_log=False,  # paths and queries hold tokens
        server_header=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=DRAIN,
        ws_max_size=1 << 20,
        ws_ping_interval=None,  # a pong would wait behind output that the client has not read; TCP finds dead peers
        ws_per_message_deflate=False,
        ssl_certfile=options.tls_cert,
        ssl_keyfile=options.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        sys.exit(f"sandpool-gateway: cannot use --tls-cert and --tls-key, which must be PEM files: {error}")
    if not options.tls_cert and not is_loopback(host):
        if options.cluster:
            sys.exit("sandpool-gateway: --cluster needs --tls-cert, unless it listens on the loopback")
        keys.log.warning("keys will cross the network in the clear; give --tls-cert")
    with suppress(Unavailable), Client(options.socket, patience=10) as client:  # so that previews work at once
        client.call("serve_previews", url=previews.origin_of("*"))
    print(f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    uvicorn.Server(config).run([listener])


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.tls_key and not options.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    if options.store and not options.cluster:
        parser.error("--store needs --cluster")
    logging.basicConfig(format="sandpool-gateway: %(message)s")
    try:
        match getattr(options, "action", None):
            case "add":
                print(keys.add(options.keys, options.tenant))
            case "rm":
                keys.remove(options.keys, options.tenant)
                keys.log.warning("its sandboxes and checkpoints stay; see `sandpool --tenant %s ls`", options.tenant)
            case "ls":
                print("".join(f"{tenant}\n" for tenant in keys.in_force(keys.read(options.keys))), end="")
            case _:
                _serve(options)
    except (keys.KeysError, SandpoolError, OSError) as error:
        sys.exit(f"sandpool-gateway: {error}")
    except KeyboardInterrupt:
        pass
