"""`fit_model`: the posterior of a NumPyro or PyMC model, by its own variables' names."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pushforward.arrays import Array
from pushforward.checks import labelled, seeded
from pushforward.errors import FitError, InputError
from pushforward.inference.diagnostics import EFFECTIVE_DRAWS, EXPORTED_CHAINS
from pushforward.inference.fitting import fit_posterior
from pushforward.inference.log_density import Budget, LogDensity
from pushforward.inference.parameters import Parameters, element_names
from pushforward.inference.posterior import Posterior, drawn_rows, to_arviz
from pushforward.inference.user_function import UserFunction
from pushforward.result import Result

if TYPE_CHECKING:
    from pushforward.inference.programs import Program

# With more parameters, no draw of the prior comes near the posterior, and none is compiled.
_MOST_FOR_PRIOR, _PRIOR_DRAWS = 30, 512
# One call of a compiled model takes this many rows anyway.
_TRIAL_STARTS = 64


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelPosterior(Result, kind="inference.model_posterior"):
    """Draws of a model's parameters and deterministic variables.

    Attributes:
        draws: For each variable, an array (chains, n, *its shape).
        log_evidence: The log of the data's marginal likelihood, if all priors are normalised.
        log_evidence_error: Its standard error.
        labels: A PyMC model's coordinates and dimensions.

    Examples:
        >>> draws = {"rate": np.ones((4, 100)), "w": np.zeros((4, 100, 2))}
        >>> fit = ModelPosterior(draws=draws, log_evidence=0.0, log_evidence_error=0.0)
        >>> list(fit.sample(5)), fit.summary().shape
        (['rate', 'w[0]', 'w[1]'], (3, 5))
    """

    draws: dict[str, Array]
    log_evidence: float
    log_evidence_error: float
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """One name for each element of each variable, such as `beta[0]`."""
        return [k for name, each in self.draws.items() for k in element_names(name, each.shape[2:])]

    def sample(self, n: int, seed: Any = 0) -> Any:
        """A DataFrame of n of the draws in random order, which repeat if n exceeds their number."""
        return labelled(drawn_rows(self._chains, n, seed), self.columns)

    def summary(self) -> Any:
        """A DataFrame with each element's mean, standard deviation, median and 90% interval."""
        rows = np.concatenate(self._chains)
        figures = [
            rows.mean(axis=0),
            rows.std(axis=0),
            *np.quantile(rows, [0.05, 0.5, 0.95], axis=0),
        ]
        names = ["mean", "std", "5%", "50%", "95%"]
        return labelled(np.transpose(figures), names).set_axis(self.columns)

    def to_arviz(self) -> Any:
        """The draws as ArviZ's `InferenceData`, or its `DataTree` from ArviZ 1 on."""
        return to_arviz(self.draws, **self.labels)

    @property
    def _chains(self) -> Array:
        return np.concatenate([x.reshape(*x.shape[:2], -1) for x in self.draws.values()], axis=2)


def fit_model(
    model: Any,
    /,
    *args: Any,
    seed: Any = 0,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    workers: Any = None,
    checkpoint: Any = None,
    **kwargs: Any,
) -> ModelPosterior:
    """The posterior of a NumPyro or PyMC model, by the methods of `fit_density`.

    Parameters may be vectors, simplices, ordered or otherwise constrained, but not discrete.
    Centred hierarchies need no rewriting. The search for modes covers the prior.

    Args:
        model: A NumPyro model, or a `pymc.Model`. These are the extras `numpyro` and `pymc`.
        *args: A NumPyro model's arguments.
        seed: The same seed gives the same draws.
        max_evaluations: As for `fit_density`.
        max_seconds: As for `fit_density`.
        workers: As for `fit_density`, for a PyMC model with a black-box `Op`. Any other model is
            compiled by JAX for this process, and cannot use them.
        checkpoint: As for `fit_density`.
        **kwargs: A NumPyro model's keyword arguments. Bind any that share a name with those above
            by `functools.partial`.

    Returns:
        Named draws that are worth about 10,000 independent ones, and the log evidence.

    Raises:
        InputError: The model fails with these arguments, has discrete parameters, or is improper.
        FitError: No answer passed the checks. `error.best` holds the best one, if any.

    Examples:
        >>> import numpyro, numpyro.distributions as dist
        >>> def coin(heads):
        ...     chance = numpyro.sample("chance", dist.Uniform())
        ...     numpyro.sample("heads", dist.Binomial(10, chance), obs=heads)
        >>> fit = fit_model(coin, 8)
        >>> round(float(fit.draws["chance"].mean()), 2), round(float(np.exp(-fit.log_evidence)))
        (0.75, 11)
    """
    from pushforward.inference.programs import program_of

    rng, budget = seeded(seed), Budget.of(max_evaluations, max_seconds)
    program = program_of(model, args, kwargs)
    if workers is not None and not program.in_python:
        raise InputError(
            "workers serves only a PyMC model that JAX cannot compile. Leave it out, or give a "
            "slow likelihood in NumPy to fit_density."
        )
    if not program.has_data and (drawn := _prior_alone(program, rng)):
        return drawn
    dim, prior = len(program.start), _prior_draws(program, rng)
    slopes = program.with_gradient and UserFunction(program.with_gradient, "The model", 1 + dim)
    values = UserFunction(program.log_density, "The model")
    density = LogDensity(values, slopes, seconds_per_row=np.inf if program.in_python else 0)
    with density.running(workers):
        parameters = Parameters.of(_start(program, density, prior, rng))
        # No limit may end the fit before it has a start.
        density.budget, density.failures = replace(budget, spent=density.budget.spent), 0
        try:
            posterior = fit_posterior(density, parameters, rng, checkpoint, prior, with_map=False)
        except FitError as error:
            error.best = error.best and _named(error.best, program)
            raise
        return _named(posterior, program)


def _prior_alone(program: "Program", rng: np.random.Generator) -> ModelPosterior | None:
    """Exact draws of a model that observes nothing, unless its prior cannot be drawn from."""
    try:
        draws = program.prior(EFFECTIVE_DRAWS, int(rng.integers(2**30)))
    except NotImplementedError:
        return None
    return ModelPosterior(
        draws=_variables(draws.reshape(EXPORTED_CHAINS, -1, draws.shape[1]), program),
        log_evidence=0.0,
        log_evidence_error=0.0,
        diagnostics={
            "route": "prior",
            "effective_sample_size": float(len(draws)),
            "notes": ["The model observes nothing, so these are draws of its prior."],
        },
    )


def _prior_draws(program: "Program", rng: np.random.Generator) -> Array | None:
    """None for a large model, and for a prior that cannot be drawn from, such as a flat one."""
    seed = int(rng.integers(2**30))
    if len(program.start) > _MOST_FOR_PRIOR:
        return None
    with suppress(Exception), np.errstate(all="ignore"):
        draws = program.prior(_PRIOR_DRAWS, seed)
        if len(draws := draws[(np.abs(draws) < 1e30).all(axis=1)]) > _PRIOR_DRAWS / 8:
            return draws
    return None


def _start(
    program: "Program", density: LogDensity, prior: Array | None, rng: np.random.Generator
) -> Array:
    """The best of some trials. The model's own start is left out, since it is often a saddle."""
    points = program.start + rng.uniform(-1, 1, (_TRIAL_STARTS, len(program.start)))
    points = points if prior is None else np.r_[points, prior[:_TRIAL_STARTS]]
    if not np.isfinite(heights := density(points)).any():
        try:
            program.log_density(points[:1])
        except Exception as error:
            raise InputError(f"The model's density raised {error!r:.400}.") from error
        raise InputError(
            "The model's density is zero or NaN at every start that was tried. Check the data for "
            "missing values, and for values that their distribution cannot take."
        )
    return points[heights.argmax()]


def _variables(chains: Array, program: "Program") -> dict[str, Array]:
    values = program.constrained(np.concatenate(chains)).reshape(*chains.shape[:2], -1)
    cuts = np.cumsum([int(np.prod(shape)) for shape in program.shapes.values()])
    parts = zip(program.shapes.items(), np.split(values, cuts[:-1], axis=2), strict=True)
    return {name: part.reshape(*chains.shape[:2], *shape) for (name, shape), part in parts}


def _named(posterior: Posterior, program: "Program") -> ModelPosterior:
    chains = posterior.chains()
    diagnostics = dict(posterior.diagnostics)
    if posterior.draws is None and diagnostics["passed"]:
        diagnostics["effective_sample_size"] = float(chains[..., 0].size)
    return ModelPosterior(
        draws=_variables(chains, program),
        log_evidence=posterior.log_evidence,
        log_evidence_error=posterior.log_evidence_error,
        labels=program.labels,
        diagnostics=diagnostics,
    )
