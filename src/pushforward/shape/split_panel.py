"""The forms of a field's cells, without the bias that few tracks give.

The likeliest outline of a cell hugs its tracks. Summed over many cells, that passes for a flat form
or a lost side. The bias is inversely proportional to a cell's tracks, so it doubles when these are
dealt into two cells, and can be subtracted: the split-panel jackknife (Dhaene and Jochmans
2015, https://doi.org/10.1093/restud/rdv007).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pushforward.arrays import Array
from pushforward.progress import announce
from pushforward.shape.diffusion.focus import window_of
from pushforward.shape.diffusion.kinetics import SPREAD_BY_HEIGHT
from pushforward.shape.diffusion.likelihood import derivatives
from pushforward.shape.population import LEAST_TRACKS, FieldFit
from pushforward.shape.rods import FORM, FieldLikelihood, FieldParameters

# Where a fit with a lost side may start: upper edges, whether the focus is centred, and by how much
# the log height is lowered further.
_STARTS = list(product((0.3, 0.5, 0.7, 0.9), (False, True), (0.0, 0.1)))
# Places count up to three times over in the likelihood. A window's three parameters have a price.
_OVERCOUNT, _WINDOW_PRICE = 3.0, 4.0
# For each cell, the error that the log odds of a lost side have from where slow fits come to stop.
_UNSETTLED = 0.04
# The error in the log height that remains with unlimited data, without and with a lost side.
_MODEL_ERRORS = (0.02, 0.05)
# The share of the bias that may remain, as it is not quite proportional.
_LEFT_OVER = 0.4
# Turgor makes walled cells round in section, and others may have any. These are the standard
# deviations of the log of height over width in the two cases, which are taken as equally likely.
_SECTIONS = np.array([0.015, 0.3])
# The log of height over width on which free sections become rare.
_UPRIGHT = 0.1
# So many cells show the bias and a lost side to well within the errors of the model.
_MOST_JUDGED = 200
_HEIGHT, _MOST_STEPS = 5, 10


@dataclass(frozen=True)
class Forms:
    """`at` is the `fit` less its bias. `doubt` is the variance of the log height that is not from
    sampling, and `spread_bias` the bias in the log of the steps' spread."""

    fit: FieldFit
    at: FieldParameters
    doubt: float
    spread_bias: float

    @property
    def flatness(self) -> float:
        """The mean log of height over width."""
        return float(self.at.cells[:, _HEIGHT].mean())

    @property
    def height_error(self) -> float:
        """Of the log, in the common form."""
        return float(np.sqrt(self.fit.sandwich[2, 2] + self.doubt))

    def errors(self, measure: Callable[[Array], Array]) -> Array:
        """The standard error of the log of a measure of each cell, with the common form's share."""
        at, model = self.at, self.fit.model
        _, slopes = derivatives(lambda cells, _: np.log(measure(cells.T)), at.cells.T, np.zeros(0))
        slopes = slopes.T
        own = np.linalg.solve(model.blocks, slopes[..., None])[..., 0]
        shared = np.pad(slopes[:, FORM], ((0, 0), (0, len(at.shared) - 5)))
        shared -= np.einsum("ci,cij->cj", own, model.links)
        variances = np.vecdot(own, slopes) + np.vecdot(shared @ self.fit.sandwich, shared)
        return np.sqrt(variances + self.doubt * slopes[:, _HEIGHT] ** 2)


class _Bias(NamedTuple):
    """In the mean of a cell's parameters, and in the log of the steps' spread."""

    form: Array
    spread: float


def unbiased_forms(even: FieldFit) -> Forms:
    """With or without a lost side, whichever is likelier."""
    announce("Fitting halves of the cells' tracks")
    judged = _sample(even)
    lost = _with_window(judged)
    halves = _halves(judged, lost)
    # Twice as many cells that each hug twice as much gain four times as much by it.
    gain = judged.cost - lost.cost
    hugging = max(halves[0].cost - halves[1].cost - gain, 0) / 3
    odds = (gain - hugging) / _OVERCOUNT - _LEFT_OVER * hugging
    odds = odds / (1 + _UNSETTLED * len(judged.at.own)) - _WINDOW_PRICE
    if np.median(_tracks(even)) < 2 * LEAST_TRACKS:
        # Halves so small hug no more than the wholes do, and say nothing on the two models.
        odds = 0
    biases = _bias(judged, halves[0]), _bias(lost, halves[1])
    without, within = _corrected(judged, biases[0]), _corrected(lost, biases[1])
    # Cells that only a lost side would make round probably have one.
    odds += np.log(_sections(within).sum() / _sections(without).sum())
    doubt = expit(-abs(odds)) * (within.flatness - without.flatness) ** 2
    if judged is even:
        chosen = within if odds > 0 else without
    elif odds > 0:
        whole = _refitted(replace(even, at=lost.at._replace(own=even.at.own)))
        chosen = _corrected(whole, biases[1])
    else:
        chosen = _corrected(even, biases[0])
    return _rounded(replace(chosen, doubt=chosen.doubt + doubt))


def _sample(fit: FieldFit) -> FieldFit:
    """The fit of an even spread of the cells, if they are many."""
    count = len(fit.at.own)
    if count <= _MOST_JUDGED:
        return fit
    chosen, numbers = np.arange(_MOST_JUDGED) * count // _MOST_JUDGED, np.full(count, -1)
    numbers[chosen] = np.arange(_MOST_JUDGED)
    likelihood = fit.likelihood.regrouped(numbers[fit.likelihood.cell])
    return _refitted(FieldFit(likelihood, fit.at._replace(own=fit.at.own[chosen]), fit.spreads))


def _sections(forms: Forms) -> Array:
    """The density of the common section if it is round, and if it is free."""
    variances = _SECTIONS**2 + forms.height_error**2
    # A cell rests on its widest side, so a free section is seldom taller than wide.
    upright = np.array([1, min(2 * expit(-forms.flatness / _UPRIGHT), 1)])
    return upright * np.exp(-(forms.flatness**2) / variances / 2) / np.sqrt(variances) + 1e-300


def _rounded(forms: Forms) -> Forms:
    """With the posterior mean of the common section. Its error is left as it is."""
    chances, kept = _sections(forms), _SECTIONS**2 / (_SECTIONS**2 + forms.height_error**2)
    shift = forms.flatness * (np.average(kept, weights=chances) - 1)
    at = forms.at._replace(own=forms.at.own + shift * np.eye(8)[_HEIGHT])
    return replace(forms, at=at, spread_bias=forms.spread_bias - SPREAD_BY_HEIGHT * shift)


def _with_window(even: FieldFit) -> FieldFit:
    """From cells no taller than round. Tall ones would match the rim's crowding nearly as well."""
    excess = max(even.at.cells[:, _HEIGHT].mean(), 0)
    starts = (
        replace(even, at=even.at.with_window(window_of(ceiling, 0.5, centred), excess + further))
        for ceiling, centred, further in _STARTS
    )
    return _settled(min(starts, key=lambda start: start.cost))


def _halves(even: FieldFit, lost: FieldFit) -> tuple[FieldFit, FieldFit]:
    """Both fits with each cell in two. The outlines hug alike, so the first starts the second."""
    own = even.at.own.repeat(2, axis=0)
    dealt = FieldFit(_dealt(even.likelihood), even.at._replace(own=own), even.spreads)
    found = dealt.descent(_MOST_STEPS)
    # Halves always have some way to go, so a stop at once means a poor first step.
    first = found.point if found.steps > 2 else _settled(found.point)
    change = first.at.shared - even.at.shared
    shift = even.at._replace(shared=change).with_window(np.zeros(3), 0).shared
    start = FieldParameters(first.at.own, lost.at.shared + shift, loses_side=True)
    return first, _settled(replace(first, at=start))


def _dealt(likelihood: FieldLikelihood) -> FieldLikelihood:
    """With each cell's tracks dealt in turn into two cells."""
    steps, cell = likelihood.steps, likelihood.cell
    firsts = np.flatnonzero(steps.place == 0)
    # By time, which neither a track's label nor its place on the cell decides.
    order = np.lexsort((steps.squares[firsts], likelihood.clock[firsts, 0], cell[firsts]))
    return likelihood.regrouped(2 * cell + (np.argsort(order) % 2)[np.cumsum(steps.place == 0) - 1])


def _tracks(fit: FieldFit) -> Array:
    return np.bincount(fit.likelihood.cell[fit.likelihood.steps.place == 0])


def _refitted(fit: FieldFit) -> FieldFit:
    return fit.descent(_MOST_STEPS).point


def _settled(fit: FieldFit) -> FieldFit:
    """A window's first steps often gain little, which would pass for convergence."""
    return _refitted(_refitted(fit))


def _bias(fit: FieldFit, half: FieldFit) -> _Bias:
    form = np.zeros(8)
    form[FORM] = half.at.cells[:, FORM].mean(axis=0) - fit.at.cells[:, FORM].mean(axis=0)
    spreads = [one.likelihood.mobility(one.at).spreads.max() for one in (half, fit)]
    return _Bias(form, float(np.log(spreads[0] / spreads[1])))


def _corrected(fit: FieldFit, bias: _Bias) -> Forms:
    # Each outline hugs its own tracks, but the height is mostly the common form's.
    shares, tracks = np.ones_like(fit.at.own), _tracks(fit)
    shares[:, 3:5] = 1 / (tracks * np.mean(1 / tracks))[:, None]
    doubt = _MODEL_ERRORS[fit.at.loses_side] ** 2 + (_LEFT_OVER * bias.form[_HEIGHT]) ** 2
    return Forms(fit, fit.at._replace(own=fit.at.own - shares * bias.form), doubt, bias.spread)
