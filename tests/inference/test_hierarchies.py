"""The gradient route, and models of NumPyro and PyMC."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pushforward as pf
from pushforward.inference.adaptive_importance import AdaptiveSampler
from pushforward.inference.convergence import Mixing
from pushforward.inference.density_matching import _noise_map
from pushforward.inference.hub_coupling import HubCoupling
from pushforward.inference.low_rank_linear import Axes, LowRankLinear
from pushforward.inference.shear import Shear
from pushforward.inference.sparse_map import pushed
from pushforward.inference.warps import Warps
from pushforward.maps.bijection import Chain


class Hierarchy:
    """yⱼ ~ N(θⱼ, 1), θⱼ ~ N(μ, τ), μ ~ N(0, 5), τ ~ half-normal, over (μ, τ, θ).

    The groups hardly differ, so τ reaches down into the funnel's neck. Given τ the model is
    Gaussian, which leaves a quadrature over τ.
    """

    def __init__(self, groups):
        self.y = y = np.random.default_rng(0).normal(1, 1.1, groups)
        self.start = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(groups)}
        tau = stats.halfnorm.ppf((np.arange(4000) + 0.5) / 4000)[:, None]
        variance, gain = 1 + tau**2, tau**2 / (1 + tau**2)
        mu_variance = 1 / (1 / 25 + groups / variance)
        mu = mu_variance * y.sum() / variance
        logs = stats.norm.logpdf(y, mu, variance**0.5).sum(axis=1)
        logs += (stats.norm.logpdf(mu, 0, 5) + np.log(2 * np.pi * mu_variance) / 2)[:, 0]
        self.log_evidence = np.logaddexp.reduce(logs) - np.log(len(tau))
        means, weights = np.c_[mu, tau, mu + gain * (y - mu)], np.exp(logs - logs.max())
        variances = np.c_[mu_variance, 0 * tau, gain + (1 - gain) ** 2 * mu_variance + 0 * y]
        self.mean = np.average(means, axis=0, weights=weights)
        self.std = np.average(variances + (means - self.mean) ** 2, axis=0, weights=weights) ** 0.5

    def log_density(self, points):
        mu, tau, theta = np.hsplit(points, [1, 2])
        squares = ((theta - mu) / tau) ** 2 + (self.y - theta) ** 2
        shared = (mu / 5) ** 2 / 2 + tau**2 / 2 + len(self.y) * np.log(2 * np.pi * tau)
        return -squares.sum(axis=1) / 2 - shared[:, 0] - np.log(5 * np.pi)

    def grad(self, points):
        mu, tau, theta = np.hsplit(points, [1, 2])
        z = (theta - mu) / tau
        by_tau = (z**2 - 1).sum(axis=1, keepdims=True) / tau - tau
        return np.c_[z.sum(axis=1, keepdims=True) / tau - mu / 25, by_tau, self.y - theta - z / tau]

    def fit(self, **options):
        return pf.fit_density(self.log_density, self.start, bounds={"tau": (0, None)}, **options)

    def check(self, draws, tolerance=0.05):
        draws = np.asarray(draws)
        assert np.abs((draws.mean(axis=0) - self.mean) / self.std).max() < tolerance
        assert np.abs(draws.std(axis=0) / self.std - 1).max() < tolerance


@pytest.fixture(scope="module")
def centred():
    problem = Hierarchy(110)
    return problem, problem.fit(grad=problem.grad)


def test_a_centred_hierarchy_matches_quadrature(centred):
    problem, posterior = centred
    problem.check(posterior.sample(posterior.diagnostics["corrected_draws"]))
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=0.03)
    assert posterior.diagnostics["r_hat"] < 1.01
    assert posterior.diagnostics["effective_sample_size"] > 10_000
    assert posterior.diagnostics["divergences"] < 0.01 * posterior.diagnostics["trajectories"]


def test_chains_are_saved_exported_plotted_and_continued(centred, tmp_path):
    problem, posterior = centred
    posterior.save(tmp_path / "m.pf")
    loaded = pf.load(tmp_path / "m.pf")
    assert loaded.sample(5).equals(posterior.sample(5))
    assert not loaded.sample(10_000).equals(loaded.sample(10_000, seed=1))
    assert loaded.quantile([0.5])["mu"][0.5] == pytest.approx(problem.mean[0], abs=0.01)
    assert loaded.to_arviz().posterior["theta"].shape[::2] == (64, 110)
    assert len(loaded.plot().subfigs) == 3
    problem.check(loaded.corrected(problem.log_density, 2000, grad=problem.grad), 0.13)


def test_a_hierarchy_needs_no_gradient():
    problem = Hierarchy(16)
    posterior = problem.fit()
    problem.check(posterior.sample(50_000))
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=0.03)


def test_chains_that_abandon_a_mode_are_refused(monkeypatch):
    monkeypatch.setattr(AdaptiveSampler, "run", lambda *_, **__: None)

    def log_density(x):
        narrow = -0.5 * (((x - 30) / 0.01) ** 2).sum(axis=1) - 6 * np.log(0.01)
        return np.logaddexp(-0.5 * (x**2).sum(axis=1), narrow)

    with pytest.raises(pf.FitError, match="left modes that hold 50%"):
        pf.fit_density(log_density, [[0] * 6, [30] * 6])


def test_a_flat_direction_among_many_parameters_is_refused():
    with pytest.raises(pf.InputError, match=r"improper.*parameter\(s\) 0,"):
        pf.fit_density(
            lambda x: -0.5 * (x[:, 1:] ** 2).sum(axis=1),
            np.zeros(14),
            grad=lambda x: -x * (np.arange(14) > 0),
        )


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_the_sparse_map_inverts_and_pulls_gradients_back(seed):
    rng = np.random.default_rng(seed)
    children = np.array([0, 1, 0, 1])
    coupling = [rng.normal(0, 0.2, (rows, 4)) * children for rows in (12, 7)]
    layers = (
        LowRankLinear(*rng.uniform(0.5, 2, (2, 4)), np.eye(4)[:, 1:3], np.array([0.5, 2])),
        Warps(np.array([2, 0]), rng.normal(-4, 1, 2), rng.normal(0, 0.3, (2, 17))),
        Shear(np.eye(4)[[0, 2]], rng.normal(size=2), rng.normal(0, 0.1, (22, 4)) * children),
        Axes(np.eye(4) + rng.normal(0, 0.1, (4, 4))),
        HubCoupling(np.array([2, 0]), rng.normal(size=2), np.full(2, 3.0), *coupling),
    )
    chain, z, nudges = Chain(layers), rng.normal(0, 2, (5, 4)), 1e-6 * np.eye(4)
    y, log_det, pull_back = pushed(chain, z)
    assert np.c_[chain.pull(y)] == pytest.approx(np.c_[z, -log_det])
    moves = [np.c_[chain.push(z + h)] - np.c_[chain.push(z - h)] for h in nudges]
    jacobians = np.stack(moves, axis=1) / 2e-6
    assert np.linalg.slogdet(jacobians[:, :, :4])[1] == pytest.approx(log_det, abs=1e-4)
    assert pull_back(np.ones_like(z)) == pytest.approx(jacobians.sum(axis=2), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_mixing_agrees_with_arviz(correlation):
    arviz = pytest.importorskip("arviz")
    draws = np.random.default_rng(0).normal(size=(400, 8, 1))
    for t in range(1, 400):
        draws[t] += correlation * draws[t - 1]
    mixing = Mixing.of(draws)
    assert mixing.bulk_size == pytest.approx(float(arviz.ess(draws[..., 0].T)), rel=0.1)
    assert mixing.r_hat == pytest.approx(float(arviz.rhat(draws[..., 0].T)), abs=0.003)


def test_a_noise_shape_that_collapses_still_gives_a_map():
    shape = np.r_[0, -1e9, np.zeros(7)]
    assert np.isfinite(_noise_map(shape, np.array([-50.0, 40.0])).push(np.ones((3, 1)))[0]).all()


def test_the_non_centred_seeds_model_gives_the_posterior(real_data):
    data = json.loads((real_data / "posteriordb" / "seeds.json").read_text())
    first, second, sprouted, sown = (np.array(data[key]) for key in ("x1", "x2", "n", "N"))
    design = np.array([np.ones(21), first, second, first * second])

    def log_density(points):
        alpha, log_tau, z = np.hsplit(points, [4, 5])
        logits = alpha @ design + np.exp(-log_tau / 2) * z
        fit = sprouted * logits - sown * np.logaddexp(0, logits) - z**2 / 2
        return (
            fit.sum(axis=1) + (log_tau - np.exp(log_tau))[:, 0] / 1e3 - (alpha**2).sum(axis=1) / 2e6
        )

    draws = pf.fit_density(log_density, np.zeros(26)).sample(20_000)
    # From a long run of NumPyro's NUTS.
    assert draws[:, :4].mean(axis=0) == pytest.approx([-0.549, 0.080, 1.350, -0.823], abs=0.02)
    assert draws[:, :4].std(axis=0) == pytest.approx([0.192, 0.313, 0.273, 0.437], rel=0.05)


COUNTS = np.array([12, 5, 1])


def check_constrained(fit):
    """A Dirichlet(2, 2, 2) under `COUNTS`, and two ordered standard normals."""
    shares, pair = (np.concatenate(fit.draws[name]) for name in ("shares", "pair"))
    assert shares.mean(axis=0) == pytest.approx((COUNTS + 2) / 24, abs=0.005)
    assert pair.mean(axis=0) == pytest.approx(np.array([-1, 1]) / np.sqrt(np.pi), abs=0.04)
    assert fit.draws["gap"] == pytest.approx(np.diff(fit.draws["pair"])[..., 0])
    evidence = stats.dirichlet_multinomial.logpmf(COUNTS, [2, 2, 2], 18) + np.log(1 / 2)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.02)


def test_a_numpyro_model_with_simplex_and_ordered_parameters(tmp_path):
    numpyro = pytest.importorskip("numpyro")
    dist = numpyro.distributions

    def model(total, counts=None):
        shares = numpyro.sample("shares", dist.Dirichlet(np.full(3, 2.0)))
        pair = numpyro.sample(
            "pair", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
        )
        numpyro.factor("prior", dist.Normal().log_prob(pair).sum())
        numpyro.deterministic("gap", pair[1] - pair[0])
        numpyro.sample("counts", dist.Multinomial(total, shares), obs=counts)

    pf.fit_model(model, 18, counts=COUNTS).save(tmp_path / "m.pf")
    check_constrained(fit := pf.load(tmp_path / "m.pf"))
    assert fit.to_arviz().posterior["shares"].shape[2:] == (3,)
    assert list(fit.summary().index) == list(fit.sample(3))
    assert fit.plot().get_axes()
    with pytest.raises(pf.InputError, match="discrete parameters: counts"):
        pf.fit_model(model, 18)
    with pytest.raises(pf.InputError, match=r"model raised TypeError.*total"):
        pf.fit_model(model)
    with pytest.raises(pf.InputError, match="NumPyro function or a PyMC model"):
        pf.fit_model("model.stan")


def test_a_model_without_data_gives_its_prior_and_codes_from_one_are_caught():
    numpyro = pytest.importorskip("numpyro")
    normal = numpyro.distributions.Normal

    def model(groups, y=None):
        effects = numpyro.sample("b", normal(0, 1).expand([14]))
        numpyro.sample("y", normal(effects[groups] ** 3, 0.3), obs=y)

    prior = pf.fit_model(model, np.arange(14))
    assert (prior.draws["b"].std(), prior.log_evidence) == pytest.approx((1, 0), abs=0.02)
    with pytest.raises(pf.InputError, match="codes start at 1"):
        pf.fit_model(model, np.r_[1:13, [14] * 9], np.full(21, 3.0), max_evaluations=300_000)
    with pytest.raises(pf.InputError, match=r"multiply out to \(14, 14\)"):
        pf.fit_model(model, np.arange(14), np.ones((14, 1)))
    with pytest.raises(pf.InputError, match="workers serves only"):
        pf.fit_model(model, np.arange(14), np.ones(14), workers=2)


@pytest.mark.slow
def test_a_numpyro_model_that_has_no_gradient():
    numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")

    def model():
        rate = numpyro.sample("rate", numpyro.distributions.Exponential())
        log = jax.pure_callback(np.log, jax.typeof(rate), rate, vmap_method="expand_dims")
        numpyro.factor("one event", log - rate)

    fit = pf.fit_model(model)
    assert fit.draws["rate"].mean() == pytest.approx(1, abs=0.03)
    assert fit.log_evidence == pytest.approx(np.log(1 / 4), abs=0.02)


@pytest.mark.slow
def test_a_pymc_model_with_a_black_box_uses_workers():
    pm, pt = pytest.importorskip("pymc"), pytest.importorskip("pytensor.tensor")

    class Likelihood(pt.Op):
        itypes, otypes = [pt.dscalar], [pt.dscalar]

        def perform(self, _, inputs, outputs):
            outputs[0][0] = np.array(-0.5 * (inputs[0] - 2) ** 2)

    with pm.Model() as model:
        pm.Potential("box", Likelihood()(pm.Normal("mean")))
    alone = pf.fit_model(model).draws["mean"]
    assert (alone.mean(), alone.var()) == pytest.approx((1, 0.5), abs=0.03)
    with ThreadPoolExecutor(2) as pool:
        for workers in pool, 2:
            assert np.array_equal(pf.fit_model(model, workers=workers).draws["mean"], alone)


def test_a_pymc_model_keeps_its_coordinates_and_changes_no_setting():
    pm, jax = pytest.importorskip("pymc"), pytest.importorskip("jax")
    with pm.Model(coords={"colour": ["red", "green", "blue"]}) as model:
        shares = pm.Dirichlet("shares", np.full(3, 2.0), dims="colour")
        pair = pm.Normal(
            "pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
        )
        pm.Deterministic("gap", pair[1] - pair[0])
        pm.Multinomial("counts", 18, shares, observed=COUNTS)
    check_constrained(fit := pf.fit_model(model))
    assert fit.to_arviz().posterior["shares"].sel(colour="red").mean() > 0.5
    assert not jax.config.jax_enable_x64
