"""`stats()` as Prometheus metrics."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from pyfmrt.errors import InputError, short_repr
from pyfmrt.runtime.durable import FAULTS
from pyfmrt.runtime.state import join, state
from pyfmrt.switch.switchfile import PHASES
from pyfmrt.util.extras import missing

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(missing("prometheus", __name__)) from error

__all__ = ["Collector"]

# "rows" and "evictions" belong to the model, and so go down after a rollback or `replace_model`: they are gauges.
_COUNTERS = frozenset(
    {
        *join.COUNTERS,
        *state.COUNTERS,
        *FAULTS,
        *("impressions", "skipped_negatives", "unknown_fields", "checkpoints"),
        *("feed_errors", "dropped_rows", "skipped_calls"),
    }
)
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")


class _HasStats(Protocol):
    def stats(self) -> Mapping[str, Any]: ...


class Collector(registry.Collector):
    """Turns each number in `source.stats()` into a metric: `REGISTRY.register(Collector(runtime))`.

    Names start with `prefix`, which must be unique in the registry, and `labels` go on every metric. The switch's phase
    is 0 without one, 1 in the overlap and 2 after cut-over.
    """

    def __init__(self, source: _HasStats, prefix: str = "pyfmrt", labels: Mapping[str, str] | None = None) -> None:
        if not callable(getattr(source, "stats", None)):
            raise InputError(f"a Collector reads a Runtime, a Replica or a Model, not {short_repr(source)}")
        if labels is not None and not isinstance(labels, Mapping):
            raise InputError(f"labels must be a mapping of name to value, not {short_repr(labels)}")
        self._source, self._prefix, self._labels = source, prefix, dict(labels or {})
        for name in (prefix, *self._labels):
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise InputError(
                    f"{short_repr(name)} cannot be a name in Prometheus: use letters, digits and underscores"
                )

    def describe(self) -> Iterator[Metric]:
        """Names the metrics for the registry."""
        for key in dict.fromkeys(["rows", *self._source.stats()]):
            yield self._family(key)

    def _family(self, key: str) -> CounterMetricFamily | GaugeMetricFamily:
        family = CounterMetricFamily if key in _COUNTERS else GaugeMetricFamily
        return family(f"{self._prefix}_{key}", f'"{key}" of stats()', labels=list(self._labels))

    def collect(self) -> Iterator[Metric]:
        """Reads the metrics, at each scrape."""
        for key, value in self._source.stats().items():
            if key == "switch_phase":
                value = 0 if value is None else 1 + PHASES.index(value)
            if isinstance(value, int | float):  # not a message, nor a metric that the rows do not define yet
                metric = self._family(key)
                metric.add_metric([str(label) for label in self._labels.values()], float(value))
                yield metric
