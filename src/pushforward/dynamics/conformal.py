"""The band around a stacked forecast: split conformal prediction with normalised residuals.

See Lei et al. 2018, https://doi.org/10.1080/01621459.2017.1307116. Errors of a series are not
exchangeable, so the quantiles are widened for their effective number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from pushforward.arrays import Array
from pushforward.dynamics.predictors.base import Rollout
from pushforward.dynamics.stacking import smoothed, stack_weights
from pushforward.dynamics.validation import RollingOrigins
from pushforward.stored import Stored

# A model holds quantiles at these levels, and not the errors themselves.
LEVELS = np.array([0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99])


@dataclass(frozen=True, eq=False)
class ConformalStack(Stored, kind="dynamics.blend"):
    """Tables over the checked leads. Half the band is quantile · hypot(floor, spread).

    Attributes:
        leads: (leads,), where 0 is the next reading.
        shares: (predictors - 1, leads, channels). Each predictor in turn takes this share from
            the stack of those before it.
        floor: (leads, channels), the typical error.
        quantiles: (levels, leads, channels).
        between: Whether the spread is that between the predictors. In the first release's files,
            it is that between the members of the last one.
    """

    leads: Array
    shares: Array
    floor: Array
    quantiles: Array
    between: bool = False

    def combine(self, runs: Sequence[Rollout], leads: Array) -> Rollout:
        """The stack of the first predictors. One that has left the data has no share."""
        values, variance = runs[0].values, np.zeros(runs[0].values.shape)
        lost = np.zeros(values.shape)
        for run, shares in zip(runs[1:], self.shares, strict=False):
            share, gone = self._at(shares, leads), run.lost[..., None]
            taken, change = share * ~gone, np.where(gone, 0, run.values - values)
            values, variance = values + taken * change, (1 - taken) * (variance + taken * change**2)
            lost = lost + share * (gone - lost)
        if not self.between:
            return runs[-1]._replace(values=values)
        # Forecasts cross now and then, which must not pinch the band.
        spans = np.diff(leads, prepend=-1)[:, None]
        so_far = np.cumsum(variance * spans, axis=1) / (leads[:, None] + 1)
        return Rollout(values, np.sqrt((variance + so_far) / 2), lost.mean(axis=2) > 0.5)

    def half_width(self, spread: Array, leads: Array, level: float) -> Array:
        by_level = [np.interp(level, LEVELS, unit) for unit in np.eye(len(LEVELS))]
        quantile = self._at(np.tensordot(by_level, self.quantiles, 1), leads)
        return quantile * np.hypot(self._at(self.floor, leads), spread)

    def usual_error(self, leads: Array) -> Array:
        """The spread of a normal with the median error. The first release did not allow for it."""
        return self.between * self._at(self.floor, leads) / ndtri(0.75)

    def guarded_width(
        self, run: Rollout, fallback: "ConformalStack", leads: Array, level: float
    ) -> Array:
        """Half the band, and at least the `fallback`'s where the run has left the data."""
        half = self.half_width(run.spread, leads, level)
        return np.maximum(half, run.lost[..., None] * fallback.half_width(0 * half, leads, level))

    def growth(self, leads: Array) -> Array:
        """The factor by which errors outgrow the last checked lead, by their latest power law."""
        steps = self.leads + 1
        recent = steps >= steps[-1] / 8
        power = np.full(self.floor.shape[1], 0.5)
        if recent.sum() > 2:
            power = np.polyfit(np.log(steps[recent]), np.log(self.floor[recent]), 1)[0]
        return np.maximum((leads[:, None] + 1) / steps[-1], 1) ** power.clip(0.25, 1.5)

    def _at(self, table: Array, leads: Array) -> Array:
        return np.column_stack([np.interp(leads, self.leads, column) for column in table.T])


def calibrate(runs: Sequence[Rollout], linear: int, validation: RollingOrigins) -> ConformalStack:
    """Stack the predictors' held-out forecasts, and take the quantiles of what they miss."""
    weights = stack_weights(runs, linear, validation)
    shares = (weights / np.maximum(np.cumsum(weights, axis=0), 1e-300))[1:]
    stack = ConformalStack(validation.leads, shares, np.zeros(0), np.zeros(0), between=True)
    values, spread, _ = stack.combine(runs, validation.leads)
    # Where forecasts are exact, rounding still needs room.
    misses = np.abs(validation.truth - values) + 1e-8
    # Predictors may differ by far more than their stack errs, and only an unusual spread tells.
    usual = np.nanmedian([misses, spread + 0 * misses], axis=1).max(axis=0)
    floor = np.exp(smoothed(np.log(usual)))
    scores = misses / np.hypot(floor, spread)
    quantiles = [*map(_quantiles, pooled(scores), independent_errors(floor, validation))]
    return replace(stack, floor=floor, quantiles=np.stack(quantiles, 1))


def pooled(scores: Array) -> list[Array]:
    """For each lead, its scores (n, leads, channels) together with those of the leads beside it."""
    return [scores[:, max(lead - 1, 0) : lead + 2] for lead in range(scores.shape[1])]


def independent_errors(floor: Array, validation: RollingOrigins) -> Array:
    """How many independent errors each lead has: overlapping forecasts share what accumulates."""
    accumulated = np.mean(1 - (floor[0] / floor) ** 2, axis=1).clip(0)
    return validation.span / (1 + accumulated * validation.leads)


def _quantiles(scores: Array, independent: float) -> Array:
    """Quantiles (levels, channels), widened for a small sample as Student's t widens a normal."""
    tail = (1 + LEVELS) / 2
    student = stdtrit(max(independent, 2), tail) / ndtri(tail)
    return student[:, None] * np.nanquantile(scores, LEVELS, axis=(0, 1))
