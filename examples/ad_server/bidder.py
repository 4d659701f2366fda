"""A bidder, as an ASGI application. Each worker process makes one.

GET  /scores?site=sports    each ad's click probability
POST /bid?site=sports       picks an ad, and gives the id of the impression
POST /click?id=...          may reach any worker
GET  /stats                 of the worker that answers
"""

import asyncio
import json
import os
import random
import uuid
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import pyfmrt

Message = dict[str, Any]
Query = dict[str, str]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

ADS = ("boots", "flights", "pizza")
EXPLORATION = 0.2  # an ad that is never shown is never learned about


class Bidder:
    def __init__(self) -> None:
        folder = Path(os.environ["AD_SERVER_FOLDER"])
        self.replica = pyfmrt.Replica(folder / "feed", events=folder / "events", refresh_every=0.1)
        self.candidates = self.replica.prepare([{"ad": ad} for ad in ADS])
        self.routes = {
            "GET /scores": self.scores,
            "POST /bid": self.bid,
            "POST /click": self.click,
            "GET /stats": self.stats,
        }

    def _scores(self, context: Query) -> dict[str, float]:
        return dict(zip(ADS, self.replica.score_candidates(context, self.candidates).tolist(), strict=True))

    async def scores(self, context: Query) -> Message:
        return {"scores": self._scores(context)}

    async def bid(self, context: Query) -> Message:
        scores, impression_id = self._scores(context), uuid.uuid4().hex
        ad = random.choice(ADS) if random.random() < EXPLORATION else max(scores, key=scores.__getitem__)
        self.replica.impression(impression_id, {**context, "ad": ad})
        return {"id": impression_id, "ad": ad, "score": scores[ad]}

    async def click(self, query: Query) -> Message:
        self.replica.click(query.get("id", ""))
        return {}

    async def stats(self, _: Query) -> Message:
        return await asyncio.to_thread(self.replica.stats)  # it lists the feed's folder, so it may wait for the disk

    async def _answer(self, request: Message) -> tuple[HTTPStatus, Message]:
        route = self.routes.get(f"{request['method']} {request['path']}")
        if route is None:
            return HTTPStatus.NOT_FOUND, {"error": f"try {', '.join(self.routes)}"}
        try:
            return HTTPStatus.OK, await route(dict(parse_qsl(request["query_string"].decode(errors="replace"))))
        except pyfmrt.InputError as error:
            return HTTPStatus.BAD_REQUEST, {"error": str(error)}

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        self.replica.close()  # writes the last events
        await send({"type": "lifespan.shutdown.complete"})

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
        elif scope["type"] == "http":
            status, answer = await self._answer(scope)
            body = json.dumps({**answer, "worker": os.getpid()}).encode() + b"\n"
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": status.value, "headers": headers})
            await send({"type": "http.response.body", "body": body})
