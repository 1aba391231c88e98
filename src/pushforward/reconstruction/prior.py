"""A model's parameters as one vector, and their prior."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.ndimage import gaussian_filter1d

from pushforward.arrays import Array
from pushforward.numerics.smoothing import along_axis, differences, fellner_schall
from pushforward.reconstruction.model import TERMS, Model

# The prior's standard deviation of T, in spreads, where nothing else holds it.
_AMPLITUDE = 4.0
# A curve's third differences follow Student's t, so that one spike leaves the rest smooth.
_TAIL_FREEDOM = 4.0
_FIRST_WAVE_SMOOTHING = 10


@dataclass(frozen=True, eq=False)
class Prior:
    """Penalties on T's third derivatives and on the waves of the states' density.

    `smoothing` weighs them: for each channel one for each axis, and last the waves'.
    """

    model: Model
    smoothing: Array

    @staticmethod
    def around(model: Model) -> "Prior":
        """The prior under which this T is of typical roughness."""
        prior = Prior(model, np.zeros(model.channels * model.dim + 1))
        vector, smoothing = parameters(model), np.full_like(prior.smoothing, _FIRST_WAVE_SMOOTHING)
        for number, (part, penalty) in enumerate(prior.penalties[:-1]):
            smoothing[number] = len(penalty) / (vector[part] @ penalty @ vector[part] + 1)
        return Prior(model, smoothing)

    @cached_property
    def penalties(self) -> list[tuple[slice, Array]]:
        axes, parts = self.model.spline.axes, layout(self.model)
        sizes = [axis.size for axis in axes]
        spacings = 1 / np.array([axis.cells for axis in axes])
        count, waves = int(np.prod(sizes)), parts.get("waves", slice(0, 0))
        vector = parameters(self.model)
        penalties: list[tuple[slice, Array]] = []
        for channel, (number, axis) in product(range(self.model.channels), enumerate(axes)):
            part = slice(channel * count, (channel + 1) * count)
            steps = along_axis(differences(axis.size, 3, axis.periodic), number, sizes)
            steps *= np.sqrt(spacings.prod()) / spacings[number] ** 3
            sizes_squared = (steps @ vector[part]) ** 2
            if self.model.dim == 1:
                nearby = gaussian_filter1d(
                    sizes_squared, 1.5, mode="wrap" if axis.periodic else "reflect"
                )
                steps /= np.sqrt(1 + self.smoothing[len(penalties)] * nearby / _TAIL_FREEDOM)[
                    :, None
                ]
            penalties.append((part, steps.T @ steps))
        return [
            *penalties,
            (waves, np.eye(waves.stop - waves.start) / TERMS["waves"].deviation ** 2),
        ]

    @cached_property
    def mean(self) -> Array:
        means = [np.full(value.size, TERMS[name].mean) for name, value in self.model.terms.items()]
        return np.concatenate([np.zeros(self.model.spline.coefficients.size), *means])

    @cached_property
    def precision(self) -> Array:
        size = self.model.spline.coefficients.size
        # About ten coefficients of a curve are independent, however many it has.
        ridge = min(10**self.model.dim * self.model.channels / size, 1) / _AMPLITUDE**2
        weights = [
            np.full(value.size, (0.02 if name == "waves" else 1) / TERMS[name].deviation ** 2)
            for name, value in self.model.terms.items()
        ]
        precision = np.diag(np.concatenate([np.full(size, ridge), *weights]))
        for smoothing, (part, penalty) in zip(self.smoothing, self.penalties, strict=True):
            precision[part, part] += smoothing * penalty
        return precision

    def updated(self, model: Model, information: Array, score: Array) -> "Prior":
        """With smoothing parameters of more marginal likelihood."""
        vector, prior = parameters(model), self
        pull = information @ vector + score
        for _ in range(3):
            covariance = scaled_inverse(information + prior.precision)
            moved = covariance @ (pull + prior.precision @ prior.mean)
            smoothing = prior.smoothing.copy()
            for number, (part, penalty) in enumerate(prior.penalties):
                if len(penalty):
                    rank = smoothing[number] * np.vdot(
                        scaled_inverse(prior.precision[part, part]), penalty
                    )
                    smoothing[number] = fellner_schall(
                        smoothing[number], penalty, rank, moved[part], covariance[part, part]
                    )
            smoothing = np.clip(smoothing, self.smoothing / 30, self.smoothing * 30)
            smoothing[-1] = np.clip(smoothing[-1], 0.02, 100)
            prior = Prior(self.model, np.minimum(smoothing, 1e3))
        return prior


def parameters(model: Model) -> Array:
    coefficients = np.moveaxis(model.spline.coefficients, -1, 0)
    return np.concatenate([part.ravel() for part in (coefficients, *model.terms.values())])


def layout(model: Model) -> dict[str, slice]:
    """Where T's coefficients ("map") and each term lie among the parameters."""
    sizes = {"map": model.spline.coefficients.size} | {k: v.size for k, v in model.terms.items()}
    ends = np.cumsum(list(sizes.values()))
    return {
        name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)
    }


def scaled_inverse(matrix: Array) -> Array:
    scale = np.outer(*[matrix.diagonal() ** -0.5] * 2)
    return scale * np.linalg.inv(scale * matrix + 1e-12 * np.eye(len(matrix)))
