"""Finer leapfrog steps for some trajectories, as often as coarser ones fail.

A step that suits the bulk is unstable where the density is narrower, as at the ends of a bend.
Trajectories that go there are rejected, so no chain enters and R-hat shows nothing. Every step
leaves the density invariant, so a mixture of steps does too, and its fine ones let chains in.
"""

from typing import NamedTuple

import numpy as np

# Each rung has half the step of the last, and so twice the cost.
_RUNGS = 4
# Once a rung fails this often, the next gets the most of its turns that it can. Some stay, so
# that a few early failures do not settle the matter.
_FREQUENT, _MOST_PASSED_ON = 0.03, 0.9
# If even the best rung diverges this often, a part of the density is out of reach. The last rung
# needs so many trajectories to show that.
MOST_DIVERGENCES, _FAIR_TRIAL = 0.005, 2000


class Tally(NamedTuple):
    """Counts of trajectories: all, those with a gross error in energy, and those that blew up."""

    trajectories: int
    failures: int
    divergences: int


class StepLadder:
    """It adapts to the whole run, so that no chain's present place decides its step."""

    def __init__(self) -> None:
        self.counts = np.zeros((_RUNGS, len(Tally._fields)), int)

    def rung(self, rng: np.random.Generator) -> int:
        """How many times to halve the next step."""
        for rung, (trajectories, failures, _) in enumerate(self.counts[:-1]):
            passed_on = min(_MOST_PASSED_ON, failures / max(trajectories, 1) / _FREQUENT)
            if rng.random() >= passed_on:
                return rung
        return _RUNGS - 1

    def record(self, rung: int, tally: Tally) -> None:
        self.counts[rung] += tally

    @property
    def settled(self) -> bool:
        """Whether some rung is steady, or else the last has had its trial."""
        trajectories, _, divergences = self.steadiest()
        return divergences <= MOST_DIVERGENCES * trajectories or self.counts[-1, 0] > _FAIR_TRIAL

    def steadiest(self) -> Tally:
        """The rung that diverges least. The 1 keeps a few lucky trajectories from counting."""
        trajectories, _, divergences = self.counts.T
        return Tally(*self.counts[np.argmax(trajectories / (divergences + 1))].tolist())
