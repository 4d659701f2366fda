"""The commands, given the file of a switch."""

import json

import pandas as pd
import pytest

import pyfmrt
from support.commands import refusal, succeeds
from support.switches import ARRIVING, RETIRING, both_spaces, switch_in, without


@pytest.mark.parametrize(("phase", "unscored"), [("overlap", ARRIVING), ("cut_over", RETIRING)])
def test_score_eval_and_inspect_take_a_switch_and_a_log_without_its_unscored_fields(tmp_path, phase, unscored):
    switch, model, log = switch_in(phase), tmp_path / "switch.fmrt", tmp_path / "log.csv"
    rows, labels = both_spaces(50)
    rows = [{**row, "tags": 1} for row in without(rows, unscored)]
    switch.save(model)
    pd.DataFrame(rows).assign(click=labels).to_csv(log, index=False)
    scored = succeeds("score", model, log)
    assert scored.err == ""
    assert list(map(float, scored.out.split())) == pytest.approx(switch.score_many(rows))
    assert json.loads(succeeds("eval", model, log, "--json").out) == pyfmrt.evaluate(switch, rows, labels)
    assert ["phase", phase] in map(str.split, succeeds("inspect", model).out.splitlines())
    assert "holds a SpaceSwitch" in refusal("convert", model, tmp_path / "model.json")
