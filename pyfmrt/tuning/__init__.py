"""The search for a model's settings."""

from pyfmrt.tuning.api import tune

__all__ = ["tune"]
