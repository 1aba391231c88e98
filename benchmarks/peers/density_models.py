"""Fits one density model and prints its figures as JSON: `density_models.py TOOL DATA.npz`.

Each tool runs in its own environment. Times include compilation and exclude imports. The peers
get standardised data, as their documentation advises.
"""

import json
import sys
import time
from functools import partial

import numpy as np
import tuned_flows

BATCH = 20_000


def ours(method, degree=None):
    import pushforward as pf

    fit = pf.fit

    def run(x):
        model = fit(x, method, degree=degree)
        return model.log_prob, model.sample

    return run


def flowjax(kind):
    import equinox as eqx
    import jax.numpy as jnp
    import jax.random as jr
    from flowjax import flows
    from flowjax.bijections import RationalQuadraticSpline
    from flowjax.distributions import Normal
    from flowjax.train import fit_to_data

    def run(x):
        build, train, draw = jr.split(jr.key(0), 3)
        flow = getattr(flows, kind)(
            build,
            base_dist=Normal(jnp.zeros(x.shape[1])),
            transformer=RationalQuadraticSpline(knots=8, interval=4),
        )
        flow, _ = fit_to_data(train, flow, jnp.asarray(x), learning_rate=1e-3, show_progress=False)
        log_prob = eqx.filter_jit(lambda flow, y: flow.log_prob(y))
        sample = eqx.filter_jit(lambda flow, n: flow.sample(draw, (n,)))
        return lambda y: np.asarray(log_prob(flow, y)), lambda n: np.asarray(sample(flow, n))

    return run


def zuko():
    import torch
    from zuko.flows import NSF

    def run(x):
        torch.manual_seed(0)
        flow = NSF(x.shape[1], transforms=3, hidden_features=(64, 64))
        optimiser = torch.optim.Adam(flow.parameters(), lr=1e-3)
        rows = torch.as_tensor(x, dtype=torch.float32)
        for _ in range(40):
            for batch in rows[torch.randperm(len(rows))].split(128):
                optimiser.zero_grad()
                (-flow().log_prob(batch).mean()).backward()
                optimiser.step()
        flow.requires_grad_(False)
        return lambda y: flow().log_prob(torch.as_tensor(y, dtype=torch.float32)).numpy(), None

    return run


def transportmaps():
    from TransportMaps import KL, Distributions, Maps, TransportMapDistributions

    def run(x):
        dim = x.shape[1]
        transport = Maps.assemble_IsotropicIntegratedSquaredTriangularTransportMap(dim, 3, "total")
        normal = Distributions.StandardNormalDistribution(dim)
        model = TransportMapDistributions.PullBackParametricTransportMapDistribution(
            transport, normal
        )
        weights = np.full(len(x), 1 / len(x))
        # Its Newton solver keeps a Hessian for every row: gigabytes at ten columns.
        order = 2 if dim <= 3 else 1
        samples = Distributions.DistributionFromSamples(x)
        KL.minimize_kl_divergence(samples, model, x=x, w=weights, ders=order)
        return model.log_pdf, None

    return run


def gaussian_mixture():
    from sklearn.mixture import GaussianMixture

    def run(x):
        fits = (GaussianMixture(count, random_state=0).fit(x) for count in range(1, 21))
        return min(fits, key=lambda model: model.bic(x)).score_samples, None

    return run


TOOLS = {
    "auto": lambda: ours("auto"),
    "polynomial": lambda: ours("polynomial"),
    "polynomial-3": lambda: ours("polynomial", 3),
    "flow": lambda: ours("flow"),
    "flowjax-coupling": lambda: flowjax("coupling_flow"),
    "flowjax-autoregressive": lambda: flowjax("masked_autoregressive_flow"),
    "zuko": zuko,
    "transportmaps": transportmaps,
    "gaussian-mixture": gaussian_mixture,
    **{
        f"{peer.__name__}-tuned-{name}": partial(peer, setting)
        for peer in (tuned_flows.flowjax, tuned_flows.zuko)
        for name, setting in tuned_flows.SETTINGS.items()
    },
}


def rate(call):
    """Rows a CPU second, at the better of two runs after one that compiles."""
    seconds = []
    for _ in range(3):
        start, calls = time.process_time(), 0
        # A quick call can end within one tick of the clock.
        while (spent := time.process_time() - start) < 0.1:
            call()
            calls += 1
        seconds.append(spent / calls)
    return round(BATCH / min(seconds[1:]))


def main(tool, path, rates=None):
    run, data = TOOLS[tool](), np.load(path)
    train, test, log_scale = data["train"], data["test"], 0.0
    if tool.partition("-")[0] not in ("auto", "polynomial", "flow"):
        mean, scale = train.mean(axis=0), train.std(axis=0)
        train, test, log_scale = (train - mean) / scale, (test - mean) / scale, np.log(scale).sum()
    start, cpu_start = time.perf_counter(), time.process_time()
    log_prob, sample, *tuning = run(train)
    figures = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    figures["log_likelihood"] = float(np.mean(log_prob(test), dtype=float) - log_scale)
    if tuning:
        figures["validation"] = f"{tuning[0] - log_scale:.3f}"
    if rates and sample:
        batch = np.resize(test, (BATCH, test.shape[1]))
        figures["sample_rate"] = rate(lambda: sample(BATCH))
        figures["log_prob_rate"] = rate(lambda: log_prob(batch))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
