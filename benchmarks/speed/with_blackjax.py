"""SGLD and MCLMC in BlackJAX, each in one compiled loop."""

import blackjax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

from benchmarks.speed.workloads import (
    CHAINS,
    MCLMC_LENGTH,
    MCLMC_STEP_SIZE,
    SGLD_STEP_SIZE,
    Timed,
    Workload,
)


def start(work: Workload):
    key = jax.random.key(0)
    layers = [(jax.random.normal(key, s) / s[0] ** 0.5, jnp.zeros(s[1])) for s in work.layers()]
    more = (jnp.zeros(work.sizes[0]), jnp.log(10.0)) if work.is_estimators else ()
    return layers, jnp.zeros(()), *more


def density(work: Workload, position, x, y):
    layers, log_scale, *more = position
    hidden, total = x, log_scale - jnp.exp(log_scale) ** 2 / 2
    for i, (weight, bias) in enumerate(layers):
        total += norm.logpdf(weight, 0, (2 / len(weight)) ** 0.5).sum() + norm.logpdf(bias).sum()
        weight = weight * jnp.exp(more[0])[:, None] if more and not i else weight
        hidden = (jax.nn.relu(hidden) if i else hidden) @ weight + bias
    if work.classifies:
        terms = jnp.take_along_axis(jax.nn.log_softmax(hidden), y[:, None], 1)
    elif work.is_estimators:
        total += norm.logpdf(more[0]).sum() + 2 * more[1] - 0.1 * jnp.exp(more[1])
        df, width = 2 + jnp.exp(more[1]), jnp.exp(log_scale) * (1 + jax.nn.elu(hidden[:, 1] / 2))
        constant = gammaln(df / 2 + 0.5) - gammaln(df / 2) - jnp.log(jnp.pi * df) / 2
        distance = ((y - hidden[:, 0]) / (0.001 + width)) ** 2 / df
        terms = constant - jnp.log(0.001 + width) - (df / 2 + 0.5) * jnp.log1p(distance)
    else:
        terms = norm.logpdf(y, hidden[:, 0], jnp.exp(log_scale))
    return total + work.total_rows * terms.mean()


def mclmc(work: Workload, vectorized: bool = False) -> Timed:
    """One chain, or four under `vmap`. The position is flat, which BlackJAX is faster with."""
    x, y = map(jnp.asarray, work.data())
    flat, unflatten = ravel_pytree(start(work))
    sampler = blackjax.mclmc(
        lambda position: density(work, unflatten(position), x, y), MCLMC_LENGTH, MCLMC_STEP_SIZE
    )
    chains, steps = (CHAINS, work.units // 4) if vectorized else (1, work.units)

    def chain(key):
        first, keys = sampler.init(flat, key), jax.random.split(key, steps)
        return jax.lax.scan(lambda state, key: (sampler.step(key, state)[0], None), first, keys)

    keys = jax.random.split(jax.random.key(0), chains)
    loop, keys = (jax.jit(jax.vmap(chain)), keys) if vectorized else (jax.jit(chain), keys[0])
    return lambda: jax.block_until_ready(loop(keys)) and chains * steps


def sgld(work: Workload) -> Timed:
    x, y = map(jnp.asarray, work.data())

    def log_density(position, rows):
        return density(work, position, x[rows], y[rows])

    sampler = blackjax.sgld(jax.grad(log_density))

    def step(position, key):
        first, second = jax.random.split(key)
        rows = jax.random.randint(first, (work.rows,), 0, work.total_rows)
        return sampler.step(second, position, rows, SGLD_STEP_SIZE), None

    key, steps = jax.random.key(0), work.units // (5 if work.classifies else 10)
    loop = jax.jit(lambda first: jax.lax.scan(step, first, jax.random.split(key, steps)))
    return lambda: jax.block_until_ready(loop(start(work))) and steps
