"""Whether part of the cell is out of focus.

A fit that sees all heights alike explains a lost side by a taller cell with a rippled rim. So each
window of a grid is judged with every other parameter refitted, to second order. A focus on one side
and one on the middle are separate maxima of the likelihood, so the best of each kind is fitted.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from pushforward.numerics.optimize import solve_positive
from pushforward.shape.diffusion.focus import log_detection, window_of
from pushforward.shape.diffusion.likelihood import StepLikelihood, SurfaceParameters
from pushforward.shape.diffusion.scoring import PenalisedFit, maximise
from pushforward.shape.spots import summing

# Upper edges as shares of the cell's height, logs of their softness, and whether the focus is
# centred. A soft edge by the rim dims one sheet as much as it brightens the other, to no effect.
_WINDOWS = [
    *product(np.linspace(0.2, 0.95, 16), [-1, 0.5], [False]),
    *product([0.45, 0.6, 0.75, 0.9], [1.5], [False]),
    *product([0.6, 0.8, 1.0, 1.2], [0.5, 1.5], [True]),
]
# Second order holds only so far down in the log density.
_DIMMEST = -2.0
_BINS = 64
# In log likelihood: windows that promise to lose more than this are not fitted.
_HOPELESS = 3.0
# A cell rests on its widest side, so one that is taller than round is unlikely. These are the log
# height of a round cell over the root of the girth, and the standard deviation above it.
_ROUND, _TALLER = 0.12, 0.15


class _Windows(NamedTuple):
    """What the windows of one kind promise.

    Attributes:
        gain: The log of their mean gain in likelihood.
        change: The mean, by their chances, of the change in log volume.
        start: The parameters with the likeliest.
    """

    gain: float
    change: float
    start: SurfaceParameters


def allow_lost_side(likelihood: StepLikelihood, even: PenalisedFit) -> tuple[PenalisedFit, float]:
    """The likeliest of `even` and the fits with a window, and the variance that the others'
    remaining chances add to the log volume."""
    kinds, tallness = [*_judge_windows(likelihood, even)], _log_prior(likelihood, even.at)
    # Second order is the less exact, the larger the gain.
    bar = max(0, *(kind.gain - tallness for kind in kinds)) / 2 - _HOPELESS
    models = [(0.0, 0.0, even)]
    for gain, change, start in kinds:
        found = even
        if gain - tallness > bar:
            found = maximise(likelihood, start, even.smoothing, settle=1)
            gain = found.evidence(likelihood) - even.evidence(likelihood)
            gain += _log_prior(likelihood, found.at)
            change = np.log(_top(likelihood, found.at) / _top(likelihood, even.at)) / 2
        models.append((gain - tallness - np.log(len(kinds)), change, found))
    gains, changes, fits = zip(*models, strict=True)
    best = np.argmax([gain if fit is not even else 0 for gain, _, fit in models])
    return fits[best], float(softmax(gains) @ (np.array(changes) - changes[best]) ** 2)


def _top(likelihood: StepLikelihood, at: SurfaceParameters) -> float:
    """The squared height."""
    return max(float(np.quantile(likelihood.field(at)[0], 0.98)), 1e-6)


def _log_prior(likelihood: StepLikelihood, at: SurfaceParameters) -> float:
    excess = max(np.log(_top(likelihood, at) / likelihood.girth) / 2 - _ROUND, 0)
    return -((excess / _TALLER) ** 2) / 2


def _judge_windows(likelihood: StepLikelihood, even: PenalisedFit) -> Iterator[_Windows]:
    at, weight = even.at, likelihood.weight
    scores, prior = likelihood.scores(at), even.prior(likelihood)
    _, information, voids = likelihood.newton_system(at, scores)
    thickness = likelihood.field(at)[0], likelihood.node_basis(at.splines[0])[0]
    top = _top(likelihood, at)
    of_step, of_node = (
        (_BINS * np.sqrt(one.clip(0) / top)).astype(int).clip(0, _BINS - 1) for one in thickness
    )
    seen = np.bincount(of_step, minlength=_BINS)
    expected = np.bincount(of_node, scores.area * scores.coverage, _BINS)
    heights = ((np.arange(_BINS) + 0.5) / _BINS) ** 2
    offsets = np.array([log_detection(window_of(*one), heights) for one in _WINDOWS])
    offsets = offsets.clip(_DIMMEST)
    offsets -= (offsets @ expected / expected.sum())[:, None]
    # Each offset in the log density pulls on the other parameters, which give way.
    pulls = weight * (summing(of_step) @ scores.places).T @ offsets[:, : of_step.max() + 1].T
    shifts = -solve_positive(replace(even, information=information).curvature(prior + voids), pulls)
    gains = weight * (offsets @ seen - offsets**2 @ seen / 2) - np.sum(pulls * shifts, axis=0) / 2
    means = likelihood.spline_means
    growths = means @ shifts[: len(means)] / (means @ at.splines[0])
    for centred in (False, True):
        kind = np.flatnonzero([window[2] == centred for window in _WINDOWS])
        best = kind[gains[kind].argmax()]
        # The thickness scales, where a linear step could take it below zero.
        moved, growth = at.like(at.vector + shifts[:, best]), growths[best]
        splines = np.exp(growth) * (moved.splines - growth * at.splines)
        edge, softness, _ = _WINDOWS[best]
        ceiling = edge * np.sqrt(np.exp(growth) * top / likelihood.girth)
        start = replace(at, splines=splines, window=window_of(ceiling, softness, centred))
        yield _Windows(
            float(logsumexp(gains[kind]) - np.log(len(kind))),
            float(softmax(gains[kind]) @ growths[kind] / 2),
            likelihood.balanced(start),
        )
