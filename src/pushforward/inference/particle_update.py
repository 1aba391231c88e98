"""The update by importance weights, for readings that no regression on the state can follow.

A reading such as x² leaves the sign of x open. A regression moves both modes the same way, and so
soon settles on one. Weights keep each, as in a regularised particle filter.
"""

import numpy as np

from pushforward.arrays import Array
from pushforward.inference.ensemble_update import remembered
from pushforward.inference.reading_errors import Evidence
from pushforward.numerics.weights import effective_size, relative, resampled, tempered

# A reading is curved if a plane leaves this share of its forecast's variance, and that is this
# large beside the variance of its error.
_CURVED, _TELLING = 0.1, 0.25
# Weights are tempered to be worth this share of the members, or the modes' shares would drift fast.
# That must leave about ten for each state.
_LEAST_WORTH, _MEMBERS_PER_STATE = 0.15, 60
# The weights of more readings than this would lose too much by tempering.
_MOST_TEMPERED = 2
# Copies are parted by this share of the ensemble's spread, which leaves modes distinct.
_JITTER = 0.1


def particle_update(
    members: Array, dim: int, evidence: Evidence, rng: np.random.Generator
) -> Array | None:
    """None where a regression will do, or the members are too few to be weighed.

    The first `dim` columns are the state, and any others its past.
    """
    count = len(members)
    if count < _MEMBERS_PER_STATE * dim:
        return None
    anomalies = members - members.mean(axis=0)
    basis = np.linalg.qr(anomalies[:, :dim]).Q
    left = (evidence.scores - basis @ (basis.T @ evidence.scores)).var(axis=0)
    if not ((left > _CURVED) & (left * evidence.precisions > _TELLING)).any():
        return None
    log_weights = -((evidence.scores - evidence.values) ** 2) @ evidence.precisions / 2
    least = _LEAST_WORTH * count
    if effective_size(relative(log_weights)) < least and len(left) > _MOST_TEMPERED:
        return None
    rows = resampled(tempered(log_weights, least), count, rng)
    # Resampling the past that the state has forgotten would only thin it out.
    moved = np.r_[np.ones(dim), remembered(anomalies[:, :dim], anomalies[:, dim:])] > 0.5
    chosen, updated = members[rows][:, moved], members.copy()
    offsets = chosen - (centre := chosen.mean(axis=0))
    jitter = _JITTER * rng.permutation(offsets)
    updated[:, moved] = centre + np.sqrt(1 - _JITTER**2) * offsets + jitter
    return updated
