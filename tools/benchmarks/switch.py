"""How much of a model's quality a SpaceSwitch saves when fields are replaced. docs/performance.md has the results."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import switch_cases as cases
from benchmarks import switch_paper as paper
from benchmarks.report import Report
from benchmarks.switch_cases import Trial
from pyfmrt import FM, AdaGrad
from pyfmrt.data.blocks import Floats

_FINISH_POINTS = (0, 20, 100, 1000, 3000)
_CHARTED = 3


def _trials(report: Report) -> Iterator[tuple[str, Trial]]:
    log = cases.pair_stream(report.size(60_000, 10_000))
    if report.data is not None and not report.quick:
        criteo, avazu, phishing = (cases.real_stream(report.data, name) for name in ("criteo", "avazu", "phishing"))
        yield "criteo: new ids for I1-I13", Trial(criteo, cases.rekeyed(criteo, cases.CRITEO_COUNTS))
        yield "avazu: new ids for site and app", Trial(avazu, cases.rekeyed(avazu, cases.AVAZU_PLACES))
    yield "generated: new ids for site, device, country", Trial(log, cases.rekeyed(log, cases.PAIRED))
    yield "generated: the same, a quarter of them wrong", Trial(log, cases.noisy(cases.PAIRED, 4))
    yield "generated: advertiser and country become one", Trial(log, cases.merged(["advertiser", "country"]))
    yield "generated: advertiser becomes two coarse fields", Trial(log, cases.split("advertiser", 12))
    if not report.quick:
        both_sides = cases.rekeyed(log, ["site", "advertiser"])
        yield "generated: site and advertiser, FM, long overlap", Trial(log, both_sides, FM, 8, overlap=8000)
    yield "generated: unrelated fields arrive", Trial(log, cases.unrelated(cases.PAIRED, 50))
    if report.data is not None and not report.quick:
        yield "criteo: unrelated fields for I1-I13", Trial(criteo, cases.unrelated(cases.CRITEO_COUNTS, 50))
        yield "avazu: unrelated fields for site and app", Trial(avazu, cases.unrelated(cases.AVAZU_PLACES, 1000))
        yield "criteo: new ids for all 39", Trial(criteo, cases.rekeyed(criteo, list(criteo.fields)))
        yield "phishing: new ids for all 30", Trial(phishing, cases.rekeyed(phishing, list(phishing.fields)))


def _chart(path: Path, curves: dict[str, list[Floats]]) -> None:
    import matplotlib.pyplot as plt

    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "switch", "font.size": 9}):
        figure, axes = plt.subplots(1, len(curves), figsize=(3.6 * len(curves), 2.9), squeeze=False, layout="tight")
        for axis, (title, (no_switch, *others)) in zip(axes[0], curves.items(), strict=True):
            rows = np.linspace(0, len(no_switch), 101).astype(int)
            for name, style, losses in zip(("carry on", "combine", "select"), ("-", "-", ":"), others, strict=True):
                axis.plot(rows, np.append(0, np.cumsum(losses - no_switch))[rows], style, label=name)
            axis.set(xlabel="rows after cut-over")
            axis.set_title(title, fontsize=9)
        axes[0, 0].set(ylabel="summed log loss above no switch")
        axes[0, 0].legend(frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _recovery(report: Report) -> None:
    rows, curves = [], {}
    for title, trial in _trials(report):
        losses = curves[title] = [trial.no_switch(), trial.carry_on(), trial.switched(), trial.switched("select")]
        shares = " / ".join(f"{cases.recovered_share(losses[0], losses[1], mode):.0%}" for mode in losses[2:])
        costs = trial.finishing_costs(_FINISH_POINTS)
        worst = " / ".join(f"{max(part, key=abs):+.4f}" for part in (costs[:2], costs[2:]))
        rows.append([title, *(f"{each.mean():.4f}" for each in losses), shares, worst])
    header = ["change", "no switch", "carry on", "combine", "select", "recovered", "finish"]
    report.table("Log loss over the 5,000 rows after cut-over", header, rows)
    if report.charts:
        _chart(report.charts / "switching.svg", dict(list(curves.items())[:_CHARTED]))


def _paper_sets(report: Report, data: Path) -> None:
    rows = []
    for name, (constant, *published) in paper.PUBLISHED.items():
        orderings = list(paper.orderings(data, name))[: report.size(10, 1)]
        by_paper_steps = np.mean([paper.accuracies_by_paper_steps(each, constant) for each in orderings], axis=0)
        rows.append([name, "published", *(f"{value:.3f}" for value in published), ""])
        rows.append(["", "the paper's steps", *(f"{value:.3f}" for value in by_paper_steps), "", "", "", ""])
        for optimizer in (AdaGrad(), AdaGrad(learning_rate=0.5)):
            means = np.mean([paper.accuracies(ordering, optimizer) for ordering in orderings], axis=0)
            margin = means[3:].min() - means[:2].max()
            rows.append(
                ["", f"AdaGrad {optimizer.learning_rate}", *(f"{mean:.3f}" for mean in means), f"{margin:+.4f}"]
            )
    report.table("Accuracy on the paper's sets", ["set", "learner", *paper.METHODS, "margin"], rows)


def run(report: Report) -> None:
    _recovery(report)
    if report.data is None:
        report.note("There is no real data, so only the generated log was used.")
    else:
        _paper_sets(report, report.data)
