"""Which of a file's or a table's columns is the label, the weight, and each of a model's fields."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pyfmrt.data.options import SPLITTER, Options
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._codec import Codec
from pyfmrt.rows.kinds import takes_list
from pyfmrt.schema import FieldKind, Schema

LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")
# pandas' index, and what an outcome log, Vowpal Wabbit or Spark notes beside a row.
_NO_FEATURE = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|_time|_id|_score|_version|_tag")
_OUTCOME_LOG = {"label", "weight", "_time", "_id"}


def plain(name: str) -> str:
    """A name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def listed(names: Iterable[object], most: int = 12) -> str:
    names = list(names)
    return ", ".join(map(short_repr, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def starts_of(name: str) -> Iterator[str]:
    """The objects that a dotted name lies in."""
    return (name[: dot.start()] for dot, _ in zip(re.finditer(r"\.", name), range(32), strict=False))


def is_feature(name: str) -> bool:
    return not _NO_FEATURE.fullmatch(name)


class Names:
    """Finds a name as it is written or, failing that, as a person would match it."""

    def __init__(self, names: Iterable[str], where: str) -> None:
        self._exact, self._where = dict.fromkeys(names), where
        self._alike: dict[str, list[str]] = {}
        for name in filter(is_feature, self._exact):
            self._alike.setdefault(plain(name), []).append(name)

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return name
        alike = self._alike.get(plain(name), [])
        if len(alike) > 1:
            raise InputError(f"{self._where}: {short_repr(name)} could mean {' or '.join(map(short_repr, alike))}")
        return alike[0] if alike else None


class Roles:
    """The options, applied to one header. `kinds` holds those that the format fixes."""

    def __init__(
        self,
        header: Sequence[str],
        options: Options,
        where: str,
        kinds: Mapping[str, FieldKind] | None = None,
        finds_label: bool = True,
    ) -> None:
        self.header, self.where, self._options = header, where, options
        self.columns = list(filter(is_feature, header))
        seen: set[str] = set()
        for name in self.columns:
            if name in seen:
                raise InputError(
                    f"{where}: two columns are named {short_repr(name)}; if the file has no header, name its "
                    "columns with the option columns (--columns)"
                )
            seen.add(name)
        self._names = Names(header, where)
        self.is_outcome_log = _OUTCOME_LOG.issubset(header)
        self.weight = self._one("weight", self._name_of("weight", options.weight))
        self.by = self._one("by", options.by)
        self.ignored = self._ignored(options.ignore)
        self.declared: dict[str, FieldKind] = {}
        for kind, name in options.kinds:
            if (column := self._one(kind, name)) is not None and self.declared.setdefault(column, kind) != kind:
                raise InputError(f"{short_repr(column)} cannot be both {self.declared[column]} and {kind}")
        self.multi = {column: mark for name, mark in options.multi.items() if (column := self._one("multi", name))}
        if options.label is not None or self.is_outcome_log:
            self._label_choices = list(filter(None, [self._one("label", self._name_of("label", options.label))]))
        else:
            usual = {plain(name) for name in LABEL_NAMES if finds_label}
            taken = {*self.ignored, *self.declared, *self.multi, self.weight}
            self._label_choices = [name for name in self.columns if plain(name) in usual and name not in taken]
        self.label = self._label_choices[0] if len(self._label_choices) == 1 else None
        if self.label is not None and self.label in (self.weight, *self.declared, *self.multi):
            raise InputError(f"{short_repr(self.label)} is the label, so it cannot be the weight or a feature too")
        self.declared = {**(kinds or {}), **self.declared}
        left_out = {self.label, self.weight, *self.ignored, "weight" if self.is_outcome_log else None}
        self.spellings = {name: name for name in self.columns if name not in left_out}  # of the features

    def _name_of(self, role: str, given: str | None) -> str | None:
        """An outcome log's label and weight have those names, whatever the model's first log called them."""
        return role if self.is_outcome_log and (given is None or given in self._options.may_lack) else given

    def _one(self, option: str, name: str | None) -> str | None:
        column = None if name is None else self._names.find(name)
        if column is None and name is not None and name not in self._options.may_lack:
            raise InputError(f"{self.where}: {option} names {short_repr(name)}, but {self._columns_text()}")
        return column

    def _ignored(self, names: Iterable[str]) -> set[str]:
        """The name of an object stands for all that is in it."""
        wanted = {plain(name) for name in names}
        inside = {
            column: plain(start) for column in self.header for start in starts_of(column) if plain(start) in wanted
        }
        objects = set(inside.values())
        single = (self._names.find(name) if plain(name) in objects else self._one("ignore", name) for name in names)
        return {*inside, *filter(None, single)}

    def _columns_text(self) -> str:
        if len(self.header) == 1 and not self.header[0].isidentifier():
            return f"the only column is {listed(self.header)}: if it is several, give the separator (--separator)"
        return f"the columns are {listed(self.columns, 50)}"

    def require_label(self) -> None:
        advice = "name it with the option label (--label)"
        if len(self._label_choices) > 1:
            raise InputError(f"{self.where}: the label could be {listed(self._label_choices)}: {advice}")
        if self.label is None:
            raise InputError(f"{self.where}: there is no label column: {advice}; {self._columns_text()}")

    def codec(self, schema: Schema) -> Codec:
        """It splits the cells of `multi`, and those for an imported model's lists."""
        splitters: dict[str | None, str] = {}
        for column, name in self.match(schema).items():
            kind = schema.fields[schema.numbers[name]].kind if name in schema.numbers else None
            if kind == "numeric" and column in self.multi:
                raise InputError(f"{self.where}: {short_repr(column)} is numeric, so it cannot be multi-valued")
            if kind is not None and (column in self.multi or takes_list(kind)):
                splitters[name] = self.multi.get(column, SPLITTER)
        return schema.codec_splitting(splitters)

    def check_label_apart(self, schema: Schema) -> None:
        if self.label in self.match(schema):
            raise InputError(
                f"{self.where}: {short_repr(self.label)} is a field of the model: name the label with the option label"
            )

    def spell_as(self, known: Iterable[str]) -> None:
        """Columns take the names that they have in the files before this one."""
        names = Names((name for name in known if name not in self.spellings), self.where)
        self.spellings = {column: names.find(column) or column for column in self.spellings}

    def match(self, schema: Schema) -> dict[str, str]:
        """Each feature column's field. A column that the schema has no field for keeps its own name."""
        fields = Names((name for name in schema.numbers if name not in self.spellings), self.where)
        matched = {
            column: column if column in schema.numbers else fields.find(column) or spelling
            for column, spelling in self.spellings.items()
        }
        # A column that was left out for its name alone is a feature to a model with such a field.
        for name in self.header:
            if name in schema.numbers and not is_feature(name) and name not in (self.label, self.weight, *self.ignored):
                matched[name] = name
        if self._options.label is None and self.label is not None and (field := fields.find(self.label)):
            matched[self.label] = field
        claimed: dict[str, str] = {}
        for column, name in matched.items():
            if claimed.setdefault(name, column) != column:
                raise InputError(
                    f"{self.where}: both {short_repr(claimed[name])} and {short_repr(column)} "
                    f"match the field {short_repr(name)}"
                )
        return matched


def absent_fields(fields: Iterable[str], schema: Schema) -> list[str]:
    """The model's fields that are not among these. An object counts for its members, and they for it."""
    given = set(fields)
    others = given - schema.numbers.keys()
    given |= {start for name in others for start in starts_of(name)}
    expected = (name for name, kind in schema.fields if name and kind != "continued" and name not in schema.optional)
    return [name for name in expected if name not in given and others.isdisjoint(starts_of(name))]


def check_covers(where: str, columns: Sequence[str], fields: Iterable[str], schema: Schema, learning: bool) -> None:
    """Rows that lack the model's columns would be scored all the same, and wrongly. They give `fields`."""
    given = set(fields)
    absent = absent_fields(given, schema)
    has_none = given.isdisjoint(schema.numbers) and len(absent) == len(absent_fields((), schema))
    if absent and has_none and not (learning and schema.grows):
        has = listed(columns) or "no named columns"
        raise InputError(f"{where}: it has none of the model's columns ({listed(absent)}); it has {has}")
    if absent:
        warnings.warn(f"{where}: it lacks the model's columns {listed(absent, 50)}", stacklevel=1)
