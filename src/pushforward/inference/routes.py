"""The choice between importance sampling and Markov chains, and the step from one to the other."""

from contextlib import suppress

import numpy as np

from pushforward.arrays import Array
from pushforward.errors import FitError, InputError
from pushforward.inference.adaptive_importance import AdaptiveSampler
from pushforward.inference.bfgs import DIFFERENTIATE_FROM, Mode, widths
from pushforward.inference.diagnostics import REQUIRED, Approximation
from pushforward.inference.failures import require_little_failed_mass
from pushforward.inference.hamiltonian import CHAINS, HamiltonianSampler
from pushforward.inference.laplace import squared_mahalanobis
from pushforward.inference.log_density import BudgetSpent
from pushforward.inference.low_rank_linear import LowRankLinear
from pushforward.inference.mode_search import ModeSearch
from pushforward.inference.properness import require_proper, require_proper_mode
from pushforward.inference.target import Target
from pushforward.maps.bijection import Chain

# Each mode's curvature costs the square of the dimension, so beyond this none is looked for.
_MOST_SEARCHED = 100
# Without a gradient, refitted maps are quicker than chains up to the first number of parameters.
# Up to the second they still need far fewer evaluations than this, which a budget may call for.
_MOST_ADAPTED, _MOST_ADAPTED_IF_SHORT, _SHORT_BUDGET = 16, 30, 5_000_000
# A map that still improves after so many rounds will hardly overtake the chains.
_ROUNDS = 16
# The share of a budget, in evaluations or in seconds, that the search for modes may use.
_SEARCH_SHARE = 0.5
# A parameter whose width is this many times its first guess may have no prior. So may the widest
# few directions of chains that do not mix.
_FLAT, _CHECKED_AXES = 1e15, 3
# Up to this spread of its log weights, the Laplace approximation alone is worth a check.
_NEARLY_NORMAL = 0.7
# Chains start in each mode above the first share of the mass. They may leave modes with the second,
# which the evidence would hardly show.
_LEAST_STARTED, _MOST_ABANDONED = 0.002, 0.02


def searched(
    target: Target, starts: Array, periodic: Array, prior: Array | None, rng: np.random.Generator
) -> tuple[Target, Array, ModeSearch | None]:
    """Look for the modes. A periodic parameter's seam is then moved away, and they are found anew.

    Returns the target with its final seams, the starts in its coordinates, and the search.
    """
    if not periodic.any():
        return target, starts, _search(target, starts, prior, rng, _SEARCH_SHARE)
    search = _search(target, starts, prior, rng, _SEARCH_SHARE / 3)
    if search and search.laplace.log_masses:
        starts = np.array([mode.centre for mode in search.laplace.shares()])
    turned = target.turned_from(starts, periodic)
    starts = turned.bounds.pull(target.located(starts)[0])[0]
    return turned, starts, _search(turned, starts, prior, rng, _SEARCH_SHARE)


def approximate(
    target: Target,
    starts: Array,
    search: ModeSearch | None,
    rng: np.random.Generator,
    with_map: bool,
) -> Approximation | None:
    """Importance sampling gets the first try, and chains take over if its weights are uneven.

    Unless the caller wants an accurate map as well as draws, a gradient makes chains the quicker.
    """
    found = None
    with suppress(BudgetSpent):
        if search and search.laplace.log_masses:
            require_little_failed_mass(target, search.laplace.mixture(), rng)
            sampler = AdaptiveSampler(search.laplace, search.safe_scales())
            adapted = _is_small(target) and (with_map or not target.density.slopes)
            if sampler.fitter.several or adapted:
                found = sampler.run(_ROUNDS, enough=1 if with_map else REQUIRED.efficiency)
            elif search.laplace.log_weights(search.laplace.rivals()[0]).std() < _NEARLY_NORMAL:
                found = sampler.run(1)
        if not target.density.budget.exhausted and (found is None or found.faults):
            found = _chains(target, starts, search, found, rng) or found
        if found and not found.faults:
            require_little_failed_mass(target, found.bijection, rng)
    return found


def _is_small(target: Target) -> bool:
    if target.density.slopes:
        return target.dim <= DIFFERENTIATE_FROM
    short = target.density.budget.most < _SHORT_BUDGET
    return target.dim <= (_MOST_ADAPTED_IF_SHORT if short else _MOST_ADAPTED)


def _search(
    target: Target, starts: Array, prior: Array | None, rng: np.random.Generator, share: float
) -> ModeSearch | None:
    def check(mode: Mode) -> None:
        try:
            require_proper_mode(target, mode, rng)
        except InputError:
            # A large hierarchy's neck can pass for improper, so its chains must decide.
            if _is_small(target):
                raise

    if target.dim > _MOST_SEARCHED:
        return None
    search = ModeSearch(target, rng, prior)
    search.run(starts, check, share)
    return search


def _chains(
    target: Target,
    starts: Array,
    search: ModeSearch | None,
    earlier: Approximation | None,
    rng: np.random.Generator,
) -> Approximation | None:
    """Chains start in every mode that matters, so that R-hat shows it if they cannot cross."""
    shares = search.laplace.shares() if search and search.laplace.log_masses else {}
    if len(modes := [mode.centre for mode, share in shares.items() if share > _LEAST_STARTED]) > 1:
        starts = np.array(modes)
    elif earlier and _is_small(target):
        starts = earlier.points[
            rng.choice(len(earlier.weights), CHAINS, p=earlier.weights / earlier.weights.sum())
        ]
    elif modes:
        starts = np.array(modes)
    axes = 0.01 * np.maximum(1, np.abs(starts[0]))
    scale = axes * widths(target, starts[:1], target(starts[:1]), np.diag(axes)[None])[0]
    flat = (scale > _FLAT * axes) & ~np.isfinite(target.limits).any(axis=1)
    require_proper(target, starts[:1], np.diag(axes)[flat][:_CHECKED_AXES])
    # A start may lie where a parameter has no effect, as a group does whose scale is near zero.
    scale = np.minimum(scale, np.where(np.isfinite(target.limits).any(axis=1), 1, np.inf))
    centres = starts[np.arange(CHAINS) % len(starts)]
    points, offsets = centres.copy(), scale * rng.standard_normal(centres.shape)
    for shrinkage in 0.5 ** np.arange(8):
        open_ = np.flatnonzero((points == centres).all(axis=1))
        trial = centres[open_] + shrinkage * offsets[open_]
        points[open_] = np.where(np.isfinite(target(trial))[:, None], trial, points[open_])
    first = Chain((LowRankLinear.diagonal(starts[0], scale),))
    sampler = HamiltonianSampler(target, points, first, rng)
    try:
        found = sampler.run()
    except np.linalg.LinAlgError as error:
        raise FitError(
            "The chains ran off to values at which the arithmetic fails. Check that the density is "
            "proper, and that each parameter has a prior or bounds."
        ) from error
    if found and found.faults:
        spread = np.linalg.svd(found.points / scale - (found.points / scale).mean(axis=0), False).Vh
        require_proper(target, points[:5], spread[:_CHECKED_AXES] * scale)
    if found and len(modes) > 1 and (lost := _abandoned(shares, found.points)) > _MOST_ABANDONED:
        found.faults.append(f"its chains left modes that hold {lost:.0%} of the mass")
    return found


def _abandoned(shares: dict[Mode, float], points: Array) -> float:
    """The mass of modes that have next to no draws.

    Warm-up replaces chains that are stuck or far below the rest, as those in another mode can be.
    R-hat then shows nothing.
    """
    masses, squares = np.array([*shares.values()]), squared_mahalanobis([*shares], points)
    likeliest = np.argmax([mode.height for mode in shares] - squares / 2, axis=1)
    visits = (likeliest[:, None] == np.arange(len(masses))) | (squares < 2 * points.shape[1])
    return float(masses[visits.mean(axis=0) < masses / 10].sum())
