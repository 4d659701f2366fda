"""The converter as Python calls on a live model."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyfmrt.convert import formats, native
from pyfmrt.convert.options import RATES, Options
from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model
from pyfmrt.optimizers import AdaGrad
from pyfmrt.scorer import model_snapshot
from pyfmrt.switch import SpaceSwitch
from pyfmrt.util import files


def import_model(
    path: files.PathArgument,
    format: str | None = None,
    *,
    fields: Sequence[str] | None = None,
    normalize: bool | None = None,
    link: str | None = None,
    clip: tuple[float, float] | None = None,
    optimizer: AdaGrad | None = None,
    config: files.PathArgument | Mapping[str, Any] | None = None,
) -> Model:
    """Reads a "libffm", "xlearn", "libfm", "deepctr-torch", "json" or "pyfmrt" file. `format` is detected by default.

    `fields` names the numbered fields, in order. `normalize`, `link`, `clip` and `config` give what the file does not
    record, and `optimizer` has the rates to go on learning at. `metadata["pyfmrt.converted"]` lists what else was
    assumed.
    """
    if optimizer is not None and not isinstance(optimizer, AdaGrad):
        raise InputError(f"optimizer must be an AdaGrad(...), not {short_repr(optimizer)}")
    rates = {} if optimizer is None else {name: getattr(optimizer, name) for name in RATES}
    options = Options(fields, normalize, link, clip, rates, optimizer is not None and optimizer.per_weight, config)
    with formats.opened(path, format, options) as contents:
        return native.model_of(contents)


def export_model(
    model: Model, path: files.PathArgument, format: str | None = None, *, dtype: str | None = None
) -> list[str]:
    """Writes a "libffm", "xlearn", "libfm", "json" or "pyfmrt" file, or says why that cannot give the same scores.

    The default is "json" for a path that ends in .json, and otherwise "pyfmrt". `dtype` freezes those two.
    Returns what the file cannot record and its user must know, such as the flags to predict with.
    """
    if isinstance(model, SpaceSwitch):
        raise InputError("export takes a plain model, and this is a SpaceSwitch: finish or abandon the switch first")
    if not isinstance(model, Model):
        raise InputError(f"the first argument must be a model, not {short_repr(model)}")
    target = formats.target(files.path_text(path), format, dtype)
    with model_snapshot(model) as snapshot, files.replacing(path) as file:
        return target.write(file, native.contents_of(snapshot))
