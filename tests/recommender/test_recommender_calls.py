"""The recommender's calls and its file, with good input and bad."""

import copy
import io
import os
import signal
import sys
import threading

import msgpack
import numpy as np
import pytest

import pyfmrt
from pyfmrt.recommender import recommenderfile
from support.forged_files import opened, sealed
from support.helpers import bytes_of, file_of, run_cli, run_python

both_methods = pytest.mark.parametrize("method", ["pairwise", "ifm"])


def teach(recommender, events):
    for event in events:
        recommender.add_item(f"m{event % 13}", {"genre": [event % 3, "any"], "price": event % 13 / 10})
        recommender.learn(f"u{event % 7}", f"m{event * event % 17}", {"day": event % 2, f"new{event // 30}": "x"})
    return recommender


def taught(method="pairwise", events=40, k=5, **options):
    return teach(pyfmrt.Recommender(k, method, fields={"price": "numeric"}, **options), range(events))


def names(ranked):
    return [item for item, _ in ranked]


@both_methods
def test_seen_items_candidates_and_n(method):
    recommender = pyfmrt.Recommender(method=method)
    assert recommender.recommend("u") == []
    for item in "abcde":
        recommender.add_item(item)
    assert names(recommender.recommend("u", n=3)) == ["a", "b", "c"]
    recommender.learn("u", "b")
    assert sorted(names(recommender.recommend("u"))) == ["a", "c", "d", "e"]
    assert len(recommender.recommend("u", exclude_seen=False)) == len(recommender.recommend(None)) == 5
    assert sorted(names(recommender.recommend("u", candidates=["e", "b", "e", "unknown", None, "a"]))) == ["a", "e"]
    assert recommender.recommend("u", candidates=[]) == recommender.recommend("u", n=0) == []
    for item in "acde":
        recommender.learn("u", item)
    assert recommender.recommend("u") == []


def test_an_item_is_a_token_and_keeps_its_first_name():
    recommender = pyfmrt.Recommender()
    for item in (np.int64(14), "14", 14.0, b"14", np.str_("x"), b"\xff", 2.5):
        recommender.learn(7, item)
    for held in (recommender, copy.deepcopy(recommender)):
        found = names(held.recommend("other"))
        assert {(type(item), item) for item in found} == {(int, 14), (str, "x"), (bytes, b"\xff"), (float, 2.5)}
        assert held.recommend("7") == []
        assert names(held.recommend(None, candidates=np.array([14, 15]))) == [14]


@both_methods
def test_a_removed_item_stays_away_until_it_is_added_again(method):
    recommender = taught(method)
    before, features = dict(recommender.recommend("v", n=99)), recommender.stats()["features"]
    assert recommender.remove_item("m1")
    assert not recommender.remove_item("m1")
    assert recommender.stats()["features"] == features - 1
    recommender = copy.deepcopy(recommender)
    recommender.learn("u1", "m1")
    assert recommender.evaluate([("u1", "m1")])["events"] == 0
    del before["m1"]
    assert dict(recommender.recommend("v", n=99)) == before
    recommender.add_item("m1")
    assert names(recommender.recommend("v", candidates=["m1"])) == ["m1"]


def test_adding_an_item_again_keeps_its_features_unless_others_are_given():
    recommender = taught()
    before = recommender.recommend("u1", n=99)
    recommender.add_item("m2")
    assert recommender.recommend("u1", n=99) == before
    recommender.add_item("m2", {})
    assert recommender.recommend("u1", n=99) != before


def test_a_forgotten_user_is_a_stranger():
    recommender = taught()
    assert recommender.forget_user("u1")
    assert not recommender.forget_user("u1")
    assert copy.deepcopy(recommender).recommend("u1", n=99) == recommender.recommend("stranger", n=99)


def test_items_that_come_and_go_do_not_disturb_those_that_stay():
    recommender = taught()
    before = dict(recommender.recommend("v", n=99))
    for item in range(2000):
        recommender.add_item(item, {"genre": item, "price": item})
        recommender.remove_item(item - 1)
    recommender.remove_item(1999)
    assert dict(recommender.recommend("v", n=99)) == before


def test_features_that_no_item_has_any_longer_do_not_change_a_rounding():
    recommender = pyfmrt.Recommender()
    for item in range(5000):
        recommender.add_item(item, {"genre": item % 600})
        recommender.learn(item % 9, item)
    for genre in range(600, 700):
        recommender.add_item(0, {"genre": genre})
    assert copy.deepcopy(recommender).recommend(1, n=500) == recommender.recommend(1, n=500)


@both_methods
def test_recommending_changes_nothing(method):
    recommender = taught(method)
    before = bytes_of(recommender)
    assert recommender.recommend("new", {"unknown": 1, "day": "never"}) == recommender.recommend(None)
    assert bytes_of(recommender) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.learn("u", None), "needs a name"),
        (lambda r: r.learn("u", float("nan")), "needs a name"),
        (lambda r: r.learn(["u"], "new"), "each user is named by one"),
        (lambda r: r.learn("u", "\ud800"), "UTF-8"),
        (lambda r: r.learn("u", 2**70), "give it as text"),
        (lambda r: r.learn("u", "new", ["day"]), "context must be a mapping"),
        (lambda r: r.learn("u", "new", {1: 2}), "name must be text"),
        (lambda r: r.learn("u", "new", {"fresh": 1, "price": "dear"}), "context.price"),
        (lambda r: r.add_item("new", {"fresh": 1, "price": float("inf")}), "item.price"),
        (lambda r: r.add_item("m1", {"genre": object()}), "item.genre"),
        (lambda r: r.add_item("new", "action"), "features must be a mapping"),
        (lambda r: r.remove_item(("m1",)), "each item is named by one"),
        (lambda r: r.recommend("u", n=-1), "n must be"),
        (lambda r: r.recommend("u", 10), "context must be a mapping"),
        (lambda r: r.recommend("u", exclude_seen="no"), "exclude_seen"),
        (lambda r: r.recommend("u", candidates="m1"), "list of items"),
        (lambda r: r.evaluate([("u", "new"), ("u",)]), "event 1: an event is"),
        (lambda r: r.evaluate([("u", "new"), ("u", "m1", None, {"price": "dear"})]), "event 1: .*item.price"),
        (lambda r: r.evaluate([("u", "new")], window=0), "window"),
        (lambda r: r.evaluate(3), "events must be"),
        (lambda r: r.__init__(), "twice"),
        (lambda _: pyfmrt.Recommender(0), "k must be"),
        (lambda _: pyfmrt.Recommender(method="bpr"), "method must be"),
        (lambda _: pyfmrt.Recommender(negatives=0), "negatives must be"),
        (lambda _: pyfmrt.Recommender(method="ifm", negatives=4), "positive events alone"),
        (lambda _: pyfmrt.Recommender(fields={"a": "id"}), 'no "id" fields'),
        (lambda _: pyfmrt.Recommender(optimizer=pyfmrt.SGD(adaptive_l2=True)), 'for the method "ifm"'),
        (lambda _: pyfmrt.Recommender(optimizer=pyfmrt.Adam()), "only the steps of AdaGrad and SGD"),
        (lambda _: pyfmrt.Recommender(method="ifm", optimizer=pyfmrt.DPSGD(3, 1e-6)), "none is private"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    recommender = taught()
    before = bytes_of(recommender)
    with pytest.raises(pyfmrt.InputError, match=message):
        call(recommender)
    assert bytes_of(recommender) == before


@both_methods
@pytest.mark.parametrize(
    "optimizer", [None, pyfmrt.SGD(1000, 1000, 1000, 0), pyfmrt.AdaGrad(1000, 1000, per_weight=True)], ids=str
)
def test_extreme_values_leave_weights_and_scores_finite(method, optimizer):
    recommender = taught(method, optimizer=optimizer)
    for event in range(200):
        size = (-1) ** event * 10.0 ** (event % 16)
        recommender.add_item(event % 9, {"price": size, "genre": {1: 1e15, 2: -size}})
        recommender.learn(event % 5, event % 9, {"price": -size, "day": {0: 1e15}})
    ranked = copy.deepcopy(recommender).recommend("u1", {"price": 1e15, "day": {0: 1e15}}, 99, False)
    assert len(ranked) == recommender.stats()["items"]
    assert np.isfinite([score for _, score in ranked]).all()


@pytest.mark.skipif(sys.platform != "linux" or "LD_PRELOAD" in os.environ, reason="needs a plain address-space limit")
def test_an_event_that_finds_no_memory_is_not_half_learned():
    code = """
        import pyfmrt
        from support import helpers
        recommender = pyfmrt.Recommender(1024)
        recommender.learn("u", "a"), recommender.learn("v", "b")
        before = recommender.stats(), recommender.recommend("w")
        context = {"tags": list(range(10_000))}
        helpers.cap_memory(100 << 20)
        try:
            recommender.learn("w", "c", context)
        except pyfmrt.Error as error:
            print(error, (recommender.stats(), recommender.recommend("w")) == before)
    """
    said = run_python(code)
    assert said.startswith("out of memory: the model holds")
    assert said.endswith("True")


@both_methods
def test_a_loaded_recommender_goes_on_as_the_saved_one_does(tmp_path, method):
    whole, path = taught(method), tmp_path / "recommender.fmrt"
    whole.remove_item("m3")
    whole.metadata["note"] = "mine"
    whole.save(path)
    resumed, mapped = pyfmrt.load(path), pyfmrt.load(path, mmap=True)
    assert (
        resumed.recommend("u1", {"day": 1}) == mapped.recommend("u1", {"day": 1}) == whole.recommend("u1", {"day": 1})
    )
    assert bytes_of(teach(resumed, range(40, 100))) == bytes_of(teach(whole, range(40, 100)))
    assert resumed.metadata == {"note": "mine"}
    assert bytes_of(taught(method, seed=1)) != bytes_of(taught(method))
    with pytest.raises(pyfmrt.InputError, match="only recommends"):
        mapped.learn("u1", "m1")
    assert copy.deepcopy(pyfmrt.Recommender(method=method)).recommend("u") == []


@pytest.mark.slow
def test_commands_inspect_it_and_say_why_they_cannot_score_it(tmp_path):
    path, log = tmp_path / "recommender.fmrt", tmp_path / "log.csv"
    taught().save(path)
    log.write_text("a,click\nx,1\n")
    assert "Recommender, pairwise" in run_cli("inspect", path).stdout
    for command in (["score", path, log], ["convert", path, tmp_path / "out.json"]):
        (line,) = run_cli(*command).stderr.splitlines()
        assert "holds a Recommender" in line


def test_a_runtime_and_a_switch_refuse_it(tmp_path):
    with pytest.raises(pyfmrt.InputError, match="Recommender"):
        pyfmrt.Runtime(tmp_path, initial=taught())
    with pytest.raises(pyfmrt.InputError, match="Recommender"):
        pyfmrt.SpaceSwitch(taught(), ["user"], ["topic"])


def test_every_cut_and_flipped_byte_is_refused():
    data = file_of(taught(events=2, k=1))
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :]):
            with pytest.raises(pyfmrt.ModelFileError):
                recommenderfile.read(io.BytesIO(damaged))


@pytest.mark.slow
def test_unverified_damage_gives_an_error_or_a_recommender_that_works(tmp_path):
    data, path, loaded = file_of(taught(events=3, k=1)), tmp_path / "damaged.fmrt", 0
    for at in range(data.index(b"model/index", data.index(b"header_crc32")), len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0xC1]) + data[at + 1 :])
        for mapped in (False, True):
            try:
                recommender = pyfmrt.load(path, mapped, verify=False)
            except pyfmrt.ModelFileError:
                continue
            loaded += 1
            if not mapped:
                recommender.learn("u0", "m1")
            assert np.isfinite([score for _, score in recommender.recommend("u1")]).all()
    assert loaded


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, _: header["requires"].append("later"), "upgrade"),
        (lambda header, _: header["recommender"].update(method="other"), "method must be"),
        (lambda header, _: header["recommender"].update(negatives=10**9), "negatives must be"),
        (lambda header, _: header["recommender"].pop("kinds"), "not a recommender's"),
        (lambda header, _: header["model"]["settings"].update(kind="ffm"), "not one that a recommender can have"),
        (lambda header, _: header["model"]["settings"].update(min_count=2), "not one that a recommender can have"),
        (lambda header, _: header["model"]["settings"].update(buckets=99), "not one that a recommender can have"),
        (lambda header, _: header["model"]["fields"].reverse(), "not one that a recommender can have"),
        (lambda _, arrays: arrays.update({"items/names": msgpack.packb(["a"])}), "one name for each"),
        (lambda _, arrays: arrays.update({"items/names": msgpack.packb([1, "1"])}), "listed twice"),
        (lambda _, arrays: arrays.update({"items/names": b"\xdd\xff\xff\xff\xff"}), "not a recommender's"),
        (lambda _, arrays: arrays.update({"items/lengths": np.array([7, -1]).tobytes()}), "do not add up"),
        (lambda _, arrays: arrays.update({"seen/users": bytes(16)}), "rising order"),
    ],
)
def test_a_file_with_right_checksums_and_wrong_contents_is_refused(edit, message):
    header, arrays = opened(file_of(taught(events=2)))
    edit(header, arrays)
    with pytest.raises(pyfmrt.ModelFileError, match=message):
        recommenderfile.read(io.BytesIO(sealed(header, arrays)))


def test_huge_items_among_the_negatives_do_not_stop_learning():
    recommender = pyfmrt.Recommender(1)
    recommender.add_item("huge", {"words": list(range(130_000))})  # eight of it are more than a row can hold
    recommender.learn("u", "small")
    assert names(recommender.recommend("u", exclude_seen=False)) == ["small", "huge"]


def test_code_that_interrupts_a_call_can_only_save():
    recommender, twin, sizes = taught(events=3), taught(events=3), set()

    def interrupt(*_):
        if recommender._lock._is_owned():
            sizes.add(copy.deepcopy(recommender).stats()["items"])
            for call in (recommender.remove_item, recommender.recommend):
                with pytest.raises(pyfmrt.InputError, match="can only save"):
                    call("m1")

    def use(held):
        return held.remove_item("m2"), held.add_item("m2"), held.learn("u", "new"), held.recommend("u")

    sys.setprofile(interrupt)
    try:
        found = use(recommender)
    finally:
        sys.setprofile(None)
    assert (found, bytes_of(recommender)) == (use(twin), bytes_of(twin))
    assert sizes == {3, 4, 5}


@both_methods
def test_threads_and_forks_meet_a_whole_recommender(method):
    recommender, stop, failures = taught(method), threading.Event(), []
    for item in range(5000):  # enough for a scan to release the GIL
        recommender.add_item(item, {"genre": item % 3})

    def repeat(call):
        turn = 0
        try:
            while not stop.wait(1e-4):
                call(turn := turn + 1)
        except Exception as error:
            failures.append(error)

    calls = [
        lambda turn: teach(recommender, [turn % 500]),
        lambda turn: (recommender.remove_item(turn % 100), recommender.add_item(turn % 100, {"price": turn})),
        lambda _: recommender.recommend("u1", {"day": 1})[9],
        lambda _: copy.deepcopy(recommender),
    ]
    threads = [threading.Thread(target=repeat, args=(call,)) for call in calls]
    for thread in threads:
        thread.start()
    statuses = []
    for _ in range(8):
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                teach(recommender, [1])
                os._exit(copy.deepcopy(recommender).recommend("u1") != recommender.recommend("u1"))
            finally:
                os._exit(2)
        statuses.append(os.waitpid(child, 0)[1])
    stop.set()
    for thread in threads:
        thread.join()
    assert (failures, statuses) == ([], [0] * 8)
    assert copy.deepcopy(recommender).recommend("u1") == recommender.recommend("u1")


def test_evaluating_without_learning_changes_nothing():
    rec = pyfmrt.Recommender(k=4)
    for number in range(60):
        rec.learn(number % 5, number % 12)
    before, events = (
        bytes_of(rec),
        [(1, 3), (9, "new", {"hour": 3}, {"genre": "x"}), (1, 4), (2, 3, None, {"genre": "y"})],
    )
    first, second = (rec.evaluate(events, n=3, learn=False) for _ in range(2))
    assert bytes_of(rec) == before and first["events"] == 4 and first["recall"] == second["recall"]
