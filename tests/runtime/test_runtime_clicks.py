"""The rules by which clicks meet their impressions."""

import random

import pytest

import pyfmrt
from pyfmrt import Runtime
from pyfmrt.runtime.state.join import COUNTERS
from support.helpers import bytes_of
from support.runtimes import ROWS, new_model, state_of


def taught(*labels):
    model = new_model()
    for row, label in zip(ROWS, labels, strict=False):
        model.learn(row, label)
    return bytes_of(model)


def oddities(runtime):
    return {name: count for name in COUNTERS[1:] if (count := runtime.stats()[name])}


@pytest.fixture
def runtime(tmp_path):
    with Runtime(tmp_path, new_model(), click_window=10, max_waiting=3, clock=lambda: 1000) as opened:
        yield opened


def test_a_click_is_not_learned_before_its_window_closes(runtime):
    runtime.impression("a", ROWS[0], time=0)
    runtime.impression("b", ROWS[1], time=1)
    runtime.click("b", time=2)
    assert (runtime.poll(time=9.9), runtime.stats()["waiting"], bytes_of(runtime.model)) == (0, 2, taught())
    assert (runtime.poll(time=10), bytes_of(runtime.model)) == (1, taught(0))
    assert (runtime.poll(time=11), runtime.stats()["waiting"], bytes_of(runtime.model)) == (1, 0, taught(0, 1))


# Each step is shown, clicked or polled, and then a time. The window is 10.
@pytest.mark.parametrize(
    ("steps", "labels", "counted"),
    [
        ("s0 c10 p10", [1], {}),
        ("s0 c1 c2 p10", [1], {"repeated_clicks": 1}),
        ("s0 c11 p12", [0], {"late_clicks": 1}),
        ("s0 p10 c5 p12", [0], {"late_clicks": 1}),
        ("c3 s0 p10", [1], {"early_clicks": 1}),
        ("c0 s2 p12", [1], {"early_clicks": 1}),
        ("c11 s0 p12", [0], {"late_clicks": 1}),
        ("c11 c3 s0 p12", [1], {"early_clicks": 1, "repeated_clicks": 1}),
        ("c0 p11", [], {"unknown_clicks": 1}),
        ("c0 p11 s11 p21", [0], {"unknown_clicks": 1}),
        ("s0 p10 p21 c21 p40", [0], {"unknown_clicks": 1}),
        ("s0 s5 p10 s11 p21", [0], {"repeated_impressions": 2}),
    ],
)
def test_each_rule_and_its_counter_with_a_restart_at_every_step(tmp_path, steps, labels, counted):
    for number, step in enumerate(steps.split()):
        with Runtime(tmp_path, new_model(), click_window=10, clock=lambda step=step: int(step[1:])) as runtime:
            {"s": lambda: runtime.impression(7, ROWS[0]), "c": lambda: runtime.click("7"), "p": runtime.poll}[step[0]]()
            if number % 2:
                runtime.checkpoint()
    assert (bytes_of(runtime.model), oddities(runtime)) == (taught(*labels), counted)


def test_the_row_is_learned_as_it_was_when_shown(runtime):
    row = dict(ROWS[0])
    runtime.impression("a", row, time=0)
    row["site"] = "changed"
    runtime.poll(time=10)
    assert bytes_of(runtime.model) == taught(0)


def test_the_order_of_arrival_changes_nothing_that_is_learned(tmp_path):
    events = [("impression", number, ROWS[number], number / 10) for number in range(50)]
    events += [("click", number, number / 10 + number % 15) for number in range(0, 50, 2)]
    random.Random(0).shuffle(events)
    with Runtime(tmp_path, new_model(), click_window=10.5) as runtime:
        for name, *arguments in events:
            getattr(runtime, name)(*arguments)
        runtime.poll(time=100)
        assert bytes_of(runtime.model) == taught(*(number % 2 == 0 and number % 15 <= 10 for number in range(50)))


def test_a_full_waiting_set_drops_impressions_unless_a_window_is_due(runtime):
    for number in range(5):
        runtime.impression(number, ROWS[number], time=0)
    assert (runtime.stats()["waiting"], oddities(runtime)) == (3, {"dropped_impressions": 2})
    runtime.impression("later", ROWS[3], time=10)
    assert (runtime.stats()["waiting"], runtime.stats()["rows"], oddities(runtime)) == (
        1,
        3,
        {"dropped_impressions": 2},
    )


def test_clicks_for_unknown_ids_are_bounded(runtime):
    for number in range(100):
        runtime.click(number)
    assert (runtime.stats()["waiting_clicks"], oddities(runtime)) == (3, {"unknown_clicks": 97})


def test_an_outage_of_the_click_feed_is_not_learned_as_no_clicks(tmp_path):
    with Runtime(tmp_path, new_model(), click_window=10) as runtime:
        runtime.impression("before", ROWS[5], time=0)
        runtime.pause()
    with Runtime(tmp_path, click_window=10) as runtime:
        runtime.impression("during", ROWS[6], time=5)
        runtime.learn(ROWS[0], 1)
        assert (runtime.poll(time=100), runtime.stats()["paused"]) == (0, True)
        runtime.resume()
        runtime.impression("after", ROWS[1], time=100)
        runtime.resume()
        assert runtime.poll(time=110) == 1
        assert (bytes_of(runtime.model), oddities(runtime)) == (taught(1, 0), {"discarded_impressions": 2})


def test_delayed_clicks_can_be_given_before_resuming(runtime):
    runtime.pause()
    runtime.impression("a", ROWS[0], time=0)
    runtime.poll()
    runtime.click("a", time=4)
    runtime.resume(keep_waiting=True)
    assert (runtime.poll(), bytes_of(runtime.model)) == (1, taught(1))


def test_a_large_waiting_set_survives_a_checkpoint(tmp_path):
    def begun(name):
        runtime = Runtime(tmp_path / name, pyfmrt.FM(), click_window=2000)
        for number in range(4500):
            runtime.impression(number, {"ad": number % 7}, time=number * 7919 % 4500)
            runtime.click(number * 3, time=2000)
        runtime.poll(time=3500)
        return runtime

    with begun("restarted") as runtime:
        runtime.checkpoint()
    with begun("unbroken") as unbroken, Runtime(tmp_path / "restarted", click_window=2000) as restarted:
        for runtime in (unbroken, restarted):
            runtime.click(0, time=3500)
            assert runtime.poll(time=10_000) == 2999
        assert state_of(restarted) == state_of(unbroken)


def test_a_new_click_window_does_not_change_the_past(tmp_path):
    with Runtime(tmp_path, new_model(), click_window=10) as runtime:
        runtime.impression("a", ROWS[0], time=0)
        runtime.click("a", time=8)
        runtime.impression("b", ROWS[1], time=9)
        runtime.poll(time=10)
    with Runtime(tmp_path, click_window=2) as runtime:
        assert (runtime.poll(time=11), bytes_of(runtime.model)) == (1, taught(1, 0))
