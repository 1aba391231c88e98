"""Learned dynamics, and forecasts from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from pushforward.arrays import Array, one_blas_thread
from pushforward.checks import as_count
from pushforward.dynamics.backtest import backtest
from pushforward.dynamics.conformal import LEVELS, ConformalStack
from pushforward.dynamics.forecast import Forecast
from pushforward.dynamics.history import (
    MOST_STEPS,
    inputs_on,
    latest_readings,
    split_inputs,
    until_now,
    with_latest_gaps,
)
from pushforward.dynamics.predictors.base import Predictor, Rollout
from pushforward.dynamics.preparation import Preparation
from pushforward.dynamics.record import Layout, Trajectory, read_record
from pushforward.dynamics.transforms import ChannelTransform
from pushforward.errors import InputError
from pushforward.io.times import usual_step
from pushforward.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Dynamics(Result, kind="dynamics.dynamics"):
    """What `learn_dynamics` returns.

    Attributes:
        columns: The names of the channels, if they have any.
        dt: The time between readings.
        time_unit: The unit of `dt`: empty for numbers, and None if the series had no times.
        units: The way between the user's units and standardised values.
        extent: The lowest and highest standardised training values.
        predictors: Those with a share in the forecast: the baseline first, nonlinear ones last.
        blends: Stack k is for a history that is as long as predictor k's memory.
        fallback: The baseline's own band, for forecasts that leave the training data.
        pictures: Summaries for `plot`.
        example: Held-out readings and their forecast, for `plot`. They are not saved.
        backtest_length: How many of a history's latest readings the band is checked against.
        preparation: How a history is screened, and its inputs and irregular times are read.
        bridge: The position of the predictor that bridges a history's gaps.

    Examples:
        >>> import pushforward as pf
        >>> wave = np.sin(0.3 * np.arange(100))
        >>> dynamics = pf.learn_dynamics(wave)
        >>> dynamics.diagnostics["predictable"], dynamics.forecast(wave, steps=5).shape
        (True, (5,))
    """

    columns: tuple[str, ...] | None
    dt: float
    time_unit: str | None
    units: ChannelTransform
    extent: Array
    predictors: tuple[Predictor, ...]
    blends: tuple[ConformalStack, ...]
    fallback: ConformalStack
    pictures: dict[str, Array]
    example: dict[str, Array] | None = field(default=None, metadata={"saved": False})
    backtest_length: int = 0
    preparation: Preparation = field(default_factory=Preparation)
    bridge: int = 0

    @property
    def history_needed(self) -> int:
        """The number of latest readings that a forecast starts from."""
        return max(predictor.memory for predictor in self.predictors)

    def forecast(
        self,
        history: Any,
        steps: int,
        level: float = 0.9,
        *,
        inputs: Any = None,
        time: str | None = None,
    ) -> Forecast:
        """Predict the readings that follow `history`.

        Args:
            history: One trajectory, in any form that `learn_dynamics` takes, at the same step.
                Its last `history_needed` readings give the forecast, with their gaps bridged.
                Earlier ones test the model. If it misses too many of them, the band widens, and
                simpler rules that do better on them share the forecast.
            steps: How many readings to predict, up to 1,000,000.
            level: The share of the readings that the band should hold, from 0.5 to 0.99.
            inputs: For a model with inputs, a row for each row of `history` and then for each
                step; pandas objects are matched by index. If `history` is a table that holds its
                own, only those of the steps; or none, if it ends in rows that have inputs and no
                readings.
            time: The name of the time column, if it is not recognised.

        Returns:
            The `Forecast`, with its band, times and notes.

        Raises:
            InputError: The history is too short, or its channels, inputs or time step do not match.
        """
        past, future = split_inputs(self, history, inputs, check_request(steps, level))
        record = read_record(history, "history", self.layout(history, None, time, None), past)
        if len(record.trajectories) > 1:
            raise InputError(
                f"history holds {len(record.trajectories)} trajectories. Forecast one at a time."
            )
        (one,) = record.trajectories
        if future is None and inputs is not None:
            dates = self.times_after(one, np.arange(steps) + 1)[1]
            if dates.dtype.kind != "M":
                raise InputError("inputs has dates, and history has none. Pass inputs.to_numpy().")
            future = inputs_on(self, inputs, dates)
        return self.follow(one, steps, level, np.ndim(history) == 1, future)

    def layout(
        self, history: Any, columns: Sequence[str] | None, time: str | None, group: str | None
    ) -> Layout:
        """How to read a history, so that it matches the training series."""
        labels = getattr(history, "columns", ())
        if any(isinstance(label, str) for label in labels):
            columns = columns or self.columns
        step = None if self.time_unit is None else self.dt
        return Layout(columns, time, group, step, self.time_unit, self.preparation.input_names)

    @one_blas_thread
    def follow(
        self,
        past: Trajectory,
        steps: int,
        level: float,
        vector: bool = False,
        inputs: Array | None = None,
    ) -> Forecast:
        """Forecast a trajectory that has been read and checked. `inputs` are those of the steps."""
        past, inputs = until_now(self, past, inputs, check_request(steps, level))
        series, forcing, unread, notes = latest_readings(self, past, inputs)
        leads, count = np.arange(unread + steps), len(series.values)
        usable, stack = self._within(count)
        runs = [predictor.run(series.values[None], leads, forcing[None]) for predictor in usable]
        values, half, leaves_at = self._combine(stack, runs, leads, level)
        tested = series if self.backtest_length else series.only(series.after == 1)
        # At least half of these readings are left for the backtest to forecast.
        able = self._within(len(tested.values) // 2)
        found = backtest(
            *able,
            self.fallback,
            tested,
            leads,
            partial(with_latest_gaps, self, series),
            leaves_at is not None,
        )
        values, factors = found.corrected(values, series.values, forcing), found.inflation
        # Errors that have reached the range of the readings can grow no further.
        seen = np.vstack([self.extent, tested.values[:, : series.channels]])
        half = np.minimum(half * factors, np.maximum(half, np.ptp(seen, axis=0)))
        leaves_at = leaves_at and max(leaves_at - unread, 1)
        notes += self._notes(count, steps, leaves_at, factors.max())
        plain = sum(predictor.is_linear for predictor in usable)
        linear, usual = stack.combine(runs[:plain], leads).values[0], stack.usual_error(leads)
        above_zero = self.units.never_negative & ~np.any(past.table.values < 0, axis=0)
        units = replace(self.units, never_negative=above_zero)
        lower, upper = units.restore(values - half), units.restore(values + half)
        values, linear = units.expected(values, usual), units.expected(linear, usual)
        values, lower, upper, linear = (
            path[unread:, 0 if vector else slice(None)]
            for path in (values, lower, np.maximum(upper, values), linear)
        )
        name, times = self.times_after(past, np.arange(steps) + 1)
        return Forecast(values, lower, upper, linear, times, leaves_at, notes, self.columns, name)

    def _within(self, memory: int) -> tuple[list[Predictor], ConformalStack]:
        """The predictors that need no more than this many readings, and their stack."""
        usable = [k for k, one in enumerate(self.predictors) if one.memory <= memory] or [0]
        longest = max(usable, key=lambda k: self.predictors[k].memory)
        return [self.predictors[k] for k in usable], self.blends[longest]

    def _combine(
        self, stack: ConformalStack, runs: list[Rollout], leads: Array, level: float
    ) -> tuple[Array, Array, int | None]:
        run = stack.combine(runs, leads)
        values, lost = run.values[0], run.lost[0]
        half = stack.guarded_width(run, self.fallback, leads, level)[0]
        low, high = self.extent
        outside = lost | np.any(np.maximum(low - values, values - high) > (high - low) / 20, axis=1)
        # While the level stays within the data, no error outgrows its range.
        widest = np.where(self.units.drifts | outside[:, None], np.inf, level * (high - low) / 2)
        half = np.minimum(half * stack.growth(leads), np.maximum(half, widest))
        return values, half, int(np.argmax(outside)) + 1 if outside.any() else None

    def _notes(
        self, given: int, steps: int, leaves_at: int | None, widened: float
    ) -> tuple[str, ...]:
        notes, checked = [], self.blends[-1].leads[-1] + 1
        if given < self.history_needed:
            notes.append(
                f"The history has {given:,} readings and the full model uses "
                f"{self.history_needed:,}, so a part of it forecasts, with the band to match."
            )
        if leaves_at is not None:
            notes.append(
                f"The forecast leaves the region of the training data at step {leaves_at:,}. "
                "From there on it is an extrapolation, and the band may be too narrow."
            )
        if widened > 2:
            notes.append(
                "Forecasts within the history erred more than those in training, so the band was "
                f"widened, up to {widened:,.0f} times. Learn again, with the latest readings."
            )
        if steps > checked:
            notes.append(f"The band was checked up to step {checked:,} and is extrapolated beyond.")
        return tuple(notes)

    def times_after(self, past: Trajectory, steps: Array) -> tuple[str, Any]:
        """The name of the time, and its values so many steps after a trajectory's last row."""
        if past.clock is None or past.ticks is None:
            return ("step", steps) if self.dt == 1 else ("time_ahead", steps * self.dt)
        ticks = past.ticks
        step = (
            self.dt if self.time_unit is not None or len(ticks) < 2 else usual_step(np.diff(ticks))
        )
        return past.clock.name, past.clock.times(ticks[-1] + steps * step)


def check_request(steps: Any, level: Any) -> int:
    if not isinstance(level, Real) or not LEVELS[0] <= level <= LEVELS[-1]:
        raise InputError(f"level must be from {LEVELS[0]} to {LEVELS[-1]}; got {level!r}.")
    return as_count(steps, "steps", 1, MOST_STEPS)
