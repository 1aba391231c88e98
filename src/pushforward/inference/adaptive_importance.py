"""Adaptive multiple importance sampling: draw from a map, weigh, and fit the next map to the draws.

See Cornuet et al. (2012), https://doi.org/10.1111/j.1467-9469.2011.00756.x. Weights are tempered
and truncated before each fit.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.errors import FitError
from pushforward.inference.diagnostics import (
    EFFECTIVE_DRAWS,
    EXPORTED_CHAINS,
    GOAL,
    MOST_PARETO_K,
    REQUIRED,
    Approximation,
    WeightDiagnostics,
    diagnose,
)
from pushforward.inference.importance import (
    DefensiveNormal,
    MultipleImportanceSample,
    Proposal,
    ProposalDraws,
)
from pushforward.inference.laplace import LaplaceMixture, mixture_of
from pushforward.inference.log_density import BudgetSpent
from pushforward.inference.proposals import ProposalFitter, WeightedDraws
from pushforward.maps.bijection import Bijection
from pushforward.numerics.weights import (
    effective_size,
    pareto_k,
    priority_sample,
    relative,
    resampled,
    tempered,
)

# More rows slow a fit, and gain less than the next round does.
_MOST_FITTED_ROWS = 20_000
# In total variation. A fit by likelihood is slower, and will not come closer than this.
_NEARLY_EXACT = 0.05
# Gains below this distance are not worth a round.
_NOISE = 0.015
# Corrected draws are proposed until they are worth this many times the final draws.
_CORRECTED = 1.5
# How often a map that they expose is fitted afresh, before chains take over.
_RETRIES = 2
# What a budget may cut their worth down to.
_LEAST_SIZE = 500
# With one mode, weights less even than this hide too much, and Markov chains do better.
_LEAST_EFFICIENCY = {False: 0.3, True: 0.03}
# Probes follow a ridge for so many hops, from so many sites, unless less mass than this is beyond.
_HOPS, _SITES, _SLIGHT = 4, 3, 2e-4
# The final draws reach past this many deviations along every axis that the map has right.
_EDGE = 3.5


class Round(NamedTuple):
    """The evaluations so far, and the figures of the round's best map."""

    evaluations: int
    efficiency: float
    distance: float
    log_evidence: float


class AdaptiveSampler:
    """Refits the map until its own draws are accurate, or else until it stops improving."""

    def __init__(self, laplace: LaplaceMixture, scales: Array) -> None:
        self.laplace, self.target, self.rng = laplace, laplace.target, laplace.rng
        self.budget, self.fitter = self.target.density.budget, ProposalFitter(laplace)
        self.least = int(min(2000 + 200 * min(self.target.dim, 30), self.budget.remaining / 8))
        self.final_draws = int(max(self.least, min(EFFECTIVE_DRAWS, self.budget.remaining / 4)))
        self.far_reaching = DefensiveNormal(0.8, scales)
        self.best: WeightDiagnostics | None = None
        self.rounds: list[Round] = []

    def run(self, rounds: int, enough: float = 1.0) -> Approximation | None:
        """The best that these rounds or the budget allow, or None if no map was ever judged.

        An efficiency of `enough` ends the rounds, for a caller that wants draws and no map.
        """
        with suppress(BudgetSpent):
            self._adapt(rounds, enough)
        return self._outcome(self.best) if self.best else None

    @property
    def _exact(self) -> bool:
        return self.best is not None and self._rank(self.best)[0]

    def _adapt(self, rounds: int, enough: float) -> None:
        maps: Iterable[Bijection] = [first := self.laplace.mixture()]
        self.sample = MultipleImportanceSample(
            self._draw(Proposal(first, self.far_reaching), self.least)
        )
        count, idle, retries = self.least, 0, _RETRIES
        for number in range(1, rounds + 1):
            self.budget.enter(f"Adapting the map, round {number}")
            report = self._try_all(maps, count, patient=idle > 0)
            # A map that is true to every draw lacks only reach, and each round adds to that.
            short = report.uncovered > REQUIRED.uncovered or not self._correctable(report)
            reaching = short and self.fitter.misfit < _NEARLY_EXACT
            idle = 0 if reaching or _improves(report, self.rounds[:-1]) else idle + 1
            # The better a map is, the less fruitless effort it is worth.
            stalled = idle > (
                report.efficiency < (REQUIRED if self.fitter.several else GOAL).efficiency
            )
            if self._exact or stalled or number == rounds or report.efficiency > enough:
                exposed = self._correct() and self.fitter.misfit < _NEARLY_EXACT
                if not (exposed and retries and number < rounds):
                    return
                idle, retries = 1, retries - 1
            broad = self._tempered(np.isfinite(self.sample.log_target).sum() / 5)
            maps = self.fitter.maps(broad, self._tempered(count / 5), stuck=idle > 0)
            count = max(self.least * 2**idle, self.final_draws * (report.efficiency > 0.7))
            count = count if 3 * count < self.budget.remaining else self.least

    def _try_all(self, maps: Iterable[Bijection], count: int, patient: bool) -> WeightDiagnostics:
        """Judge a round's maps. Unless `patient`, one that is nearly exact ends the round."""
        reports = []
        for proposal in map(Proposal, maps):
            report = self._try(proposal, count)
            if not report.faults(GOAL) and count < self.final_draws:
                report = self._try(proposal, self.final_draws)
            if not report.faults(GOAL):
                report = probe_tails(report, self.sample, self.laplace, self.least // 4)
            # What later draws reveal can expose an earlier map, however good that looked.
            rivals = [diagnose(self.target, self.best.batch, self.sample)] if self.best else []
            self.best = max([*rivals, report], key=self._rank)
            reports.append(report)
            if self._exact or (report.distance < _NEARLY_EXACT and not patient):
                break
        report = min(reports, key=lambda each: each.distance)
        self.rounds.append(
            Round(self.budget.spent, report.efficiency, report.distance, report.log_evidence)
        )
        return report

    def _correctable(self, report: WeightDiagnostics) -> bool:
        return report.efficiency > _LEAST_EFFICIENCY[self.fitter.several]

    def _correct(self) -> bool:
        """Draw from the best map until the weights are worth enough, if it needs and allows that.

        Returns whether these many draws have shown mass that the map leaves uncovered.
        """
        if not (best := self.best) or self._exact or not self._correctable(best):
            return False
        self.budget.enter("Correcting the draws")
        count = _CORRECTED * self.final_draws * len(best.batch) / best.effective_size
        self.best = self._try(best.batch.proposal, int(min(count, self.budget.remaining / 2)), 0)
        self.best = probe_tails(self.best, self.sample, self.laplace, self.least // 4)
        return self.best.uncovered > REQUIRED.uncovered

    def _draw(self, proposal: Proposal, count: int) -> ProposalDraws:
        return ProposalDraws.of(self.target, proposal, count, self.rng)

    def _try(self, proposal: Proposal, count: int, history: int = 4) -> WeightDiagnostics:
        batch, best = self._draw(proposal, count), self.best.batch if self.best else None
        self.sample.add(batch, history * count + self.final_draws, keep=best)
        return diagnose(self.target, batch, self.sample)

    def _rank(self, report: WeightDiagnostics) -> tuple[bool, float]:
        exact = len(report.batch) >= self.final_draws and not report.faults(GOAL)
        return exact, report.efficiency - report.distance - min(report.moment_error, 0.3)

    def _tempered(self, size: float) -> WeightedDraws:
        """Retained draws, with weights tempered until they are worth `size` draws."""
        log_weights = self.sample.log_weights
        if np.isfinite(log_weights).sum() < 20 + 2 * self.target.dim:
            raise FitError(
                "The density is zero, or fails, almost everywhere around the start. Declare its "
                "support with bounds, or change to parameters that are free to vary."
            )
        weights = tempered(log_weights, size)
        # A few heavy rows would be fitted as if they were features of the posterior.
        weights = np.minimum(weights, weights.sum() / (14 * np.sqrt(effective_size(weights))))
        kept = np.flatnonzero(weights > 1e-9 * weights.max())
        most = int(min(_MOST_FITTED_ROWS, effective_size(weights)))
        rows, weights = priority_sample(weights[kept], most, self.rng)
        return WeightedDraws(
            self.sample.free[kept[rows]], self.sample.log_target[kept[rows]], weights
        )

    def _outcome(self, report: WeightDiagnostics) -> Approximation:
        sample, batch, draws = self.sample, report.batch, None
        weights = relative(np.maximum(sample.log_weights, -1e300))
        evidence = report.log_evidence, report.log_evidence_error
        diagnostics = {"route": "importance sampling", **report.summary()}
        faults = [check.remedy for check in report.faults(GOAL)] or ["it was not fully checked"]
        even = weights.max() < REQUIRED.harmless[0] * weights.sum()
        trusted = (even or pareto_k(weights) < MOST_PARETO_K) and effective_size(
            weights
        ) > _LEAST_SIZE
        if corrected := not self._exact and trusted and self._correctable(report):
            error = np.sqrt(max(1 / effective_size(weights) - 1 / len(weights), 0))
            evidence = float(sample.log_weights.max() + np.log(weights.sum())), float(error)
            rows = resampled(weights, EXPORTED_CHAINS * (self.final_draws // 2), self.rng)
            draws = sample.free[rows].reshape(EXPORTED_CHAINS, -1, self.target.dim)
            worth = min(effective_size(np.bincount(rows) * 1.0), effective_size(weights))
            diagnostics["effective_sample_size"] = worth
        return Approximation(
            batch.proposal.bijection,
            *evidence,
            sample.free,
            weights,
            sample.log_target,
            draws,
            (batch.log_target - batch.log_map - evidence[0])[batch.own],
            np.array([each[:2] for each in self.rounds] or [(len(batch), report.efficiency)]),
            diagnostics,
            [] if corrected or self._exact else faults,
        )


def _improves(report: WeightDiagnostics, earlier: list[Round]) -> bool:
    """Whether the map is clearly closer to the posterior than all before, or finds more mass."""
    closer = all(max(report.distance, _NOISE) < 0.8 * each.distance for each in earlier)
    return closer or all(report.log_evidence > each.log_evidence + 1 for each in earlier)


def probe_tails(
    report: WeightDiagnostics, sample: MultipleImportanceSample, laplace: LaplaceMixture, count: int
) -> WeightDiagnostics:
    """Add draws from just past the map's edge while they find uncovered mass, and judge it again.

    A thin ridge can run on where the map has left it. No draw lands there, so no weight shows the
    loss. Small Gaussians with the density's own shape, set at the edge, do land there.
    """
    batch = report.batch
    rows = _early_ends(report)
    points, heights = batch.free[rows], batch.log_target[rows]
    for hop in range(_HOPS):
        rows = _heaviest(report, sample)
        points = np.concatenate([points[: _SITES * (hop == 0)], sample.free[rows]])
        heights = np.concatenate([heights[: _SITES * (hop == 0)], sample.log_target[rows]])
        if not (modes := laplace.local_gaussians(points, heights)):
            break
        probes = mixture_of(modes, np.ones(len(modes)))
        sample.add(ProposalDraws.of(laplace.target, Proposal(probes), count, laplace.rng))
        before, report = report, diagnose(laplace.target, batch, sample)
        if report.uncovered < 1.2 * before.uncovered + _SLIGHT or report.faults(REQUIRED):
            break
    return report


def _early_ends(report: WeightDiagnostics) -> Array:
    """The last good draws along those reference axes where good draws stop short of the tail."""
    batch = report.batch
    good = np.flatnonzero(batch.log_target - batch.log_map > report.log_evidence - 1)
    outward = np.hstack([batch.z[good], -batch.z[good]])
    reach = outward.max(axis=0, initial=0)
    return good[outward.argmax(axis=0)[np.argsort(reach)[: np.sum(reach < _EDGE)]]]


def _heaviest(report: WeightDiagnostics, sample: MultipleImportanceSample) -> Array:
    """The retained draws that hold most of the mass which the map is short of."""
    ratios = sample.log_target - sample.log_map(report.batch) - report.log_evidence
    weights = relative(sample.log_weights)
    short = np.flatnonzero(ratios > np.log(4))
    if weights[short].sum() < _SLIGHT * weights.sum():
        return short[:0]
    return short[np.argsort(-weights[short] * np.minimum(ratios[short], 10))[:_SITES]]
