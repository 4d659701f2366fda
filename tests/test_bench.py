"""The benchmark runs. Its figures are not judged here."""

import pytest
from support import ROOT, run


@pytest.mark.parametrize("section", ["single_rows", "batches", "auction", "training", "storage", "growth", "shapes"])
def test_a_quick_run_prints_its_tables(section):
    result = run(ROOT / "tools" / "bench", section, "--quick", timeout=600)
    assert result.returncode == 0, result.stderr
    assert "| --- |" in result.stdout
