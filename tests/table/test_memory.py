"""Ordinary use must not need more memory than the model does."""

import pytest

from support.helpers import run_python

CAPPED = """
    import numpy, pyfmrt
    from support import helpers
    names = [str(number) for number in range(20)]
    model = pyfmrt.FFM(dict.fromkeys(names, "id"), max_features=2000)
    rows = [[(field, row * 20 + field, 1) for field in range(20)] for row in range(20_000)]
    labels = [0, 1] * 10_000
    model.fit(rows[:10], labels[:10])
    helpers.cap_memory(100 << 20)  # of the 150 MB that these ids would take uncapped
    {}
    print(model.n_features)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "model.fit(rows, labels, valid=(rows[:100], labels[:100]), epochs=3)",
        "pyfmrt.scorer.snapshot_of(model); model.learn_many(rows, labels)",  # as after Ctrl-C at a save's start
    ],
)
def test_a_capped_model_reuses_its_slots(use):
    assert run_python(CAPPED.format(use)) == "2000"


def test_each_new_field_takes_little():
    printed = run_python("""
        import pyfmrt
        from support import helpers
        model = pyfmrt.FFM()
        model.learn_many([{"first": number} for number in range(50_000)], [0] * 50_000)
        helpers.cap_memory(100 << 20)
        for number in range(300):
            model.learn({str(number): "a"}, 1)
            model.learn({str(number): "b"}, 1)  # a wide model waits for a second row
        print(len(model.fields))
    """)
    assert printed == "301"
