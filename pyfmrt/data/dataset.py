"""`read`, and the Dataset that it gives."""

import contextlib
import copy
import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyfmrt.data import advice, inference
from pyfmrt.data.blocks import Block, Floats, Labels, forget_unknown, joined
from pyfmrt.data.columns import starts_of
from pyfmrt.data.formats import READERS, open_readers
from pyfmrt.data.options import Options, checked_options
from pyfmrt.data.origins import Origin
from pyfmrt.data.paths import Paths, origins_of
from pyfmrt.data.targets import labels_fit
from pyfmrt.errors import InputError
from pyfmrt.schema import FieldKind, InferredFields, Schema, parse_fields
from pyfmrt.util import checks

_SAMPLE_FILES, _QUICK_ROWS = 100, 1000
_WRONG_KIND = re.compile(r"field (.+?): .*(is not a (number|time)|it takes [\d,]+ numbers|cannot take the)")
_SKIPS_SHOWN = 5


class _Parsed(NamedTuple):
    fields: object  # of the schema that it was parsed for
    need: Labels
    block: Block

    def serves(self, schema: Schema, need: Labels) -> bool:
        if self.fields != schema.fields:
            return False
        if need == self.need or (need == Labels.UNUSED and not self.block.skipped):
            return True
        return (
            self.block.labels is not None
            and need >= Labels.REAL > self.need
            and labels_fit(self.block.labels, need).all()
        )


class Dataset:
    """The rows of the files given to `read`. They are read anew on each pass, in bounded memory.

    Iterating gives (row, label), with every column and no inferred kind.
    """

    def __init__(self, origins: list[Origin], format: str | None, options: Options) -> None:
        self._format, self._options = format, options
        self._readers = open_readers(origins, format, options)
        self._name_columns()
        self._inferred: dict[str, FieldKind] | None = None
        self._doubts: dict[str, str] = {}
        self._loaded = False
        self._stands_for: Dataset | None = None  # the one that the caller holds, if this is a variant of it
        self._parsed: _Parsed | None = None
        self.warned: set[object] = set()
        self.skipped = 0
        """How many bad rows the last whole pass left out, with `skip_bad_rows`."""

    def _name_columns(self) -> None:
        """Gives each feature column one name over all the files."""
        self._declared: dict[str, FieldKind | None] = {}
        self._multi: dict[str, str] = {}
        for roles in (reader.roles for reader in self._readers if reader.roles is not None):
            roles.spell_as(self._declared)
            for column, name in roles.spellings.items():
                self._declared.setdefault(name, roles.declared.get(column))
                self._multi.update({name: roles.multi[column]} if column in roles.multi else {})
        # A folder above the one that was given, such as run=3, is the same for all rows, and may be no partition.
        origins = [reader.origin for reader in self._readers]
        self._constant = {
            name
            for name, value in origins[0].partitions.items()
            if all(one.partitions.get(name) == value and name not in one.own_partitions for one in origins)
            and self._declared.get(name) is None
            and name in self._readers[0].added
        }

    def _all_columns(self) -> dict[str, FieldKind | None]:
        """Each feature column's declared kind."""
        for reader in self._readers:
            reader.find_all_columns()
        self._name_columns()
        return {name: kind for name, kind in self._declared.items() if name not in self._constant}

    def _sample(self, rows: int) -> dict[str, list[Any]]:
        sample: dict[str, list[Any]] = {}
        for reader in (reader for reader in self._readers[:_SAMPLE_FILES] if reader.roles is not None and rows > 0):
            assert reader.roles is not None
            columns = reader.sample(rows)
            for column, name in reader.roles.spellings.items():
                sample.setdefault(name, []).extend(columns.get(column, ()))
            rows -= max(map(len, columns.values()), default=0)
        return sample

    def _declared_kinds(self) -> dict[str, FieldKind]:
        columns = self._all_columns().items()
        return {name: inference.with_multi(kind or "categorical", self._multi.get(name)) for name, kind in columns}

    def _inferred_kinds(self) -> dict[str, FieldKind]:
        if self._options.private:
            return self._declared_kinds()
        if self._inferred is None:
            columns = self._all_columns()
            is_open = None in columns.values()
            sample = self._sample(inference.sample_rows(len(columns))) if is_open else {}
            declared = {name: kind for name, kind in columns.items() if kind is not None}
            self._inferred = inference.kinds_of({name: sample.get(name, ()) for name in columns}, declared, self._multi)
            self._doubts = inference.doubts(sample, self._inferred, {*declared, *self._multi})
        return self._inferred

    def _warn_of_doubts(self, inferred: Iterable[str]) -> None:
        for doubt in (self._doubts.pop(name) for name in inferred if name in self._doubts):
            warnings.warn(f"{self._readers[0].origin.name}: {doubt}", stacklevel=1)

    def _left_out(self, quickly: bool = False) -> list[str]:
        """The columns that are unique in each row. `quickly` looks at fewer rows, and for no further columns."""
        if quickly and not self._options.private:
            declared = {name: kind for name, kind in self._declared.items() if kind is not None}
            sample = self._sample(min(inference.sample_rows(len(self._declared)), _QUICK_ROWS))
            inferred = inference.kinds_of(dict.fromkeys(self._declared, ()) | sample, declared, self._multi)
        else:
            inferred = self._inferred_kinds()
        return [name for name in self._declared if name not in inferred and name not in self._constant]

    def _numbered_kinds(self) -> dict[str, FieldKind]:
        return {name: kind for reader in self._readers for name, kind in reader.numbered_kinds().items()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parsed": None}

    def __repr__(self) -> str:
        names = ", ".join(reader.origin.name for reader in self._readers[:3]) + ", ..." * (len(self._readers) > 3)
        return f"<Dataset of {names}{', loaded' * self._loaded}>"

    @property
    def fields(self) -> dict[str, FieldKind]:
        """Each field's declared or inferred kind, as a model's first argument takes it."""
        numbered = self._numbered_kinds()
        fields = InferredFields(numbered | self._inferred_kinds())
        fields.as_inferred = dict(fields)
        self._warn_of_doubts(self._declared)
        if all(reader.has_header or reader.roles is None for reader in self._readers):
            fields.declared = numbered | self._declared_kinds()
        return fields

    @property
    def labels(self) -> Floats:
        """The labels as an array, with true and yes as 1, and false and no as 0."""
        blocks = self._blocks(self._own_schema(), Labels.REAL)
        return np.concatenate([np.empty(0), *(block.labels for block in blocks if block.labels is not None)])

    def __iter__(self) -> Iterator[tuple[Any, float | None]]:
        rows: list[Any] = []
        for block in self._read(self._own_schema(), Labels.IF_PRESENT, rows):
            for row, (name, mark) in itertools.product(rows, self._multi.items()):
                if isinstance(text := row.get(name), str) and not text.startswith("["):
                    row[name] = [item for item in map(str.strip, text.split(mark)) if item]
            labels = [math.nan] * len(rows) if block.labels is None else block.labels.tolist()
            yield from zip(rows, (None if math.isnan(label) else label for label in labels), strict=True)
            rows.clear()

    def load(self) -> "Dataset":
        """Returns the same rows, parsed into memory once."""
        if self._loaded:
            return self
        loaded, known = copy.copy(self), dict[str, bytes]()
        loaded._loaded, loaded._readers = True, [copy.copy(reader) for reader in self._readers]
        for reader in loaded._readers:
            reader.origin = reader.origin.held(known)  # kept for iteration, and for a model with other kinds
        with contextlib.suppress(InputError):  # only declared kinds can make a row bad before a model sees it
            if not self._options.skip_bad_rows:
                next(loaded._blocks(Schema(parse_fields(loaded.fields)), Labels.IF_PRESENT), None)
        if loaded._parsed is None:
            next(loaded._blocks(loaded._own_schema(), Labels.IF_PRESENT), None)
        return loaded

    def _own_schema(self) -> Schema:
        """Without inference, so that rows keep all their values, as they are written."""
        kinds = {
            name: kind if kind and kind != "vector" else "categorical" for name, kind in self._all_columns().items()
        }
        return Schema(parse_fields(self._numbered_kinds() | kinds))

    def _with(self, **changes: Any) -> "Dataset":
        if all(getattr(self._options, option) == value for option, value in changes.items()):
            return self
        options = dataclasses.replace(self._options, **changes)
        changed = Dataset([reader.origin for reader in self._readers], self._format, options)
        changed._loaded = self._loaded
        return changed

    def _first_time(self, occasion: object) -> bool:
        known = occasion in self.warned
        self.warned.add(occasion)
        return not known

    def _read(self, schema: Schema, need: Labels, kept: list[Any] | None = None) -> Iterator[Block]:
        for reader in self._readers:
            reader.check_labels(need)
        rows = skipped = 0
        reasons: list[str] = []
        for number, reader in enumerate(self._readers):
            for block in reader.blocks(schema, need, kept):
                rows, skipped = rows + block.batch.rows, skipped + len(block.skipped)
                reasons += [skip.reason for skip in block.skipped[: max(_SKIPS_SHOWN - len(reasons), 0)]]
                yield block._replace(progress=(number + block.progress) / len(self._readers))
        self.skipped = skipped
        if skipped and not rows:
            raise InputError(f"every row is bad, starting with {reasons[0]}")
        if skipped and self._first_time(skipped):
            report = f"skipped {skipped:,} bad row{'s' * (skipped > 1)} of {rows + skipped:,}: {'; '.join(reasons)}"
            warnings.warn(report + "; ..." * (skipped > len(reasons)), stacklevel=1)

    def _blocks(self, schema: Schema, need: Labels) -> Iterator[Block]:
        if not self._loaded or self._options.by is not None:
            yield from self._read(schema, need)
            return
        parsed = self._parsed
        if parsed is None or not parsed.serves(schema, need):
            if (block := next(joined(self._read(schema, need)), None)) is None:
                return
            parsed = self._parsed = _Parsed(schema.fields, need, block)
        yield parsed.block


class DatasetSource:
    """A Dataset as a model sees it."""

    def __init__(self, dataset: Dataset, label: str | None, weight: str | None, by: str | None, learning: bool) -> None:
        named = {"label": label, "weight": weight, "by": by}
        self._dataset = dataset._with(**{option: name for option, name in named.items() if name})
        self._given, self._learning = dataset._stands_for or dataset, learning
        self.lazy = not dataset._loaded

    def _for(self, schema: Schema) -> Dataset:
        if schema.private:
            self._dataset = self._dataset._with(private=True)
        return self._dataset

    def field_names(self, schema: Schema) -> dict[str, str]:
        """The schema's name for each of the Dataset's."""
        roles = {tuple(reader.roles.header): reader.roles for reader in self._dataset._readers if reader.roles}
        return {
            one.spellings[column]: name
            for one in roles.values()
            for column, name in one.match(schema).items()
            if column in one.spellings
        }

    def adapt(self, schema: Schema) -> Schema:
        dataset = self._for(schema)
        kinds, names = dataset._inferred_kinds() if schema.grows else {}, self.field_names(schema)
        dataset._warn_of_doubts(name for name in names if schema.grows and names[name] not in schema.numbers)
        return inference.adapted(
            schema,
            {names[name]: kind for name, kind in kinds.items() if schema.numbers.keys().isdisjoint(starts_of(name))},
            {names[name]: splitter for name, splitter in dataset._multi.items()},
        )

    def _check(self, schema: Schema, labels: Labels) -> None:
        dataset = self._dataset
        for reader in dataset._readers:
            reader.check_serves(schema, labels)
        alike = {(type(one), one.roles and tuple(one.roles.header)): one for one in reversed(dataset._readers)}
        for reader in reversed(alike.values()):
            reader.check_covers(schema, self._learning)
        if self._learning and not schema.private and dataset._first_time("advice"):
            kinds, names = schema.kinds(), self.field_names(schema)
            open_columns = (name for name, kind in dataset._declared.items() if kind is None)
            categorical = [name for name in open_columns if kinds.get(names.get(name, name)) == "categorical"]
            if categorical := [name for name in categorical if name not in dataset._constant]:
                advice.warn_about(dataset._readers[0].origin.name, categorical, dataset._inferred_kinds())

    def blocks(self, schema: Schema, labels: Labels) -> Iterator[Block]:
        dataset = self._for(schema)
        occasion = (schema.signature, self._learning, labels >= Labels.REAL)
        if occasion not in dataset.warned:
            self._check(schema, labels)
            dataset.warned.add(occasion)
        quiet = None
        try:
            for block in dataset._blocks(schema, labels):
                if block.batch.unknown:
                    if quiet is None:
                        by = [reader.roles.by for reader in dataset._readers[:1] if reader.roles and reader.roles.by]
                        quiet = [*dataset._constant, *dataset._left_out(not self._learning), *by]
                    forget_unknown(block.batch, quiet)
                yield block
        except InputError as error:
            if self._learning and _WRONG_KIND.search(str(error)) and "decimal" not in str(error):
                advice = "to read the column as tokens, name it in categorical (--categorical)"
                raise InputError(f"{error}; {advice}") from None
            raise
        self._given.skipped = dataset.skipped


def open_dataset(paths: Paths, format: str | None, options: Options) -> Dataset:
    format = None if format is None else checks.choice("format", format, READERS)
    return Dataset(origins_of(paths), format, options)


def read(
    paths: Paths,
    format: str | None = None,
    label: str | None = None,
    weight: str | None = None,
    ignore: Iterable[str] = (),
    numeric: Iterable[str] = (),
    binned: Iterable[str] = (),
    *,
    categorical: Iterable[str] = (),
    time: Iterable[str] = (),
    vector: Iterable[str] = (),
    multi: Iterable[str] | Mapping[str, str] = (),
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    quoting: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
) -> Dataset:
    """Opens `paths` as a Dataset: a file, a folder, a glob, a list of them, or "-" for standard input.

    - `format` is detected if it is not given.
    - `label` names the label's column. By default it is label, click, clicked, is_click, target or y.
    - `weight` names a column of row weights, and `ignore` the columns or objects that are not features.
    - `numeric`, `binned`, `categorical`, `time` and `vector` name columns of those kinds. Other kinds are inferred.
    - `multi` names the columns with several tokens between "|", or maps each to its own separator. A model stores that
        separator, and then splits the field's text wherever it comes from.
    - `columns` names the columns of a file without a header, and `separator` is the text between cells.
    - `quoting` is "double", "backslash" or "none", and `decimal` is "." or ",".
    - `encoding` applies to text without a byte-order mark. The default is UTF-8.
    - `skip_bad_rows` leaves bad rows out with a warning. Damage to the file as a whole is still an error.
    """
    options = {name: value for name, value in locals().items() if name not in ("paths", "format")}
    return open_dataset(paths, format, checked_options(**options))
