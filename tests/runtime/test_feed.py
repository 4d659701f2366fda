"""Whose a feed is, and the patch that deltas share."""

import shutil

import pytest

import pyfmrt
from pyfmrt import ModelFileError, Replica, Runtime
from support.helpers import ROOT, bytes_of
from support.runtimes import ROWS, crashed_copy, new_model, scores, teach


def test_a_feed_takes_versions_from_one_learner_only(tmp_path):
    feed = tmp_path / "feed"
    with Runtime(tmp_path / "second", new_model()) as second:
        with Runtime(tmp_path / "first", new_model()) as first:
            teach(first, 0, 50).publish(feed)
            first.flush()
            with Runtime(crashed_copy(tmp_path / "first")) as twin, pytest.raises(ModelFileError, match="is using"):
                twin.publish(feed)
        with pytest.raises(ModelFileError, match="another learner has published"):
            second.publish(feed)
        with Runtime(tmp_path / "first") as first:
            assert first.publish(feed) == 2 and scores(Replica(feed)) == scores(first)
        shutil.rmtree(feed)
        assert second.publish(feed) == 1


def test_a_feed_of_the_first_release_goes_to_a_learner_of_its_kind(tmp_path):
    feed = shutil.copytree(next((ROOT / "models" / "stored").rglob("delta-*")).parent, tmp_path / "feed")
    with Replica(feed) as replica:
        last, fields = replica.version, replica.fields
    for name, model in (("prices", pyfmrt.FM(fields, task="regression")), ("shops", pyfmrt.FM(["shop"]))):
        with Runtime(tmp_path / name, model) as other, pytest.raises(ModelFileError, match="another learner"):
            other.publish(feed)
    with Runtime(tmp_path / "state", pyfmrt.FFM(fields)) as runtime:
        assert runtime.publish(feed) == last + 1


def test_versions_that_share_a_patch_stay_as_they_were(tmp_path):
    feed, served = tmp_path / "feed", []
    with Runtime(tmp_path / "state", new_model(max_features=150)) as runtime, Replica(feed) as replica:
        for step in range(30):
            teach(runtime, 10 * step, 10 * step + step % 7).forget("site", ROWS[step]["site"])
            runtime.publish(feed)
            replica.refresh()
            served.append((replica.model, bytes_of(runtime.model.freeze()), runtime.n_features))
        assert runtime.stats()["evictions"] and len(list(feed.glob("delta-*"))) == 29
    for model, frozen, features in served:
        assert (bytes_of(model), model.n_features) == (frozen, features)
