"""From an unnormalised density to a checked posterior."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy.special import ndtri

from pushforward.arrays import Array
from pushforward.checks import seeded
from pushforward.errors import FitError, InputError
from pushforward.inference.checkpoint import Checkpoint
from pushforward.inference.diagnostics import EFFECTIVE_DRAWS, Approximation
from pushforward.inference.failures import require_true_gradient
from pushforward.inference.hub_coupling import HubCoupling
from pushforward.inference.log_density import Budget, BudgetSpent, LogDensity
from pushforward.inference.low_rank_linear import LowRankLinear
from pushforward.inference.mode_search import ModeSearch
from pushforward.inference.parameters import Parameters
from pushforward.inference.posterior import Posterior
from pushforward.inference.routes import approximate, searched
from pushforward.inference.shear import Shear
from pushforward.inference.target import Target
from pushforward.maps.bijection import Bijection, Chain, layers
from pushforward.maps.diagnostics import PLOTTED_COLUMNS, histograms
from pushforward.maps.families.mixture import Mixture
from pushforward.numerics.weights import effective_weights, resampled

# If the last round of the search found this share of the mass, much more is still to be found.
_MOST_UNSEEN = 0.2
# The least error that is claimed for the evidence after a search that may have missed modes.
_UNFINISHED = 0.05
# A smaller share of divergent trajectories moves no figure beyond its Monte Carlo error.
_NOTED_DIVERGENCES = 0.002


def fit_density(
    log_density: Any,
    start: Any,
    grad: Any = None,
    bounds: Any = None,
    seed: Any = 0,
    *,
    periodic: Any = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    workers: Any = None,
    checkpoint: Any = None,
) -> Posterior:
    """Draws and the evidence ∫p of an unnormalised density p, through a transport map.

    A global search finds the modes. Adaptive importance sampling then refits a map M from the
    standard normal until the weights p(M(z)) |det ∇M(z)| / ρ(z) are nearly constant. With many
    parameters, or where the weights stay uneven, Hamiltonian Monte Carlo runs through the map.

    Args:
        log_density: Takes (n, d) points to (n,) values of log p, in NumPy or JAX. Where it gives
            NaN or raises, p is taken as zero, so long as little mass lies there.
        start: A point where p is positive: (d,) numbers, or a dict or Series that names them. An
            array in a dict takes up one column for each element. Give (k, d) points if you know
            of modes that are very narrow or far apart.
        grad: Takes (n, d) points to the (n, d) gradients of log p. JAX functions need none. It
            saves much time from a few dozen parameters up.
        bounds: d (low, high) pairs, or a dict of pairs by name, with None for no limit.
            `log_density` is called only strictly inside them, and the search covers them.
        seed: The same seed gives the same result, unless `max_seconds` cuts the fit short.
        periodic: Names or positions of parameters whose bounds span one period, such as angles.
        max_evaluations: The most points at which `log_density` and `grad` are evaluated.
        max_seconds: The time after which the fit stops, with what it has if that passes the checks.
        workers: A number of processes, or a pool with a `map` method, for a slow `log_density`.
        checkpoint: A file that logs every value of the density. The same call resumes from it.

    Returns:
        The posterior, with its log evidence and diagnostics.

    Raises:
        InputError: The density is not finite at `start`, has the wrong shape, or is improper.
        FitError: The density fails on much of its mass, or no answer passed the checks. Then
            `error.best` holds the best one that was found, if any.

    Examples:
        >>> m = fit_density(lambda x: 2 * np.log(x[:, 0]) - x[:, 0], [1.0], bounds=[(0, None)])
        >>> round(float(np.exp(m.log_evidence)), 1), round(float(m.sample(100_000).mean()), 1)
        (2.0, 3.0)
    """
    rng, budget = seeded(seed), Budget.of(max_evaluations, max_seconds)
    parameters = Parameters.of(start, bounds, periodic)
    density = LogDensity.of(log_density, parameters.starts[0], grad, budget)
    with density.running(workers):
        return fit_posterior(density, parameters, rng, checkpoint)


def fit_posterior(
    density: LogDensity,
    parameters: Parameters,
    rng: np.random.Generator,
    checkpoint: Any = None,
    prior: Array | None = None,
    with_map: bool = True,
) -> Posterior:
    """`fit_density` for checked input. `prior` holds draws of the prior, for the search."""
    target, found, search = Target(density, parameters.limits), None, None
    with suppress(BudgetSpent):
        starts = target.bounds.pull(parameters.starts)[0]
        heights = target(starts)
        for point in parameters.starts[~np.isfinite(heights)]:
            raise InputError(
                f"log_density is not finite at the start {point.tolist()}. Start elsewhere."
            )
        fingerprint = np.r_[starts.ravel(), heights, rng.random()]
        if checkpoint is not None:
            density.checkpoint = Checkpoint(checkpoint, fingerprint)
        if density.slopes and density.slopes.name == "grad":
            require_true_gradient(target, starts[0], heights[0])
        prior = None if prior is None else np.sort(target.bounds.pull(prior)[0], axis=0)
        target, starts, search = searched(target, starts, parameters.periodic, prior, rng)
        found = approximate(target, starts, search, rng, with_map)
    if found is None:
        raise FitError(f"{density.budget.spent:,} evaluations gave no answer. {_remedy(density)}")
    if search and search.still_found > _MOST_UNSEEN:
        found.faults.append(
            f"the last round of the search still found {search.unseen:.0%} of the mass"
        )
    posterior = _posterior(target, found, search, parameters.columns, rng)
    if found.faults:
        raise FitError(
            f"After {density.budget.spent:,} evaluations the best answer still misses the density: "
            f"{'; '.join(found.faults)}. {_remedy(density, search)}",
            best=posterior,
        )
    return posterior


def _posterior(
    target: Target,
    found: Approximation,
    search: ModeSearch | None,
    columns: tuple[str, ...] | None,
    rng: np.random.Generator,
) -> Posterior:
    density, unseen = target.density, search.unseen if search else 0.0
    doubtful = (
        search and not search.complete and (search.interrupted or len(search.laplace.rivals()) > 1)
    )
    error = float(np.hypot(found.log_evidence_error, max(unseen, _UNFINISHED if doubtful else 0)))
    diagnostics = {
        "log_evidence": found.log_evidence,
        "log_evidence_error": error,
        **found.diagnostics,
        "passed": not found.faults,
        "map": _described(found.bijection),
        "corrected_draws": 0 if found.draws is None else found.draws[..., 0].size,
        "modes": len(search.laplace.shares()) if search and search.laplace.log_masses else None,
        "unseen_mass": unseen if search else None,
        "search_complete": bool(search and search.complete),
        "evaluations": density.evaluations,
        "gradient_evaluations": density.gradient_evaluations,
        "failed_evaluations": density.failures,
        "notes": _notes(density, found, search),
    }
    return Posterior(
        Chain(layers(found.bijection, target.bounds)),
        target.dim,
        columns,
        target.limits,
        sketch=_sketch(target, found, rng),
        diagnostics=diagnostics,
        log_evidence=found.log_evidence,
        log_evidence_error=error,
        draws=None if found.draws is None else target.located(found.draws)[0],
    )


def _described(bijection: Bijection) -> str:
    core, *outer = layers(bijection)
    if isinstance(core, LowRankLinear):
        hubs = sum(isinstance(layer, HubCoupling) for layer in outer)
        bends = sum(len(layer.leads) for layer in outer if isinstance(layer, Shear))
        return f"linear of rank {len(core.stretches)}, with {hubs} hub(s) and {bends} bend(s)"
    return (
        f"mixture of {len(core.weights)} normal(s)" if isinstance(core, Mixture) else "regressions"
    )


def _sketch(target: Target, found: Approximation, rng: np.random.Generator) -> dict[str, Array]:
    points, valid = target.located(found.points)
    weights = effective_weights(found.weights[valid])
    counts, edges = np.histogram(np.clip(np.nan_to_num(found.log_weights), -3, 3), 120, (-3, 3))
    plotted = least_normal(points[valid][resampled(weights, 2000, rng)])
    return histograms(points[valid][:, plotted], weights) | {
        "plotted": plotted,
        "typical": points[np.argmax(found.heights)],
        "log_weight_edges": edges,
        "log_weight_shares": counts / counts.sum(),
        "progress": found.progress,
    }


def least_normal(draws: Array) -> Array:
    """The columns most worth plotting, in their given order."""
    levels = ndtri((np.arange(len(draws)) + 0.5) / len(draws))
    straightness = levels @ np.sort(draws - draws.mean(axis=0), axis=0) / draws.std(axis=0)
    return np.sort(np.argsort(straightness)[:PLOTTED_COLUMNS])


def _notes(density: LogDensity, found: Approximation, search: ModeSearch | None) -> list[str]:
    figures, modes = found.diagnostics, len(search.laplace.log_masses) if search else 0
    worth, limit = figures["effective_sample_size"], density.budget.exhausted
    diverged = figures.get("divergences", 0) / figures.get("trajectories", 1)
    notes = {
        "This answer failed its checks. Use it only to see what went wrong.": bool(found.faults),
        f"{limit} ended the fit early.": bool(limit) and worth < EFFECTIVE_DRAWS,
        f"Even with the best step {diverged:.1%} of the trajectories diverged, so about that share "
        "of the mass may be out of their reach.": diverged > _NOTED_DIVERGENCES,
        "The map and the density overlap too little to give the evidence.": np.isnan(
            found.log_evidence
        ),
        "There are too many parameters to search for other modes.": not search,
        "The budget cut the search for modes short, so some may be missing.": bool(
            search and search.interrupted
        ),
        "log_density grew slow far out, so only nearby modes were looked for.": bool(
            search and search.held_back
        ),
        f"The search found {modes} peak(s), but with so many parameters it cannot rule out a much "
        "narrower one.": bool(
            search and not (search.complete or search.interrupted or search.held_back)
        ),
        f"The density failed at {density.failures:,} of {density.budget.spent:,} points, which "
        "include a search far from the mass. It was taken as zero there.": density.failures > 0,
    }
    return [note for note, applies in notes.items() if applies]


def _remedy(density: LogDensity, search: ModeSearch | None = None) -> str:
    if density.budget.exhausted or (search and search.interrupted):
        resume = " The same call resumes from the checkpoint." * bool(density.checkpoint)
        return f"Raise {density.budget.exhausted or 'the limit on evaluations or seconds'}.{resume}"
    return (
        "If the density has many modes, break its symmetries or narrow its bounds. Otherwise check "
        "that it is proper and smooth, declare its bounds, and give its parameters tighter priors."
    )
