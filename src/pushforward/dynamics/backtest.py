"""Widens the band where forecasts within the user's own history have missed it."""

from collections.abc import Sequence

import numpy as np

from pushforward.arrays import Array
from pushforward.dynamics.blend import Blend, independent_errors, pooled
from pushforward.dynamics.predictors import Predictor
from pushforward.dynamics.series import Series
from pushforward.dynamics.trials import Trial

_ORIGINS, _FEWEST_ORIGINS = 48, 8
# Low enough for few errors to determine it, and for one rare event not to.
_LEVEL = 0.7


def widening(
    predictors: Sequence[Predictor], blend: Blend, fallback: Blend, readings: Array, leads: Array
) -> Array:
    """A factor of 1 or more for the band at each lead, (leads, channels).

    It never narrows the band, because the model may have been trained on these readings.
    """
    series, memory = Series.of([readings]), max(predictor.memory for predictor in predictors)
    span = len(readings) - memory
    if span < _FEWEST_ORIGINS:
        return np.ones((len(leads), series.channels))
    # Two more than are needed, so that the band at a step does not depend on how many follow.
    checked = blend.leads[: np.searchsorted(blend.leads, leads[-1]) + 2]
    checked = checked[checked < 0.75 * span]
    trial = Trial.within(series, np.ones(len(readings), bool), memory, checked, _ORIGINS)
    runs = [trial.run(predictor) for predictor in predictors]
    misses = np.abs(blend.centre(runs, checked) - trial.truth)
    scores = misses / blend.guarded_width(runs[-1], fallback, checked, _LEVEL)
    ratios = [np.nanquantile(part, _LEVEL, axis=(0, 1)) for part in pooled(scores)]
    excess = np.log(np.maximum(ratios, 1))
    independent = independent_errors(blend.floor[: len(checked)], trial).clip(max=len(scores))
    # An excess that luck could explain counts only in part.
    factors = np.exp(excess * np.minimum(excess * np.sqrt(independent[:, None]), 1))
    return np.column_stack([np.interp(leads, checked, column) for column in factors.T])
