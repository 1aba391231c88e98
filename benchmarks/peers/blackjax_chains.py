"""Our chains' trajectories, and then as many by BlackJAX's HMC through the same map.

Usage: blackjax_chains.py MODEL DATA_FOLDER, with src on PYTHONPATH. It favours BlackJAX, which gets
the final map, step and length from our warm-up, so that one program is compiled. In a real warm-up
the map's layers change at every refit, and each change would need another.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from bayesian_models import MODELS

from pushforward import fit_model
from pushforward.inference import hamiltonian, hub_coupling, low_rank_linear, programs, shear, warps


def pushed(layer, z):
    """One point through one of our layers, with the log-determinant."""
    if isinstance(layer, low_rank_linear.Axes):
        return layer.matrix @ z, 0.0
    if isinstance(layer, low_rank_linear.LowRankLinear):
        stretched = z + layer.axes @ (z @ layer.axes * (layer.stretches - 1))
        return layer.centre + layer.scale * stretched, 0.0
    if isinstance(layer, warps.Warps):
        own = z[layer.columns]
        bins = (own[:, None] >= warps._GRID).sum(axis=1)
        values, logs, rates, starts = jnp.array(layer._pieces)[:, np.arange(len(own)), bins]
        rates += 1e-9
        bend = rates * (own - starts)
        y = values + jnp.exp(logs) * jnp.expm1(bend) / rates
        return z.at[layer.columns].set(y), (logs + bend).sum()
    if isinstance(layer, shear.Shear):
        along = layer.leads @ z - layer.centres
        terms = jnp.outer(along, along), jnp.exp(-((along[:, None] - shear._BELLS) ** 2) / 2)
        return z + jnp.concatenate([each.ravel() for each in terms]) @ layer.shifts, 0.0
    parents = (z[layer.parents] - layer.centres) / layer.spreads
    ramps, one = hub_coupling._STEEPNESS * (parents[0] - hub_coupling._KNOTS), jnp.ones(1)
    terms = jnp.outer(jnp.concatenate([one, jax.nn.sigmoid(ramps)]), parents.at[0].set(1))
    hinges = jax.nn.softplus(ramps) / hub_coupling._STEEPNESS
    log_scales = jnp.concatenate([one, parents[:1], hinges]) @ layer.log_scale
    return terms.ravel() @ layer.location + jnp.exp(log_scales) * z, log_scales.sum()


def ours(model):
    """The sampler after a fit, the model's density, and the cost of all trajectories."""
    seen, transition = {"seconds": 0.0, "gradients": 0}, hamiltonian.HamiltonianSampler._transition
    with_gradient = programs.with_gradient

    def timed(sampler, *arguments, **options):
        began, before = time.process_time(), sampler.budget.spent
        acceptance = transition(sampler, *arguments, **options)
        seen["seconds"] += time.process_time() - began
        seen["gradients"] += sampler.budget.spent - before
        seen["sampler"] = sampler
        return acceptance

    def compiled_at_once(rows):
        began, function = time.process_time(), with_gradient(rows)
        function(np.zeros((1, seen["dim"])))
        seen["seconds"] += time.process_time() - began
        seen["density"] = rows
        return function

    seen["dim"] = len(programs.program_of(model, (), {}).start)
    hamiltonian.HamiltonianSampler._transition, programs.with_gradient = timed, compiled_at_once
    fit_model(model)
    return seen


def theirs(sampler, density, gradients):
    began = time.process_time()
    import blackjax

    def log_density(z):
        total = 0.0
        for layer in sampler.bijection.parts:
            z, log_det = pushed(layer, z)
            total += log_det
        return total + density(z)

    steps, chains = int(np.ceil(0.9 * sampler.duration / sampler.step)), hamiltonian.CHAINS
    kernel = blackjax.hmc(log_density, sampler.step, np.ones(sampler.target.dim), steps)

    def run(z, keys):
        def step(state, key):
            state, info = jax.vmap(kernel.step)(key, state)
            return state, (state.position, info.acceptance_rate)

        return jax.lax.scan(step, jax.vmap(kernel.init)(z), keys)[1]

    z = sampler.bijection.pull(sampler.state.points)[0]
    keys = jax.random.split(jax.random.key(0), (gradients // (chains * steps), chains))
    program = jax.jit(run).lower(z, keys).compile()
    ready = time.process_time()
    acceptance = float(program(z, keys)[1].mean())
    return {"ready": ready - began, "seconds": time.process_time() - began, "accepted": acceptance}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    seen = ours(MODELS[sys.argv[1]](sys.argv[2]))
    found = theirs(seen["sampler"], lambda z: seen["density"](z[None])[0], seen["gradients"])
    print(json.dumps({"ours": seen["seconds"], "gradients": seen["gradients"], **found}))
