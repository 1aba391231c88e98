"""Draws moved far along a map's leads, which go ahead of the chains.

Chains cannot enter a neck, or the end of a bend, that the map does not follow. Outposts show the
map the way there during warm-up, and show afterwards whether the chains have stopped short.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.inference.sparse_map import pushed
from pushforward.maps.bijection import Chain, log_normal

# In standard deviations along a lead. Nearer places have draws, and further ones no mass.
_DISTANCES = 1.5, 4.0
# An outpost has left the ridge if its gradient shows this squared error, or its weight does, as it
# must where the map is far too narrow. It then takes secant steps back.
_ASTRAY, _SECANT_STEPS = 25.0, 8
# With this squared error for each parameter, an outpost would mislead the fit.
_ABSURD = 20.0
# No one outpost counts for more mass than this, so that a chance weight proves nothing.
_MOST_MASS = 3e-4


class State(NamedTuple):
    """Free points, with the log density and its gradient at each."""

    points: Array
    heights: Array
    slopes: Array

    @classmethod
    def joined(cls, states: list["State"]) -> "State":
        return cls(*map(np.concatenate, zip(*states, strict=True)))

    def rows(self, which: Array) -> "State":
        return State(*(each[which] for each in self))


class Outposts:
    """Each is compared with the draw that it came from, so what the map gets wrong in both cancels.

    Attributes:
        usable: Those that the map may be fitted to.
        poorly_mapped: The mass on which the map is clearly worse than it is at the draws.
        lost: Whether the map missed each by many widths.
    """

    def __init__(
        self,
        bijection: Chain,
        leads: Array,
        draws: State,
        evaluate: Callable[[Array], State],
        rng: np.random.Generator,
    ) -> None:
        self.bijection, self.leads, (count, dim) = bijection, leads, draws.points.shape
        self.sides = rng.integers(2 * len(leads), size=count)
        self.distances: Array = np.asarray(rng.uniform(*_DISTANCES, size=count))
        outwards, origins = np.r_[leads, -leads][self.sides], bijection.pull(draws.points)[0]
        z = origins + (self.distances - (origins * outwards).sum(axis=1))[:, None] * outwards
        state, usual = evaluate(bijection.push(z)[0]), self._errors(origins, draws)
        errors, stretch = self._errors(z, state), 2 * len(leads) * np.ptp(_DISTANCES) / count
        masses = np.exp(log_normal(self.distances[:, None])) * stretch
        alive, lost = np.isfinite(state.heights), _squares(errors - usual) > _ASTRAY
        close = _squares(errors) < 1 + 2 * np.quantile(_squares(usual), 0.9)
        self.poorly_mapped = float(masses[alive & (lost | ~close)].sum())
        before = self._log_weights(origins, draws)
        lost |= self._log_weights(z, state) - before < -_ASTRAY / 2
        self._climb(state, z - usual, np.flatnonzero(alive & lost), evaluate)
        errors = _squares(self._errors(z, state))
        self.usable = state.rows(alive & (errors < _ABSURD * dim))
        gains = self._log_weights(z, state) - before
        # A climb inwards may be across a funnel, which raises the density and not the mass.
        inwards = lost & (_squares(bijection.pull(state.points)[0]) < _squares(z))
        gains[inwards] = np.minimum(gains[inwards], 0)
        self.masses = np.minimum(np.nan_to_num(masses * np.exp(gains)), _MOST_MASS)
        self.lost = lost

    def masses_beyond(self, points: Array, counted: Array | bool = True) -> Array:
        """For each side of each lead, the mass of the `counted` outposts past all `points`."""
        along = self.bijection.pull(points)[0] @ self.leads.T
        beyond = self.distances > np.c_[along, -along].max(axis=0)[self.sides]
        return np.bincount(self.sides, (beyond & counted) * self.masses)

    def _climb(
        self, state: State, aims: Array, astray: Array, evaluate: Callable[[Array], State]
    ) -> None:
        """Move these rows across the leads, until their gradients are those of their draws."""
        paces = np.ones(len(aims))
        for _ in range(_SECANT_STEPS):
            if not len(astray):
                return
            steps = self._errors(aims[astray], state.rows(astray))
            moved = self.bijection.pull(state.points[astray])[0] + paces[astray, None] * steps
            trial = evaluate(self.bijection.push(moved)[0])
            left, rises = self._errors(aims[astray], trial), trial.heights - state.heights[astray]
            higher = rises > 0
            for own, new in zip(state, trial, strict=True):
                own[astray[higher]] = new[higher]
            closed = 1 - (left * steps).sum(axis=1) / (_squares(steps) + 1e-300)
            paces[astray] /= np.clip(np.nan_to_num(closed), np.where(higher, 0.03, 2), 100)
            astray = astray[~(np.abs(rises) < 0.5) | (np.abs(1 - closed) > 0.5)]

    def _errors(self, z: Array, state: State) -> Array:
        """How far across the leads the gradient is from that of the reference at `z`."""
        pull_back = pushed(self.bijection, self.bijection.pull(state.points)[0])[2]
        errors = z + pull_back(state.slopes)
        return errors - errors @ np.linalg.pinv(self.leads) @ self.leads

    def _log_weights(self, z: Array, state: State) -> Array:
        return state.heights - self.bijection.pull(state.points)[1] - log_normal(z)


def _squares(rows: Array) -> Array:
    return np.einsum("nd,nd->n", rows, rows)
