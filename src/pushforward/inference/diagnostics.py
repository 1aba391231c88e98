"""How far a map is from the posterior, judged by importance weights, and whether that will do.

The weights' tail is judged by Pareto k (Vehtari et al. 2024, https://arxiv.org/abs/1507.02646).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pushforward.arrays import Array
from pushforward.diagnostics import Check
from pushforward.inference.importance import MultipleImportanceSample, ProposalDraws
from pushforward.inference.target import Target
from pushforward.maps.bijection import Bijection
from pushforward.numerics.weights import effective_size, log_mean, pareto_k, relative

# A fit's draws are worth this many, which gives a mean to a hundredth of a standard deviation.
EFFECTIVE_DRAWS = 10_000
# Draws that no chains made are cut into this many, since ArviZ's R-hat needs several.
EXPORTED_CHAINS = 4
# Mass is uncovered where the posterior is this many times as dense as the map, and stray where
# the map is this many times as dense as the posterior.
_MISMATCH = 20.0
# Above this, averages under importance weights are unreliable.
MOST_PARETO_K = 0.7
# The quantiles that mark a column's bulk, and its far ends.
_LEVELS = np.array([1e-4, 0.05, 0.95, 1 - 1e-4])


@dataclass(frozen=True)
class AccuracyLimits:
    """Limits on the figures of a `WeightDiagnostics`."""

    efficiency: float
    moment_error: float
    uncovered: float
    stray: float
    # A high Pareto k is harmless while the largest weight and the distance are below these.
    harmless: tuple[float, float]


# A map that meets the goal stands for the posterior by itself. One that meets only what is
# required may be conditioned, but its draws are corrected.
GOAL = AccuracyLimits(
    0.8, moment_error=0.045, uncovered=0.002, stray=0.0005, harmless=(0.001, 0.025)
)
REQUIRED = AccuracyLimits(0.5, moment_error=0.1, uncovered=0.005, stray=1.0, harmless=(0.002, 1.0))


@dataclass(frozen=True, eq=False)
class WeightDiagnostics:
    """docs/methods/inference.md defines each figure. The defaults are the worst possible."""

    batch: ProposalDraws
    log_evidence: float = -np.inf
    log_evidence_error: float = np.inf
    variance: float = np.inf
    effective_size: float = 0.0
    efficiency: float = 0.0
    pareto_k: float = np.inf
    largest_share: float = 1.0
    distance: float = 1.0
    moment_error: float = np.inf
    uncovered: float = 1.0
    stray: float = 1.0

    def summary(self) -> dict[str, float]:
        return {
            "variance_diagnostic": self.variance,
            "checked_draws": len(self.batch),
            "effective_sample_size": self.effective_size,
            "efficiency": self.efficiency,
            "pareto_k": self.pareto_k,
            "moment_error": self.moment_error,
            "uncovered_mass": self.uncovered,
        }

    def faults(self, limits: AccuracyLimits) -> list[Check]:
        """The checks that the map fails. Each one's `remedy` is a clause that gives the cause."""
        efficiency = f"its efficiency is {self.efficiency:.0%}, below {limits.efficiency:.0%}"
        uncovered = f"it leaves {self.uncovered:.1%} of the mass uncovered"
        moments = f"its means or spreads are off by {self.moment_error:.2g} standard deviations"
        stray = f"{self.stray:.2%} of its draws stray from the density"
        tail = f"its Pareto k is {self.pareto_k:.2g}, above {MOST_PARETO_K}"
        share, distance = limits.harmless
        harmless = self.largest_share < share and self.distance < distance
        checks = [
            Check("efficiency", -self.efficiency, -limits.efficiency, efficiency),
            Check("uncovered mass", self.uncovered, limits.uncovered, uncovered),
            Check("moment error", self.moment_error, limits.moment_error, moments),
            Check("stray draws", self.stray, limits.stray, stray),
            Check("Pareto k", 0 if harmless else self.pareto_k, MOST_PARETO_K, tail),
        ]
        return [check for check in checks if not check.passed]


@dataclass(frozen=True, eq=False)
class Approximation:
    """What a route has made of the density, in free coordinates.

    Attributes:
        points: Draws of the density itself under `weights`, with their log densities `heights`.
        draws: (chains, n, d) draws to hand out, if the map's own are not accurate enough.
        log_weights: Of the map's own draws, less the log evidence.
        progress: Rows of the evaluations so far, and the efficiency that they bought.
        faults: A clause for each check that failed. With none, the answer stands.
    """

    bijection: Bijection
    log_evidence: float
    log_evidence_error: float
    points: Array
    weights: Array
    heights: Array
    draws: Array | None
    log_weights: Array
    progress: Array
    diagnostics: dict[str, Any]
    faults: list[str]


def diagnose(
    target: Target, batch: ProposalDraws, sample: MultipleImportanceSample
) -> WeightDiagnostics:
    """Judge a map on its own fresh batch, and on what all retained draws show of the posterior."""
    log_weights = batch.log_target - batch.log_proposal
    if not np.isfinite(log_weights).any():
        return WeightDiagnostics(batch)
    posterior, mapped = relative(log_weights), np.exp(batch.log_map - batch.log_proposal)
    # The map's own weights are known to average 1, so dividing by them cancels shared noise.
    log_evidence = log_mean(log_weights) - np.log(mapped.mean())
    posterior, mapped = posterior / posterior.sum(), mapped / mapped.sum()
    overall, log_map = relative(sample.log_weights), sample.log_map(batch)
    ratios = (sample.log_target - log_map - log_evidence) / np.log(_MISMATCH)
    points, own = target.located(sample.free)[0], relative(log_map - sample.log_proposal)
    return WeightDiagnostics(
        batch,
        log_evidence=float(log_evidence),
        log_evidence_error=float(np.linalg.norm(posterior - mapped)),
        variance=variance_diagnostic((batch.log_target - batch.log_map)[batch.own]),
        effective_size=effective_size(posterior),
        efficiency=min(1.0, effective_size(posterior) / effective_size(mapped)),
        pareto_k=pareto_k(posterior),
        largest_share=float(posterior.max()),
        distance=float(np.abs(posterior - mapped).sum() / 2),
        moment_error=_moment_error(points, overall, own, stray=ratios < -1),
        uncovered=float(np.average(ratios > 1, weights=overall)),
        stray=float(np.average(ratios < -1, weights=own)),
    )


def _moment_error(points: Array, posterior: Array, mapped: Array, stray: Array) -> float:
    """The worst error of a mean or a standard deviation, in standard deviations."""
    posterior, mapped, errors = posterior / posterior.sum(), mapped / mapped.sum(), []
    for unsorted in np.nan_to_num(points.T):
        order = np.argsort(unsorted)
        column, true, own = unsorted[order], posterior[order], mapped[order]
        far_low, low, high, far_high = np.interp(_LEVELS, true.cumsum(), column)
        span, centre = high - low or 1.0, (low + high) / 2
        # What is rarer than this in the map does not show in anyone's draws.
        ends = np.interp([2e-6, 1 - 2e-6], own.cumsum(), column)
        column = (np.clip(column, min(ends[0], far_low), max(ends[1], far_high)) - centre) / span
        errors.append((own * stray[order]) @ column**2 / (2 * true @ column**2))
        # Heavy tails may have no moments, so only the stray draws above count in full.
        if far_high - far_low > 6 * span:
            column = np.clip(column, -2.5, 2.5)
        column -= true @ column
        std, shift = np.sqrt(true @ column**2) + 1e-100, own @ column
        errors += [abs(shift) / std, abs(np.sqrt(own @ (column - shift) ** 2) / std - 1)]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def variance_diagnostic(log_weights: Array) -> float:
    """Half the variance of the log weights of a map's own draws, which approximates its KL.

    Draws of zero density are left out and the lowest 1% are raised to that quantile: a few wasted
    draws do no harm, yet they could make the variance as large as they like.
    """
    finite = log_weights[np.isfinite(log_weights)]
    if not len(finite):
        return np.inf
    with np.errstate(over="ignore"):
        return float(np.maximum(finite, np.quantile(finite, 0.01)).var() / 2)
