"""libpyfmrt through ctypes, with rows given as Python's calls take them."""

import ctypes
import itertools
import os
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int32, c_size_t, c_uint64, c_void_p

from support.helpers import ROOT

BUILT = ROOT / "build" / "libpyfmrt"
BAD_ARGUMENT, BAD_VALUE, BAD_FILE, CANNOT_READ, NO_MEMORY = range(1, 6)


class Value(ctypes.Structure):
    _fields_ = (("field", c_int32), ("weight", c_float), ("text", c_char_p), ("size", c_size_t), ("number", c_double))


class RefusedError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


lib = ctypes.CDLL(str(BUILT / "lib" / "libpyfmrt.so"))
lib.pyfmrt_score.argtypes = c_void_p, POINTER(Value), c_size_t, c_void_p, c_void_p
lib.pyfmrt_prepare.argtypes = c_void_p, POINTER(Value), c_void_p, c_size_t, c_void_p, c_void_p
lib.pyfmrt_score_candidates.argtypes = (
    c_void_p,
    POINTER(Value),
    c_size_t,
    c_void_p,
    c_void_p,
    c_size_t,
    *[c_void_p] * 2,
)


def call(function, *arguments):
    error = ctypes.create_string_buffer(256)
    if code := function(*arguments, error):
        raise RefusedError(code, error.value.decode(errors="replace"))


def array(kind, items):
    return (kind * len(items))(*items)


def _numbered(field, id, value):
    text = str(id).encode() if id >= 2**53 else None
    return Value(-2 - field, value, text, len(text or b""), id)  # PYFMRT_NUMBERED


class CModel:
    def __init__(self, path):
        self.handle, self._prepared = c_void_p(), []
        call(lib.pyfmrt_open, os.fsencode(path), byref(self.handle))

    def __del__(self):
        lib.pyfmrt_close(self.handle)
        for candidates, _ in self._prepared:
            lib.pyfmrt_free_candidates(candidates)

    def refresh(self):
        self.version = c_uint64()
        call(lib.pyfmrt_refresh, self.handle, byref(self.version))
        return self.version.value

    def _values(self, name, value):
        field = lib.pyfmrt_field(self.handle, name.encode())
        items = value if isinstance(value, list | dict) else [value]
        for item in items or [None]:
            weight = value[item] if isinstance(value, dict) and value else 1
            if isinstance(item, str):
                yield Value(field, weight, item.encode(), len(item.encode()), 0)
            else:
                yield Value(field, weight, None, 0, float("nan") if item is None else item)

    def values(self, row):
        """The fields take turns, so those with several values do not lie together. A list is a numbered row."""
        if isinstance(row, list):
            return [_numbered(*item) for item in row]
        turns = itertools.zip_longest(*itertools.starmap(self._values, row.items()))
        return [value for turn in turns for value in turn if value is not None]

    def score(self, row):
        values, score = self.values(row), c_double()
        call(lib.pyfmrt_score, self.handle, array(Value, values), len(values), byref(score))
        return score.value

    def prepare(self, rows):
        rows, candidates = list(map(self.values, rows)), c_void_p()
        starts = array(c_size_t, list(itertools.accumulate(map(len, rows), initial=0)))
        values = array(Value, list(itertools.chain(*rows)))
        call(lib.pyfmrt_prepare, self.handle, values, starts, len(rows), byref(candidates))
        self._prepared.append((candidates, len(rows)))
        return self._prepared[-1]

    def score_candidates(self, context, prepared, select=None):
        values, (candidates, count) = self.values(context), prepared
        scores = (c_double * (count if select is None else len(select)))()
        chosen = None if select is None else array(c_size_t, select)
        arguments = array(Value, values), len(values), candidates, chosen, len(scores), scores
        call(lib.pyfmrt_score_candidates, self.handle, *arguments)
        return list(scores)
