"""Damages model files and puts them to every use. For a long run: python tests/model_fuzzer.py FIRST_SEED END_SEED

Whatever a file holds, each call raises a pyfmrt.Error or gives finite scores. A file that was verified is a model like
any other: what it saves can be loaded.
"""

import contextlib
import copy
import faulthandler
import functools
import io
import math
import operator
import random
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import msgpack
import numpy as np
from samples import FIELDS, mixed_rows
from support import cap_memory, file_of

import pyfmrt
from pyfmrt import container, modelfile
from pyfmrt.header import Header

ROWS, LABELS = mixed_rows(12, seed=1)
NUMBERED = [(0, 3, 1.0), (0, 2**64 - 1, -2.0), (9, 4, 0.5)]
MODELS = {
    "linear": lambda: pyfmrt.FM(FIELDS, k=0, optimizer=pyfmrt.SGD()),
    "fm": lambda: pyfmrt.FM(FIELDS, k=3, normalize=True, negative_rate=0.5),
    "adaptive": lambda: pyfmrt.FM(FIELDS, optimizer=pyfmrt.SGD(adaptive_l2=True), task="regression"),
    "ffm": lambda: pyfmrt.FFM(FIELDS, max_features=30),
    "per_weight": lambda: pyfmrt.FFM(FIELDS, optimizer=pyfmrt.AdaGrad(per_weight=True), on_unknown_field="add"),
    "counting": lambda: pyfmrt.FM(FIELDS, min_count=2),
}
SUBJECTS = [(name, None) for name in MODELS] + [("ffm", "float32"), ("fm", "float16"), ("ffm", "int8")]
RAW_CASES, CASES_FOR_AN_ARRAY = 30, 8
WHOLE_NUMBERS = [-(2**63), -1, 0, 1, 2, 5, 1024, 4095, 65535, 10**8, 2**31, 2**32, 2**61, 2**63, 2**64 - 1]
FRACTIONS = [math.nan, math.inf, -math.inf, 1e300, 3.4e38, -3.4e38, 1e20, 1e15, -1e15, 1000.0, 0.5, 1e-30, 1e-45, 0.0]
WORDS = ["", "x\n\0", "fm", "ffm", "float16", "int8", "id", "numeric", "edges", "site", "sgd", "adagrad", "add"]
WORDS += ["identity", "probit", "switch", "recommender"]
OTHERS = [None, True, False, b"\xff", [], [0, 1], [[]], ["switch"], {}, {"a": 1}, {b"a": 1}, msgpack.ExtType(1, b"")]
VALUES = [*WHOLE_NUMBERS, *FRACTIONS, *WORDS, *OTHERS]
MOST_BYTES = 8 << 20  # of a file whose arrays are made to fit its header


@functools.cache
def sound_file(name, dtype):
    model = MODELS[name]()
    model.add_field("gone")
    model.learn_many(*mixed_rows(40))
    model.remove_field("gone")
    model.metadata["owner"] = ["ads", 1]
    return file_of(model.freeze(dtype) if dtype else model)


def rewritten(data, change, refit=False):
    """A file with wrong contents and right checksums. `refit` gives the arrays the sizes that the header calls for."""
    whole = msgpack.unpackb(data)
    header = whole["header"]
    arrays = {
        name: np.frombuffer(b"".join(part for _, part in parts), np.uint8).copy()
        for name, parts in whole["data"].items()
    }
    extents = {name: container.Extent(**extent) for name, extent in header.pop("arrays").items()}
    change(header, arrays)
    if refit:
        with contextlib.suppress(pyfmrt.Error):
            wanted = modelfile.extents_of(Header.from_map(header))
            sizes = {name: extent.rows * extent.row_bytes for name, extent in wanted.items()}
            if sum(sizes.values()) < MOST_BYTES:
                extents = wanted
                arrays = {name: np.resize(arrays.get(name, arrays["weights"]), size) for name, size in sizes.items()}
    file = io.BytesIO()
    container.write(file, header, {name: (extents[name], [arrays[name]]) for name in arrays})
    return file.getvalue()


def paths(value):
    """The keys that lead to each value of a header."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in paths(value[key]))


def change_header(chance, path, header, _):
    """A value of the same type is likelier, as it gets further."""
    owner, key = functools.reduce(operator.getitem, path[:-1], header), path[-1]
    alike = [value for value in VALUES if type(value) is type(owner[key])]
    value = copy.deepcopy(chance.choice(chance.choice([VALUES, alike or VALUES])))
    if chance.random() < 0.05:
        del owner[key]
    elif chance.random() < 0.05 and isinstance(owner, dict):
        owner["added"] = value
    else:
        owner[key] = value


def change_array(chance, name, _, arrays):
    """One number of an array, or numbers at even steps."""
    dtype = chance.choice(["<f4", "<f4", "<f2", "<u4", "<u8", "u1"])
    numbers = arrays[name][: len(arrays[name]) // 8 * 8].view(dtype)
    step = chance.choice([len(numbers), chance.randint(1, 40)])
    chosen = numbers[chance.randrange(step) :: step]
    if chance.random() < 0.2:
        chosen[:] = np.random.default_rng(chance.getrandbits(32)).choice(numbers, len(chosen))
    else:
        with np.errstate(over="ignore"):
            chosen[:] = np.array(chance.choice(FRACTIONS if "f" in dtype else WHOLE_NUMBERS)).astype(dtype)


def with_raw_damage(chance, data):
    """Bytes changed, dropped or repeated. Half of the time the checksums are then mended, where they can be found."""
    data = bytearray(data)
    header_end = data.index(b"header_crc32")
    for _ in range(chance.randint(1, 3)):
        at, size = chance.randrange(chance.choice([header_end, len(data)])), chance.choice([1, 1, 1, 4, 64])
        data[at : at + size] = chance.choice([chance.randbytes(size)] * 4 + [b"\xdd" * size, b"", data[at : at + 99]])
    if chance.random() < 0.5:
        for end in (data.find(b"header_crc32") + len("header_crc32"), len(data) - 5):
            data[end : end + 5] = b"\xce" + zlib.crc32(data[:end]).to_bytes(4, "big")
    return bytes(data)


def damaged_files(chance, data):
    """Raw damage, then a wrong value in each place of the header, then wrong numbers in each array."""
    for _ in range(RAW_CASES):
        yield "raw damage", with_raw_damage(chance, data)
    whole = msgpack.unpackb(data)
    del whole["header"]["arrays"]  # raw damage reaches these
    for path in paths(whole["header"]):
        yield path, rewritten(data, functools.partial(change_header, chance, path), refit=chance.random() < 0.7)
    for name in [*whole["data"]] * CASES_FOR_AN_ARRAY:
        yield name, rewritten(data, functools.partial(change_array, chance, name))


def check_scores(model, verified):
    calls = [
        lambda: model.score(ROWS[0], raw=True),
        lambda: model.score(NUMBERED),
        lambda: model.score_many(ROWS),
        lambda: model.score_candidates(ROWS[1], model.prepare(ROWS)),
        lambda: model.explain(ROWS[2])["raw" if verified else "bias"],  # it shows the weights as they are
    ]
    for call in calls:
        with contextlib.suppress(pyfmrt.Error):
            assert np.isfinite(call()).all()


def use(model, verified, path):
    """Every call may refuse, and none may fail in another way."""
    check_scores(model, verified)
    calls = [
        lambda: (repr(model), model.stats()),
        lambda: model.learn(ROWS[0], 1),
        lambda: model.add_field("late"),
        lambda: model.learn_many([{**row, "late": 1, "item": 99 + place} for place, row in enumerate(ROWS)], LABELS),
        lambda: model.forget("site", "s1"),
        lambda: model.remove_field("tags"),
        lambda: check_scores(model.freeze("int8"), verified),
    ]
    for call in calls:
        with contextlib.suppress(pyfmrt.Error):
            call()
    check_scores(model, verified)
    with contextlib.suppress(*[] if verified else [pyfmrt.Error]):
        path.write_bytes(file_of(model))  # what `save` writes, without waiting for the disk
        assert np.isfinite(pyfmrt.load(path).score({}))


def load_and_use(path, mmap, verify):
    """False if the file is refused."""
    try:
        model = pyfmrt.load(path, mmap, verify)
    except pyfmrt.ModelFileError:
        return False
    with np.errstate(**{} if verify else {"all": "ignore"}):
        use(model, verify, path.with_name("saved.fmrt"))
    return True


def fuzz(seeds):
    """Each seed takes the next model in turn. Returns how many loads were refused, and how many were used."""
    outcomes = []
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "the model has no field")
    cap_memory(300 << 20)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "damaged.fmrt")
        for seed in seeds:
            for place, data in damaged_files(random.Random(seed), sound_file(*SUBJECTS[seed % len(SUBJECTS)])):
                print(f"seed {seed}: {place}", file=sys.stderr)  # first, in case of a crash
                faulthandler.dump_traceback_later(60, exit=True)
                path.write_bytes(data)
                for mmap in (False, True):  # a file that passes gives the same model unverified
                    outcomes.append(load_and_use(path, mmap, verify=True) or load_and_use(path, mmap, verify=False))
    faulthandler.cancel_dump_traceback_later()
    return outcomes.count(False), outcomes.count(True)


if __name__ == "__main__":
    print(*fuzz(range(int(sys.argv[1]), int(sys.argv[2]))))
