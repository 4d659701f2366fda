"""An older header becomes today's, with the values that held when it was written."""

import json

import pytest

import pyfmrt
from pyfmrt.scorer import describe
from pyfmrt.settings import Settings
from support.helpers import ROOT


def test_a_setting_that_version_1_left_out_has_its_default_of_then(tmp_path):
    stored = ROOT / "models" / "stored" / "model.json"
    form = json.loads(stored.read_text())
    settings = form["header"]["settings"]
    bare = {"optimizer": {"name": "adagrad"}, "rules": {}, "network": {"hidden": settings["network"]["hidden"]}}
    form["header"]["settings"] = {"kind": settings["kind"], "k": settings["k"], **bare}
    (tmp_path / "bare.json").write_text(json.dumps(form))
    whole, filled = (describe(pyfmrt.convert.import_model(path)) for path in (stored, tmp_path / "bare.json"))
    assert filled.settings == whole.settings


def test_no_default_of_today_stands_in_for_a_stored_value():
    stored = describe(pyfmrt.FM(["site"])).settings.to_map()
    del stored["optimizer"]["factor_l2"]
    with pytest.raises(KeyError, match="factor_l2"):
        Settings.from_map(stored)
