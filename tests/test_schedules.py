import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrobnn import MCMC
from pyrobnn.kernels import MALA, SGHMC, SGLD
from pyrobnn.kernels.draws import DrawPlan
from pyrobnn.schedules import Constant, Cyclical, Polynomial
from tests.kernels.exact import run
from tests.problems import ONE_WEIGHT, assert_moments


def test_the_known_values():
    assert [Cyclical(cycle_length=40).factor(k) for k in (0, 20, 40)] == pytest.approx([1, 0.5, 1])
    a, b, gamma = 0.3, 10, 0.55
    decay = Polynomial(a * b**-gamma, gamma, b)
    assert decay.step_size * decay.factor(77) == pytest.approx(a * (b + 77) ** -gamma)
    assert Constant(0.1).factor(10**6) == 1


@given(st.integers(2, 12), st.floats(0.01, 1), st.integers(0, 30), st.integers(1, 4))
def test_draws_come_from_the_ends_of_cycles_as_counted_one_by_one(length, share, warmup, thinning):
    schedule = Cyclical(None, length, 1 - share, share)
    plan, first = DrawPlan(warmup, thinning, schedule), length - max(round(share * length), 1)
    kept = [step for step in range(warmup, 300) if step % length >= first][thinning - 1 :: thinning]
    assert [plan.steps(n + 1) - 1 for n in range(len(kept))] == kept
    assert [plan.draws(s) for s in range(300)] == [sum(k < s for k in kept) for s in range(300)]
    assert not any(map(schedule.explores, kept))


def test_a_cycle_explores_without_noise_and_scales_the_learning_rate():
    schedule, start = Cyclical(0.01, 10, explore=0.9, collect=0.1), {"weight": [[0.0]]}
    mcmc = MCMC(
        SGLD(ONE_WEIGHT.model(), schedule), 1, 0, num_chains=500, init=start, progress=False
    )
    draws, (mean, variance) = mcmc.run(*ONE_WEIGHT.data).get_samples(), (0.0, 0.01**2)
    for step in range(10):
        h = 0.01 * schedule.factor(step)
        mean, variance = mean - h * (15 * mean - 11), variance * (1 - 15 * h) ** 2
    assert_moments(draws["weight"][:, 0], [mean], [[variance + 2 * h]])
    stats = run(
        SGHMC(ONE_WEIGHT.model(), schedule), *ONE_WEIGHT.data, draws=2, warmup=0, chains=1
    ).sample_stats()
    assert stats["step_size"].tolist() == [pytest.approx([0.01 * schedule.factor(9) ** 0.5] * 2)]


def test_a_falling_step_loses_its_bias_and_a_tuned_one_is_the_peak():
    kernel = SGLD(ONE_WEIGHT.model(), Polynomial(0.05, 1.0, 20))
    draws = run(kernel, *ONE_WEIGHT.data, draws=1, warmup=1000, chains=500).get_samples()
    assert_moments(draws["weight"][:, 0], [11 / 15], [[1 / 15]])
    kernel = SGLD(ONE_WEIGHT.model(), Polynomial(offset=100))
    sizes = run(kernel, *ONE_WEIGHT.data, draws=3, warmup=50, thinning=1, chains=1).sample_stats()
    expected = 0.1 / 15 * (1 + torch.arange(50, 53) / 100) ** -0.55
    torch.testing.assert_close(sizes["step_size"][0], expected, rtol=0.01, atol=0)


def test_a_metropolis_kernel_is_exact_under_any_schedule():
    mcmc = run(MALA(ONE_WEIGHT.model(), Cyclical(None, 6, 0.5, 0.5)), *ONE_WEIGHT.data, thinning=2)
    assert_moments(mcmc.get_samples(True)["weight"][:, :, 0], [11 / 15], [[1 / 15]], chained=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constant(-1), "step_size"),
        (lambda: Polynomial(power=2), "at most 1"),
        (lambda: Cyclical(explore=0.9), "must not overlap"),
        (lambda: Cyclical(cycle_length=0.5), "cycle_length"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
