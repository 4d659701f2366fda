"""Opens a file of any kind that pyfmrt saves."""

from pyfmrt import checks, container, files, modelfile
from pyfmrt.header import holds_switch
from pyfmrt.model import Model, assembled
from pyfmrt.switch import switchfile
from pyfmrt.switch.switch import SpaceSwitch, resumed


def load(path: files.PathArgument, mmap: bool = False, verify: bool = True) -> Model | SpaceSwitch:
    """Reads the file of a model, or of a switch.

    With `mmap`, the model is scored in place and only scores, and processes share its memory. Without
    `verify`, the weights' checksum is not read, so that mapping takes no longer for a larger file.
    """
    mapped, verify = checks.flag("mmap", mmap), checks.flag("verify", verify)
    with modelfile.opened(path) as file:
        if holds_switch(container.Reader(file).header):
            return resumed(switchfile.read(file, mapped, verify))
        return assembled(modelfile.read(file, mapped, verify))
