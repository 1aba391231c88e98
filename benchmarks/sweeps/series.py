"""`learn_dynamics` on random systems, of 30 to 30,000 readings with noise, gaps and wild values.

A trial is wrong if its 90% band holds under half of the later readings, or if its error is over
twice that of the better of the mean and the last reading.
"""

import time

import numpy as np
from scipy.integrate import odeint
from scipy.signal import lfilter

import pushforward as pf
from pushforward.arrays import rms

SEEDS, TOO_SLOW = (50000, 50300), 15
ORIGINS = 8


def flow(n, rng):
    a, b = rng.uniform(size=2)
    period, field = [
        (0.75, lambda x, y, z: (10 * (y - x), x * (26 + 14 * a - z) - y, x * y - 8 / 3 * z)),
        (6.0, lambda x, y, z: (-y - z, x + (0.15 + 0.05 * a) * y, 0.2 + z * (x - 4 - 3 * b))),
        (7.0, lambda x, y, z: (y, (0.5 + 3 * a) * (1 - x * x) * y - x, x - z)),
    ][rng.integers(3)]
    times = period / rng.uniform(8, 60) * np.arange(n + 200)
    path = odeint(lambda s, _: field(*s.tolist()), rng.normal(1, 0.3, 3), times, rtol=1e-6)[200:]
    return path[:, : rng.choice([1, 1, 2])], None


def chaotic_map(n, rng):
    a, b = (rng.uniform(1.3, 1.4), 0.3) if rng.random() < 0.5 else (rng.uniform(1.6, 1.95), 0)
    y = [0.1, rng.uniform(0, 0.2)]
    for _ in range(n + 50):
        y.append(1 - a * y[-1] ** 2 + b * y[-2])
    return np.array(y[-n:]), None


def linear_process(n, rng):
    root = rng.uniform(0.3, 0.98) * np.exp(1j * rng.uniform(0, 2))
    roots = [[root, root.conjugate()], [abs(root)], [1.0]][rng.integers(3)]
    shocks = rng.standard_t(rng.choice([4, 100]), n + 100)
    return lfilter([1, rng.uniform(-0.5, 0.5)], np.poly(roots), shocks)[100:], None


def seasons(n, rng):
    t, period = np.arange(n), rng.choice([7, 12, 24, rng.uniform(5, 60)])
    waves = sum(np.sin(2 * np.pi * (k * t / period + rng.random())) / k**2 for k in (1, 2, 3))
    y = waves + rng.normal(0, 3) * t / n + rng.normal(size=n).cumsum() * rng.uniform(0, 0.05)
    return (np.exp(y / (1 + np.ptp(y) / 3)) if rng.random() < 0.4 else y), None


def counts(n, rng):
    week = rng.lognormal(0, 0.5, 7)[np.arange(n) % 7]
    return rng.poisson(10 ** rng.uniform(0.5, 2.5) * week).astype(float), None


def driven(n, rng):
    drive, y = lfilter([0.5], [1, -rng.uniform(0, 0.9)], rng.normal(size=n)), [0.0, 0.0]
    stiffness, damping = rng.uniform(0.2, 0.8), rng.uniform(0.1, 0.4)
    for force in drive.tolist():
        y.append(
            y[-1] + (1 - damping) * (y[-1] - y[-2]) - stiffness * np.arcsinh(y[-1]) + force / 5
        )
    return np.array(y[2:]), drive


def trial(seed):
    rng = np.random.default_rng(seed)
    known = int(30 * 1000 ** rng.random())
    steps = min(int(rng.choice([5, 20, 50])), known // 5)
    origins = known + steps * np.arange(ORIGINS)
    system = rng.choice([flow, flow, chaotic_map, linear_process, seasons, counts, driven])
    truth, drive = system(origins[-1] + steps, rng)
    truth, spread = truth.reshape(len(truth), -1), truth[:known].std(axis=0)
    noise = (system is not counts and rng.random() < 0.85) * 10 ** rng.uniform(-2.5, -0.5)
    truth = truth + noise * spread * rng.normal(size=truth.shape)
    y, missing = truth.copy(), rng.choice([0, 0, 0.02, 0.1])
    y[rng.random(len(y)) < missing] = np.nan
    if rng.random() < 0.2:
        y[rng.integers(known) :][: known // 20] = np.nan
    if wild := rng.random() < 0.25:
        y[rng.random(len(y)) < 0.01] += rng.choice([-30, 1000]) * spread

    def until(end):
        return None if drive is None else drive[:end]

    began = time.process_time()
    dynamics = pf.learn_dynamics(y[:known], inputs=until(known))
    seconds = time.process_time() - began
    made = [dynamics.forecast(y[:at], steps, inputs=until(at + steps)) for at in origins]
    values, lower, upper = np.array([(one.values, one.lower, one.upper) for one in made]).swapaxes(
        0, 1
    )
    later = truth[known:].reshape(values.shape)
    guesses = values, truth[origins - 1, None], truth[:known].mean(axis=0)
    error, *naive = (rms((guess - later) / spread) for guess in guesses)
    covered = np.mean((lower <= later) & (later <= upper))
    size = "under 300" if known < 300 else "300 to 3,000" if known < 3000 else "over 3,000"
    return {
        "wrong": not (covered >= 0.5 and error <= 2 * min(naive)),
        "seconds": seconds,
        "series": f"{system.__name__}, {known} readings, {steps} steps",
        "faults": f"noise {noise:.2g}, {missing} missing, wild {wild}",
        "coverage": float(covered),
        f"coverage, {size} readings": float(covered),
        "error over the naive forecast's": float(error / min(naive)),
    }
