"""A log density in free coordinates, which range over the whole line whatever the bounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from pushforward.arrays import Array, batches
from pushforward.inference.log_density import LogDensity
from pushforward.maps.bijection import Bijection, Chain
from pushforward.maps.families.bounds import onto_bounds

# Its cube is still a finite double.
_LARGEST_PARAMETER = 1e90
# Bounds the memory that finite differences take.
_MOST_CELLS = 2**22


@dataclass(frozen=True, eq=False)
class SeamShift(Bijection, kind="inference.seam_shift"):
    """Turns each periodic column by `turns`, within its (d, 2) `limits`. Other turns are 0."""

    limits: Array
    turns: Array

    def push(self, z: Array) -> tuple[Array, Array]:
        turned, y = np.flatnonzero(self.turns), z.copy()
        low, high = self.limits[turned].T
        y[:, turned] = low + (z[:, turned] + self.turns[turned] - low) % (high - low)
        return y, np.zeros(len(z))

    def pull(self, y: Array) -> tuple[Array, Array]:
        return replace(self, turns=-self.turns).push(y)

    def given(self, known: Array, innermost: bool = True) -> "SeamShift":
        return SeamShift(self.limits[np.isnan(known)], self.turns[np.isnan(known)])


@dataclass(frozen=True)
class Target:
    """log π(u) = log p(x(u)) + log |∂x/∂u|, where `bounds` takes free u to the user's x.

    A `rotation` moves the seam of each periodic parameter to where there is least mass.
    """

    density: LogDensity
    limits: Array
    rotation: SeamShift | None = None

    @property
    def dim(self) -> int:
        return len(self.limits)

    @cached_property
    def bounds(self) -> Chain:
        return Chain((onto_bounds(self.limits), *filter(None, [self.rotation])))

    @cached_property
    def boxed(self) -> Array:
        """The parameters with two bounds."""
        return np.flatnonzero(np.isfinite(self.limits).all(axis=1))

    @cached_property
    def sides(self) -> Array:
        """1 for a parameter with only a lower bound, -1 for only an upper one, and else 0."""
        return np.isfinite(self.limits) @ [1, -1]

    def __call__(self, free: Array, failed: float = -np.inf) -> Array:
        """Log densities of points with any leading axes."""
        points, log_slopes = self._mapped(free.reshape(-1, self.dim))
        valid, values = inside(points, self.limits), np.full(len(points), -np.inf)
        values[valid] = self.density(points if valid.all() else points[valid], failed)
        values[valid] += (log_slopes @ np.ones(log_slopes.shape[1]))[valid]
        return values.reshape(free.shape[:-1])

    def at_levels(self, levels: Array) -> Array:
        """log p at (n, d) shares of the way across the bounds, without free coordinates."""
        low, high = self.limits.T
        points = low + (high - low) * levels
        points = self.rotation.push(points)[0] if self.rotation else points
        valid, values = inside(points, self.limits), np.full(len(points), -np.inf)
        values[valid] = self.density(points if valid.all() else points[valid])
        return values

    def located(self, free: Array) -> tuple[Array, Array]:
        """The user's points, and whether rounding left each inside the bounds."""
        points = self._mapped(free.reshape(-1, self.dim))[0]
        return points.reshape(free.shape), inside(points, self.limits).reshape(free.shape[:-1])

    def with_gradient(self, free: Array) -> tuple[Array, Array]:
        """Values and gradients at (n, d) points. Where there is no density the gradient is 0."""
        points, log_slopes = self._mapped(free)
        if (valid := inside(points, self.limits)).all():
            values, slopes = self.density.with_gradient(points)
        else:
            values, slopes = np.full(len(free), -np.inf), np.zeros_like(free)
            values[valid], slopes[valid] = self.density.with_gradient(points[valid])
        slopes[:, self._bounded] *= np.exp(log_slopes)
        slopes[:, self._bounded] += self.sides[self._bounded]
        slopes[:, self.boxed] -= free[:, self.boxed]
        slopes[~np.isfinite(values + slopes.sum(axis=1))] = 0
        return values + log_slopes.sum(axis=1), slopes

    def turned_from(self, free: Array, periodic: Array) -> "Target":
        """The target whose seams lie in the widest gaps between these points."""
        points, turns = self.located(free)[0], np.zeros(self.dim)
        for k in np.flatnonzero(periodic):
            low, high = self.limits[k]
            ordered = np.sort(points[:, k])
            gaps = np.diff(ordered, append=ordered[0] + high - low)
            turns[k] = ordered[gaps.argmax()] + gaps.max() / 2 - low
        return replace(self, rotation=SeamShift(self.limits, turns))

    @cached_property
    def _bounded(self) -> Array:
        return np.r_[self.boxed, np.flatnonzero(self.sides)]

    def _mapped(self, free: Array) -> tuple[Array, Array]:
        """`bounds.push` for all columns at once, with the log slopes of the bounded ones."""
        points, sided = free.copy(), self._bounded[len(self.boxed) :]
        z, (low, high) = free[:, self.boxed], self.limits[self.boxed].T
        inset = (high - low) * ndtr(-np.abs(z))
        points[:, self.boxed] = np.where(z < 0, low + inset, high - inset)
        side = self.sides[sided]
        logs = side * free[:, sided]
        points[:, sided] = self.limits[sided, (1 - side) // 2] + side * np.exp(logs)
        log_slopes = np.hstack([np.log((high - low) / np.sqrt(2 * np.pi)) - z * z / 2, logs])
        return self.rotation.push(points)[0] if self.rotation else points, log_slopes


def inside(points: Array, limits: Any) -> Array:
    """Whether each point lies strictly within the (d, 2) limits, and is of a workable size."""
    low, high = np.clip(limits, -_LARGEST_PARAMETER, _LARGEST_PARAMETER).T
    within = (low < points) & (points < high)
    return np.ones(len(points), bool) if within.all() else within.all(axis=1)


def differences(
    function: Callable[[Array], Array], points: Array, values: Array, steps: Array, sides: int = 2
) -> Array:
    """Central or forward differences. They are one-sided beside a place that is not finite."""
    signs, dim = np.array([1.0, -1.0])[:sides, None, None], points.shape[1]
    steps, parts = np.maximum(steps, 1e-13 * np.abs(points)), []
    for rows in batches(len(points), max(1, _MOST_CELLS // dim**2)):
        moved = np.tile(points[rows, None], (sides, 1, dim, 1))
        moved[..., range(dim), range(dim)] += signs * steps[rows]
        slopes = (function(moved) - values[rows, None]) / (signs * steps[rows])
        usable = np.isfinite(slopes)
        parts.append(np.where(usable, slopes, 0).sum(axis=0) / np.maximum(usable.sum(axis=0), 1))
    return np.concatenate(parts)
