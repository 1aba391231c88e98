import pytest

import pushforward as pf
from pushforward.datasets import posteriors


def _with_fit(problem):
    return problem, pf.fit_density(problem.log_density, problem.start, bounds=problem.bounds)


@pytest.fixture(scope="session")
def curved_ridge():
    return _with_fit(posteriors.curved_ridge())


@pytest.fixture(scope="session")
def two_modes():
    return _with_fit(posteriors.two_modes())


@pytest.fixture(scope="session")
def standard():
    return pf.fit_density(lambda x: -0.5 * (x**2).sum(axis=1), {"a": 1.0, "$b$": 1.0})
