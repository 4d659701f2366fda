"""A switch's file, whatever it holds, is refused or gives a switch that works."""

import copy

import numpy as np
import pytest

import pyfmrt
from support.forged_files import check_each, with_wrong_arrays, with_wrong_headers
from support.helpers import file_of
from support.switches import both_spaces, dense_switch, switch_in

ROWS, LABELS = both_spaces(8, seed=7)


def linked(kind, **options):
    switch = switch_in("overlap", kind, overlap=20, on_unknown_field="ignore", **options)
    with switch._step_lock:
        switch._catch_up()  # as it would after 4,096 rows
    return switch


SWITCHES = {
    "overlap": lambda: linked("ffm"),
    "cut_over": lambda: switch_in("cut_over", "fm", overlap=20, on_unknown_field="ignore"),
    "deepfm": lambda: linked("deepfm", optimizer=pyfmrt.Adam(), buckets=50),
    "private": lambda: linked("fm", optimizer=pyfmrt.DPAdam(3, 1e-6, batch_size=500, public=["overlap"]), buckets=50),
    "dense": dense_switch,
    "frozen": lambda: switch_in("cut_over", "ffm", overlap=20, on_unknown_field="ignore").freeze("int8"),
}


def use(switch):
    rows = [{name: int(abs(np.sum(row.get(name, 1)))) for name in switch.fields} for row in ROWS]
    assert switch.phase in repr(switch)
    with np.errstate(all="ignore"):  # the parts of a score may overflow, where the score itself is bounded
        assert "raw" in switch.explain(rows[0])
    if switch._learns:
        switch.learn_many(rows, LABELS)
        switch.add_field("weather")
        switch = copy.deepcopy(switch)
        if switch.phase == "overlap":
            try:
                switch.cut_over()
            except pyfmrt.InputError as error:  # forged weights can make the retiring fields matter more
                assert "too little overlap" in str(error)
                return
        switch.learn(rows[0], 1)
    assert np.isfinite([switch.score(rows[0]), *switch.score_many(rows), *switch.score_candidates({}, rows)]).all()
    saved = copy.deepcopy(switch)
    if switch._learns:
        assert np.isfinite(copy.deepcopy(saved.finish()).score_many(rows)).all()


@pytest.mark.parametrize(("forge", "tries"), [(with_wrong_headers, 1), (with_wrong_arrays, 8)])
@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.slow
def test_a_forged_file_is_refused_or_works(tmp_path, name, forge, tries):
    check_each(forge(file_of(SWITCHES[name]()), tries), tmp_path / "forged.fmrt", use)
