"""A neural flow: couplings between learnt linear maps, in front of an autoregressive mixture.

The couplings untangle the columns (Dinh et al. 2017, https://arxiv.org/abs/1605.08803), along axes
that are learnt as in Glow (Kingma and Dhariwal 2018, https://arxiv.org/abs/1807.03039). Then each
coordinate is a mixture of normals given those before it, as a column is in `network.py`, but all
from one masked network (Germain et al. 2015, https://arxiv.org/abs/1502.03509).

Points are (d, n). The way from the data to the mixture serves NumPy and JAX arrays alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import lgamma
from typing import Any, NamedTuple

import numpy as np

from pushforward.arrays import Array, batches
from pushforward.maps.bijection import Bijection, Chain
from pushforward.maps.families.dense import Activations, backward, forward, gated
from pushforward.maps.families.mixture import Normals
from pushforward.maps.families.network import chosen_members
from pushforward.numerics.weights import log_sum_exp

# The hidden layers of each network.
DEPTH = 2
# In standard deviations. The networks see nothing further out, which keeps the tails straight.
_REACH = 12.0
# The most that one coupling stretches or shrinks a column, as a logarithm.
_MOST_STRETCH = 2.0
_LOG_SCALES = (-7.0, 3.0)
# The share of the density that has heavy tails. It is too small to be worth drawing from.
_STRAY, _STRAY_FREEDOM = 1e-10, 2
# Rows whose activations fit in the processor's cache. Pushing keeps fewer, and has more calls.
_PULLED_ROWS, _PUSHED_ROWS = 512, 2048
# From so many rows on, draws and densities are in single precision, which is over twice as quick.
_SINGLE_ROWS = 4096
# In standard deviations. Squares of what lies further out could overflow single precision.
_SINGLE_REACH = 1e6


@dataclass(frozen=True, eq=False)
class Flow(Bijection, kind="maps.coupling_flow"):
    """`weights` are those of `Layers`. A conditional flow is given a `context` (features, n)."""

    weights: tuple[Array, ...]
    context: Array | None = field(default=None, metadata={"saved": False})

    def push(self, z: Array) -> tuple[Array, Array]:
        return self._batched(_push, z, _PUSHED_ROWS)

    def pull(self, y: Array) -> tuple[Array, Array]:
        return self._batched(_pull, y, _PULLED_ROWS)

    def log_density(self, y: Array) -> Array:
        single = len(y) >= _SINGLE_ROWS and np.abs(y).max() < _SINGLE_REACH
        logs = self._batched(
            lambda *rows: (rows[1], likelihood(*rows).logs), y, _PULLED_ROWS, single
        )[1]
        return defended(logs, y)

    def draw(self, z: Array, rng: np.random.Generator, scored: bool) -> tuple[Array, Array]:
        y = self._batched(partial(_push, rng=rng), z, _PUSHED_ROWS, len(z) >= _SINGLE_ROWS)[0]
        return y, self.log_density(y) if scored else np.zeros(len(y))

    def for_rows(self, rows: Array) -> "Flow":
        return self if self.context is None else replace(self, context=self.context[:, rows])

    def _batched(
        self, function: Callable, points: Array, size: int, single: bool = False
    ) -> tuple[Array, Array]:
        dtype, mapped, logs = np.float32 if single else float, 0 * points, np.zeros(len(points))
        layers = Layers.of([each.astype(dtype) for each in self.weights])
        context = np.empty((0, len(points))) if self.context is None else self.context
        for rows in batches(len(points), size):
            x, given = points[rows].T.astype(dtype, order="C"), context[:, rows].astype(dtype)
            mapped[rows].T[:], logs[rows] = function(layers, x, given)
        return mapped, logs


def defended(logs: Array, points: Array) -> Array:
    """A flow's log densities at (n, d) points, mixed with a trace of Student's t.

    Where it has seen no rows, a flow's stretches can compound to a log density of minus thousands.
    """
    shape = (_STRAY_FREEDOM + points.shape[1]) / 2
    height = lgamma(shape) - lgamma(_STRAY_FREEDOM / 2)
    height -= points.shape[1] / 2 * np.log(_STRAY_FREEDOM * np.pi)
    squares = np.einsum("nd,nd->n", points, points, dtype=float)
    return np.logaddexp(logs, np.log(_STRAY) + height - shape * np.log1p(squares / _STRAY_FREEDOM))


def in_context(chain: Chain, context: Array) -> Chain:
    """A chain that starts with a flow, for as many points as `context` has columns."""
    return Chain((replace(chain.parts[0], context=context), *chain.parts[1:]))  # type: ignore[type-var]


class Layers(NamedTuple):
    """From the data inwards, a linear map comes before each coupling and before the mixture.

    A coupling's network reads the context and the first half of the columns, and gives the shifts
    and then the stretches of the others. The `head` reads the context and all columns, and gives
    (3, members, d) log odds, means and log scales.
    """

    linear: Any
    inverse: Any
    log_det: Any
    couplings: list[Sequence[Any]]
    head: Sequence[Any]

    @classmethod
    def of(cls, weights: Sequence[Any]) -> "Layers":
        """From the stacked linear maps, the couplings' stacked layers, and the head's layers."""
        linear, stacks, head = weights[0], weights[1 : DEPTH + 2], weights[DEPTH + 2 :]
        algebra = linear.__array_namespace__().linalg
        couplings: list[Sequence[Any]] = list(zip(*stacks, strict=True))
        return cls(linear, algebra.inv(linear), algebra.slogdet(linear)[1].sum(), couplings, head)


def last_seen(width: int, dim: int, features: int) -> Array:
    """For each unit in a layer of the head, the last column that it reads, or -1 for none."""
    return np.arange(width) * (dim - 1 + bool(features)) // max(width, 1) - bool(features)


class _Coupled(NamedTuple):
    before: Any
    network: Activations
    stretch: Any
    shrink: Any
    after: Any


class Likelihood(NamedTuple):
    """Each point's log density, and what its gradient needs of the way there."""

    logs: Any
    coupled: list[_Coupled]
    untangled: Any
    head: Activations
    errors: Any
    precisions: Any
    shares: Any
    memberships: Any


def likelihood(layers: Layers, x: Any, context: Any) -> Likelihood:
    xp = x.__array_namespace__()
    untangled, log_det, coupled = _untangle(layers, x, context)
    x = layers.linear[-1] @ untangled
    head = _network(layers.head, x, context)
    odds, means, log_scales = _members(head.outputs, len(x))
    errors = (x - means) * (precisions := xp.exp(-log_scales))
    shares, log_total = _normalised(odds)
    memberships, log_sum = _normalised(odds - log_scales - errors * errors / 2)
    logs = log_det + (log_sum - log_total).sum(axis=0) - len(x) * float(np.log(2 * np.pi)) / 2
    return Likelihood(logs, coupled, untangled, head, errors, precisions, shares, memberships)


def gradients(layers: Layers, found: Likelihood) -> list[Any]:
    """Of the mean log density, by each array of weights."""
    xp, (dim, count) = found.logs.__array_namespace__(), found.untangled.shape
    by_means = found.memberships * found.errors * found.precisions
    by_scales = found.memberships * (found.errors * found.errors - 1)
    # A scale at its limit may come back, but go no further.
    raw = found.head.outputs.reshape(3, -1, dim, count)[2]
    by_scales *= by_scales * (raw - xp.clip(raw, *_LOG_SCALES)) <= 0
    slopes = xp.concat([found.memberships - found.shares, by_means, by_scales]).reshape(-1, count)
    head, back = _back_through(layers.head, found.head, slopes, dim)
    back -= by_means.sum(axis=0)
    linear, couplings, half = [back @ found.untangled.T], [], dim // 2
    for k, step in reversed(list(enumerate(found.coupled))):
        back = layers.linear[k + 1].T @ back
        moved = back[half:] * step.shrink
        by_stretch = (back[half:] * step.after + 1) * (step.stretch * step.stretch - 1)
        slopes = xp.concat([-moved, by_stretch])
        own, through = _back_through(layers.couplings[k], step.network, slopes, half)
        back = xp.concat([back[:half] + through, moved])
        linear.append(back @ step.before.T)
        couplings.append(own)
    stacks = [xp.stack(each) for each in zip(*couplings[::-1], strict=True)]
    by_linear = xp.stack(linear[::-1]) / count + layers.inverse.mT
    return [by_linear, *(each / count for each in (*stacks, *head))]


def _untangle(layers: Layers, x: Any, context: Any) -> tuple[Any, Any, list[_Coupled]]:
    """The points before the last linear map, the log determinant after it, and each step."""
    xp, half, log_det, steps = x.__array_namespace__(), len(x) // 2, layers.log_det, []
    for linear, coupling in zip(layers.linear[:-1], layers.couplings, strict=True):
        turned = linear @ x
        network = _network(coupling, turned[:half], context)
        shift, stretch = _moves(network)
        after = (turned[half:] - shift) * (shrink := xp.exp(-_MOST_STRETCH * stretch))
        steps.append(_Coupled(x, network, stretch, shrink, after))
        x, log_det = xp.concat([turned[:half], after]), log_det - _MOST_STRETCH * stretch.sum(0)
    return x, log_det, steps


def _pull(layers: Layers, x: Array, context: Array) -> tuple[Array, Array]:
    x, log_det, _ = _untangle(layers, x, context)
    x = layers.linear[-1] @ x
    members = _members(_network(layers.head, x, context).outputs, len(x))
    z, log_slopes = _law(*(each.reshape(len(each), -1) for each in members)).score(x.ravel())
    return z.reshape(x.shape), log_det + log_slopes.reshape(x.shape).sum(axis=0)


def _push(
    layers: Layers, z: Array, context: Array, rng: np.random.Generator | None = None
) -> tuple[Array, Array]:
    """With `rng`, each coordinate picks a member at random, which is quicker than a quantile."""
    x, log_det = _from_mixture(layers.head, z, context, rng)
    x, half = layers.inverse[-1] @ x, len(x) // 2
    for inverse, coupling in zip(layers.inverse[-2::-1], layers.couplings[::-1], strict=True):
        shift, stretch = _moves(_network(coupling, x[:half], context))
        x[half:] = x[half:] * np.exp(_MOST_STRETCH * stretch) + shift
        x, log_det = inverse @ x, log_det + _MOST_STRETCH * stretch.sum(axis=0)
    return x, log_det - layers.log_det


def _from_mixture(
    head: Sequence[Array], z: Array, context: Array, rng: np.random.Generator | None
) -> tuple[Array, Array]:
    """One coordinate after another. Each unit is computed once, as soon as its inputs are known."""
    (dim, count), end = z.shape, 1 + len(context)
    # Units are kept in the order in which they become known, so each product reads a prefix.
    seen = last_seen(len(head[0]), dim, len(context))
    order = np.argsort(np.r_[np.full(end, -1), :dim, np.tile(seen, DEPTH)], kind="stable")
    padded = (np.pad(each, [(0, 0), (0, len(order) - each.shape[1])]) for each in head)
    *hidden, last = (each[:, order] for each in padded)
    units, x, log_det = np.empty((len(order), count), z.dtype), np.empty_like(z), np.zeros(count)
    units[0], units[1:end] = 1, np.clip(context, -_REACH, _REACH)
    ready = np.searchsorted(seen, np.arange(-1, dim))
    for k in range(dim):
        for own in (layer[ready[k] : ready[k + 1]] for layer in hidden):
            units[end : end + len(own)] = gated(own[:, :end] @ units[:end])[0]
            end += len(own)
        outputs = last[k::dim, :end] @ units[:end]
        odds, means, log_scales = (each[:, 0] for each in _members(outputs, 1))
        if rng:
            levels = np.asarray(rng.random(count), z.dtype)
            at = chosen_members(odds, levels) * count + np.arange(count)
            x[k] = means.take(at) + np.exp(log_scales.take(at)) * z[k]
        else:
            x[k], log_slope = _law(odds, means, log_scales).quantile(z[k])
            log_det += log_slope
        units[end], end = np.clip(x[k], -_REACH, _REACH), end + 1
    return x, log_det


def _network(layers: Sequence[Any], x: Any, context: Any) -> Activations:
    xp = x.__array_namespace__()
    inputs = xp.concat([context, x]) if len(context) else x
    return forward(layers, xp.clip(inputs, -_REACH, _REACH), x.dtype)


def _back_through(
    layers: Sequence[Any], passed: Activations, slopes: Any, columns: int
) -> tuple[list[Any], Any]:
    own, back = backward(layers, passed, slopes, columns)
    end = layers[0].shape[1]
    return own, back * (abs(passed.units[end - columns : end]) < _REACH)


def _moves(network: Activations) -> tuple[Any, Any]:
    """A coupling's shifts, and its log stretches as shares of the most."""
    count, xp = len(network.outputs) // 2, network.outputs.__array_namespace__()
    return network.outputs[:count], xp.tanh(network.outputs[count:] / _MOST_STRETCH)


def _members(outputs: Any, dim: int) -> tuple[Any, Any, Any]:
    odds, means, log_scales = outputs.reshape(3, len(outputs) // (3 * dim), dim, outputs.shape[1])
    return odds, means, outputs.__array_namespace__().clip(log_scales, *_LOG_SCALES)


def _normalised(logs: Any) -> tuple[Any, Any]:
    """Shares along the first axis, and the log of their total. Subnormal ones would be slow."""
    xp, top = logs.__array_namespace__(), logs.max(axis=0)
    shares = xp.exp(xp.maximum(logs - top, -30))
    return shares / (total := shares.sum(axis=0)), top + xp.log(total)


def _law(odds: Array, means: Array, log_scales: Array) -> Normals:
    return Normals(odds - log_sum_exp(odds), means, np.exp(log_scales))
