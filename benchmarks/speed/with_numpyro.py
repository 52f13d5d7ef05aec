"""The same models in NumPyro, everything under `jit`."""

from itertools import cycle, islice

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS, SVI, Predictive, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoNormal

from benchmarks.speed.workloads import CHAINS, GROUPS, NUTS_STEP_SIZE, Timed, Workload


def build(work: Workload):
    def model(x, y=None):
        for i, (fan_in, fan_out) in enumerate(work.layers()):
            prior = dist.Normal(0.0, (2 / fan_in) ** 0.5).expand([fan_in, fan_out])
            weight = numpyro.sample(f"w{i}", prior.to_event(2))
            bias = numpyro.sample(f"b{i}", dist.Normal(0.0, 1.0).expand([fan_out]).to_event(1))
            x = (jax.nn.relu(x) if i else x) @ weight + bias
        if work.classifies:
            target = dist.Categorical(logits=x)
        else:
            target = dist.Normal(x[:, 0], numpyro.sample("scale", dist.HalfNormal(1.0)))
        scale = numpyro.handlers.scale(scale=work.total_rows / len(x))
        with numpyro.plate("data", len(x)), scale:
            numpyro.sample("y", target, obs=y)

    return model


def start_svi(work: Workload):
    model = build(work)
    stepper = SVI(model, AutoNormal(model), numpyro.optim.Adam(1e-3), Trace_ELBO())
    return stepper, stepper.init(jax.random.key(0), *work.batches()[0])


def svi(work: Workload, scan: bool = False) -> Timed:
    """A Python loop that reads each loss, as `SVI.step` does; or with `scan`, one compiled loop."""
    stepper, state = start_svi(work)
    batches = [tuple(map(jnp.asarray, batch)) for batch in work.batches()]
    xs, ys = map(jnp.stack, zip(*batches, strict=True))
    update, endless = jax.jit(stepper.update), cycle(batches)

    @jax.jit
    def loop(state):
        order = jnp.arange(work.units) % len(xs)
        return jax.lax.scan(lambda s, i: stepper.update(s, xs[i], ys[i]), state, order)

    def run() -> int:
        nonlocal state
        if scan:
            state, _ = jax.block_until_ready(loop(state))
        for x, y in islice(endless, 0 if scan else work.units):
            state, loss = update(state, x, y)
            float(loss)
        return work.units

    return run


def fit(work: Workload) -> Timed:
    return svi(work, scan=True)


def nuts(work: Workload, vectorized: bool = False) -> Timed:
    return _leapfrogs(build(work), work.data(), vectorized)


def hierarchical(work: Workload, vectorized: bool = False) -> Timed:
    def model(x, groups, counts):
        slopes = numpyro.sample("slopes", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        spread = numpyro.sample("spread", dist.HalfNormal(1.0))
        with numpyro.plate("groups", GROUPS):
            effects = numpyro.sample("effects", dist.Normal(0.0, spread))
        with numpyro.plate("data", len(x)):
            rates = jnp.exp(x @ slopes + effects[groups])
            numpyro.sample("counts", dist.Poisson(rates), obs=counts)

    return _leapfrogs(model, work.counts(), vectorized)


def _leapfrogs(model, arrays, vectorized: bool) -> Timed:
    """The kernel's own loop, without the set-up of `MCMC.run`."""
    data = tuple(map(jnp.asarray, arrays))
    options = {"adapt_step_size": False, "adapt_mass_matrix": False}
    kernel = NUTS(model, step_size=NUTS_STEP_SIZE, init_strategy=init_to_median, **options)
    keys = jax.random.split(jax.random.PRNGKey(0), CHAINS)
    states = [kernel.init(key, 0, None, data, {}) for key in ([keys] if vectorized else keys)]

    @jax.jit
    def chain(state):
        def transition(state, _):
            state = kernel.sample(state, data, {})
            return state, state.num_steps

        return jax.lax.scan(transition, state, length=5)

    def run() -> int:
        states[:], steps = zip(*map(chain, states), strict=True)
        return sum(int(count.sum()) for count in steps)

    return run


def predict(work: Workload, parallel: bool = True) -> Timed:
    stepper, state = start_svi(work)
    x, keys = jnp.asarray(work.data()[0]), list(jax.random.split(jax.random.key(1), work.units))

    @jax.jit
    def draw(key, params, x):
        options = {"num_samples": work.draws, "return_sites": ["y"], "parallel": parallel}
        return Predictive(stepper.model, guide=stepper.guide, params=params, **options)(key, x)

    params = stepper.get_params(state)
    return lambda: len([draw(key, params, x)["y"].block_until_ready() for key in keys])
