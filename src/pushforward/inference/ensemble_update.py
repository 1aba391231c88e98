"""The analysis step of the stochastic map filter (https://arxiv.org/abs/1907.00389).

Each component of a triangular map of (observation, state) is a coordinate less its regression on
the earlier ones. Members are pulled to the reference with their own simulated observation, and
pushed back with the real one.
"""

import numpy as np

from pushforward.arrays import Array

# With fewer, quadratic terms add more sampling noise than they remove bias.
_MEMBERS_PER_TERM = 15
# Curved terms must explain this many times what chance would.
_LEAST_F_RATIO = 3.0
# Curved terms level off at this many standard deviations.
_REACH = 8.0


def supports_curves(members: int, states: int, readings: int) -> bool:
    return members > 3 * (states + readings)


def stochastic_update(
    members: Array,
    dim: int,
    predicted: Array,
    observed: Array,
    noise_std: Array,
    curved: bool,
    rng: np.random.Generator,
) -> tuple[Array, bool]:
    """Update members whose predicted readings (n, m) lack noise of `noise_std` (m,).

    The first `dim` columns are the state, and any others its past. Also says whether quadratic
    terms were used.
    """
    count = len(members)
    anomalies, centre = members - members.mean(axis=0), predicted.mean(axis=0)
    signal, state = predicted - centre, anomalies[:, :dim]
    whitening = _whitening(signal.T @ signal / (count - 1) + np.diag(noise_std**2))
    noise = noise_std * _unrelated_normal(np.hstack([state, signal]), len(observed), rng)
    simulated, seen = (signal + noise) @ whitening, (observed - centre) @ whitening
    gain = (signal @ whitening).T @ anomalies / (count - 1)
    if members.shape[1] > dim:
        gain[:, dim:] *= remembered(state, anomalies[:, dim:])
    updated = members + (seen - simulated) @ gain
    # Beyond the simulated observations, only a straight line can be trusted.
    if not (curved and (np.abs(seen) < np.abs(simulated).max(axis=0)).all()):
        return updated, False
    correction = _quadratic_update(simulated, seen, anomalies - simulated @ gain, dim)
    return updated + correction, bool(correction.any())


def remembered(state: Array, past: Array) -> Array:
    """1 for a past value that the state clearly depends on, and 0 where chance would do as much."""
    basis = state @ _whitening(state.T @ state)
    explained = np.square(basis.T @ past).sum(axis=0) / (np.square(past).sum(axis=0) + 1e-300)
    chance = (basis.shape[1] + 3 * np.sqrt(basis.shape[1])) / len(state)
    return np.clip(2 - 2 * chance / (explained + 1e-300), 0, 1)


def _whitening(covariance: Array) -> Array:
    """A matrix that takes rows to their principal components, widest first."""
    stds = np.sqrt(np.diag(covariance))
    stds = np.where(stds > 0, stds, 1)
    variances, directions = np.linalg.eigh(covariance / np.outer(stds, stds))
    kept = np.flatnonzero(variances > 1e-12)[::-1]
    return directions[:, kept] / np.sqrt(variances[kept]) / stds[:, None]


def _unrelated_normal(others: Array, columns: int, rng: np.random.Generator) -> Array:
    """Normal draws with mean 0 and, if there are enough, no chance correlation with anything."""
    count = len(others)
    draws = rng.standard_normal((count, columns))
    if count <= 1 + others.shape[1] + columns:
        return draws - draws.mean(axis=0)
    basis, triangle = np.linalg.qr(np.hstack([np.ones((count, 1)), others, draws]))
    return (basis * np.sign(np.diag(triangle)))[:, -columns:] * np.sqrt(count - 1)


def _quadratic_update(simulated: Array, seen: Array, residuals: Array, dim: int) -> Array:
    """What quadratic terms add to the linear update, which leaves these `residuals` as they are."""
    count = len(residuals)
    parent_count = int(np.sqrt(2 * count / _MEMBERS_PER_TERM + 0.25) - 0.5)
    state = residuals[:, :dim]
    components = state @ _whitening(state.T @ state / (count - 1))
    # Observations and states share the places; each takes those that the other cannot use.
    readings = min(len(seen), max((parent_count + 1) // 2, parent_count - components.shape[1] + 1))
    old, new = simulated[:, :readings], np.tile(seen[:readings], (count, 1))
    shifts, chained = np.zeros_like(components), parent_count - readings
    for k in range(min(chained + 1, components.shape[1])):
        # Once the places are full, all further components have the same parents.
        block = slice(k, None if k == chained else k + 1)
        shifts[:, block] = _regression_shift(old, new, components[:, block])
        old = np.column_stack([old, components[:, k]])
        new = np.column_stack([new, components[:, k] + shifts[:, k]])
    return shifts @ (components.T @ residuals / (count - 1))


def _regression_shift(old: Array, new: Array, targets: Array) -> Array:
    """f(new) − f(old), for each column's quadratic regression f, or 0 if chance explains it."""
    design = _quadratic_terms(old)
    count, terms = design.shape
    moments = design.T @ targets
    coefficients = np.linalg.solve(design.T @ design + 1e-6 * np.eye(terms), moments)
    explained = (coefficients * moments).sum(axis=0)
    curved_terms = terms - 1 - old.shape[1]
    chance = curved_terms * (count - 1 - explained) / (count - terms)
    supported = explained > _LEAST_F_RATIO * chance + 5
    return (_quadratic_terms(new) - design) @ (coefficients * supported)


def _quadratic_terms(parents: Array) -> Array:
    levelled = _REACH * np.tanh(parents / _REACH)
    products = [levelled[:, [k]] * levelled[:, k:] for k in range(parents.shape[1])]
    return np.hstack([np.ones((len(parents), 1)), parents, *products])
