"""xLearn's linear, fm and ffm models: binary, and the TXT that it writes but cannot read."""

import re
import struct
from typing import BinaryIO

import numpy as np

from pyfmrt.convert import imported
from pyfmrt.convert.blocks import Floats, from_blocks, padded, to_blocks
from pyfmrt.convert.contents import Contents
from pyfmrt.convert.exported import Dense
from pyfmrt.convert.imported import Foreign
from pyfmrt.convert.options import Options, recorded_link, required
from pyfmrt.convert.source import Source
from pyfmrt.convert.text import Text, quoted
from pyfmrt.settings import Rules

_NORM_POWERS = {"linear": 0, "fm": 2, "ffm": 1}  # of each score function, unless --no-norm
_LOSSES = {"logistic": "cross-entropy", "identity": "squared"}
_MAX_FLOATS = 2**32 - 1
_LAST_LABEL = re.compile(rb"i_\d+:|v_(\d{1,18})(?:_(\d{1,18}))?:")


def _counted(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def _is_text(source: Source) -> bool:
    return source.first_text.startswith("bias:")


def recognises(source: Source) -> bool:
    return _is_text(source) or source.start.startswith(tuple(map(_counted, _NORM_POWERS)))


def _rules(function: str, link: str, options: Options) -> Rules:
    advice = "--norm (normalize=True) for xLearn's default, or --no-norm (normalize=False) if it ran with --no-norm"
    normalizes = function != "linear" and required(options.normalize, "whether rows are normalised", advice)
    return Rules(link, normalizes, _NORM_POWERS[function] * normalizes, keep_strays=True, clip=options.clip)


def _read_binary(source: Source, options: Options) -> Foreign:
    starts = {
        (function, link): _counted(function) + _counted(_LOSSES[link]) for function in _NORM_POWERS for link in _LOSSES
    }
    found = [names for names, start in starts.items() if source.start.startswith(start)]
    if not found:
        raise source.refusal("it does not start as an xLearn model does, with a score function and a loss")
    function, link = found[0]
    counts = struct.Struct("<5I" if function == "linear" else "<6I")
    linear_start = len(starts[function, link]) + counts.size
    if source.size < linear_start:
        raise source.refusal("it is cut short inside its xLearn header")
    ids, fields, k, slots, *floats = counts.unpack_from(source.start, linear_start - counts.size)
    columns, k = fields if function == "ffm" else 1, 0 if function == "linear" else k
    row_floats = columns * padded(k) * slots
    vectors_start = linear_start + (ids + 1) * slots * 4
    header = f"xLearn header ({ids:,} ids, {fields:,} fields, k = {k})"
    source.check_size(vectors_start + ids * row_floats * 4, header)
    if slots not in (1, 2, 3) or floats != [ids * slots, ids * row_floats][: len(floats)]:
        raise source.refusal(f"its {header} is damaged: the counts disagree")
    imported.check_shape(source, ids, columns, k)
    rules = _rules(function, recorded_link(link, options), options)
    linear, rows = source.floats(linear_start, slots), source.floats(vectors_start, row_floats)
    bias_slots = linear.read(slice(ids, ids + 1))[0]
    bias, bias_sum = float(bias_slots[0]), float(bias_slots[1]) if slots > 1 else 1.0

    def vectors(piece: slice) -> Floats:
        if function == "ffm":
            return from_blocks(rows.read(piece), columns, slots)
        return rows.read(piece).reshape(-1, 1, slots, padded(k))

    origin, kind = f"xLearn binary ({function})", "ffm" if function == "ffm" else "fm"
    # FTRL's second slot is the same sum of squared gradients as AdaGrad's.
    return Foreign(origin, kind, ids, columns, k, rules, linear.read, vectors, slots > 1, bias, bias_sum)


def _text_assumptions(function: str, k: int) -> list[str]:
    assumed = []
    if function == "linear":
        assumed.append("the model is linear and whole: a TXT file cut before its vectors looks the same")
    if k % 4:
        assumed.append(f"it was not trained with -p ftrl, whose TXT lacks weights at k = {k}; else convert the binary")
    return assumed


def _read_text(source: Source, options: Options) -> Foreign:
    """The file has no header, but its last line gives its shape."""
    text = Text(source)
    last = _LAST_LABEL.fullmatch(text.last_words[0]) if text.last_words else None
    if last is None:
        raise source.refusal(f"it is cut short or padded: it ends in {quoted(text.last_words)}, and not in a weight")
    function = "ffm" if last[2] else "fm" if last[1] else "linear"
    columns = int(last[2] or 0) + 1
    bias = text.number(b"bias:")
    linear, ids = text.table(1, b"i_%d:", until=b"v_")
    if last[1] and int(last[1]) != ids - 1:
        raise source.refusal(
            f"it is cut short or padded: it has {ids:,} ids, and its last vector is {quoted([last[0]])}"
        )
    k = max(len(text.words) - 1, 0)
    imported.check_shape(source, ids, columns, k)
    if last[1]:
        text.check_last_width(k + 1)
    rows, lines = text.table(k, b"v_%d_%d:" if function == "ffm" else b"v_%d:", columns)
    text.finish(lines, 0 if function == "linear" else ids * columns)
    link = required(options.link, "its link", "--link or link=, with logistic for -s 0 to 2, identity for -s 3 to 5")
    return Foreign(
        f"xLearn TXT ({function})",
        "ffm" if function == "ffm" else "fm",
        ids,
        columns,
        k,
        _rules(function, link, options),
        linear.read,
        lambda piece: rows.read(piece).reshape(-1, columns, 1, k),
        bias=bias,
        assumed=_text_assumptions(function, k),
    )


def read(source: Source, options: Options) -> Contents:
    reader = _read_text if _is_text(source) else _read_binary
    return imported.contents_of(source, reader(source, options), options)


def _score_function(model: Dense) -> tuple[str, bool]:
    """The simplest one that scores as the model does, and whether it must normalise to do so."""
    rules = model.rules
    if model.k == 0:
        return ("fm", True) if rules.normalize_linear else ("linear", False)
    normalized = rules.pair_norm_power > 0
    if rules.normalize_linear != normalized and model.has_linear:
        raise model.refusal("it normalises only one of the linear and the pair terms")
    if rules.pair_norm_power == 2 and model.needs_fields:
        raise model.refusal("it divides the pair terms by the square of the norm that xLearn's ffm uses")
    return "ffm" if model.needs_fields or rules.pair_norm_power == 1 else "fm", normalized


def write(file: BinaryIO, contents: Contents) -> list[str]:
    model = Dense(contents, "xLearn")
    if model.rules.link not in _LOSSES:
        raise model.refusal(f"its link is {model.rules.link}, which xLearn lacks")
    if model.rules.clip is not None:
        raise model.refusal("it clips its output, and xLearn does not")
    function, normalized = _score_function(model)
    slots, k = 2 if model.has_sums else 1, max(model.k, 1)
    columns = {"linear": 0, "fm": 1, "ffm": model.fields}[function]
    floats = [model.ids * slots, model.ids * columns * padded(k) * slots][: 1 if function == "linear" else 2]
    if max(floats) > _MAX_FLOATS:
        raise model.refusal(f"it needs {max(floats):,} numbers in one array, and xLearn counts them in 32 bits")
    model.check_gaps(4 * sum(floats) // model.ids)
    counts = [model.ids, columns if function == "ffm" else 0, k, slots, *floats]
    file.write(_counted(function) + _counted(_LOSSES[model.rules.link]) + np.array(counts, "<u4").tobytes())
    file.writelines(rows.astype("<f4").tobytes() for rows in model.linear(slots))
    file.write(np.array([model.bias, model.bias_sum][:slots], "<f4").tobytes())
    for vectors in model.vectors(columns, slots, k) if columns else ():
        file.write(to_blocks(vectors) if function == "ffm" else vectors.astype("<f4").tobytes())
    flags = ["--sigmoid"] * (model.rules.link == "logistic") + ["--no-norm"] * (columns > 0 and not normalized)
    notes = [f"run xlearn_predict with {' '.join(flags)}"] if flags else []
    notes.append(f"it is xLearn's {function}; to train on with -pre, give -p {'adagrad' if model.has_sums else 'sgd'}")
    if not model.rules.keep_strays and model.has_linear:
        notes.append(f"xLearn also scores entries with a field number above {model.fields - 1}, which this model skips")
    return notes
