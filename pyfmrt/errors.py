"""The errors that input can cause."""

import reprlib


class Error(Exception):
    """The base of every error that input can cause. A model that cannot grow raises one that is a MemoryError too."""


class InputError(Error, ValueError):
    """A row, label, option or data file was refused, and nothing was changed. It is also a ValueError."""


class ModelFileError(Error):
    """A model file, a feed or a state folder cannot be read or written."""


class PrivacyBudgetError(Error):
    """The step would spend more privacy than the model's budget allows."""


class GuardError(Error):
    """A new model scores the latest rows far worse than the one that it would replace. Nothing was changed."""


class CapacityError(Error, MemoryError):
    """The model cannot grow: memory has run out, or it holds as many ids as it can."""


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


def short_repr(value: object) -> str:
    """A user's value for a message: short, on one line, with control characters escaped."""
    try:
        return _short.repr(value).replace("\n", " ")
    except ValueError:  # an integer with more digits than Python will print
        return f"a huge {type(value).__name__}"
