import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import betaln, gammaln

import pushforward as pf
from pushforward.datasets import posteriors
from pushforward.inference import log_density as density_module


def fitted(problem, **options):
    return pf.fit_density(problem.log_density, problem.start, bounds=problem.bounds, **options)


def assert_moments(draws, mean, std, tolerance):
    draws = np.asarray(draws)
    assert np.abs((draws.mean(axis=0) - mean) / std).max() < tolerance
    assert np.abs(draws.std(axis=0) / std - 1).max() < tolerance


def normal(points):
    return -0.5 * (points**2).sum(axis=1)


@pytest.fixture(scope="module")
def schools():
    problem = posteriors.eight_schools()
    return problem, fitted(problem)


def test_eight_schools_matches_quadrature(schools):
    problem, posterior = schools
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=0.01)
    assert_moments(posterior.sample(50_000), problem.mean, problem.std, 0.05)
    assert posterior.diagnostics["efficiency"] > 0.9


def test_eight_schools_matches_the_reference_draws(schools, real_data):
    problem, posterior = schools
    file = real_data / "posteriordb" / "eight_schools_draws.csv"
    reference = np.loadtxt(file, delimiter=",", skiprows=1)[:, :10]
    own, corrected = posterior.sample(100_000), posterior.corrected(problem.log_density, 100_000)
    for draws, tolerance in [(np.asarray(own), 0.08), (np.asarray(corrected), 0.04)]:
        effects = np.c_[draws[:, 8:9] + draws[:, 9:] * draws[:, :8], draws[:, 8:]]
        assert_moments(effects, reference.mean(axis=0), reference.std(axis=0), tolerance)


def test_lynx_hare_matches_the_reference_draws(real_data):
    folder = real_data / "posteriordb"
    data = json.loads((folder / "hudson_lynx_hare.json").read_text())
    reference = np.loadtxt(folder / "lotka_volterra_draws.csv", delimiter=",", skiprows=1)[:, :8]
    problem = posteriors.lynx_hare([data["y_init"], *data["y"]])
    posterior, truth = fitted(problem), (reference.mean(axis=0), reference.std(axis=0))
    assert posterior.diagnostics["pareto_k"] < 0.7
    assert_moments(posterior.sample(50_000), *truth, 0.08)
    assert_moments(posterior.corrected(problem.log_density, 20_000), *truth, 0.05)


@pytest.mark.parametrize("fixture", ["curved_ridge", "two_modes"])
def test_evidence_and_moments_match_closed_forms(fixture, request):
    problem, posterior = request.getfixturevalue(fixture)
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=0.01)
    assert_moments(posterior.sample(50_000), problem.mean, problem.std, 0.05)


def test_a_long_thin_ridge_is_followed_to_its_ends():
    def rosenbrock(p):
        return -((1 - p[:, 0]) ** 2 + 100 * (p[:, 1] - p[:, 0] ** 2) ** 2) / 20

    posterior = pf.fit_density(rosenbrock, [0, 0])
    assert posterior.log_evidence == pytest.approx(np.log(2 * np.pi), abs=0.01)


def test_a_funnel_is_followed_into_its_neck_though_its_scale_comes_last():
    problem = posteriors.funnel(6)
    posterior = pf.fit_density(lambda points: problem.log_density(points[:, ::-1]), np.ones(6))
    assert posterior.log_evidence == pytest.approx(0, abs=0.01)
    assert_moments(posterior.sample(50_000)[:, -1], 0, 3, 0.03)


def test_modes_are_found_far_from_the_start_and_weighed():
    centres = np.array([[0, 0, 0], [90, 90, 90], [-15, 20, 5], [30, -8, 0]])
    masses = np.array([0.1, 0.2, 0.3, 0.4])

    def log_density(points):
        squares = ((points[:, None] - centres) ** 2).sum(axis=2)
        return np.logaddexp.reduce(np.log(masses) - squares / 2, axis=1)

    draws = pf.fit_density(log_density, centres[0]).sample(40_000)
    nearest = ((draws[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    assert np.bincount(nearest) / 40_000 == pytest.approx(masses, abs=0.01)


def test_a_wide_slab_under_a_spike_is_not_missed():
    def log_density(points):
        return np.logaddexp(normal(points / 0.02) - 2 * np.log(0.02), normal(points))

    posterior = pf.fit_density(log_density, [0, 0])
    assert posterior.log_evidence == pytest.approx(np.log(4 * np.pi), abs=0.02)


def test_further_starts_reveal_a_mode_that_no_search_could_find():
    def log_density(points):
        return np.logaddexp(normal(points), normal((points - [7, 3]) / 1e-4) - 2 * np.log(1e-4))

    posterior = pf.fit_density(log_density, [[0, 0], [7, 3]])
    assert posterior.log_evidence == pytest.approx(np.log(4 * np.pi), abs=0.01)


def test_heavy_tails():
    posterior = pf.fit_density(lambda x: -np.log1p(x[:, 0] ** 2), [5.0])
    assert posterior.log_evidence == pytest.approx(np.log(np.pi), abs=0.01)
    levels = np.array([0.02, 0.25, 0.75, 0.98])
    found = np.quantile(posterior.sample(200_000), levels)
    # Four standard errors of the 15,000 effective draws that stand behind the sample.
    assert (
        np.abs(stats.cauchy.cdf(found) - levels) < 4 * np.sqrt(levels * (1 - levels) / 15_000)
    ).all()


def test_bounds_of_every_kind_are_kept_and_never_touched():
    bounds = {"rate": (0, None), "share": (0, 1), "debt": (None, 2)}

    def log_density(points):
        rate, share, debt = points.T
        if not ((rate > 0) & (share > 0) & (share < 1) & (debt < 2)).all():
            raise KeyboardInterrupt
        return np.log(rate) - 1e6 * rate - np.log(share * (1 - share)) / 2 + debt

    posterior = pf.fit_density(log_density, {"rate": 1, "share": 0.3, "debt": 0}, bounds=bounds)
    truth = gammaln(2) - 2 * np.log(1e6) + betaln(0.5, 0.5) + 2
    assert posterior.log_evidence == pytest.approx(truth, abs=0.01)
    draws = posterior.sample(50_000)
    assert list(draws.columns) == list(bounds)
    assert_moments(draws, [2e-6, 0.5, 1], np.sqrt([2e-12, 1 / 8, 1]), 0.05)
    assert posterior.log_prob([-1, 0.5, 0]) == -np.inf


@settings(max_examples=6)
@given(dim=st.integers(1, 30), seed=st.integers(0, 10_000))
def test_any_gaussian_is_exact_whatever_its_units_and_correlations(dim, seed):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(dim, dim))).Q
    factor = 10 ** rng.uniform(-7, 7, (dim, 1)) * rotation * np.logspace(0, -3, dim)
    mean, inverse = 20 * factor @ rng.normal(size=dim), np.linalg.inv(factor)
    posterior = pf.fit_density(lambda x: normal((x - mean) @ inverse.T) - 1e4, np.zeros(dim))
    truth = np.linalg.slogdet(np.sqrt(2 * np.pi) * factor)[1] - 1e4
    assert posterior.log_evidence == pytest.approx(truth, abs=1e-3)
    assert posterior.diagnostics["variance_diagnostic"] < 1e-4


def test_a_hard_edge_gives_the_evidence_within_its_stated_error():
    def disc(points):
        return np.where((points**2).sum(axis=1) < 1, 0.0, -np.inf)

    fit = pf.fit_density(disc, [0, 0])
    assert abs(fit.log_evidence - np.log(np.pi)) < 4 * fit.log_evidence_error < 0.02


def test_the_same_seed_gives_the_same_map(two_modes):
    problem, posterior = two_modes
    assert fitted(problem).sample(5).equals(posterior.sample(5))


def test_evaluations_are_counted_and_a_gradient_saves_some():
    seen = {"density": 0, "grad": 0}

    def log_density(points):
        seen["density"] += len(points)
        return (3 * np.log(points) - points).sum(axis=1)

    def grad(points):
        seen["grad"] += len(points)
        return 3 / points - 1

    arguments = {"start": np.ones(6), "bounds": [(0, None)] * 6}
    posterior = pf.fit_density(log_density, grad=grad, **arguments)
    assert posterior.diagnostics["evaluations"] == seen["density"]
    assert posterior.diagnostics["gradient_evaluations"] == seen["grad"] > 0
    assert posterior.log_evidence == pytest.approx(6 * np.log(6), abs=0.01)
    assert pf.fit_density(log_density, **arguments).diagnostics["evaluations"] > sum(
        posterior.diagnostics[key] for key in ("evaluations", "gradient_evaluations")
    )


def test_jax_functions_run_in_double_precision_and_are_differentiated():
    import jax
    import jax.numpy as jnp

    def log_density(points):
        # Single precision could not tell these values apart, and NumPy arrays have no `at`.
        return -0.5 * jnp.sum(points.at[:, 0].add(-1e9) ** 2, axis=1)

    posterior = pf.fit_density(log_density, np.r_[1e9, np.ones(11)])
    assert posterior.log_evidence == pytest.approx(6 * np.log(2 * np.pi), abs=1e-3)
    assert posterior.diagnostics["gradient_evaluations"] > 0
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("how", ["nan", "raise"])
def test_failures_count_as_zero_and_are_reported(how):
    failures = []

    def solver(points):
        diverged = points[:, 0] > 3
        if how == "raise" and diverged.any():
            failures.append(len(points) == 1)
            raise RuntimeError("diverged")
        failures.append(diverged.sum())
        return np.where(diverged, np.nan, normal(points))

    posterior = pf.fit_density(solver, [0.0])
    assert posterior.log_evidence == pytest.approx(np.log(0.99865 * np.sqrt(2 * np.pi)), abs=0.005)
    assert posterior.diagnostics["failed_evaluations"] == sum(failures) > 0
    assert "failed at" in posterior.diagnostics["notes"][-1]


def test_a_density_that_fails_on_much_of_its_mass_is_refused():
    def solver(points):
        if (points[:, 0] > 1).any():
            raise RuntimeError("diverged")
        return normal(points)

    with pytest.raises(pf.FitError, match=r"on about 1[2-9]% of the posterior's mass"):
        pf.fit_density(solver, [0.0])


def test_a_density_that_fades_before_it_fails_has_lost_nothing():
    posterior = pf.fit_density(lambda x: 2 * np.log(x[:, 0]) - x[:, 0], [1.0])
    assert posterior.log_evidence == pytest.approx(np.log(2), abs=0.02)


def test_a_solver_that_hangs_far_out_is_broken_off():
    def solver(points):
        while np.abs(points).max() > 100:
            np.sqrt(2.0).item()
        return normal(points)

    posterior = pf.fit_density(solver, [0.0])
    assert posterior.log_evidence == pytest.approx(np.log(2 * np.pi) / 2, abs=1e-3)
    assert "only nearby modes" in posterior.diagnostics["notes"][0]


def test_the_clock_does_not_change_the_answer(standard, monkeypatch, caplog):
    clock = iter(np.cumsum(np.random.default_rng(0).exponential(3, 10**5)) + time.monotonic())
    monkeypatch.setattr(density_module.time, "monotonic", lambda: next(clock))
    with caplog.at_level(logging.WARNING, "pushforward"):
        loaded = pf.fit_density(normal, dict.fromkeys(standard.columns, 1.0))
    assert loaded.sample(5).equals(standard.sample(5))
    assert "max_seconds sets a limit" in caplog.text


def test_a_fit_stops_in_time_and_resumes_from_its_checkpoint(two_modes, monkeypatch, tmp_path):
    (problem, whole), seen, began = two_modes, [0], time.monotonic()

    def slow(points):
        seen[0] += len(points)
        return problem.log_density(points)

    monkeypatch.setattr(density_module.time, "monotonic", lambda: began + seen[0] / 1000)
    arguments = {"start": problem.start, "checkpoint": tmp_path / "log"}
    with pytest.raises(pf.FitError, match=r"Raise max_seconds\. The same call resumes"):
        pf.fit_density(slow, **arguments, max_seconds=5)
    assert 5000 < seen[0] < 5500
    with arguments["checkpoint"].open("ab") as log:
        log.write(b"a torn record")
    resumed = pf.fit_density(slow, **arguments)
    assert resumed.sample(5).equals(whole.sample(5))
    assert seen[0] < whole.diagnostics["evaluations"] + 50
    with pytest.raises(pf.InputError, match="another density, start or seed"):
        pf.fit_density(slow, **arguments, seed=1)
    (tmp_path / "data.csv").write_text("a,b")
    with pytest.raises(pf.InputError, match="another file"):
        pf.fit_density(slow, problem.start, checkpoint=tmp_path / "data.csv")
    assert (tmp_path / "data.csv").read_text() == "a,b"


def test_workers_give_the_same_answer():
    def fit(workers):
        return pf.fit_density(
            lambda x: -np.cosh(x[:, 0] / 99) * 1e4, [1.0], workers=workers, max_evaluations=3000
        ).sample(5)

    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(fit(pool), alone := fit(None))
    assert np.array_equal(fit(2), alone)


def test_an_array_in_start_is_a_vector_parameter():
    def log_density(points):
        return normal(points[:, :1]) + (3 * np.log(points[:, 1:]) - points[:, 1:]).sum(axis=1)

    start = {"mean": 0.0, "rates": np.ones(2)}
    posterior = pf.fit_density(log_density, start, bounds={"rates": (0, None)})
    assert posterior.columns == ("mean", "rates[0]", "rates[1]")
    assert_moments(posterior.sample(20_000), [0, 4, 4], [1, 2, 2], 0.06)


def test_a_jax_density_that_draws_from_a_fixed_key_stays_as_it_is():
    import jax

    def log_density(points):
        return -50 * (points[:, 0] - jax.random.normal(jax.random.key(1))) ** 2

    mode = float(jax.random.normal(jax.random.key(1)))
    assert_moments(pf.fit_density(log_density, [0.0]).sample(20_000), mode, 0.1, 0.05)


def test_a_funnel_that_follows_no_parameter(tmp_path):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6))).Q

    def turned_funnel(points):
        v, x = np.hsplit(points @ rotation, [1])
        return normal(v) + normal(x / np.exp(v / 2)) - 2.5 * v[:, 0]

    pf.fit_density(turned_funnel, np.zeros(6)).save(tmp_path / "m.pf")
    posterior = pf.load(tmp_path / "m.pf")
    draws, log_prob = posterior.sample_and_log_prob(100)
    assert posterior.log_prob(draws) == pytest.approx(log_prob)
    assert posterior.log_evidence == pytest.approx(3 * np.log(2 * np.pi), abs=0.01)
    assert_moments(posterior.sample(50_000) @ rotation, 0, np.exp([0, *[0.25] * 5]), 0.05)


def test_an_answer_that_misses_is_refused_and_carried_within_the_budget():
    problem = posteriors.funnel(6)
    with pytest.raises(pf.FitError, match="Raise max_evaluations") as refusal:
        fitted(problem, max_evaluations=1000)
    best = refusal.value.best
    assert best.diagnostics["evaluations"] <= 1000
    assert not best.diagnostics["passed"]
    assert best.sample(3).shape == (3, 6)


def test_a_hundred_equal_modes_are_all_found():
    def egg_box(points):
        return 20 * np.cos(points).sum(axis=1)

    posterior = pf.fit_density(egg_box, [0, 0], bounds=[(-np.pi, 19 * np.pi)] * 2)
    assert posterior.diagnostics["modes"] == 100
    assert posterior.log_evidence == pytest.approx(2 * np.log(20 * np.pi * np.i0(20)), abs=0.02)


def test_a_planet_search_finds_both_periods_from_elsewhere():
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 300, 40)
    signal = 2.1 * np.cos(2 * np.pi * days / 4.3) + 2.0 * np.sin(2 * np.pi * days / 37)
    record = np.c_[days, rng.normal(signal, 0.8), np.full(40, 0.8)]
    periods, logs = posteriors.period_quadrature(record)
    posterior = fitted(posteriors.planet_search(record, 100))
    assert posterior.log_evidence == pytest.approx(np.logaddexp.reduce(logs), abs=0.03)
    short = np.exp(np.logaddexp.reduce(logs[periods < 5]) - np.logaddexp.reduce(logs))
    assert 0.05 < short < 0.95
    assert np.mean(posterior.sample(20_000)["log P"] < np.log(5)) == pytest.approx(short, abs=0.02)


def normal_mixture(centres, widths):
    """Each part has a mass of 1."""

    def log_density(points):
        parts = [
            normal((points - c) / w) - len(c) * np.log(np.sqrt(2 * np.pi) * w)
            for c, w in zip(centres, widths, strict=True)
        ]
        return np.logaddexp.reduce(parts)

    return log_density


def test_a_narrow_mode_is_found_close_beside_a_wide_one():
    centres = np.random.default_rng(0).uniform(-8, 8, (3, 6))
    centres[2] = 0.4 * centres[0] + 0.6 * centres[2]
    log_density = normal_mixture(centres, [0.5, 0.4, 0.1])
    posterior = pf.fit_density(log_density, centres[0], bounds=[(-10, 10)] * 6)
    assert posterior.log_evidence == pytest.approx(np.log(3), abs=0.02)
    assert posterior.diagnostics["search_complete"]


def test_a_narrow_mode_is_found_on_the_shoulder_of_a_wide_one():
    centres = np.array([[3, 2, 1, -4, -2], [2.6, 2.7, 2.2, -4.1, -0.7]])
    log_density = normal_mixture(centres, [0.5, 0.1])
    posterior = pf.fit_density(log_density, centres[0], bounds=[(-10, 10)] * 5)
    assert posterior.log_evidence == pytest.approx(np.log(2), abs=0.02)


@pytest.mark.slow
def test_a_narrow_mode_is_found_anywhere_in_the_bounds():
    centres = np.random.default_rng(0).uniform(-8, 8, (3, 7))
    log_density = normal_mixture(centres, [0.5, 0.4, 0.1])
    posterior = pf.fit_density(log_density, centres[0], bounds=[(-12, 12)] * 7)
    assert posterior.log_evidence == pytest.approx(np.log(3), abs=0.02)
    assert posterior.diagnostics["search_complete"]


def test_a_scan_is_short_where_it_cannot_help_and_keeps_within_a_budget():
    def evaluations(log_density, **options):
        posterior = pf.fit_density(log_density, np.ones(8), bounds=[(-50, 50)] * 8, **options)
        assert not posterior.diagnostics["search_complete"]
        assert "cannot rule out" in posterior.diagnostics["notes"][0]
        return posterior.diagnostics["evaluations"]

    assert evaluations(lambda x: -500 * np.log1p(-normal(x) / 500)) < 150_000
    assert 100_000 < evaluations(normal, max_evaluations=400_000) < 200_000


@pytest.mark.slow
def test_a_thin_ridge_that_follows_no_parameter():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4))).Q

    def turned_ridge(points):
        x, y = np.hsplit(points @ rotation, [1])
        return normal(x) + normal((y - [1, 0.5, 0] * x**2) / 0.15)

    posterior = pf.fit_density(turned_ridge, np.zeros(4))
    assert posterior.diagnostics["route"] == "importance sampling"
    assert posterior.log_evidence == pytest.approx(np.log(4 * np.pi**2 * 0.15**3), abs=0.01)
    std = np.sqrt([1, 2 + 0.15**2, 0.5 + 0.15**2, 0.15**2])
    assert_moments(posterior.sample(50_000) @ rotation, [0, 1, 0.5, 0], std, 0.05)


def test_a_budget_is_shared_so_that_a_periodic_fit_still_answers():
    def log_density(points):
        return 3 * np.cos(30 * points[:, 0]) + 3 * np.cos(points[:, 0])

    options = {"bounds": [(0, 2 * np.pi)], "periodic": [0], "max_evaluations": 30_000}
    posterior = pf.fit_density(log_density, [0.01], **options)
    assert posterior.log_evidence == pytest.approx(np.log(2 * np.pi * np.i0(3) ** 2), abs=0.1)


def test_a_periodic_parameter_has_one_mode_across_its_seam(tmp_path):
    def log_density(points):
        return 8 * np.cos(points[:, 0] - 0.1) + normal(points[:, 1:] - np.sin(points[:, :1]))

    start, bounds = {"angle": 0.0, "y": 0.0}, {"angle": (0, 2 * np.pi)}
    pf.fit_density(log_density, start, bounds=bounds, periodic="angle").save(tmp_path / "m.pf")
    posterior = pf.load(tmp_path / "m.pf")
    assert posterior.diagnostics["modes"] == 1
    assert posterior.log_evidence == pytest.approx(np.log((2 * np.pi) ** 1.5 * np.i0(8)), abs=0.01)
    angles, middle = posterior.sample(200_000, seed=1)["angle"], posterior.quantile([0.4, 0.5, 0.6])
    assert [np.mean(angles < x) for x in middle["angle"]] == pytest.approx(
        [0.4, 0.5, 0.6], abs=0.005
    )
    for draws in posterior.sample(20_000), posterior.corrected(log_density, 20_000).values:
        assert draws["angle"].between(0, 2 * np.pi).all()
        assert np.mean(draws["angle"] > np.pi) == pytest.approx(
            stats.vonmises.cdf(-0.1, 8), abs=0.02
        )


@pytest.mark.parametrize(
    ("log_density", "start", "bounds"),
    [
        (lambda x: -(x[:, 0] ** 2), [0, 0], None),
        (lambda x: -((x[:, 0] + 0.3 * x[:, 1]) ** 2), [0, 0], None),
        (lambda x: -normal(x), [1, 1], None),
        (lambda x: x[:, 0], [0], None),
        (lambda x: -np.log1p(np.abs(x[:, 0])), [1], None),
        (lambda x: -np.logaddexp(0, -x[:, 0]), [0], None),
        (lambda x: -np.log(x[:, 0]) - x[:, 0], [1], [(0, None)]),
        (lambda x: np.zeros(len(x)), [1], [(0, None)]),
    ],
    ids=["flat", "ridge", "negated", "rising", "slow", "plateau", "pole", "half-line"],
)
def test_improper_densities_are_refused(log_density, start, bounds):
    with pytest.raises(pf.InputError, match="improper"):
        pf.fit_density(log_density, start, bounds=bounds)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_density": lambda x: np.log(x[:, 0] - 5)}, r"is nan at \[1., 2.\]"),
        ({"log_density": lambda x: np.log(x[:, 0] - 1)}, "is -inf at"),
        ({"log_density": lambda x: -(x**2)}, r"shape \(3, 2\).*expected \(3,\)"),
        ({"log_density": lambda x: -np.sum(x**2)}, "function f of one point"),
        ({"log_density": lambda x: -(x[0] ** 2) - x[1] ** 2}, "returned shape"),
        ({"log_density": lambda x: x[:, 7]}, "raised IndexError"),
        ({"log_density": lambda x: None}, "real numbers"),
        ({"log_density": np.zeros(3)}, "must be a function"),
        ({"log_density": lambda x: np.log(x[:, 0] == 1) + normal(x)}, "no width"),
        ({"grad": lambda x: x}, "not the gradient"),
        ({"grad": normal}, "grad returned shape"),
        ({"start": [1, np.nan]}, "column 1.*NaN"),
        ({"start": []}, "start"),
        ({"start": np.zeros(10_001)}, "limit is 10,000"),
        ({"periodic": [0]}, "must span one period"),
        ({"max_seconds": 0}, "positive number"),
        ({"workers": 0}, "workers must be"),
        ({"bounds": [(0, 1), (0, 3)]}, "strictly inside"),
        ({"bounds": [(0, 5)]}, "2 .low, high. pairs"),
        ({"max_evaluations": 10}, "at least 1000"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message):
    with pytest.raises(pf.InputError, match=message):
        pf.fit_density(**{"log_density": normal, "start": [1.0, 2.0]} | arguments)
