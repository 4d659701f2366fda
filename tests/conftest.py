import os
import random
from pathlib import Path

import pytest

from pyfmrt.privacy import randomness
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


@pytest.fixture(autouse=True)
def seeded_noise(request):
    """Private training takes no seed, so a bound on what it learns would now and then fail by chance."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("real_noise"):
            patch.setattr(randomness, "_random_bytes", random.Random(0).randbytes)
        yield


@pytest.fixture
def no_syncing(monkeypatch):
    """Only to save time, for tests that write thousands of files."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
