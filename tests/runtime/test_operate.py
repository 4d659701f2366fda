"""examples/operate.py, and the same story on real clicks."""

import csv
import gzip
import itertools
import re

import numpy as np
import pytest

import pyfmrt
from support.helpers import ROOT, run
from support.runtimes import Clock, logged

pytestmark = pytest.mark.slow


def test_the_example_holds_the_fraud_back_and_recovers():
    result = run(ROOT / "examples" / "operate.py")
    assert result.returncode == 0, result.stderr
    before, served, learned, after = map(float, re.findall(r"0\.\d{3}\b", result.stdout))
    assert served < 2.1 * before and learned > 3 * before and after == pytest.approx(before, rel=0.25)
    assert "caught up by 3,600 rows" in result.stdout and "held back: 0" not in result.stdout


def test_a_replay_of_real_clicks_with_a_retrain_a_poisoned_hour_and_a_rollback(shared, tmp_path, no_syncing):
    def serve(rows, poisoned=False):
        for start in range(0, len(rows), 200):
            for row in map(dict, rows[start : start + 200]):
                shown, click, key = int(row.pop("time_ms")) / 1000, int(row.pop("label")), next(keys)
                clock.now = clock.now + 1.2 if poisoned else max(shown, clock.now)
                worker.impression(key, row, score=worker.score(row), weight=100 if poisoned and not click else 1)
                if click:
                    worker.click(key)
            champion.poll(), challenger.poll()
            champion.publish(feed, keep=1000)
            worker.refresh()

    with gzip.open(shared / "data" / "kuairand" / "train.csv.gz", "rt") as file:
        rows = list(itertools.islice(csv.DictReader(file), 30_000))
    fields, keys, clock, feed = list(rows[0])[2:], itertools.count(), Clock(), tmp_path / "feed"
    clock.now, options = int(rows[0]["time_ms"]) / 1000, {"events": tmp_path / "events", "clock": clock}
    with (
        pyfmrt.Runtime(tmp_path / "champion", pyfmrt.FFM(fields), outcomes=tmp_path / "log", **options) as champion,
        pyfmrt.Runtime(tmp_path / "challenger", pyfmrt.FM(fields), **options) as challenger,
    ):
        champion.publish(feed)
        worker = pyfmrt.Replica(feed, refresh_every=None, **options)
        serve(rows[:16_000])
        champion.flush()
        retrained, since = pyfmrt.FFM(fields), logged(tmp_path / "log")[-1]["_time"] + 1e-4
        retrained.fit(pyfmrt.read(tmp_path / "log"))
        serve(rows[16_000:20_000])
        champion.replace_model(retrained, since=since)
        serve(rows[20_000:24_000])
        champion.flush()
        stats, log = champion.stats(), logged(tmp_path / "log")
        assert stats["rows"] == challenger.stats()["rows"] == len(log) == 24_000 - stats["waiting"]
        assert stats["served_logloss"] == pytest.approx(
            -np.mean([np.log(abs(1 - r["label"] - r["_score"])) for r in log])
        )
        assert stats["last_error"] is None

        probe = [{name: row[name] for name in fields} for row in rows[22_000:24_000]]
        good, before = worker.version, worker.score_many(probe).mean()
        serve(rows[24_000:27_000], poisoned=True)
        assert champion.stats()["held_versions"] and worker.score_many(probe).mean() > before / 3.3
        champion.pause(), champion.resume()
        champion.rollback(feed, good)
        serve(rows[27_000:])
        assert worker.score_many(probe).mean() == pytest.approx(before, rel=0.2)
        worker.close()
