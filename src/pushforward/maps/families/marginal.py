"""The monotone map from the standard normal to one column of samples."""

import numpy as np
from scipy.special import exprel, ndtri

from pushforward.arrays import Array
from pushforward.maps.bijection import Bijection
from pushforward.maps.families.elementwise import Affine, Columns, fit_affine
from pushforward.maps.families.logspline import fit_logspline
from pushforward.maps.families.rational_quadratic import MonotoneSpline
from pushforward.numerics.weights import effective_weights, quantiles

# How far the curved tails reach beyond the data, in reference units. Then they are straight.
_TAIL = np.linspace(0, 5, 11)
# In nats a row. A sharp column's modes cover less than half of what its normal does.
_SHARP_GAIN = 0.7


def fit_monotone(values: Array, weights: Array | None = None) -> Bijection:
    """The increasing map y = F⁻¹(Φ(z)) for checked, non-constant (n, 1) samples.

    The log density is a spline with adaptive knots, so edges, jumps, spikes, gaps and heavy tails
    are followed. Samples that a normal explains as well give an affine map.

    >>> uniform = np.random.default_rng(0).random((10_000, 1))
    >>> fit_monotone(uniform).push(np.array([[-3.0], [0.0], [3.0]]))[0].round(1).ravel()
    array([0. , 0.5, 1. ])
    """
    column = values.reshape(-1)
    weights = effective_weights(weights, len(column))
    column, weights = column[weights > 1e-9], weights[weights > 1e-9]
    normal, total = fit_affine(column[:, None], weights), weights.sum()
    if np.ptp(column) <= 1e-12 * abs(normal.shift[0]):
        return normal
    low, centre, high = quantiles(column, weights, np.array([0.25, 0.5, 0.75]))
    scale = high - low or normal.scale[0]
    standard = (column - centre) / scale
    nodes = _nodes(standard, weights)
    widths = np.convolve(np.diff(nodes), [0.5, 0.5])
    # A fraction of a row, shared by all nodes, keeps the map invertible across empty stretches.
    counts = _linear_counts(standard, weights, nodes) + 0.3 / len(nodes)
    # Power-law tails are straight lines on a logarithmic axis.
    axis = np.arcsinh(nodes) if nodes[-1] - nodes[0] > 12 else nodes
    spline = fit_logspline(axis, counts, widths)

    z, log_det = normal.pull(centre + scale * nodes[:, None])
    log_normal = np.log(total * scale / np.sqrt(2 * np.pi)) + log_det - z[:, 0] ** 2 / 2
    # The spline spends three more parameters: both ends of its support, and its curvature.
    if widths @ np.exp(log_normal) - counts @ log_normal < spline.cost + 5:
        return normal
    density = np.maximum(np.exp(spline.log_density), 1e-4 / widths)
    return _tabulate(centre + scale * nodes, density / scale, total, scale)


def fit_marginals(values: Array, weights: Array | None = None) -> Columns:
    """A monotone map for each column."""
    return Columns(tuple(fit_monotone(column[:, None], weights) for column in values.T))


def only_sharp(marginals: Columns, values: Array, weights: Array) -> Columns:
    """Those `marginals` with which a smooth family could not cope. Others would blur dependence."""

    def kept(full: Bijection, column: Array) -> Bijection:
        plain = fit_affine(column, weights)
        gain = np.average(full.log_density(column) - plain.log_density(column), weights=weights)
        return full if values.shape[1] == 1 or gain > _SHARP_GAIN else plain

    return Columns(tuple(map(kept, marginals.maps, values.T[:, :, None])))


def with_heavy_tails(shape: Bijection) -> Bijection:
    """The same map, with heavier tails from four standard deviations on if it is affine."""
    if not isinstance(shape, Affine):
        return shape
    z = np.array([-4.0, 4.0])
    return _with_tails(
        z, shape.shift + shape.scale * z, np.repeat(shape.scale, 2), 50 * shape.scale[0]
    )


def _nodes(values: Array, weights: Array) -> Array:
    """Quantiles, closer towards the ends, and more nodes wherever their spacing changes fast."""
    total = weights.sum()
    count = int(np.clip(4 * np.sqrt(total), 12, 800))
    nodes = quantiles(values, weights, np.sin(np.linspace(0, np.pi / 2, count)) ** 2)
    nodes = np.unique(np.r_[values.min(), nodes[1:-1], values.max()])
    nodes = nodes[np.r_[True, np.diff(nodes) > 1e-12 * (1 + np.abs(nodes[1:]))]]
    while True:
        gaps = np.diff(nodes)
        neighbour = np.minimum(np.r_[gaps[1:], np.inf], np.r_[np.inf, gaps[:-1]])
        wide = (gaps > 4 * neighbour) | (gaps > gaps.sum() / 24)
        if not wide.any():
            return nodes
        nodes = np.sort(np.r_[nodes, nodes[:-1][wide] + gaps[wide] / 2])


def _linear_counts(values: Array, weights: Array, nodes: Array) -> Array:
    """Each row's weight, shared between the two nodes around it."""
    places = np.interp(values, nodes, np.arange(len(nodes)))
    bins = np.minimum(places.astype(int), len(nodes) - 2)
    upper = weights * (places - bins)
    return np.bincount(bins, weights - upper, len(nodes)) + np.bincount(bins + 1, upper, len(nodes))


def _tabulate(y: Array, density: Array, total: float, scale: float) -> MonotoneSpline:
    """The map for a density known at y. Each tail gets the chance of a new extreme, 1/(n + 1)."""
    masses = np.diff(y) * density[:-1] * exprel(np.diff(np.log(density)))
    tail = 1 / (max(total, 3) + 1)
    norm = (1 - 2 * tail) / masses.sum()
    z = ndtri(tail + norm * np.r_[0, np.cumsum(masses)])
    slopes = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * norm * density)
    return _with_tails(z, y, slopes, scale)


def _with_tails(z: Array, y: Array, slopes: Array, scale: float) -> MonotoneSpline:
    below, slopes_below = _tail(-z[::-1], slopes[::-1], scale)
    above, slopes_above = _tail(z, slopes, scale)
    z = np.r_[z[0] - _TAIL[:0:-1], z, z[-1] + _TAIL[1:]]
    y = np.r_[y[0] - below[::-1], y, y[-1] + above]
    slopes = np.r_[slopes_below[::-1], slopes, slopes_above]
    # Far from the origin, neighbouring knots can round to one number.
    distinct = np.r_[True, (np.diff(y) > 0) & (np.diff(z) > 0)]
    return MonotoneSpline(z[distinct], y[distinct], slopes[distinct])


def _tail(z: Array, slopes: Array, scale: float) -> tuple[Array, Array]:
    """Distances and slopes beyond the last knot.

    The slope keeps the growth that it had, and regains the data's scale even past a hard edge,
    so that an outlier is unlikely and not impossible.
    """
    logs = np.log(slopes)
    trend = (logs[-1] - np.interp(z[-1] - 1.5, z, logs)) / 1.5
    growth = np.clip(1.5 * trend, 0.5, 4)
    shortfall = max(2, np.log(10 * scale) - logs[-1] - growth * _TAIL[-1])
    logs = logs[-1] + growth * _TAIL + shortfall * (_TAIL / _TAIL[-1]) ** 2
    steps = np.diff(_TAIL) * np.exp(logs[:-1]) * exprel(np.diff(logs))
    return np.cumsum(steps), np.exp(logs[1:])
