"""What is served is a model or a switch. Here the two are made to look alike: as scoring models by role."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

from pyfmrt.errors import InputError, shown
from pyfmrt.model import Model, assembled
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.header import holds_switch
from pyfmrt.storage.snapshot import Image, Parts
from pyfmrt.switch import state, switchfile
from pyfmrt.switch.switch import SpaceSwitch, resumed
from pyfmrt.switch.switchfile import PHASES, SwitchImage

Served = Model | SpaceSwitch
ServedImage = Image | SwitchImage
SOLE = ""  # the role of a plain model


def learnable(name: str, model: object) -> Served:
    if isinstance(model, SpaceSwitch):
        model._check_open()
    elif isinstance(model, Model):
        model._check_writable()
    else:
        raise InputError(f"{name} must be a model, such as an FM or an FFM, or a SpaceSwitch, not {shown(model)}")
    return model


def stats(model: Served) -> dict[str, Any]:
    if isinstance(model, SpaceSwitch) and (phase := model.phase) in PHASES:
        return {**model.stats(), "switch_phase": phase, "switch_weight": model.weights[0]}
    return {**model.stats(), "switch_rows": None, "switch_phase": None, "switch_weight": None}


def scoring_image(model: Served) -> ServedImage:
    return model._image(scoring_only=True) if isinstance(model, SpaceSwitch) else model._image()


def by_role(image: ServedImage) -> Mapping[str, Image]:
    return image.scoring if isinstance(image, SwitchImage) else {SOLE: image}


def write(file: BinaryIO, image: ServedImage, dtype: str | None = None) -> None:
    if isinstance(image, SwitchImage):
        image.write(file, dtype)
    else:
        modelfile.write(file, image, dtype)


class Scorer(NamedTuple):
    """All that a replica scores with. `switch` says how the models are joined."""

    models: Mapping[str, Parts]
    switch: state.State | None

    def served(self) -> Served:
        if self.switch is None:
            return assembled(self.models[SOLE])
        return resumed(replace(self.switch, models=self.models))


def check_frame(file: BinaryIO) -> None:
    """Checks the header and the size, and reads no weights."""
    if holds_switch(container.Reader(file).header):
        switchfile.read_headers(file)
    else:
        modelfile.read_header(file, verify=False)


def mapped(file: BinaryIO) -> Scorer:
    if not holds_switch(container.Reader(file).header):
        return Scorer({SOLE: modelfile.read(file, mapped=True)}, None)
    switch = switchfile.read(file, mapped=True)
    return Scorer(switch.models, switch)
