"""Stacked regression of forecasts, with convex weights at each lead and channel.

See Breiman 1996, https://doi.org/10.1007/BF00117832.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls
from scipy.special import softmax

from pushforward.arrays import Array
from pushforward.dynamics.predictors.base import Rollout
from pushforward.dynamics.validation import RollingOrigins


def stack_weights(runs: Sequence[Rollout], linear: int, validation: RollingOrigins) -> Array:
    """Weights (runs, leads, channels). The first `linear` runs never leave the data.

    Linear runs whose errors differ by chance start with like weights. These move to the linear
    stack's, and on to the whole stack's, only as far as the gain is more than chance.
    """
    misses = np.stack([run.values - validation.truth for run in runs])
    errors = np.log(np.nanmean(misses[:linear] ** 2, axis=1) + 1e-30).mean(axis=1, keepdims=True)
    start = softmax(-errors / validation.standard_error.mean(), axis=0) + np.zeros(misses.shape[2:])
    plain = improved_weights(start, misses[:linear], validation.standard_error)
    if linear == len(runs):
        return plain
    lost = np.stack([run.lost for run in runs])[..., None]
    misses = np.where(lost, np.sum(plain[:, None] * misses[:linear], axis=0), misses)
    start = np.pad(plain, ((0, len(runs) - linear), (0, 0), (0, 0)))
    # The trace of the linear stack takes over where all others have left the data.
    return (1 - 1e-9) * improved_weights(start, misses, validation.standard_error) + 1e-9 * start


def improved_weights(start: Array, misses: Array, standard_error: Array) -> Array:
    """From `start` towards the weights of least squares, for misses (k, n, leads, channels)."""
    by_lead = np.nan_to_num(misses).transpose(2, 3, 0, 1)
    products = by_lead @ by_lead.mT
    least = np.diagonal(products, axis1=2, axis2=3).min(axis=2)
    products = smoothed(
        products
        / (least[..., None, None] + 1e-30).clip(1e-12 * products.max(axis=(2, 3), keepdims=True))
    )
    fitted = np.reshape(
        [
            [_simplex(one, error) for one in row]
            for row, error in zip(products, standard_error, strict=True)
        ],
        products.shape[:3],
    ).transpose(2, 0, 1)
    before, after = (np.einsum("ilc,lcij,jlc->lc", w, products, w) + 1e-12 for w in (start, fitted))
    share = np.clip(np.log(before / after) / (2 * standard_error[:, None]), 0, 1)
    return start + share * (fitted - start)


def _simplex(products: Array, standard_error: float) -> Array:
    """The convex weights w of least wᵀ C w. They are in proportion to those of a free problem."""
    sizes = np.sqrt(np.diag(products) + 1e-12)
    # Between forecasts that err alike, this shares the weight where chance would pick one.
    factor = np.linalg.cholesky(
        products / np.outer(sizes, sizes) + standard_error * np.eye(len(sizes))
    )
    weights = nnls(factor.T, np.linalg.solve(factor, sizes.min() / sizes))[0] / sizes
    return weights / weights.sum()


def smoothed(table: Array) -> Array:
    """A running mean over leads that keeps both ends."""
    middle = (table[:-2] + table[1:-1] + table[2:]) / 3
    return np.concatenate([table[:1], middle, table[1:][-1:]])
