"""A committee in the making: its members have seen only the kept rows."""

from typing import NamedTuple

import numpy as np

from pushforward.dynamics.ensemble import Ensemble
from pushforward.dynamics.predictors import MixedPredictor
from pushforward.dynamics.windows import KernelFit, Window


class Draft(NamedTuple):
    """Kernel regressions, networks, or both."""

    kernels: tuple[KernelFit, ...] = ()
    ensemble: Ensemble | None = None

    @property
    def longest(self) -> Window:
        windows = [part.window for part in (*self.kernels, self.ensemble) if part is not None]
        return max(windows, key=lambda window: window.lags)

    @property
    def predictor(self) -> MixedPredictor:
        networks = [self.ensemble.predictor] if self.ensemble else []
        return MixedPredictor(*self.longest.frame, (*(fit.rule for fit in self.kernels), *networks))

    def completed(self, continuous: bool, rng: np.random.Generator) -> "Draft":
        """Trained on the held-out rows too."""
        kernels = tuple(fit.completed() for fit in self.kernels)
        return Draft(kernels, self.ensemble and self.ensemble.completed(continuous, rng))
