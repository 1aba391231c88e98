"""Logspline density estimation (Stone et al. 1997, https://doi.org/10.1214/aos/1031594728).

The log density is a quadratic spline. Rounds of knot addition and deletion close in on jumps,
spikes and the edges of gaps, and leave smooth stretches with few knots.
"""

from typing import NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.maps.deadline import out_of_time
from pushforward.maps.families.stepwise import backward_eliminate
from pushforward.numerics.bsplines import quadratic_splines
from pushforward.numerics.optimize import Quadratic, minimise

# Each round divides an interval at least in two, so these reach the spacing of the nodes.
_ROUNDS = 8
# Backward elimination costs the cube of this.
_MOST_KNOTS = 150
# In nats, and far below the penalty of one knot.
_TOLERANCE = 0.01


class Logspline(NamedTuple):
    knots: Array  # Positions among the nodes, both ends included.
    log_density: Array
    cost: float  # Minus the log likelihood, plus the penalty of the knots.
    coefficients: Array
    information: Array


def fit_logspline(nodes: Array, counts: Array, widths: Array) -> Logspline:
    """Poisson regression of the counts at `nodes`, each of which stands for a width of line."""
    # Per knot, and above Akaike's 1 because its place is chosen too.
    penalty = 3.5 + 0.1 * np.log(counts.sum())

    def fit(knots: Array, start: Array) -> Logspline:
        return _maximise(knots, nodes, counts, widths, start, penalty)

    best = fit(np.array([0, len(nodes) - 1]), np.log((counts + 0.5) / widths))
    latest, failures = best, 0
    for round_ in range(_ROUNDS):
        pieces = max(8, len(nodes) // 8) if round_ == 0 else 3 + round_ % 2
        knots = _split(latest.knots, min(pieces, max(2, _MOST_KNOTS // len(latest.knots))))
        latest = fit(knots, latest.log_density if round_ else np.log((counts + 0.5) / widths))
        while len(knots := _prune(latest, nodes, penalty)) < len(latest.knots):
            latest = fit(knots, latest.log_density)
        failures = failures + 1 if latest.cost > best.cost - 1 else 0
        best = min(best, latest, key=lambda spline: spline.cost)
        if failures == 2 or len(latest.knots) == 2 or out_of_time():
            break
    return best


def _split(knots: Array, pieces: int) -> Array:
    steps = np.arange((len(knots) - 1) * pieces + 1) / pieces
    finer = np.unique(np.interp(steps, np.arange(len(knots)), knots).round().astype(int))
    # Knots next to the ends would leave more coefficients than nodes to fix them.
    return finer[(finer != 1) & (finer != knots[-1] - 1)]


def _maximise(
    knots: Array, nodes: Array, counts: Array, widths: Array, start: Array, penalty: float
) -> Logspline:
    design = quadratic_splines(nodes, nodes[knots])
    ridge = 1e-9 * np.eye(design.shape[1])

    def expected(log_density: Array) -> Array:
        return widths * np.exp(np.minimum(log_density, 200))

    def cost(coefficients: Array) -> float:
        return expected(log_density := design @ coefficients).sum() - counts @ log_density

    def linearise(coefficients: Array) -> Quadratic:
        means = expected(design @ coefficients)
        information = (design.T * (means + 1e-4)) @ design + ridge
        return Quadratic(design.T @ (means - counts), information)

    weighted = design.T * (counts + 0.1)
    first = np.linalg.solve(weighted @ design + ridge, weighted @ start)
    # Newton's method lowers an overshoot by only one nat a step, so start below the data.
    excess = design @ first - np.log((counts + 3) / widths) - 1
    if excess.max() > 0:
        first -= ((design > 0) * np.maximum(excess, 0)[:, None]).max(axis=0)
    found = minimise(
        first, cost, linearise, tolerance=_TOLERANCE, most_steps=60, damping=0, backtrack=True
    )
    total = found.cost + penalty * (len(knots) - 2)
    return Logspline(knots, design @ found.point, total, found.point, found.model.curvature)


def _prune(spline: Logspline, nodes: Array, penalty: float) -> Array:
    """Drop the knots at which the curvature changes least, so few that Wald's test holds."""
    places = nodes[spline.knots]
    padded = np.r_[places[0], places, places[-1]]
    slopes = np.diff(np.eye(len(places) + 1), axis=0) / (padded[2:] - padded[:-2])[:, None]
    contrasts = np.diff(np.diff(slopes, axis=0) / np.diff(places)[:, None], axis=0)
    contrasts /= np.abs(contrasts).max(axis=1, keepdims=True)
    changes = contrasts @ spline.coefficients
    covariance = contrasts @ np.linalg.solve(spline.information, contrasts.T)
    kept = backward_eliminate(changes, covariance, penalty, most=max(len(changes) // 3, 5))
    return spline.knots[np.r_[True, kept, True]]
