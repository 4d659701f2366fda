"""The files that paths stand for: globs, folders as Spark and Hive write them, and zip archives."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from pyfmrt.data.origins import Origin
from pyfmrt.errors import InputError
from pyfmrt.util import files

Paths = files.PathArgument | Iterable[files.PathArgument]
_MARKER = re.compile(r"_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_.*)|.*(\.crc|_\$folder\$)")
_NOT_DATA = re.compile(rf"{_MARKER.pattern}|\..*|_[^=]*|.*\.(tmp|inprogress)|(?i:readme|license)(\.\w+)?", re.DOTALL)
_PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def _files_in(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    with files.reporting(folder, InputError):
        names = sorted(os.listdir(folder))
    if "_delta_log" in names or ".hoodie" in names:
        raise InputError(
            f"{files.printable(folder)}: this is a Delta or Hudi table, whose files also hold rows that were deleted: "
            "export it as Parquet"
        )
    above = (*above, os.path.realpath(folder))
    for path in (os.path.join(folder, name) for name in names if not _NOT_DATA.fullmatch(name)):
        if not os.path.isdir(path):
            yield path
        elif os.path.realpath(path) not in above:  # a link may lead back
            yield from _files_in(path, above)


def _partitions(path: str, own_from: int) -> dict[str, str]:
    """Those of the folders from the place `own_from` on, and of any that lead straight to them."""
    folders, found = path.split(os.sep)[:-1], dict[str, str]()
    for place in reversed(range(len(folders))):
        if match := _PARTITION.fullmatch(folders[place]):
            found.setdefault(unquote(match[1]), "" if match[2] == _NULL_PARTITION else unquote(match[2]))
        elif place < own_from:
            break
    return dict(reversed(found.items()))


def _origins(path: str, own_from: int) -> Iterator[Origin]:
    origin = Origin(path)
    if (members := origin.members()) is None:
        members = {"": origin}
    for name in sorted(members):
        if not any(map(_NOT_DATA.fullmatch, name.split("/"))):
            member, whole = members[name], os.path.join(path, name) if name else path
            member.partitions = _partitions(whole, own_from)
            member.own_partitions = frozenset(_partitions(os.sep.join(whole.split(os.sep)[own_from:]), 0))
            yield member


def _expanded(given: str, is_alone: bool) -> list[Origin]:
    is_pattern = glob.escape(given) != given and not os.path.exists(given)
    matches = sorted(glob.glob(given, recursive=True)) if is_pattern else [given]
    if not matches:
        raise InputError(f"{files.printable(given)}: no file matches")
    parts = given.rstrip(os.sep).split(os.sep)
    own_from = next((at for at, part in enumerate(parts) if is_pattern and glob.escape(part) != part), len(parts))
    if is_pattern or not is_alone:  # a shell may have expanded the pattern
        matches = [path for path in matches if not any(map(_MARKER.fullmatch, path.split(os.sep)[own_from - 1 :]))]
    found = (
        inner for path in matches for inner in (_files_in(path) if path != "-" and os.path.isdir(path) else [path])
    )
    return [origin for path in dict.fromkeys(found) for origin in _origins(path, own_from)]


def origins_of(paths: Paths) -> list[Origin]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    given = list(map(files.path_text, paths if several else [paths]))  # type: ignore[arg-type]
    if not given:
        raise InputError("paths is empty")
    origins = [origin for path in given for origin in _expanded(path, len(given) == 1)]
    if not origins:
        raise InputError(f"{files.printable(given[0])}: there is no data file in it")
    return origins
