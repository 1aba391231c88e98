"""A flow, and whether it is worth its time beside the other families.

The others are fitted to a few rows first. A short training on their residuals shows whether they
leave structure behind. Only then is a flow trained, and if it leads by more than they could gain
from more rows, they are dropped.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pushforward.accelerator import Devices
from pushforward.arrays import Array, batches
from pushforward.io.files import PathLike
from pushforward.maps.bijection import Bijection, Chain, layers, log_normal
from pushforward.maps.deadline import out_of_time, seconds_left, time_limit
from pushforward.maps.diagnostics import check_held_out
from pushforward.maps.families.flow import Flow, in_context
from pushforward.maps.families.flow_training import Plan, Trainer
from pushforward.maps.families.linear import LinearMap
from pushforward.maps.families.marginal import fit_marginals, only_sharp
from pushforward.maps.families.mixture_em import fit_gaussian, fit_mixture
from pushforward.maps.holdout import FittedMap, Split, simplest_of_best
from pushforward.progress import announce

# The other families start on so many rows, where a table has several times as many.
FIRST_ROWS, _LARGE = 2000, 5
# On fewer rows a flow does not beat them.
_LEAST_ROWS = 2500
# A flow is not refitted, so it holds out only a tenth of the rows, within these limits.
_JUDGING_ROWS = (400, 4000)
# The training on residuals sees so many rows, for this share of a flow's steps or for so many.
_TRIAL_ROWS, _TRIAL_SHARE, _TRIAL_STEPS = 16_000, 0.08, 80
# It must gain so many nats a row.
_LEAST_GAIN = 0.02
# In standard errors. Held-out rows do not score so far below a family's own by chance.
_OVERFIT = 4
# In nats a column. Marginal maps must gain this, since they blur what runs across the columns.
_MARGINAL_GAIN = 0.01
# They need not be exact, since the flow makes up the difference.
_MARGINAL_ROWS = 20_000
# Of a time limit, the share for them, and for each of the two mixtures that judge them.
_MARGINAL_SHARE = 0.03
_BATCH = 65_536


def is_large(split: Split) -> bool:
    return len(split.values) - split.cut > _LARGE * FIRST_ROWS


@dataclass
class FlowEntry:
    """A flow for some `columns` of `split`, inside the map `outer`, given a `context`.

    The context is (features, n), in single precision.
    """

    split: Split
    columns: list[int]
    context: Array
    outer: Bijection
    rng: np.random.Generator
    tried: bool = False
    fitted: FittedMap | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        cut = int(np.clip(len(self.split.values) // 10, *_JUDGING_ROWS))
        self.split = replace(self.split, cut=min(cut, self.split.cut))

    def fit(self, rival: float = -np.inf, checkpoint: PathLike | None = None) -> FittedMap:
        """Train the flow, or give up on it once it cannot hope for a `rival` mean log density."""
        split, devices, outer = self.split, Devices.found(), self._whitening()
        points = np.empty((len(split.values), len(self.context) + len(self.columns)), np.float32)
        for rows in batches(len(points), _BATCH):
            points[rows] = np.c_[self.context[:, rows].T, outer.pull(self._own(rows))[0]]
        shift = np.average(outer.pull(self._own(slice(split.cut)))[1], weights=split.held_out[1])
        plan = Plan.of(split.training[1].sum(), len(self.columns), devices.accelerated)
        if rival == -np.inf:
            # No family has failed along the columns' own axes, so few rows should barely turn them.
            plan = plan._replace(linear_share=plan.linear_share**2)
        trainer = Trainer(replace(split, values=points), len(self.context), plan, devices, self.rng)
        announce("Training the flow")
        progress = trainer.run(rival - shift, checkpoint)
        summary = {
            "chosen": f"neural flow of width {plan.width} and depth {plan.couplings + 1}",
            "steps": progress.step,
            "converged": progress.step >= progress.end,
            "devices": trainer.devices.count,
        }
        flow = Chain(layers(Flow(tuple(progress.best)), outer))
        return FittedMap(flow, flow, summary, {}, [s + shift for s in progress.curve], split.cut)

    def beating(
        self, leader: Bijection, seen: tuple[Array, Array], growing: bool = True
    ) -> FittedMap | None:
        """The flow, if it beats `leader` as fitted to the rows `seen`, or if `growing`, to all."""
        (held, weights), cut = self.split.held_out, self.split.cut
        theirs = leader.log_density(held)
        own = np.average(leader.log_density(seen[0][:FIRST_ROWS]), weights=seen[1][:FIRST_ROWS])
        unseen = 1 - len(seen[0]) / (len(self.split.values) - cut)
        if not self.tried and self._is_promising(leader, theirs, own):
            self.fitted = self.fit(np.average(theirs, weights=weights))
        self.tried = True
        if not self.fitted:
            return None
        flow = in_context(Chain(layers(self.fitted.trial)), self.context[:, :cut])
        results = np.array([theirs, flow.log_density(self._own(slice(cut)))])
        means = simplest_of_best(results, weights, [0, 1])[1]
        self.fitted.candidates[self.fitted.summary["chosen"]] = float(means[1])
        # With all rows, a family gains about as much as it overfits a few.
        hope = unseen * max(own - means[0], 0) if growing and not out_of_time() else 0
        return self.fitted if means[1] > means[0] + hope else None

    def _is_promising(self, leader: Bijection, scores: Array, own: float) -> bool:
        """Whether `leader` leaves room, given its held-out `scores` and its `own` rows' mean."""
        (values, weights), cut, dim = self.split.everything, self.split.cut, len(self.columns)
        if len(values) < _LEAST_ROWS or dim == 1 or out_of_time():
            return False
        z = leader.scores(values[:cut], self.rng)[:, self.columns]
        check = check_held_out(z, scores, self.split.held_out[1])[0]
        overfit = (own - check["held_out_log_likelihood"]) / check["held_out_standard_error"]
        # On a small table, residuals are those of its own rows, in which overfitting hides all.
        if not check["normality_passed"] or (overfit > _OVERFIT and not is_large(self.split)):
            return True
        # The test sees pairs of columns, and is blind to dependence among more.
        if dim + len(self.context) == 2:
            return False
        announce("Looking for structure that a flow would find")
        rows = slice(cut + _TRIAL_ROWS)
        z = leader.scores(values[rows], self.rng)[:, self.columns]
        plan = Plan.of(weights.sum(), dim)
        steps = max(_TRIAL_STEPS, int(_TRIAL_SHARE * plan.steps))
        plan = Plan.of(weights[rows].sum(), dim)._replace(steps=steps)
        split = Split(np.c_[self.context[:, rows].T, z].astype(np.float32), weights[rows], cut)
        goal = np.average(log_normal(z[:cut]), weights=weights[:cut]) + _LEAST_GAIN
        with time_limit(_TRIAL_SHARE * seconds_left()) as deadline:
            curve = (
                Trainer(split, len(self.context), plan, Devices(), self.rng).run(goal=goal).curve
            )
        # Where time is too short to look, the flow's own training must show.
        return deadline.reached or max(curve) > goal

    def _whitening(self) -> Chain:
        """The map from uncorrelated columns of unit spread to the data."""
        some = self.split.thinned(_MARGINAL_ROWS, self.rng)
        values, weights = some.training
        values = self.outer.pull(values[:, self.columns])[0]
        held = self.outer.pull(some.held_out[0][:, self.columns])[0]
        with time_limit(seconds := _MARGINAL_SHARE * seconds_left()):
            full = fit_marginals(values, weights)
        choices = only_sharp(full, values, weights), full

        def scores(marginals: Bijection) -> Array:
            points = marginals.pull(values[:FIRST_ROWS])[0]
            with time_limit(seconds):
                mixture = fit_mixture(points, weights[:FIRST_ROWS], self.rng)
            return Chain((mixture, marginals)).log_density(held)

        means = simplest_of_best(np.array(list(map(scores, choices))), some.held_out[1], [0, 1])[1]
        marginals = choices[int(means[1] - means[0] > _MARGINAL_GAIN * len(self.columns))]
        normal = fit_gaussian(marginals.pull(values)[0], weights)
        return Chain(layers(LinearMap(normal.means[0], normal.factors[0]), marginals, self.outer))

    def _own(self, rows: slice) -> Array:
        return self.split.values[rows][:, self.columns]
