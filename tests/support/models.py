"""Models and rows that reach far into the kernels, and a look at what a model holds."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

import pyfmrt
from pyfmrt.merging.features import Features
from pyfmrt.model import from_parts
from pyfmrt.scorer import describe, model_snapshot
from pyfmrt.storage.modelfile import ModelParts
from pyfmrt.table.network import Architecture


def deep(names, hidden=(20, 7), architecture=None, **options):
    """A DeepFM whose network is far from its start, and so counts for much in a score."""
    model = pyfmrt.DeepFM(names, hidden=hidden, **options)
    settings = replace(describe(model).settings, network=Architecture(hidden, **architecture or {}))
    plan, table = settings.network_plan, settings.new_table()
    numbers = np.random.default_rng(0).normal(0, max(hidden) ** -0.5, plan.size(len(names))).astype(np.float32)
    table.totals = {"network": plan.packed(plan.views(numbers))}
    return from_parts(ModelParts(settings, describe(model).schema, table, {}))


imported = partial(deep, architecture={"leaks": (0.2, -0.5), "pooled": True, "unpaired": (1,)})


def rows_of(names, count, seed=0):
    """In turn: one token a field, the same with values, and several tokens a field. All have gaps."""
    random = np.random.default_rng(seed)

    def cell(style):
        tokens = random.choice(["a", "b", "c", "d"], random.integers(1, 4) if style == 2 else 1, replace=False)
        return {str(token): random.uniform(-1.5, 1.5) if style else 1 for token in tokens}

    return [{name: cell(number % 3) for name in names if random.random() > 0.2} for number in range(count)]


def features(model):
    with model_snapshot(model) as snapshot:
        return Features.of(snapshot)


def by_key(model):
    held = features(model)
    return {key: (weights, state) for key, weights, state in zip(held.keys, held.weights, held.state, strict=True)}


def branch(base, rows, labels):
    model = copy.deepcopy(base)
    model.learn_many(rows, labels)
    return model
