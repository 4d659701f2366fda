"""Opens a file of any kind that pyfmrt saves."""

from typing import Any, BinaryIO

from pyfmrt.model import Model, assembled
from pyfmrt.recommender import recommender, recommenderfile
from pyfmrt.storage import container, modelfile
from pyfmrt.storage.header import holds_recommender, holds_switch
from pyfmrt.switch import switchfile
from pyfmrt.switch.switch import SpaceSwitch, resumed
from pyfmrt.util import checks, files


def _read_model(file: BinaryIO, mapped: bool, verify: bool) -> Model:
    return assembled(modelfile.read(file, mapped, verify))


def _read_scorer(file: BinaryIO, mapped: bool, verify: bool) -> Model | SpaceSwitch:
    if holds_switch(container.Reader(file).header):
        return resumed(switchfile.read(file, mapped, verify))
    return _read_model(file, mapped, verify)


def load_model(path: files.PathArgument) -> Model:
    """Refuses the file of a switch or a recommender."""
    with modelfile.opened(path) as file:
        return _read_model(file, False, True)


def load_scorer(path: files.PathArgument, mmap: bool = False) -> Model | SpaceSwitch:
    """Refuses the file of a recommender."""
    with modelfile.opened(path) as file:
        return _read_scorer(file, mmap, True)


def load(path: files.PathArgument, mmap: bool = False, verify: bool = True) -> Any:
    """Reads the file of a Model, a SpaceSwitch or a Recommender, and returns that.

    With `mmap`, the model is scored in place and only scores, and processes share its memory. Without
    `verify`, the weights' checksum is not read, so that mapping takes no longer for a larger file.
    """
    mapped, verify = checks.flag("mmap", mmap), checks.flag("verify", verify)
    with modelfile.opened(path) as file:
        if holds_recommender(container.Reader(file).header):
            return recommender.resumed(recommenderfile.read(file, mapped, verify))
        return _read_scorer(file, mapped, verify)
