"""Opens a file of any kind that pyfmrt saves."""

from typing import BinaryIO

from pyfmrt import checks, container, files, modelfile
from pyfmrt.header import holds_recommender, holds_switch
from pyfmrt.model import Model, assembled
from pyfmrt.recommender import Recommender, recommender, recommenderfile
from pyfmrt.switch import switchfile
from pyfmrt.switch.switch import SpaceSwitch, resumed


def _scorer(file: BinaryIO, header: object, mapped: bool, verify: bool) -> Model | SpaceSwitch:
    if holds_switch(header):
        return resumed(switchfile.read(file, mapped, verify))
    return assembled(modelfile.read(file, mapped, verify))


def load(path: files.PathArgument, mmap: bool = False, verify: bool = True) -> Model | SpaceSwitch:
    """`pyfmrt.load`, for callers that go on to score rows: it refuses the file of a recommender."""
    mapped, verify = checks.flag("mmap", mmap), checks.flag("verify", verify)
    with modelfile.opened(path) as file:
        return _scorer(file, container.Reader(file).header, mapped, verify)


def load_any(path: files.PathArgument, mmap: bool = False, verify: bool = True) -> Model | SpaceSwitch | Recommender:
    """Reads the file of a model, a switch or a recommender.

    With `mmap`, the model is scored in place and only scores, and processes share its memory. Without
    `verify`, the weights' checksum is not read, so that mapping takes no longer for a larger file.
    """
    mapped, verify = checks.flag("mmap", mmap), checks.flag("verify", verify)
    with modelfile.opened(path) as file:
        header = container.Reader(file).header
        if holds_recommender(header):
            return recommender.resumed(recommenderfile.read(file, mapped, verify))
        return _scorer(file, header, mapped, verify)
