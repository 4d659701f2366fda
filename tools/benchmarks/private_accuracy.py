"""AUC against epsilon for DP-Adam and DP-SGD, beside models that are not private."""

import pyfmrt
from benchmarks import private_models
from benchmarks.accuracy import loss_and_auc, splits
from benchmarks.report import Report
from benchmarks.workloads import generated

_EPSILONS = [0.5, 1, 3, 8]
_OPTIMIZERS = {"DeepFM, DP-Adam": pyfmrt.DPAdam, "DeepFM, DP-SGD": pyfmrt.DPSGD}


def run(report: Report) -> None:
    if not report.has("Private training", "dp_accounting"):
        return
    if report.quick:
        name, epsilons, runs = "generated rows", _EPSILONS[:1], 1
        train = valid = test = generated(500, 4).loaded(report.folder)
    elif report.data is not None:
        name, epsilons, runs = "Criteo", _EPSILONS, private_models.RUNS
        train, valid, test = splits(report.data, "criteo")
    else:
        report.note("Skipped: this needs the real data.")
        return
    private = {
        title: [
            private_models.mean_result(pyfmrt.DeepFM, optimizer(epsilon, private_models.DELTA), train, test, runs)
            for epsilon in epsilons
        ]
        for title, optimizer in _OPTIMIZERS.items()
    }
    plain = {}
    for kind in (pyfmrt.DeepFM, pyfmrt.FM):
        model = kind(train.fields)
        model.fit(train, valid=valid)
        plain[f"{kind.__name__}, not private"] = pyfmrt.evaluate(model, test)
    report.table(
        f"Test log loss / AUC on {name}: {private_models.SETTING}, means of {runs} runs",
        ["model", *(f"ε = {epsilon:g}" for epsilon in epsilons), "no privacy, stopped early"],
        [
            *([title, *map(loss_and_auc, results), ""] for title, results in private.items()),
            *([title, *[""] * len(epsilons), loss_and_auc(result)] for title, result in plain.items()),
        ],
    )
    report.curves(
        "privacy-auc",
        f"{name}: {private_models.SETTING}",
        ("ε (lower is more private)", "test AUC"),
        epsilons,
        {title: [result["auc"] for result in results] for title, results in private.items()},
        {title: result["auc"] for title, result in plain.items()},
    )
