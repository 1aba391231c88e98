"""Wild readings: a Hampel filter that spares pulses which recur, or which an input explains."""

import re
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_dilation, percentile_filter

from pushforward.arrays import Array

# A running median of this many readings passes over up to three wild ones in a row.
_WINDOW = 7
# Steps are compared with those in a stretch of this length too, as some stretches are rougher.
_ROUGH_STRETCH = 25
# In large steps of the series. For normal noise, that is nine standard deviations.
_WILD = 4.0
# A wild reading is also this many times as far out as any that those steps allow.
_DETACHED = 2.0
# A logger's code for "no reading", such as -9999, lies this many ranges from all real ones.
_CODE_DISTANCE = 10
# Fewer pulses could be regular by chance. Months and heartbeats vary by less than this share.
_FEWEST_PULSES, _PULSE_JITTER = 4, 0.12


class Screening(NamedTuple):
    """Which readings are wild, and for each channel a deviation that is known not to be."""

    wild: Array
    tolerance: Array


def screen(values: Array, inputs: Array, tolerance: Array | float = 0.0) -> Screening:
    """Judge one trajectory on an even grid, with NaN for gaps. `tolerance` comes from training."""
    wild, tolerances = np.zeros(values.shape, bool), np.zeros(values.shape[1]) + tolerance
    for channel, column in enumerate(values.T):
        times = np.flatnonzero(~np.isnan(column))
        if len(times) > _WINDOW:
            found = _screen(column[times], times, inputs[times], tolerances[channel])
            wild[times, channel], tolerances[channel] = found
    return Screening(wild, tolerances)


def _screen(y: Array, times: Array, inputs: Array, tolerance: float) -> tuple[Array, float]:
    codes = _codes(y, tolerance)
    if codes.any() and (_is_nines(y[codes][0]) or not _is_signal(codes, times, inputs)):
        wild, tolerance = _screen(y[~codes], times[~codes], inputs[~codes], tolerance)
        codes[~codes] = wild
        return codes, tolerance
    steps = np.abs(np.diff(y, prepend=y[1]))
    if not steps.any():
        return codes, tolerance
    # Steps of zero say nothing of how large a sale or a shower may be.
    usual = np.quantile(steps[steps > 0], 0.9, method="lower")
    deviations = y - _running(y, 50, _WINDOW)
    # A few wild readings make a third of a stretch's steps large, but not its median step.
    large, median = (_running(steps, rank, _ROUGH_STRETCH) for rank in (70, 50))
    limit = np.maximum(_WILD * np.maximum(usual, np.minimum(large, _WILD * median)), tolerance)
    # A heavy tail has no gap: a crash is only a little beyond the next worst days.
    sizes = np.abs(deviations) / limit
    wild = sizes > max(1, _DETACHED * sizes[sizes <= 1].max(initial=0))
    # Pulses are of about one size, and a wild reading among them is far larger.
    while wild.any():
        size = np.median(np.abs(deviations[wild]))
        pulses = (np.abs(deviations) > size / 2) & (np.abs(deviations) < 3 * size)
        # Training has shown how large the series' own pulses are.
        if 0 < 3 * tolerance < size or not _is_signal(pulses, times, inputs):
            break
        wild &= np.abs(deviations) >= 3 * size
    # The latest readings may start a new level, unless they are far off or others were wild too.
    end = slice(-(_WINDOW // 2), None)
    if wild[-1] and not wild[: end.start].any():
        low, high = y[: end.start].min(), y[: end.start].max()
        wild[end] &= np.maximum(y[end] - high, low - y[end]) > 2 * (high - low)
    # What only a rough stretch excused may be a cluster of wild readings, and is no precedent.
    tame = ~wild & ((sizes > 1) | (np.abs(deviations) <= _DETACHED * _WILD * usual))
    return wild, max(tolerance, _WILD * usual, 1.5 * np.abs(deviations[tame]).max(initial=0))


def _running(values: Array, percentile: float, size: int) -> Array:
    """At the ends the window stays inside, as a reflection would count a wild reading twice."""
    reach = (min(size, len(values)) - 1) // 2
    inner = percentile_filter(values, percentile, 2 * reach + 1)[reach : len(values) - reach]
    return np.pad(inner, reach, "edge")


def without_codes(inputs: Array) -> Array:
    """Inputs with NaN for a code such as -9999. Any other jump of an input may be meant."""
    inputs = inputs.copy()
    for column in inputs.T:
        known = np.flatnonzero(~np.isnan(column))
        if (
            len(known)
            and len(found := known[_codes(column[known], 0)])
            and _is_nines(column[found[0]])
        ):
            column[found] = np.nan
    return inputs


def _is_nines(value: float) -> bool:
    return re.fullmatch(r"-99+(\.9+)?|999+(\.9+)?", f"{value:.9g}") is not None


def _codes(y: Array, tolerance: float) -> Array:
    """The readings that equal one value, not zero, far from all others, however many they are."""
    for code in (y.min(), y.max()):
        others = y[y != code]
        if not code or len(others) <= max(len(y) / 2, _WINDOW) or not np.ptp(others):
            continue
        far = np.abs(others - code).min() > max(_CODE_DISTANCE * np.ptp(others), tolerance)
        # A level that the series stays at is a step, unless it is a row of nines.
        if far and (np.any(y[-_WINDOW:] != code) or _is_nines(code)):
            return y == code
    return np.zeros(len(y), bool)


def _is_signal(marked: Array, times: Array, inputs: Array) -> bool:
    """Whether the marked readings recur regularly, or come just after an input's largest steps."""
    starts = np.flatnonzero(marked & ~np.append(False, marked[:-1]))
    for column in inputs.T:
        steps = np.abs(np.diff(column, prepend=column[0]))
        large = (steps >= np.sort(steps)[-min(4 * len(starts), len(steps))]) & (steps > 0)
        soon_after = binary_dilation(large, np.ones(5, bool), origin=-2)
        if len(starts) > 1 and soon_after[starts].mean() > max(0.7, 2 * soon_after.mean()):
            return True
    if len(starts) < _FEWEST_PULSES:
        return False
    at = times[starts]
    intervals = np.diff(at)
    if np.mean(np.abs(intervals / np.median(intervals) - 1) <= _PULSE_JITTER) > 0.7:
        return True
    # A pattern of several pulses, as at two feeding times a day, repeats exactly.
    periods = (np.median(at[k:] - at[:-k]) for k in range(2, min(12, len(at) // 3 + 1)))
    return any(np.isin(at + period, at).mean() > 0.6 for period in periods)
