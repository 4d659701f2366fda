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
    """Learns online and durably, in the folder `state`. docs/background/runtime.md explains its rules.

    - `initial` is copied while the folder is empty. A restart may pass the same model again, or an untrained one like
        it.
    - `click_window` is how many seconds an impression waits (600), among at most `max_waiting` (16 million).
    - `label` is the outcome that is learned ("click"). For `attribution_window` more seconds, a late one still counts.
    - `given` restricts learning to the impressions that have that outcome within the click window.
    - `events` is the folder or Redis URL through which replicas send events. `outcomes` is a folder for the joined
        rows.
    - `downsample` (True) drops negatives to match the model's `negative_rate`. Turn it off if the source has done so.
    - `clock` gives the time wherever a call has none.

    The folder remembers all but `clock`. A new value replaces the old, except for `label` and `given`, and None turns
    an option off. A folder that was moved needs `events` and `outcomes` again.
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
        """See `Model.reconfigure`."""
        given = zip(CHANGEABLE, (optimizer, negative_rate, max_features, min_count), strict=True)
        changes = {name: value for name, value in given if value is not KEEP}
        with background.uninterrupted(), self._lock:
            self._check_open()
            stored = changed_settings(describe(self._state.plain_model()).settings, changes).to_map()
            self._change_phase(RecordType.RECONFIGURE, {name: stored[name] for name in changes})

    def add_field(self, name: str, kind: schema.FieldKind = "categorical") -> None:
        """See `Model.add_field`."""
        self._change(RecordType.ADD_FIELD, *records.plain_field(schema.named_field(name, kind)))

    def remove_field(self, name: str) -> None:
        """See `Model.remove_field`. The field also leaves waiting and later impressions."""
        self._change(RecordType.REMOVE_FIELD, schema.named_field(name, "categorical").name)

    def forget(self, field: str, token: Any) -> bool:
        """See `Model.forget`. No row given before it, and no model given later, brings the token back."""
        known = describe(self.model).schema
        name, kind = known.fields[known.number_of(field)]
        known.keys_of(field, token)
        plain = None if kind == "numeric" else records.portable_value(token)
        with self._lock:
            self._check_open()
            self._take_deliveries(-math.inf, self._watermark.clock())
            return self._erase(str(name), plain, self._latest_time())

    def replace_model(self, model: Scorer, *, since: float | None = None, force: bool = False) -> None:
        """Goes on with a copy of `model`, whose kind and fields may differ. It learns the waiting impressions.

        With `since`, the copy first learns the logged rows and late outcomes from that time on. Unless `force` is set,
        GuardError is raised if it refuses most of the latest 2,000 rows, or if its loss on them is a quarter above the
        present model's and no better than a constant's. There is no check under 500 rows, for another task or for a
        private model.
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
        """Starts a `SpaceSwitch`. Until it ends, `replace_model`, `reconfigure` and `rollback` are refused."""
        mode, horizon = checks.choice("mode", mode, MODES), checked_horizon(horizon) or None
        with self._lock:
            self._check_open()
            names, fields = checked_sides(describe(self._state.plain_model()).schema, retiring, arriving)
            self._change_phase(RecordType.BEGIN_SWITCH, names, list(map(records.plain_field, fields)), mode, horizon)

    def cut_over(self) -> None:
        """See `SpaceSwitch.cut_over`. Waiting impressions are learned with the new fields."""
        with self._lock:
            self._check_open()
            check_overlap(self._state.model)
            if self._batches is not None:  # a replay would lack the overlap's rows, and cut over to an empty map
                self.flush()
            self._change_phase(RecordType.CUT_OVER)

    def finish_switch(self) -> None:
        """See `SpaceSwitch.finish`. The retired fields leave the waiting impressions."""
        self._change_phase(RecordType.FINISH_SWITCH)

    def abandon_switch(self) -> None:
        """See `SpaceSwitch.abandon`. The arriving fields leave the waiting impressions."""
        self._change_phase(RecordType.ABANDON_SWITCH)

    def _change_phase(self, *record: Any) -> None:
        """A model that was taken over and a switch that has ended both go on scoring, so there is no gap."""
        with self._lock:
            self._change(*record)
            self._serve_own_model()

    def stats(self) -> dict[str, Any]:
        """Returns the model's counters and those below. It takes no lock, so it answers while the disk does not.

        - "logloss", "auc", "calibration", "mean_score" and "mean_label", or "rmse", describe the last "window_rows"
            rows, each scored before it was learned. "served_logloss", "served_auc" and "served_calibration" describe
            the scores that came with the last "served_rows" impressions. Each window has at most 50,000.
        - "events", "impressions" and "clicks" count what came. "waiting" impressions have an open window, and
            "waiting_clicks" have no impression yet. "early_clicks" found theirs later, and "unknown_clicks" never did.
        - "late_clicks", "repeated_clicks", "repeated_impressions" and "repeated_labels" were ignored. "late_outcomes"
            corrected a label, and "skipped_negatives" were down-sampled.
        - "dropped_events" were dropped by workers, and "dropped_impressions" beyond `max_waiting`, which "overloads"
            polls noticed. "discarded_impressions" may have lost their clicks, and "refused_impressions" no longer fit
            the model.
        - "lag_seconds" is how late events arrive. "paused" and "outage" say that windows are being held open, and
            "outage_polls" counts the polls that missed clicks.
        - "switch_phase", "switch_rows" and "switch_weight", the old model's, describe a switch.
        - A private model has "waiting_rows" for its next step, "dropped_rows" lost in crashes, and "skipped_calls" that
            came again.
        - "rows_past_position" counts the calls since the last position. "journal_bytes", "unwritten_bytes",
            "checkpoints" and "checkpointing" describe the disk.
        - "version" is the last one published, and "held_versions" counts those that the guard held back.
        - "write_errors", "event_errors", "clock_errors", "torn_journals" and "damaged_checkpoints" count the faults
            survived since the start. "last_error" has the latest, and the logger `pyfmrt` gets them too.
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
