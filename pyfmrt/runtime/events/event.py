"""What a worker tells the learner, as the records that event files and the journal hold."""

from typing import Any

from pyfmrt import limits
from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import Scorer, engine_of
from pyfmrt.util import checks


def _number(name: str, value: Any) -> float:
    return checks.number(name, value, -limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE)


def impression(
    model: Scorer, impression_id: Any, row: Any, time: float, weight: Any, score: Any, version: int | None
) -> Record:
    record = (RecordType.IMPRESSION, records.checked_id(impression_id), time, records.packed_impression(model, row))
    weight = checked_weight(weight)
    if score is not None:
        score = checks.number("score", score, 0, 1) if engine_of(model).settings.binary else _number("score", score)
    if weight == 1 and score is None and version is None:
        return record
    return (*record, 1 if weight == 1 else weight, score, version)


def outcome(impression_id: Any, name: Any, value: Any, time: float) -> Record:
    key, name = records.checked_id(impression_id), records.checked_name("an outcome's name", name)
    value = _number("an outcome's value", int(value) if isinstance(value, bool) else value)
    return (
        (RecordType.CLICK, key, time) if (name, value) == ("click", 1) else (RecordType.OUTCOME, key, time, name, value)
    )


def labelled_row(model: Scorer, row: Any, label: Any, weight: Any, time: float) -> Record:
    label, weight = checked_label(label, engine_of(model).settings.binary), checked_weight(weight)
    return RecordType.LABEL, time, label, weight, records.packed_row(model, row)


def is_outcome(event: Record) -> bool:
    return event[0] in (RecordType.CLICK, RecordType.OUTCOME)
