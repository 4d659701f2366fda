"""Following a feed, damaged files and a lack of memory. stress.c runs under the sanitizers."""

import functools
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import pyfmrt
from pyfmrt.table.layout import STORAGE_TYPES
from support import forged_files, switches
from support.helpers import ROOT, file_of
from support.library import BAD_FILE, BUILT, CANNOT_READ, CModel, RefusedError
from support.mutation import mutated

pytestmark = pytest.mark.filterwarnings("ignore:the model has no field")
ROW = {
    "cookie": "3",
    "price": "0.5",
    "visits": "6",
    "login": "-3",
    "cents": "2",
    "late": "x",
    "ad": "2",
}  # as in stress.c
ROWS = [{**row, "late": "x"} for row in switches.both_spaces(30, seed=7)[0]]


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    @functools.cache
    def program(sanitizer):
        built, out = f"{BUILT}-{sanitizer}", tmp_path_factory.mktemp("stress") / sanitizer
        flags = [f"-fsanitize={sanitizer.replace('address', 'address,undefined')}", "-Wall", "-Wextra", "-Werror"]
        flags += [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "mmap64")]
        sources = [Path(__file__).with_name("stress.c"), f"{built}/lib/libpyfmrt.a"]
        subprocess.run(["cc", "-g", *flags, f"-I{built}/include", *sources, "-lm", "-pthread", "-o", out], check=True)
        return out

    def run(sanitizer, *arguments):
        command = [program(sanitizer), *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr[:3000]
        return result.stdout

    return run


@pytest.fixture(scope="module", params=[("ffm", "int8"), ("deepfm", "float16")], ids=str)
def history(request, tmp_path_factory):
    """Each version's file, and Python's scores of ROW and ROWS: through new and erased ids and fields, and a switch."""
    (kind, dtype), folder, versions = request.param, tmp_path_factory.mktemp("history"), []
    model = switches.trained(kind)
    model.learn_many([{"tags": tag} for tag in range(100, 3000)], [0, 1] * 1450)  # so that changes go out as deltas
    with pyfmrt.Runtime(folder / "state", initial=model) as runtime:

        def publish(rows=0):
            for row, label in zip(*switches.both_spaces(rows, len(versions), cookies=40), strict=True):
                runtime.learn({**row, "late": "x"}, label)
            number = runtime.publish(folder / "feed", dtype=dtype)
            (written,) = (folder / "feed").glob(f"*-{number:012}.*")
            with pyfmrt.Replica(folder / "feed") as replica:
                scores = [replica.score(row) for row in [ROW, *ROWS]]
            versions.append((Path(shutil.copy(written, folder)), scores))

        for change, rows in [
            *[(None, 20)] * 3,
            (lambda: runtime.forget("cookie", 3), 0),
            (lambda: runtime.add_field("late"), 20),
            (None, 40),
            (lambda: runtime.begin_switch(switches.RETIRING, switches.ARRIVING), 400),
            (None, 5),
            (runtime.cut_over, 2),
            (None, 2),
            (runtime.finish_switch, 5),
            (None, 5),
        ]:
            if change:
                change()
            publish(rows)
    assert sum(path.suffix == ".delta" for path, _ in versions) >= 6
    return versions


def test_each_version_scores_as_in_python_when_followed_and_when_opened_late(history, tmp_path):
    shutil.copy(history[0][0], tmp_path)
    follower = CModel(tmp_path)
    prepared = follower.prepare([ROW, *ROWS])
    for number, (path, scores) in enumerate(history, 1):
        shutil.copy(path, tmp_path)
        for model in (follower, CModel(tmp_path)):
            assert model.refresh() == number
            assert [model.score(row) for row in [ROW, *ROWS]] == pytest.approx(scores, abs=1e-6)
        assert follower.score_candidates({}, prepared) == pytest.approx(scores, abs=1e-6)


def steps(history, feed):
    return [part for path, scores in history for part in (path, feed / path.name, scores[0])]


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_threads_score_through_refreshes(sanitizer, history, stress, tmp_path):
    stress(sanitizer, "threads", tmp_path, *steps(history, tmp_path))


def test_any_allocation_may_fail_and_a_score_or_an_auction_makes_none(history, stress, tmp_path):
    assert int(stress("address", "memory", tmp_path, *steps(history, tmp_path))) > 300


def test_the_old_version_serves_on_until_the_feed_is_whole(history, tmp_path):
    (first, scores), (second, _), (third, last_scores) = history[:3]
    with pytest.raises(RefusedError, match="no snapshot yet"):
        CModel(tmp_path)
    shutil.copy(first, tmp_path)
    model = CModel(tmp_path)
    shutil.copy(third, tmp_path)
    for content, code, cause in [
        (None, CANNOT_READ, "version 2 is missing"),
        (second.read_bytes()[:-9], BAD_FILE, "02.delta: it is cut short"),
        (third.read_bytes(), BAD_FILE, "does not follow"),
    ]:
        if content:
            (tmp_path / second.name).write_bytes(content)
        with pytest.raises(RefusedError, match=cause) as caught:
            model.refresh()
        assert (caught.value.code, model.version.value, model.score(ROW)) == (code, 1, pytest.approx(scores[0]))
    shutil.copy(second, tmp_path)
    assert (model.refresh(), model.score(ROW)) == (3, pytest.approx(last_scores[0]))
    for path in tmp_path.iterdir():
        path.unlink()
    assert model.refresh() == 3
    (other := switches.trained("fm")).save(tmp_path / first.name)  # a feed that was begun afresh
    assert (model.refresh(), model.score(ROW)) == (1, pytest.approx(other.score(ROW)))


def test_a_file_is_read_again_once_it_is_sound(tmp_path):
    first, second, path = switches.trained("fm"), switches.trained("ffm"), tmp_path / "model"
    first.save(path)
    model = CModel(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(RefusedError, match="cut short"):
        model.refresh()
    assert model.score(ROW) == pytest.approx(first.score(ROW))
    second.save(path)
    assert (model.refresh(), model.score(ROW)) == (0, pytest.approx(second.score(ROW)))


def test_what_is_no_model(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    stored = ROOT / "models" / "stored"
    (tmp_path / "later").write_bytes((stored / "adam.fmrt").read_bytes().replace(b"version\x01", b"version\x63", 1))
    for path, cause in {
        tmp_path / "pipe": "not a regular file",
        tmp_path / "later": "version is 99",
        stored / "recommender-ifm.fmrt": "holds a Recommender",
        stored / "feed" / "delta-000000000002.delta": "open the feed's folder",
    }.items():
        with pytest.raises(RefusedError, match=cause):
            CModel(path)


def damaged(data):
    """Broken bytes, and then wrong contents under right checksums."""
    chance = random.Random(0)
    broken = [changed for _ in range(60 * forged_files.EFFORT) if (changed := mutated(data, chance)) != data]
    forged = [*forged_files.with_wrong_headers(data, 2), *forged_files.with_wrong_arrays(data, 12)]
    return broken, [content for _, content in forged]


def outcomes(stress, paths):
    printed = stress("address", "files", *paths)
    return [(int(code), float(score)) for code, score in map(str.split, printed.splitlines())]


@pytest.mark.parametrize(
    "make",
    [
        lambda: switches.trained("ffm").freeze("int8"),
        lambda: switches.trained("deepfm"),
        lambda: switches.switch_in("cut_over", "fm").freeze("float16"),
    ],
    ids=["ffm", "deepfm", "switch"],
)
def test_a_damaged_file_is_refused_or_scores_as_in_python(make, stress, tmp_path):
    broken, forged = damaged(file_of(make()))
    paths = [tmp_path / str(number) for number in range(len(broken) + len(forged))]
    for path, content in zip(paths, broken + forged, strict=True):
        path.write_bytes(content)
    results, agreed = outcomes(stress, paths), []
    assert {code for code, _ in results[: len(broken)]} == {BAD_FILE}
    for path, (code, score) in zip(paths[len(broken) :], results[len(broken) :], strict=True):
        try:
            expected = pyfmrt.load(path, mmap=True).score(ROW)
        except pyfmrt.Error:
            assert code in (0, BAD_FILE)  # the library does not read what only learning needs
        else:
            assert code == BAD_FILE or (code, score) == (0, pytest.approx(expected, abs=1e-6)), path
            agreed.append(code == 0)
    assert sum(agreed) > max(5, 0.8 * len(agreed))  # Python lets some wrong types pass, such as text for a list
    assert sum(code == BAD_FILE for code, _ in results[len(broken) :]) > 50


@pytest.mark.parametrize("dtype", STORAGE_TYPES)
def test_damaged_arrays_get_the_same_answer_as_in_python(dtype, tmp_path):
    data, path, causes = file_of(switches.trained("ffm", k=3).freeze(dtype)), tmp_path / "model", set()
    chance = random.Random(0)
    broken = [mutated(data, chance) for _ in range(60)]
    for content in broken + [content for _, content in forged_files.with_wrong_arrays(data, 60)]:
        path.write_bytes(content)
        causes.add(cause := refusal_of(pyfmrt.load, path))
        assert refusal_of(CModel, path) == cause
    assert len(causes) > 10


def refusal_of(load, path):
    try:
        load(path)
    except (pyfmrt.ModelFileError, RefusedError) as error:
        return str(error).partition("model: ")[2]
    return None


def test_arrays_of_several_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr("pyfmrt.storage.container._CHUNK_ROWS", 16)
    rows = [{"user": user} for user in range(600)]
    with pyfmrt.Runtime(tmp_path / "state", initial=pyfmrt.FM(["user"])) as runtime:
        for count in (500, 40, 50):
            for row in rows[:count]:
                runtime.learn(row, row["user"] % 2)
            runtime.publish(tmp_path / "feed")
        expected, model = runtime.score_many(rows).tolist(), CModel(tmp_path / "feed")
    assert len(list(tmp_path.glob("feed/delta-*"))) == 2
    assert [model.score(row) for row in rows] == pytest.approx(expected, abs=1e-6)


def test_a_damaged_delta_leaves_the_version_before_it(history, stress, tmp_path):
    (snapshot, scores), (delta, _) = history[:2]
    broken, forged = damaged(delta.read_bytes())
    feeds = [tmp_path / str(number) for number in range(len(broken) + len(forged))]
    for feed, content in zip(feeds, broken + forged, strict=True):
        feed.mkdir()
        os.link(snapshot, feed / snapshot.name)
        (feed / delta.name).write_bytes(content)
    results = outcomes(stress, feeds)
    assert {code for code, _ in results[: len(broken)]} == {BAD_FILE}
    assert {code for code, _ in results[len(broken) :]} == {0, BAD_FILE}
    assert all(score == pytest.approx(scores[0], abs=1e-6) for code, score in results if code)
