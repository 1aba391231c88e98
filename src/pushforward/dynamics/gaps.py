"""Missing readings become those under which a model's one-step errors are least.

For an autoregression that is the conditional mean given both sides. For a nonlinear rule it takes
Gauss-Newton steps, as in weak-constraint variational assimilation.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import spsolve

from pushforward.arrays import Array, batches
from pushforward.dynamics.predictors.base import Predictor
from pushforward.dynamics.series import Series

# Training learns nothing from a longer gap, and ends a piece there.
SHORT_GAP = 8
# Errors of this many standard deviations after a gap show another trajectory, unless they are
# under this share of the spread.
_MISFIT, _NEGLIGIBLE = 8.0, 0.02
# A nonlinear rule starts near the answer. These are the shares taken of each of its steps.
_STEP_SHARES = (1.0, 1.0, 0.3)


def interpolated(values: Array) -> Array:
    """Straight lines through the gaps, as a start."""
    filled = values.copy()
    for column in filled.T:
        known = ~np.isnan(column)
        if known.any() and not known.all():
            column[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), column[known])
    return filled


def bridged(series: Series, rule: Predictor, noise: Array) -> Series:
    """With the missing values that suit `rule`, whose usual errors are `noise`."""
    rows, channels = np.nonzero(series.missing)
    targets = np.unique(rows[:, None] + np.arange(rule.lags + 1))
    targets = targets[targets < len(series.values)]
    if not len(targets := targets[series.before[targets] >= rule.lags]):
        return series
    # Gaps further apart than the rule remembers are separate problems.
    group = np.cumsum(np.diff(rows, prepend=rows[0]) > rule.lags)
    group_of_target = group[np.searchsorted(rows, targets, "right") - 1]

    def costs(series: Series) -> Array:
        squares = np.sum((_errors(series, rule, targets) / noise) ** 2, axis=1)
        return np.bincount(group_of_target, squares, group[-1] + 1)

    def better(series: Series, proposed: Array) -> Series:
        values = series.values.copy()
        values[rows, channels] = proposed
        worse = ~(costs(replace(series, values=values)) < costs(series))[group]
        values[rows[worse], channels[worse]] = series.values[rows[worse], channels[worse]]
        return replace(series, values=values)

    if not rule.is_linear:
        series = better(series, _forecast_through(series, rule)[rows, channels])
    for share in _STEP_SHARES[: 1 if rule.is_linear else None]:
        slopes = _slopes(series, rule, targets, noise)
        gram = (slopes.T @ slopes).tocsc()
        gram += (1e-12 * gram.diagonal().max() + 1e-3) * eye_array(len(rows))
        step = spsolve(gram, slopes.T @ (_errors(series, rule, targets) / noise).ravel())
        series = better(series, series.values[rows, channels] - share * step)
    return series


def ruptures(series: Series, rule: Predictor, noise: Array) -> Array:
    """The first row after each gap that no values can bridge, as between two trajectories."""
    empty = series.missing.mean(axis=1) == 1
    resumed = np.flatnonzero(empty[:-1] & ~empty[1:]) + 1
    resumed = resumed[(series.before[resumed] > rule.lags) & (series.after[resumed] > 1)]
    around = (resumed[:, None] + np.arange(-1, 2)).ravel()
    excess = np.abs(_errors(series, rule, around)) / np.maximum(_MISFIT * noise, _NEGLIGIBLE)
    return resumed[excess.reshape(len(resumed), 3 * series.channels).max(axis=1) > 1]


def _errors(series: Series, rule: Predictor, targets: Array) -> Array:
    expected = [
        rule.following(series.windows(targets[some], rule.lags))
        for some in batches(len(targets), 4096)
    ]
    return series.values[targets, : series.channels] - np.concatenate(expected)


def _forecast_through(series: Series, rule: Predictor) -> Array:
    series = replace(series, values=series.values.copy())
    waiting = series.missing.any(axis=1) & (series.before >= rule.lags)
    for _ in range(SHORT_GAP):
        if not len(rows := np.flatnonzero(waiting & ~np.roll(waiting, 1))):
            break
        series.values[rows, : series.channels] -= _errors(series, rule, rows) * series.missing[rows]
        waiting[rows] = False
    return series.values


def _slopes(series: Series, rule: Predictor, targets: Array, noise: Array) -> csr_array:
    """The derivatives of the scaled errors at `targets` by the missing values."""
    rows, channels = np.nonzero(series.missing)
    unknown, age = np.nonzero(np.isin(rows[:, None] + np.arange(rule.lags + 1), targets))
    at, channel = rows[unknown] + age, channels[unknown]
    slopes, past = np.eye(series.channels)[channel], np.flatnonzero(age)
    entry = (rule.lags - age) * series.values.shape[1] + channel
    if rule.is_linear:
        slopes[past] = -rule.linear.matrix[entry[past]]
    else:
        for some in (past[part] for part in batches(len(past), 4096)):
            windows = series.windows(at[some], rule.lags)
            # Rules compute in single precision, so a smaller nudge would drown in rounding.
            nudges = 1e-2 * np.eye(rule.lags * windows.shape[2])[entry[some]].reshape(windows.shape)
            slopes[some] = (rule.following(windows) - rule.following(windows + nudges)) / 1e-2
    places = np.searchsorted(targets, at)[:, None] * series.channels + np.arange(series.channels)
    entries = (slopes / noise).ravel(), (places.ravel(), np.repeat(unknown, series.channels))
    return csr_array(entries, (len(targets) * series.channels, len(rows)))
