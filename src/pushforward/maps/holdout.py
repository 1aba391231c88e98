"""The split into training and held-out rows that every family is given, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pushforward.arrays import Array
from pushforward.maps.bijection import Bijection
from pushforward.numerics.weights import effective_weights, priority_sample

# Past these, the error of the fit, and of its held-out score, is too small to matter.
_MOST_ROWS, _MOST_CELLS, _MOST_HELD_OUT = 250_000, 2_500_000, 10_000
# In nats: the fifth that is held out, and the breadth of a density that would catch outliers.
_SPARE_NATS = 4
# A loss beyond this many nats a row, and this many in all, is never called a tie.
_TIE, _TIE_ROWS = 0.002, 5


@dataclass(frozen=True)
class Split:
    """Shuffled rows, of which the first `cut` are held out. Parts are (values, weights).

    If blanks were filled in, `completions` may hold (n, count, d) ways to do so.
    """

    values: Array
    weights: Array
    cut: int
    completions: Array | None = None

    @classmethod
    def of(
        cls, values: Array, weights: Array, rng: np.random.Generator, whole: bool = False
    ) -> "Split":
        """Unless the `whole` is asked for, it is already `capped`."""
        most = len(weights) if whole else _most_rows(values.shape[1])
        rows, weights = priority_sample(weights, most, rng)
        return cls(values[rows], weights, min(len(rows) // 5, _MOST_HELD_OUT))

    def capped(self, rng: np.random.Generator) -> "Split":
        """With no more rows than any family but a flow can gain from."""
        return self.thinned(_most_rows(self.dim) - self.cut, rng)

    def thinned(self, most: int, rng: np.random.Generator) -> "Split":
        """The same held-out rows, and at `most` so many others."""
        if len(self.values) - self.cut <= most:
            return self
        rows, weights = priority_sample(self.weights[self.cut :], most, rng)
        kept = np.r_[: self.cut, self.cut + rows]
        return Split(self.values[kept], np.r_[self.held_out[1], weights], self.cut)

    def smaller(self, most: int, rng: np.random.Generator) -> "Split":
        """As `thinned`, but with no more than a fifth held out."""
        few, cut = self.thinned(most, rng), min(self.cut, most // 4)
        kept = np.r_[:cut, self.cut : len(few.values)]
        return few if cut == self.cut else Split(few.values[kept], few.weights[kept], cut)

    @property
    def dim(self) -> int:
        return self.values.shape[1]

    @property
    def everything(self) -> tuple[Array, Array]:
        return self.values, self.weights

    @property
    def training(self) -> tuple[Array, Array]:
        return self._part(slice(self.cut, None))

    @property
    def held_out(self) -> tuple[Array, Array]:
        return self._part(slice(self.cut))

    def folds(self, count: int) -> list["Split"]:
        """This split, and others that hold out the rows that come next."""
        turns = (np.roll(np.arange(len(self.values)), -k * self.cut) for k in range(1, count))
        return [self, *(Split(self.values[rows], self.weights[rows], self.cut) for rows in turns)]

    def _part(self, rows: slice) -> tuple[Array, Array]:
        return self.values[rows], effective_weights(self.weights[rows])


@dataclass(frozen=True)
class FittedMap:
    """A method's result.

    Attributes:
        bijection: The map to use.
        trial: The same model without the held-out rows, by which it is judged.
        summary: What was chosen.
        candidates: The held-out mean log density of each model that was tried.
        curve: The mean log density as the optimiser went.
        cut: If it is a flow, which trains on all other rows, how many it held out.
    """

    bijection: Bijection
    trial: Bijection
    summary: dict[str, Any]
    candidates: dict[str, float] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    cut: int = 0


def _most_rows(dim: int) -> int:
    return min(_MOST_ROWS, max(_MOST_CELLS // dim, 25_000))


def simplest_of_best(results: Array, weights: Array, sizes: Sequence[int]) -> tuple[int, Array]:
    """The smallest model within a standard error of the best, and each model's mean result.

    `results` are (models, rows) held-out log densities. A model can always spare 1/n of its mass
    for outliers, so no row counts against it by much more than log n. One outlier cannot decide.
    """
    shares = weights / weights.sum()
    results = np.fmax(results, -1e100)
    results = np.maximum(results, results.max(axis=0) - np.log(weights.sum() + 1) - _SPARE_NATS)
    gaps = results[(results @ shares).argmax()] - results
    means = gaps @ shares
    errors = np.linalg.norm((gaps - means[:, None]) * shares, axis=1)
    tied = np.flatnonzero(means <= np.minimum(errors, _TIE + _TIE_ROWS / len(shares)))
    return min(tied.tolist(), key=sizes.__getitem__, default=0), results @ shares
