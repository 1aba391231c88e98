"""Takes a surface from the population, or from least squares, down to the noise, and judges it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pushforward.arrays import Array, rms
from pushforward.numerics.bsplines import Spline, grid_of
from pushforward.progress import announce
from pushforward.reconstruction.base import Base
from pushforward.reconstruction.goodness_of_fit import two_sample_divergence
from pushforward.reconstruction.least_squares.anchoring import forwards, oriented, support_box
from pushforward.reconstruction.least_squares.refinement import axes_over
from pushforward.reconstruction.least_squares.residuals import JUDGED_ROWS
from pushforward.reconstruction.least_squares.variable_projection import Fit
from pushforward.reconstruction.sheet import Sheet
from pushforward.reconstruction.starts.evolutionary.annealing import Components
from pushforward.reconstruction.starts.evolutionary.ascent import climb
from pushforward.reconstruction.starts.evolutionary.cells import Square
from pushforward.reconstruction.starts.evolutionary.gaussian_process import (
    Basis,
    Surface,
    likeliest_scales,
)
from pushforward.reconstruction.starts.evolutionary.likelihood import CellLikelihood
from pushforward.reconstruction.starts.evolutionary.population import Population, difference
from pushforward.reconstruction.starts.patches import find_patches, guess_shifts


@dataclass(frozen=True)
class _Stage:
    """One resolution of the likelihood.

    Attributes:
        cells: The cells per kernel length.
        most_mismatch: The most that later stages can be hoped to mend, in standard errors.
        most_bend: Noise is added until the cells bend by no more than this share of it.
        effort: The work of a climb, relative to one in a population.
    """

    blur: float
    rows: int
    cells: float
    most_mismatch: float = np.inf
    most_bend: float = np.inf
    effort: float = 1.0


_SEARCHING = _Stage(0.35, 700, 3), _Stage(0.15, 1500, 4.5)
_MENDING = _Stage(0.3, 2000, 5), _Stage(0.1, 4000, 7)
_SHARPENING = (
    _Stage(0.17, 3500, 7, 30, effort=4),
    _Stage(0.06, 4000, 8, 12, effort=7),
    _Stage(0, 10_000, 13, 8, 0.6, 18),
)
_FINAL = _Stage(0, 10_000, 23, most_bend=0.2)
# Each population has its own kernel length, and as many modes as that needs.
_POPULATIONS = ((0.31, 60), (0.25, 80), (0.33, 56), (0.25, 80))
_FOUNDERS, _GENERATION, _MOST_GENERATIONS, _PATIENCE = 12, 15, 10, 4
# With fewer rows, wrong surfaces pass every check as well.
_LEAST_ROWS, _LEAST_REFINED_ROWS = 800, 300
# The search is slow with more than these, and then layers seldom overlap.
_MOST_CHANNELS, _MOST_VALUES = 3, 128
_MOST_MENDINGS, _SETTLING = 2, 6
# The search gives up after this effort, which takes about forty seconds, or after a multiple of it
# once a surface has come near, and that multiple again once one has all but passed. A count, unlike
# a clock, gives one answer whatever the load.
_EFFORT, _PERSISTENCE = 500, 2
# The cells that matter to a sharp row, under a flat base and little noise.
_USUAL_TERMS = 25
# Cells are made coarser for more noise than this, which hides their bends.
_FINE_NOISE = 0.012
_MOST_MODES, _AMPLITUDE = 160, 2.0
# As a fraction of the spread. No affordable cells resolve less, so quieter rows are given as much.
_LEAST_NOISE = 0.008


@dataclass
class SurfaceSearch:
    """Fits standardised, shuffled bursts.

    Attributes:
        failed: Surfaces that the search need not sharpen again.
        nearest: Of the surfaces that were sharpened in vain, the least mismatch and its surface.
        effort: The work done so far, in climbs of one member of a population.
    """

    bursts: Array
    base: Base
    rng: np.random.Generator
    failed: list[Surface] = field(default_factory=list)
    nearest: tuple[float, Surface | None] = (_SHARPENING[0].most_mismatch, None)
    effort: float = 0.0

    @cached_property
    def square(self) -> Square:
        return Square.of(self.base, len(self.bursts))

    @cached_property
    def distinct(self) -> Array:
        """The bursts that enter the likelihood. Copies of a row would pass for evidence."""
        some = self.bursts[: _SHARPENING[-1].rows]
        return some[np.sort(np.unique(some, axis=0, return_index=True)[1])]

    @cached_property
    def inliers(self) -> Array:
        """Some bursts that are surely no outliers. A few of those would swamp a thin direction."""
        bursts = self.distinct[:10_000]
        points, kept = bursts.reshape(len(bursts), -1), np.ones(len(bursts), bool)
        for _ in range(5):
            offsets = points - points[kept].mean(axis=0)
            covariance = np.cov(points[kept], rowvar=False) + 1e-5 * np.eye(points.shape[1])
            squares = np.sum(offsets @ np.linalg.inv(covariance) * offsets, axis=1)
            kept = squares < 3 * np.quantile(squares, 0.95)
        return bursts[kept]

    @property
    def applies(self) -> bool:
        return self._affordable and len(self.distinct) >= _LEAST_ROWS

    @property
    def roughest(self) -> Fit | None:
        """The surface that came nearest to passing, if any came near."""
        return self._finished(self.nearest[1]) if self.nearest[1] else None

    @property
    def _spent(self) -> bool:
        mismatch, surface = self.nearest
        very_near = mismatch < _SHARPENING[-1].most_mismatch
        return self.effort > _EFFORT * _PERSISTENCE ** ((surface is not None) + int(very_near))

    @property
    def _affordable(self) -> bool:
        return self.bursts.shape[2] <= _MOST_CHANNELS and self.bursts[0].size <= _MOST_VALUES

    def mended(self, fit: Fit) -> Fit | None:
        """The likeliest surface near a fit in the base's coordinates."""
        if len(self.distinct) < _LEAST_REFINED_ROWS or not self._affordable:
            return None
        announce("Integrating over the states")
        shifts = fit.sheet.shifts / self.square.widths[0]
        basis = Basis.over(shifts, np.array([0.27, 0.27, _AMPLITUDE]), _MOST_MODES)
        values = fit.sheet.spline(self.square.to_states(grid_of(basis.nodes)))
        weights = basis.weights_of(values.T.reshape(-1, *map(len, basis.nodes)), 1e-3)
        surface = Surface(basis, weights, shifts, fit.noise)
        return self._mended(surface, _SHARPENING[1:], _MOST_MENDINGS)

    def surfaces(self) -> Iterator[Fit]:
        """The outcome of each population in turn, while the rows can tell right from wrong."""
        if not self.applies:
            return
        noise = find_patches(self.inliers, 2)[1]
        # Under the prior, readings one kernel length apart differ by about one spread.
        shifts = 0.8 * rms(self.inliers[:, -1] - self.inliers[:, 0]) * guess_shifts(self.inliers)
        for number, (length, modes) in enumerate(_POPULATIONS):
            if self._spent:
                return
            announce(f"Searching among overlapping surfaces (round {number + 1})")
            basis = Basis.over(1.4 * length * shifts, np.array([length, length, _AMPLITUDE]), modes)
            blank = Surface(basis, np.zeros((len(noise), basis.size)), length * shifts, noise)
            if found := self._evolved(self._population(blank, _SEARCHING)):
                yield found

    def _evolved(self, population: Population) -> Fit | None:
        population.found(_FOUNDERS)
        self.effort += _FOUNDERS
        records = [-np.inf] * _PATIENCE
        # Much noise or few rows let wrong surfaces pass the tests, so the search must first settle.
        weak = (
            population.blank.noise.min() > 2 * _FINE_NOISE
            or len(self.distinct) < _SHARPENING[0].rows
        )
        for generation in range(1, _MOST_GENERATIONS + 1):
            population.breed(_GENERATION)
            self.effort += _GENERATION
            value, best = population.members[0]
            ripe = generation >= _SETTLING or not weak
            if ripe and all(difference(best, other) > 0.15 for other in self.failed):
                if found := self._mended(best, _SHARPENING, _MOST_MENDINGS):
                    return found
                self.failed.append(best)
            if ripe and (self._spent or value < records[-_PATIENCE] + 10):
                break
            records.append(value)
        return None

    def _mended(self, start: Surface, stages: tuple[_Stage, ...], tries: int) -> Fit | None:
        """Sharpen a surface. While a flaw remains, breed from it under light blur."""
        if not (surface := self._sharpened(start, stages)):
            return None
        flaw = _flaw(surface, self._likelihood(surface, _SHARPENING[-1]))
        # The more rows, the more of the cells' own roughness they see.
        if flaw < np.interp(len(self.distinct), [0, _SHARPENING[-1].rows], [4, 8]):
            return self._finished(self._polished(surface))
        if not tries or self._spent:
            return None
        population = self._population(surface, _MENDING)
        population.offer(surface)
        population.breed(_GENERATION // 2)
        self.effort += 2 * _GENERATION
        return self._mended(population.members[0][1], _SHARPENING[1:], tries - 1)

    def _sharpened(self, surface: Surface, stages: tuple[_Stage, ...]) -> Surface | None:
        likelihood = self._likelihood(surface, _SEARCHING[-1])
        at = likelihood(surface)
        for stage in stages:
            scales = likeliest_scales(surface, likelihood.curvature(at)[0], likelihood.stiffness)
            surface = surface.in_basis(Basis.over(1.05 * surface.shifts, scales, _MOST_MODES))
            likelihood = self._likelihood(surface, stage)
            surface = (at := climb(likelihood, surface, 20, 0.3)).surface
            terms = getattr(at.densities, "nnz", 0) / len(likelihood.products)
            self.effort += stage.effort * max(terms / _USUAL_TERMS, 1)
            mismatch = self._mismatch(surface)
            if stage.blur < _SHARPENING[0].blur and mismatch < self.nearest[0]:
                self.nearest = mismatch, surface
            if mismatch > stage.most_mismatch:
                return None
        return surface

    def _polished(self, surface: Surface) -> Surface:
        """On cells so fine that their bends no longer bias the spacing of the streamlines."""
        floor = self._floor(surface, _FINAL)
        # Coarser cells give nearly the same curvature, in a fraction of the time and memory.
        rough = self._likelihood(surface, replace(_FINAL, cells=_SHARPENING[-1].cells), floor)
        likelihood = self._likelihood(surface, _FINAL, floor)
        return climb(
            likelihood, surface, 20, 0.1, curvature=rough.curvature(rough(surface))
        ).surface

    def _finished(self, surface: Surface) -> Fit:
        fit = forwards(self._placed(surface, self.distinct[:JUDGED_ROWS]), self.base)
        return oriented(fit, self.base) if self.base.symmetric(1) else fit

    def _mismatch(self, surface: Surface) -> float:
        """By how many standard errors the rows differ from bursts simulated from the surface."""
        fit = self._placed(surface, self.distinct[:JUDGED_ROWS])
        sheet = replace(fit.sheet, noise=np.maximum(fit.noise, _LEAST_NOISE))
        observed = sheet.flatten(fit.bursts[fit.inliers])
        raised = np.tile(np.sqrt(1 - (fit.noise / sheet.noise) ** 2), len(sheet.shifts))
        observed += raised * self.rng.standard_normal(observed.shape)
        simulated = sheet.flatten(sheet(self.base.even_states(3 * len(observed), self.rng)))
        size, error = two_sample_divergence(
            observed, simulated + self.rng.standard_normal(simulated.shape)
        )
        return size / error

    def _population(self, model: Surface, stages: tuple[_Stage, _Stage]) -> Population:
        coarse, fine = (self._likelihood(model, stage) for stage in stages)
        return Population(coarse, fine, model, self.rng)

    def _likelihood(self, surface: Surface, stage: _Stage, floor: float = 0) -> CellLikelihood:
        cells = min(stage.cells, max(stage.cells * np.sqrt(_FINE_NOISE / surface.noise.min()), 7))
        along, across = (
            self.square.cells(axis, 3 + int(cells / length))
            for axis, length in enumerate(surface.basis.scales[:2].clip(0.2, 0.45))
        )
        floor = floor or self._floor(surface, stage)
        rows = Components.of(
            self.distinct[: stage.rows], self.inliers, surface.noise, floor, stage.blur, self.rng
        )
        # A stretched map is smoother, and only sharp edges resist the prior's full pull on that.
        loose = rows.sharp and not self.base.flat
        return CellLikelihood(rows, (along, across), 0.1 if loose else 1.0)

    def _floor(self, surface: Surface, stage: _Stage) -> float:
        """The least noise under which the cells are as good as flat. Bent ones bias the warp."""
        floor = _LEAST_NOISE
        for _ in range(3 if stage.most_bend < np.inf else 0):
            bend = self._likelihood(surface, replace(stage, rows=2), floor)(surface).bend
            if bend < 1.1 * stage.most_bend:
                break
            floor = max(floor, surface.noise.min()) * (bend / stage.most_bend) ** 1.15
        return floor

    def _placed(self, surface: Surface, bursts: Array) -> Fit:
        """The surface as a sheet in the base's coordinates, with these rows on it."""
        square, shifts = self.square, surface.shifts * self.square.widths[0]
        box = support_box(square.to_states(grid_of([np.linspace(0, 1, 9)] * 2)), self.base)
        sizes = 5 + 3 * np.array([1 + surface.shifts.max(), 1]) / surface.basis.scales[:2]
        axes = axes_over(box, shifts, sizes, False)
        spline = Spline.through(lambda x: surface(square.from_states(x)), axes)
        sheet = Sheet(spline, shifts, surface.noise, box)
        log_prior = None if self.base.flat else self.base.log_prob
        return Fit(sheet, bursts, *sheet.locate(bursts, log_prior=log_prior))


def _flaw(surface: Surface, likelihood: CellLikelihood) -> float:
    """By how many standard deviations the rows ask for finer detail (Rao's score test).

    A piece that is joined wrongly strains against its neighbours, however small it is.
    """
    basis = Basis.over(
        surface.shifts, surface.basis.scales * [0.6, 0.6, 1], 5 * surface.basis.size // 2
    )
    gains, freedoms = [], []
    for at in map(likelihood, (surface, surface.in_basis(basis, 1e-5))):
        gradient, covariance = likelihood.gradient(at), np.linalg.inv(likelihood.curvature(at)[0])
        gains.append(gradient @ covariance @ gradient)
        freedoms.append(len(covariance) - likelihood.stiffness * np.trace(covariance))
    freedom = max(freedoms[1] - freedoms[0], 10)
    return float((gains[1] - gains[0] - freedom) / np.sqrt(2 * freedom))
