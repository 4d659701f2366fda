"""The options of `train` that move it to a Ray cluster. Ray is imported only if they are given."""

import argparse
from typing import Any

from pyfmrt.data.dataset import Dataset
from pyfmrt.errors import Error, InputError
from pyfmrt.model import Model
from pyfmrt.passes.epochs import Epoch, Observer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training on Ray")
    group.add_argument("--ray", metavar="ADDRESS", help="a cluster's address, or local to start one on this machine")
    group.add_argument("--shards", type=int, metavar="N", help="the number of tasks; by default they fill the cluster")


def wanted(options: argparse.Namespace) -> bool:
    if options.ray is None and options.shards is not None:
        raise InputError("--shards needs --ray")
    return options.ray is not None


def fit(options: argparse.Namespace, model: Model, data: Dataset, valid: Any, observer: Observer) -> list[Epoch]:
    try:
        from pyfmrt.integrations.ray import cluster, training
    except ImportError as error:
        raise Error(str(error)) from None
    training.check_trainable(model)  # before the wait for a cluster
    with cluster(options.ray, log_to_driver=False):
        return training.observed_fit(
            model, data, None, None, valid, options.epochs, options.shards, options.threads, observer
        )
