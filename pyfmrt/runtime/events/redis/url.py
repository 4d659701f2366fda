"""The URL of a stream. It may hold a password, so no message repeats any of it."""

import dataclasses
import os
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from pyfmrt.errors import InputError

PASSWORD_VARIABLE = "PYFMRT_REDIS_PASSWORD"  # for a URL that has none
_SCHEMES = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}  # whether it has TLS
_FORM = "give redis://user:password@host:port/db?stream=name, with / ? # @ and % in a password percent-encoded"


@dataclasses.dataclass(frozen=True)
class Url:
    host: str
    port: int
    db: int
    stream: str
    tls: bool
    user: str | None
    password: str | None = dataclasses.field(repr=False)

    def __str__(self) -> str:
        """Without the password."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        user = f"{quote(self.user, safe='')}:@" if self.user else ""
        return f"redis{'s' * self.tls}://{user}{host}:{self.port}/{self.db}?stream={quote(self.stream, safe=':')}"


def url_of(events: object) -> Url | None:
    """None for a folder. A URL that is mistyped, or has been through a Path, must not become a folder's name."""
    text = os.fsdecode(events) if isinstance(events, str | bytes | os.PathLike) else ""
    if not re.match(r"\s*[A-Za-z][\w+.-]+:/", text):
        return None
    try:
        parts = urlsplit(text.strip())
        port, query = parts.port, parse_qsl(parts.query, keep_blank_values=True, errors="strict")
        text.encode(), (parts.hostname or "").encode("idna")
    except ValueError:
        parts = None
    if parts is None or not parts.hostname or port == 0 or parts.fragment or "@" in parts.path + parts.query:
        raise InputError(f"the URL of the events has no clear host and port: {_FORM}")
    if parts.scheme not in _SCHEMES:
        raise InputError(f"events go through a folder, Redis or Valkey: {_FORM}")
    if not re.fullmatch(r"/?[0-9]{0,9}", parts.path):
        raise InputError(f"the path in the URL of the events is the number of a database: {_FORM}")
    if query and (len(query) > 1 or query[0][0] != "stream" or not query[0][1]):
        raise InputError(f"the URL of the events takes one option, the name of the stream: {_FORM}")
    user, password = (parts.username, parts.password) if parts.password is not None else (None, parts.username)
    return Url(
        parts.hostname,
        port or 6379,
        int(parts.path[1:] or 0),
        query[0][1] if query else "pyfmrt",
        _SCHEMES[parts.scheme],
        unquote(user) if user else None,
        unquote(password) if password else os.environ.get(PASSWORD_VARIABLE) or None,
    )
