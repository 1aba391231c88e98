"""Penalises ripples in T as short as the interval between readings.

Evenly spaced readings see such a ripple as one level for the whole burst. So T can use it to mimic
any distribution of the objects' own levels, and gains in likelihood however many objects there are.
The penalty therefore grows with their number. It vanishes where they have no level of their own.
"""

import numpy as np
from scipy.ndimage import convolve1d, gaussian_filter1d

from pushforward.arrays import Array
from pushforward.numerics.bsplines import evenly
from pushforward.reconstruction.model import SAME_TIME, Bursts, Model, fastest_rate

# A ripple as large as the scatter pays half of this, in nats an object. Mimicry gains under 1.
_PRICE = 25.0
# Detail that would pay more than this is too large to be mimicry, and the penalty lets go of it.
_BEYOND_MIMICRY = 2.0
# The filter's width in intervals. It passes 69% of a ripple, and no wave twice as long.
_WIDTH = 0.3
_POINTS_PER_SPLINE = 4


def ripple_precisions(model: Model, bursts: Bursts) -> Array:
    """For each channel, a precision of its coefficients: (channels, splines, splines)."""
    axis, times = model.spline.axes[0], bursts.times[:100]
    # Objects that are read at their own times show a ripple for what it is.
    if model.dim > 1 or np.ptp(times, axis=0).max() > SAME_TIME:
        return np.zeros((0, 0, 0))
    interval, count = np.median(np.diff(times[0])), _POINTS_PER_SPLINE * axis.size
    step = count * interval * np.exp(model.terms["rate"][0]) / (axis.high - axis.low)
    ripples = axis.design(axis.low + (axis.high - axis.low) * (np.arange(count) + 0.5) / count)[0]
    mode, comb = "wrap" if axis.periodic else "nearest", np.zeros(2 * round(step) + 1)
    for _ in range(2):
        ripples = ripples - gaussian_filter1d(ripples, _WIDTH * step, axis=0, mode=mode)
    # Only what successive readings share is a level. A zigzag between them is seen as it is.
    np.add.at(comb, [0, round(step), -1], [0.25, 0.5, 0.25])
    ripples = convolve1d(ripples, comb, axis=0, mode=mode)
    if not axis.periodic:
        # Near the ends of an open curve the filters run out of it.
        ripples[: int(1.8 * step) + 1] = ripples[-int(1.8 * step) - 1 :] = 0
    noise = np.exp(model.terms["noise"]) ** 2
    levels = model.spread("offset") ** 2 + model.spread("gain") ** 2
    shared = levels + noise * model.correlation(np.array(interval))
    weights = _PRICE * shared / (levels + noise + model.floor**2) ** 2
    costs = weights * np.mean((ripples @ model.spline.coefficients) ** 2, axis=0) / 2
    weights *= len(bursts) * bursts.weight / (1 + (costs / _BEYOND_MIMICRY) ** 2) ** 2
    return weights[:, None, None] * (ripples.T @ ripples / count)


def unresolved_share(model: Model, bursts: Bursts) -> float:
    """The share of a closed curve's variance that lies beyond the readings' Nyquist frequency."""
    x = evenly(model.box[0], _POINTS_PER_SPLINE * model.spline.axes[0].size + 1)[:-1, None]
    powers = np.sum(np.abs(np.fft.rfft(model.spline(x), axis=0)[1:]) ** 2, axis=1)
    rates = np.arange(1, len(powers) + 1) * np.exp(model.terms["rate"][0]) / np.ptp(model.box[0])
    return float(powers[rates > fastest_rate(bursts)].sum() / powers.sum())
