"""What the user tells the converter about a model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pyfmrt.errors import InputError, short_repr
from pyfmrt.optimizers import AdaGrad, Optimizer
from pyfmrt.schema import Field, named_field
from pyfmrt.settings import LINKS
from pyfmrt.util import checks, files

RATES = [rate.name for rate in dataclasses.fields(Optimizer)]
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Options:
    """None means not given. They are checked here, before a large file is read."""

    fields: Sequence[str] | None = None
    normalize: bool | None = None
    link: str | None = None
    clip: tuple[float, float] | None = None
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    per_weight: bool = False  # even if the file has no such sums
    config: files.PathArgument | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.fields is not None:
            if isinstance(self.fields, str | bytes) or not isinstance(self.fields, Sequence):
                raise InputError(f"fields must be a list of names, in order, not {short_repr(self.fields)}")
            self.id_fields()
        if self.normalize is not None:
            checks.flag("normalize", self.normalize)
        if self.link is not None:
            checks.choice("link", self.link, LINKS)
        AdaGrad(**self.rates, per_weight=self.per_weight)

    def id_fields(self) -> list[Field]:
        return [named_field(name, "id") for name in self.fields or ()]

    def refuse_all_but_fields(self) -> None:
        if self.rates or any(option is not None for option in (self.normalize, self.link, self.clip)):
            raise InputError("a pyfmrt model records its normalisation, link, clip and rates: leave those options out")


def recorded(name: str, value: _T, given: _T | None, advice: str = "") -> _T:
    """A setting that the file or its tool fixes. An option may repeat it, but not contradict it."""
    if given is not None and given != value:
        raise InputError(f"this model has {name} = {value}, not {given}: leave the option out{advice}")
    return value


def required(given: _T | None, name: str, advice: str) -> _T:
    """A setting that decides the scores, and that the file does not record."""
    if given is None:
        raise InputError(f"this file does not record {name}, which decides the scores: give {advice}")
    return given


def recorded_link(link: str, options: Options) -> str:
    return recorded("link", link, options.link, " (`pyfmrt score --raw` prints scores before the link)")
