"""A DeepFM in PyTorch, trained by Opacus with ghost clipping. Importing this needs both."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from benchmarks.workloads import Workload

_K, _HIDDEN = 8, (64, 32)


class _DeepFM(nn.Module):  # type: ignore[misc]
    """One table holds the vectors and the linear weights, as Opacus spends most of its time on each table's norms."""

    def __init__(self, fields: int, buckets: int) -> None:
        super().__init__()
        self.table = nn.Embedding(buckets, _K + 1)
        nn.init.normal_(self.table.weight, std=0.01)
        first, second = _HIDDEN
        self.network = nn.Sequential(
            nn.Linear(fields * _K, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU(), nn.Linear(second, 1)
        )

    def forward(self, ids: Any) -> Any:
        vectors, linear = self.table(ids).split([_K, 1], dim=2)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return linear.sum((1, 2)) + pairs + self.network(vectors.flatten(1))[:, 0]


def training_job(workload: Workload, buckets: int, rate: float, steps: int, noise: float) -> Callable[[], None]:
    """Steps of DP-Adam on one thread. Batches are cut from a tensor of ids, which is faster than Opacus's loader."""
    torch.set_num_threads(1)
    fields = range(len(workload.fields))
    ids = torch.tensor([[row.get(field, -1 - field) for field in fields] for row in map(dict, workload.numbered)])
    ids, labels = ids % buckets, torch.tensor(workload.labels, dtype=torch.float32)
    model = GradSampleModuleFastGradientClipping(_DeepFM(len(fields), buckets), max_grad_norm=8.0)
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.Adam(model.parameters(), 0.003),
        noise_multiplier=noise,
        max_grad_norm=model.max_grad_norm,
        expected_batch_size=round(rate * len(ids)),
    )
    loss = DPLossFastGradientClipping(model, optimizer, nn.BCEWithLogitsLoss())

    def job() -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # ids have no gradient
            for _ in range(steps):
                chosen = torch.rand(len(ids)) < rate
                optimizer.zero_grad()
                loss(model(ids[chosen]), labels[chosen]).backward()
                optimizer.step()

    return job
