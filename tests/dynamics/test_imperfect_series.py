"""Gaps, wild readings, irregular times, and series that are pulses, steps or counts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import t as student

import pushforward as pf
from pushforward.arrays import rms
from pushforward.datasets import series
from pushforward.dynamics.outliers import screen

T = np.arange(1000)
NOISE = np.random.default_rng(0).normal(size=1000)
CYCLE = 20 + 5 * np.sin(2 * np.pi * T / 24)
READINGS = (CYCLE + 0.2 * NOISE)[:300]


def forecast(y, steps):
    return pf.learn_dynamics(y).forecast(y, steps)


def wild_rows(y):
    return np.flatnonzero(screen(np.c_[y].astype(float), np.empty((len(y), 0))).wild).tolist()


@pytest.fixture(scope="module")
def cycle():
    y = READINGS.copy()
    y[[40, 41, 150, 297]], y[[90, 295]] = np.nan, -9999
    return pf.learn_dynamics(y)


@settings(max_examples=15)
@given(st.sets(st.integers(240, 299), max_size=3), st.sampled_from([np.nan, -9999, 1e30, 60]))
def test_missing_or_wild_readings_anywhere_leave_the_forecast(cycle, rows, value):
    y = READINGS.copy()
    y[list(rows)] = value
    found = cycle.forecast(y, 12)
    assert found.values == pytest.approx(CYCLE[300:312], abs=0.3)
    assert np.all((found.lower < CYCLE[300:312]) & (found.upper < CYCLE[300:312] + 1))


def test_a_long_gap_near_the_end_is_bridged(cycle):
    y = np.where((T[:300] > 270) & (T[:300] < 298), np.nan, READINGS)
    assert cycle.forecast(y, 12).values == pytest.approx(CYCLE[300:312], abs=0.4)


def test_a_few_readings_after_a_very_long_gap_are_enough(cycle):
    y = np.where((T > 300) & (T < 980), np.nan, CYCLE + 0.2 * NOISE)[:984]
    found = cycle.forecast(y, 12)
    assert found.values == pytest.approx(CYCLE[984:996], abs=2)
    assert np.mean((found.lower < CYCLE[984:996]) & (CYCLE[984:996] < found.upper)) > 0.7


def test_the_gaps_of_a_chaotic_map_are_bridged_by_its_own_rule():
    y = [0.3]
    for _ in range(699):
        y.append(3.9 * y[-1] * (1 - y[-1]))
    gappy = np.where(np.random.default_rng(1).random(700) < 0.05, np.nan, y)
    dynamics = pf.learn_dynamics(gappy[:400])
    for end in range(500, 690, 20):
        history = np.array(y[:end])
        history[-1 - end // 20 % 3] = np.nan
        assert dynamics.forecast(history, 2).values == pytest.approx(y[end : end + 2], abs=0.02)


@pytest.mark.parametrize("code", [-9999, 999.9])
def test_a_code_is_wild_however_long_it_lasts(code):
    rows = [3, *range(100, 160), *range(290, 300)]
    assert wild_rows(np.where(np.isin(T[:300], rows), code, READINGS)) == rows


@pytest.mark.parametrize(
    "y",
    [
        10 + NOISE + 100 * (T % 24 == 6),
        10 + NOISE + 100 * np.isin(T % 24, [6, 11]),
        10 + NOISE + 100 * (pd.date_range("2020", periods=1000).day == 1),
        np.where(T % 7 < 5, 1000 + NOISE, 0),
        np.where(NOISE > 1.9, 8, 0),
        np.where(T < 998, NOISE / 10, 1.5) + 5 * np.sin(T / 99),
        np.exp(T / 50 + NOISE / 20),
    ],
    ids=["daily", "twice a day", "monthly", "weekends", "sales", "a late step", "growth"],
)
def test_signal_is_not_wild_and_a_code_among_it_is(y):
    assert wild_rows(y) == []
    assert wild_rows(np.where(T == 500, -1e10, y)) == [500]


@pytest.mark.parametrize("rows", [[2, 3, 7], [294, 297]])
def test_wild_readings_close_together_at_either_end(rows):
    assert wild_rows(READINGS + 300 * np.isin(T[:300], rows)) == rows


@pytest.mark.parametrize("seed", range(4))
def test_the_worst_days_of_a_heavy_tail_are_not_wild(seed):
    returns = np.random.default_rng(seed).permutation(student(3).ppf((T + 0.5) / 1000))
    assert wild_rows(returns) == []
    assert wild_rows(np.where(T == 500, 100, returns)) == [500]


def test_a_cluster_of_wild_readings_is_found_and_does_not_excuse_later_ones():
    y = NOISE + 1000 * np.isin(T, [500, 504, 509, 516])
    assert screen(np.c_[y], np.empty((1000, 0))).tolerance < 50
    assert wild_rows(y) == [500, 504, 509, 516]


def test_wild_readings_in_a_history_are_no_pulses_for_being_regular_by_chance():
    y = NOISE + 100 * (T % 250 == 249)
    assert screen(np.c_[y], np.empty((1000, 0)), tolerance=10.0).wild.sum() == 4


def test_a_code_is_wild_even_if_it_recurs():
    assert wild_rows(np.where(T[:300] % 12 == 5, -9999, READINGS)) == list(range(5, 300, 12))


def test_a_daily_pulse_is_forecast():
    y = 10 + 0.3 * NOISE + 100 * (T % 24 == 6)
    assert forecast(y[:480], 24).values == pytest.approx(10 + 100 * (T[:24] == 6), abs=1)


@pytest.mark.parametrize(
    "means", [np.where(T[:210] % 7 < 5, 60, 0), np.linspace(300, 3, 100)], ids=["weekly", "falling"]
)
def test_counts_are_not_forecast_below_zero(means):
    found = forecast(np.random.default_rng(0).poisson(means), 80)
    assert found.lower.min() == 0
    assert found.values[5:7].max() < 8


def test_rare_sales_are_forecast_at_their_mean_even_just_after_one():
    y = np.where(NOISE > 1.88, 8.0, 0)[:700]
    y[-1] = 8
    assert forecast(y, 10).values.mean() == pytest.approx(y.mean(), abs=0.12)


def test_a_new_level_stays():
    assert forecast(np.where(T[:260] < 200, 0, 20.0), 50).values == pytest.approx(20, abs=0.6)


@pytest.mark.parametrize("names", [["x"], ["x", "v"]])
def test_irregular_times(names):
    states = series.van_der_pol(9000, dt=0.01).states
    rows = np.sort(np.random.default_rng(0).choice(8000, 400, replace=False))
    table = pd.DataFrame(states[rows], columns=["x", "v"])[names].assign(t=rows / 100)
    found = forecast(table, 20)
    truth = states[np.round(100 * found.times).astype(int), : len(names)]
    assert rms(found.values - truth) < 0.03


@pytest.fixture(scope="module")
def driven():
    x, drive = series.duffing(420)
    table = pd.DataFrame({"t": np.arange(420) / 4, "x": x, "drive": drive})
    return table, pf.learn_dynamics(table[:300], inputs="drive")


def test_a_known_drive_is_followed_in_each_form_of_inputs(driven, tmp_path):
    table, dynamics = driven
    dynamics.save(tmp_path / "model.pf")
    past, future = table[:400], table[400:420]
    found = pf.load(tmp_path / "model.pf").forecast(past, 20, inputs=future)
    assert rms(found.values[:, 0] - future["x"]) < 0.05 * table["x"].std()
    for history, inputs in [
        (pd.concat([past, future.assign(x=np.nan)]), None),
        (past["x"], table["drive"]),
        (past["x"].to_numpy(), table["drive"].to_numpy()[:420]),
    ]:
        assert dynamics.forecast(history, 20, inputs=inputs).values.ravel() == pytest.approx(
            found.values.ravel()
        )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, "needs their values"),
        (np.ones(7), "Give 420"),
        (np.full(20, np.nan), "missing"),
        (np.where(T[:20] == 4, -9999, 0), "step 5, input 'drive'"),
    ],
)
def test_bad_inputs(driven, inputs, message):
    table, dynamics = driven
    with pytest.raises(pf.InputError, match=message):
        dynamics.forecast(table[:400], 20, inputs=inputs)


def test_dated_inputs_are_looked_up_in_any_order():
    drive = pd.Series(NOISE[:70], pd.date_range("2020", periods=70))
    y = 3 * drive[:60] + 0.01 * NOISE[100:160]
    dynamics = pf.learn_dynamics(y, inputs=drive[::-1])
    found = dynamics.forecast(y[::-1], 4, inputs=drive[::-1])
    assert found.values == pytest.approx(3 * NOISE[60:64], abs=0.1)
    with pytest.raises(pf.InputError, match="no row for 2020-03-02"):
        dynamics.forecast(y, 4, inputs=drive.drop(drive.index[61]))


def test_a_code_among_past_inputs_is_interpolated(driven):
    table, dynamics = driven
    coded = table[:400].assign(drive=table["drive"].mask(table.index == 380, -9999))
    found, clean = (
        dynamics.forecast(past, 20, inputs=table[400:]) for past in (coded, table[:400])
    )
    assert found.values == pytest.approx(clean.values, abs=0.05)


def test_the_command_takes_future_inputs_from_the_last_rows(command):
    offer = np.random.default_rng(0).random(107) < 0.08
    offer[103] = True
    sales = 10 + 50 * offer + 0.2 * NOISE[:107]
    table = pd.DataFrame({"sales": np.where(T[:107] < 100, sales, np.nan), "offer": 1 * offer})
    table.to_csv("sales.csv", index=False)
    assert command("forecast", "sales.csv", "--input", "offer").status == 0
    assert pd.read_csv("out/forecast.csv")["sales"].to_numpy() == pytest.approx(sales[100:], abs=1)
    done = command("forecast", "sales.csv", "--input", "offer", "--steps", 8)
    assert (done.status, "Add one such row" in done.err) == (2, True)


def test_a_file_with_the_newest_row_first_is_continued_forwards(command):
    y = 100 + T[:123] / 2 + 10 * np.sin(np.pi * T[:123] / 6) + 0.1 * NOISE[:123]
    pd.Series(y, pd.date_range("2010", periods=123, freq="MS"), name="v")[119::-1].to_csv("y.csv")
    found = forecast(pf.read_table("y.csv"), 3)
    assert (found.times[0], found.values[:, 0]) == (
        pd.Timestamp("2020"),
        pytest.approx(y[120:], abs=0.6),
    )
    done = command("forecast", "y.csv", "--steps", 100_000)
    assert (done.status, "year 9999" in done.err, Path("out").exists()) == (2, True, False)
