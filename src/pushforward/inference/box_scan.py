"""A scan of the bounds for a narrow mode that the tails of wider ones hide.

Such a mode leaves no trace, to the last digit, outside a ball about it. Ascents and tempering gain
nothing there, so the only way is to screen enough points for one to land inside.
"""

import numpy as np
from scipy.special import gammaln, ndtr, ndtri, softmax

from pushforward.arrays import Array
from pushforward.inference.bfgs import Mode
from pushforward.inference.laplace import squared_mahalanobis
from pushforward.inference.target import Target

# A mode five times narrower than its neighbours stands out within about this share of the box.
_HIDDEN_RADIUS = 0.13
# Hits on that ball that rule it out. Between normal tails it shrinks as it nears a wider mode.
HITS, _HITS_IF_NORMAL = 3, 20
# The most points: as a rule, with either several modes or normal tails, and with both. Where the
# density levels off sooner than a normal, a basin is either wide or too small for any scan.
MOST_POINTS = 60_000, 2_000_000, 30_000_000
# Tails are normal if the typical point has fallen by what the modes predict, within this share.
_NORMAL_TAILS = 0.1
# With more parameters the ball is too small for any number of points.
MOST_SCANNED = 12
# Points are pulled towards a mode by up to this share, since the balls there are the smallest.
_MOST_PULL = 0.7
# A ball shrinks with its distance from a mode. So this share of the points is pulled further,
# evenly on a log scale, until this share of the distance is left.
_CLOSE_SHARE, _CLOSEST = 0.15, 0.05
# A point is unexplained if it has fallen by less than this share of what known modes predict.
_UNEXPLAINED = 0.8
# Points are screened in blocks that fit the cache, and a round's best few get an ascent.
_BLOCK, _KEPT = 4096, 8
# The scan is the least likely part of a fit to pay, so it gets no more of a budget than this.
_BUDGET_SHARE = 0.25


def points_per_hit(dim: int) -> float:
    """The volume of the box over that of the ball."""
    return np.exp(gammaln(dim / 2 + 1) - dim / 2 * np.log(np.pi * _HIDDEN_RADIUS**2))


class BoxScan:
    """For a target whose parameters all have two bounds. It works in the unit box."""

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.rng, self.points, self.normal = target, rng, 0, False

    @property
    def needed(self) -> float:
        return points_per_hit(self.target.dim) * (_HITS_IF_NORMAL if self.normal else HITS)

    def wanted(self, several: bool) -> int:
        """The size of the next round, which is as large as all before it. 0 ends the scan."""
        allowed = _BUDGET_SHARE * self.target.density.budget.most
        total = min(self.needed, MOST_POINTS[several + self.normal], allowed)
        return int(np.ceil(np.clip(total - self.points, 0, max(self.points, _BLOCK))))

    def screened(self, modes: list[Mode], count: int) -> Array:
        """The most promising of `count` fresh points, in free coordinates."""
        modes = [in_unit_box(mode, self.target.boxed) for mode in modes]
        centres = np.array([mode.centre for mode in modes])
        peaks, kept = self.target.at_levels(centres), []
        chances = softmax([mode.log_mass - mode.height for mode in modes])
        for done in range(0, count, _BLOCK):
            points = self._drawn(centres, chances, min(_BLOCK, count - done))
            heights = self.target.at_levels(points)
            explained = explained_falls(modes, peaks, points, heights)
            if not done:
                self.normal = bool(np.median(np.abs(explained - 1)) < _NORMAL_TAILS)
            rows = promising(heights, explained, _KEPT)
            kept.append(np.column_stack([heights[rows], explained[rows], points[rows]]))
        self.points += count
        rows = np.concatenate(kept)
        return ndtri(rows[promising(rows[:, 0], rows[:, 1], _KEPT), 2:])

    def _drawn(self, centres: Array, chances: Array, count: int) -> Array:
        points = self.rng.random((count, self.target.dim))
        pulls = self.rng.triangular(0, 0, _MOST_PULL, (count, 1))
        close = self.rng.random(count) < _CLOSE_SHARE
        left = self.rng.uniform(np.log(_CLOSEST), np.log(1 - _MOST_PULL), close.sum())
        pulls[close, 0] = 1 - np.exp(left)
        points *= 1 - pulls
        return points + pulls * centres.repeat(self.rng.multinomial(count, chances), axis=0)


def explained_falls(modes: list[Mode], peaks: Array, points: Array, heights: Array) -> Array:
    """Each point's fall from the top, as a share of what the modes' Gaussians predict."""
    top, expected = peaks.max() + points.shape[1], peaks - squared_mahalanobis(modes, points) / 2
    return (top - heights) / (top - expected.max(axis=1))


def promising(heights: Array, explained: Array, most: int) -> Array:
    """The rows that are highest among the unexplained, and those that are least explained."""
    if len(heights) <= most:
        return np.arange(len(heights))
    ranks = [np.where(explained < _UNEXPLAINED, -heights, np.inf), explained]
    return np.unique(np.argpartition(ranks, most)[:, :most])


def in_unit_box(mode: Mode, boxed: Array) -> Mode:
    if not len(boxed):
        return mode
    centre, slopes = mode.centre.copy(), np.ones(len(mode.centre))
    centre[boxed] = ndtr(centre[boxed])
    slopes[boxed] = np.exp(-(mode.centre[boxed] ** 2) / 2) / np.sqrt(2 * np.pi)
    return Mode(centre, mode.height, mode.axes * slopes)
