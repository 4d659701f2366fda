"""A quick, seeded run of model_fuzzer.py. It has a process of its own, with a cap on memory and on time."""

import pytest
from model_fuzzer import SUBJECTS
from support import ROOT, run


@pytest.mark.parametrize("seed", range(len(SUBJECTS)), ids=[f"{name}-{dtype}" for name, dtype in SUBJECTS])
def test_a_damaged_file_is_refused_or_gives_finite_scores(seed):
    result = run(ROOT / "tests" / "model_fuzzer.py", seed, seed + 1, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    refused, used = map(int, result.stdout.split())
    assert refused > 50 and used > 30
