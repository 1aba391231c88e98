"""The likelihood of flat steps and of their places, given a surface.

A step with spread s on the surface is seen with variance s² n_z² + 2σ² along the slope, and
s² + 2σ² along the contour. Spots spread evenly by area are seen with density ∝ Σ 1/|n_z|, times the
chance of detection. A track keeps its species, and a stretch of it keeps its sheet.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse
from scipy.special import softmax

from pushforward.arrays import Array
from pushforward.shape.diffusion.focus import log_detection
from pushforward.shape.diffusion.mobility import STRAY_DENSITY, Attribution, Mobility
from pushforward.shape.lattice import BicubicBasis, Lattice
from pushforward.shape.projection import sheets_seen
from pushforward.shape.spots import Steps, summing


@dataclass(frozen=True)
class SurfaceParameters:
    """What is fitted.

    Attributes:
        splines: The coefficients of F and, unless the sheets are mirror images, of M.
        scales: As in `Mobility`.
        coverage: The coefficients of the log number of spots per area: a constant, if it is even.
        window: As in `log_detection`; empty if all heights are seen alike.
    """

    splines: Array
    scales: Array
    coverage: Array
    window: Array

    @property
    def vector(self) -> Array:
        return np.concatenate([self.splines.ravel(), self.scales, self.coverage, self.window])

    @property
    def level(self) -> "SurfaceParameters":
        """Without a bulge."""
        return self.with_bulge(0.0)

    def with_bulge(self, bulge: float) -> "SurfaceParameters":
        return replace(self, scales=np.r_[self.scales[:3], bulge, self.scales[4:]])

    def like(self, vector: Array) -> "SurfaceParameters":
        ends = self.splines.size + np.cumsum([0, len(self.scales), len(self.coverage)])
        splines, *others = np.split(vector, ends)
        return SurfaceParameters(splines.reshape(self.splines.shape), *others)


class StepScores(NamedTuple):
    """Gradients of each stretch's moves, each step's place and each node's expected count.

    The last is per unit of `coverage`, and the count itself is `area` × `coverage`. `dimming` is
    the part of its log's slope by F that is due to detection.
    """

    moves: sparse.csr_array
    places: sparse.csr_array
    nodes: sparse.csr_array
    area: Array
    coverage: Array
    dimming: Array


@dataclass(frozen=True)
class StepLikelihood:
    """The log likelihood of the moves given their places, plus `weight` × that of the places.

    Successive places are nearly the same, hence the weight. Steps with one label in `stretch` lie
    on one sheet. Moves that are not `isotropic` are known to run along the slope.
    """

    lattice: Lattice
    steps: Steps
    weight: float
    isotropic: bool
    stretch: Array

    def mobility(self, scales: Array) -> Mobility:
        return Mobility(scales, self.girth)

    @cached_property
    def girth(self) -> float:
        """About the squared radius of a round cell."""
        return float(2 * self.steps.middle[:, 1].var()) + 1e-12

    def field(self, at: SurfaceParameters) -> Array:
        return _field(self.basis, at)

    @cached_property
    def basis(self) -> BicubicBasis:
        return self.lattice.basis(self.steps.middle)

    @cached_property
    def spline_means(self) -> Array:
        return self.basis.matrix(self.basis.weights[0]).mean(axis=0)

    @property
    def _per_cell(self) -> int:
        """Nodes along a cell's side. The more the places count, the finer their integral."""
        return int(np.clip(np.sqrt(self.weight * len(self.steps)) / 8, 8, 13))

    @cached_property
    def nodes(self) -> Array:
        return self.lattice.nodes(self._per_cell).reshape(-1, 2)

    @cached_property
    def node_basis(self) -> BicubicBasis:
        return self.lattice.basis(self.nodes)

    @cached_property
    def node_of_step(self) -> Array:
        shape = self._per_cell * np.array(self.lattice.cells)
        place = (self.steps.middle - self.lattice.corner) * self._per_cell / self.lattice.spacing
        return np.ravel_multi_index(tuple(place.astype(int).T), shape, mode="clip")

    @cached_property
    def _seen(self) -> Array:
        seen = np.bincount(self.node_of_step, minlength=len(self.nodes)) > 0
        return seen.reshape(self._per_cell * np.array(self.lattice.cells))

    @cached_property
    def _empty(self) -> Array:
        return np.flatnonzero(~ndimage.binary_closing(self._seen, iterations=2) & ~self._seen)

    @cached_property
    def track_of_stretch(self) -> Array:
        return self.steps.track[self._firsts]

    @cached_property
    def _firsts(self) -> Array:
        return np.flatnonzero(np.diff(self.stretch, prepend=-1))

    @cached_property
    def _by_track(self) -> sparse.csr_array:
        return summing(self.track_of_stretch)

    @cached_property
    def _by_piece(self) -> sparse.csr_array:
        """Adds up the stretches that begin within one piece of a track."""
        return summing(self.steps.piece[self._firsts])

    @cached_property
    def _by_stretch(self) -> sparse.csr_array:
        return summing(self.stretch)

    @cached_property
    def _monomials(self) -> tuple[Array, Array]:
        """Terms of the coverage, at the steps and at the nodes, by rising degree."""
        places, reach = self.steps.middle, 2 * self.steps.middle.std(axis=0)
        # Away from the spots the coverage stays level, or it could vanish and hide new surface.
        nearest = ndimage.distance_transform_edt(~self._seen, None, False, True)
        nodes = self.nodes[np.ravel_multi_index(tuple(nearest), self._seen.shape).ravel()]
        at_steps, at_nodes = (
            np.array([x**i * y ** (degree - i) for degree in range(4) for i in range(degree + 1)])
            for x, y in ((places / reach).T, (nodes / reach).T)
        )
        return at_steps, at_nodes

    def balanced(self, at: SurfaceParameters, terms: int = 0) -> SurfaceParameters:
        """With a coverage that gives the right count, and room for so many more terms."""
        coverage = np.pad(at.coverage, (0, terms))
        coverage[0] += np.log(len(self.steps) / self.expected(at).sum())
        return replace(at, coverage=coverage)

    def expected(self, at: SurfaceParameters) -> Array:
        """The expected number of steps at each node."""
        field = _field(self.node_basis, at)
        return self._area(field, at.scales) * self._coverage(field, at)

    def value(self, at: SurfaceParameters) -> float:
        terms = self._log_terms(field := self.field(at), at.scales)
        places = np.sum(terms[-1] + self._log_detection(field, at.window)) - self.expected(at).sum()
        places += at.coverage @ self._monomials[0][: len(at.coverage)].sum(axis=1)
        moves = np.logaddexp.reduce(self._joint(terms, at.scales)[1], axis=1).sum()
        return float(moves + self.weight * places)

    def attribution(self, at: SurfaceParameters) -> Attribution:
        mobility = self.mobility(at.scales)
        moves, density = mobility.log_terms(self.field(at), self.steps, self.isotropic)
        chances = self._posterior(self._with_priors(mobility, moves, density), at.scales)
        return mobility.attribute(moves, chances, self.steps)

    def residuals(self, at: SurfaceParameters) -> Array:
        """Squared moves over their variances, along the slope and along the contour; at most 25."""
        mobility, (chances, sound) = self.mobility(at.scales), self.attribution(at)
        _, squares, variances = mobility.predict(self.field(at), self.steps, self.isotropic)
        ratios = np.sum(chances * np.minimum(squares[:, None] / variances, 25), (1, 2))
        return 1 + sound * (ratios - 1)

    def scores(self, at: SurfaceParameters) -> StepScores:
        field, count = self.field(at), len(at.scales)
        terms, slopes = derivatives(self._log_terms, field, at.scales)
        seen = derivatives(self._log_detection, field[:1], at.window)[1]
        by_coverage = np.vstack([self._monomials[0][: len(at.coverage)], seen[1:]])
        odds = self._posterior(terms, at.scales).reshape(len(terms) - 1, -1)
        moves = np.einsum("ksn,sn->kn", slopes[:, :-1], odds)
        moves = self._by_stretch @ _rows(self.basis, moves, count, 0 * by_coverage)
        slopes[0, -1] += seen[0]
        places = _rows(self.basis, slopes[:, -1], count, by_coverage)

        field = _field(self.node_basis, at)
        area, slopes = derivatives(self._area, field, at.scales)
        seen = derivatives(self._log_detection, field[:1], at.window)[1]
        by_coverage = np.vstack([self._monomials[1][: len(at.coverage)], seen[1:]])
        slopes[0] += area * seen[0]
        nodes = _rows(self.node_basis, slopes, count, area * by_coverage)
        return StepScores(moves, places, nodes, area, self._coverage(field, at), seen[0])

    def warp_scores(self, at: SurfaceParameters) -> sparse.csr_array:
        """Gradients of each move by M's splines at mirror symmetry, were it on the upper sheet."""
        field, level = np.vstack([self.field(at), np.zeros((2, len(self.steps)))]), at.level.scales
        slopes = derivatives(lambda field, _: self._log_terms(field, level), field, level[:0])[1]
        species = self.attribution(at).chances.sum(axis=1)
        upper = np.einsum("ksn,sn->kn", slopes[3:5, :-1:2], species)
        return self.basis.matrix(self.basis.pull_back(upper))

    def newton_system(
        self, at: SurfaceParameters, scores: StepScores
    ) -> tuple[Array, Array, Array]:
        """The gradient, the sum of the scores' outer products, and the curvature that it misses."""
        moves, places, nodes, area, coverage, _ = scores
        gradient = moves.sum(axis=0) + self.weight * (places.sum(axis=0) - coverage @ nodes)
        # Where no spot was seen, only the expected count resists new surface.
        voids = nodes[self._empty] * np.sqrt(coverage / area)[self._empty, None]
        if len(self.mobility(at.scales).spreads) > 1:
            moves = self._by_piece @ moves
        information = self._regularity(at) * (moves.T @ moves) + self.weight * (places.T @ places)
        return gradient, information.toarray(), self.weight * (voids.T @ voids).toarray()

    def _regularity(self, at: SurfaceParameters) -> float:
        """A wave's squared moves vary less than random ones do, so its scores understate it."""
        if self.isotropic:
            return 1.0
        squares = self.residuals(at)[0]
        return float(np.clip(2 * squares.mean() ** 2 / (squares.var() + 1e-12), 1, 4))

    def _coverage(self, field: Array, at: SurfaceParameters) -> Array:
        """At the nodes, times the chance of detection."""
        logs = at.coverage @ self._monomials[1][: len(at.coverage)]
        return np.exp(logs + self._log_detection(field, at.window))

    def _log_detection(self, field: Array, window: Array) -> Array:
        return log_detection(window, field[0] / self.girth)

    def _joint(self, terms: Array, scales: Array) -> tuple[Array, Array]:
        """Log likelihoods of (stretches, species, sheets), and of (tracks, species)."""
        species = len(self.mobility(scales).spreads)
        stretches = (self._by_stretch @ terms[:-1].T).reshape(len(self._firsts), species, -1)
        return stretches, (self._by_track @ np.logaddexp.reduce(stretches, axis=2))[self._used]

    @cached_property
    def _used(self) -> Array:
        return np.unique(self.steps.track)

    def _posterior(self, terms: Array, scales: Array) -> Array:
        stretches, tracks = self._joint(terms, scales)
        species = softmax(tracks, axis=1)[np.searchsorted(self._used, self.track_of_stretch)]
        return (species[..., None] * softmax(stretches, axis=2))[self.stretch].transpose(1, 2, 0)

    def _log_terms(self, field: Array, scales: Array) -> Array:
        """For each species and sheet the log likelihood of the move, and last that of the place."""
        mobility = self.mobility(scales)
        return self._with_priors(mobility, *mobility.log_terms(field, self.steps, self.isotropic))

    def _with_priors(self, mobility: Mobility, moves: Array, density: Array) -> Array:
        # A track picks its species once, and a stretch its sheet, by the sheets' areas there.
        moves = moves + mobility.log_shares[:, None, None] / self.steps.track_lengths
        if len(density) > 1:
            lengths = np.diff(self._by_stretch.indptr)[self.stretch]
            moves += np.log(density / density.sum(axis=0)) / lengths
        return np.vstack([moves.reshape(-1, len(self.steps)), np.log(density.mean(axis=0))])

    def _area(self, field: Array, scales: Array) -> Array:
        """The area of a sheet over each node. Extra blur lets the nodes resolve the rim."""
        (blur, sag), pixel = self.mobility(scales).rim, self.lattice.spacing / self._per_cell
        density, *_ = sheets_seen(
            field, np.tanh(scales[3]), float(np.hypot(blur, 0.7 * pixel)), sag
        )
        return (density.mean(axis=0) + STRAY_DENSITY) * pixel**2


def distant_pairs(values: Array, labels: Array) -> Array:
    """For each label, the sum of products of values that are neither the same nor adjacent.

    Adjacent steps share a spot and its noise, so they correlate for no deeper reason.
    """
    following = np.append(values[1:] * (np.diff(labels) == 0), 0)
    return np.bincount(labels, values) ** 2 - np.bincount(labels, values * (values + 2 * following))


def _field(basis: BicubicBasis, at: SurfaceParameters) -> Array:
    return np.vstack([basis(at.splines[0]), *(basis(middle)[1:] for middle in at.splines[1:])])


def _rows(basis: BicubicBasis, slopes: Array, scales: int, by_coverage: Array) -> sparse.csr_array:
    """Turn each point's derivatives by the field and the scales into those by all parameters."""
    parts = [part for part in (slopes[:3], slopes[3:-scales]) if len(part)]
    shared = np.vstack([slopes[-scales:], by_coverage]).T
    entries = np.hstack([*map(basis.pull_back, parts), shared])
    first = len(parts) * basis.size
    last = np.broadcast_to(first + np.arange(shared.shape[1], dtype=np.int32), shared.shape)
    columns = np.hstack([*(basis.columns + k * basis.size for k in range(len(parts))), last])
    starts = np.arange(0, entries.size + 1, entries.shape[1], dtype=np.int32)
    shape = (len(entries), first + shared.shape[1])
    return sparse.csr_array((entries.ravel(), columns.ravel(), starts), shape)


def derivatives(
    function: Callable[[Array, Array], Array], field: Array, scales: Array
) -> tuple[Array, Array]:
    """The values, and forward differences by each row of the field and by each scale."""
    base, nudge = function(field, scales), 1e-7
    slopes = np.empty((len(field) + len(scales), *base.shape))
    for row, unit in enumerate(nudge * np.eye(len(slopes))):
        moved = field + unit[: len(field), None] if row < len(field) else field
        np.subtract(function(moved, scales + unit[len(field) :]), base, out=slopes[row])
    slopes /= nudge
    return base, slopes
