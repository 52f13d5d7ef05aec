"""SGLD in BlackJAX, with batches drawn inside one compiled loop."""

import blackjax
import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from benchmarks.speed.workloads import SGLD_STEP_SIZE, Timed, Workload


def sgld(work: Workload) -> Timed:
    x, y = map(jnp.asarray, work.data())

    def log_density(position, rows):
        layers, log_scale = position
        hidden, total = x[rows], log_scale - jnp.exp(log_scale) ** 2 / 2
        for i, (weight, bias) in enumerate(layers):
            total += (
                norm.logpdf(weight, 0, (2 / len(weight)) ** 0.5).sum() + norm.logpdf(bias).sum()
            )
            hidden = (jax.nn.relu(hidden) if i else hidden) @ weight + bias
        if work.classifies:
            terms = jnp.take_along_axis(jax.nn.log_softmax(hidden), y[rows, None], 1)
        else:
            terms = norm.logpdf(y[rows], hidden[:, 0], jnp.exp(log_scale))
        return total + work.total_rows * terms.mean()

    sampler = blackjax.sgld(jax.grad(log_density))

    def step(position, key):
        first, second = jax.random.split(key)
        rows = jax.random.randint(first, (work.rows,), 0, work.total_rows)
        return sampler.step(second, position, rows, SGLD_STEP_SIZE), None

    key, steps = jax.random.key(0), work.units // 5
    layers = [(jax.random.normal(key, s) / s[0] ** 0.5, jnp.zeros(s[1])) for s in work.layers()]
    loop = jax.jit(lambda start: jax.lax.scan(step, start, jax.random.split(key, steps)))
    return lambda: jax.block_until_ready(loop((layers, jnp.zeros(())))) and steps
