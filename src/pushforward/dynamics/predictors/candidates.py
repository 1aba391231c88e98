"""The fixed list of predictors, each fitted without each fold in turn."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pushforward.arrays import Array
from pushforward.dynamics.block_means import BlockMeans, single_readings
from pushforward.dynamics.predictors.autoregression import (
    MOST_COEFFICIENTS,
    autoregressions,
    choose_order,
    long_autoregressions,
)
from pushforward.dynamics.predictors.base import Candidate, Predictor, WindowMap
from pushforward.dynamics.predictors.delay_window import DelayWindow
from pushforward.dynamics.predictors.echo_state import echo_states
from pushforward.dynamics.predictors.kernel_ridge import kernel_regressions
from pushforward.dynamics.predictors.neural_fit import networks
from pushforward.dynamics.predictors.symmetry import with_mirror_image
from pushforward.dynamics.series import FOLDS, Series
from pushforward.progress import announce

# Geometric, as errors vary slowly with memory: from maps, to noisy flows, to cycles of cycles.
_WINDOWS, _LONG_MEMORIES = (2, 6, 24), (40, 130, 400)
# Networks learn which values matter, so they can take more than kernels, unless rows are few.
_LONG_WINDOW, _FEW_ROWS = 32, 1500
# A block is about a twentieth of a cycle, and windows of over a cycle make a network erratic.
_LONG_BLOCKS, _COMPONENTS = 16, 12
# A network for one channel has a weight for so many rows, within bounds that its time sets.
_ROWS_A_WEIGHT, _WEIGHTS = 14, (260, 420)
# The fewest and most steps in which a reservoir forgets its start.
_WASHOUTS = (50, 100)
# A network smooths two windows and this many steps more: about three cycles of a chaotic flow.
_SMOOTHED = 40
# The costly predictors learn nothing where kernels gain less than this in log error.
_LEAST_GAIN = 0.04
# Without a trace of noise, nothing would pull a forecast back to the attractor.
_JITTER = 5e-5


def longest_memory(series: Series) -> int:
    """The most strides that a predictor may look back over, and leave rows to learn from."""
    room = min(series.piece_length // 2, len(series.values) // series.stride // 7)
    return max(1, min(room, MOST_COEFFICIENTS // series.values.shape[1]))


def linear_candidates(
    series: Series, order: int, blocks: BlockMeans, folds: Array, drifts: Array
) -> Iterator[Candidate]:
    """The baseline first. The others are the limits that it only approaches, and long memories."""
    yield autoregressions(series, single_readings(series.channels), order, folds)
    yield last_reading(series, folds)
    # The other folds include the future, whose mean a drifting series could not have known.
    if not drifts.all():
        yield _constant("mean", series, folds, drifts.astype(float))
    coarse = series.averaged(blocks.stride)
    room = longest_memory(coarse)
    if blocks.stride > 1:
        yield autoregressions(coarse, blocks, order := choose_order(coarse), folds)
    for lags in sorted({min(lags, room) for lags in _LONG_MEMORIES}):
        if lags > 1.3 * order:
            yield long_autoregressions(coarse, blocks, order := lags, folds)


def last_reading(series: Series, folds: Array) -> Candidate:
    return _constant("last reading", series, folds, np.ones(series.channels))


def _constant(name: str, series: Series, folds: Array, carry: Array) -> Candidate:
    """The last reading of the channels that `carry` it, and the mean of the others."""
    single, keep = single_readings(series.channels), np.eye(series.width, series.channels) * carry
    rows = [*(folds != fold for fold in range(FOLDS)), folds >= 0]
    means = [series.values[kept, : series.channels].mean(axis=0) for kept in rows]
    rules = [WindowMap(keep, (1 - carry) * mean) for mean in means]
    *tried, final = (Predictor(single, rule, inputs=series.inputs) for rule in rules)
    return Candidate(name, tried, lambda: final)


def _mirrored(candidate: Candidate) -> Candidate:
    return candidate._replace(name=f"{candidate.name}, mirrored")


def try_nonlinear_candidates(
    series: Series,
    blocks: BlockMeans,
    folds: Array,
    drifts: bool,
    validate: Callable[[Candidate], float],
    rng: np.random.Generator,
) -> None:
    """Pass each to `validate`, which returns its gain over the linear ones.

    Kernels are quick, so they show whether the others are worth their time, and on what window.
    """
    announce("Fitting kernel regressions")
    series = series.averaged(blocks.stride)
    series = replace(series, values=rng.normal(series.values, _JITTER).astype(np.float32))
    room, tried, noise = longest_memory(series), [], np.inf
    # Several channels may show the whole state, and further delays then add only noise.
    brief = max(_WINDOWS[1] // series.channels, 1)
    windows = {*_WINDOWS, min(brief, _WINDOWS[0])}
    for drifting in (False, True)[: 1 + drifts]:
        for lags in sorted({min(lags, room) for lags in windows})[drifting:]:
            window = DelayWindow(series, blocks, lags, drifting, folds)
            kernels, error = kernel_regressions(window)
            tried.append((validate(kernels), window, kernels))
            noise = min(noise, error.mean())
    gain, window, kernels = max(tried, key=lambda one: one[0])
    if gain < _LEAST_GAIN:
        return
    long, washout = window.lags == _WINDOWS[-1], min(room, _WASHOUTS[1])
    mirrored = with_mirror_image(window, kernels.final())
    if room >= _WASHOUTS[0] and not window.drifting:
        announce("Fitting echo state networks")
        best = validate(echo_states(window, washout, noise, rng))
        both = validate(_mirrored(echo_states(mirrored, washout, noise, rng))) if mirrored else 0
        window = mirrored if mirrored and both > best else window
        long |= max(best, both) > gain
    elif mirrored and validate(_mirrored(kernel_regressions(mirrored)[0])) > gain:
        window = mirrored
    announce("Training networks")
    longest = min(_LONG_WINDOW // series.width, _LONG_BLOCKS if blocks.stride > 1 else room)
    # An input's earlier values are part of the state too.
    shortest = _WINDOWS[1] if long or series.inputs else 1
    lengths = {max(longest if long else window.lags, shortest)}
    if len(series.values) < _FEW_ROWS or series.channels > 1:
        lengths.add(min(window.lags, brief))
    parameters = np.clip(len(series.values) / blocks.stride / _ROWS_A_WEIGHT, *_WEIGHTS)
    for lags in sorted({min(lags, washout - 1) for lags in lengths} - {0}):
        history = min(washout, _SMOOTHED + 2 * lags)
        validate(
            networks(replace(window, lags=lags, components=_COMPONENTS), history, parameters, rng)
        )
