"""Which of a file's columns is the label, the weight, and each of a model's fields."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows.kinds import takes_list
from pyfmrt.schema import FieldKind, Schema

LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")
SPLITTER = "|"
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


@dataclass(frozen=True)
class Options:
    """The arguments of `read`."""

    label: str | None = None
    weight: str | None = None
    ignore: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    binned: tuple[str, ...] = ()
    multi: Mapping[str, str] = field(default_factory=dict)
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    may_lack: frozenset[str] = frozenset()  # names that came with a model, and that this file need not have


def plain(name: str) -> str:
    """A name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def listed(names: Iterable[object], most: int = 12) -> str:
    names = list(names)
    return ", ".join(map(short_repr, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class Names:
    """Finds a name as it is written or, failing that, as a person would match it."""

    def __init__(self, names: Iterable[str], where: str) -> None:
        self._exact, self._where = dict.fromkeys(names), where
        self._alike: dict[str, list[str]] = {}
        for name in self._exact:
            self._alike.setdefault(plain(name), []).append(name)

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return name
        alike = self._alike.get(plain(name), [])
        if len(alike) > 1:
            raise InputError(f"{self._where}: {short_repr(name)} could mean {' or '.join(map(short_repr, alike))}")
        return alike[0] if alike else None


class Roles:
    """The options, applied to one file's header."""

    def __init__(
        self, header: Sequence[str], options: Options, where: str, kinds: Mapping[str, FieldKind] | None = None
    ) -> None:
        self.header, self.where, self._options = header, where, options
        self.columns = [name for name in header if not _PANDAS_INDEX.fullmatch(name)]
        seen: set[str] = set()
        for name in self.columns:
            if name in seen:
                raise InputError(f"{where}: two columns are named {short_repr(name)}; is the header line missing?")
            seen.add(name)
        self._names = Names(self.columns, where)
        self.weight = next(iter(self._named("weight", [options.weight] if options.weight else [])), None)
        ignored = self._named("ignore", options.ignore)
        numeric, binned = self._named("numeric", options.numeric), self._named("binned", options.binned)
        if both := [name for name in numeric if name in binned]:
            raise InputError(f"{listed(both)} cannot be both numeric and binned")
        self.multi = {
            column: splitter for name, splitter in options.multi.items() for column in self._named("multi", [name])
        }
        if options.label is None:
            usual = {plain(name) for name in LABEL_NAMES}
            taken = {*ignored, *numeric, *binned, *self.multi, self.weight}
            self._label_choices = [name for name in self.columns if plain(name) in usual and name not in taken]
        else:
            self._label_choices = self._named("label", [options.label])
        self.label = self._label_choices[0] if len(self._label_choices) == 1 else None
        if self.label is not None and self.label in (self.weight, *numeric, *binned, *self.multi):
            raise InputError(f"{short_repr(self.label)} is the label, so it cannot be the weight or a feature too")
        declared = {**(kinds or {}), **dict.fromkeys(numeric, "numeric"), **dict.fromkeys(binned, "binned")}
        left_out = {self.label, self.weight, *ignored}
        self.kinds: dict[str, FieldKind] = {
            name: declared.get(name, "categorical") for name in self.columns if name not in left_out
        }
        self.spellings = {name: name for name in self.kinds}

    def _named(self, option: str, names: Iterable[str]) -> list[str]:
        found = []
        for name in names:
            if (column := self._names.find(name)) is not None:
                found.append(column)
            elif name not in self._options.may_lack:
                raise InputError(
                    f"{self.where}: {option} names {short_repr(name)}, but the columns are {listed(self.columns)}"
                )
        return found

    def require_label(self) -> None:
        advice = "name it with the option label (--label)"
        if len(self._label_choices) > 1:
            raise InputError(f"{self.where}: the label could be {listed(self._label_choices)}: {advice}")
        if self.label is None:
            raise InputError(
                f"{self.where}: there is no label column: {advice}; the columns are {listed(self.columns)}"
            )

    def splitters(self, schema: Schema) -> dict[str, str]:
        """What parts the items in a cell of text, for each column that has several."""
        kinds = dict(schema.fields)
        lists = (column for column, name in self.match(schema).items() if name in kinds and takes_list(kinds[name]))
        return {**dict.fromkeys(lists, SPLITTER), **self.multi}

    def check_label_apart(self, schema: Schema) -> None:
        if self.label in self.match(schema):
            raise InputError(
                f"{self.where}: {short_repr(self.label)} is a field of the model: name the label with the option label"
            )

    def spell_as(self, known: Iterable[str]) -> None:
        """Columns take the names that they have in the files before this one."""
        names = Names((name for name in known if name not in self.kinds), self.where)
        self.spellings = {column: names.find(column) or column for column in self.kinds}

    def match(self, schema: Schema) -> dict[str, str]:
        """Each feature column's field. A column that the schema has no field for keeps its own name."""
        fields = Names((name for name in schema.numbers if name not in self.kinds), self.where)
        matched = {
            column: column if column in schema.numbers else fields.find(column) or spelling
            for column, spelling in self.spellings.items()
        }
        # A column that was taken for the label by its name alone is a feature to a model with such a field.
        if self._options.label is None and self.label is not None and (name := fields.find(self.label)):
            matched[self.label] = name
        claimed: dict[str, str] = {}
        for column, name in matched.items():
            if claimed.setdefault(name, column) != column:
                raise InputError(
                    f"{self.where}: both {short_repr(claimed[name])} and {short_repr(column)} "
                    f"match the field {short_repr(name)}"
                )
        return matched


def check_covers(where: str, columns: Sequence[str], fields: Iterable[str], schema: Schema, learning: bool) -> None:
    """A file that lacks the model's columns would be scored all the same, and wrongly. It gives `fields`."""
    given = set(fields)
    expected = (name for name, kind in schema.kinds().items() if kind != "continued" and name not in schema.optional)
    absent = [name for name in expected if name not in given]
    if absent and given.isdisjoint(schema.numbers) and not (learning and schema.grows):
        has = listed(columns) or "no named columns"
        raise InputError(f"{where}: it has none of the model's columns ({listed(absent)}); it has {has}")
    if absent:
        warnings.warn(f"{where}: it lacks the model's columns {listed(absent, 50)}", stacklevel=1)
