"""Drops the effects that do not pay for their parameters."""

import numpy as np

from pushforward.arrays import Array
from pushforward.reconstruction.estimation import Estimate, estimate
from pushforward.reconstruction.model import TERMS
from pushforward.reconstruction.prior import layout

# What a parameter must add, in nats. Real objects have most effects to some degree, so this is less
# than Schwarz's price. An effect that is not there passes about one time in thirty.
_PRICE = 2.0
# Correlated noise absorbs what else is amiss. Without it T ripples to do so, and so it is cheaper.
_CORRELATION_PRICE = 0.7
# Refits differ by this much for no other reason than their cells: in nats, and in nats an object.
_SLACK, _RELATIVE_SLACK = 6.0, 0.01


def simplified(full: Estimate, rounds: int) -> Estimate:
    """Without the effects that do not pay, by backward elimination with Wald's statistic."""
    model, parts = full.model, layout(full.model)
    covariance, moved = full.covariance.copy(), np.zeros(len(full.covariance))
    nulls, prices = {}, dict.fromkeys(model.effects, 0.0)
    for name, value in model.terms.items():
        if (term := TERMS[name]).effect:
            price = _CORRELATION_PRICE if term.effect == "correlation" else _PRICE
            prices[term.effect] += price * max(full.freedom[parts[name]].sum(), 0.7)
        if term.effect and term.to_null:
            nulls[term.effect] = parts[name], term.to_null(value).ravel()

    def profit(effect: str) -> float:
        part, null = nulls[effect]
        step = null - moved[part]
        return float(step @ np.linalg.solve(covariance[part, part], step) / 2 - prices[effect])

    simpler: list[tuple[set[str], Array]] = []
    while nulls and profit(worst := min(nulls, key=profit)) < 0:
        part, null = nulls.pop(worst)
        pull = np.linalg.solve(covariance[part, part], covariance[part]).T
        moved = moved + pull @ (null - moved[part])
        covariance -= pull @ covariance[part]
        simpler.append(((simpler[-1][0] if simpler else model.effects) - {worst}, moved))
    # The statistic holds for small steps, so a refit has the last word.
    slack = _SLACK + _RELATIVE_SLACK * full.count
    while simpler:
        kept, step = simpler[-1]
        starts = [full.simpler(one.with_effects(kept)) for one in (model, full.moved(step).model)]
        if (simple := estimate(min(starts, key=Estimate.cost), rounds)).merit > full.merit - slack:
            return simple
        simpler = simpler[: len(simpler) * 2 // 3]
    return full
