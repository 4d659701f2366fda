"""Private training of a DeepFM, beside Opacus with ghost clipping."""

from collections.abc import Callable
from functools import partial

import pyfmrt
from benchmarks.private_models import BUCKETS, DELTA, EPOCHS, EPSILON
from benchmarks.report import Report
from benchmarks.timing import fastest, seconds
from benchmarks.workloads import criteo
from pyfmrt.privacy import accounting

_OURS = "pyfmrt `fit`"


def run(report: Report) -> None:
    if not report.has("Private training", "dp_accounting"):
        return
    workload, batch, rounds = criteo(report), report.size(2048, 250), report.size(5, 1)
    data, rate = workload.loaded(report.folder), batch / len(workload.rows)
    steps, optimizer = round(1 / rate), pyfmrt.DPAdam(EPSILON, DELTA, sampling_rate=rate, batch_size=batch)
    new_model = partial(pyfmrt.DeepFM, workload.fields, k=8, hidden=(64, 32), buckets=BUCKETS, optimizer=optimizer)
    noise = accounting.noise_for_sampled_steps(EPSILON, DELTA, rate, steps)  # `fit` now finds it in a cache
    unspent = [new_model() for _ in range(rounds + 1)]
    jobs: dict[str, Callable[[], object]] = {_OURS: lambda: unspent.pop().fit(data, epochs=1)}
    if report.has("Opacus", "torch", "opacus"):
        from benchmarks.opacus_deepfm import training_job

        jobs["Opacus, ghost clipping"] = training_job(workload, BUCKETS, rate, steps, noise)
    times = fastest(jobs, rounds)
    report.table(
        f"DP-Adam on a DeepFM of {BUCKETS:,} buckets: {steps} steps of about {batch:,} {workload.title}, one thread",
        ["system", "µs a row", "times ours"],
        [[name, f"{time / (steps * batch) * 1e6:.2f}", f"{time / times[_OURS]:.1f}"] for name, time in times.items()],
    )
    choice = partial(accounting.noise_for_sampled_steps.__wrapped__, EPSILON, DELTA, rate, round(EPOCHS / rate))
    report.note(f"Neither includes the choice of noise. Ours takes {seconds(choice):.2f} s for {EPOCHS} epochs.")
