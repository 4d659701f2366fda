"""The public names, signatures and flags are a promise. A line of surface.txt may be added to, but never taken away."""

from pathlib import Path

import pytest


def test_the_public_interface_is_the_pinned_one():
    for extra in ("prometheus_client", "ray", "river", "sklearn"):
        pytest.importorskip(extra)
    import surface

    assert list(surface.lines()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
