"""Standard errors of a penalised likelihood fit, by the infinitesimal jackknife over tracks."""

import numpy as np
from scipy import ndimage

from pushforward.numerics.optimize import solve_positive
from pushforward.shape.diffusion.likelihood import StepLikelihood
from pushforward.shape.diffusion.scoring import PenalisedFit
from pushforward.shape.spots import summing
from pushforward.shape.surface import ClosedSurface


def standard_errors(
    likelihood: StepLikelihood, estimate: PenalisedFit, surface: ClosedSurface
) -> dict[str, float]:
    """Of the logs of area and volume: the jackknife over tracks, to first order.

    The smoothness prior's own uncertainty is added, as no resampling shows what it smooths away.
    """
    at, basis, (grid, _) = estimate.at, likelihood.node_basis, surface.grid
    on_grid = (likelihood.nodes - grid[0, 0]) / (grid[1, 0, 0] - grid[0, 0, 0])
    body = ndimage.map_coordinates(surface.near_body, on_grid.T, order=0)
    moves, places, nodes, area, coverage, dimming = likelihood.scores(at)
    thickness = basis(at.splines[0])[0]
    above, below = (body * np.sqrt(np.maximum(thickness + nudge, 0)) for nudge in (0.02, -0.02))
    values, slopes = basis.matrix(basis.weights[0]), np.zeros((2, len(at.vector)))
    geometric = at.splines.size + len(at.scales)
    slopes[0, :geometric] = (body @ nodes)[:geometric]
    slopes[0, : basis.size] -= (body * area * dimming) @ values
    slopes[0] /= body @ area
    slopes[1, : basis.size] = (above - below) @ values
    slopes[1] /= 0.02 * (above + below).sum()
    # Roughness is relative to the mean of F, so it does not resist a taller cell of the same form.
    relative, means = np.eye(len(at.vector)), likelihood.spline_means
    relative[: basis.size, : basis.size] -= np.outer(at.splines[0], means) / (means @ at.splines[0])
    prior = relative.T @ estimate.prior(likelihood) @ relative
    directions = solve_positive(estimate.curvature(prior), slopes.T)
    by_place = places @ directions - coverage @ nodes @ directions / len(likelihood.steps)
    influence = summing(likelihood.track_of_stretch) @ (moves @ directions)
    influence += likelihood.weight * summing(likelihood.steps.track) @ by_place
    variances = np.sum(influence**2, axis=0) + np.diag(directions.T @ prior @ directions)
    return dict(zip(("area", "volume"), np.sqrt(variances).tolist(), strict=True))
