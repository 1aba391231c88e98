"""The core that every invertible map stands on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pushforward.arrays import Array
from pushforward.stored import Stored


class Bijection(Stored, ABC):
    """An invertible map from reference points (n, d) to data points (n, d).

    Each direction returns the mapped points and its own log |det Jacobian|, of shape (n,).
    The other methods follow from these two; a family overrides them where it has a shortcut.
    """

    @abstractmethod
    def push(self, z: Array) -> tuple[Array, Array]:
        """Reference to data."""

    @abstractmethod
    def pull(self, y: Array) -> tuple[Array, Array]:
        """Data to reference."""

    def log_density(self, y: Array) -> Array:
        """The log density of the standard normal, pushed through this map."""
        z, log_det = self.pull(y)
        return log_normal(z) + log_det

    def carried(self, inner: "Bijection", y: Array) -> Array:
        """The log density of the map `inner`, pushed through this one."""
        x, log_det = self.pull(y)
        return inner.log_density(x) + log_det

    def draw(self, z: Array, rng: np.random.Generator, scored: bool) -> tuple[Array, Array]:
        """Samples from standard normal draws, with log densities that hold if `scored`."""
        y, log_det = self.push(z)
        return y, log_normal(z) - log_det

    def scores(self, y: Array, rng: np.random.Generator) -> Array:
        """Data to reference. A value with mass gets a random point of all that map to it."""
        return self.pull(y)[0]

    def for_rows(self, rows: Array) -> "Bijection":
        """The map of some of the points. Only one with a context for each point differs."""
        return self

    def given(self, known: Array, innermost: bool = True) -> "Bijection | None":
        """The exact conditional map of the columns that are NaN in `known`, if there is one.

        Unless the map is `innermost`, the known columns must pull back without the others.
        """
        return None


@dataclass(frozen=True, eq=False)
class Chain(Bijection, kind="maps.chain"):
    """A composition, listed from the reference to the data."""

    parts: tuple[Bijection, ...]

    def push(self, z: Array) -> tuple[Array, Array]:
        return _through((part.push for part in self.parts), z)

    def pull(self, y: Array) -> tuple[Array, Array]:
        return _through((part.pull for part in reversed(self.parts)), y)

    def log_density(self, y: Array) -> Array:
        *inner, last = self.parts
        return last.carried(Chain(tuple(inner)), y) if inner else last.log_density(y)

    def draw(self, z: Array, rng: np.random.Generator, scored: bool) -> tuple[Array, Array]:
        inner, log_density = self.parts[0].draw(z, rng, scored)
        y, log_det = Chain(self.parts[1:]).push(inner)
        return y, log_density - log_det

    def scores(self, y: Array, rng: np.random.Generator) -> Array:
        return self.parts[0].scores(Chain(self.parts[1:]).pull(y)[0], rng)

    def for_rows(self, rows: Array) -> "Chain":
        return Chain(tuple(part.for_rows(rows) for part in self.parts))


def layers(*bijections: Bijection) -> tuple[Bijection, ...]:
    """The maps in order, with nested chains unpacked."""
    nested = (layers(*each.parts) if isinstance(each, Chain) else (each,) for each in bijections)
    return tuple(part for parts in nested for part in parts)


def log_normal(z: Array) -> Array:
    """The standard normal's log density at each row."""
    return -0.5 * (np.einsum("ij,ij->i", z, z) + z.shape[1] * np.log(2 * np.pi))


def _through(
    steps: Iterable[Callable[[Array], tuple[Array, Array]]], points: Array
) -> tuple[Array, Array]:
    total = np.zeros(len(points))
    for step in steps:
        points, log_det = step(points)
        total += log_det
    return points, total
