"""Vector fields and forecasts: accuracy, coverage and time, beside peers.

python benchmarks/bench_dynamics.py PART...

The parts are fields, real, targets, series, peers, network, dysts and scale.
`dysts:Chua:Thomas` runs only those systems.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import HERE, REAL_DATA, measure, peer_python, print_table
from scipy.integrate import odeint
from scipy.signal import lfilter

import pushforward as pf
from pushforward.arrays import rms
from pushforward.datasets import series

PEERS = HERE / "peers"
SYSTEMS = [
    *("Aizawa", "BurkeShaw", "Chen", "Chua", "Dadras", "Hadley", "Halvorsen", "Lorenz"),
    *("RabinovichFabrikant", "Rossler", "SprottB", "Thomas"),
]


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


def judge(name, training, y, origins, steps, drive=None, read=None, spread=None):
    """`read` is `y` with gaps, if it has any. Errors count in `spread`, by default that of `y`."""

    def until(end):
        return None if drive is None else drive[:end]

    read, spread = y if read is None else read, spread or y.std(axis=0)
    dynamics, seconds = timed(pf.learn_dynamics, training, inputs=until(len(training)))
    forecasts = [dynamics.forecast(read[:at], steps, inputs=until(at + steps)) for at in origins]
    truth = np.array([y[at : at + steps] for at in origins])
    values, linear, lower, upper = (
        np.array([getattr(one, part) for one in forecasts])
        for part in ("values", "linear", "lower", "upper")
    )
    return {
        "series": name,
        "readings": dynamics.diagnostics["readings"],
        "steps": steps,
        "error": rms((values - truth) / spread),
        "linear": rms((linear - truth) / spread),
        "coverage": np.mean((lower <= truth) & (truth <= upper)),
        "CPU s": seconds["CPU s"],
    }


def judge_rest(name, y, known, steps, drive=None):
    origins = np.unique(np.linspace(known, len(y) - steps, 40).astype(int))
    return judge(name, y[:known], y, origins, steps, drive)


def real_series():
    """Each one's name, readings, training length, steps, spacing of origins, and unit of error."""
    if REAL_DATA.is_dir():
        laser = pd.read_csv(REAL_DATA / "santafe" / "santafe_laser.csv")["intensity"].to_numpy(
            float
        )
        yield "laser", laser[:9980], 8000, 20, 4, laser.std()
        spots = pd.read_csv(REAL_DATA / "series" / "sunspots_monthly.csv").iloc[:, -1].to_numpy()
        yield "sunspots", spots, 2200, 60, 20, spots[2200:].std()


def pendulum(segment):
    table = pd.read_csv(REAL_DATA / "pendulum" / "single_pendulum.csv")
    theta = [part.to_numpy() for _, part in table.groupby("segment")["theta"]]
    held = theta.pop(segment)
    return judge(f"pendulum, segment {segment}", theta, held, range(4500, 7167, 100), 2000)


def real():
    for name, y, known, steps, spacing, spread in real_series():
        origins = range(known, len(y) - steps + 1, spacing)
        gappy = np.where(np.random.default_rng(0).random(len(y)) < 0.02, np.nan, y)
        for label, read in [(name, y), (f"{name}, 2% missing", gappy)]:
            yield judge(label, read[:known], y, origins, steps, read=read, spread=spread)


def targets():
    position, drive = series.duffing(4000)
    yield judge_rest("Duffing, known drive", position, 3000, 20, drive)
    yield judge_rest("Lorenz x, dt = 0.02", series.lorenz(20_000).states[:, 0], 10_000, 166)
    if REAL_DATA.is_dir():
        yield from map(pendulum, range(4))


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


def rivals(y, known, steps, spacing, spread, kinds=("echo", "ridge")):
    """The errors and times of peers that are tuned on held-out training data."""
    row = {}
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "y.npy", y)
        for kind in kinds:
            peer = measure(
                [sys.executable, PEERS / "dynamics_peers.py", kind, path, known, steps, spacing]
            )
            row |= {kind: float(peer["error"] * y.std() / spread), f"{kind} s": peer["seconds"]}
    return row


def peers():
    for name, *task in real_series():
        yield {"series": name, **rivals(*task)}


def published_network():
    yield measure([sys.executable, PEERS / "dynamics_peers.py", "network"])


def dysts(*names):
    python, ratios = peer_python("dysts", ["dysts==0.96"]), []
    if not (path := python.parents[1] / "series.npz").exists():
        measure([python, PEERS / "dysts_series.py", path, *SYSTEMS])
    for name in names or SYSTEMS:
        y = noisy(np.load(path)[name], 0.01)
        dynamics, seconds = timed(pf.learn_dynamics, y[:3000])
        origins = range(3000, len(y) - 59, 15)
        error = rms([dynamics.forecast(y[:at], 60) - y[at : at + 60] for at in origins]) / y.std()
        theirs = rivals(y, 3000, 60, 15, y.std())
        ratios.append(error / min(theirs["echo"], theirs["ridge"]))
        shown = {"system": name, "error": error, "s": seconds["CPU s"]}
        yield shown | theirs | {"ratio": ratios[-1]}
    print(f"\nGeometric mean of the ratios: {np.exp(np.mean(np.log(ratios))):.3g}")


def scale():
    y = noisy(series.lorenz(100_000, 0.05).states[:, 0], 0.02)
    with tempfile.TemporaryDirectory() as folder:
        for rows in (300, 10_000, 100_000):
            pd.DataFrame({"x": y[:rows]}).to_csv(table := Path(folder) / "x.csv", index=False)
            run = measure([sys.executable, "-m", "pushforward", "forecast", table, "-o", folder])
            yield {"`forecast`, rows": rows, "wall s": run["wall_seconds"], "MiB": run["peak_mib"]}


PARTS = {
    "fields": fields,
    "real": real,
    "targets": targets,
    "series": varied_series,
    "peers": peers,
    "network": published_network,
    "dysts": dysts,
    "scale": scale,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or ("fields", "targets"):
        name, *options = part.split(":")
        print_table(PARTS[name](*options))
