"""What a Runtime and a Replica ask of the model or the switch that they serve."""

from typing import Any

from pyfmrt.errors import InputError, short_repr
from pyfmrt.model import Model
from pyfmrt.scorer import Scorer, check_writable
from pyfmrt.switch.switch import SpaceSwitch
from pyfmrt.switch.switchfile import PHASES


def learnable(name: str, model: object) -> Scorer:
    if not isinstance(model, Model | SpaceSwitch):
        raise InputError(f"{name} must be a model, such as an FM or an FFM, or a SpaceSwitch, not {short_repr(model)}")
    check_writable(model)
    return model


def stats(model: Scorer) -> dict[str, Any]:
    if isinstance(model, SpaceSwitch) and (phase := model.phase) in PHASES:
        return {**model.stats(), "switch_phase": phase, "switch_weight": model.weights[0]}
    return {**model.stats(), "switch_rows": None, "switch_phase": None, "switch_weight": None}
