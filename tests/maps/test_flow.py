"""The flow: its gradients, its race with other families, devices, interruptions and time limits."""

import os
import socket
import subprocess
import sys
from itertools import count

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pushforward as pf
from pushforward.accelerator import Devices, using_jax
from pushforward.datasets import TANGLES, density, tangled
from pushforward.maps.families import flow_training
from pushforward.maps.families.flow import Flow, Layers, gradients, likelihood
from pushforward.maps.families.flow_training import Plan, Trainer
from pushforward.progress import listening

HOST = """
import sys
import jax
address, process, folder = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "bfloat16")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)  # Halves the time of compiling.
jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)

import numpy as np
import pushforward as pf
problem, before = pf.datasets.density("banana", 500), dict(jax.config.values)
with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
    model = pf.fit(problem.samples, "flow")
assert model.diagnostics["devices"] == 4 and jax.config.values == before
np.save(f"{folder}/{process}.npy", model.log_prob(problem.test))
"""


def random_weights(dim, features, rng):
    weights, masks = flow_training._first_weights(Plan(2, 5, 7, 3, 0, 0, 0, 0), dim, features, rng)
    masks = [1 if mask is None else mask for mask in masks]
    steps = [mask * rng.standard_normal(w.shape) for w, mask in zip(weights, masks, strict=True)]
    return [w + 0.1 * step for w, step in zip(weights, steps, strict=True)]


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(0, 2), st.integers(0, 100))
def test_any_flow_inverts_and_has_the_gradient_of_its_likelihood(dim, features, seed):
    rng = np.random.default_rng(seed)
    weights, context = random_weights(dim, features, rng), rng.standard_normal((features, 20))
    flow, z = Flow(tuple(weights), context), rng.standard_normal((20, dim))
    y, log_det = flow.push(z)
    np.testing.assert_allclose(flow.pull(y)[0], z, atol=1e-7)
    np.testing.assert_allclose(flow.log_density(y), stats.norm.logpdf(z).sum(1) - log_det, 0, 1e-6)
    found = gradients(layers := Layers.of(weights), likelihood(layers, y.T, context))
    for k, gradient in enumerate(found):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        ends = (
            [w + side * step if j == k else w for j, w in enumerate(weights)] for side in (1, -1)
        )
        up, down = (Flow(tuple(end), context).log_density(y).mean() for end in ends)
        assert np.sum(gradient * step) == pytest.approx((up - down) / 2, rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("kind", TANGLES)
def test_the_tangled_densities_match_their_samples(kind):
    problem = tangled(2, 1, kind=kind)
    low, high = np.quantile(problem.test, [0.2, 0.7], axis=0)
    points = np.random.default_rng(0).uniform(low, high, (50_000, 2))
    share = ((problem.test > low) & (problem.test < high)).all(axis=1).mean()
    mass = np.exp(problem.log_prob(points)).mean() * np.prod(high - low)
    assert mass == pytest.approx(share, abs=0.015)


@pytest.mark.slow
def test_auto_takes_a_flow_for_tangled_columns_and_still_conditions():
    problem = tangled(6, 13_000)
    model = pf.fit(problem.samples)
    *others, flow = model.diagnostics["candidates"].items()
    assert model.diagnostics["chosen"] == flow[0]
    assert "flow" in flow[0]
    assert problem.error(model) < 0.3 < flow[1] - others[-1][1] + 0.15
    draws = model.sample(200_000)
    near = np.delete(draws[np.abs(draws[:, 4] - 0.5) < 0.04], 4, axis=1)
    for ours, theirs in zip(model.condition({4: 0.5}).sample(4000).T, near.T, strict=True):
        assert stats.ks_2samp(ours, theirs).statistic < 0.07


def test_auto_trains_no_flow_where_regressions_are_right():
    with listening((steps := []).append):
        pf.fit(density("chain", 13_000).samples[:, :3])
    assert "Looking for structure that a flow would find" in steps
    assert "Training the flow" not in steps


@pytest.fixture(scope="module")
def block():
    """A flow of two columns given x and a category, with blanks, and fresh rows with the truth."""
    rng, n = np.random.default_rng(0), 4000
    x, high, z = rng.standard_normal(n), rng.random(n) < 0.3, rng.standard_normal((n, 2))
    a = x + 2 * high + 0.5 * z[:, 0]
    table = pd.DataFrame({"a": a, "high": high, "b": np.sin(a) + 0.3 * z[:, 1], "x": x})
    truth = stats.norm.logpdf(z).sum(axis=1) + np.log(np.where(high, 0.3, 0.7) / 0.15)
    seen = table[:3000].assign(b=table.b.mask(table.index % 20 == 0))
    return pf.fit(seen, "flow", given="x"), table[3000:], truth[3000:]


def test_a_flow_serves_a_table_with_kinds_blanks_and_conditions(block, tmp_path):
    block[0].save(tmp_path / "map.pf")
    model, (fresh, truth) = pf.load(tmp_path / "map.pf"), block[1:]
    assert model.bijection.kind == "maps.flow_block"
    assert -0.02 < np.mean(truth - model.log_prob(fresh)) < 0.1
    back = model.forward(model.inverse(fresh), given=fresh)
    pd.testing.assert_frame_equal(back, fresh.drop(columns="x"), atol=1e-6)
    draws = model.sample(4000, given={"x": [1.0]})
    np.testing.assert_allclose(draws.groupby("high").a.mean(), [1, 3], atol=0.12)
    exact = model.condition({"x": 0, "high": True})
    assert exact.diagnostics["exact"]
    assert exact.sample(2000).a.mean() == pytest.approx(2, abs=0.12)


def test_a_flows_columns_can_be_given_or_missing(block):
    model, rows = block[0], block[1][:30]
    assert (model.impute(rows.assign(b=np.nan)).b - np.sin(rows.a)).abs().mean() < 0.1
    truth = np.logaddexp(
        *(np.log(p) + stats.norm.logpdf(rows.a, rows.x + m, 0.5) for p, m in [(0.7, 0), (0.3, 2)])
    )
    assert np.abs(model.log_prob(rows.assign(b=np.nan, high=None)) - truth).mean() < 0.15
    masses = np.exp(model.log_prob(rows.assign(a=np.nan, b=np.nan)))
    np.testing.assert_allclose(masses, np.where(rows.high, 0.3, 0.7), atol=0.06)


def test_columns_that_are_tied_closely_keep_their_precision():
    z = np.random.default_rng(0).standard_normal((7000, 2))
    x, truth = z @ [[1, 1], [0, 1e-4]], stats.norm.logpdf(z).sum(axis=1) + np.log(1e4)
    assert np.mean(truth[2000:] - pf.fit(x[:2000], "flow").log_prob(x[2000:])) < 0.02


@pytest.mark.slow
def test_two_hosts_of_two_devices_match_one_process_whatever_their_settings(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    hosts = [
        subprocess.Popen([sys.executable, "-c", HOST, address, str(k), tmp_path], env=env)
        for k in range(2)
    ]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (np.load(tmp_path / f"{k}.npy") for k in range(2))
    np.testing.assert_array_equal(first, second)
    problem = density("banana", 500)
    alone = pf.fit(problem.samples, "flow").log_prob(problem.test)
    assert np.abs(first - alone).mean() < 0.01


def test_large_batches_agree_with_small_ones(banana):
    """They differ in precision."""
    model, y = banana("flow"), density("banana", 2000).test
    np.testing.assert_allclose(model.log_prob(y)[:100], model.log_prob(y[:100]), atol=1e-4)
    assert np.isfinite(model.log_prob(y * 1e30)).all()


def test_no_far_row_ruins_a_flows_mean_log_density(banana):
    far = 30 * np.random.default_rng(0).standard_normal((100, 2))
    assert banana("flow").log_prob(far).min() > -100


def test_a_flow_that_explodes_stays_near_the_data(banana):
    far = 100 * np.random.default_rng(0).standard_normal((100, 2))
    reach = np.ptp(density("banana", 2000).samples, axis=0)
    assert (np.abs(banana("flow").forward(far)) < 20 * reach).all()


def test_training_resumes_after_an_interrupt(banana, tmp_path, monkeypatch):
    advance, rounds = Trainer.advance, []

    def interrupted_once(trainer, progress, end):
        rounds.append(len(progress.curve))
        if len(rounds) == 4:
            raise KeyboardInterrupt
        return advance(trainer, progress, end)

    unbroken = banana("flow")
    monkeypatch.setattr(Trainer, "advance", interrupted_once)
    samples, path = density("banana", 2000).samples, tmp_path / "progress.pf"
    with pytest.raises(KeyboardInterrupt):
        pf.fit(samples, "flow", checkpoint=path)
    resumed = pf.fit(samples, "flow", checkpoint=path)
    assert rounds[2:6] == [3, 4, 4, 5]
    np.testing.assert_array_equal(resumed.sample(10), unbroken.sample(10))

    kept = path.read_bytes()
    with pytest.raises(pf.InputError, match="not a checkpoint of this fit"):
        pf.fit(samples[:, ::-1], "flow", checkpoint=path)
    assert path.read_bytes() == kept


@pytest.mark.parametrize("factor", [1e3, 1e38])
def test_training_recovers_from_a_diverging_step(monkeypatch, factor):
    climb, calls = flow_training._climb, count()

    def diverging_once(common, picks):
        rates = common[2] * np.float32(factor if next(calls) == 2 else 1)
        return climb((*common[:2], rates), picks)

    monkeypatch.setattr(flow_training, "_climb", diverging_once)
    problem = density("banana", 2000)
    assert problem.error(pf.fit(problem.samples, "flow")) < 0.05


def test_a_full_device_hands_the_training_to_the_processor(banana, monkeypatch):
    import jax

    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    expected, mesh = banana("flow").sample(10), jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    monkeypatch.setattr(Devices, "found", lambda: Devices(mesh))
    monkeypatch.setattr("pushforward.accelerator._compiled", full)
    model = pf.fit(density("banana", 2000).samples, "flow")
    np.testing.assert_array_equal(model.sample(10), expected)


def test_without_time_every_method_still_gives_a_map(mixed, method):
    for table in (mixed[1][:500], pd.DataFrame(tangled(3, 500).samples)):
        model = pf.fit(table, method, max_seconds=1e-9)
        assert "max_seconds" in model.diagnostics["notes"][0]
        assert np.isfinite(model.log_prob(table)).all()
        spreads = pd.DataFrame(model.sample(4000)).std(numeric_only=True)
        np.testing.assert_allclose(spreads, table.std(numeric_only=True), rtol=0.3)


def test_a_flow_fits_its_training_into_the_time(banana, monkeypatch):
    """On this clock each round takes a second, and nothing else takes any time."""
    advance, rounds, problem = Trainer.advance, [], density("banana", 2000)
    steps = banana("flow").diagnostics["steps"]
    monkeypatch.setattr(Trainer, "advance", lambda *a: rounds.append(1) or advance(*a))
    monkeypatch.setattr("time.monotonic", lambda: float(len(rounds)))
    model = pf.fit(problem.samples, "flow", max_seconds=5)
    assert (len(rounds), model.diagnostics["stopped_by_time"]) == (4, True)
    assert model.diagnostics["steps"] < steps
    assert problem.error(model) < 0.06


def test_the_users_jax_settings_are_left_alone():
    import jax

    before, environment = dict(jax.config.values), dict(os.environ)
    with using_jax(double=True):
        assert jax.numpy.ones(1).dtype == np.float64
    assert (jax.config.values, os.environ) == (before, environment)
    assert jax.numpy.ones(1).dtype == np.float32
