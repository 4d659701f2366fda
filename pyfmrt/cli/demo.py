"""The whole story, on a generated ad log."""

import argparse
import copy
import os
import tempfile
import time
from typing import Any

import numpy as np

import pyfmrt
from pyfmrt.data.generated import CANDIDATE, CONTEXT, AdLog
from pyfmrt.errors import InputError
from pyfmrt.passes import metrics
from pyfmrt.util import files

_TRAIN, _VALID, _LIVE = 100_000, 10_000, 50_000
_OVERLAP, _AFTER = 5_000, 10_000
_CANDIDATES = 500
_RENAMED = {"site": "publisher", "advertiser": "brand"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--write-logs", metavar="DIR", help="only write a generated train.csv, valid.csv and test.csv to this folder"
    )


def _write_logs(log: AdLog, folder: str) -> list[str]:
    """Three consecutive parts of the log."""
    parts = {"train.csv": (_TRAIN, 0), "valid.csv": (_VALID, _TRAIN), "test.csv": (_VALID, _TRAIN + _VALID)}
    paths = [os.path.join(folder, name) for name in parts]
    for path in filter(os.path.lexists, paths):
        raise InputError(f"{files.printable(path)}: this file would be overwritten: choose another folder")
    os.makedirs(folder, exist_ok=True)
    for path, (count, start) in zip(paths, parts.values(), strict=True):
        with open(path, "x") as file:
            log.write_csv(file, count, start)
    return paths


def _log_loss(scores: Any, clicks: list[int]) -> float:
    return float(metrics.log_losses(np.asarray(scores), np.asarray(clicks, float)).mean())


def _train(log: AdLog, folder: str) -> str:
    print(f"1. Train on {_TRAIN:,} rows of a generated ad log, read from a CSV file.")
    train, valid = (pyfmrt.read(path, numeric=["bid"], binned=["visits"]) for path in _write_logs(log, folder)[:2])
    fields = train.fields
    for title, model in (
        ("linear", pyfmrt.FM(fields, k=0)),
        ("DeepFM", pyfmrt.DeepFM(fields)),
        ("FFM", pyfmrt.FFM(fields)),
    ):
        epochs = len(model.fit(train, valid=valid))
        result = pyfmrt.evaluate(model, valid)
        print(f"   {title:7} valid log loss {result['logloss']:.4f}, AUC {result['auc']:.4f}, after {epochs} epochs")
    path = os.path.join(folder, "ctr.fmrt")
    model.save(path)
    small = os.path.join(folder, "small.fmrt")
    model.freeze("int8").save(small)
    full_bytes, small_bytes = os.path.getsize(path), os.path.getsize(small)
    print(f"   The FFM has {model.n_features:,} ids in {full_bytes:,} bytes, or {small_bytes:,} frozen to int8.")
    return path


def _serve(model: pyfmrt.Model, rows: list[dict[str, Any]]) -> None:
    print(f"\n2. Load the file and score requests, on the {pyfmrt.simd()} kernels.")
    start = time.perf_counter()
    for row in rows:
        model.score(row)
    print(f"   {(time.perf_counter() - start) / len(rows) * 1e6:.2f} microseconds for a row of {len(rows[0])} fields.")
    ads = [{name: row[name] for name in (*CANDIDATE, "bid")} for row in rows[:_CANDIDATES]]
    context, prepared = {name: rows[0][name] for name in (*CONTEXT, "visits")}, model.prepare(ads)
    start = time.perf_counter()
    for _ in range(100):
        scores = model.score_candidates(context, prepared)
    print(f"   {(time.perf_counter() - start) / 100 * 1e6:.0f} microseconds for an auction of {len(ads)} ads.")
    best = ads[int(scores.argmax())]
    pairs = model.explain({**context, **best})["pairs"]
    pair = max(pairs, key=pairs.get)
    print(f"   On {context['site']}, {best['ad']} wins at {scores.max():.1%}. Its best pair is {' with '.join(pair)}.")


def _learn(model: pyfmrt.Model, rows: list[dict[str, Any]], clicks: list[int]) -> None:
    print(f"\n3. Learn from {len(rows):,} later clicks in place, as tastes drift and new ads arrive.")
    frozen, ids = model.freeze(), model.n_features
    start = time.perf_counter()
    scores = [model.learn(row, click) for row, click in zip(rows, clicks, strict=True)]
    micros = (time.perf_counter() - start) / len(rows) * 1e6
    print(f"   {micros:.2f} microseconds a row, and {model.n_features - ids:,} new ids.")
    online, stale = _log_loss(scores, clicks), _log_loss(frozen.score_many(rows), clicks)
    print(f"   Log loss {online:.4f} online, and {stale:.4f} frozen.")
    print("\n4. Add a field in mid-stream.")
    before = model.score(rows[0])
    model.add_field("weather")
    after = model.score({**rows[0], "weather": "rain"})
    print(f"   A score of {before:.6f} before is {after:.6f} after, until it is learned.")


def _switch(model: pyfmrt.Model, rows: list[dict[str, Any]], clicks: list[int]) -> None:
    print(f"\n5. Give every {' and '.join(_RENAMED)} a new id, with {_OVERLAP:,} rows that carry both.")
    renamed = [{_RENAMED.get(name, name): value for name, value in row.items()} for row in rows]
    later, later_clicks = renamed[_OVERLAP:], clicks[_OVERLAP:]
    unchanged, carrying_on = copy.deepcopy(model), copy.deepcopy(model)
    carrying_on.learn_many(rows[:_OVERLAP], clicks[:_OVERLAP])
    for name in _RENAMED.values():
        carrying_on.add_field(name)
    switch = pyfmrt.SpaceSwitch(model, retiring=list(_RENAMED), arriving=list(_RENAMED.values()))
    switch.learn_many([rows[number] | renamed[number] for number in range(_OVERLAP)], clicks[:_OVERLAP])
    switch.cut_over()
    for title, scores in (
        ("had the ids stayed", unchanged.learn_many(rows, clicks)[_OVERLAP:]),
        ("just carrying on", carrying_on.learn_many(later, later_clicks)),
        ("with a SpaceSwitch", switch.learn_many(later, later_clicks)),
    ):
        print(f"   Log loss {_log_loss(scores, later_clicks):.4f} on the next {len(later):,} rows, {title}.")
    print(f"   The old model ends with {switch.weights[0]:.0%} of the weight.")
    print(f"   finish() gives {switch.finish()!r}.")


def run(options: argparse.Namespace) -> None:
    log = AdLog(drift=4)
    if options.write_logs is not None:
        print(*_write_logs(log, options.write_logs), sep="\n")
        return
    with tempfile.TemporaryDirectory() as folder:
        model = pyfmrt.load(_train(log, folder))
    assert isinstance(model, pyfmrt.Model)
    rows, clicks = log.rows(_LIVE, _TRAIN + _VALID)
    _serve(model, rows)
    _learn(model, rows, clicks)
    _switch(model, *log.rows(_OVERLAP + _AFTER, _TRAIN + _VALID + _LIVE))
