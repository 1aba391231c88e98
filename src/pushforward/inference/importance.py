"""Importance sampling through maps: a defensive reference, and deterministic mixture weights.

For defensive mixtures see Hesterberg (1995), https://doi.org/10.1080/00401706.1995.10484303.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pushforward.arrays import Array
from pushforward.inference.target import Target
from pushforward.maps.bijection import Bijection, Chain, layers, log_normal
from pushforward.maps.families.linear import LinearMap
from pushforward.maps.families.mixture import Mixture
from pushforward.numerics.weights import effective_size, log_sum_exp, relative

# Far out, a density is NaN only because it is too small to compute.
_LEAST_LOG = -1e300
# Each wider copy adds to the time of every density, so only the heaviest members get one.
_WIDENED_MEMBERS = 16


def worth(log_weights: Array) -> float:
    """The effective number of draws, which is 0 if none has any weight."""
    return effective_size(relative(log_weights)) if np.isfinite(log_weights).any() else 0.0


@dataclass(frozen=True)
class DefensiveNormal:
    """The standard normal, mixed with copies that are stretched by each of `scales`.

    Stretched draws visit the mass that a map with too light a tail would never propose. Two in
    three are stretched along one axis, because in many dimensions the others land nowhere useful.
    """

    share: float
    scales: Array

    def draw(self, count: int, dim: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Points, and which of them are plain normal draws."""
        kinds = rng.random((count, 1)) / self.share
        stretched = (kinds < 1 / 3) | (
            (kinds < 1) & (rng.integers(dim, size=(count, 1)) == range(dim))
        )
        scales = np.where(stretched, rng.choice(self.scales, (count, 1)), 1)
        return rng.standard_normal((count, dim)) * scales, kinds[:, 0] >= 1

    def log_density(self, z: Array) -> Array:
        squares, dim = 0.5 * z**2, z.shape[1]
        total, largest = squares.sum(axis=1), squares.max(axis=1)
        terms = [np.log(1 - self.share) - total]
        for scale in self.scales:
            relief, chance = 1 - scale**-2.0, self.share / len(self.scales) / 3
            any_axis = np.exp(relief * (squares - largest[:, None])).mean(axis=1)
            terms.append(np.log(2 * chance / scale * any_axis) + relief * largest - total)
            terms.append(np.log(chance) - dim * np.log(scale) - total / scale**2)
        return log_sum_exp(np.array(terms)) - dim / 2 * np.log(2 * np.pi)


# This costs a perfect map at most a fifth of its efficiency.
DEFENSIVE = DefensiveNormal(0.2, np.array([2.5]))


@dataclass(frozen=True, eq=False)
class Proposal:
    """A map's density, mixed with wider ones.

    Most maps get a defensive reference. A mixture is slow to push through, so it gets wider copies
    of its heaviest members instead, and one member that spans them all.
    """

    bijection: Bijection
    reference: DefensiveNormal = DEFENSIVE

    def draw(self, count: int, dim: int, rng: np.random.Generator) -> tuple[Array, ...]:
        """Points, their references (or none), which are the map's own, and `log_densities`."""
        z, own = self.reference.draw(count, dim, rng)
        core, outer, wide = self._parts
        if wide is None:
            points, log_det = Chain((core, outer)).push(z)
            return points, z, own, self._through(z, -log_det)
        z = rng.standard_normal(z.shape)
        z[own], z[~own] = core.draw(z[own], rng, False)[0], wide.draw(z[~own], rng, False)[0]
        points = outer.push(z)[0]
        return points, z[:, :0], own, self.log_densities(points)

    def log_densities(self, points: Array) -> Array:
        """Two rows: the log density of the map, and of the whole proposal."""
        core, outer, wide = self._parts
        if wide is None:
            return self._through(*Chain((core, outer)).pull(points))
        (inner, log_det), share = outer.pull(points), self.reference.share
        own = core.log_density(inner)
        both = np.logaddexp(np.log1p(-share) + own, np.log(share) + wide.log_density(inner))
        return np.fmax([own + log_det, both + log_det], _LEAST_LOG)

    def _through(self, z: Array, log_det: Array) -> Array:
        return np.fmax(
            [log_normal(z) + log_det, self.reference.log_density(z) + log_det], _LEAST_LOG
        )

    @cached_property
    def _parts(self) -> tuple[Bijection, Chain, Mixture | None]:
        core, *rest = layers(self.bijection)
        if not isinstance(core, Mixture):
            return core, Chain(tuple(rest)), None
        if len(core.weights) == 1:
            return LinearMap(core.means[0], core.factors[0]), Chain(tuple(rest)), None
        heaviest, scales = np.argsort(-core.weights)[:_WIDENED_MEMBERS], self.reference.scales
        offsets = core.means - core.means.mean(axis=0)
        span = np.diag(np.sqrt((offsets**2 + (core.factors**2).sum(axis=2)).mean(axis=0)))
        widened = (1 + 2 / np.sqrt(len(span))) * core.factors[heaviest]
        factors = np.r_[widened, scales[:, None, None] * core.factors[heaviest[0]], [span]]
        means = core.means[np.r_[heaviest, heaviest[:1].repeat(len(scales))]]
        shares = np.r_[core.weights[heaviest] + 0.02, np.full(len(scales), 0.1), 0.3]
        wide = Mixture(shares / shares.sum(), np.r_[means, [core.means.mean(axis=0)]], factors)
        return core, Chain(tuple(rest)), wide


@dataclass(frozen=True, eq=False)
class ProposalDraws:
    """Draws of a proposal. The `own` rows are plain draws of its map."""

    proposal: Proposal
    free: Array
    z: Array
    own: Array
    log_map: Array
    log_proposal: Array
    log_target: Array

    @classmethod
    def of(
        cls, target: Target, proposal: Proposal, count: int, rng: np.random.Generator
    ) -> "ProposalDraws":
        free, z, own, (log_map, log_proposal) = proposal.draw(count, target.dim, rng)
        return cls(proposal, free, z, own, log_map, log_proposal, target(free))

    def __len__(self) -> int:
        return len(self.free)

    def log_densities(self, other: "ProposalDraws") -> Array:
        """This batch's `log_map` and `log_proposal`, at the draws of any batch."""
        if other is self:
            return np.array([self.log_map, self.log_proposal])
        return self.proposal.log_densities(other.free)


class MultipleImportanceSample:
    """Recent draws, weighed as if all came from the mixture of the proposals that made them.

    The first batch always stays, so mass that a later map drops still shows in the weights.
    """

    def __init__(self, first: ProposalDraws) -> None:
        self.batches = [first]
        self._known: dict[tuple[ProposalDraws, ProposalDraws], Array] = {}
        self._weigh()

    def add(
        self, batch: ProposalDraws, most_rows: float = np.inf, keep: ProposalDraws | None = None
    ) -> None:
        """Drop the oldest batches, other than the first and `keep`, to stay within `most_rows`."""
        droppable = [each for each in self.batches[1:] if each is not keep]
        while droppable and sum(map(len, droppable)) + len(batch) > most_rows:
            self.batches.remove(droppable.pop(0))
        self.batches.append(batch)
        self._weigh()

    def log_map(self, source: ProposalDraws) -> Array:
        """The log density of a retained batch's map at every retained draw."""
        return self._log_densities(source)[0]

    def _log_densities(self, source: ProposalDraws) -> Array:
        return np.hstack([self._known[source, draws] for draws in self.batches])

    def _weigh(self) -> None:
        pairs = [(source, draws) for source in self.batches for draws in self.batches]
        self._known = {
            pair: self._known[pair] if pair in self._known else ProposalDraws.log_densities(*pair)
            for pair in pairs
        }
        self.free = np.concatenate([draws.free for draws in self.batches])
        self.log_target = np.concatenate([draws.log_target for draws in self.batches])
        parts = [self._log_densities(each)[1] + np.log(len(each)) for each in self.batches]
        self.log_proposal = log_sum_exp(np.array(parts))
        self.log_weights = self.log_target - self.log_proposal
