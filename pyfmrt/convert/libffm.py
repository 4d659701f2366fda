"""libffm's models: binary, from a build with or without SSE, and the text of v1.14 and before."""

import re
import struct
from collections.abc import Callable
from typing import BinaryIO

from pyfmrt.convert import imported
from pyfmrt.convert.blocks import Floats, from_blocks, padded, to_blocks
from pyfmrt.convert.contents import Contents, slices
from pyfmrt.convert.exported import Dense
from pyfmrt.convert.imported import Foreign
from pyfmrt.convert.options import Options, recorded, recorded_link
from pyfmrt.convert.source import Source
from pyfmrt.convert.text import Text, quoted
from pyfmrt.settings import Rules

_HEADER = struct.Struct("<iiiB")  # ids, fields, k, normalisation
_TEXT_START = re.compile(r"n\s+\S+\s+m\s")
_SLOTS = 2


def _file_size(ids: int, fields: int, factors: int) -> int:
    return _HEADER.size + ids * fields * factors * _SLOTS * 4


def resembles(source: Source) -> bool:
    """Whether it could be a binary model, of whatever size. The format has no signature."""
    if source.size < _HEADER.size:
        return False
    ids, fields, k, normalized = _HEADER.unpack_from(source.start)
    return bool(ids > 0 and fields > 0 and k >= 0 and normalized in (0, 1))


def recognises(source: Source) -> bool:
    if not resembles(source):
        return _TEXT_START.match(source.first_text) is not None
    ids, fields, k, _ = _HEADER.unpack_from(source.start)
    sizes = (_file_size(ids, fields, k), _file_size(ids, fields, padded(k)))
    return source.size in sizes or _TEXT_START.match(source.first_text) is not None


def _rules(normalized: bool, options: Options) -> Rules:
    recorded("normalize", normalized, options.normalize)
    link = recorded_link("logistic", options)
    return Rules(link, pair_norm_power=int(normalized), linear_terms=False, clip=options.clip)


def _layout(source: Source, ids: int, fields: int, k: int) -> tuple[str, Callable[[slice], Floats]]:
    """The two builds write the same header. The size tells them apart, or else that no AdaGrad sum is below 1."""
    blocked = source.floats(_HEADER.size, fields * padded(k) * _SLOTS)
    paired = source.floats(_HEADER.size, fields * k * _SLOTS)
    layouts: dict[str, Callable[[slice], Floats]] = {}
    if source.size == _file_size(ids, fields, padded(k)):
        layouts["libffm binary"] = lambda piece: from_blocks(blocked.read(piece), fields, _SLOTS)
    if source.size == _file_size(ids, fields, k):
        layouts["libffm binary (no SSE)"] = lambda piece: (
            paired.read(piece).reshape(-1, fields, k, _SLOTS).swapaxes(2, 3)
        )
    for piece in slices(ids, blocked.row.itemsize):
        # NaN passes, to be reported later with its id.
        layouts = {name: read for name, read in layouts.items() if not (read(piece)[:, :, 1] < 1).any()}
        if not layouts:
            raise source.refusal("it is cut, padded or damaged: its AdaGrad sums are not where libffm puts them")
        if len(layouts) == 1:
            break
    return next(iter(layouts.items()))


def _read_binary(source: Source, options: Options) -> Foreign:
    if not resembles(source):
        raise source.refusal("it does not start as a libffm model does")
    ids, fields, k, normalized = _HEADER.unpack_from(source.start)
    if source.size != _file_size(ids, fields, k):
        source.check_size(_file_size(ids, fields, padded(k)), f"libffm header (n = {ids}, m = {fields}, k = {k})")
    rules = _rules(bool(normalized), options)
    if k == 0:
        return Foreign("libffm binary", "ffm", 0, fields, 0, rules, None, None)
    imported.check_shape(source, ids, fields, k)
    origin, vectors = _layout(source, ids, fields, k)
    return Foreign(origin, "ffm", ids, fields, k, rules, None, vectors, has_sums=True)


def _count(text: Text, label: bytes) -> int:
    if len(text.words) == 2 and not (text.words[1].isdigit() and len(text.words[1]) < 16):
        raise text.unexpected(f"{quoted([label])} and a whole number")
    return int(text.number(label))


def _read_text(source: Source, options: Options) -> Foreign:
    text = Text(source)
    ids, fields, k, normalized = (_count(text, label) for label in (b"n", b"m", b"k", b"normalization"))
    if normalized > 1:
        raise source.refusal(f"its normalization is {normalized}, which is neither 0 nor 1")
    last = b"w%d,%d" % (ids - 1, fields - 1)
    if text.last_words[:1] != [last] or len(text.last_words) != k + 1 or source.size < ids * fields * (k + 2) * 2:
        raise source.refusal(
            f"it is cut short or padded: its header describes {ids * fields:,} lines of {k} numbers, "
            f"up to {quoted([last])}, and its {source.size:,} bytes end in {quoted(text.last_words)}"
        )
    imported.check_shape(source, ids, fields, k)
    rules = _rules(bool(normalized), options)
    rows, lines = text.table(k, b"w%d,%d", fields)
    text.finish(lines, ids * fields)
    return Foreign(
        "libffm text", "ffm", ids, fields, k, rules, None, lambda piece: rows.read(piece).reshape(-1, fields, 1, k)
    )


def read(source: Source, options: Options) -> Contents:
    reader = _read_text if _TEXT_START.match(source.first_text) else _read_binary
    return imported.contents_of(source, reader(source, options), options)


def write(file: BinaryIO, contents: Contents) -> list[str]:
    model = Dense(contents, "libffm")
    if model.rules.link != "logistic":
        raise model.refusal(f"its link is {model.rules.link}, and libffm's is logistic")
    if model.bias or model.has_linear:
        raise model.refusal("it has a bias or linear weights, and libffm has neither (xLearn has both)")
    if model.rules.pair_norm_power > 1:
        raise model.refusal("it divides the pair terms by the square of libffm's norm")
    k = max(model.k, 1)
    model.check_gaps(model.fields * padded(k) * _SLOTS * 4)
    file.write(_HEADER.pack(model.ids, model.fields, k, model.rules.pair_norm_power))
    file.writelines(map(to_blocks, model.vectors(model.fields, _SLOTS, k)))
    notes = ["the file is for libffm 1.20 or later, built with SSE as it is by default"]
    if model.rules.keep_strays and not contents.header.settings.field_aware:
        notes.append(f"libffm skips entries with a field number above {model.fields - 1}, which this model scores")
    return notes
