"""The routes. docs/server/openapi.json describes them."""

import asyncio
import contextlib
import json
import math
import os
import tempfile
import time
from typing import Any

import numpy as np
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from pyfmrt.data.blocks import Floats
from pyfmrt.errors import Error, InputError, short_repr
from pyfmrt.runtime.events import json_event
from pyfmrt.server import bodies, metrics, retries
from pyfmrt.server.gate import Gate, json_response
from pyfmrt.server.worker import Worker

_EVENT_SECONDS = 5  # for the disk or the stream
_STATS_SECONDS = 2
_CHANGE_SECONDS = 3600
_FOLLOW_SECONDS = 10  # for the workers to take up the version of a change
_ABSENT_SECONDS = 3  # for a learner that is starting again


def _scored(scores: Floats, version: int) -> Response:
    if not np.isfinite(scores).all():
        raise InputError("a row's values are so large that its score overflows")
    return json_response({"scores": scores.tolist(), "version": version})


class _Routes:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._board, self._config = worker, worker.board, worker.config

    async def score(self, request: Request) -> Response:
        rows = bodies.items(await bodies.json_object(request, "rows"), "rows")
        model, version = self._worker.current
        return _scored(model.score_many(rows), version)

    async def auction(self, request: Request) -> Response:
        body = await bodies.json_object(request, "context", "candidates")
        model, version = self._worker.current
        return _scored(model.score_candidates(body["context"], bodies.items(body, "candidates")), version)

    async def explain(self, request: Request) -> Response:
        row = (await bodies.json_object(request, "row"))["row"]
        parts = await asyncio.to_thread(self._worker.current[0].explain, row)
        if not math.isfinite(parts["raw"]):
            raise InputError("the row's values are so large that its score overflows")
        pairs: dict[str, float] = {}
        for names, value in parts["pairs"].items():
            pairs[",".join(names)] = pairs.get(",".join(names), 0) + value
        return json_response({**parts, "pairs": pairs})

    async def events(self, request: Request) -> Response:
        given = bodies.items(await bodies.json_object(request, "events"), "events")
        if self._config.events is None:
            raise InputError("this server has nowhere to send events: start it with --state or --events")
        model, now, records = self._worker.current[0], time.time(), []
        for number, event in enumerate(given):
            try:
                records.append(json_event.record_of(event, model, now))
            except InputError as error:
                raise InputError(f"event {number}: {error}") from None
        with retries.identified(records, self._board) as events:
            with contextlib.suppress(asyncio.TimeoutError):
                if await asyncio.wait_for(self._worker.deliver(events), _EVENT_SECONDS):
                    self._worker.slot.record["accepted"] += len(events)
                    return json_response({"accepted": len(events)})
            raise HTTPException(503, "the events cannot be kept now: send them again")

    async def _exchange(self, name: str, arguments: dict[str, Any]) -> Any:
        reader, writer = await asyncio.open_unix_connection(self._config.learner_address)
        with contextlib.closing(writer):
            writer.write(json.dumps([name, arguments]).encode() + b"\n")
            return json.loads(await reader.read())

    async def _ask_learner(self, name: str, seconds: float, **arguments: Any) -> dict[str, Any]:
        try:
            status, answer = await asyncio.wait_for(self._exchange(name, arguments), seconds)
        except (OSError, ValueError, asyncio.TimeoutError):
            raise HTTPException(503, "the learner did not answer") from None
        if status != 200:
            raise HTTPException(status, answer["error"])
        return dict(answer)

    def _check_learns(self) -> None:
        if self._config.state is None:
            raise InputError("this server has no learner: ask the one that was started with --state")

    async def _change(self, name: str, **arguments: Any) -> Response:
        """Answers once every worker serves the new version."""
        self._check_learns()
        deadline = time.monotonic() + _ABSENT_SECONDS
        while not self._board.learner["heartbeat"]:
            if time.monotonic() > deadline:
                raise HTTPException(503, "the learner is starting")
            await asyncio.sleep(0.02)
        answer, deadline = await self._ask_learner(name, _CHANGE_SECONDS, **arguments), time.monotonic()
        while (self._board.up()["version"] < answer["version"]).any() and time.monotonic() < deadline + _FOLLOW_SECONDS:
            await asyncio.sleep(0.02)
        return json_response(answer)

    async def forget(self, request: Request) -> Response:
        return await self._change("forget", **await bodies.json_object(request, "field", "token"))

    async def rollback(self, request: Request) -> Response:
        return await self._change("rollback", **await bodies.json_object(request, "version"))

    async def model(self, request: Request) -> Response:
        self._check_learns()
        query = bodies.checked_object(dict(request.query_params), "the query", (), ("since", "force"))
        try:
            since = float(query["since"]) if "since" in query else None
            force = {"true": True, "false": False}[query.get("force", "false")]
        except (ValueError, KeyError):
            raise InputError(f"since is a time in seconds, and force is true or false: {short_repr(query)}") from None
        try:
            # By this name, the Runtime removes it if this process is killed.
            with tempfile.NamedTemporaryFile(prefix=".pyfmrt-", suffix=".tmp", dir=self._config.state) as file:
                async for piece in bodies.pieces(request, bodies.MAX_MODEL_BYTES):
                    await asyncio.to_thread(file.write, piece)
                file.flush()
                return await self._change("model", path=os.path.abspath(file.name), since=since, force=force)
        except OSError as error:
            raise HTTPException(503, f"the model cannot be stored: {error.strerror}") from None

    async def healthz(self, _: Request) -> Response:
        up, learns = self._board.up(), self._config.state is not None
        health = {"workers": len(self._board.workers), "workers_up": len(up)}
        health |= {"learner_up": bool(self._board.learner["heartbeat"])} if learns else {}
        if not len(up) or not up["version"].all():
            return json_response({"error": "no version has been read from the feed yet", **health}, 503)
        is_whole = len(up) == len(self._board.workers) and health.get("learner_up", True)
        return json_response(
            {"status": "ok" if is_whole else "degraded", "version": int(up["version"].min()), **health}
        )

    async def _stats(self) -> dict[str, Any]:
        learner = None
        if self._board.learner["heartbeat"]:
            with contextlib.suppress(HTTPException):
                learner = await self._ask_learner("stats", _STATS_SECONDS)
        own = await asyncio.to_thread(self._worker.stats)
        return metrics.server_stats(self._board, own, learner, self._config.state is not None)

    async def stats(self, _: Request) -> Response:
        return json_response(await self._stats())

    async def metrics(self, _: Request) -> Response:
        text = metrics.prometheus_text(self._board, await self._stats())
        return Response(text, media_type="text/plain; version=0.0.4")


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    return json_response({"error": str(error) or type(error).__name__}, 503 if isinstance(error, MemoryError) else 400)


METHODS = {
    **dict.fromkeys(("/v1/auction", "/v1/score", "/v1/events", "/v1/explain", "/v1/forget", "/v1/rollback"), "POST"),
    "/v1/model": "PUT",
    **dict.fromkeys(("/healthz", "/v1/stats", "/metrics"), "GET"),
}


def application(worker: Worker) -> Gate:
    calls = _Routes(worker)
    routes = [Route(path, getattr(calls, path.split("/")[-1]), methods=[method]) for path, method in METHODS.items()]
    refused = dict.fromkeys((HTTPException, Error, MemoryError, ClientDisconnect), _refusal)
    app = Starlette(routes=routes, exception_handlers=refused, lifespan=worker.lifespan)
    app.router.redirect_slashes = False
    return Gate(app, worker.slot)
