"""A layer in which one hub, such as a group's scale, shifts and stretches its children.

For a Gaussian conditional the Fisher divergence is zero at every point, so points where no chain
has been can extend the fit.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from pushforward.arrays import Array, batches
from pushforward.inference.low_rank_linear import Axes, fit_linear
from pushforward.inference.warps import PullBack
from pushforward.maps.bijection import Bijection

# A shrinkage factor is logistic in a log scale, so the curves of a hub are logistic steps. These
# are their places, in the hub's standard deviations, and their steepness.
_KNOTS, _STEEPNESS = np.linspace(-2.4, 2.4, 5), 2.0
# Each anchor multiplies the terms of the location, and the time of a fit with their square.
_MOST_ANCHORS = 6
# So many columns of the rows fit in the processor's cache.
_CACHED_COLUMNS = 64
# A child is kept if it leaves at most this share of its divergence. One that is left out keeps its
# funnel, so a slight gain is enough.
_CHILD_GAIN = 0.9
# The precision of a curve's prior, for each unit of divergence that is left in its column.
_NEWTON_STEPS, _CURVE_PRIOR = 3, 20.0


@dataclass(frozen=True, eq=False)
class HubCoupling(Bijection, kind="inference.hub_coupling"):
    """y = location(hub, anchors) + scale(hub) z, with coefficients of 0 for columns that stay.

    The location is linear in the anchors, with slopes that are curves of the hub. `centres` and
    `spreads` standardise the `parents`, of which the hub is the first.
    """

    parents: Array
    centres: Array
    spreads: Array
    location: Array
    log_scale: Array

    def push(self, z: Array) -> tuple[Array, Array]:
        return self.pushed(z)[:2]

    def pull(self, y: Array) -> tuple[Array, Array]:
        location_terms, scale_terms = self.terms(y)[:2]
        log_scales = scale_terms @ self.log_scale
        return (y - location_terms @ self.location) * np.exp(-log_scales), -log_scales.sum(axis=1)

    def pushed(self, z: Array) -> tuple[Array, Array, PullBack]:
        location_terms, scale_terms, steps, anchors = self.terms(z)
        scales, total = np.exp(scale_terms @ self.log_scale), self.log_scale.sum(axis=1)
        offsets = scales * z

        def pull_back(slopes: Array) -> Array:
            by_product = (slopes @ self.location.T).reshape(len(z), steps.shape[1], -1)
            by_scale = (slopes * offsets) @ self.log_scale.T + total
            by_step = np.einsum("nka,na->nk", by_product, anchors)
            by_parent = np.einsum("nka,nk->na", by_product, steps)
            by_parent[:, 0] = np.einsum("nk,nk->n", by_scale[:, 1:], steps)
            by_parent[:, 0] += _STEEPNESS * np.einsum("nk,nk->n", by_step, steps * (1 - steps))
            slopes = slopes * scales
            slopes[:, self.parents] += by_parent / self.spreads
            return slopes

        return location_terms @ self.location + offsets, scale_terms @ total, pull_back

    @property
    def leads(self) -> Array:
        """The hub, as one row of weights on the columns."""
        return np.eye(1, self.location.shape[1], self.parents[0])

    def terms(self, points: Array) -> tuple[Array, Array, Array, Array]:
        """Terms of the location and of the log scale; the steps and anchors, each led by 1."""
        anchors = (points[:, self.parents] - self.centres) / self.spreads
        hub, ones = anchors[:, :1].copy(), np.ones((len(points), 1))
        anchors[:, 0], ramps = 1, _STEEPNESS * (hub - _KNOTS)
        steps = np.concatenate([ones, expit(ramps)], axis=1)
        products = (steps[:, :, None] * anchors[:, None]).reshape(len(points), -1)
        scale_terms = np.concatenate([ones, hub, np.logaddexp(0, ramps) / _STEEPNESS], axis=1)
        return products, scale_terms, steps, anchors


def dependence(points: Array, slopes: Array, hubs: Array) -> Array:
    """[hub, child]: how far the hub sets the size of the child's gradient, or bends the child."""
    sizes, columns = np.abs(slopes - slopes.mean(axis=0)), _standard(points)
    sizes = _standard(np.log(sizes + 0.05 * sizes.mean(axis=0) + 1e-300))
    found = (columns[:, hubs].T @ sizes) ** 2 + (_standard(columns[:, hubs] ** 2).T @ columns) ** 2
    found[range(len(hubs)), hubs] = 0
    return found - 2 / len(points)


def fit_coupling(points: Array, slopes: Array, hub: int, suspects: Array) -> HubCoupling | None:
    def blank(parents: list[int]) -> HubCoupling:
        values = points[:, parents]
        spreads = values.std(axis=0) + 1e-300
        return HubCoupling(np.array(parents), values.mean(axis=0), spreads, *np.empty((2, 0)))

    scale_terms, steps = blank([hub]).terms(points)[1:3]
    # A normal's gradient has a mean log size of −0.635 less its log scale.
    sizes = -np.log(np.abs(slopes) + 1e-3 * np.abs(slopes).mean(axis=0) + 1e-100) - 0.635
    prior = np.diag(1e-9 + len(points) / 30 * (np.arange(scale_terms.shape[1]) > 1))
    first = np.linalg.solve(scale_terms.T @ scale_terms + prior, scale_terms.T @ sizes)
    variances = np.exp(2 * scale_terms @ first[:, suspects])
    # A Newton step from any draw lands on the conditional mean, which shows what that depends on.
    means = (points[:, suspects] + variances * slopes[:, suspects]) / variances.mean(axis=0) ** 0.5
    coupling = blank([hub, *_anchors(points, means, suspects, steps, hub)])
    location_terms, _, _, anchors = coupling.terms(points)
    location, log_scale, losses = _location_scale(
        points, slopes, location_terms, scale_terms, first
    )
    plain = _location_scale(points, slopes, anchors, anchors[:, :1], sizes.mean(axis=0)[None])[2]
    overfit = 1 + 4 * len(location) / len(points)
    children = overfit * losses + 0.01 / points.shape[1] < _CHILD_GAIN * plain
    children[coupling.parents] = False
    if not children.any():
        return None
    location, log_scale = (np.where(children, each, 0) for each in (location, log_scale))
    return replace(coupling, location=location, log_scale=log_scale)


def _anchors(points: Array, means: Array, children: Array, steps: Array, hub: int) -> list[int]:
    """Greedy selection of the columns that best explain the children's conditional means."""
    basis = np.linalg.qr(steps).Q
    sources, targets = _standard(points), means - means.mean(axis=0)
    targets /= np.sqrt(len(means) + (targets**2).sum(axis=0))
    chosen: list[int] = []
    for _ in range(min(_MOST_ANCHORS, points.shape[1] - 2)):
        sources, targets = (each - basis @ (basis.T @ each) for each in (sources, targets))
        gains = (sources.T @ targets) ** 2 / ((sources**2).sum(axis=0)[:, None] + 1e-9)
        gains[children, range(len(children))] = 0
        gains[[hub, *chosen]] = 0
        gains[:, np.isin(children, [hub, *chosen])] = 0
        totals = gains.sum(axis=1)
        if totals.max() < 0.05 + 0.1 * (targets**2).sum() and (chosen or totals.max() < 0.05):
            break
        chosen.append(int(totals.argmax()))
        basis = _standard(sources[:, chosen[-1:]])
    return chosen


def _location_scale(
    points: Array, slopes: Array, location_terms: Array, scale_terms: Array, log_scale: Array
) -> tuple[Array, Array, Array]:
    """Gauss-Newton steps on all columns at once. Also gives the Fisher divergence that each leaves.

    Curves have a prior that counts for more, the noisier a column is.
    """
    count, dim = location_terms.shape[1], points.shape[1]
    if dim > _CACHED_COLUMNS:
        each = (
            _location_scale(
                points[:, k].copy(),
                slopes[:, k].copy(),
                location_terms,
                scale_terms,
                log_scale[:, k],
            )
            for k in batches(dim, _CACHED_COLUMNS)
        )
        location, log_scale, losses = map(np.hstack, zip(*each, strict=True))
        return location, log_scale, losses
    terms, centre = np.hstack([location_terms, scale_terms]), points.mean(axis=0)
    constant = int(np.ptp(location_terms, axis=0).argmin())
    units = np.ones((dim, terms.shape[1])) * (np.arange(terms.shape[1]) - count > 1)
    units[:, :count] = (np.arange(count) != constant) / (points.var(axis=0)[:, None] + 1e-200)
    first, second = np.triu_indices(terms.shape[1])
    kinds = (first >= count).astype(int) + (second >= count)
    pairs = [(first[kinds == kind], second[kinds == kind]) for kind in range(3)]
    products = [terms[:, a] * terms[:, b] for a, b in pairs]
    grams, offsets = np.empty((dim, *terms.shape[1:] * 2)), points - centre
    both = np.r_[np.zeros((count, dim)), log_scale]
    for step in range(_NEWTON_STEPS + 1):
        inverse = np.exp(-scale_terms @ both[count:])
        residuals, scores = (offsets - location_terms @ both[:count]) * inverse, slopes / inverse
        errors, sizes = residuals + scores, residuals * residuals + scores * scores
        losses = np.log1p(errors * errors).mean(axis=0)
        if step == _NEWTON_STEPS:
            break
        # The first step moves only the location, which starts far from right.
        trust, by_scale = (
            1 / (1 + errors * errors * (step > 0) / 9),
            (scores - residuals) * (step > 0),
        )
        blocks = inverse * inverse, -inverse * by_scale, 2 * sizes
        for (a, b), product, block in zip(pairs, products, blocks, strict=True):
            grams[:, a, b] = grams[:, b, a] = (trust * block).T @ product
        ridges = _CURVE_PRIOR * (np.minimum(losses, 1)[:, None] + 1e-3) * units
        errors *= trust
        pulls = np.c_[(errors * inverse).T @ location_terms, -(errors * by_scale).T @ scale_terms]
        diagonals = np.einsum("dkk->dk", grams)
        diagonals += 1e-13 * diagonals + ridges + 1e-200
        change = np.linalg.solve(grams, (pulls - ridges * both.T)[:, :, None])[:, :, 0].T
        change[count:] *= step > 0
        both += change
    both[constant] += centre
    return both[:count], both[count:], losses


def fit_axes(points: Array, slopes: Array, hubs: list[int]) -> Axes:
    """The principal axes of the other columns, given the hubs."""
    others = np.setdiff1d(range(points.shape[1]), hubs)
    basis = np.linalg.qr(_standard(points[:, hubs])).Q
    given = points[:, others] - basis @ (basis.T @ points[:, others])
    linear = fit_linear(given, slopes[:, others])[0]
    matrix = np.eye(points.shape[1])
    axes = np.linalg.qr(linear.axes, mode="complete").Q
    matrix[np.ix_(others, others)] = linear.scale[:, None] * axes
    return Axes(matrix)


def _standard(rows: Array) -> Array:
    """Centred columns of unit length."""
    centred = rows - rows.mean(axis=0)
    return centred / (np.linalg.norm(centred, axis=0) + 1e-300)
