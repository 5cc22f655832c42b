"""Puts the routes together."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from .. import __version__
from . import arrakis, metrics, view
from .answers import Json, Map, Refusal, error_response
from .cluster import checkpoints, node
from .e2b import (
    code,
    files,
    filesystem,
    lifetime,
    observing,
    processes,
    sandboxes,
    secrets,
    snapshots,
    templates,
    volumes,
)
from .e2b.unserved import why_unserved
from .guard import Guard
from .previews.server import PreviewServer, offer_previews
from .state import Gateway, Tenant

_SCHEMES = {
    "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    "bearer": {"type": "http", "scheme": "bearer"},
    "password": {"type": "http", "scheme": "basic", "description": "Any user, with the key as the password."},
}
_ERRORS: dict[int | str, Map] = {
    "default": {"description": "An error, with a `message` that says what to do. Under /v1 that is inside `error`."}
}

_own = APIRouter(tags=["gateway"])


@_own.get("/openapi.json")
async def describe(_caller: Tenant, request: Request) -> Map:
    """This description."""
    description: Map = request.app.openapi()
    description["components"]["securitySchemes"] = _SCHEMES
    return description | {"security": [{name: []} for name in _SCHEMES]}


async def _on_bad_fields(request: Request, error: Any) -> Response:
    faults = [f"{'.'.join(map(str, one['loc'][1:])) or 'the body'}: {one['msg']}" for one in error.errors()[:5]]
    return error_response(Refusal(400, "; ".join(faults)[:1000] + "; see /openapi.json"), request.scope["path"])


async def _on_no_route(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    if error.status_code in (404, 405):
        return error_response(why_unserved(request.method, path), path)
    return error_response(request.state.exchange.refusal or Refusal(error.status_code, error.detail), path)


def make_app(gateway: Gateway) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        duties = (lifetime.pause_when_due, observing.keep_measuring, offer_previews, checkpoints.tidy_store)
        chores = [asyncio.create_task(duty(gateway)) for duty in duties]
        yield
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        gateway.close()

    app = FastAPI(
        title="sandpool gateway",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        strict_content_type=False,  # no cookie opens anything here
        default_response_class=Json,
        responses=_ERRORS,
        lifespan=lifespan,
        exception_handlers={RequestValidationError: _on_bad_fields, HTTPException: _on_no_route},
    )
    e2b = (observing, sandboxes, snapshots, templates, secrets, volumes, processes, files, filesystem, code)
    for part in (*e2b, arrakis, metrics, view):
        app.include_router(part.router)
    for part in (node, checkpoints) if gateway.settings.cluster else ():
        app.include_router(part.router)
    app.include_router(_own)
    app.add_middleware(Guard, gateway)
    app.add_middleware(PreviewServer, gateway)
    return app
