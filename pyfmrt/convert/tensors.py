"""Named tensors, from NumPy's .npz or PyTorch's .pt. Both are zip archives, and neither is allowed to run code."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from pyfmrt.convert.blocks import Floats
from pyfmrt.convert.source import Source
from pyfmrt.errors import Error, InputError, short_repr

_NAME_AT = 30  # in a zip archive's first entry, whose name's length stands four bytes before
_FREE_BYTES = 16 << 20
_MAX_GROWTH = 20  # trained weights hardly compress, so more than this is no model
_SAVE_AN_NPZ = "numpy.savez(path, **{name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()})"


def _first_name(source: Source) -> bytes:
    size = int.from_bytes(source.start[_NAME_AT - 4 : _NAME_AT - 2], "little")
    return source.start[_NAME_AT : _NAME_AT + size] if source.start.startswith(b"PK\x03\x04") else b""


def recognises(source: Source) -> bool:
    return _first_name(source).endswith((b".npy", b"/data.pkl"))


@contextlib.contextmanager
def _unpacking(what: str) -> Iterator[None]:
    """zipfile, NumPy and torch answer damage with nearly every kind of exception."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what} ({type(error).__name__}: {short_repr(str(error))})") from None


def _check_growth(source: Source, size: int) -> None:
    if size > _FREE_BYTES + _MAX_GROWTH * source.size:
        raise InputError(f"its {source.size:,} bytes would unpack to {size:,}: if that is right, save it uncompressed")


def _array(file: IO[bytes], name: str, size: int) -> Any:
    """NumPy allocates what a header claims before it reads, so the claim is checked first."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "fi":
        raise InputError(f"{short_repr(name)} holds {short_repr(dtype.name)}, and not numbers")
    if math.prod(shape) * dtype.itemsize != size - file.tell():
        raise InputError(
            f"{short_repr(name)} is cut short or padded: its header describes the shape {short_repr(shape)}"
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _from_npz(archive: zipfile.ZipFile) -> dict[str, Any]:
    arrays = {}
    for member in archive.infolist():
        if (name := member.filename.removesuffix(".npy")) in arrays:
            raise InputError(f"it holds {short_repr(name)} twice")
        with archive.open(member) as file:
            arrays[name] = _array(file, name, member.file_size)
    return arrays


def _from_pt(source: Source, archive: zipfile.ZipFile) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise InputError(f"a .pt file needs torch: pip install torch, or save an .npz by {_SAVE_AN_NPZ}") from None
    # torch does not check the sums, and writes zeros for them if told to.
    if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
        raise InputError(f"it is damaged: {short_repr(damaged)} fails its checksum")
    source.file.seek(0)
    not_tensors = "it is damaged, or not what torch.save(model.state_dict(), path) writes"
    with _unpacking(not_tensors):
        state = torch.load(source.file, map_location="cpu", weights_only=True)
    if not isinstance(state, Mapping) or not all(isinstance(tensor, torch.Tensor) for tensor in state.values()):
        raise InputError(not_tensors)
    _check_growth(source, 4 * sum(tensor.numel() for tensor in state.values()))  # a view may repeat its storage
    if unreal := [name for name, tensor in state.items() if tensor.is_complex()]:
        raise InputError(f"{short_repr(unreal[0])} holds complex numbers")
    return {str(name): tensor.detach().float().numpy() for name, tensor in state.items()}


def read(source: Source) -> dict[str, Floats]:
    """All of them, as finite float32."""
    with source.blamed(), _unpacking("it is cut short, damaged, or not an .npz or .pt file"):
        with zipfile.ZipFile(source.file) as archive:
            members = archive.infolist()
            # The other methods unpack without a bound.
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise InputError("it is compressed in a way that neither NumPy nor torch uses")
            _check_growth(source, sum(member.file_size for member in members))
            arrays = _from_pt(source, archive) if _first_name(source).endswith(b".pkl") else _from_npz(archive)
        with np.errstate(all="ignore"):
            tensors = {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
        for name, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise InputError(f"{short_repr(name)} is not finite: the file is damaged, or the training diverged")
    return tensors
