"""Roots that even out spiky readings, whose troughs say as much about the future as their peaks."""

from collections.abc import Sequence

import numpy as np

from pushforward.arrays import Array
from pushforward.dynamics.series import Series, thinned

_POWERS, _LAGS = (1.0, 0.5, 0.25), 8
_FEWEST_WINDOWS, _LEAST_SKEW, _CLEAR_GAIN = 200, 0.5, 0.1


def root(values: Array, power: Array | float, knee: Array | float) -> Array:
    """A power that is straight below the knee and odd, so that it takes any reading."""
    return np.sign(values) * np.expm1(power * np.log1p(np.abs(values) / knee))


def unroot(roots: Array, power: Array | float, knee: Array | float) -> Array:
    return np.sign(roots) * knee * np.expm1(np.log1p(np.abs(roots)) / power)


def choose_root(pieces: Sequence[Array]) -> tuple[float, float]:
    """The power and knee for one channel, by the likelihood of an autoregression (Box and Cox)."""
    series = Series.of(pieces)
    values, origins = series.values, thinned(series.origins(_LAGS), 4000)
    skew = np.mean(((values - values.mean()) / (values.std() or 1)) ** 3)
    if len(origins) < _FEWEST_WINDOWS or values.min() < 0 or not skew > _LEAST_SKEW:
        return 1.0, 1.0
    windows, knee = series.windows(origins, _LAGS, 1), float(values.mean() / 50)
    costs = []
    for power in _POWERS:
        roots = root(windows, power, knee)
        roots -= roots.mean(axis=0)
        past, following = roots[:, :-1], roots[:, -1]
        miss = np.std(following - past @ np.linalg.lstsq(past, following)[0])
        slopes = np.log(power) + (power - 1) * np.log1p(windows[:, -1] / knee)
        # The mean of roots lies below the mean, and the more so the less can be predicted.
        usable = power == 1 or miss < following.std() / 2
        cost = np.log(miss + 1e-12) - slopes.mean() + _CLEAR_GAIN * (power < 1)
        costs.append(cost if usable else np.inf)
    return _POWERS[np.argmin(costs)], knee
