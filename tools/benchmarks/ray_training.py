"""Training on a local Ray with 4 shards, against one process: the test log loss, and the bytes that a round moves."""

import copy
import gzip
import time
from pathlib import Path
from typing import Any

import pyfmrt
from benchmarks.report import Report
from pyfmrt.data.generated import AdLog
from pyfmrt.merging.features import Features
from pyfmrt.merging.mixture import Mixture
from pyfmrt.scorer import describe, model_snapshot

_SHARDS = 4
Splits = tuple[pyfmrt.Dataset, pyfmrt.Dataset, pyfmrt.Dataset]


def _criteo(data: Path, folder: Path) -> Splits:
    with gzip.open(data / "criteo" / "train.tsv.gz") as file:
        lines = file.readlines()
    for shard in range(_SHARDS):
        (folder / f"criteo-{shard}.tsv").write_bytes(b"".join(lines[shard::_SHARDS]))
    valid, test = (pyfmrt.read(data / "criteo" / f"{split}.tsv.gz", "criteo").load() for split in ("valid", "test"))
    return pyfmrt.read(folder / "criteo-*.tsv", "criteo"), valid, test


def _generated(rows: int, folder: Path) -> Splits:
    """Each shard is a stretch of time, and the held-out rows come after them all. The hidden weights do not drift."""
    counts = {f"train-{shard}": rows // _SHARDS for shard in range(_SHARDS)} | dict.fromkeys(
        ("valid", "test"), rows // 20
    )
    start = 0
    for name, count in counts.items():
        with open(folder / f"{name}.csv", "w") as file:
            AdLog(drift=0).write_csv(file, count, start)
        start += count
    train, valid, test = (
        pyfmrt.read(folder / f"{split}*.csv", numeric=["bid"], binned=["visits"])
        for split in ("train", "valid", "test")
    )
    return train, valid.load(), test.load()


def _kept(history: list[dict[str, Any]]) -> int:
    return next(int(epoch["epoch"]) for epoch in history if epoch["kept"])


def _costs(mixed: pyfmrt.Model, train: pyfmrt.Dataset, rounds: list[dict[str, Any]]) -> dict[str, object]:
    """Of one round. Times are CPU seconds of one process, so they leave out Ray and the network."""
    with model_snapshot(mixed) as snapshot:
        whole = Features.of(snapshot)
    each, sent, received = whole.bytes // len(whole.keys), rounds[-1]["bytes_sent"], rounds[-1]["bytes_received"]
    worker = copy.deepcopy(mixed)
    start = time.process_time()
    (epoch,) = worker.fit(train)
    learning = time.process_time() - start
    keys = whole.keys[:: _SHARDS - 1].copy()  # about a shard's share
    start = time.process_time()
    mixture = Mixture(whole, whole.keys, describe(mixed).settings, whole.columns)
    for _ in range(_SHARDS):
        mixture.add(whole.among(keys))
    mixture.result()
    mixing = time.process_time() - start
    return {
        "ids in the model": f"{mixed.n_features:,}",
        "ids in a shard": f"{received // each // _SHARDS:,}",
        "bytes for an id": each,
        "MB sent": f"{sent / 1e6:.1f}",
        "MB received": f"{received / 1e6:.1f}",
        "MB each way if whole models travelled": f"{_SHARDS * whole.bytes / 1e6:.1f}",
        "rows a second, read and learned on one core": f"{round(epoch['rows'] / learning, -3):,.0f}",
        "MB a second, handed out and mixed by the driver": f"{_SHARDS * len(keys) * each / mixing / 1e6:.0f}",
    }


def run(report: Report) -> None:
    if not report.has("Training on Ray", "ray"):
        return
    from pyfmrt.integrations import ray as on_ray

    rows = report.size(2_000_000, 4000)
    workloads = {} if report.data is None or report.quick else {"Criteo": _criteo(report.data, report.folder)}
    workloads[f"generated, {rows:,} rows"] = _generated(rows, report.folder)
    accuracy, costs = [], []
    with on_ray.cluster(object_store_memory=1 << 30):
        for name, (train, valid, test) in workloads.items():
            alone, mixed = pyfmrt.FFM(train.fields), pyfmrt.FFM(train.fields)
            epochs, rounds = alone.fit(train, valid=valid), on_ray.fit(mixed, train, valid=valid, shards=_SHARDS)
            one, four = (pyfmrt.evaluate(model, test)["logloss"] for model in (alone, mixed))
            accuracy.append(
                [name, f"{one:.4f} ({_kept(epochs)})", f"{four:.4f} ({_kept(rounds)})", f"{four - one:+.4f}"]
            )
            costs.append(_costs(mixed, train, rounds))
    report.table("FFM test log loss (and the epoch kept)", ["data", "one process", "4 shards", "difference"], accuracy)
    report.table("One round", ["", *workloads], ([name, *(column[name] for column in costs)] for name in costs[0]))
