"""Prepared candidates against one context, beside `score` on the merged rows."""

from functools import partial

import numpy as np

from benchmarks.report import Report
from benchmarks.timing import call_micros, medians, stream
from benchmarks.workloads import criteo

_AD_FIELDS, _AUCTION = 8, 500


def run(report: Report) -> None:
    workload = criteo(report)
    model, names, random = workload.trained(), list(workload.fields), np.random.default_rng(0)
    contexts = [{name: row[name] for name in names[:-_AD_FIELDS]} for row in workload.rows[: report.size(100, 3)]]
    ads = [{name: row[name] for name in names[-_AD_FIELDS:]} for row in (workload.rows * 2)[:50_000]]
    picks = [random.choice(len(ads), _AUCTION, replace=False) for _ in contexts]
    few, many = model.prepare(ads[:_AUCTION]), model.prepare(ads)
    cases = {
        f"{_AUCTION} prepared": ([(context, few) for context in contexts], [range(_AUCTION)] * len(contexts)),
        f"{_AUCTION} selected of {len(ads):,}": ([(c, many, p) for c, p in zip(contexts, picks, strict=True)], picks),
    }
    table = []
    for title, (auctions, chosen) in cases.items():
        merged = [({**context, **ads[at]},) for context, ats in zip(contexts, chosen, strict=True) for at in ats]
        jobs = {
            "auction": partial(stream, model.score_candidates, auctions),
            "merged": partial(stream, model.score, merged),
        }
        ours, plain = (time / len(merged) * 1e6 for time in medians(jobs, 9).values())
        median, tail = np.percentile(call_micros(model.score_candidates, auctions * 10), [50, 99])
        table.append([title, f"{median:.0f}", f"{tail:.0f}", f"{ours:.3f}", f"{plain:.2f}", f"{plain / ours:.1f}"])
    report.table(
        f"Candidates of {_AD_FIELDS} fields and a context of {len(names) - _AD_FIELDS}, in µs: {workload.title}",
        ["candidates", "auction p50", "auction p99", "a candidate", "`score` on a merged row", "speed-up"],
        table,
    )
