"""Noise and sampling, from a cryptographic generator that the system seeds. pyfmrt holds none of its state."""

import math

import numpy as np
from numpy.typing import NDArray

from pyfmrt.privacy._noise import add_noise

try:  # OpenSSL's generator reseeds after a fork, and is several times as fast as the system's
    from ssl import RAND_bytes as _random_bytes
except ImportError:
    from os import urandom as _random_bytes

_PIECE_WORDS = 1 << 14  # they stay in the cache until they are used
_SPARE_WORDS = 128


def _words(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(_random_bytes(8 * count), np.uint64)


def noised(sums: NDArray[np.int64], deviation: float) -> NDArray[np.float32]:
    out, done = np.empty(len(sums), np.float32), 0
    while done < len(sums):
        words = _words(min(len(sums) - done, _PIECE_WORDS) + _SPARE_WORDS)
        done += add_noise(sums[done:], deviation, words, out[done:])
    return out


def poisson_sample(rows: int, rate: float) -> NDArray[np.int64]:
    """Each row number with this chance, independently. The gaps between them are drawn, as they are far fewer."""
    if rate >= 1:
        return np.arange(rows)
    picks, last = [np.empty(0)], -1.0
    while last < rows - 1:
        uniform = (_words(int((rows - last) * rate) + _SPARE_WORDS) + 1.0) / 2.0**64
        picks.append(last + np.cumsum(np.floor(np.log(uniform) / math.log1p(-rate)) + 1))
        last = picks[-1][-1]
    drawn = np.concatenate(picks)
    return drawn[drawn < rows].astype(np.int64)
