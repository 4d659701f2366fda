"""A column's kind, from its first values. Files, tables and lists all come here, so they get the same kinds."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from pyfmrt.data.options import SPLITTER
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.rows.kinds import Kind, parts_of, public_kind, stored_kind, with_splitter
from pyfmrt.rows.values import AMBIGUOUS_DATE, as_text, is_ambiguous_date
from pyfmrt.schema import FieldKind, Schema, parse_fields

_SAMPLE_ROWS, _SAMPLE_CELLS = 10_000, 300_000
_FEWEST_ROWS = 50  # that show a column to be unique
_MOSTLY = 0.9  # of the rows have such a column. A sparser one may just not have repeated yet
_FEWEST_NUMBERS = 20  # different ones, that show it to be continuous
_MOST_TRIED = 500  # of a column's values
_WIDE_RANGE = 100  # between small and large values, beyond which bins serve better than a multiplier
_NUMBER = re.compile(
    r"[-+]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})((?<=\d)[eE][-+]\d{1,3})?|-?\d\.\d{1,40}[eE]\d{1,2}", re.ASCII
)
_DECIMAL_COMMA = re.compile(r"-?0,\d+|-?\d,\d+[eE][-+]\d+")
_MARKED_NUMBER = re.compile(r"[-+]?[$€£¥]?(\d{1,3}([,.'\s]\d{3}){1,9}|\d{1,40})([.,]\d{1,40})?([eE][-+]\d+|\s?[%€])?")
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"})
_SPELLED_TIME = re.compile(r"\d[-/.: T]\w")
_TIME_NAME = re.compile(r"time|date|epoch|(^|[\W_])(ts|at|day|hour|dt)($|[\W_])", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|hash|key|code|version|ver|osv))$|[a-z](Id|ID)$|(?i:user|device|ad|site)id$")
AMOUNT_NAME = re.compile(
    r"(^|[\W_])(n|num|cnt|counts?|total|bid|age|secs?|seconds|ms|days)($|[\W_])"
    r"|price|cost|amount|spend|revenue|floor|impressions|clicks|views|duration",
    re.IGNORECASE,
)
_TIMES = Schema(parse_fields({"time": "time"})).codec


def sample_rows(columns: int) -> int:
    """How many rows to show `kind_of`."""
    return max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(columns, 1)), _FEWEST_ROWS)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return ""
    text = None if isinstance(value, int | float) else as_text(value)
    return str(value) if text is None else text


def _numbers(texts: Sequence[str]) -> list[float]:
    """Of those texts that are numbers."""
    if any("," in text and _DECIMAL_COMMA.fullmatch(text) for text in texts):
        texts = [text.replace(",", ".") for text in texts]
    return list(filter(math.isfinite, map(float, filter(_NUMBER.fullmatch, texts))))


def _are_times(texts: Sequence[str]) -> bool:
    try:
        _TIMES.encode([{"time": texts}], Batch())
    except InputError:
        return False
    return True


def _is_clock(name: str, numbers: Sequence[float]) -> bool:
    """Whether they count from 1970. Ids may be as large, but they seldom lie as close together as a log's times."""
    if ID_NAME.search(name):
        return False
    low, high = min(numbers), max(numbers)
    for unit in (1, 1e3, 1e6, 1e9):
        if _TIME_NAME.search(name) and low / unit > 6e8 and high / unit < 2.2e9:
            return True
        if low / unit > 1.26e9 and high / unit < 2.1e9 and 60 < (high - low) / unit < 6e7:
            return len(numbers) >= _FEWEST_NUMBERS
    is_date = 1.9e13 <= low <= high < 2.2e13 or 1.9e16 <= low <= high < 2.2e16
    return is_date and bool(_TIME_NAME.search(name))


def _of_numbers(name: str, texts: Sequence[str], numbers: list[float]) -> FieldKind | None:
    """None for those that are best taken as tokens."""
    distinct = np.unique(numbers)
    if len(numbers) == len(texts) and _is_clock(name, numbers) and _are_times(texts):
        return "time"
    spelled = {text for text in texts if re.fullmatch(r"\d{1,3}\.[1-9]0?", text)}
    if len(texts) < _MOST_TRIED / 2 and any(text + "0" in spelled for text in spelled):
        return Kind("categorical")  # versions, among which 4.1 is not 4.10
    if len(distinct) < _FEWEST_NUMBERS or ID_NAME.search(name):
        return None
    if 4 * np.count_nonzero(distinct % 1) < len(distinct):  # whole numbers are ids, unless the name says otherwise
        return "binned" if len(distinct) >= _MOST_TRIED / 5 and AMOUNT_NAME.search(name) else None
    small, large = np.quantile(np.abs(distinct[distinct != 0]), [0.05, 0.95])
    return "binned" if large > 1e15 or (distinct[0] >= 0 and large > _WIDE_RANGE * small) else "numeric"


def _of_lists(lists: Sequence[Sequence[str]], splitter: str) -> FieldKind:
    lists = [items for items in lists if len(items)]
    items = [item for items in lists[:50] for item in items[:100] if item.lower() not in _MISSING]
    numbers = _numbers(items)
    if len({len(items) for items in lists}) == 1 and 1 < len(lists[0]) < 10**6 and len(numbers) == len(items) > 0:
        repeats = sum(len(set(items)) < len(items) for items in lists)  # as flags and counts do, and ids do not
        if any(number % 1 for number in numbers) or repeats > 0.9 * len(lists):
            return Kind("vector", f"vector of {len(lists[0])}")
    return public_kind(with_splitter("token", splitter))


def _of_lists_in_text(texts: Sequence[str], splitter: str | None) -> FieldKind | None:
    if all(text[0] == "[" and text[-1] == "]" for text in texts):
        lists = [text[1:-1].replace(",", " ").split(None, 10**6) for text in texts[:50]]
        return _of_lists(lists, splitter or SPLITTER)
    for mark in splitter or "|\x02,; ":
        if splitter or 20 * sum(mark in text for text in texts) > len(texts):
            lists = [text.split(mark, 10**6) for text in texts if len(text) < 1 << 16]
            kind = _of_lists([[item.strip() for item in items] for items in lists], mark)
            if splitter or _is_list(lists, mark, kind == "vector"):
                return kind
    return None


def _is_list(lists: Sequence[Sequence[str]], mark: str, is_vector: bool) -> bool:
    """Items that recur in different cells are a list's, and not parts of one name."""
    distinct, lengths = {item for items in lists for item in items}, set(map(len, lists))
    if mark in "|\x02":
        return is_vector or len(distinct) < 0.8 * sum(map(len, lists))
    # The other marks also stand in names, numbers and coordinates, so they need more evidence.
    if all(_MARKED_NUMBER.fullmatch(mark.join(items)) for items in lists):
        return False
    if is_vector or mark == " ":
        return is_vector and min(lengths) > 2
    return len(lengths) > 1 and len(distinct) < len(lists) / 2 and not any(item[:1] == " " for item in distinct)


def kind_of(name: str, values: Sequence[Any], splitter: str | None = None) -> FieldKind | None:
    """None for a column that is unique in each row, which could teach nothing. `splitter` is that of `multi`."""
    rows = len(values)
    values = [value for value in values if value is not None]
    if any(isinstance(value, Mapping) for value in values[:_MOST_TRIED]):
        return "categorical"
    if lists := [value for value in values[:_MOST_TRIED] if isinstance(value, list | tuple | set | np.ndarray)]:
        return _of_lists([list(map(_text, items)) for items in lists[:100]], splitter or SPLITTER)
    spelled = list(map(_text, values))
    texts = [text for text in list(dict.fromkeys(spelled))[:_MOST_TRIED] if text.lower() not in _MISSING]
    if not texts:
        return "categorical"
    if kind := _of_lists_in_text(texts, splitter):
        return kind
    numbers = _numbers(texts)
    if len(numbers) > 0.9 * len(texts) and (kind := _of_numbers(name, texts, numbers)):
        return kind
    if not numbers and _SPELLED_TIME.search(texts[0]) and _are_times(texts):
        return "time"
    given = [text for text in spelled if text.lower() not in _MISSING]
    return None if len(set(given)) == len(given) >= max(_FEWEST_ROWS, _MOSTLY * rows) else "categorical"


def kinds_of(
    sample: Mapping[str, Sequence[Any]],
    declared: Mapping[str, FieldKind] | None = None,
    multi: Mapping[str, str] | None = None,
) -> dict[str, FieldKind]:
    """Each column's kind, without the columns that are unique in each row, unless all are."""
    declared, multi, kinds = declared or {}, multi or {}, {}
    for name, values in sample.items():
        kind = declared.get(name) or kind_of(name, values, multi.get(name))
        if kind is not None:
            kinds[name] = with_multi(kind, multi.get(name))
    return kinds or dict.fromkeys(sample, "categorical")


def _doubt(name: str, values: Sequence[Any]) -> str | None:
    texts = dict.fromkeys(value.strip() for value in values[:_MOST_TRIED] if isinstance(value, str))
    words = [
        text for text in texts if text.lower() not in _MISSING and not text.isdigit() and not _NUMBER.fullmatch(text)
    ]
    if words and all(map(is_ambiguous_date, words)):
        kind, advice = "times", AMBIGUOUS_DATE
    elif len(words) >= _FEWEST_NUMBERS and all(map(_MARKED_NUMBER.fullmatch, words)):
        kind, advice = "numbers", "drop units and thousands marks, or for a decimal comma give decimal (--decimal ,)"
    else:
        return None
    found = f"column {short_repr(name)} is not read as {kind}, though it has {short_repr(words[0])}"
    return f"{found}: {advice}, or declare the column categorical"


def doubts(
    sample: Mapping[str, Sequence[Any]], kinds: Mapping[str, FieldKind], declared: Container[str]
) -> dict[str, str]:
    """A warning for each column of times or numbers that are not taken as such, since they can be read in two ways."""
    tokens = (name for name in sample if name not in declared and kinds.get(name) in (None, "categorical"))
    return {name: doubt for name in tokens if (doubt := _doubt(name, sample[name]))}


def with_multi(kind: FieldKind, splitter: str | None) -> FieldKind:
    return kind if splitter is None else public_kind(with_splitter(stored_kind(kind, "a kind"), splitter))


def adapted(schema: Schema, kinds: Mapping[str, FieldKind], multi: Mapping[str, str]) -> Schema:
    """The schema for learning columns of these kinds: it stores `multi`, and may add fields."""
    stored = {name: schema.fields[schema.numbers[name]].kind for name in multi if name in schema.numbers}
    split = {name: with_splitter(kind, multi[name]) for name, kind in stored.items() if not parts_of(kind).splitter}
    changed = {name: kind for name, kind in split.items() if kind != stored[name]}
    schema = schema.with_kinds(changed) if changed else schema
    new = {name: kind for name, kind in kinds.items() if name not in schema.numbers}
    return schema.plus(parse_fields(new)) if new and schema.grows else schema
