"""Opens a file of any kind that pyfmrt saves."""

import contextlib
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

from pyfmrt.model import Model, from_parts
from pyfmrt.recommender import recommender, recommenderfile
from pyfmrt.storage import container, mapping, modelfile
from pyfmrt.storage.header import holds_recommender, holds_switch
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.storage.snapshot import SOLE
from pyfmrt.switch import switchfile
from pyfmrt.switch.state import State
from pyfmrt.switch.switch import SpaceSwitch, from_state
from pyfmrt.util import checks, files

_SMALL_BYTES = 1 << 20  # not worth sharing


class ScorerParts(NamedTuple):
    """A scorer's models by role. `switch` says how a switch joins them."""

    models: Mapping[str, ModelParts]
    switch: State | None


def restore(parts: ScorerParts) -> Model | SpaceSwitch:
    if parts.switch is None:
        return from_parts(parts.models[SOLE])
    return from_state(replace(parts.switch, models=parts.models))


def read_parts(file: BinaryIO, mapped: bool, verify: bool = True) -> ScorerParts:
    if not holds_switch(container.Reader(file).header):
        return ScorerParts({SOLE: modelfile.read(file, mapped, verify)}, None)
    switch = switchfile.read(file, mapped, verify)
    return ScorerParts(switch.models, switch)


def check_header(file: BinaryIO) -> None:
    """Checks a scorer's header and size, and reads no weights."""
    if holds_switch(container.Reader(file).header):
        switchfile.read_headers(file)
    else:
        modelfile.read_header(file, verify=False)


def check_scorer(path: files.PathArgument) -> None:
    """Checks a scorer's header, size and checksum, and holds none of it."""
    with modelfile.opened(path) as file:
        check_header(file)
        container.Reader(file).verify()


def load_model(path: files.PathArgument) -> Model:
    """Refuses the file of a switch or a recommender."""
    with modelfile.opened(path) as file:
        return from_parts(modelfile.read(file))


def load_scorer(path: files.PathArgument, scoring_only: bool = False) -> Model | SpaceSwitch:
    """Refuses the file of a recommender."""
    with modelfile.opened(path) as file:
        return restore(read_parts(file, scoring_only))


def _to_map(file: BinaryIO) -> contextlib.AbstractContextManager[BinaryIO]:
    if os.fstat(file.fileno()).st_size <= _SMALL_BYTES:
        return contextlib.nullcontext(file)
    return mapping.shared(file, logging.getLogger("pyfmrt").warning)


def load(path: files.PathArgument, mmap: bool = False, verify: bool = True) -> Any:
    """Reads the file of a Model, a SpaceSwitch or a Recommender.

    With `mmap`, the model only scores, and all of this user's processes share its memory. They map a copy in
    `pyfmrt-UID` under `TMPDIR`, so overwriting the file cannot harm them. A file under 1 MiB is simply read.
    `verify=False` trusts the file and skips its checksum.
    """
    mapped, verify = checks.flag("mmap", mmap), checks.flag("verify", verify)
    with modelfile.opened(path) as original:
        is_recommender = holds_recommender(container.Reader(original).header)
        with _to_map(original) if mapped else contextlib.nullcontext(original) as file:
            if is_recommender:
                return recommender.from_state(recommenderfile.read(file, mapped, verify))
            return restore(read_parts(file, mapped, verify))
