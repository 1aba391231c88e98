import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import pushforward as pf
from pushforward.inference.importance import DefensiveNormal
from pushforward.maps.families.scale_mixture import fit_scale_mixture
from pushforward.numerics.weights import pareto_k

FORMAT_1 = Path(__file__).parent / "format1"


def normal(points):
    return -0.5 * (points**2).sum(axis=1)


@pytest.mark.parametrize("method", ["importance", "metropolis"])
def test_correction_is_exact_even_through_a_wrong_map(standard, method):
    def skewed(points):
        return stats.skewnorm.logpdf(points, 3, scale=1.2).sum(axis=1)

    draws = standard.corrected(skewed, 20_000, method)
    worth = draws.diagnostics["effective_sample_size"]
    assert 2000 < worth <= 20_000
    distance = stats.kstest(draws.values["a"], stats.skewnorm(3, scale=1.2).cdf).statistic
    assert distance < 2 / np.sqrt(worth)


def test_correction_refuses_a_density_that_the_map_does_not_fit(standard):
    with pytest.raises(pf.FitError, match="does not fit"):
        standard.corrected(lambda points: normal(points - 6), 100)


def test_export_to_arviz(standard):
    arviz = pytest.importorskip("arviz")
    draws = standard.corrected(normal, 4000, "metropolis")
    exported = draws.to_arviz()
    assert exported.posterior["a"].shape == (4, 1000)
    assert np.array_equal(np.ravel(exported.posterior["$b$"]), draws.values["$b$"])
    worth = draws.diagnostics["effective_sample_size"]
    assert float(arviz.ess(exported)["a"]) == pytest.approx(worth, rel=0.25)


@pytest.mark.parametrize("shape", [-0.5, 0.3, 0.9])
def test_pareto_k_recovers_the_shape_of_a_tail(shape):
    weights = stats.genpareto.rvs(shape, size=200_000, random_state=0)
    assert pareto_k(weights) == pytest.approx(shape, abs=0.1)


def test_a_few_huge_weights_among_ties_fail_pareto_k():
    assert pareto_k(np.r_[np.ones(4000), 1e3, 1e4, 1e5]) > 0.7


def test_the_widened_normal_states_its_own_density():
    reference = DefensiveNormal(0.6, np.array([2.0, 8.0]))
    z, _ = reference.draw(200_000, 3, np.random.default_rng(0))
    for scale in (0.7, 3.0):
        ratios = np.exp(stats.norm.logpdf(z, scale=scale).sum(axis=1) - reference.log_density(z))
        assert ratios.mean() == pytest.approx(1, abs=0.02)


def test_a_loaded_posterior_does_everything(curved_ridge, tmp_path):
    problem, posterior = curved_ridge
    posterior.save(tmp_path / "m.pf")
    loaded = pf.load(tmp_path / "m.pf")
    assert loaded.log_evidence == posterior.log_evidence
    assert loaded.corrected(problem.log_density, 10).values.equals(
        posterior.corrected(problem.log_density, 10).values
    )
    given = loaded.condition({"x": 2.0}).sample(5000)["y"]
    assert (given.mean(), given.std()) == pytest.approx((4, 0.1), abs=0.01)
    assert len(loaded.plot().subfigs) == 3
    far = loaded.forward(1000 * np.array([[1.0, -1], [-1, 1]]))
    assert np.isfinite(loaded.log_prob(far)).all()


def test_files_of_format_1_open():
    posterior, run = (pf.load(FORMAT_1 / name) for name in ("posterior.pf", "assimilation.pf"))
    # Fitted to x² exp(−x), whose integral is 2.
    assert posterior.log_evidence == pytest.approx(np.log(2), abs=1e-3)
    assert posterior.log_prob([1.0, 4.0]) == pytest.approx(stats.gamma.logpdf([1, 4], 3), abs=0.02)
    # A standard normal prior, and three readings of 2 with unit noise.
    assert (run.mean[-1, 0], run.std[-1, 0]) == pytest.approx((1.5, 0.5), abs=0.05)


def test_the_scale_mixture_recovers_a_student_density():
    truth = stats.multivariate_t(np.arange(12.0), 0.5 + 0.5 * np.eye(12), df=4, seed=0)
    fitted, fresh = fit_scale_mixture(truth.rvs(5000), np.ones(5000)), truth.rvs(5000)
    assert np.mean(truth.logpdf(fresh) - fitted.log_density(fresh)) < 0.03


def test_a_simulator_alone_gives_the_conjugate_posterior():
    rng = np.random.default_rng(1)
    rates = rng.gamma(3.0, size=30_000)
    waits = rng.exponential(1 / rates, (5, len(rates))).mean(axis=0)
    joint = pf.fit(np.c_[waits, rates], bounds=[(0, None)] * 2, reorder=False)
    for wait in (0.2, 0.8):
        draws = joint.condition({0: wait}).sample(20_000)[:, 0]
        assert (
            stats.kstest(draws, stats.gamma(3 + 5, scale=1 / (1 + 5 * wait)).cdf).statistic < 0.03
        )


def test_the_demo_reports_its_error(command, tmp_path):
    done = command("demo", "modes", "--json")
    assert done.status == 0
    assert abs(json.loads(done.out)["log_evidence_from_truth"]) < 0.01
    assert "Importance weights" in (tmp_path / "demo-modes" / "report.html").read_text()
