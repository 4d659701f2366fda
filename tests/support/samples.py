"""Small generated rows and models."""

import numpy as np

import pyfmrt

FIELDS = {
    "site": "categorical",
    "ad": "categorical",
    "tags": "categorical",
    "bid": "numeric",
    "age": "binned",
    "price": pyfmrt.Binned([1, 5, 20]),
    "item": "id",
}
KINDS = {
    "linear": lambda fields=FIELDS, **options: pyfmrt.FM(fields, k=0, **options),
    "fm": lambda fields=FIELDS, **options: pyfmrt.FM(fields, **options),
    "ffm": lambda fields=FIELDS, **options: pyfmrt.FFM(fields, **options),
    "deepfm": lambda fields=FIELDS, **options: pyfmrt.DeepFM(fields, **options),
}


def mixed_rows(count, seed=0):
    """Rows with every kind of field and some gaps, and labels that depend on a pair."""
    random = np.random.default_rng(seed)
    rows, labels = [], []
    for _ in range(count):
        site, ad = random.integers(6, size=2).tolist()
        row = {
            "site": f"s{site}",
            "ad": f"a{ad}",
            "tags": [f"t{tag}" for tag in random.choice(9, random.integers(4), replace=False)],
            "bid": round(random.normal(), 3),
            "age": int(random.integers(90)),
            "price": round(random.uniform(0, 30), 2),
            "item": int(random.integers(40)),
        }
        rows.append({name: value for name, value in row.items() if random.random() > 0.1})
        labels.append(int(random.random() < (0.7 if site == ad else 0.1 + 0.05 * site)))
    return rows, labels


def trained(make, **options):
    model = make(**options)
    model.learn_many(*mixed_rows(300))
    return model
