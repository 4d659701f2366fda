"""Joining models that were trained apart from one start."""

from pyfmrt.merging.api import merge

__all__ = ["merge"]
