import pytest
import torch

from pyrobnn import MCMC, kernels
from tests.problems import TWO_WEIGHTS, assert_moments


def crank_nicolson(state, evaluate, noise):
    """A Metropolis step whose proposal keeps N(0, I)."""
    position = 0.6 * state.position + 0.8 * noise
    value, gradient = evaluate(position)
    gain = state.value - value + (position.square() - state.position.square()).sum(-1) / 2
    accept = torch.rand_like(gain).log() < gain
    return state._replace(
        position=position.where(accept[:, None], state.position),
        value=value.where(accept, state.value),
        gradient=gradient.where(accept[:, None], state.gradient),
    )


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_a_users_step_is_recorded_and_reaches_the_exact_posterior(temperature):
    kernel = kernels.Custom(TWO_WEIGHTS.model(), crank_nicolson, temperature=temperature)
    mcmc = MCMC(kernel, 1500, 100, num_chains=16, progress=False).run(*TWO_WEIGHTS.data)
    draws = mcmc.get_samples(group_by_chain=True)["weight"][:, :, 0]
    assert mcmc.route == "graph"
    assert_moments(draws, TWO_WEIGHTS.mean, temperature * TWO_WEIGHTS.covariance, chained=True)


def test_langevin_steps_on_minibatches_are_sgld():
    def langevin(state, evaluate, noise):
        position = state.position - 0.02 * state.gradient + 0.2 * noise
        return kernels.State(position, *evaluate(position), state.momentum)

    kernel = kernels.Custom(TWO_WEIGHTS.model(), langevin, batch_size=2)
    mcmc = MCMC(kernel, 1000, 200, num_chains=8, progress=False).run(*TWO_WEIGHTS.data)
    draws = mcmc.get_samples(group_by_chain=True)["weight"][:, :, 0]
    assert_moments(draws, TWO_WEIGHTS.mean, TWO_WEIGHTS.covariance, chained=True)


def test_a_step_that_returns_something_else_is_named():
    kernel = kernels.Custom(TWO_WEIGHTS.model(), lambda state, evaluate, noise: noise)
    with pytest.raises(ValueError, match=r"must return a kernels\.State"):
        MCMC(kernel, 5, progress=False).run(*TWO_WEIGHTS.data)
