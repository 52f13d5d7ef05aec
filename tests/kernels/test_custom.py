from typing import NamedTuple

import pytest
import torch

from pyrobnn import MCMC, PyrobnnWarning, kernels
from pyrobnn.run.checkpoint import Checkpoint
from tests.problems import TWO_WEIGHTS, assert_mean, assert_moments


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
    assert mcmc.route == "native"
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


class Adaptive(NamedTuple):
    position: torch.Tensor
    value: torch.Tensor
    gradient: torch.Tensor
    log_step: torch.Tensor
    accepted: torch.Tensor
    steps: torch.Tensor


class AdaptiveWalk(kernels.Transition):
    """It is exact only because its step stops adapting when warm-up ends."""

    def init(self, position, value, gradient):
        zeros = torch.zeros_like(value)
        return Adaptive(position, value, gradient, zeros - 6, zeros, torch.tensor(0))

    def step(self, state, inputs):
        position = state.position + state.log_step.exp()[:, None] * inputs.noise
        value, gradient = inputs.evaluate(position)
        accept = torch.rand_like(value).log() < state.value - value
        change = (accept.float() - 0.4) / (1 + inputs.number / 20)
        return Adaptive(
            position.where(accept[:, None], state.position),
            value.where(accept, state.value),
            gradient.where(accept[:, None], state.gradient),
            state.log_step + inputs.is_warmup * change,
            accept.float(),
            inputs.number + 1,
        )

    def statistics(self, state):
        return {"log_step": state.log_step, "acceptance_rate": state.accepted, "steps": state.steps}


def walked(draws, warmup, transition=None, temperature=1.0, **options):
    kernel = kernels.Custom(TWO_WEIGHTS.model(), transition or AdaptiveWalk(), None, temperature)
    return MCMC(kernel, draws, warmup, seed=0, progress=False, **options).run(*TWO_WEIGHTS.data)


def test_a_transition_has_its_own_state_clock_and_statistics():
    mcmc = walked(600, 400, temperature=0.5, num_chains=16, thinning=3)
    draws, stats = mcmc.get_samples(True)["weight"][:, :, 0], mcmc.sample_stats()
    assert mcmc.route == "native"
    assert_moments(draws, TWO_WEIGHTS.mean, 0.5 * TWO_WEIGHTS.covariance, chained=True)
    assert stats["steps"][5].equal(400 + 3 * torch.arange(1, 601))
    assert (stats["log_step"] == stats["log_step"][:, :1]).all()
    assert_mean(stats["acceptance_rate"].mean(1), 0.4)


def test_a_transition_resumes_exactly_from_within_its_warm_up(tmp_path, monkeypatch):
    write, saving = Checkpoint.write, {"num_chains": 2, "checkpoint_seconds": 0}

    def write_then_die(checkpoint, run):
        write(checkpoint, run)
        if run["method"]["kernel"]["steps_taken"]:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", write_then_die)
        with pytest.raises(KeyboardInterrupt):
            torch.manual_seed(0), walked(5, 300, checkpoint=tmp_path, **saving)
    resumed = walked(5, 300, checkpoint=tmp_path, **saving)
    torch.manual_seed(0)
    whole = walked(5, 300, **saving)
    found, expected = ([m.get_samples(), m.sample_stats()] for m in (resumed, whole))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("hidden", [torch.zeros(1), [0]])
def test_state_that_no_checkpoint_holds_is_reported_on_resuming(hidden, tmp_path):
    def counting(state, evaluate, noise):
        hidden[0] += 1
        return crank_nicolson(state, evaluate, noise)

    for step, folder in ((crank_nicolson, "pure"), (counting, "counting")):
        walked(2, 2, step, checkpoint=tmp_path / folder)
    walked(3, 2, crank_nicolson, checkpoint=tmp_path / "pure")
    with pytest.warns(PyrobnnWarning, match="outside its state"):
        walked(3, 2, counting, checkpoint=tmp_path / "counting")


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ({"init": lambda self, *point: point}, "init must return a NamedTuple"),
        ({"step": lambda self, state, inputs: state._replace(steps=1)}, "must return a Adaptive"),
        ({"statistics": lambda self, state: {"all": state.position}}, "'all' must be a tensor"),
    ],
)
def test_a_transitions_mistakes_are_named(method, cause):
    with pytest.raises(ValueError, match=cause):
        walked(2, 2, type("Mistaken", (AdaptiveWalk,), method)())
