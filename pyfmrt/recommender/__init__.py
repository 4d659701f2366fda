"""Recommends items from a stream of positive events. docs/background/recommending.md describes the methods."""

from pyfmrt.recommender.recommender import Recommender

__all__ = ["Recommender"]
