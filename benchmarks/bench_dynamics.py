"""Vector fields and forecasts: accuracy, coverage and time, beside peers.

python benchmarks/bench_dynamics.py [fields] [targets] [series] [peers] [scale]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import HERE, REAL_DATA, measure, print_table
from scipy.integrate import odeint
from scipy.signal import lfilter

import pushforward as pf
from pushforward.arrays import rms
from pushforward.datasets import series

LASER = REAL_DATA / "santafe" / "santafe_laser.csv"


def timed(function, *arguments, **options):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments, **options)
    return result, {"wall s": time.perf_counter() - wall, "CPU s": time.process_time() - cpu}


def lorenz96(dim, n):
    def field(s):
        return (np.roll(s, -1, -1) - np.roll(s, 2, -1)) * np.roll(s, 1, -1) - s + 8

    start = np.random.default_rng(0).normal(8, 1, dim)
    path = odeint(lambda s, _: field(s), start, 0.05 * np.arange(n + 401), rtol=1e-9)[400:]
    return series.MotionProblem(path[:-1], path[1:], 0.05, field)


def noisy(y, share):
    return y + share * y.std(axis=0) * np.random.default_rng(1).normal(size=y.shape)


def fields():
    for name, problem, noise in [
        ("arc", series.arc(), 0),
        ("Van der Pol", series.van_der_pol(), 0),
        ("Lorenz", series.lorenz(), 0),
        ("Lorenz, dt = 0.15", series.lorenz(dt=0.15), 0),
        ("Lorenz, 2% noise", series.lorenz(), 0.02),
        ("Lorenz 96, 10-D", lorenz96(10, 5000), 0),
        ("Lorenz 96, 40-D", lorenz96(40, 5000), 0),
    ]:
        pairs = np.split(noisy(np.vstack([problem.states, problem.successors]), noise), 2)
        field, seconds = timed(pf.fit_vector_field, *pairs, problem.dt)
        yield {"field": name, "pairs": len(pairs[0]), "error": problem.error(field), **seconds}


def judge(name, training, y, origins, steps, seed=0):
    dynamics, seconds = timed(pf.learn_dynamics, training, seed=seed)
    forecasts = [dynamics.forecast(y[:at], steps) for at in origins]
    truth = np.array([y[at : at + steps] for at in origins])
    values, linear, lower, upper = (
        np.array([getattr(one, part) for one in forecasts])
        for part in ("values", "linear", "lower", "upper")
    )
    return {
        "series": name,
        "readings": dynamics.diagnostics["readings"],
        "steps": steps,
        "error": rms((values - truth) / y.std(axis=0)),
        "at the last step": rms((values - truth)[:, -1] / y.std(axis=0)),
        "linear": rms((linear - truth) / y.std(axis=0)),
        "coverage": np.mean((lower <= truth) & (truth <= upper)),
        **seconds,
    }


def judge_rest(name, y, known, steps):
    origins = np.unique(np.linspace(known, len(y) - steps, 100).astype(int))
    return judge(name, y[:known], y, origins, steps)


def laser(seed=0, known=8000, spacing=40):
    y = pd.read_csv(LASER)["intensity"].to_numpy(float)
    origins = range(known, known + 1961, spacing)
    return judge(f"laser, seed {seed}", y[:known], y, origins, 20, seed)


def pendulum(seed=0, segment=2):
    table = pd.read_csv(REAL_DATA / "pendulum" / "single_pendulum.csv")
    theta = [part.to_numpy() for _, part in table.groupby("segment")["theta"]]
    name, held = f"pendulum, segment {segment}, seed {seed}", theta.pop(segment)
    return judge(name, theta, held, range(4500, 7167, 100), 2000, seed)


def targets():
    yield judge_rest("Lorenz x, dt = 0.02", series.lorenz(20_000).states[:, 0], 10_000, 166)
    if REAL_DATA.is_dir():
        yield from map(pendulum, range(3))
        yield from (pendulum(segment=segment) for segment in (0, 1, 3))
        yield from map(laser, range(3))


def varied_series():
    t, noise = np.arange(4000), np.random.default_rng(0).normal(size=4000)
    henon, glass = [0.1, 0.1], [1.2] * 171
    for _ in range(4000):
        henon.append(1 - 1.4 * henon[-1] ** 2 + 0.3 * henon[-2])
    for _ in range(55_000):
        glass.append(0.99 * glass[-1] + 0.02 * glass[-171] / (1 + glass[-171] ** 10))
    monthly = 0.05 * t + 3 * np.sin(np.pi * t / 6) + np.cos(np.pi * t / 3) + noise / 2
    cycle = series.van_der_pol(6000, 0.1, mu=2).states[:, 0]
    states = series.lorenz(5000, 0.05).states
    for case in [
        ("Van der Pol x, 10% noise", noisy(cycle, 0.1), 3000, 150),
        ("Lorenz, 3 channels, 2% noise", noisy(states, 0.02), 3000, 30),
        ("Hénon, 3% noise", noisy(np.array(henon[50:]), 0.03), 2000, 4),
        ("Mackey-Glass", np.array(glass[5000::10]), 3000, 84),
        ("months on a trend", monthly[:300], 144, 24),
        ("AR(2)", lfilter([1], [1, -1.6, 0.8], noise), 500, 20),
        ("random walk", noise.cumsum(), 1000, 30),
        ("white noise", noise, 1000, 10),
    ]:
        yield judge_rest(*case)


def peers():
    problem = series.arc()
    field, seconds = timed(pf.fit_vector_field, problem.states, problem.successors, problem.dt)
    rows = [("arc", "pushforward", problem.error(field), seconds["wall s"])]
    cases = [("arc", "published network, 30 s of training", ["network"])]
    # A few collapses decide the standard task, so other stretches and origins stand beside it.
    for known, spacing in [(8000, 40), (8000, 4), (6000, 4), (4000, 4)] * REAL_DATA.is_dir():
        task, ours = f"laser after {known:,}, every {spacing}th origin", laser(0, known, spacing)
        rows.append((task, "pushforward", ours["error"], ours["wall s"]))
        arguments = ["ridge", LASER, str(known), str(spacing)]
        cases.append((task, "kernel ridge, best of six on the test", arguments))
    for task, tool, arguments in cases:
        peer = measure([sys.executable, HERE / "peers" / "dynamics_peers.py", *arguments])
        rows.append((task, tool, peer["error"], peer["seconds"]))
    for row in sorted(rows, key=lambda row: row[0]):
        yield dict(zip(("task", "tool", "error", "wall s"), row, strict=True))


def scale():
    y = noisy(series.lorenz(100_000, 0.05).states[:, 0], 0.02)
    with tempfile.TemporaryDirectory() as folder:
        for rows in (300, 10_000, 100_000):
            pd.DataFrame({"x": y[:rows]}).to_csv(table := Path(folder) / "x.csv", index=False)
            run = measure([sys.executable, "-m", "pushforward", "forecast", table, "-o", folder])
            yield {"`forecast`, rows": rows, "wall s": run["wall_seconds"], "MiB": run["peak_mib"]}


PARTS = {
    "fields": fields,
    "targets": targets,
    "series": varied_series,
    "peers": peers,
    "scale": scale,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or ("fields", "targets"):
        print_table(PARTS[part]())
