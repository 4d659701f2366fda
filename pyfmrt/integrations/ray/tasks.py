"""Runs one function on many arguments, as Ray tasks."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import ray

Result = TypeVar("Result")


def _with_warnings(function: Callable[..., Result], *arguments: Any) -> tuple[Result, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = function(*arguments)
    return result, [str(warning.message) for warning in caught if warning.category is UserWarning]


_task = ray.remote(_with_warnings)


def results(
    function: Callable[..., Result], calls: Iterable[tuple[Any, ...]], warned: set[str], cpus: int = 1
) -> Iterator[Result]:
    """In the order of the calls, however they finish. Workers' warnings are given here, unless `warned` has them."""
    pending = []
    try:
        for arguments in calls:
            pending.append(_task.options(name=function.__name__, num_cpus=cpus).remote(function, *arguments))
        while pending:
            result, messages = ray.get(pending[0])
            del pending[0]
            for message in messages:
                if message not in warned:
                    warned.add(message)
                    warnings.warn(message, stacklevel=1)
            yield result
    finally:
        for reference in pending:
            ray.cancel(reference)
