"""What every request passes first: the token or the checks in its place, and the counters."""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import os
import re
import time
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyfmrt.server.board import ROUTES, Slot

_HOST = re.compile(r"(?:\[(.*)\]|([^:]*))(?::[0-9]*)?")
_TYPES = (b"application/json", b"application/octet-stream")  # no page can send these without the server's consent
_NUMBERS = {path: number for number, name in enumerate(ROUTES) for path in (f"/v1/{name}", f"/{name}")}


def token() -> bytes:
    return os.environb.get(b"PYFMRT_TOKEN", b"").strip()


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content, allow_nan=False, separators=(",", ":")), status, headers, "application/json")


class Gate:
    def __init__(self, app: ASGIApp, slot: Slot) -> None:
        self._app, self._slot, self._token, self._good_host = app, slot, token(), b"localhost"

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        if self._token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scope["path"] == "/healthz" or (
                hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer"
            ):
                return None
            return json_response({"error": "the bearer token is missing or wrong"}, 401, {"WWW-Authenticate": "Bearer"})
        if (host := headers.get(b"host", b"")) != self._good_host:
            if not (match := _HOST.fullmatch(host.decode("latin-1"))) or not is_loopback(match[1] or match[2] or ""):
                return json_response({"error": "without PYFMRT_TOKEN, the Host must be localhost or its address"}, 403)
            self._good_host = host
        declared = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        if scope["method"] in ("POST", "PUT") and declared not in _TYPES:
            return json_response(
                {"error": "the Content-Type must be application/json or application/octet-stream"}, 415
            )
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = _NUMBERS.get(scope["path"], len(ROUTES) - 1)
                self._slot.count(route, message["status"], time.perf_counter() - start)
            await send(message)

        try:
            await (self._refusal(scope) or self._app)(scope, receive, counting)
        except asyncio.CancelledError:  # by a shutdown that has waited long enough, which would answer 500
            with contextlib.suppress(RuntimeError):  # the answer had begun
                await json_response({"error": "the server is stopping"}, 503)(scope, receive, counting)
