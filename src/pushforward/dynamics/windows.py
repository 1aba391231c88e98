"""A window of delays, with what kernels and networks need to learn on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pushforward.arrays import Array
from pushforward.dynamics.kernel import kernel_ridge, place_landmarks
from pushforward.dynamics.linear import Affine, autoregression
from pushforward.dynamics.predictors import FARTHEST, KernelRule
from pushforward.dynamics.region import Region
from pushforward.dynamics.series import Series, thinned
from pushforward.dynamics.state import principal_state
from pushforward.dynamics.strides import Blocks

_ROWS_PER_LANDMARK = 12


@dataclass(frozen=True, eq=False)
class Window:
    """The last `lags` values, less their level if `drifting`. Only `kept` rows are targets."""

    series: Series
    blocks: Blocks
    lags: int
    drifting: bool
    kept: Array | None
    landmarks: int = 500

    @cached_property
    def linear(self) -> Affine:
        return autoregression(self.series, self.lags, self.kept).single()

    @cached_property
    def state(self) -> Affine:
        return principal_state(self._rows[:, :-1], self.drifting).single()

    @cached_property
    def frame(self) -> tuple[Blocks, Affine, Affine, Array, Region]:
        """The fields that every committee on this window has."""
        low, high = self.series.values.min(axis=0), self.series.values.max(axis=0)
        margin = FARTHEST if self.drifting else (high - low) / 4
        limits = np.array([low - margin, high + margin])
        return self.blocks, self.linear, self.state, limits, Region.around(self._states)

    def kernel_fits(
        self, width: float, on_linear: bool, ridges: Sequence[float]
    ) -> list["KernelFit"]:
        """Regressions of the next value, or of what the linear recurrence leaves of it."""
        linear = Affine(on_linear * self.linear.matrix, on_linear * self.linear.offset)
        targets = self._rows[:, -1] - linear(self._rows[:, :-1])
        length = width * self._states.shape[1] ** 0.5
        sums = kernel_ridge(self._states, targets, self._landmarks, length, ridges)
        return [
            KernelFit(self, width, on_linear, ridge, KernelRule(self.lags, linear, self.state, one))
            for ridge, one in zip(ridges, sums, strict=True)
        ]

    @cached_property
    def _rows(self) -> Array:
        origins = self.series.origins(self.lags, 1, self.kept)
        most = _ROWS_PER_LANDMARK * self.landmarks
        return self.series.windows(thinned(origins, most), self.lags, 1)

    @cached_property
    def _states(self) -> Array:
        return self.state(self._rows[:, :-1])

    @cached_property
    def _landmarks(self) -> Array:
        return place_landmarks(self._states.astype(float), self.landmarks)


class KernelFit(NamedTuple):
    """A rule and its settings. `width` is relative to the RMS size of the states."""

    window: Window
    width: float
    on_linear: bool
    ridge: float
    rule: KernelRule

    def finer(self) -> "KernelFit":
        """With three times the landmarks, and kernels as much narrower as they lie closer."""
        window = replace(self.window, landmarks=3 * self.window.landmarks)
        return self._on(window, 0.6 * self.width)

    def completed(self) -> "KernelFit":
        """With the held-out rows too, and more landmarks for them."""
        landmarks = self.window.landmarks + 300
        return self._on(replace(self.window, kept=None, landmarks=landmarks), self.width)

    def _on(self, window: Window, width: float) -> "KernelFit":
        return window.kernel_fits(width, self.on_linear, [self.ridge])[0]
