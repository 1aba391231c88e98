"""Folds a curve that goes round several times into one lap, by its instantaneous phase.

Where cycles differ in height, a longer curve can fit a few kinds of cycle as so many laps. The
phase is that of the analytic signal, so the laps may differ in length too.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pushforward.arrays import Array, rms
from pushforward.numerics.bsplines import Axis, Spline, evenly
from pushforward.reconstruction.model import Bursts, Model, fastest_rate

_POINTS, _HARMONICS, _SPLINES = 256, 8, 30
# An open curve is padded to so many times its length, and must go round at least so often.
_PADDING, _LEAST_LAPS = 4, 1.4
# The width of the band around the commonest frequency, as a share of it.
_BANDWIDTH = 0.35
# An end runs into the curve if their bursts are this near, in units of the objects' scatter.
_MERGED = 0.85
_KEPT = ("uneven", "gain", "pivot", "outliers")


@dataclass(frozen=True, eq=False)
class Laps:
    """T's `values` along a `length` of x, and the `phases` there, which go round `count` times."""

    model: Model
    shifts: Array
    length: float
    values: Array
    phases: Array
    count: float

    @staticmethod
    def of(model: Model, bursts: Bursts) -> "Laps | None":
        """By the frequency that explains most of the change within a burst, unless that is one."""
        shifts = np.median(model.shifts(bursts.times), axis=0)
        length = np.ptp(model.box[0]) + (0 if model.periodic else shifts[-1])
        x = model.box[0, 0] + length * np.arange(_POINTS) / _POINTS
        values, size = model.spline(x[:, None]), _POINTS * (1 if model.periodic else _PADDING)
        spectrum = np.fft.fft(values - values.mean(axis=0), size, axis=0)
        cycles = np.fft.fftfreq(size, 1 / _POINTS)
        visible = np.exp(2j * np.pi * np.outer(cycles / length, shifts)).var(axis=1)
        powers = (cycles > 0)[:, None] * visible[:, None] * np.abs(spectrum) ** 2
        peak = powers.sum(axis=1).argmax()
        count, rate = cycles[peak], np.exp(model.terms["rate"][0]) / length
        if count < _LEAST_LAPS or count * rate > fastest_rate(bursts):
            return None
        band = np.exp(-(((cycles / count - 1) / _BANDWIDTH) ** 2) / 2)
        analytic = np.fft.ifft(band * spectrum[:, powers[peak].argmax()])[:_POINTS]
        phases = np.unwrap(np.angle(analytic)) / (2 * np.pi)
        return Laps(model, shifts, length, values, phases, count)

    @cached_property
    def _mean_lap(self) -> tuple[Array, Array]:
        """Its Fourier coefficients, and by how much each channel's laps depart from it."""
        weights = np.linalg.lstsq(_waves(self.phases), self.values)[0]
        return weights, np.std(self.values - _waves(self.phases) @ weights, axis=0)

    @property
    def contrast(self) -> float:
        """How much the laps differ, over how much objects scatter about any one of them."""
        return float(np.max(self._mean_lap[1] / self._scatter))

    @property
    def repeated(self) -> float:
        """The share of T's variance that all laps have in common."""
        return float(1 - np.sum(self._mean_lap[1] ** 2) / self.values.var(axis=0).sum())

    @property
    def endless(self) -> bool:
        """Whether the curve is closed, or both its ends run into it, as with two joined loops."""
        if self.model.periodic:
            return True
        x = evenly(self.model.box[0], _POINTS)
        bursts = self.model.spline.along(x[:, None], self.shifts)[0] / self._scatter
        misses = rms(bursts[:, None] - bursts[[0, -1]], axis=(2, 3))
        apart = np.abs(x[:, None] - x[[0, -1]]) > self.length / self.count / 2
        return bool(np.min(misses, axis=0, where=apart, initial=np.inf).max() < _MERGED)

    @cached_property
    def _scatter(self) -> Array:
        model = self.model
        levers = rms(self.values - model.terms.get("pivot", 0), axis=0)
        scatter = np.hypot(model.spread("offset"), model.spread("gain") * levers)
        return np.hypot(scatter, model.usual_noise + model.floor)

    def folded(self) -> Model:
        """The mean lap as a closed curve, with the laps' differences as scatter."""
        model, low, period = self.model, self.model.box[0, 0], np.ptp(self.model.box[0])
        weights, left = self._mean_lap
        axis = Axis(low, low + period, _SPLINES, periodic=True)
        spline = Spline.through(lambda x: _waves((x[:, 0] - low) / period) @ weights, [axis])
        # Other terms start afresh, since they suit only the finer fit of the separate laps.
        terms = {name: value for name, value in model.terms.items() if name in _KEPT} | {
            "rate": model.terms["rate"] + np.log(self.count * period / self.length),
            "offset": np.log(np.hypot(model.spread("offset"), left)),
            "noise": np.log(np.hypot(np.exp(model.terms["noise"]), left) / 2),
        }
        return replace(model, spline=spline, terms=terms).with_effects(model.effects)


def _waves(phases: Array) -> Array:
    angles = 2 * np.pi * np.outer(phases, np.arange(_HARMONICS + 1))
    return np.hstack([np.cos(angles), np.sin(angles[:, 1:])])
