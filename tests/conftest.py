import os
from pathlib import Path

import pytest

from support.samples import KINDS

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and peers' models, which are not ours to redistribute."""
    if not (SHARED / "data").is_dir():
        reason = "real-data tests need the folder ../shared, which is not there"
        (pytest.fail if os.environ.get("PYFMRT_REQUIRE_DATA") else pytest.skip)(reason)
    return SHARED


@pytest.fixture(params=KINDS)
def make(request):
    """Each kind of model in turn, which must all keep one contract."""
    return KINDS[request.param]


@pytest.fixture
def no_syncing(monkeypatch):
    """Only to save time, for tests that write thousands of files."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
