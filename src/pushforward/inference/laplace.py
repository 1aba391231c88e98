"""Laplace approximations at the modes that have been found so far.

See Tierney and Kadane (1986), https://doi.org/10.1080/01621459.1986.10478240.
"""

import numpy as np

from pushforward.arrays import Array, batches
from pushforward.inference.bfgs import Mode, ascend, principal_axes, rescaled
from pushforward.inference.properness import require_proper
from pushforward.inference.target import Target
from pushforward.maps.bijection import log_normal
from pushforward.maps.families.mixture import Mixture, lower_factors
from pushforward.numerics.weights import log_mean, relative

# BFGS restarts with fresh axes, because curvature changes along a long ascent.
_RESTARTS, _ITERATIONS = 5, 40
# Modes within this much log mass of the heaviest show that the landscape is rugged.
_RIVAL = 25.0
# The lightest modes, which together hold less than this share, stay out of the map.
_NEGLIGIBLE = 1e-4
# Ascents are compared with only so many of the heaviest modes as they go.
LEADERS = 32
# Masses need only rank the modes, since the first round of sampling weighs them properly.
_WEIGHING_DRAWS = 100


class LaplaceMixture:
    """The modes found so far, each weighed by a few importance draws."""

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        self.target, self.rng = target, rng
        self.log_masses: dict[Mode, float] = {}

    def rivals(self) -> list[Mode]:
        """The modes that are not far lighter than the heaviest, heaviest first."""
        ranked = sorted(self.log_masses, key=self.log_masses.__getitem__, reverse=True)
        return [m for m in ranked if self.log_masses[m] >= self.log_masses[ranked[0]] - _RIVAL]

    def shares(self) -> dict[Mode, float]:
        """The modes that matter, heaviest first, with their shares of the mass."""
        modes = self.rivals()
        masses = relative(np.maximum([self.log_masses[mode] for mode in modes], -1e300))
        masses /= masses.sum()
        count = int(np.sum(masses[::-1].cumsum() > _NEGLIGIBLE))
        return dict(zip(modes[:count], masses[:count].tolist(), strict=True))

    def mixture(self) -> Mixture:
        """The Laplace approximation, in which light modes get a little more than their share."""
        shares = self.shares()
        return mixture_of([*shares], np.array([*shares.values()]) + 0.002 / len(shares))

    def start_from(self, start: Array) -> None:
        """Add the mode above a point that the user gave."""
        point, height = start[None], self.target(start[None])
        axes = rescaled(self.target, point, height, np.diag(0.01 * np.maximum(1, np.abs(start))))
        # It stands in if the budget ends the ascent.
        self.log_masses[first := Mode(start, float(height[0]), axes[0])] = -np.inf
        (optimum,), (path, levels) = self._optima(point, height, axes)
        del self.log_masses[first]
        journey = optimum.centre - start
        journey[self.target.boxed] = 0
        if journey.any():
            require_proper(self.target, first.draws(5, self.rng), journey[None] / 64)
        if not self._is_known(optimum):
            self.log_masses[optimum] = self._weigh(optimum)
        # A funnel's mode holds no mass, and some point on the way there is a better guess.
        stops = 2 ** np.arange(len(path).bit_length()) - 1
        waypoints = path[stops, 0], levels[stops, 0]
        guesses = _modes(*waypoints, rescaled(self.target, *waypoints, axes))
        masses = [self._weigh(guess) for guess in guesses]
        if max(masses) > max(self.log_masses.values()) + 2:
            self.log_masses |= {optimum: -np.inf, guesses[np.argmax(masses)]: max(masses)}

    def ascend_from(self, points: Array, heights: Array) -> None:
        """Add the modes above these points, if they are new and not far too light."""
        leaders, dim = self.rivals()[:LEADERS], self.target.dim
        axes = np.broadcast_to(leaders[0].axes, (len(points), dim, dim))
        paths, levels = ascend(
            self.target, points, heights, axes, _ITERATIONS, lambda *at: covered(leaders, *at)
        )
        order = np.argsort(-levels[-1])
        points, heights = paths[-1, order], levels[-1, order]
        # A mode can make up for its height by its width.
        new = heights > leaders[0].height - _RIVAL - 10 * dim
        new &= ~covered([*self.log_masses], points, heights)
        if not new.any():
            return
        points, heights = points[new], heights[new]
        least, distinct = self.log_masses[leaders[0]] - _RIVAL - dim, list[Mode]()
        for guess in _modes(points, heights, rescaled(self.target, points, heights, axes[0])):
            if guess.resolved and guess.log_mass > least and not _covers(distinct, guess):
                distinct.append(guess)
        if distinct:
            fields = zip(*((m.centre, m.height, m.axes) for m in distinct), strict=True)
            for mode in sorted(self._optima(*map(np.array, fields))[0], key=lambda m: -m.height):
                if mode.resolved and self._is_peak(mode) and not self._is_known(mode):
                    self.log_masses[mode] = self._weigh(mode)

    def log_weights(self, mode: Mode) -> Array:
        """Of a few draws of the mode's Gaussian, up to its volume."""
        z = self.rng.standard_normal((_WEIGHING_DRAWS, self.target.dim))
        return self.target(mode.centre + z @ mode.axes) - log_normal(z)

    def local_gaussians(self, points: Array, heights: Array) -> list[Mode]:
        """Gaussians with the density's own shape at points that need not be modes."""
        if not len(points):
            return []
        axes = principal_axes(self.target, points, heights, self.rivals()[0].axes)
        return [mode for mode in _modes(points, heights, axes) if mode.resolved]

    def _optima(
        self, points: Array, heights: Array, axes: Array
    ) -> tuple[list[Mode], tuple[Array, Array]]:
        """Ascend and measure in turns. Also returns the path and heights of the first point."""
        modes, open_ = _modes(points, heights, axes), np.arange(len(points))
        trail = points[None, :1], heights[None, :1]
        for _ in range(_RESTARTS):
            paths, levels = ascend(self.target, points, heights, axes, _ITERATIONS)
            if open_[0] == 0:
                trail = np.r_[trail[0], paths[1:, :1]], np.r_[trail[1], levels[1:, :1]]
            axes, going = principal_axes(self.target, paths[-1], levels[-1], axes), []
            for k, mode in zip(open_, _modes(paths[-1], levels[-1], axes), strict=True):
                before, modes[k] = modes[k], mode
                moved = (
                    mode.height > before.height + 0.1 or abs(mode.log_mass - before.log_mass) > 1
                )
                going.append(moved and mode.resolved)
            if not any(going):
                break
            open_, points, heights, axes = (x[going] for x in (open_, paths[-1], levels[-1], axes))
        return modes, trail

    def _is_peak(self, mode: Mode) -> bool:
        """An ascent can also stall on the way into a funnel's neck, where the slope goes on."""
        steps = np.r_[mode.axes, -mode.axes] / 2
        return bool(self.target(mode.centre + steps).max() < mode.height + 0.25)

    def _is_known(self, new: Mode) -> bool:
        """Whether it is a known mode, or on the slopes of one with no valley in between."""
        if _covers([*self.log_masses], new):
            return True
        if not (higher := [mode for mode in self.log_masses if mode.height > new.height - 1]):
            return False
        nearest = np.argsort(squared_mahalanobis(higher, new.centre[None])[0])[:2]
        offsets = np.array([higher[k].centre for k in nearest])[:, None] - new.centre
        # Uneven spacing cannot fall into step with a row of modes.
        lines = self.target(new.centre + self.rng.random((len(nearest), 16, 1)) * offsets)
        return bool((lines.min(axis=1) > new.height - 1).any())

    def _weigh(self, mode: Mode) -> float:
        return log_mean(self.log_weights(mode)) + np.linalg.slogdet(mode.axes)[1]


def squared_mahalanobis(modes: list[Mode], points: Array) -> Array:
    """(points, modes), in units of each mode's axes."""
    origin, dim = modes[0].centre, points.shape[1]
    whitening = np.array([mode.whitening for mode in modes])
    centres = np.einsum("ki,kij->kj", [mode.centre - origin for mode in modes], whitening)
    stacked, squares = whitening.transpose(0, 2, 1).reshape(-1, dim), []
    for rows in batches(len(points), max(1, 2**16 // len(stacked))):
        white = (stacked @ (points[rows] - origin).T - centres.reshape(-1, 1)).reshape(
            len(modes), dim, -1
        )
        squares.append(np.einsum("kdn,kdn->kn", white, white))
    return np.hstack(squares).T


def covered(modes: list[Mode], points: Array, heights: Array) -> Array:
    """Whether each point lies close to one of the modes, and no higher."""
    near = squared_mahalanobis(modes, points) < 2 + points.shape[1] / 2
    return (near & (heights[:, None] < [mode.height + 1 for mode in modes])).any(axis=1)


def mixture_of(modes: list[Mode], masses: Array) -> Mixture:
    factors = lower_factors(np.array([mode.axes.T for mode in modes]))
    return Mixture(masses / masses.sum(), np.array([mode.centre for mode in modes]), factors)


def _covers(modes: list[Mode], new: Mode) -> bool:
    return bool(modes and covered(modes, new.centre[None], np.array([new.height]))[0])


def _modes(points: Array, heights: Array, axes: Array) -> list[Mode]:
    return [Mode(*each) for each in zip(points, heights.tolist(), axes, strict=True)]
