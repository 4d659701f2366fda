"""Conversions that come late: a short window, a long one, and a short one with corrections. The log is generated."""

import numpy as np

import pyfmrt
from benchmarks.report import Report
from pyfmrt.passes.metrics import log_losses

_ADS, _LONGEST, _POLL_SECONDS = 40, 100_000, 100
_LEARNERS: dict[str, dict[str, float]] = {
    "a window of 600 s": {"click_window": 600},
    "a window of 100,000 s": {"click_window": _LONGEST},
    "600 s, and an `attribution_window` of 100,000 s": {"click_window": 600, "attribution_window": _LONGEST},
}


def run(report: Report) -> None:
    count, random = report.size(600_000, 2000), np.random.default_rng(0)
    rates, mean_delays = random.uniform(0.01, 0.08, _ADS), np.geomspace(200, 30_000, _ADS)
    ads = random.integers(_ADS, size=count)
    delays = random.exponential(mean_delays[ads])
    converts = (random.random(count) < rates[ads]) & (delays < _LONGEST)
    due: dict[int, list[tuple[int, float]]] = {}
    for number in np.flatnonzero(converts).tolist():
        due.setdefault(int(number + delays[number]), []).append((number, number + float(delays[number])))
    rows, lines, half = [{"ad": ad} for ad in range(_ADS)], [], slice(count // 2, None)
    for number, (name, options) in enumerate(_LEARNERS.items()):
        scores = np.empty(count)
        with pyfmrt.Runtime(report.folder / str(number), pyfmrt.FM(["ad"]), label="sale", **options) as runtime:  # type: ignore[arg-type]
            for second, ad in enumerate(ads.tolist()):
                if second % _POLL_SECONDS == 0:
                    runtime.poll(second)
                scores[second] = runtime.score(rows[ad])
                runtime.impression(second, rows[ad], second)
                for impression, time in due.get(second, ()):
                    runtime.outcome(impression, "sale", time=time)
        loss = log_losses(scores[half], converts[half].astype(float)).mean()
        lines.append([name, f"{scores[half].sum() / converts[half].sum():.3f}", f"{loss:.4f}"])
    report.table(
        f"As served, in the second half of {count:,} impressions", ["learner", "calibration", "log loss"], lines
    )
