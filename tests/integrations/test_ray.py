"""Training and scoring on a real Ray, on this machine and on loopback."""

import copy
import gzip
import ipaddress
import os
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import ray

import pyfmrt
from pyfmrt.data.generated import FIELDS, AdLog
from pyfmrt.integrations import ray as on_ray
from pyfmrt.integrations.ray import training, workers
from pyfmrt.passes.epochs import Observer
from pyfmrt.passes.training import Trainer
from support.helpers import ROOT, bytes_of, run_cli, run_python
from support.models import features

# Ray leaves files open, and warns of its own plans.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.xdist_group("ray"),  # so that one cluster starts
]
ROWS = 2000
KINDS = {"numeric": ["bid"], "binned": ["visits"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "HOME": str(tmp_path_factory.mktemp("home"))}
    env["RAY_AUTH_TOKEN"] = os.urandom(32).hex()  # which a command needs, to join
    with mock.patch.dict(os.environ, env), on_ray.cluster(num_cpus=2, object_store_memory=400 << 20):
        yield


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Four generated files of one size, give or take a few bytes."""
    paths = [tmp_path_factory.mktemp("logs") / f"{number}.csv" for number in range(4)]
    for number, path in enumerate(paths):
        with open(path, "w") as file:
            AdLog().write_csv(file, ROWS, number * ROWS)
    return paths


def test_without_a_cluster_none_is_started(logs):
    with pytest.raises(pyfmrt.InputError, match="no Ray cluster"):
        on_ray.fit(pyfmrt.FFM(FIELDS), pyfmrt.read(logs))
    assert not ray.is_initialized()


def private():
    return pyfmrt.FM(FIELDS, buckets=64, optimizer=pyfmrt.DPAdam(3, 1e-6, batch_size=100))


def merged_by_hand(model, logs, epochs):
    for _ in range(epochs):
        copies = [copy.deepcopy(model) for _ in logs]
        for one, path in zip(copies, logs, strict=True):
            one.fit(pyfmrt.read(path, **KINDS))
        model = pyfmrt.merge(copies, model)
    return model


def test_it_equals_merging_whole_models_in_each_round(cluster, logs, make):
    model = make(FIELDS)
    model.learn_many(*AdLog(seed=1).rows(500))
    expected = merged_by_hand(model, logs, 2)
    history = on_ray.fit(model, pyfmrt.read(logs), epochs=2, shards=4)
    assert bytes_of(model) == bytes_of(expected)
    assert [(epoch["rows"], epoch["shards"], epoch["kept"]) for epoch in history] == [(8000, 4, False), (8000, 4, True)]


def test_so_it_does_with_adam_and_buckets(cluster, logs):
    model = pyfmrt.DeepFM(FIELDS, hidden=(4,), buckets=5000, optimizer=pyfmrt.Adam())
    expected = merged_by_hand(model, logs, 2)
    on_ray.fit(model, pyfmrt.read(logs), epochs=2, shards=4)
    assert bytes_of(model) == bytes_of(expected)


@pytest.mark.parametrize("emptied", [0, 2])
def test_a_block_that_a_filter_has_emptied(cluster, emptied):
    parts = [pd.DataFrame({"part": number, "ad": ["x", "y", "z"] * 30, "y": [1, 0, 0] * 30}) for number in range(3)]
    rows = ray.data.from_pandas(parts).flat_map(lambda row: [row] * (row.pop("part") != emptied)).materialize()
    (epoch,) = on_ray.fit(model := pyfmrt.FM(), rows, "y", shards=2)
    assert (epoch["rows"], model.fields) == (180, {"ad": "categorical"})
    assert model.score({"ad": "x"}) > model.score({"ad": "y"})
    scored = on_ray.score(model, rows).to_pandas()
    assert len(scored) == 180 and scored["score"].tolist() == model.score_many(scored[["ad"]]).tolist()


def test_only_the_rows_that_a_shard_touches_travel(cluster, logs):
    model = pyfmrt.FFM(FIELDS)
    model.learn_many([{"user": f"absent-{number}"} for number in range(20_000)], [0] * 20_000)
    first, second = on_ray.fit(model, pyfmrt.read(logs), epochs=2, shards=4)
    touched = sum(features(merged_by_hand(pyfmrt.FFM(FIELDS), [path], 1)).bytes for path in logs)
    assert (first["bytes_sent"], first["bytes_received"]) == (0, touched)
    assert second["bytes_sent"] == second["bytes_received"] == touched < features(model).bytes / 2


def test_a_reconfigure_waits_for_the_fit_and_loses_none_of_it(cluster, logs):
    class Reconfiguring(Observer):
        def epoch_done(self, epoch):
            change.start()
            change.join(0.2)

    model = pyfmrt.FFM(FIELDS)
    change = threading.Thread(target=model.reconfigure, kwargs={"min_count": 2})
    training.observed_fit(model, pyfmrt.read(logs[0], **KINDS), None, None, None, 1, 1, 1, Reconfiguring())
    change.join()
    assert (model.stats()["rows"], model.min_count) == (ROWS, 2)


def test_min_count_counts_within_a_shard(cluster, logs):
    model = pyfmrt.FM(FIELDS, min_count=3)
    on_ray.fit(model, pyfmrt.read(logs), shards=4)
    expected = merged_by_hand(pyfmrt.FM(FIELDS, min_count=3), logs, 1)
    assert bytes_of(model.freeze()) == bytes_of(expected.freeze())


def dying(marker, always=False):
    """A worker's task that learns its first block of rows, and is then killed."""
    learn_shard = workers.learn_shard

    def task(settings, fields, shard, threads, start):
        learn = Trainer._learn_shuffled

        def learn_and_die(*arguments):
            learn(*arguments)
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

        doomed = always or (
            start.totals["rows"] and shard.parts[0].origin.name.endswith("2.csv") and not marker.exists()
        )
        with mock.patch.object(Trainer, "_learn_shuffled", learn_and_die if doomed else learn):
            return workers.learn_shard(settings, fields, shard, threads, start)

    task.__name__ = learn_shard.__name__
    return task


def test_a_worker_killed_in_mid_round_loses_no_row_and_counts_none_twice(cluster, logs, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "learn_shard", dying(tmp_path / "killed"))
    model = pyfmrt.FFM(FIELDS)
    on_ray.fit(model, pyfmrt.read(logs), epochs=2, shards=4)
    assert (tmp_path / "killed").exists()
    assert model.stats()["rows"] == 2 * 4 * ROWS
    assert features(model).state["uses"].sum() == 2 * 4 * ROWS * len(FIELDS)
    assert bytes_of(model) == bytes_of(merged_by_hand(pyfmrt.FFM(FIELDS), logs, 2))


def test_when_ray_gives_up_the_model_is_as_it_was(cluster, logs, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "learn_shard", dying(tmp_path / "killed", always=True))
    monkeypatch.setattr("pyfmrt.integrations.ray.tasks._task", ray.remote(max_retries=0)(on_ray.tasks._with_warnings))
    model = pyfmrt.FFM()
    with pytest.raises(pyfmrt.Error, match="Ray gave up"):
        on_ray.fit(model, pyfmrt.read(logs[0], **KINDS))
    assert bytes_of(model) == bytes_of(pyfmrt.FFM())


def test_four_shards_come_within_0_002_of_one_process_on_criteo(cluster, shared, tmp_path):
    folder = shared / "data" / "criteo"
    with gzip.open(folder / "train.tsv.gz") as file:
        lines = file.readlines()
    for number in range(4):
        (tmp_path / f"{number}.tsv").write_bytes(b"".join(lines[number::4]))
    train = pyfmrt.read(tmp_path / "*.tsv", "criteo")
    valid, test = (pyfmrt.read(folder / f"{split}.tsv.gz", "criteo").load() for split in ("valid", "test"))
    alone, mixed = pyfmrt.FFM(train.fields), pyfmrt.FFM(train.fields)
    alone.fit(train, valid=valid)
    history = on_ray.fit(mixed, train, valid=valid, shards=4)
    assert abs(pyfmrt.evaluate(mixed, test)["logloss"] - pyfmrt.evaluate(alone, test)["logloss"]) < 0.002
    assert [epoch["kept"] for epoch in history[-3:]] == [True, False, False]
    assert pyfmrt.evaluate(mixed, valid)["logloss"] == pytest.approx(history[-3]["valid_loss"])


def test_a_ray_dataset_is_learned_and_scored(cluster, logs):
    frames = [pd.read_csv(path) for path in logs]
    model = pyfmrt.FFM(FIELDS)
    on_ray.fit(model, ray.data.from_pandas(frames), "click", shards=4)
    assert bytes_of(model) == bytes_of(merged_by_hand(pyfmrt.FFM(FIELDS), logs, 1))
    whole = pd.concat(frames, ignore_index=True).reset_index()
    scored = on_ray.score(model, ray.data.from_pandas([whole[:ROWS], whole[ROWS:]])).to_pandas().sort_values("index")
    assert list(scored.columns) == [*whole.columns, "score"]
    assert scored["score"].tolist() == model.score_many(whole[list(FIELDS)]).tolist()
    with pytest.raises(pyfmrt.InputError, match="none of the model's columns"):
        on_ray.score(model, ray.data.from_pandas(whole[["click"]]))
    with pytest.raises(pyfmrt.InputError, match="does not have yet"):
        on_ray.score(model, ray.data.from_pandas(whole), column="site")


def test_one_block_is_split_and_weights_count(cluster, logs):
    frame = pd.read_csv(logs[0]).assign(weight=np.arange(ROWS) % 2)
    model = pyfmrt.FM(FIELDS, task="regression")
    (epoch,) = on_ray.fit(model, ray.data.from_pandas(frame), "click", "weight")
    assert (epoch["shards"], epoch["rows"], model.stats()["rows"]) == (2, ROWS, ROWS // 2)
    assert epoch["train_loss"] == pytest.approx(frame["click"].std(), rel=0.2)


def test_files_are_scored_in_order(cluster, logs):
    model = merged_by_hand(pyfmrt.FFM(FIELDS), logs[:1], 1)
    deep, noised = merged_by_hand(pyfmrt.DeepFM(FIELDS), logs[:1], 1), private()
    noised.learn_many(*AdLog().rows(200))
    for scorer in (model, model.freeze("int8"), deep, noised):
        assert on_ray.score(scorer, pyfmrt.read(logs)).tolist() == scorer.score_many(pyfmrt.read(logs)).tolist()


def test_files_may_be_empty_loaded_or_relative_and_may_add_fields(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a": "click,site\n1,x\n0,y\n", "b": "click,site\n", "c": "click,ad,site\n1,z,x\n"}.items():
        Path(f"{name}.csv").write_text(text)
    lazy, loaded = pyfmrt.FFM(max_features=2), pyfmrt.FFM(max_features=2)
    data = pyfmrt.read("*.csv")
    with pytest.warns(UserWarning) as caught:
        (epoch,) = on_ray.fit(lazy, data, shards=4)
        held = data.load()
        Path("a.csv").unlink()
        on_ray.fit(loaded, held, shards=3)
    assert any("there are only 3" in str(warning.message) for warning in caught)
    assert (epoch["rows"], epoch["shards"], list(lazy.fields), lazy.n_features) == (3, 2, ["site", "ad"], 2)
    assert bytes_of(lazy) == bytes_of(loaded)


def test_a_bad_row_is_named_and_nothing_is_learned(cluster, logs, tmp_path):
    bad = tmp_path / "bad.csv"
    bad.write_text(logs[0].read_text() + "maybe" + ",1" * len(FIELDS) + "\n")
    model = pyfmrt.FFM(FIELDS)
    with pytest.raises(pyfmrt.InputError, match=r"^\S*bad\.csv\D*2,?002\D.*maybe"):
        on_ray.fit(model, pyfmrt.read([*logs, bad]))
    assert bytes_of(model) == bytes_of(pyfmrt.FFM(FIELDS))
    with pytest.warns(UserWarning, match="skipped 1 bad row") as caught:
        on_ray.fit(model, pyfmrt.read([*logs, bad], skip_bad_rows=True), epochs=2)
    assert (model.stats()["rows"], sum(warning.category is UserWarning for warning in caught)) == (2 * 5 * ROWS, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": private()}, "which is private"),
        ({"model": pyfmrt.FM().freeze()}, "frozen"),
        ({"model": "ctr.fmrt"}, "an FFM or a DeepFM"),
        ({"rows": [{"site": "a"}]}, "or a Ray dataset"),
        ({"labels": [0, 1]}, "name of a column"),
        ({"shards": 0}, "shards must"),
        ({"epochs": 0}, "epochs must"),
        ({"valid": ([], [])}, "valid has no rows"),
    ],
)
def test_refusals_name_the_cause(cluster, logs, change, message):
    with pytest.raises(pyfmrt.InputError, match=message):
        on_ray.fit(**{"model": pyfmrt.FFM(FIELDS), "rows": pyfmrt.read(logs), **change})


def descendants(parent):
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        for child in children.read_text().split():
            yield child
            yield from descendants(child)


def tcp_addresses(processes):
    """Both ends of each TCP socket that they hold. A listening one has only its own."""
    held = {
        os.path.realpath(link).rpartition(":")[2] for one in processes for link in Path(f"/proc/{one}/fd").glob("*")
    }
    for table in Path("/proc/net").glob("tcp*"):
        for _, local, remote, state, *rest in map(str.split, table.read_text().splitlines()[1:]):
            for end in [local, remote][: 1 if state == "0A" else 2] if f"[{rest[5]}]" in held else []:
                words = np.frombuffer(bytes.fromhex(end.partition(":")[0]), ">u4")
                address = ipaddress.ip_address(words.astype("<u4").tobytes())
                yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_local_cluster_keeps_to_loopback(cluster):
    addresses = list(tcp_addresses([os.getpid(), *descendants(os.getpid())]))
    assert len(addresses) > 5
    assert [address for address in addresses if not address.is_loopback] == []
    usage = ray.get(ray.remote(lambda: (os.environ["RAY_USAGE_STATS_ENABLED"], os.listdir(Path.home()))).remote())
    assert usage[0] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0" and "ray_bootstrap_config.yaml" in usage[1]


def test_the_command_joins_a_cluster(cluster, logs, tmp_path):
    """test_docs.py runs it with `--ray local`."""
    address = ray.get_runtime_context().gcs_address
    options = ["--numeric", "bid", "--binned", "visits", "--ray", address, "--shards", 4, "-o", tmp_path / "m.fmrt"]
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    result = run_cli("train", *logs, *options, env=on_loopback)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "epoch 1: 8,000 rows" in result.stderr
    model = pyfmrt.load(tmp_path / "m.fmrt")
    model.metadata.clear()
    assert bytes_of(model) == bytes_of(merged_by_hand(pyfmrt.FFM(FIELDS), logs, 1))


def test_the_command_says_what_it_lacks(logs, tmp_path):
    code = """
        import sys
        sys.modules["ray"], sys.stderr = None, sys.stdout
        from pyfmrt.cli import main
        print(main(sys.argv[1:] + ["--ray", "local"]), main(sys.argv[1:] + ["--shards", "2"]))
    """
    extra, shards, statuses = run_python(code, "train", logs[0], "-o", tmp_path / "m.fmrt").splitlines()
    assert extra.endswith('pip install ".[ray]"')
    assert (shards, statuses) == ("pyfmrt: --shards needs --ray", "1 1")
