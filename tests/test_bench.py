"""The benchmark runs. Its figures are not judged here."""

import pytest

from support.helpers import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "section",
    [
        "single_rows",
        "batches",
        "dtypes",
        "auction",
        "training",
        "storage",
        "growth",
        "shapes",
        "deepfm",
        "transports",
        "private_speed",
    ],
)
def test_a_quick_run_prints_its_tables(section):
    result = run(ROOT / "tools" / "bench", section, "--quick", timeout=600)
    assert result.returncode == 0, result.stderr
    assert "| --- |" in result.stdout


def test_the_chart_of_privacy_is_drawn_where_it_is_asked_for(tmp_path):
    result = run(ROOT / "tools" / "bench", "private_accuracy", "--quick", "--charts", tmp_path, timeout=600)
    assert "| DeepFM, DP-SGD | 0." in result.stdout, result.stderr
    assert (tmp_path / "privacy-auc.png").read_bytes().startswith(b"\x89PNG")
