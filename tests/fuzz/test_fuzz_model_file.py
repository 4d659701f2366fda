"""Whatever a model's file holds, each call raises a pyfmrt.Error or gives finite scores, in bounded time and memory.

A file that was verified gives a model like any other: what it saves can be loaded.
"""

import contextlib
import copy
import functools
import itertools
import random
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

import pyfmrt
from pyfmrt import FFM, FM, DeepFM
from pyfmrt.rows._batch import Batch
from pyfmrt.scorer import describe
from pyfmrt.storage import modelfile
from pyfmrt.storage.header import Header
from support.forged_files import EFFORT, opened, sealed, with_wrong_arrays, with_wrong_headers
from support.helpers import cap_memory, file_of, run_python
from support.mutation import mutated
from support.samples import FIELDS, mixed_rows

ROWS, LABELS = mixed_rows(8, seed=1)
NUMBERED = [(0, 3, 1.0), (0, 2**64 - 1, -2.0), (9, 4, 0.5)]
SMALL = {"k": 3, "hidden": (5, 3)}
BUDGET = {"epsilon": 3, "delta": 1e-6, "batch_size": 4}
MODELS = {
    "linear": lambda: FM(FIELDS, k=0, optimizer=pyfmrt.SGD(), min_count=2),
    "fm": lambda: FM(FIELDS, k=3, optimizer=pyfmrt.SGD(adaptive_l2=True), task="regression"),
    "ffm": lambda: FFM(FIELDS, max_features=30, normalize=True, negative_rate=0.5),
    "ffm-sums": lambda: FFM(FIELDS, optimizer=pyfmrt.AdaGrad(per_weight=True), on_unknown_field="add"),
    "ffm-adam": lambda: FFM(FIELDS, optimizer=pyfmrt.Adam(), buckets=20),
    "deepfm": lambda: DeepFM(FIELDS, **SMALL),
    "deepfm-adam": lambda: DeepFM(FIELDS, **SMALL, optimizer=pyfmrt.Adam(), task="regression"),
    "deepfm-private": lambda: DeepFM(FIELDS, **SMALL, optimizer=pyfmrt.DPAdam(**BUDGET), buckets=20),
    "ffm-private": lambda: FFM(FIELDS, optimizer=pyfmrt.DPSGD(**BUDGET, public=["ids"]), max_features=30),
}
FROZEN = {"float32": "ffm-adam", "float16": "deepfm", "int8": "ffm"}


@functools.cache
def sound_file(name):
    model = MODELS[FROZEN.get(name, name)]()
    model.add_field("gone")
    model.learn_many(*mixed_rows(40))
    model.remove_field("gone")
    model.metadata["owner"] = ["ads", 1]
    return file_of(model.freeze(name) if name in FROZEN else model)


def with_raw_damage(data, chance):
    """In half of the files the checksums are then mended, where they can be found."""
    for number in range(30 * EFFORT):
        header_end = data.index(b"header_crc32")
        cut = chance.choice([header_end, len(data)])
        damaged = bytearray(mutated(data[:cut], chance) + data[cut:])
        for end in (damaged.find(b"header_crc32") + len("header_crc32"), len(damaged) - 5) if number % 2 else ():
            damaged[end : end + 5] = b"\xce" + zlib.crc32(damaged[:end]).to_bytes(4, "big")
        yield f"raw damage {number}", damaged


def with_borrowed_settings(data, chance):
    """Values from other models' headers, and arrays of the sizes that those call for."""
    for _ in range(20 * EFFORT):
        (header, arrays), changes = opened(data), []
        other = opened(sound_file(chance.choice(list(MODELS)[1:] + list(FROZEN))))[0]
        for _ in range(chance.randint(1, 4)):
            part = chance.choice(["settings", "settings", "totals", None])
            ours, theirs = (header[part], other[part]) if part else (header, other)
            changes.append(key := chance.choice(sorted(theirs.keys() - {"arrays"})))
            ours[key] = copy.deepcopy(theirs[key])
        with contextlib.suppress(pyfmrt.Error):
            extents = modelfile.extents_of(Header.from_map(header))
            header["arrays"] = {name: extent._asdict() for name, extent in extents.items()}
            arrays = {
                name: np.resize(np.frombuffer(arrays.get(name, arrays["weights"]), np.uint8), rows * width).tobytes()
                for name, (rows, width, _) in extents.items()
            }
        yield changes, sealed(header, arrays)


def with_wrong_network(data, chance):
    """A network's numbers lie in the header. Those that are zero are mostly padding, which is refused at once."""
    for _ in range(12 * EFFORT):
        header, arrays = opened(data)
        network = header["totals"].get("network", {})
        if network.get(name := chance.choice(["weights", "state"])):
            numbers = np.frombuffer(network[name], np.float32).copy()
            value, step = chance.choice([0, -1, 1e-44, 1e-29, 1e15, 3e38, -3e38, np.nan]), chance.choice([1, 7, 999])
            numbers[np.flatnonzero(numbers)[chance.randrange(step) :: step]] = value
            network[name] = numbers.tobytes()
            yield ("network", name, value, step), sealed(header, arrays)


def forgeries(name):
    data, chance = sound_file(name), random.Random(f"{name} {EFFORT}")
    return itertools.chain(
        with_raw_damage(data, chance),
        with_wrong_headers(data, 1),
        with_wrong_arrays(data, 8),
        with_borrowed_settings(data, chance),
        with_wrong_network(data, chance),
    )


def fits(model, rows):
    """A forged header may have other fields, which these rows then do not fit."""
    parts, batch = describe(model), Batch()
    try:
        parts.schema.codec.encode(rows, batch)
    except pyfmrt.InputError:
        return False
    return not (batch.unknown and parts.settings.on_unknown_field == "error")


def attempt(call, allowed):
    """A call that the model allows must work, and any other must be refused."""
    if allowed:
        return call()
    with pytest.raises(pyfmrt.InputError):
        call()
    return 0


def check_scores(model, verified):
    for rows, call in (
        (ROWS[:1], lambda: model.score(ROWS[0], raw=True)),
        (ROWS, lambda: model.score_many(ROWS)),
        (ROWS, lambda: model.score_candidates(ROWS[1], model.prepare(ROWS))),
        (ROWS[2:3], lambda: model.explain(ROWS[2])["raw" if verified else "bias"]),  # it shows the weights as they are
    ):
        assert np.isfinite(attempt(call, fits(model, rows))).all()
    if fits(model, [NUMBERED]):
        assert np.isfinite(model.score(NUMBERED))


def use(model, verified):
    check_scores(model, verified)
    assert repr(model) and model.stats()["features"] == model.n_features
    settings, writable = describe(model).settings, not describe(model).table.read_only
    attempt(model.privacy_spent, settings.private)
    learns = not settings.private or settings.optimizer.online_share or not describe(model).table.ledger.fit_share
    if learns:
        attempt(lambda: model.learn(ROWS[0], 1), writable and fits(model, ROWS[:1]))
    attempt(lambda: model.add_field("late"), writable and not (settings.fixed_ids and settings.buckets is None))
    later = [{**row, "late": 1, "item": 99 + place} for place, row in enumerate(ROWS)]
    if learns:
        attempt(lambda: model.learn_many(later, LABELS), writable and fits(model, later))
    forgettable = "site" in model.fields and (fits(model, [{"site": "s1"}]) or model.fields["site"] == "numeric")
    attempt(lambda: model.forget("site", "s1"), writable and forgettable)
    attempt(lambda: model.remove_field("tags"), writable and "tags" in model.fields)
    check_scores(model.freeze("int8"), verified)
    check_scores(model, verified)
    with contextlib.suppress(*[] if verified else [pyfmrt.Error]):
        assert np.isfinite(copy.deepcopy(model).score({}))  # which saves and loads, without the disk


def load_and_use(path, mmap, verify):
    """False if the file is refused."""
    try:
        model = pyfmrt.load(path, mmap, verify)
    except pyfmrt.ModelFileError:
        return False
    with np.errstate(**{} if verify else {"all": "ignore"}):
        use(model, verify)
    return True


def fuzz(name, folder):
    """Prints how many loads were refused, and how many were used."""
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "the model has no field")
    cap_memory(300 << 20)
    path, used = Path(folder, "forged.fmrt"), []
    for change, data in forgeries(name):
        path.unlink(missing_ok=True)  # the last one may still be mapped
        path.write_bytes(data)
        try:
            # A file that passes gives the same model unverified.
            used += [load_and_use(path, mmap, True) or load_and_use(path, mmap, False) for mmap in (False, True)]
        except Exception as error:
            raise AssertionError(f"after the change {change}") from error
    print(used.count(False), used.count(True))


@pytest.mark.parametrize("name", [*MODELS, *FROZEN])
@pytest.mark.slow
def test_a_forged_file_is_refused_or_gives_finite_scores(name, tmp_path):
    """After a crash, the file that caused it is in tmp_path."""
    code = "import sys, test_fuzz_model_file; test_fuzz_model_file.fuzz(*sys.argv[1:])"
    refused, used = map(int, run_python(code, name, tmp_path, timeout=120 * EFFORT).split())
    assert refused > 100 and used > 30
