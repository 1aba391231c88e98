from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import pushforward as pf
from pushforward.arrays import rms
from pushforward.datasets import series


def scores(dynamics, y, origins, steps, truth=None):
    """Errors of the forecast and of the linear baseline over the spread, and the coverage."""
    forecasts = [dynamics.forecast(y[:at], steps) for at in origins]
    seen, true = (
        np.array([data[at : at + steps] for at in origins])
        for data in (y, y if truth is None else truth)
    )
    values, linear, lower, upper = (
        np.array([getattr(one, name) for one in forecasts])
        for name in ("values", "linear", "lower", "upper")
    )
    covered = np.mean((lower <= seen) & (seen <= upper))
    return rms(values - true) / y.std(), rms(linear - true) / y.std(), covered


def unbanded(dynamics):
    """On readings like those of training, the same values without the costly backtest."""
    return replace(dynamics, backtest_length=0)


def henon(n):
    y = [0.1, 0.1]
    for _ in range(n + 50):
        y.append(1 - 1.4 * y[-1] ** 2 + 0.3 * y[-2])
    return np.array(y[-n:])


@pytest.fixture(scope="module")
def chaotic():
    y = 50 + 10 * henon(1500) + 0.1 * np.random.default_rng(0).normal(size=1500)
    return y, pf.learn_dynamics(y[:600])


def test_a_noisy_chaotic_map(chaotic):
    y, dynamics = chaotic
    error, linear, covered = scores(dynamics, y, range(600, 1490, 7), 3)
    assert error < 0.08 < 0.8 < linear
    assert 0.85 <= covered <= 0.95


def test_far_ahead_a_chaotic_forecast_settles_on_the_mean(chaotic):
    y, dynamics = chaotic
    error, _, covered = scores(dynamics, y, range(600, 1100, 100), 400)
    assert error < 1.03
    assert covered > 0.85
    assert "extrapolated" in dynamics.forecast(y, 400).notes[-1]


def test_a_history_far_from_the_data_is_flagged_and_finite(chaotic):
    y, dynamics = chaotic
    for factor in (3, 1e100):
        forecast = dynamics.forecast(factor * y, 30)
        assert forecast.leaves_at == 1
        assert np.isfinite([forecast.lower, forecast.values, forecast.upper]).all()
    assert dynamics.forecast(y, 5).leaves_at is None


def test_networks_start_from_the_path_behind_the_noise(chaotic):
    y, dynamics = chaotic
    networks = dynamics.predictors[-1]
    assert networks.noise * dynamics.units.spread == pytest.approx(0.1, rel=0.25)
    # Readings would carry their noise on, at 1.9 times the size, under even the true rule.
    error = scores(unbanded(dynamics), y, range(600, 900, 5), 1, 50 + 10 * henon(1500))[0]
    assert error * y.std() < 0.17


def test_a_short_history_still_gets_a_nonlinear_forecast(chaotic):
    y, dynamics = chaotic
    assert dynamics.history_needed > 30
    found = [dynamics.forecast(y[at - 30 : at], 1)[0] for at in range(600, 620)]
    assert rms(found - y[600:620]) < 0.06 * y.std()


def test_a_loaded_model_forecasts_and_plots_but_holds_no_readings(chaotic, tmp_path):
    y, dynamics = chaotic
    dynamics.save(tmp_path / "model.pf")
    loaded = pf.load(tmp_path / "model.pf")
    assert loaded.forecast(y, 9).to_frame().equals(dynamics.forecast(y, 9).to_frame())
    assert loaded.example is None
    assert len(loaded.plot().axes) == len(dynamics.plot().axes) - 1


def test_a_forecast_acts_as_its_values(chaotic):
    y, dynamics = chaotic
    forecast = dynamics.forecast(y, 4)
    assert np.array_equal(forecast - 1, forecast.values - 1)
    assert np.asarray(forecast).shape == forecast.shape == (4,)
    assert dynamics.forecast(y[:, None], 4).shape == (4, 1)
    assert np.all(dynamics.forecast(y, 4, level=0.5).upper < forecast.upper)


@pytest.mark.slow
def test_lorenz_from_x_alone_over_one_lyapunov_time():
    x = series.lorenz(1500, dt=0.08).states[:, 0]
    dynamics = unbanded(pf.learn_dynamics(x[:700], dt=0.08))
    errors = [scores(dynamics, x, [at], 14)[0] for at in range(700, 1480, 39)]
    assert np.quantile(errors, 0.9) < 0.1


@pytest.mark.slow
def test_a_short_noisy_flow_learns_from_its_mirror_image_too():
    x = series.lorenz(800, dt=0.08).states[:, 0]
    y = 7 + x + 0.02 * x.std() * np.random.default_rng(0).normal(size=800)
    dynamics = unbanded(pf.learn_dynamics(y[:400]))
    for history in (y, 14 - y):
        error, linear, _ = scores(dynamics, history, range(400, 790, 39), 3)
        assert error < linear / 2


def test_noise_does_not_damp_an_oscillator():
    clean = series.van_der_pol(1500, dt=0.25, mu=2).states[:, 0]
    y = clean + 0.15 * np.random.default_rng(0).normal(size=1500)
    error, _, covered = scores(pf.learn_dynamics(y[:800]), y, range(800, 1400, 13), 90, clean)
    assert error < 0.08
    assert 0.85 <= covered <= 0.95


def test_many_short_trajectories_of_two_channels():
    rng = np.random.default_rng(0)
    paths = [rng.uniform(0.2, 0.8, (41, 2))]
    for _ in range(9):
        prey, predators = paths[-1].T
        paths.append(np.column_stack([3 * prey * (1 - prey), 0.5 * predators + prey**2]))
    paths = np.stack(paths, axis=1)
    forecast = pf.learn_dynamics(list(paths[:40])).forecast(paths[40, :6], 4)
    assert forecast.values == pytest.approx(paths[40, 6:], abs=0.01)


@pytest.mark.parametrize("growth", ["linear", "exponential"])
def test_seasons_on_a_trend(growth):
    t = np.arange(168)
    season, noise = np.sin(2 * np.pi * t / 12), np.random.default_rng(0).normal(size=168)
    clean = 0.2 * t + 3 * season if growth == "linear" else np.exp(0.02 * t + 0.2 * season)
    y = clean + 0.3 * noise if growth == "linear" else clean * np.exp(0.02 * noise)
    forecast = pf.learn_dynamics(y[:144]).forecast(y[:144], 24)
    assert rms(forecast / clean[144:] - 1) < 0.03
    assert forecast.leaves_at is not None


def test_a_linear_process_is_forecast_as_well_as_can_be():
    y = lfilter([1], [1, -1.6, 0.8], np.random.default_rng(0).normal(size=1500))
    error, _, covered = scores(pf.learn_dynamics(y[:500]), y, range(500, 1500, 4), 1)
    assert error * y.std() < 1.08
    assert 0.85 <= covered <= 0.95


def test_white_noise_is_reported_and_the_band_shows_it():
    y = np.random.default_rng(0).normal(5, 2, 600)
    dynamics = pf.learn_dynamics(y)
    forecast = dynamics.forecast(y, 10)
    assert not dynamics.diagnostics["predictable"]
    assert "No predictable structure" in " ".join(dynamics.diagnostics["notes"])
    assert forecast.upper - forecast.lower == pytest.approx(2 * 1.645 * 2, rel=0.15)


def test_the_band_of_a_random_walk_widens():
    y = np.random.default_rng(0).normal(size=800).cumsum()
    dynamics = pf.learn_dynamics(y)
    forecast = dynamics.forecast(y, 25)
    assert not dynamics.diagnostics["predictable"]
    assert (forecast.upper - forecast.values)[[0, 24]] == pytest.approx([1.645, 8.2], rel=0.3)


def test_seed_and_units_change_nothing():
    y = henon(50)
    first, again, scaled = (pf.learn_dynamics(z).forecast(z, 3) for z in (y, y, 1e6 * y - 5e7))
    assert np.array_equal(first, again)
    assert (scaled + 5e7) / 1e6 == pytest.approx(first.values, abs=0.02)


def test_spiky_readings_are_modelled_as_roots_and_any_history_is_taken(tmp_path):
    t = np.arange(500)
    y = np.exp(2 * np.sin(0.7 * t) + 0.02 * np.random.default_rng(0).normal(size=500))
    pf.learn_dynamics(y[:260]).save(tmp_path / "model.pf")
    dynamics = pf.load(tmp_path / "model.pf")
    error, _, covered = scores(dynamics, y, range(260, 490, 5), 10)
    assert "roots" in str(dynamics)
    assert error < 0.05
    assert 0.85 <= covered <= 0.95
    assert np.isfinite(dynamics.forecast(y - 1, 5).upper).all()


@pytest.fixture(scope="module")
def calm():
    y = lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=1200))
    return y[400:], pf.learn_dynamics(y[:400])


def test_the_band_widens_for_a_history_that_is_noisier_than_the_training(calm):
    y, dynamics = calm
    assert 0.85 <= scores(dynamics, 3 * y, range(200, 790, 10), 5)[2] <= 0.95
    assert "widened" in " ".join(dynamics.forecast(3 * y, 5).notes)
    assert "widened" not in " ".join(dynamics.forecast(y, 5).notes)


def test_only_a_history_that_the_model_misses_changes_the_values(calm):
    y, dynamics = calm
    assert np.abs(dynamics.forecast(y, 10) - unbanded(dynamics).forecast(y, 10)).max() < 0.02
    shifted = y + 10 * (np.arange(len(y)) > 700)
    assert unbanded(dynamics).forecast(shifted, 10).values[-1] < 3
    assert dynamics.forecast(shifted, 10).values[-1] == pytest.approx(10, abs=3)


def test_outside_the_training_data_the_latest_misses_widen_the_band(calm):
    y, dynamics = calm
    runaway = np.r_[y[:400], 3 * np.arange(1, 25)]
    assert dynamics.forecast(runaway, 1).upper > 3 * 25


@settings(max_examples=12)
@given(st.integers(1, 500), st.integers(1, 60), st.floats(0.1, 5))
def test_earlier_readings_only_widen_the_band_and_later_steps_leave_it(calm, more, steps, size):
    y, dynamics = calm
    history = size * y[-dynamics.history_needed - more :]
    plain = replace(dynamics, backtest_length=0).forecast(history, steps)
    tested, longer = (dynamics.forecast(history, count) for count in (steps, 80))
    assert np.all(tested.upper - tested.values >= plain.upper - plain.values - 1e-9)
    assert tested.upper == pytest.approx(longer.upper[:steps])


def test_an_old_zero_does_not_stop_a_forecast_of_logarithms():
    y = np.exp(0.05 * np.arange(80) + 0.02 * np.random.default_rng(0).normal(size=80))
    dynamics = pf.learn_dynamics(y)
    assert dynamics.units.logarithmic.all()
    assert np.array_equal(dynamics.forecast(np.r_[0, y], 3), dynamics.forecast(y, 3))


@pytest.mark.slow
def test_the_real_pendulum_from_its_angle_alone(real_data):
    table = pd.read_csv(real_data / "pendulum" / "single_pendulum.csv")
    dynamics = pf.learn_dynamics(table[table.segment != 2], columns="theta")
    theta = table.theta[table.segment == 2].to_numpy()
    error, linear, covered = scores(dynamics, theta, range(4400, 7167, 400), 2000)
    assert dynamics.dt == pytest.approx(0.001)
    assert error < linear / 2
    assert covered >= 0.85
