"""Runs one function on many arguments, as Ray tasks."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import ray

Result = TypeVar("Result")


def _with_warnings(function: Callable[..., Result], *arguments: Any) -> tuple[Result, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = function(*arguments)
    return result, [str(warning.message) for warning in caught if warning.category is UserWarning]


_task = ray.remote(_with_warnings)


class Results(Generic[Result]):
    """In the order of the calls, however they finish. They wait in the object store, and are fetched one at a time.

    After an error the other tasks run on: `ray.cancel` aborts this process if its task ends at that moment.
    """

    def __init__(
        self, function: Callable[..., Result], calls: Iterable[tuple[Any, ...]], warned: set[str], cpus: int = 1
    ) -> None:
        """Workers' warnings are given here, unless `warned` has them."""
        task = _task.options(name=function.__name__, num_cpus=cpus)
        self._references, self._warned = [task.remote(function, *arguments) for arguments in calls], warned

    def __iter__(self) -> Iterator[Result]:
        for reference in self._references:
            result, messages = ray.get(reference)
            for message in messages:
                if message not in self._warned:
                    self._warned.add(message)
                    warnings.warn(message, stacklevel=1)
            yield result
