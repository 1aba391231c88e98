"""A global search for modes: rounds of screened random starts, each twice as large as the last.

One ascent costs as much as hundreds of evaluations, so many candidates are screened for each.
The search ends when a round, which is as large as all before it, finds nothing that they missed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

from pushforward.arrays import Array
from pushforward.inference.bfgs import Mode
from pushforward.inference.box_scan import (
    HITS,
    MOST_POINTS,
    MOST_SCANNED,
    BoxScan,
    explained_falls,
    in_unit_box,
    points_per_hit,
    promising,
)
from pushforward.inference.laplace import LEADERS, LaplaceMixture
from pushforward.inference.log_density import BudgetSpent
from pushforward.inference.target import Target
from pushforward.inference.user_function import Overdue

# Candidates lie at these distances, in widths of a known mode.
_SHELLS = 2.0 ** np.arange(2, 11)
# A narrow mode is found only by a candidate that lands near it, so these get many.
_LIKELY = (8, 16, 32)
# The candidates of an unlikely and of a likely zone, and those that are screened at once.
_FEW, _MANY, _BLOCK = 64, 2000, 8192
# Rounds go on while they find new modes, up to this many. The last has 256,000 candidates.
_MOST_ROUNDS, _MOST_ASCENTS = 7, 400
# The place, among the zones, of the candidates that cover the bounds or the prior.
_WIDE_ZONE = 2


class ModeSearch:
    """Fills a `LaplaceMixture`.

    Attributes:
        prior: Sorted free draws of each parameter's prior, if that is known.
        unseen: The share of the mass that only the last round found, which estimates what is left.
        still_found: That share without its heaviest mode, since one late find may be chance.
        complete: Whether the search ended by its own rule, having covered the box.
    """

    def __init__(self, target: Target, rng: np.random.Generator, prior: Array | None) -> None:
        self.target, self.rng, self.prior = target, rng, prior
        self.laplace = LaplaceMixture(target, rng)
        self.unseen, self.complete, self.interrupted = 0.0, False, True
        self.rounds = self.candidates = 0
        self.still_found = 0.0
        self._scan = BoxScan(target, rng) if len(target.boxed) == target.dim else None
        # The zones go outwards, and those from the first that hung are given up.
        self._safe_zones = self._furthest = self._zones = len(_SHELLS) + 3

    @property
    def held_back(self) -> bool:
        return self._safe_zones < self._zones

    def safe_scales(self) -> Array:
        """Multiples of a mode's width at which the density has proved quick to evaluate."""
        # Normal draws go a few times further than their scale.
        return np.r_[2.0, _SHELLS[: max(0, self._safe_zones - 5)]]

    def run(self, starts: Array, check: Callable[[Mode], None], share: float) -> None:
        """Stop once this `share` of the budget is gone. `check` sees each new heaviest mode."""
        density, known = self.target.density, list[Mode]()
        density.budget.enter("Looking for the modes")
        density.budget.share = share
        with suppress(BudgetSpent):
            for start in starts:
                self.laplace.start_from(start)
            while self._safe_zones > 0:
                if (rivals := self.laplace.rivals())[0] not in known:
                    check(rivals[0])
                rugged = not set(rivals) <= set(known) and self.rounds < _MOST_ROUNDS
                searching = rugged or self.candidates < self._wanted()
                if not (searching or self._scan_size()):
                    break
                density.impatient = True
                try:
                    if searching:
                        self._round(rivals, starts)
                    else:
                        self._scan_round(rivals)
                    known = rivals
                except Overdue:
                    self._safe_zones = self._furthest - 1
                finally:
                    density.impatient = False
            self.interrupted = False
        density.budget.share, density.budget.exhausted = 1.0, None
        if self.laplace.log_masses:
            shares = self.laplace.shares()
            late = [shares[mode] for mode in shares if known and mode not in known]
            self.unseen, self.still_found = sum(late), sum(late[1:])
            if self._scan:
                thorough = self._scan.points >= self._scan.needed
            else:
                thorough = len(shares) == 1 or self.candidates >= self._needed()
            self.complete = thorough and not self.interrupted and not self.held_back

    def _needed(self) -> float:
        return HITS * points_per_hit(self.target.dim)

    def _wanted(self) -> float:
        """The wide candidates that stand in for a scan, where several modes have no box."""
        if self._scan or not self._may_scan() or len(self.laplace.shares()) == 1:
            return 0
        return min(self._needed(), MOST_POINTS[0])

    def _may_scan(self) -> bool:
        return not self.held_back and self.target.dim <= MOST_SCANNED

    def _scan_size(self) -> int:
        several = len(self.laplace.shares()) > 1
        return self._scan.wanted(several) if self._scan and self._may_scan() else 0

    def _scan_round(self, rivals: list[Mode]) -> None:
        assert self._scan is not None
        self._furthest = _WIDE_ZONE
        points = self._scan.screened(rivals[:LEADERS], self._scan_size())
        heights = self.target(points)
        if (finite := np.isfinite(heights)).any():
            self.laplace.ascend_from(points[finite], heights[finite])

    def _round(self, rivals: list[Mode], starts: Array) -> None:
        zones = list(self._candidates(rivals, starts))[: self._safe_zones]
        total = sum(count for count, _ in zones)
        ascents, chosen = min(4 * len(rivals), _MOST_ASCENTS), []
        for number, (count, draw) in enumerate(zones):
            self._furthest, most = number, 1 + int(ascents * count / total / 2)
            chosen.append(self._screened(draw, count, most, rivals))
        both = np.concatenate(chosen)
        if len(both):
            self.laplace.ascend_from(both[:, :-1], both[:, -1])
        self.rounds += 1
        self.candidates += zones[_WIDE_ZONE][0] if len(zones) > _WIDE_ZONE else 0

    def _screened(
        self, draw: Callable[[int], Array], count: int, most: int, rivals: list[Mode]
    ) -> Array:
        """Rows of point and height: the highest unexplained, the least explained, and any one."""
        kept = np.empty((0, self.target.dim + 1))
        # A Gaussian in the user's own coordinates is the better guess far from a mode.
        modes = [in_unit_box(mode, self.target.boxed) for mode in rivals]
        for done in range(0, count, _BLOCK):
            points = draw(min(_BLOCK, count - done))
            rows = np.concatenate([kept, np.column_stack([points, self.target(points)])])
            kept = self._best(rows, modes[:LEADERS], 4 * most)
        return self._best(kept, modes, most)

    def _best(self, rows: Array, modes: list[Mode], most: int) -> Array:
        if not (finite := np.isfinite(rows[:, -1])).all():
            rows = rows[finite]
        if len(rows) <= most:
            return rows
        points, peaks = rows[:, :-1], np.array([mode.height for mode in modes])
        if len(self.target.boxed):
            points = np.where(np.isfinite(self.target.limits).all(axis=1), ndtr(points), points)
        explained = explained_falls(modes, peaks, points, rows[:, -1])
        return rows[np.union1d(0, promising(rows[:, -1], explained, most))]

    def _candidates(
        self, rivals: list[Mode], starts: Array
    ) -> Iterator[tuple[int, Callable[[int], Array]]]:
        """How many candidates each zone gets, and how to draw them, from the nearest outwards."""
        centres = np.array([mode.centre for mode in rivals])
        spreads = np.array([np.linalg.norm(mode.axes, axis=0) for mode in rivals])
        budget, growth, dim = self.target.density.budget.remaining, 2**self.rounds, self.target.dim
        # In many dimensions no number of candidates lands near a narrow mode.
        many = int(max(_FEW, min(300 * dim, _MANY, _MANY * (15 / dim) ** 2, budget / 100)))
        crossed = many * growth if len(rivals) > 1 and self.rounds < _MOST_ROUNDS else 0
        wide = min(max(many * growth, self.candidates), self._wanted() - self.candidates + 1)
        wide = max(wide, many * 2 ** min(self.rounds, _MOST_ROUNDS) / 2)
        near = partial(self._near, centres, spreads)
        yield _FEW, partial(near, _SHELLS[0])
        yield _FEW, partial(self._mirrored, near)
        yield int(min(wide, budget / 2)), partial(self._wide, centres, starts)
        yield int(min(2 * crossed, budget / 4)), partial(self._crossed, centres, spreads, starts)
        for size in _SHELLS[1:]:
            yield many if size in _LIKELY else _FEW, partial(near, size)

    def _near(self, centres: Array, spreads: Array, size: float, count: int) -> Array:
        """Boxes about known modes. Modes often differ in one parameter, or in all of them alike."""
        picks, dim = self.rng.integers(len(centres), size=count), self.target.dim
        offsets, kinds = self.rng.uniform(-1, 1, (count, dim)), self.rng.random((count, 1))
        single = offsets * (self.rng.integers(dim, size=(count, 1)) == np.arange(dim))
        offsets = np.select([kinds < 0.2, kinds < 0.25], [single, offsets[:, :1]], offsets)
        return centres[picks] + size * spreads[picks] * offsets

    def _mirrored(self, near: Callable[[float, int], Array], count: int) -> Array:
        """Symmetries of sign put modes at mirror images, however narrow and far apart they are."""
        points = near(1.0, count)
        flipped = self.rng.random(points.shape) < self.rng.uniform(0, 1.5, (count, 1))
        return np.where(flipped & (self.target.sides == 0), -points, points)

    def _wide(self, centres: Array, starts: Array, count: int) -> Array:
        """Draws over the prior or the bounds. With neither, a box that holds all known modes."""
        levels = self.rng.random((count, self.target.dim))
        if self.prior is not None:
            return _interpolated(self.prior, levels)
        reach = np.maximum(2, 1.5 * np.abs(np.vstack([centres, starts])).max(axis=0))
        one_sided, boxed = self.target.sides != 0, self.target.boxed
        points = np.where(one_sided, 3, reach) * (2 * levels - 1)
        points += one_sided * centres[self.rng.integers(len(centres), size=count)]
        # Bounds leave room to spare, and in many dimensions that room is most of their volume.
        reach = np.minimum(1, self.rng.uniform(0.6, 1.2, (count, 1)))
        points[:, boxed] = ndtri(0.5 + reach * (levels[:, boxed] - 0.5))
        return points

    def _crossed(self, centres: Array, spreads: Array, starts: Array, count: int) -> Array:
        """Known modes with some parameters drawn afresh, most often those in which they differ."""
        variety = centres.std(axis=0) / np.median(spreads, axis=0)
        fresh = self._wide(centres, starts, count)
        levels = self.rng.random((count // 2, self.target.dim))
        fresh[: count // 2] = _interpolated(np.sort(centres, axis=0), levels)
        redrawn = self.rng.random(fresh.shape) < np.clip(variety / variety.max(), 0.05, 0.9)
        return np.where(redrawn, fresh, self._near(centres, spreads, 2.0, count))


def _interpolated(ordered: Array, levels: Array) -> Array:
    """Each column's quantiles at its own levels."""
    places = levels * (len(ordered) - 1)
    below = np.take_along_axis(ordered, places.astype(int), axis=0)
    above = np.take_along_axis(ordered, np.ceil(places).astype(int), axis=0)
    return below + places % 1 * (above - below)
