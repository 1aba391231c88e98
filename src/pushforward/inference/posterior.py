"""A map fitted to a density, and draws that are corrected for what the map still gets wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pushforward.arrays import Array
from pushforward.checks import as_choice, as_count, as_table, labelled, seeded
from pushforward.errors import FitError, InputError
from pushforward.inference.diagnostics import EFFECTIVE_DRAWS, EXPORTED_CHAINS, REQUIRED
from pushforward.inference.hamiltonian import HamiltonianSampler
from pushforward.inference.importance import Proposal, ProposalDraws, worth
from pushforward.inference.log_density import Budget, LogDensity
from pushforward.inference.low_rank_linear import LowRankLinear
from pushforward.inference.parameters import as_arrays
from pushforward.inference.target import SeamShift, Target
from pushforward.maps.bijection import Chain, layers
from pushforward.maps.transport import TransportMap
from pushforward.numerics.weights import effective_size, pareto_k, relative, resampled

# Bounds the memory of the proposals that are pushed through a map at once.
_BATCH = 16_384
# These put a normal's 2.5% quantile within a hundredth of its standard deviation.
_QUANTILE_DRAWS = 100_000
# Enough for Pareto k.
_LEAST_PROPOSALS = 1000
# Below this share of the efficiency that the fit reached, the density must be another.
_LEAST_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Draws:
    """Equally weighted draws from `Posterior.corrected`. `np.asarray` gives their values.

    Attributes:
        values: (n, d), as a DataFrame if the parameters have names.
        diagnostics: The draws' effective sample size, which repeats make less than n, the Pareto k
            of the weights, and the numbers of evaluations.
    """

    values: Any
    diagnostics: dict[str, Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)

    def to_arviz(self) -> Any:
        """The draws as ArviZ's `InferenceData`, or its `DataTree` from ArviZ 1 on.

        There are four chains if n divides by four. Parameters without names form one vector, `x`.

        Raises:
            ImportError: ArviZ, the extra `arviz`, is not installed.

        Examples:
            >>> Draws(np.zeros((400, 2)), {}).to_arviz().posterior["x"].shape
            (4, 100, 2)
        """
        values = np.asarray(self.values)
        chains = self.diagnostics.get("chains") or _chain_count(len(values))
        names = getattr(self.values, "columns", None)
        return to_arviz(as_arrays(values.reshape(chains, -1, values.shape[1]), names))


def to_arviz(group: dict[str, Array], **labels: Any) -> Any:
    """Arrays of (chains, n, ...) draws, for any version of ArviZ."""
    try:
        import arviz
    except ImportError as error:
        raise ImportError("This needs ArviZ: pip install arviz.") from error
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(posterior=group, **labels)
    return arviz.from_dict({"posterior": group}, **labels)


def drawn_rows(chains: Array, n: Any, seed: Any) -> Array:
    """n of the (chains, m, d) draws in random order. None repeats until all have been used."""
    rows, rng = chains.reshape(-1, chains.shape[2]), seeded(seed)
    n = as_count(n, "n", most=2**33 // rows.shape[1])
    return rows[rng.permutation(np.resize(rng.permutation(len(rows)), n))]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Posterior(TransportMap, kind="inference.posterior"):
    """A `TransportMap` from the standard normal to a normalised density.

    Attributes:
        log_evidence: The log of the density's integral.
        log_evidence_error: Its standard error, from Monte Carlo noise and from the share of the
            mass that only the last round of the search found.
        draws: Where the map alone is not accurate enough, (chains, n, dim) corrected draws, which
            `sample` and `quantile` use. `forward`, `inverse` and `log_prob` are always the map's.

    Examples:
        >>> import pushforward as pf
        >>> posterior = pf.fit_density(lambda x: -0.5 * x[:, 0] ** 2, {"mean": 1.0})
        >>> round(posterior.log_evidence, 2), posterior.columns  # log √(2π)
        (0.92, ('mean',))
    """

    log_evidence: float
    log_evidence_error: float
    draws: Array | None = None

    def sample(self, n: int, seed: Any = 0, *, given: Any = None) -> Any:
        """Draw (n, dim) points. Corrected `draws` repeat if n exceeds their number."""
        if self.draws is not None and given is None:
            return labelled(drawn_rows(self.draws, n, seed), self.columns)
        self._require_accurate_map()
        return super().sample(n, seed, given=given)

    def sample_and_log_prob(self, n: int, seed: Any = 0) -> tuple[Any, Array]:
        """The points that `sample(n, seed)` gives, and the map's (n,) log densities at them."""
        if self.draws is None:
            return super().sample_and_log_prob(n, seed)
        return (points := self.sample(n, seed)), self.log_prob(points)

    def quantile(self, q: Any, given: Any = None, seed: Any = 0) -> Any:
        """Each parameter's quantiles, from 100,000 draws of the map or from the corrected ones.

        See `TransportMap.quantile`, which serves for `given`.
        """
        exact = self.dim == 1 and not isinstance(layers(self.bijection)[-1], SeamShift)
        if given is not None or (exact and self.draws is None):
            self._require_accurate_map()
            return super().quantile(q, given, seed)
        levels = as_table(q, "q", max_ndim=1).values[:, 0]
        if not ((levels > 0) & (levels < 1)).all():
            raise InputError(f"q must lie between 0 and 1; got {q!r}.")
        draws = self.sample(_QUANTILE_DRAWS, seed) if self.draws is None else self.draws
        rows = np.asarray(draws).reshape(-1, self.dim)
        found = labelled(np.quantile(rows, levels, axis=0), self.columns)
        return found.set_axis(levels) if self.columns else found

    def condition(self, given: Mapping[Any, Any], seed: Any = 0) -> TransportMap:
        """The map over the other parameters. See `TransportMap.condition`.

        Raises:
            FitError: The map is too rough to stand for the posterior without correction.
        """
        self._require_accurate_map()
        return super().condition(given, seed)

    def to_arviz(self) -> Any:
        """The corrected draws by chain, or else 10,000 of the map's, as `Draws.to_arviz` gives."""
        return to_arviz(as_arrays(self.chains(), self.columns))

    def chains(self) -> Array:
        """(chains, n, dim) draws: the corrected ones, or else 10,000 of the map's."""
        if self.draws is not None:
            return self.draws
        return np.asarray(self.sample(EFFECTIVE_DRAWS)).reshape(EXPORTED_CHAINS, -1, self.dim)

    def corrected(
        self,
        log_density: Any,
        n: int,
        method: str = "importance",
        seed: Any = 0,
        *,
        grad: Any = None,
    ) -> Draws:
        """Fresh draws, whose remaining error falls to zero with n.

        Proposals x come through the map from a defensive normal, with density g, and have
        weights w = p(x)/g(x). A posterior that came from Markov chains runs them on instead.

        Args:
            log_density: The function that was fitted. Model files hold no code.
            n: The number of draws.
            method: "importance" proposes until the weights are worth n draws, and resamples.
                "metropolis" runs chains that accept each of n proposals with chance w'/w.
            seed: The same seed gives the same draws.
            grad: The gradient, if the fit was given one. It speeds up Markov chains.

        Returns:
            The n draws, with their effective sample size and Pareto k.

        Raises:
            InputError: `log_density` fails at the posterior's mode, or returns the wrong shape.
            FitError: The map does not fit this density.

        Examples:
            >>> import pushforward as pf
            >>> log_density = lambda x: -0.5 * (x[:, 0] - 3) ** 2
            >>> draws = pf.fit_density(log_density, [0.0]).corrected(log_density, 4000)
            >>> draws.values.shape, round(float(draws.values.mean()), 1)
            ((4000, 1), 3.0)
        """
        n, rng = as_count(n, "n", least=1, most=2**30 // self.dim), seeded(seed)
        resampling = as_choice(method, "method", ("importance", "metropolis")) == "importance"
        density = LogDensity.of(log_density, self.sketch["typical"], grad, Budget())
        *inner, last = layers(self.bijection)
        assert self.bounds is not None
        target = Target(density, self.bounds, last if isinstance(last, SeamShift) else None)
        bijection = Chain(tuple(inner[:-1] if target.rotation else inner))
        with density.running():
            if self.draws is not None and isinstance(inner[0], LowRankLinear):
                ends = target.bounds.pull(self.draws[:, -1])[0]
                free, diagnostics = _continued(target, bijection, ends, n, rng)
            else:
                least = _LEAST_SHARE * self.diagnostics.get("efficiency", 1)
                free, diagnostics = _reweighted(
                    target, Proposal(bijection), n, resampling, least, rng
                )
            diagnostics |= {
                "evaluations": density.budget.spent,
                "failed_evaluations": density.failures,
            }
            return Draws(labelled(target.located(free)[0], self.columns), diagnostics)

    def _require_accurate_map(self) -> None:
        if self.draws is not None and self.diagnostics["efficiency"] < REQUIRED.efficiency:
            raise FitError(
                "This posterior's map is too rough to be conditioned. Fix those parameters inside "
                "log_density and fit again, or select from the rows of `sample`."
            )


def _continued(
    target: Target, bijection: Chain, ends: Array, n: int, rng: np.random.Generator
) -> tuple[Array, dict[str, Any]]:
    found = HamiltonianSampler(target, ends, bijection, rng).run(max(n, 2000), warm=True)
    if found is None or found.draws is None or found.faults:
        raise FitError("The chains do not mix on this log_density. Pass the one that was fitted.")
    chains, length = found.draws.shape[:2]
    steps = np.linspace(0, length - 1, -(-n // chains)).round().astype(int)
    diagnostics = {name: found.diagnostics[name] for name in ("r_hat", "divergences")}
    diagnostics["effective_sample_size"] = min(float(n), found.diagnostics["effective_sample_size"])
    diagnostics["chains"] = 1 if n % chains else chains
    return np.concatenate(found.draws[:, steps])[:n], diagnostics


def _reweighted(
    target: Target,
    proposal: Proposal,
    n: int,
    resampling: bool,
    least: float,
    rng: np.random.Generator,
) -> tuple[Array, dict[str, Any]]:
    points, log_weights, wanted = [], np.empty(0), max(n, _LEAST_PROPOSALS)
    while len(log_weights) < wanted:
        batch = ProposalDraws.of(target, proposal, min(_BATCH, wanted - len(log_weights)), rng)
        points.append(batch.free)
        log_weights = np.r_[log_weights, batch.log_target - batch.log_proposal]
        if len(log_weights) == wanted:
            size = _checked_worth(log_weights, least)
            wanted = int(1.02 * wanted * n / size) if resampling and size < n else wanted
    weights = relative(log_weights)
    rows = resampled(weights, n, rng) if resampling else _metropolis(weights, n, rng)
    return np.concatenate(points)[rows], {
        "effective_sample_size": effective_size(np.bincount(rows).astype(float)),
        "pareto_k": pareto_k(weights),
    }


def _checked_worth(log_weights: Array, least: float) -> float:
    if (size := worth(log_weights)) <= least * len(log_weights):
        raise FitError(
            f"The map does not fit this log_density: {len(log_weights):,} proposals are worth only "
            f"{size:,.0f} draws. Pass the function that was fitted, or fit again."
        )
    return size


def _metropolis(weights: Array, n: int, rng: np.random.Generator) -> Array:
    """The proposal at which each step rests. Chains start by resampling, so need no burn-in."""
    length, listed, rows = n // _chain_count(n), weights.tolist(), []
    hurdles = rng.random(n).tolist()
    for chain, state in enumerate(resampled(weights, _chain_count(n), rng).tolist()):
        for step in range(chain * length, (chain + 1) * length):
            if listed[step] > hurdles[step] * listed[state]:
                state = step
            rows.append(state)
    return np.array(rows)


def _chain_count(n: int) -> int:
    return 1 if n % EXPORTED_CHAINS else EXPORTED_CHAINS
