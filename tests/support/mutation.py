"""Seeded damage to a file's bytes, and a process in which a crash, a hang or a huge allocation fails a test."""

import json
import os
import re
import struct

from support.helpers import run_python

ROUNDS = int(os.environ.get("PYFMRT_FUZZ", "1"))  # multiplies the number of cases
_NUMBER = re.compile(rb"-?\d+(\.\d+)?")
_NUMBERS = [b"0", b"-1", b"1e400", b"1e38", b"1e-46", b"nan", b"inf", b"0.5", b"9" * 19, b"9" * 5000, b"", b"null"]
_NUMBERS += [b"%d" % (2**bits - less) for bits in (10, 15, 16, 31, 32, 63, 64) for less in (0, 1)]
_MARKS = [*(bytes([mark]) for mark in b'\0\n\r\t ,;:|#"\\[]{}-.e\x80\xff'), b"\xef\xbb\xbf", b"\\ud800", b"\xc2\x85"]
_VALUES = [None, True, False, 0, 1, -1, 0.5, 1024, 10**8, 2**64, 10**400, 3e38, float("nan"), "", "a", "\ud800"]
_VALUES += [[], [0], [[1, 2], [3]], ["a"], {}, {"a": 1}, {"$bytes": 1}, {"$float": []}]
_COUNTS = [struct.pack("<I", count) for count in (0, 1, 1025, 2**16, 2**28, 2**31 - 1, 2**31, 2**32 - 1)]


def mutated(data, random):
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        # Headers and footers hold most of the structure.
        near = min(len(data), int(random.expovariate(1 / 40)))
        at = random.choice([near, len(data) - near, random.randint(0, len(data)), random.randint(0, len(data))])
        end = min(len(data), at + int(random.expovariate(1 / 20)))
        number = _NUMBER.search(data, at)
        start, stop, new = random.choice(
            [
                (at, len(data), b""),
                (at, end, b""),
                (at, at, data[at:end] * random.choice([1, 2, 200])),
                (at, at + 1, random.randbytes(1)),
                (at, at + 1, bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1])),
                (at, at + random.randrange(2), random.choice(_MARKS)),
                (at, at + 4, random.choice(_COUNTS)),
                (*(number.span() if number else (at, at)), random.choice(_NUMBERS)),
                (*(number.span() if number else (at, at)), random.choice(_NUMBERS)),
            ]
        )
        data = data[:start] + new + data[stop:]
    return data


def with_odd_value(document, random):
    """Parsed JSON, in which one member is dropped or has become something else. The document is changed in place."""
    parent = document
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list)) or random.random() < 0.1:
            break
        parent = parent[key]
    if random.random() < 0.1:
        del parent[key]
    else:
        parent[key] = random.choice(_VALUES)
    return document


def in_capped_process(function, folder):
    """Calls function(folder). Its result comes back through JSON."""
    code = f"""
        import json, pathlib, sys, warnings
        from {function.__module__} import {function.__name__} as fuzz
        from support.helpers import cap_memory
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", UserWarning)
        if sys.platform == "linux":
            cap_memory(1 << 30)
        print(json.dumps(fuzz(pathlib.Path(sys.argv[1]))))
    """
    return json.loads(run_python(code, folder, timeout=120 * ROUNDS))
