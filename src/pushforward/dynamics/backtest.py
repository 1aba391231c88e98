"""Forecasts within a history, which show whether the model still holds there.

Where it errs more than in training, its band widens, and it shares the forecast with rules that
cannot be out of date: the last reading, and an autoregression of the history itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.dynamics.block_means import single_readings
from pushforward.dynamics.conformal import ConformalStack, independent_errors, pooled
from pushforward.dynamics.predictors.autoregression import MOST_COEFFICIENTS, autoregressions
from pushforward.dynamics.predictors.base import Candidate, Predictor
from pushforward.dynamics.predictors.candidates import last_reading
from pushforward.dynamics.series import Series, thinned
from pushforward.dynamics.stacking import improved_weights
from pushforward.dynamics.validation import RollingOrigins

# Every forecast pays for its backtest, and fewer origins than the second give no quantile.
_ORIGINS, _FEWEST_ORIGINS = 48, 8
# Low enough for few errors to determine it, and for one rare event not to.
_LEVEL = 0.7
# So many of the backtest's latest forecasts show how the model fares outside its data.
_LATEST = 4
# Readings of the same system give so much by chance.
_USUAL_INFLATION = 1.15
# A history of a few hundred readings determines no more.
_MOST_LAGS = 32


class Backtest(NamedTuple):
    """The band's `inflation`, (leads, channels), and the `shares` of the `rivals` likewise."""

    inflation: Array
    rivals: Sequence[Predictor] = ()
    shares: Sequence[Array] = ()

    def corrected(self, values: Array, history: Array, inputs: Array) -> Array:
        leads = np.arange(len(values))
        return values + sum(
            share * (rival.run(history[None], leads, inputs[None]).values[0] - values)
            for rival, share in zip(self.rivals, self.shares, strict=True)
        )


def backtest(
    predictors: Sequence[Predictor],
    stack: ConformalStack,
    fallback: ConformalStack,
    series: Series,
    leads: Array,
    impaired: Callable[[Array], Array],
    outside: bool,
) -> Backtest:
    """It never narrows the band, because the model may have been trained on these readings.

    `impaired` gives histories the gaps of the latest readings, so that the band reflects those.
    If the forecast goes `outside` the training data, earlier successes are no comfort.
    """
    memory = max(predictor.memory for predictor in predictors)
    span = len(candidates := series.origins(memory))
    if span < _FEWEST_ORIGINS:
        return Backtest(np.ones((len(leads), series.channels)))
    # Two more than are needed, so that the band at a step does not depend on how many follow.
    checked = stack.leads[: np.searchsorted(stack.leads, leads[-1]) + 2]
    checked = checked[checked < 0.75 * span]
    origins, folds = thinned(candidates, _ORIGINS), np.zeros(len(series.values), int)
    validation = RollingOrigins.at(series, origins, folds, memory, checked, checked[-1] + 1, span)
    independent = independent_errors(stack.floor[: len(checked)], validation).clip(max=len(origins))

    def tested(histories: Array) -> tuple[Array, Array]:
        trial = replace(validation, histories=histories)
        run = stack.combine([trial.run([predictor]) for predictor in predictors], checked)
        misses = run.values - validation.truth
        scores = np.abs(misses) / stack.guarded_width(run, fallback, checked, _LEVEL)
        return misses, _inflation(scores, independent, outside)

    def at_leads(table: Array) -> Array:
        return np.column_stack([np.interp(leads, checked, column) for column in table.T])

    misses, inflation = tested(with_gaps := impaired(validation.histories))
    found = Backtest(at_leads(inflation))
    if inflation.max() > _USUAL_INFLATION and with_gaps is not validation.histories:
        # What gaps cost is no sign that the model is out of date.
        misses, inflation = tested(validation.histories)
    if inflation.max() <= _USUAL_INFLATION:
        return found
    folds = series.folds(memory, True)
    rivals, by_fold = _rivals(series, memory, folds), replace(validation, folds=folds[origins])
    misses = np.stack([misses, *(by_fold.run(one.tried).values - by_fold.truth for one in rivals)])
    start = np.zeros(misses[:, 0].shape)
    start[0] = 1
    shares = improved_weights(start, misses, independent**-0.5)[1:]
    # They can take over only that share of the squared error which training did not foresee.
    shares *= np.maximum(1 - (_USUAL_INFLATION / inflation) ** 2, 0)
    return found._replace(rivals=[one.final() for one in rivals], shares=[*map(at_leads, shares)])


def _rivals(series: Series, memory: int, folds: Array) -> list[Candidate]:
    lags = min(memory, _MOST_LAGS, MOST_COEFFICIENTS // series.width)
    refitted = autoregressions(series, single_readings(series.channels), lags, folds)
    return [refitted, last_reading(series, folds)]


def _inflation(scores: Array, independent: Array, outside: bool) -> Array:
    """From the misses over the band's half width, (origins, leads, channels)."""
    ratios = [np.nanquantile(part, _LEVEL, axis=(0, 1)) for part in pooled(scores)]
    excess = np.log(np.maximum(ratios, 1))
    # An excess that chance could explain counts only in part.
    factors = np.exp(excess * np.minimum(excess * np.sqrt(independent[:, None]), 1))
    if outside:
        later = np.cumsum(~np.isnan(scores[::-1]), axis=0)[::-1]
        latest = np.nanquantile(np.where(later <= _LATEST, scores, np.nan), _LEVEL, axis=0)
        # These forecasts overlap, so they count as one.
        excess = np.maximum.accumulate(np.log(np.maximum(latest, 1)))
        factors = np.maximum(factors, np.exp(excess * np.minimum(excess, 1)))
    return factors
