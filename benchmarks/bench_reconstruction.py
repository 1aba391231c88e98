"""Folded maps: python benchmarks/bench_reconstruction.py [PART...]

Parts: standard (the default), scale, terrain, curves, surfaces. `curves` and `surfaces` run 100
random maps, or those from FIRST up to LAST with `surfaces:FIRST:LAST`.
"""

import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
from harness import measure, print_table

import pushforward as pf
from pushforward.datasets import bursts_of, folded, random_folded

SEEDS = range(5)


def solve(problem):
    reconstruct, start = pf.reconstruct, time.perf_counter()
    try:
        found = reconstruct(problem.observations)
    except pf.FitError:
        return {"error": np.nan, "seconds": time.perf_counter() - start}
    seconds = time.perf_counter() - start
    right_kind = found.dim == problem.states.shape[1]
    return {"error": problem.error(found) if right_kind else np.inf, "seconds": seconds}


def in_fresh_processes(name, noise, rows=None, seeds=SEEDS):
    runs = [
        measure([sys.executable, __file__, "--one", json.dumps([name, rows, noise, seed])])
        for seed in seeds
    ]
    errors = [run["error"] for run in runs]
    return {
        "problem": name,
        "rows": runs[0]["rows"],
        "noise": f"{noise:.0%}",
        "median error": np.median(errors),
        "worst": np.max(errors),
        "s": np.median([run["seconds"] for run in runs]),
        "MiB": max(run["peak_mib"] for run in runs),
    }


def standard():
    names = ["fold", "parabola", "mirror", "ring", "cusp_joint", "cusp_marginal", "hills"]
    yield from (in_fresh_processes(name, noise) for name, noise in product(names, (0, 0.01)))


def scale():
    sizes = {"fold": (300, 100_000, 1_000_000), "hills": (50_000, 500_000), "layers": (50_000,)}
    for name, counts in sizes.items():
        yield from (in_fresh_processes(name, 0.01, rows, seeds=[0]) for rows in counts)


def terrain():
    """A 48 × 48 patch of the Jacksboro fault elevation model, smoothed over 4 cells."""
    from matplotlib.cbook import get_sample_data
    from scipy.interpolate import RectBivariateSpline
    from scipy.ndimage import gaussian_filter

    heights = gaussian_filter(get_sample_data("jacksboro_fault_dem.npz")["elevation"] * 1.0, 4)
    model = RectBivariateSpline(*map(np.arange, heights.shape), heights)
    for corner, delays in product([(100, 100), (200, 250)], (3, 5, 8)):

        def patch(x, corner=corner):
            return model.ev(*(corner + 48 * x).T)

        problem = bursts_of(patch, 0.07 * np.arange(delays), 20_000, dim=2, noise=0.01)
        yield {"corner": corner, "readings": delays} | solve(problem)


def solve_random(dim, seed):
    problem = random_folded(dim, seed=seed, even=seed % 2 == 0)
    run = solve(problem) | {"span": float(problem.shifts[-1])}
    print(seed, run, file=sys.stderr)
    return run


def random_maps(dim, limit, first=5000, last=5100):
    """Half have uneven shifts. One process runs on each core."""
    with ProcessPoolExecutor() as workers:
        runs = list(workers.map(partial(solve_random, dim), range(int(first), int(last))))
    errors, seconds, spans = (
        np.array([run[key] for run in runs]) for key in ("error", "seconds", "span")
    )
    for label, kept in {
        "all": spans > 0,
        "over 0.3": spans > 0.3,
        "under 0.3": spans <= 0.3,
    }.items():
        yield {
            "span of a burst": label,
            "maps": int(kept.sum()),
            f"within {limit}": int(np.sum(errors[kept] <= limit)),
            "refused": int(np.isnan(errors[kept]).sum()),
            "worse": int(np.sum(errors[kept] > limit)),
            "median error": np.nanmedian(errors[kept]),
            "worst": np.nanmax(errors[kept]),
            "median s": np.median(seconds[kept]),
            "longest s": seconds[kept].max(),
        }


PARTS = {
    "standard": standard,
    "scale": scale,
    "terrain": terrain,
    "curves": lambda *seeds: random_maps(1, 0.02, *seeds),
    "surfaces": lambda *seeds: random_maps(2, 0.05, *seeds),
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        problem = folded(*json.loads(sys.argv[2]))
        print(json.dumps(solve(problem) | {"rows": len(problem.states)}))
    else:
        for part in sys.argv[1:] or ["standard"]:
            name, *arguments = part.split(":")
            print_table(PARTS[name](*arguments))
