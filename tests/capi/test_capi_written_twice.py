"""Holds together what the library and the package each have of their own. docs/architecture.md lists it."""

import contextlib
import dataclasses
import os
import random
import re

import pytest
from test_capi_scores import FIELDS

import pyfmrt
from pyfmrt import limits, settings
from pyfmrt.rows import _codec, _lists
from pyfmrt.rows.kinds import parts_of, stored_kind
from pyfmrt.storage.header import CAPABILITIES
from support import forged_files
from support.helpers import ROOT, file_of
from support.library import CModel, RefusedError

RULES = {  # other values than the defaults
    "link": settings.LINKS,
    "normalize_linear": [True],
    "pair_norm_power": [1, 2],
    "linear_terms": [False],
    "keep_strays": [True],
    "clip": [[0.1, 0.2]],
    "compress_values": [True],
}


def test_the_limits():
    text = "".join((ROOT / "pyfmrt" / name).read_text() for name in ("capi/externs.pxi", "storage/frame.pxi"))
    found = re.findall(r"^    (MAX_\w+) = ([\d_]+)(?: << (\d+))?", text, re.MULTILINE)
    stated = {name: int(number) << int(shift or 0) for name, number, shift in found if hasattr(limits, name)}
    assert len(stated) == 6 and stated == {name: getattr(limits, name) for name in stated}


def test_every_rule_policy_and_capability(tmp_path):
    assert RULES.keys() == {field.name for field in dataclasses.fields(settings.Rules)}
    model, path = pyfmrt.FFM({"a": "id", "b": "id"}, task="regression"), tmp_path / "model"
    rows = [[(0, 1, 3), (1, 2, -1.5)], [(0, 3, 1), (1, 2, 2), (5, 1, 1)]]
    model.learn_many([row[:2] for row in rows] * 20, [1, -1] * 20)
    header, arrays = forged_files.opened(file_of(model.freeze()))
    header["requires"], stored = sorted(CAPABILITIES), header["settings"]
    changes = [{"rules": stored["rules"] | {name: value}} for name, values in RULES.items() for value in values]
    for change in changes + [{"on_unknown_field": policy} for policy in settings.POLICIES]:
        path.write_bytes(forged_files.sealed(header | {"settings": stored | change}, arrays))
        ours, theirs = CModel(path), pyfmrt.load(path)
        assert [ours.score(row) for row in rows] == pytest.approx([theirs.score(row) for row in rows], abs=1e-6)


def test_the_comparison_of_scores_has_every_kind_of_field():
    kinds = [kind for kind, *_ in FIELDS.values()]
    parts = [parts_of(stored_kind(kind, "kind")) for kind in kinds]
    assert {part.tokens for part in parts} == set(_codec.KINDS)
    assert {part.role for part in parts} | {"length"} == set(_lists.ROLES)  # a length has a test of its own


def feed_of(folder, label):
    """The files of nine versions, among which each change of dtype is a snapshot."""
    files = {}
    with pyfmrt.Runtime(folder / "state", initial=pyfmrt.FM(["user"])) as runtime:
        for version in range(9):
            for user in range(5):
                runtime.learn({"user": user}, label)
            runtime.publish(folder / "feed", ("float32", "float16")[version // 3 % 2])
            files |= {path.name: path.read_bytes() for path in (folder / "feed").glob("*-*")}
    assert sum(name.startswith("snapshot") for name in files) == 3
    return files


def test_both_follow_a_disturbed_feed_to_the_same_version(tmp_path):
    """Files come in any order, go, are cut short, and give way to another learner's."""
    learners, row, reached = [feed_of(tmp_path / str(label), label) for label in (0, 1)], {"user": 1}, set()
    for seed in range(40):
        chance, feed = random.Random(seed), tmp_path / f"feed {seed}"
        feed.mkdir()
        first = min(name for name in learners[0] if name.startswith("snapshot"))
        (feed / first).write_bytes(learners[0][first])
        os.utime(feed / first, (0, 0))
        with pyfmrt.Replica(feed, refresh_every=None) as replica:
            ours = CModel(feed)
            for step in range(1, 25):
                for _ in range(chance.randint(1, 3)):
                    name, content = chance.choice(sorted(learners[chance.random() < 0.3].items()))
                    (feed / name).unlink(missing_ok=True)
                    if chance.random() < 0.7:
                        (feed / name).write_bytes(content[: None if chance.random() < 0.85 else -9])
                        os.utime(feed / name, (step, step))
                replica.refresh()
                with contextlib.suppress(RefusedError):
                    ours.refresh()
                assert (ours.version.value, ours.score(row)) == (replica.version, pytest.approx(replica.score(row)))
                reached.add(replica.score(row))
    assert len(reached) > 12
