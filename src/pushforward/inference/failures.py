"""Faults of the user's function: failing on its mass, and a wrong gradient."""

import numpy as np

from pushforward.arrays import Array
from pushforward.errors import FitError, InputError
from pushforward.inference.bfgs import widths
from pushforward.inference.target import Target, differences
from pushforward.maps.bijection import Bijection
from pushforward.numerics.weights import log_mean

# Enough draws to see 1% fail. Some of those are traced to the edge, within 1/4096 of the way.
_DRAWS, _TRACED, _BISECTIONS = 1000, 40, 12
# Losing this share of the mass from one tail narrows a normal by about 3%.
_MOST_FAILED_MASS = 0.01


def require_true_gradient(target: Target, start: Array, height: Array) -> None:
    """Compare with differences a little way off, since the start may be a mode or a kink."""
    scales = widths(target, start[None], height[None], np.eye(len(start))[None])[0]
    points = start + scales * np.cos(np.arange(3 * len(start)) + 1.0).reshape(3, -1) / 2
    heights, steps = target(points), np.tile(0.05 * scales, (3, 1))
    given = target.with_gradient(points)[1]
    measured = differences(target, points, heights, steps)
    wrong = np.abs(given - measured) > 0.05 * (np.abs(measured) + 1 / scales)
    for column in np.flatnonzero((wrong & np.isfinite(heights)[:, None]).all(axis=0)):
        remedy = (
            "Correct grad, or leave it out."
            if target.density.slopes and target.density.slopes.name == "grad"
            else "In JAX an index past an array's end does this, as when codes start at 1."
        )
        raise InputError(
            f"The gradient is not the gradient of the density: entry {column} disagrees with "
            f"finite differences. {remedy}"
        )


def require_little_failed_mass(target: Target, guess: Bijection, rng: np.random.Generator) -> None:
    """Carry the density on from the edge of the region that fails, in the shape of `guess`.

    A density that fades to zero before it fails, as log x does, has lost nothing.
    """
    if not target.density.failures:
        return
    count = int(min(_DRAWS, target.density.budget.remaining / 20))
    points, log_guess = guess.draw(rng.standard_normal((count, target.dim)), rng, True)
    values = target(points, failed=np.nan)
    failed, good = np.flatnonzero(np.isnan(values)), np.flatnonzero(np.isfinite(values))
    if len(failed) < _MOST_FAILED_MASS * count / 2 or not len(good):
        return
    traced = failed[:_TRACED]
    outer, scaled = points[traced], points / points.std(axis=0)
    distances = (scaled[good] ** 2).sum(axis=1) - 2 * scaled[traced] @ scaled[good].T
    nearest = good[distances.argmin(axis=1)]
    inner, heights = points[nearest], values[nearest]
    for _ in range(_BISECTIONS):
        found = target(middle := (inner + outer) / 2, failed=np.nan)
        works = ~np.isnan(found)
        inner[works], heights[works], outer[~works] = middle[works], found[works], middle[~works]
    edges = heights - np.maximum(guess.log_density(inner), log_guess[traced])
    odds = np.exp(log_mean(edges) - log_mean((values - log_guess)[good])) * len(failed) / len(good)
    if (share := odds / (1 + odds)) > _MOST_FAILED_MASS:
        near = np.array2string(target.located(outer[edges.argmax()])[0], precision=4, threshold=12)
        raise FitError(
            f"log_density raises an error, or gives NaN, on about {share:.0%} of the posterior's "
            f"mass, as at {near}. Make it work there. If the density is meant to be zero there, "
            "return -inf or declare bounds."
        )
