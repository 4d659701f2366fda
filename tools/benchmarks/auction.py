"""Prepared candidates against one context, beside `score` on the merged rows."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.report import Report
from benchmarks.timing import call_micros, fastest, stream
from benchmarks.workloads import Row, criteo

AD_FIELDS, AUCTION = 8, 500


def run(report: Report) -> None:
    workload = criteo(report)
    model, names, random = workload.trained(), list(workload.fields), np.random.default_rng(0)
    contexts = [{name: row[name] for name in names[:-AD_FIELDS]} for row in workload.rows[: report.size(100, 3)]]
    ads = [{name: row[name] for name in names[-AD_FIELDS:]} for row in (workload.rows * 2)[:50_000]]
    picks = [random.choice(len(ads), AUCTION, replace=False) for _ in contexts]
    few, many = model.prepare(ads[:AUCTION]), model.prepare(ads)

    def after_learning(context: Row) -> object:
        model.learn({}, 0)  # changes next to nothing, but the candidates' own pairs must be summed again
        return model.score_candidates(context, few)

    frozen, selected = model.freeze("int8"), f"{AUCTION} selected of {len(ads):,}"
    whole = [range(AUCTION)] * len(contexts)
    cases: dict[str, tuple[Any, ...]] = {
        f"{AUCTION} prepared": (model, whole, model.score_candidates, contexts, [few] * len(contexts)),
        "the same, learning between auctions": (model, whole, after_learning, contexts),
        selected: (model, picks, model.score_candidates, contexts, [many] * len(picks), picks),
        "the same, in int8": (frozen, picks, frozen.score_candidates, contexts, [many] * len(picks), picks),
    }
    table = []
    for title, (scorer, chosen, call, *arguments) in cases.items():
        merged = [{**context, **ads[at]} for context, ats in zip(contexts, chosen, strict=True) for at in ats]
        jobs = {"auction": partial(stream, call, *arguments), "merged": partial(stream, scorer.score, merged)}
        ours, plain = (time / len(merged) * 1e6 for time in fastest(jobs, 9).values())
        median, tail = np.percentile(call_micros(call, *(given * 10 for given in arguments)), [50, 99])
        table.append([title, f"{median:.0f}", f"{tail:.0f}", f"{ours:.3f}", f"{plain:.2f}", f"{plain / ours:.1f}"])
    report.table(
        f"Candidates of {AD_FIELDS} fields and a context of {len(names) - AD_FIELDS}, in µs: {workload.title}",
        ["candidates", "auction p50", "auction p99", "a candidate", "`score` on a merged row", "speed-up"],
        table,
    )
