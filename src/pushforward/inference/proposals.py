"""The next proposal maps, fitted to weighted draws by density matching and by likelihood."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.inference.density_matching import Match, match_density
from pushforward.inference.laplace import LaplaceMixture, mixture_of
from pushforward.maps.bijection import Bijection, Chain, layers
from pushforward.maps.causal_order import hub_scores
from pushforward.maps.families.elementwise import Columns, identity
from pushforward.maps.families.linear import LinearMap, skew_axes
from pushforward.maps.families.location_scale import fit_regressions
from pushforward.maps.families.mixture_em import fit_gaussian, fit_mixture
from pushforward.maps.families.rational_quadratic import MonotoneSpline
from pushforward.maps.families.scale_mixture import fit_scale_mixture

Order = tuple[int, ...]

# Few rows do to choose among maps, and fewer to start one. Only the chosen match needs many.
_SELECTION_ROWS, _STARTING_ROWS, _MATCHED_ROWS = 2500, 1000, 8000
# The typical error in log density at which a map is as good as exact.
_EXACT = 0.02
# A mode with this share of the mass needs no mixture. Otherwise EM starts from so many modes.
_ALONE, _MOST_MEMBERS = 0.998, 64
# Regressions lose their digits on a ridge that is this many times longer than wide.
_THIN_RIDGE = 300.0
# The first skew axis is turned while that promises to remove this share of the misfit.
_LEAST_TURN_GAIN, _MOST_TURNS = 0.03, 5
# Turned axes that leave more misfit than this are in a local optimum, and are chosen afresh.
_SOUND_AXES, _AXIS_STEPS = 0.1, 10
# Knots and slopes of a spline that is the identity up to 0, and then ever flatter.
_COMPRESSION = np.array([[0, 1, 4], [0, 0.5, 0.9], [1, 0.25, 0.08]])


class WeightedDraws(NamedTuple):
    """Weighted draws in random order, with the log density at each."""

    values: Array
    log_target: Array
    weights: Array

    def first(self, count: int) -> "WeightedDraws":
        return WeightedDraws(*(field[:count] for field in self))

    def pulled(self, bijection: Bijection) -> "WeightedDraws":
        values, log_det = bijection.pull(self.values)
        return WeightedDraws(values, self.log_target - log_det, self.weights)


class ProposalFitter:
    """Offers one map of each kind in turn. It remembers which order of columns served last."""

    def __init__(self, laplace: LaplaceMixture) -> None:
        self.rng, self.open_sides, self.modes = laplace.rng, laplace.target.sides, laplace.shares()
        heaviest = next(iter(self.modes))
        self.several = self.modes[heaviest] < _ALONE
        self.front = Chain(
            (mixture_of([heaviest], np.ones(1)),) * (heaviest.elongation > _THIN_RIDGE)
        )
        self.order: Order = tuple(range(len(self.open_sides)))
        self.rotated, self.misfit = False, np.inf
        self.axes: LinearMap | None = None

    def maps(self, broad: WeightedDraws, draws: WeightedDraws, stuck: bool) -> Iterator[Bijection]:
        """A map matched to the log density at `broad` rows, then one fitted to `draws` alone."""
        tails = _tail_compression(draws.values, self.open_sides)
        if self.several:
            # EM takes the last member for its broad one, and drops it.
            modes = [*self.modes][:_MOST_MEMBERS]
            start = mixture_of(modes + modes[:1], np.array([*map(self.modes.get, modes), 1e-3]))
            yield Chain((fit_mixture(draws.values, draws.weights, self.rng, start=start), *tails))
            if not stuck:
                return
        matched = self._matched(broad.pulled(self.front), stuck)
        yield Chain((*layers(matched), *self.front.parts, *tails))
        yield Chain((self._likeliest(draws.pulled(self.front)), *self.front.parts, *tails))

    def _matched(self, rows: WeightedDraws, stuck: bool) -> Bijection:
        if stuck or self.misfit == np.inf:
            self.axes = self.axes if self.rotated and self.misfit < _SOUND_AXES else None
            trials: dict[Order | None, tuple[Bijection, float]] = {}
            for order in self._orders(rows):
                trials[order] = self._match(rows, _SELECTION_ROWS, order)
                if trials[order][1] < _EXACT:
                    break
            # The parameters' own axes keep conditioning exact, so others must be clearly better.
            best = min(trials, key=lambda order: trials[order][1] * (1 if order else 1.25))
            self.order, self.rotated, self.misfit = best or self.order, not best, trials[best][1]
            if len(rows.values) < 1.5 * _SELECTION_ROWS:
                return trials[best][0]
        matched, self.misfit = self._match(
            rows, _MATCHED_ROWS, None if self.rotated else self.order
        )
        return matched

    def _match(
        self, rows: WeightedDraws, most: int, order: Order | None
    ) -> tuple[Bijection, float]:
        """The matched map and its misfit, for columns in this order, or else along skew axes.

        Moments give the direction of a bent ridge only roughly, and a thin ridge folds back over a
        rough one. So the first axis is turned to suit the log density.
        """
        if order:
            return _match(rows.first(most), order)[:2]
        starts, rows = [self.axes] if self.axes else _first_axes(rows), rows.first(most)
        trials = [(axes, _match(rows.pulled(axes), None)) for axes in starts]
        axes, best = min(trials, key=lambda trial: trial[1].misfit)
        for _ in range(_MOST_TURNS):
            if best.gain < _LEAST_TURN_GAIN or best.misfit < _EXACT / 5:
                break
            turned = replace(axes, matrix=axes.matrix - np.outer(axes.matrix[:, 0], best.shear))
            if (rival := _match(rows.pulled(turned), None)).misfit > best.misfit:
                break
            axes, best = turned, rival
        self.axes = axes
        return Chain((best.bijection, axes)), best.misfit

    def _orders(self, rows: WeightedDraws) -> list[Order | None]:
        """None stands for skew axes. Models list their hyperparameters first or last."""
        given = range(rows.values.shape[1])
        hubs_first = np.argsort(-hub_scores(rows.values, rows.weights))
        orders: list[Any] = [hubs_first, given[::-1], given]
        own: list[Order | None] = [*dict.fromkeys(tuple(map(int, order)) for order in orders)]
        return [None, *own] if self.rotated else [*own, None] if len(given) > 1 else own

    def _likeliest(self, rows: WeightedDraws) -> Bijection:
        """The family that does best on held-out rows, fitted to all."""
        families: list[Callable[[Array, Array], Bijection]] = [
            partial(fit_regressions, order=self.order),
            fit_scale_mixture,
            partial(fit_mixture, rng=self.rng),
        ]
        cut = min(_SELECTION_ROWS, 3 * len(rows.values) // 4)
        training, points = (rows.values[:cut], rows.weights[:cut]), rows.values[cut:]
        # A single stray row must not decide the choice.
        floor = fit_gaussian(*training).log_density(points) - 10
        scores = [np.fmax(family(*training).log_density(points), floor) for family in families]
        return families[int(np.argmax(scores @ rows.weights[cut:]))](rows.values, rows.weights)


def _first_axes(rows: WeightedDraws) -> list[LinearMap]:
    """A funnel's scale is the first skew axis. A ridge's direction is near one of the first two."""
    axes = skew_axes(rows.values, rows.weights)
    white, eye = axes.pull(rows.values)[0], np.eye(len(axes.centre))
    turns = [_along_ridge(white, rows.weights, np.roll(eye, -k, axis=1)) for k in range(2)]
    return [axes, replace(axes, matrix=axes.matrix @ min(turns, key=lambda turn: turn[1])[0])]


def _along_ridge(white: Array, weights: Array, turn: Array) -> tuple[Array, float]:
    """Gauss-Newton steps to a first axis whose square is linear in the columns, as on a parabola.

    Also returns the share of that square's variance which is left.
    """
    root = np.sqrt(weights / weights.sum())
    for _ in range(_AXIS_STEPS):
        along, across = np.hsplit(white @ turn, [1])
        terms = np.column_stack([along * across, white, np.ones(len(white))]) * root[:, None]
        slopes = np.linalg.lstsq(terms, squares := along[:, 0] ** 2 * root)[0]
        turn[:, 0] -= turn[:, 1:] @ slopes[: across.shape[1]] / 2
        turn = np.linalg.qr(turn).Q
    left = np.sum((squares - terms @ slopes) ** 2)
    return turn, left / (squares @ squares - (squares @ root) ** 2)


def _match(rows: WeightedDraws, order: Order | None) -> Match:
    values, _, weights = rows.first(_STARTING_ROWS)
    return match_density(fit_regressions(values, weights, order), *rows, sheared=not order)


def _tail_compression(points: Array, open_sides: Array) -> tuple[Bijection, ...]:
    """A layer that slows one-sided columns beyond the furthest draw, if there are any.

    They pass through an exponential, which turns a slightly wide tail into huge values.
    """

    def compress(column: Array, side: int) -> Bijection:
        if not side:
            return identity(1)
        end = np.max(side * column)
        z, y, slopes = end + _COMPRESSION[0], end + _COMPRESSION[1], _COMPRESSION[2]
        return (
            MonotoneSpline(z, y, slopes)
            if side > 0
            else MonotoneSpline(-z[::-1], -y[::-1], slopes[::-1])
        )

    return (Columns(tuple(map(compress, points.T, open_sides))),) if open_sides.any() else ()
