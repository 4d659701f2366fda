"""libFM's model, which is text."""

from typing import BinaryIO

from pyfmrt.convert import imported
from pyfmrt.convert.blocks import Floats
from pyfmrt.convert.contents import Contents
from pyfmrt.convert.exported import Dense
from pyfmrt.convert.imported import Foreign
from pyfmrt.convert.options import Options, recorded, required
from pyfmrt.convert.source import Source
from pyfmrt.convert.text import Text, quoted
from pyfmrt.settings import Rules

_BIAS, _LINEAR, _VECTORS = b"#global bias W0", b"#unary interactions Wj", b"#pairwise interactions Vj,f"
_FLAGS = {"logistic": "-task c -method sgd", "probit": "-task c -method als", "identity": "-task r -method sgd"}


def recognises(source: Source) -> bool:
    return source.first_text.startswith(tuple(title.decode() for title in (_BIAS, _LINEAR, _VECTORS)))


def _assumptions(options: Options, has_linear: bool) -> list[str]:
    assumed = []
    if options.link == "identity" and options.clip is None:
        assumed.append("values are not clipped; libFM clips them to the training targets' range: give --clip LOW HIGH")
    if not has_linear:
        assumed.append("the file is whole: without linear weights, nothing in it says how many ids it had")
    return assumed


def read(source: Source, options: Options) -> Contents:
    recorded("normalize", False, options.normalize)
    text = Text(source)
    has_bias = text.skip(_BIAS)
    bias = text.number(None) if has_bias else 0.0
    linear, ids = text.table(1, until=b"#") if text.skip(_LINEAR) else (None, 0)
    text.blank_lines = 0
    if not text.skip(_VECTORS):
        raise text.unexpected(quoted([_VECTORS]))
    k = len(text.words)
    imported.check_shape(source, ids, 1, k)
    if k:
        text.check_last_width(k)
    rows, lines = text.table(k, until=b"#")
    if k == 0:  # each id's vector is then an empty line
        lines = text.blank_lines if linear is None else min(text.blank_lines, ids)
    if lines == 0:
        raise text.unexpected("the vectors")
    ids = lines if linear is None else ids
    text.finish(lines, ids)
    choices = ", ".join(f"{link} for {flags}" for link, flags in _FLAGS.items())
    link = required(options.link, "its link", f"--link or link=, with {choices}")
    rules = Rules(link, linear_terms=has_bias or linear is not None, keep_strays=True, clip=options.clip)
    model = Foreign(
        "libFM",
        "fm",
        ids,
        1,
        k,
        rules,
        None if linear is None else linear.read,
        lambda piece: rows.read(piece).reshape(-1, 1, 1, k),
        bias=bias,
        assumed=_assumptions(options, linear is not None),
    )
    return imported.contents_of(source, model, options)


def _lines(rows: Floats) -> bytes:
    """Nine digits give a float32 back exactly."""
    line = b" ".join([b"%.9g"] * rows.shape[1]) + b"\n"
    return line * len(rows) % tuple(rows.reshape(-1).tolist())


def write(file: BinaryIO, contents: Contents) -> list[str]:
    model = Dense(contents, "libFM")
    if model.needs_fields:
        raise model.refusal("it has a vector for each field, and libFM has one for each id")
    if (model.k and model.rules.pair_norm_power) or (model.rules.normalize_linear and model.has_linear):
        raise model.refusal("it normalises rows, and libFM does not")
    k = 2 if model.k == 1 else model.k  # libFM rejects its own files with k = 1
    model.check_gaps(2 * (k + 1))
    file.write(b"%s\n%.9g\n%s\n" % (_BIAS, model.bias, _LINEAR))
    file.writelines(map(_lines, model.linear(1)))
    file.write(_VECTORS + b"\n")
    file.writelines(_lines(vectors[:, 0, 0, :k]) for vectors in model.vectors(1, 1, k))
    notes = [
        f"load it with {_FLAGS[model.rules.link]} -dim 1,1,{k}",
        f"the largest id in libFM's -train and -test files must be {model.ids - 1}, or it will not use the weights",
    ]
    if model.rules.link == "identity":
        ours = "does not clip" if model.rules.clip is None else "clips from {:g} to {:g}".format(*model.rules.clip)
        notes.append(f"libFM clips values to the range of the targets in its -train file; this model {ours}")
    return notes
