"""NumPyro's NUTS and BlackJAX's MCLMC, on the model that pyrobnn samples."""

import time
from collections.abc import Iterator

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.util import initialize_model

from benchmarks.samplers.problem import CHAINS, HIDDEN, SHARES, Problem
from benchmarks.speed.with_numpyro import build
from benchmarks.speed.workloads import Workload

MCLMC_WARMUP, MCLMC_DRAWS, MCLMC_THINNING = 10_000, 500, 40


def _model(problem: Problem):
    rows, features = problem.x.shape
    return build(Workload("", (features, HIDDEN, 1), rows, rows, 0))


def _score(problem: Problem, draws: dict, seconds: float) -> dict[str, float]:
    hidden = jax.nn.relu(problem.held_x @ draws["w0"] + draws["b0"][..., None, :])
    means = (hidden @ draws["w1"])[..., 0] + draws["b1"]
    return problem.score(np.asarray(means), np.asarray(draws["scale"]), seconds)


def nuts(problem: Problem) -> Iterator[dict[str, float]]:
    """Chains run one after another, which is NumPyro's faster way on one core."""
    start = time.perf_counter()
    mcmc = MCMC(
        NUTS(_model(problem), init_strategy=init_to_median),
        num_warmup=500,
        num_samples=500,
        num_chains=CHAINS,
        chain_method="sequential",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), problem.x, problem.y)
    draws = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    yield _score(problem, draws, time.perf_counter() - start)


def mclmc(problem: Problem) -> Iterator[dict[str, float]]:
    """With BlackJAX's own tuning at its defaults, compiled once for all chains."""
    start = time.perf_counter()
    keys = jax.random.split(jax.random.PRNGKey(0), CHAINS)
    starts, potential, *_ = initialize_model(
        keys, _model(problem), model_args=(problem.x, problem.y), init_strategy=init_to_median
    )
    kernel = blackjax.mcmc.mclmc.build_kernel()

    def log_density(position):
        return -potential(position)

    @jax.jit
    def tune(key, position):
        first, second = jax.random.split(key)
        state = blackjax.mcmc.mclmc.init(position, log_density, first)
        shares = {"frac_tune1": 0.8, "frac_tune2": 0.1, "frac_tune3": 0.1}
        return blackjax.mclmc_find_L_and_step_size(
            kernel, MCLMC_WARMUP, state, second, logdensity_fn=log_density, **shares
        )[:2]

    @jax.jit
    def draw(key, state, tuned):
        sampler = blackjax.mclmc(
            log_density, tuned.L, tuned.step_size, inverse_mass_matrix=tuned.inverse_mass_matrix
        )
        steps = jax.random.split(key, MCLMC_THINNING)
        return jax.lax.scan(lambda state, key: (sampler.step(key, state)[0], None), state, steps)[0]

    positions = [jax.tree.map(lambda v, c=c: v[c], starts.z) for c in range(CHAINS)]
    states, settings = map(list, zip(*map(tune, keys, positions), strict=True))
    kept, paused = [[] for _ in keys], 0.0
    for share in SHARES:
        for chain, own in enumerate(kept):
            while len(own) < int(share * MCLMC_DRAWS):
                key = jax.random.fold_in(keys[chain], len(own))
                states[chain] = draw(key, states[chain], settings[chain])
                own.append(states[chain].position)
        jax.block_until_ready(states)
        stop = time.perf_counter()
        draws = {name: np.array([[d[name] for d in own] for own in kept]) for name in starts.z}
        draws["scale"] = jnp.exp(draws["scale"])
        yield _score(problem, draws, stop - start - paused)
        paused += time.perf_counter() - stop
