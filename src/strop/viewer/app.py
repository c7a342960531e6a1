"""The viewer's web server, on loopback only. Its routes serve its own page, and may change in any release."""

import json
import re
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.staticfiles import StaticFiles

from strop.core.errors import RunError, UsageError
from strop.ipc.addresses import LOOPBACK, listen
from strop.run.comparison import Comparison, compare
from strop.storage.images import IMAGES, image_names
from strop.viewer.index import Count, Search, locate_matches, locate_trace, page
from strop.viewer.runs import Run, Runs
from strop.viewer.traces import as_csv, conversation

DEFAULT_PORT = 8860
PAGE_WAIT_SECONDS = 0.5
CHANGES_SHOWN = 100
FULL_INDEX_WAIT_SECONDS = 30

_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)  # a tunnel may change the port
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(runs: Runs) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={RunError: _unavailable, RequestValidationError: _invalid})
    app.middleware("http")(_guard)

    def named(run: str) -> Run:
        if found := runs.get(run):
            return found
        raise HTTPException(404, f'There is no run named "{run}".')

    @app.get("/api/runs")
    def list_runs() -> Response:
        return _json([{"name": name, **run.status()} for name, run in runs.find().items()])

    @app.get("/api/run")
    def details(run: Annotated[Run, Depends(named)]) -> Response:
        return _json(run.details())

    @app.get("/api/rollouts")
    def rollouts(run: Annotated[Run, Depends(named)], search: Annotated[Search, Query()]) -> Response:
        indexed = run.index.update(PAGE_WAIT_SECONDS)
        return _json(page(run.index, search) | {"indexed": indexed})

    @app.get("/api/rollouts.csv")
    def export(run: Annotated[Run, Depends(named)], search: Annotated[Search, Query()]) -> Response:
        if run.index.update(FULL_INDEX_WAIT_SECONDS) < 1:
            raise RunError("The run is still being indexed. Try again when that is done.")
        headers = {"Content-Disposition": 'attachment; filename="rollouts.csv"'}
        return StreamingResponse(
            as_csv(run.folder, locate_matches(run.index, search)), headers=headers, media_type="text/csv"
        )

    @app.get("/api/trace")
    def trace(*, file: str, line: Count, checksum: Count | None = None, run: str) -> Response:
        location = locate_trace((opened := named(run)).index, file, line, checksum, FULL_INDEX_WAIT_SECONDS)
        if location is None or not (found := conversation(opened.folder, location)):
            raise HTTPException(404, "This rollout is not in the run. A resume may have repeated its step.")
        return _json(found | {"run": run, "file": file})

    @app.get("/api/image")
    def image(run: Annotated[Run, Depends(named)], digest: str) -> Response:
        for name in image_names(digest):  # those are only raster formats, which cannot hold a script
            if data := run.folder.read(f"{IMAGES}/{name}"):
                return Response(data, media_type=f"image/{name.rpartition('.')[2]}")
        raise HTTPException(404, "The run has no such image.")

    @app.get("/api/compare")
    def compare_runs(a: Annotated[list[str], Query()], b: Annotated[list[str], Query()]) -> Response:
        try:
            found = compare(*([named(name).evaluated() for name in side] for side in (a, b)))
        except UsageError as error:
            raise HTTPException(400, str(error)) from None
        return _json({env: _shortened(comparison) for env, comparison in found.items()})

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _shortened(comparison: Comparison) -> dict[str, Any]:
    """Only the tasks that changed most are sent, with the counts of all."""
    gained, lost = comparison.gained, comparison.lost
    shown = replace(comparison, gained=gained[:CHANGES_SHOWN], lost=lost[:CHANGES_SHOWN], unchanged=[])
    return asdict(shown) | {"counts": {"gained": len(gained), "lost": len(lost)}}


async def _guard(request: Request, route: Callable[[Request], Awaitable[Response]]) -> Response:
    """Reject cross-site requests and DNS rebinding: any page that the user visits can send requests to loopback."""
    foreign = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    if not _HOST.fullmatch(request.headers.get("host", "")):
        response = _json({"detail": "The viewer answers only as localhost or 127.0.0.1."}, 403)
    elif foreign and request.scope["path"].startswith("/api/"):
        response = _json({"detail": "The viewer answers only its own page."}, 403)
    else:
        response = await route(request)
    response.headers.update(_HEADERS)
    return response


async def _unavailable(request: Request, error: RunError) -> Response:
    return _json({"detail": str(error)}, 503)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    return _json({"detail": " ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors())}, 400)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), status, media_type="application/json")


def serve(folders: Sequence[str], port: int | None) -> None:
    app = create_app(Runs(folders))
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=1)
    with _listen(port) as listening, suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{listening.getsockname()[1]}", flush=True)
        print("Open that address in a browser. Ctrl-C stops the viewer.", file=sys.stderr)
        uvicorn.Server(config).run([listening])


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(UsageError):
            return listen(LOOPBACK, DEFAULT_PORT)
    return listen(LOOPBACK, port or 0, "Choose another with --port, or leave that out.")
