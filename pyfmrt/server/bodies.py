"""Reads requests within the stated limits, which docs/reference/http.md lists."""

import json
import re
from collections.abc import AsyncIterator, Collection
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from pyfmrt import limits
from pyfmrt.errors import InputError, short_repr

MAX_BODY_BYTES = 8 << 20
MAX_MODEL_BYTES = 16 << 30
MAX_ITEMS = 20_000  # rows, candidates or events in one request

_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STRING = re.compile(rb'"[^"]*"')


async def pieces(request: Request, limit: int) -> AsyncIterator[bytes]:
    size, declared = 0, int(request.headers.get("content-length", 0))
    if declared <= limit:
        async for piece in request.stream():
            if (size := size + len(piece)) > limit:
                break
            yield piece
    if max(size, declared) > limit:
        raise HTTPException(413, f"the body is larger than {limit:,} bytes")


def _is_too_deep(body: bytes) -> bool:
    """From the brackets alone, which is far quicker than a walk over what they hold."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = _STRING.sub(b"", body.translate(_AS_BRACKETS, _NO_STRUCTURE).replace(b'""', b""))
    for _ in range(limits.MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def checked_object(value: Any, what: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object, not {short_repr(value)}")
    for name in required:
        if name not in value:
            raise InputError(f'{what} lacks "{name}"')
    for name in value:
        if name not in required and name not in optional:
            raise InputError(
                f"{what} has the key {short_repr(name)}, and takes only {', '.join([*required, *optional])}"
            )
    return value


async def json_object(request: Request, *required: str) -> dict[str, Any]:
    body = b"".join([piece async for piece in pieces(request, MAX_BODY_BYTES)])
    try:
        value = json.loads(body.decode("utf-8-sig"))
    except RecursionError:
        value = None
    except ValueError as error:
        raise InputError(f"the body is not JSON: {error}") from None
    if _is_too_deep(body):
        raise InputError(f"the body is nested more than {limits.MAX_NESTING} deep")
    return checked_object(value, "the body", required)


def items(body: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(listed := body[name], list):
        raise InputError(f'"{name}" must be a list, not {short_repr(listed)}')
    if len(listed) > MAX_ITEMS:
        raise HTTPException(413, f'"{name}" has {len(listed):,} items, and the limit is {MAX_ITEMS:,}')
    return listed
