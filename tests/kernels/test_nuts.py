import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyrobnn import MCMC
from pyrobnn.kernels import NUTS, trajectory
from pyrobnn.kernels.adaptation import mass_windows
from tests.problems import ONE_WEIGHT, TWO_WEIGHTS, assert_mean, assert_moments


def run(kernel, *data, draws=250, warmup=150, chains=8):
    return MCMC(kernel, draws, warmup, num_chains=chains, progress=False).run(*data)


@pytest.mark.parametrize("temperature", [1.0, 0.25])
@pytest.mark.parametrize("problem", [ONE_WEIGHT, TWO_WEIGHTS], ids=["one", "two"])
def test_it_recovers_a_gaussian_posterior(problem, temperature):
    draws = run(NUTS(problem.model(), temperature=temperature), *problem.data).get_samples(True)
    covariance = temperature * problem.covariance
    assert_moments(draws["weight"][:, :, 0], problem.mean, covariance, chained=True)


@pytest.mark.parametrize(("temperature", "shape"), [(1.0, 3.0), (0.5, 6.0)])
def test_constrained_sites_keep_their_jacobian_and_are_tempered_with_it(temperature, shape):
    def model():
        pyro.sample("s", dist.Gamma(3.0, 2.0))
        pyro.sample("p", dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])))

    draws = run(NUTS(model, temperature=temperature)).get_samples(True)
    assert_moments(draws["s"][..., None], [1.5], [[1.5**2 / shape]], chained=True)
    simplex = dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0]) / temperature)
    assert_mean((draws["p"] - simplex.mean) ** 2, simplex.variance, chained=True)


def test_a_hierarchical_model_matches_quadrature():
    y, sigma = np.array([3.0, -1.0, 0.5, 2.0]), np.array([1.0, 2.0, 1.5, 1.0])

    def model(y, sigma):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfNormal(2.0))
        with pyro.plate("groups", 4):
            pyro.sample(
                "y", dist.Normal(mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)), sigma), obs=y
            )

    mu, tau = np.meshgrid(np.linspace(-15, 15, 301), np.linspace(0.025, 11.975, 240))
    marginal = stats.norm.pdf(y, mu[..., None], np.hypot(tau[..., None], sigma)).prod(-1)
    density = marginal * stats.norm.pdf(mu, 0, 5) * stats.halfnorm.pdf(tau, 0, 2)
    draws = run(NUTS(model, target_accept_prob=0.9), y, sigma, draws=200).get_samples(True)
    for name, grid in (("mu", mu), ("tau", tau)):
        for power in (1, 2):
            assert_mean(
                draws[name] ** power, np.average(grid**power, weights=density), chained=True
            )


def test_one_transition_leaves_a_skewed_target_unchanged_even_with_a_rough_step():
    def model():
        pyro.sample("s", dist.Gamma(torch.tensor([2.0, 20.0]), 1.0).to_event(1))

    exact = dist.Gamma(torch.tensor([2.0, 20.0]), 1.0)
    kernel = NUTS(model, step_size=0.38, adapt_step_size=False, max_tree_depth=4)
    start = exact.sample((4000,))
    sampler = kernel.started(
        kernel.potential_on((), {}), start.log(), kernel.draw_plan(0), False, [].append
    )
    list(sampler.advance(1, 1))
    moved = sampler.position.exp()
    assert (moved != start.log().exp()).any(1).float().mean() > 0.5
    assert_moments(moved, exact.mean, exact.variance.diag())


def test_warm_up_learns_scales_that_differ_a_millionfold():
    scales = torch.tensor([1e-3, 1.0, 1e3])

    def model():
        pyro.sample("w", dist.Normal(0.0, scales).to_event(1))

    mcmc = run(NUTS(model, max_tree_depth=6), draws=200, warmup=500, chains=4)
    assert_moments(mcmc.get_samples(True)["w"] / scales, torch.zeros(3), torch.eye(3), chained=True)
    assert mcmc.sample_stats()["n_steps"].float().mean() < 10
    assert 0.7 < mcmc.sample_stats()["acceptance_rate"].mean() < 0.97


def test_each_draw_has_its_statistics():
    mcmc = run(NUTS(ONE_WEIGHT.model()), *ONE_WEIGHT.data, draws=200, warmup=50, chains=4)
    found, w = mcmc.sample_stats(), mcmc.get_samples(True)["weight"][..., 0, 0]
    joint = dist.Normal(11 / 15, 15**-0.5).log_prob(w) - 4.5775
    torch.testing.assert_close(found["lp"].float(), joint, atol=1e-3, rtol=0)
    assert_mean(found["energy"] + found["lp"], 0.5, chained=True)  # the kinetic energy
    depth, steps = found["tree_depth"], found["n_steps"]
    assert ((2 ** (depth - 1) <= steps) & (steps < 2**depth)).all()
    assert not found["diverging"].any()
    assert (found["step_size"] == found["step_size"][:, :1]).all()


def test_a_step_that_is_far_too_long_diverges_and_stays_put():
    kernel = NUTS(ONE_WEIGHT.model(), step_size=1e4, adapt_step_size=False)
    mcmc = run(kernel, *ONE_WEIGHT.data, draws=10, warmup=0, chains=2)
    assert mcmc.diagnostics()["divergences"] == {f"chain {i}": list(range(10)) for i in range(2)}
    assert mcmc.get_samples(True)["weight"].std(1).max() < 1e-6


def test_a_failed_factorisation_is_a_divergence():
    def model():
        r = pyro.sample("r", dist.Normal(0.0, 1.0))
        root = torch.linalg.cholesky(torch.eye(2) + r * (1 - torch.eye(2)))
        pyro.factor("unused", 0 * root.sum())

    mcmc = MCMC(
        NUTS(model, step_size=0.3), 100, 0, num_chains=2, init={"r": 0.1}, progress=False
    ).run()
    assert mcmc.sample_stats()["diverging"].any()
    assert mcmc.get_samples()["r"].abs().max() < 1


def test_a_tree_ends_when_a_harmonic_orbit_has_turned():
    def target(position):
        return position.square().sum(-1) / 2, position

    start = torch.tensor([[1.0, 0.0]])
    tree = trajectory.empty_tree(start, *target(start), 10)
    circle = torch.tensor([[0.0, 1.0]])
    controls = trajectory.Controls(
        torch.tensor([0.06]), torch.ones(1, 2), circle, torch.rand(1, 1044)
    )
    tree = trajectory.grow(tree, controls, target, 10)
    while not tree.finished:
        tree = trajectory.grow(tree, controls, target, 10)
    assert 31 * 0.06 < math.pi < 63 * 0.06
    assert tree.tally.steps == 63


@given(steps=st.integers(20, 5000))
def test_windows_tile_the_middle_of_warm_up_and_grow(steps):
    windows = mass_windows(steps)
    assert [index for window in windows for index in window] == list(
        range(windows[0].start, windows[-1].stop)
    )
    assert 0 < windows[0].start < windows[-1].stop <= steps - 10
    assert [len(window) for window in windows] == sorted(map(len, windows))


def test_it_refuses_a_minibatched_or_random_target():
    x, y = ONE_WEIGHT.data

    def subsampled():
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 3, subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(w * x[rows, 0], 1.0), obs=y[rows])

    def noisy():
        pyro.factor("f", pyro.sample("w", dist.Normal(0.0, 1.0)) * torch.randn(()))

    for runner in (MCMC, pyro.infer.MCMC):
        with pytest.raises(ValueError, match=r"minibatched.*2 of the 3 rows"):
            runner(NUTS(ONE_WEIGHT.model(num_data=3)), 1).run(x[:2], y[:2])
        with pytest.raises(ValueError, match="minibatched"):
            runner(NUTS(subsampled), 1).run()
        with pytest.raises(ValueError, match="random numbers"):
            runner(NUTS(noisy), 1).run()
