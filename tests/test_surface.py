"""The public names, signatures and flags are a promise. A line of surface.txt may be added to, but never taken away."""

from pathlib import Path

import surface


def test_the_public_interface_is_the_pinned_one():
    assert list(surface.lines()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
