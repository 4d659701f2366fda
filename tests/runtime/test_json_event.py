"""An event in JSON is the same record as the call that it stands for, or is refused with its cause."""

import json
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfmrt
from pyfmrt.runtime.events import event
from pyfmrt.runtime.events.json_event import record_of
from pyfmrt.runtime.events.redis import entries
from pyfmrt.runtime.state._join import survey
from pyfmrt.runtime.state.options import Options
from pyfmrt.runtime.wire.records import pack, unpack

MODEL, ROW, NOW = pyfmrt.FM(["site"]), {"site": "espn"}, 1_700_000_000.0
SHOWN = {"type": "impression", "id": "imp-1", "row": ROW}


@pytest.mark.parametrize(
    ("message", "record"),
    [
        (SHOWN, event.impression(MODEL, "imp-1", ROW, NOW, 1, None, 7)),
        (SHOWN | dict.fromkeys(["weight", "score", "time"]), event.impression(MODEL, "imp-1", ROW, NOW, 1, None, 7)),
        (SHOWN | {"weight": 0, "score": 0.01, "version": 41}, event.impression(MODEL, "imp-1", ROW, NOW, 0, 0.01, 41)),
        ({"type": "click", "id": 12}, event.outcome("12", "click", 1, NOW)),
        ({"type": "outcome", "id": "a", "name": "purchase", "value": 19.9}, event.outcome("a", "purchase", 19.9, NOW)),
        ({"type": "outcome", "id": "a", "name": "click"}, event.outcome("a", "click", 1, NOW)),
        ({"type": "label", "row": ROW, "label": 0, "weight": 2}, event.labelled_row(MODEL, ROW, 0, 2, NOW)),
    ],
)
def test_each_type_is_its_call(message, record):
    assert record_of(message, MODEL, NOW, 7) == (record, True)


def test_an_event_keeps_its_own_time():
    assert record_of({"type": "click", "id": "a", "time": 0}, MODEL, NOW) == (event.outcome("a", "click", 1, 0), False)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ([SHOWN], "JSON object"),
        ({"id": "a"}, "type must be one of"),
        ({"type": ["click"], "id": "a"}, "type must be one of"),
        ({"type": "click"}, "needs 'id'"),
        ({"type": "click", "id": 1.5}, "id is text"),
        ({"type": "click", "id": "a", "time": NOW * 1000}, "milliseconds"),
        ({"type": "click", "id": "a", "name": "purchase"}, "has no 'name'"),
        ({"type": "outcome", "id": "a", "name": "purchase", "value": "19.9"}, "value must be a number"),
        ({"type": "label", "row": ROW, "label": 2}, "label"),
        (SHOWN | {"wieght": 2}, "has no 'wieght'"),
        (SHOWN | {"row": "site=espn"}, "row is a JSON object"),
        (SHOWN | {"row": {"Site": "espn"}}, "Site"),
        (SHOWN | {"score": 1.2}, "score"),
        (SHOWN | {"version": -1}, "version"),
    ],
)
def test_a_bad_event_is_refused_with_its_cause(message, cause):
    with pytest.raises(pyfmrt.InputError, match=cause):
        record_of(message, MODEL, NOW)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("site"), inner),
    max_leaves=4,
)
FULL = [
    SHOWN | {"weight": 1, "score": 0.5, "version": 1, "time": NOW},
    {"type": "outcome", "id": "a", "name": "purchase", "value": 1, "time": NOW},
    {"type": "label", "row": ROW, "label": 1, "weight": 1, "time": NOW, "id": "a"},
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from([(message, key) for message in FULL for key in message]), VALUES)
def test_any_value_is_refused_or_gives_a_record_that_the_join_takes(place, value):
    message, key = place
    try:
        record, _ = record_of(message | {key: value}, MODEL, NOW)
    except pyfmrt.InputError:
        return
    assert survey(pack(record))[0] == 1


def meaning(packed):
    record = unpack(packed)
    return (*record[:3], unpack(record[3]), *(record[4:] or (1, None, None))) if len(record) > 3 else record


def is_read_quickly(text, model):
    """And then just as it is otherwise."""
    fields, state = [b"event", text], SimpleNamespace(model=model, options=Options())
    (quick,) = entries.ordinary_events([[b"5500-1", fields]], state, 9, NOW)
    if quick is not None:
        event, _, fault, _ = entries.contents_of(fields, state, NOW + 5.5, "")
        assert fault is None and survey(quick[0])[0] == 1, text
        assert (meaning(quick[0]), quick[1]) == (meaning(event[0]), event[1])
    return quick is not None


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_streams_quick_reader_takes_ordinary_events_and_nothing_that_is_wrong(task):
    model = pyfmrt.FM({"a": "categorical", "b": "numeric", "c": "categorical"}, task=task, on_unknown_field="ignore")
    row = {"a": ["é" * 20, -(2**40), 300, True], "b": -1.5e-3, "c": None, "d": 1}
    events = [{"type": "click", "id": 12, "time": 3}, {"id": "a", "type": "click"}, SHOWN | {"row": {"a": "x"}}]
    events.append(SHOWN | {"row": row, "time": 1.5e10, "weight": 2, "score": 0.5, "version": 410})
    texts, dice, taken = [json.dumps(event, ensure_ascii=False).encode() for event in events], random.Random(0), 0
    assert all(is_read_quickly(text, model) for text in texts)
    for _ in range(6000):
        text = dice.choice([*texts, *texts[-1:] * 3])
        at, piece = dice.randrange(len(text)), dice.choice([b"", b"null", b"e999", b'"a": 1, ', b"\xff", b"\0", b"[]"])
        piece = dice.choice([piece, bytes([dice.choice(b'{}[]",:\\-.e019abc ')])])
        taken += is_read_quickly(text[:at] + piece + text[at + dice.randrange(4) :], model)
    assert 300 < taken < 3000
