"""Brings a new model's scores on a sample closer to those that it is meant to give."""

from dataclasses import replace

import numpy as np

from pyfmrt import limits
from pyfmrt.data.blocks import Floats
from pyfmrt.engine._engine import Engine
from pyfmrt.optimizers import AdaGrad
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.switch import ridge, tables
from pyfmrt.switch.sample import Sample, stored

_RIDGES = (3000, 100, 10, 1, 0.1)
_STEPS = AdaGrad(learning_rate=0.02, factor_rate=0.25, factor_l2=0, network_rate=0)
_MAX_PASSES = 40
_MIN_ROWS = 200  # with fewer, those held out cannot tell a gain from luck
_WORTHWHILE = 0.99  # of the held-out error, for a pass to count as better
_CLOSE_ENOUGH = 1e-4  # of the scores' variance


def _fit_linear(model: ModelParts, sample: Sample, scores: Floats, fields: list[int]) -> None:
    design = sample.design(fields)
    if not model.settings.rules.linear_terms or not len(design.keys):
        return
    weights, _, held = stored(model, design.keys)
    design = design._replace(values=design.values * held[design.columns] * sample.linear_scales(model)[design.rows])
    missing = (scores - sample.raw_scores(model))[:, None]
    if all(model.schema.fields[field].kind == "numeric" for field in fields) and len(held) <= ridge.MAX_DENSE_FEATURES:
        changes = ridge.least_norm(design, missing)
    else:
        shift, units = missing.mean(), design.mean_squares()
        model.table.totals = {"bias": float(tables.bounded(model.table.totals["bias"] + shift))}
        factor = ridge.best_factor(design, missing - shift, units, _RIDGES)
        changes = ridge.solve(design, missing - shift, units * factor)
    weights["linear"] = tables.bounded(weights["linear"] + changes[:, 0])
    tables.overwrite(model, design.keys, weights)


def _fit_pairs(model: ModelParts, sample: Sample, scores: Floats) -> None:
    """Gradient steps on the squared difference, on a copy of the sample's features, while held-out rows gain."""
    keys, firsts, places = np.unique(sample.entries["key"], return_index=True, return_inverse=True)
    weights, _, held = stored(model, keys)
    rules = replace(model.settings.rules, link="identity", clip=None)
    settings = replace(model.settings, rules=rules, optimizer=_STEPS, negative_rate=1, max_features=None, min_count=1)
    student = ModelParts(settings, model.schema, settings.new_table(), {})
    totals = model.table.totals
    if network := totals.get("network"):
        totals["network"] = network._replace(state=b"")  # it may be another optimiser's
    student.table.totals = totals
    sample, fields, keys = sample.where(held[places]), sample.entries["field"][firsts][held], keys[held]
    tables.add_rows(student, keys, fields, weights.take(np.flatnonzero(held)), stored(student, keys).state)
    held_out = ridge.held_out_rows(sample.height)
    engine, batch, order = Engine(*student[:3]), sample.batch(), np.argsort(held_out, kind="stable").astype(np.int64)
    targets, taught = np.clip(scores, -limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE), int((~held_out).sum())
    engine.use_textbook_steps()
    least, setbacks = ((sample.raw_scores(student) - scores)[held_out] ** 2).mean(), 0
    for _ in range(_MAX_PASSES):
        if setbacks > 2 or least <= _CLOSE_ENOUGH * scores.var():
            break
        engine.learn_slice(batch, len(model.schema), targets, None, order, np.empty(sample.height), 0, taught)
        error = ((sample.raw_scores(student) - scores)[held_out] ** 2).mean()
        setbacks += 1
        if error < _WORTHWHILE * least:
            least, setbacks = error, 0
            tables.overwrite(model, keys, stored(student, keys).weights)
            model.table.totals = {"bias": student.table.totals["bias"]}


def distill(model: ModelParts, sample: Sample, scores: Floats, fields: list[int]) -> None:
    """Changes a model that nobody else has yet. The linear weights of `fields` are fitted first, by least squares."""
    _fit_linear(model, sample, scores, fields)
    if model.settings.k and sample.height >= _MIN_ROWS:
        _fit_pairs(model, sample, scores)
