"""The learner: a model that goes on learning for months, and loses nothing that was flushed."""

import copy
import math
import time as system_time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyfmrt import schema
from pyfmrt.errors import InputError
from pyfmrt.optimizers import Optimizer
from pyfmrt.passes import metrics
from pyfmrt.passes.reconfiguration import CHANGEABLE, KEEP, Keep, changed_settings
from pyfmrt.runtime import background, retraining, served, system
from pyfmrt.runtime._live import MetricsWindow
from pyfmrt.runtime.events import address_of
from pyfmrt.runtime.intake import Intake
from pyfmrt.runtime.publishing import Publishing
from pyfmrt.runtime.state import options
from pyfmrt.runtime.state.options import REMEMBERED, Remembered
from pyfmrt.runtime.state.origin import origin_of
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.scorer import Scorer, describe
from pyfmrt.switch.switch import check_overlap, checked_sides
from pyfmrt.switch.switchfile import MODES, checked_horizon
from pyfmrt.util import checks, files

_CAUGHT_UP_ROWS = 10_000  # so few are learned while other changes wait


def _quality(window: MetricsWindow, binary: bool) -> dict[str, float | None]:
    with background.uninterrupted():
        scores, labels, weights = window.rows().astype(np.float64).T
        return metrics.summary(scores, labels, weights, binary)


class Runtime(Intake, Publishing):
    """Owns a model and the folder `state`. A copy of `initial` is the model only while that folder is empty.

    An impression waits `click_window` seconds (600) for the outcome `label` ("click"), among at most `max_waiting`
    (16 million). For `attribution_window` seconds more, a late outcome corrects what was learned. With `given`, only
    impressions that have that outcome are learned. `events` is the folder or the Redis URL through which replicas send
    theirs, and `outcomes` a folder for the joined rows. The state folder remembers all these, but no password.

    It keeps the share of negatives that the model's `negative_rate` names. Turn `downsample` off if the
    source has done that already. `clock` gives the time wherever a call is given none.

    With a private model, no row is ever in two noised steps: docs/deployment.md says what a crash then costs.

    Any number of threads may use it. Scoring takes no lock, and changes take turns.
    """

    def __init__(
        self,
        state: files.PathArgument,
        initial: Scorer | None = None,
        *,
        click_window: float | Remembered = REMEMBERED,
        events: files.PathArgument | Remembered | None = REMEMBERED,
        max_waiting: int | Remembered = REMEMBERED,
        downsample: bool | Remembered = REMEMBERED,
        clock: Callable[[], float] = system_time.time,
        attribution_window: float | Remembered | None = REMEMBERED,
        label: str | Remembered = REMEMBERED,
        given: str | Remembered | None = REMEMBERED,
        outcomes: files.PathArgument | Remembered | None = REMEMBERED,
    ) -> None:
        chosen = options.checked(
            click_window=click_window,
            max_waiting=max_waiting,
            downsample=downsample,
            attribution_window=attribution_window,
            label=label,
            given=given,
            events=events if events is None or isinstance(events, Remembered) else address_of(events),
            outcomes=outcomes if outcomes is None or isinstance(outcomes, Remembered) else system.real_path(outcomes),
        )
        folders = [system.real_path(state), *filter(None, map(chosen.get, ("events", "outcomes")))]
        if len(set(folders)) < len(folders):
            raise InputError("the state, the events and the outcomes each need a folder of their own")
        initial = None if initial is None else served.learnable("initial", initial)
        super().__init__(state, initial, chosen, clock, None if isinstance(events, Remembered) else events)
        self._start_intake()

    def reconfigure(
        self,
        *,
        optimizer: Optimizer | Keep = KEEP,
        negative_rate: float | Keep = KEEP,
        max_features: int | Keep | None = KEEP,
        min_count: int | Keep = KEEP,
    ) -> None:
        """`Model.reconfigure`, journalled. It is refused during a switch."""
        given = zip(CHANGEABLE, (optimizer, negative_rate, max_features, min_count), strict=True)
        changes = {name: value for name, value in given if value is not KEEP}
        with background.uninterrupted(), self._lock:
            self._check_open()
            stored = changed_settings(describe(self._state.plain_model()).settings, changes).to_map()
            self._change_phase(RecordType.RECONFIGURE, {name: stored[name] for name in changes})

    def add_field(self, name: str, kind: schema.FieldKind = "categorical") -> None:
        """`Model.add_field`, journalled."""
        self._change(RecordType.ADD_FIELD, *records.plain_field(schema.named_field(name, kind)))

    def remove_field(self, name: str) -> None:
        """`Model.remove_field`, journalled. The field is also taken out of the waiting impressions."""
        self._change(RecordType.REMOVE_FIELD, schema.named_field(name, "categorical").name)

    def forget(self, field: str, token: Any) -> bool:
        """`Model.forget`, journalled. No row given before it, and no model given later, brings the token back.

        The next `flush` takes it out of the outcome log, which it has to read for that.
        """
        known = describe(self.model).schema
        name, kind = known.fields[known.number_of(field)]
        known.keys_of(field, token)
        plain = None if kind == "numeric" else records.portable_value(token)
        with self._lock:
            self._check_open()
            self._take_deliveries(-math.inf, self._watermark.clock())
            return self._erase(str(name), plain, self._latest_time())

    def replace_model(self, model: Scorer, *, since: float | None = None, force: bool = False) -> None:
        """Goes on with a copy of this model, whose fields may differ. Waiting impressions are learned by it.

        With `since`, the copy first learns the rows in `outcomes`, and the late outcomes, from that time on.
        Unless `force` is set, a model that scores the latest rows far worse than the present one raises GuardError.
        Scoring goes on meanwhile.
        It is refused during a switch, which would otherwise be lost without a word.
        """
        served.learnable("the new model", model)
        force, state = checks.flag("force", force), self._state
        with self._lock:
            self._check_replacement(model)
        origin, model = origin_of(model), copy.deepcopy(model)
        catch_up = None if since is None else self._catch_up(model, records.checked_event_time(since))
        with background.uninterrupted(), self._lock:
            self._check_replacement(model)
            if catch_up is not None:
                catch_up.refresh()
                catch_up.run()
            if not force and self._batches is None:  # the answer would tell of a private model's rows
                retraining.check_quality(model, state.model, *self._recent_rows())
            self._install(model)
            self._apply((RecordType.ORIGIN, *origin))

    def _check_replacement(self, model: Scorer) -> None:
        self._check_open()
        self._state.plain_model()
        self._state.check_model(model)

    def _catch_up(self, model: Scorer, since: float) -> retraining.CatchUp:
        """Learns all but the last few rows while this runtime goes on adding more."""
        chosen = self._state.options
        if self._batches is not None:
            raise InputError("a private model cannot catch up, which would put rows in a second noised step")
        if chosen.outcomes is None:
            raise InputError("`since` needs the joined rows: give the Runtime a folder as `outcomes`")
        if describe(model).settings.binary != self._state.downsampler.binary:
            raise InputError("`since` needs a model with the present one's task, whose labels the outcome log holds")
        catch_up, rows = retraining.CatchUp(model, self._state.log, since, chosen), math.inf
        while True:
            with self._lock:
                self._check_open()
                catch_up.refresh()
            if not _CAUGHT_UP_ROWS < (latest := catch_up.run()) < rows:
                return catch_up
            rows = latest

    def begin_switch(
        self,
        retiring: Iterable[str],
        arriving: schema.FieldsArgument,
        mode: str = "combine",
        *,
        horizon: int | None = None,
    ) -> None:
        """Starts a `SpaceSwitch` on the model, journalled. Until it ends, `model` is that switch."""
        mode, horizon = checks.choice("mode", mode, MODES), checked_horizon(horizon) or None
        with self._lock:
            self._check_open()
            names, fields = checked_sides(describe(self._state.plain_model()).schema, retiring, arriving)
            self._change_phase(RecordType.BEGIN_SWITCH, names, list(map(records.plain_field, fields)), mode, horizon)

    def cut_over(self) -> None:
        """`SpaceSwitch.cut_over`, journalled. Impressions that are still waiting are learned in the new space."""
        with self._lock:
            self._check_open()
            check_overlap(self._state.model)
            if self._batches is not None:  # a replay would lack the overlap's rows, and cut over to an empty map
                self.flush()
            self._change_phase(RecordType.CUT_OVER)

    def finish_switch(self) -> None:
        """Goes on with the plain model of `SpaceSwitch.finish`. The retired fields leave the waiting impressions."""
        self._change_phase(RecordType.FINISH_SWITCH)

    def abandon_switch(self) -> None:
        """Before cut-over, goes on with the old model. The arriving fields leave the waiting impressions."""
        self._change_phase(RecordType.ABANDON_SWITCH)

    def _change_phase(self, *record: Any) -> None:
        """A model that was taken over and a switch that has ended both go on scoring, so there is no gap."""
        with self._lock:
            self._change(*record)
            self._serve_own_model()

    def stats(self) -> dict[str, Any]:
        """The model's counters, test-then-learn metrics of the latest rows, and the state of the join and the disk.

        It takes no lock, so it answers while the disk does not.
        """
        model, state = self.model, self._state
        quality, as_served = (
            _quality(window, state.downsampler.binary) for window in (state.downsampler.window, state.served)
        )
        return {
            **served.stats(model),
            "window_rows": quality.pop("rows"),
            **quality,
            **{f"served_{name}": value for name, value in as_served.items() if not name.startswith("mean")},
            "skipped_negatives": state.downsampler.skipped,
            **state.join.stats(),
            **state.counts,
            **({} if state.batches is None else state.batches.stats()),
            "paused": state.paused,
            "outage": self._outage,
            "lag_seconds": self._watermark.lag,
            "rows_past_position": state.past_position,
            "version": self._version,
            "journal_bytes": self._journal.size,
            "unwritten_bytes": self._journal.backlog_bytes + self._journal.pending.size,
            "checkpoints": self._checkpointer.checkpoints,
            "checkpointing": self._checkpointer.checkpointing,
            **self._faults.stats(),
        }

    def __repr__(self) -> str:
        return f"<Runtime on {self._checkpointer.folder.path!r}>"
