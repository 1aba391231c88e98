import numpy as np
import pytest
from scipy import stats

import pushforward as pf
from pushforward.datasets import bursts_of, folded


@pytest.fixture(scope="module")
def cusp():
    problem = folded("cusp_joint")
    return problem, pf.reconstruct(problem.observations)


@pytest.mark.parametrize(
    ("name", "noise", "limit"),
    [("cusp_joint", 0.01, 0.03), ("cusp_marginal", 0, 0.03), ("hills", 0.01, 0.02)],
)
def test_standard_problems(name, noise, limit):
    problem = folded(name, noise=noise)
    found = pf.reconstruct(problem.observations)
    assert problem.error(found) < limit
    assert (found.dim, found.diagnostics["method"]) == (2, "tied")
    assert found.shifts == pytest.approx(problem.shifts, rel=0.02)
    assert any("mirrored" in note for note in found.diagnostics["notes"])


def test_cusp_has_one_or_three_preimages(cusp):
    problem, found = cusp
    assert problem.error(found) < 0.02
    inside, outside, beyond = found.preimages([[0.5, 0.0], [-0.5, 0.3], [3, 0]])
    assert 2 * np.sort(inside[:, 1]) - 1 == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=0.03)
    assert (len(outside), len(beyond)) == (1, 0)


def test_cusp_density_and_fold_curve(cusp):
    _, found = cusp
    # At (u, 0), the pre-images v = 0, ±√u stretch by u, 2u and 2u; the base's density is 1/4.
    assert np.exp(found.log_prob([[0.5, 0.0]])) == pytest.approx(1.0, rel=0.05)
    u, v = (2 * found.folds.states - 1).T
    assert len(u) > 30
    assert u == pytest.approx(3 * v**2, abs=0.06)


def test_marginal_density_matches_the_observed_one():
    problem = folded("cusp_marginal")
    found = pf.reconstruct(problem.observations)
    counts, edges = np.histogram(folded("cusp_marginal", 400_000, seed=1).observations[:, 0], 20)
    fine = np.linspace(edges[0], edges[-1], 4000)
    fitted = np.exp(found.log_prob(fine)).reshape(20, -1).mean(axis=1) * np.diff(edges)
    assert fitted == pytest.approx(counts / counts.sum(), abs=0.006)
    level = found.preimages(0.2)[0]
    assert len(level) > 20
    assert problem.truth(level) == pytest.approx(0.2, abs=0.05) or problem.truth(
        level * [1, -1] + [0, 1]
    ) == pytest.approx(0.2, abs=0.05)


@pytest.mark.slow
def test_uneven_shifts_and_wild_rows():
    problem = folded("hills", noise=0.01, shifts=[0, 0.07, 0.25, 0.34, 0.5])
    problem.observations[:100] = np.random.default_rng(0).normal(0, 3, (100, 5))
    found = pf.reconstruct(problem.observations)
    assert problem.error(found) < 0.05
    assert found.wild[:100].mean() > 0.95
    assert found.wild[100:].mean() < 0.003


@pytest.mark.slow
def test_normal_base():
    base = stats.norm(0.5, 0.2)
    problem = folded("hills", noise=0.005, base=base)
    assert problem.error(pf.reconstruct(problem.observations, base=base)) < 0.05


@pytest.mark.slow
def test_falls_back_when_the_motion_is_no_constant_shift():
    states = np.random.default_rng(0).random((4000, 2))

    def read(x):
        return np.c_[x[:, 0] + 0.3 * np.sin(3 * x[:, 1]), np.cos(2.5 * x[:, 1]) + x[:, 0] ** 2]

    moved = states + np.c_[0.05 + 0.15 * states[:, 1], np.zeros(4000)]
    bursts = np.stack([read(states), read(moved)], axis=1)
    found = pf.reconstruct(bursts)
    assert found.diagnostics["method"] == "classic"
    assert any("no constant shift" in note for note in found.diagnostics["notes"])
    low, high = found.band(states)
    assert np.mean((low <= read(states)) & (read(states) <= high)) > 0.9
    for fitted, observed in zip(found.sample(20_000).T, bursts[:, 0].T, strict=True):
        assert stats.ks_2samp(fitted, observed).statistic < 0.03


@pytest.mark.slow
def test_three_dimensions_with_one_observed_axis():
    def solid(x):
        u, v, w = 2 * x.T - 1
        return np.c_[w, u**3 - v * u + 0.3 * w * u]

    problem = bursts_of(solid, [0, 0.15, 0.3], 8000, dim=3)
    found = pf.reconstruct(problem.observations, dim=3)
    assert problem.error(found) < 0.08
    assert any("steady" in note for note in found.diagnostics["notes"])
