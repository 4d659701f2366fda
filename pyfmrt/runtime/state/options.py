"""A Runtime's options, which its state folder remembers."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pyfmrt.errors import InputError, short_repr
from pyfmrt.runtime.wire import records
from pyfmrt.util import checks


class Remembered(enum.Enum):
    """The default of an option: what the state folder has, or for a new one what `Options` has."""

    REMEMBERED = enum.auto()

    def __repr__(self) -> str:
        return "<remembered>"


REMEMBERED = Remembered.REMEMBERED


class Options(NamedTuple):
    """Journalled, since a replay must use those that held at the time."""

    click_window: float = 600.0
    max_waiting: int = 16_000_000
    downsample: bool = True
    attribution_window: float | None = None
    label: str = "click"
    given: str | None = None
    events: str | None = None
    outcomes: str | None = None
    home: str | None = None  # the state folder's path when those two were given: a copy of it must not use them

    def changed(self, given: Mapping[str, Any], home: str) -> "Options":
        """For a state folder that has these."""
        for name in given.keys() & {"label", "given"}:
            if given[name] != getattr(self, name):
                raise InputError(
                    f"this state folder learns with {name}={getattr(self, name)!r}, not {given[name]!r}: "
                    "give another model a folder of its own"
                )
        kept = self if self.home == home else self._replace(events=None, outcomes=None)
        options = kept._replace(**given)
        return options._replace(home=home if options.events or options.outcomes else None)


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


def _seconds(name: str, value: Any) -> float:
    return checks.number(name, value, 0, records.MAX_SECONDS)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {short_repr(value)}")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "click_window": _seconds,
    "max_waiting": lambda name, value: checks.whole_number(name, value, 1, records.MAX_WAITING),
    "downsample": checks.flag,
    "attribution_window": _optional(lambda name, value: _seconds(name, value) or None),
    "label": records.checked_name,
    "given": _optional(records.checked_name),
    **dict.fromkeys(("events", "outcomes", "home"), _optional(_text)),
}


def checked(**options: Any) -> dict[str, Any]:
    """Those that were given."""
    return {name: _CHECKS[name](name, value) for name, value in options.items() if value is not REMEMBERED}
