"""Commands to the server, each sent once: a retry of XADD could add its entry twice."""

import time
from typing import Any

from pyfmrt.errors import InputError
from pyfmrt.runtime.events.redis.url import PASSWORD_VARIABLE, Url
from pyfmrt.util import extras

_TIMEOUT_SECONDS = 2.0
_PAUSE_SECONDS = 1.0  # after a timeout, so that a backlog does not wait that long for each of its commands

Command = tuple[str | bytes | int, ...]


class Client:
    """Raises OSError, and PermissionError for a wrong password. Any thread may use it."""

    def __init__(self, url: Url, name: str | None = None) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise InputError(extras.missing("redis", "A Redis stream")) from None
        tls: dict[str, Any] = {"connection_class": redis.SSLConnection, "ssl_check_hostname": True} if url.tls else {}
        self._url, self._errors, self._paused_until = url, redis.exceptions, 0.0
        self._pool: Any = redis.ConnectionPool(
            host=url.host,
            port=url.port,
            db=url.db,
            username=url.user,
            password=url.password,
            client_name=name,
            protocol=2,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            **tls,
        )

    def run(self, *commands: Command) -> list[Any]:
        """In one round trip. Not in a transaction, which a server at its `maxmemory` refuses."""
        if time.monotonic() < self._paused_until:
            raise OSError(f"{self._url}: it does not answer")
        try:
            return self._exchange(commands)
        except self._errors.TimeoutError:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            failure = OSError(f"{self._url}: it does not answer")
        except self._errors.AuthenticationError:
            failure = PermissionError(
                f"{self._url}: the password is wrong or missing. It is never stored, so give it at each start, "
                f"in the URL or as {PASSWORD_VARIABLE}"
            )
        except (self._errors.RedisError, OSError) as error:  # the reply to an unknown AUTH repeats its arguments
            failure = OSError(f"{self._url}: {str(error).partition(', with args')[0]}")
        raise failure  # out here, so that it does not carry the library's error along

    def _exchange(self, commands: tuple[Command, ...]) -> list[Any]:
        connection = self._pool.get_connection()
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            replies = []
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except self._errors.ResponseError as error:
                    replies.append(error)
        except BaseException:
            connection.disconnect()  # or the next commands would get these ones' replies
            raise
        finally:
            self._pool.release(connection)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def close(self) -> None:
        self._pool.disconnect()


def pairs(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))
