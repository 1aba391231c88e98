"""Chooses the delays, the kernels and the networks, by forecasts of held-out readings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.dynamics.draft import Draft
from pushforward.dynamics.ensemble import Ensemble
from pushforward.dynamics.linear import MOST_COEFFICIENTS
from pushforward.dynamics.series import Series
from pushforward.dynamics.strides import Blocks
from pushforward.dynamics.trials import Trial
from pushforward.dynamics.windows import KernelFit, Window
from pushforward.progress import announce

_LAGS = (1, 2, 4, 8, 16, 28, 48)
_WIDTHS, _RIDGES = (0.35, 0.6, 1.0), (1e-1, 1e-2, 1e-3, 1e-5)
_KERNELS, _NETWORKS, _BRIEF_STRIDES = 3, 4, 32
# Without a trace of noise, nothing would pull a forecast back to the attractor.
_JITTER = 5e-5
_LEAST_GAIN, _CLEAR_GAIN, _TOLERATED_LOSS = 0.005, 0.1, 0.3


class _Judged(NamedTuple):
    gain: float
    draft: Draft


_Judge = Callable[[Draft], _Judged]


def lag_choices(series: Series) -> list[int]:
    """The windows that the series has room for."""
    room = min(series.piece_length // 2, len(series.values) // series.stride // 8)
    room = min(room, MOST_COEFFICIENTS // series.channels)
    return [lags for lags in _LAGS if lags <= max(room, 1)]


def select_committee(
    series: Series,
    blocks: Blocks,
    kept: Array,
    trial: Trial,
    baseline: Array,
    drifts: bool,
    rng: np.random.Generator,
) -> Draft | None:
    """Train on the `kept` rows; None if nothing beats the `baseline` errors in the trial."""
    judge = partial(_judged, trial, baseline)
    # Kernels are slow to run, and their many settings are told apart by short forecasts.
    quickly = partial(_judged, trial.shortened(_BRIEF_STRIDES * series.stride), baseline)
    series = replace(series, values=rng.normal(series.values, _JITTER).astype(np.float32))
    announce("Choosing the delays")
    kernel_probes, network_probes = [], []
    for drifting in (False, True)[: 1 + drifts]:
        windows = [
            Window(series, blocks, lags, drifting, kept) for lags in lag_choices(series)[drifting:]
        ]
        found = _until_worse(map(partial(_kernel_probe, quickly), windows))
        kernel_probes += found
        # Networks cost more, so they pass over the windows that kernels found far too short.
        least = max((one.gain for one in found), default=0) / 2 - _CLEAR_GAIN
        first = sum(np.maximum.accumulate([one.gain for one in found]) < least)
        ensembles = (Ensemble.on(window).started(2, 0.5, rng) for window in windows[first:])
        network_probes += _until_worse(judge(Draft((), ensemble)) for ensemble in ensembles)
    if _best(kernel_probes + network_probes).gain < _LEAST_GAIN:
        return None
    kernels = _tuned_kernels(quickly, kernel_probes)
    parts = [
        *(judge(Draft((fit,))) for fit in kernels),
        _trained_networks(judge, network_probes, rng),
    ]
    # Members err in different places, which counts most in the rare events that a trial lacks.
    # So all stay but those that are clearly worse.
    most = _best(parts).gain
    good = [part.draft for part in parts if part.gain >= most - _TOLERATED_LOSS * min(most, 1)]
    return Draft(tuple(fit for draft in good for fit in draft.kernels), good[-1].ensemble)


def _judged(trial: Trial, baseline: Array, draft: Draft) -> _Judged:
    """The mean log ratio of errors, less what luck explains. Where it loses, the blend wins."""
    errors = trial.typical_error(trial.run(predictor := draft.predictor).values)
    gains = np.maximum(np.log(baseline[: len(errors)] / errors) - 2 * trial.luck, 0)
    first = min(predictor.blocks.stride - 1, trial.leads[-1])
    return _Judged(gains[trial.leads >= first].mean(), draft)


def _best(choices: Iterable[_Judged]) -> _Judged:
    return max(choices, key=lambda choice: choice.gain)


def _first_close(choices: Sequence[_Judged], share: float) -> _Judged:
    least = share * _best(choices).gain
    return next(choice for choice in choices if choice.gain >= least)


def _until_worse(probes: Iterable[_Judged]) -> list[_Judged]:
    seen = []
    for probe in probes:
        seen.append(probe)
        if probe.gain < 0.8 * (most := _best(seen).gain) and most > 0.5:
            break
    return seen


def _kernel_probe(judge: _Judge, window: Window) -> _Judged:
    # Where the level drifts, the state does not show it, so the linear recurrence must carry it.
    bases = (True,) if window.drifting else (True, False)
    fits = [window.kernel_fits(_WIDTHS[1], on_linear, _RIDGES[1:2])[0] for on_linear in bases]
    return _best(judge(Draft((fit,))) for fit in fits)


def _tuned_kernels(judge: _Judge, probes: list[_Judged]) -> tuple[KernelFit, ...]:
    """One setting for the best few windows, whose mean is steadier than any one of them."""
    announce("Fitting kernel regressions")
    fits = [one.draft.kernels[0] for one in sorted(probes, key=lambda one: -one.gain)[:_KERNELS]]

    def by_ridge(width: float) -> list[_Judged]:
        refits = [fit.window.kernel_fits(width, fit.on_linear, _RIDGES) for fit in fits]
        return [judge(Draft(alike)) for alike in zip(*refits, strict=True)]

    # A weak ridge overshoots in rare events, so a stronger one wins if it comes close.
    strongest_first = max(map(by_ridge, _WIDTHS), key=lambda row: _best(row).gain)
    best, *others = _first_close(strongest_first, 0.97).draft.kernels
    # Where noise limits the accuracy, more landmarks are not worth their time.
    if judge(Draft((finer := best.finer(),))).gain > judge(Draft((best,))).gain + _CLEAR_GAIN:
        return finer, *(fit.finer() for fit in others)
    return best, *others


def _trained_networks(judge: _Judge, probes: list[_Judged], rng: np.random.Generator) -> _Judged:
    # Brief training favours short windows, so a longer one wins if it comes close.
    longest_first = sorted(probes, key=lambda probe: -probe.draft.longest.lags)
    window = _first_close(longest_first, 0.95).draft.longest
    announce(f"Training networks on {window.lags} delays")
    single = Ensemble.on(window).started(_NETWORKS, 1.0, rng)
    # Training through forecasts is slow, so one network shows first whether it pays.
    first = replace(single, members=single.members[:1])
    scout = first.through_forecasts(rng)
    choices = [judge(Draft((), single))]
    if judge(Draft((), scout)).gain > judge(Draft((), first)).gain + _CLEAR_GAIN:
        announce("Training through forecasts of several steps")
        choices.append(judge(Draft((), scout.joined(single.members[1:], rng))))
    return _best(choices)
