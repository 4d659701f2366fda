"""Threads, forks, Ctrl-C and kills."""

import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import pyfmrt
from pyfmrt.data.generated import FIELDS, AdLog
from pyfmrt.scorer import snapshot_of
from support.helpers import ROOT, bytes_of, repeating, run_python
from support.runtimes import in_child
from support.samples import KINDS, mixed_rows, trained

ROWS, LABELS = mixed_rows(300, seed=1)


def growing(model, threads=1):
    starts = itertools.count(0, 3000)

    def grow():
        start = next(starts)
        model.learn_many([{"site": number} for number in range(start, start + 3000)], [0] * 3000, threads=threads)

    return grow


def test_two_threads_score_the_same_and_learn_as_well(tmp_path):
    log, (rows, clicks) = AdLog(), AdLog().rows(10_000, 60_000)
    with open(tmp_path / "log.csv", "w") as file:
        log.write_csv(file, 60_000)
    data, models = pyfmrt.read(file.name, numeric=["bid"], binned=["visits"]), [pyfmrt.FFM(FIELDS) for _ in range(2)]
    for threads, model in enumerate(models, 1):
        assert len(model.learn_many(data, threads=threads)) == model.stats()["rows"] == 60_000
    assert models[0].n_features == models[1].n_features
    one, two = (pyfmrt.evaluate(model, rows, clicks)["logloss"] for model in models)
    assert two == pytest.approx(one, abs=0.005)
    assert models[0].score_many(data, threads=3).tolist() == models[0].score_many(data).tolist()


def test_scores_stand_still_while_others_grow_the_table_and_add_fields(make):
    still = pyfmrt.AdaGrad(learning_rate=0, network_rate=0)  # so that lone new ids change nothing else
    model = trained(make, optimizer=still)
    expected, prepared = model.score_many(ROWS), model.prepare(ROWS)

    def checking(call):
        return lambda: np.testing.assert_allclose(call(), expected, atol=1e-6)

    with repeating(
        checking(lambda: model.score_many(ROWS)),
        checking(lambda: [model.score(row) for row in ROWS]),
        *[checking(lambda: model.score_candidates({}, prepared))] * 2,
        growing(model, threads=2),
    ):
        for number in range(10):
            model.add_field(f"late{number}")
            growing(model)()
    assert model.n_features > 3000


def test_every_file_saved_beside_learners_is_whole(make, tmp_path):
    model = trained(make, max_features=2000, on_unknown_field="ignore")
    with repeating(growing(model), lambda: model.learn_many(ROWS, LABELS), lambda: model.forget("ad", "a1")):
        for number in range(8):
            model.add_field(f"late{number}")
            model.save(tmp_path / "busy.fmrt")
            model.remove_field(f"late{number}")
            saved = pyfmrt.load(tmp_path / "busy.fmrt")
            assert 0 < saved.n_features <= 2000 and np.isfinite(saved.score_many(ROWS)).all()


@pytest.mark.slow
def test_a_process_killed_while_saving_leaves_a_whole_model(tmp_path):
    script = """if True:
        import sys, pyfmrt
        model = pyfmrt.FM(["a"])
        model.learn_many([{"a": number} for number in range(30_000)], [0] * 30_000)
        while True:
            model.save(sys.argv[1])
            print(flush=True)
    """
    for delay in (0, 0.003, 0.011):
        with subprocess.Popen(
            [sys.executable, "-c", script, tmp_path / "m"], stdout=subprocess.PIPE, cwd=ROOT
        ) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        assert pyfmrt.load(tmp_path / "m").n_features == 30_000


@pytest.mark.slow
def test_a_child_forked_beside_a_learner_scores_learns_and_saves(make, tmp_path):
    model = trained(make)

    def work():
        model.learn_many([{"ad": number} for number in range(500)], [1] * 500, threads=2)
        model.save(tmp_path / "child.fmrt")
        assert pyfmrt.load(tmp_path / "child.fmrt").score(ROWS[0]) == model.score(ROWS[0])

    with repeating(growing(model, threads=2), model.freeze):
        for _ in range(5):
            in_child(work)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_batch_in_mid_course_and_leaves_a_working_model(threads):
    printed = run_python(f"""
        import os, signal, threading, pyfmrt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = pyfmrt.FFM([str(number) for number in range(64)], k=32)
        row = dict.fromkeys(model.fields, "a")

        def interrupt():  # runs only if the batch lets go of the GIL
            while not model.stats()["rows"]:
                pass
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        try:
            model.learn_many([row] * 50_000, [0, 1] * 25_000, threads={threads})
        except KeyboardInterrupt:
            left = [thread for thread in threading.enumerate() if thread.name.startswith("pyfmrt")]
            print(0 < model.stats()["rows"] < 50_000, 0 < model.learn(row, 1) < 1, left)
    """)
    assert printed == "True True []"


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", None])
def test_a_bad_number_of_threads_is_refused(make, threads):
    with pytest.raises(pyfmrt.InputError, match="threads"):
        make().score_many(ROWS, threads=threads)


def test_no_signal_is_swallowed_while_fractions_become_tokens():
    printed = run_python("""
        import signal, pyfmrt
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        model, rows = pyfmrt.FFM(["site", "price"]), [{"site": "a", "price": 0.123456789}] * 20_000
        for _ in range(10):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                for _ in range(100):
                    model.score_many(rows)
            except KeyboardInterrupt:
                print("caught")
    """)
    assert printed.split() == ["caught"] * 10


CAP = 1500
BUDGET = {"epsilon": 3, "delta": 1e-6, "batch_size": 300}
STORMS = {
    **{kind: (kind, {"max_features": CAP}) for kind in KINDS},
    "adam": ("deepfm", {"max_features": CAP, "optimizer": pyfmrt.Adam()}),
    "buckets": ("ffm", {"buckets": CAP}),
    "private": ("deepfm", {"buckets": CAP, "optimizer": pyfmrt.DPAdam(**BUDGET)}),
    "public_ids": ("ffm", {"max_features": CAP, "optimizer": pyfmrt.DPSGD(**BUDGET, public=["ids"])}),
}


@pytest.mark.parametrize(("kind", "options"), STORMS.values(), ids=STORMS)
@pytest.mark.slow
def test_a_storm_of_every_call_at_once(kind, options, tmp_path):
    rounds, model = 6, trained(KINDS[kind], **options, on_unknown_field="ignore")
    rows = [{**row, **{f"late{number}": place % 7 for number in range(rounds)}} for place, row in enumerate(ROWS)]
    prepared, learned, turns = model.prepare(rows), [300], itertools.count()

    def scoring(call):
        def job():
            scores = np.asarray(call())
            assert ((scores > 0) & (scores < 1)).all()

        return job

    def learn_one():
        turn = next(turns) % len(rows)
        assert 0 < model.learn(rows[turn], LABELS[turn]) < 1
        learned.append(1)

    def learn_and_evict():
        flood = [{**row, "site": f"new{next(turns)}"} for row in rows * 2]
        learned.append(len(model.learn_many(flood, LABELS * 2, threads=2)))

    def save(name):
        model.save(tmp_path / name)
        saved = pyfmrt.load(tmp_path / name)
        assert 0 < saved.n_features <= CAP
        scoring(lambda: saved.score_many(rows))()

    def in_the_child():
        learn_and_evict()
        save("child.fmrt")
        np.testing.assert_allclose(pyfmrt.load(tmp_path / "child.fmrt").score_many(rows), model.score_many(rows), 1e-4)

    with repeating(
        scoring(lambda: [model.score(row) for row in rows[:20]]),
        scoring(lambda: model.score_many(rows, threads=2)),
        scoring(lambda: model.score_candidates({"site": "s1"}, prepared)),
        scoring(lambda: model.score_candidates(rows[0], rows[:5])),
        scoring(lambda: model.freeze("int8").score_many(rows)),
        lambda: model.explain(rows[1]),
        learn_one,
        learn_and_evict,
        lambda: model.forget("ad", f"a{next(turns) % 6}"),
        lambda: save("beside.fmrt"),
    ):
        for number in range(rounds):
            model.add_field(f"late{number}")
            learn_and_evict()
            in_child(in_the_child)
            save("main.fmrt")
            if number % 2:
                model.remove_field(f"late{number - 1}")
    stats = model.stats()
    waiting = sum(learned) % getattr(options.get("optimizer"), "batch_size", 1)
    assert stats["rows"] == sum(learned) - waiting and (stats["evictions"] > 0) == ("max_features" in options)
    save("last.fmrt")
    assert pyfmrt.load(tmp_path / "last.fmrt").n_features == stats["features"]


@pytest.mark.parametrize(("repeats", "max_features"), [(2, None), (1, 20_000)])
def test_a_snapshot_that_closes_in_the_middle_of_a_row_costs_no_step(repeats, max_features):
    """A feature is copied before its turn if the row has it twice, or must protect it from eviction."""
    rows = [{"tags": [*range(start, start + 100)] * repeats} for start in range(0, 20_000, 100)]
    labels = [number % 3 == 0 for number in range(len(rows))]
    watched, alone = (pyfmrt.FM(["tags"], k=64, max_features=max_features) for _ in range(2))
    for turn in range(60):
        alone.learn_many(rows, labels)
        closing = threading.Timer(turn * 1e-4, snapshot_of(watched).close)
        closing.start()
        watched.learn_many(rows, labels)
        closing.join()
    assert bytes_of(watched) == bytes_of(alone)
