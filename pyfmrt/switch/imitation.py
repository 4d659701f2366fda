"""Brings a new model's scores on a sample closer to those that it is meant to give."""

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.image import Parts
from pyfmrt.switch import ridge, tables
from pyfmrt.switch._arrays import set_linear
from pyfmrt.switch.sample import Sample, stored

_RIDGES = (3000, 100, 10, 1, 0.1)


def imitate(model: Parts, sample: Sample, scores: Floats, fields: list[int]) -> None:
    """Fits the linear weights of these fields, by least squares, to what the model's scores lack."""
    design = sample.design(fields)
    if not model.settings.rules.linear_terms or not len(design.keys):
        return
    weights, _, held = stored(model, design.keys)
    design = design._replace(values=design.values * held[design.columns] * sample.linear_scales(model)[design.rows])
    missing = (scores - sample.raw_scores(model))[:, None]
    if all(model.schema.fields[field].kind == "numeric" for field in fields) and len(held) <= ridge.MOST_DENSE_FEATURES:
        changes = ridge.least_norm(design, missing)
    else:
        shift = missing.mean()
        model.table.totals = {"bias": float(tables.bounded(model.table.totals["bias"] + shift))}
        units = design.mean_squares()
        changes = ridge.solve(design, missing - shift, units * ridge.best_factor(design, missing - shift, units, _RIDGES))
    set_linear(model.table, design.keys, tables.bounded(weights["linear"] + changes[:, 0]))
