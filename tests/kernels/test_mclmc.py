import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from torch.nn.functional import normalize

from pyrobnn import BNN, MILE, Optimised
from pyrobnn.kernels import MCLMC
from pyrobnn.kernels.mclmc import kick
from tests.kernels import exact
from tests.kernels.exact import run
from tests.problems import ONE_WEIGHT, assert_mean, assert_moments, mlp, regression_data


@given(st.integers(0, 1000), st.integers(2, 6), st.floats(0.01, 3))
def test_a_kick_solves_its_differential_equation(seed, size, length):
    torch.manual_seed(seed)
    velocity, force = normalize(torch.randn(1, size).double()), torch.randn(1, size).double()
    f = force[0].numpy()

    def change(_, state):
        u = state[:-1]
        return [*(-(f - u * (u @ f)) / (size - 1)), -u @ f]

    solved = solve_ivp(change, (0, length), [*velocity[0], 0.0], rtol=1e-10, atol=1e-10).y[:, -1]
    turned, gained = kick(velocity, force, torch.tensor([[length]], dtype=torch.float64))
    assert [*turned[0].tolist(), gained.item()] == pytest.approx(solved, abs=1e-6)
    assert turned.norm() == pytest.approx(1)


def test_a_step_reverses_and_its_energy_error_falls_as_the_cube():
    kernel = MCLMC(exact.model, 0.1)
    start = torch.randn(8, 3) / 3
    sampler = kernel.started(
        kernel.potential_on((exact.X, exact.Y), {}), start, kernel.draw_plan(0), False, [].append
    )
    there, error = sampler.integrate(sampler.state, torch.tensor(0.1), 1.0)
    back, returned = sampler.integrate(
        there._replace(velocity=-there.velocity), torch.tensor(0.1), 1.0
    )
    torch.testing.assert_close((back.position, -back.velocity), (start, sampler.state.velocity))
    torch.testing.assert_close(returned, -error, atol=1e-4, rtol=0)
    ratio = (
        sampler.integrate(sampler.state, torch.tensor(0.2), 1.0)[1].abs().sum() / error.abs().sum()
    )
    assert math.log2(ratio) == pytest.approx(3, abs=0.6)


@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_tuning_finds_a_standard_normal_of_a_hundred_dimensions_at_any_scale(scale):
    def model():
        pyro.sample("z", dist.Normal(0.0, scale).expand([100]).to_event(1))

    mcmc = run(MCLMC(model, energy_variance=1e-5), warmup=600, thinning=2, chains=8)
    stats, squares = mcmc.sample_stats(), (mcmc.get_samples(True)["z"] / scale).square().mean(-1)
    # Robnik et al. bound the relative error b of a variance by 4 b³ ≤ the energy variance.
    assert_mean(squares, 1.0, chained=True, slack=(1e-5 / 4) ** (1 / 3))
    assert math.log(stats["energy_variance"].mean() / 1e-5) == pytest.approx(0, abs=math.log(2))
    assert 3 < stats["decoherence_length"].mean() / scale < 30  # the typical set's radius is 10
    assert not stats["diverging"].any()


def test_the_defaults_are_within_their_bias_at_a_low_temperature():
    mcmc = run(MCLMC(exact.model, temperature=0.01), exact.X, exact.Y, warmup=400, chains=16)
    draws = exact.weights(mcmc)
    assert_mean(draws, exact.MEAN, chained=True)
    squares = (draws - exact.MEAN) ** 2 / (0.01 * exact.COVARIANCE.diagonal())
    assert_mean(squares, 1.0, chained=True, slack=(5e-4 / 4) ** (1 / 3))


def test_a_step_into_an_undefined_region_is_taken_back_and_reported():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.factor("wall", 0 * (1.5 - z[0]).sqrt())

    mcmc = run(MCLMC(model, 0.3), chains=8, init={"z": torch.zeros(2)})
    assert mcmc.get_samples()["z"][:, 0].max() < 1.5
    assert 0 < mcmc.sample_stats()["diverging"].float().mean() < 0.3


def test_one_dimension_is_refused():
    with pytest.raises(ValueError, match="at least two latent numbers"):
        run(MCLMC(ONE_WEIGHT.model()), *ONE_WEIGHT.data)


def test_mile_starts_each_chain_from_a_fit_of_its_own():
    model, (x, y) = BNN(mlp(3, 8, 1)), regression_data(60)
    still = run(MCLMC(model, 1e-9), x, y, draws=1, warmup=0, chains=6, init=Optimised(300))
    weights = still.get_samples()["0.weight"].flatten(1)
    assert torch.pdist(weights).min() > 0.3 * weights.norm(dim=1).min()
    assert (still.posterior().predict(x).means - y).square().mean(1).max() < 0.15**2


def test_mile_recovers_a_posterior_with_one_mode():
    mile = MILE(exact.model, 150, 300, thinning=2, energy_variance=(0.1, 1e-6), progress=False)
    draws = exact.weights(mile.run(exact.X, exact.Y))
    assert draws.shape[:2] == (12, 150)
    assert_moments(draws, exact.MEAN, exact.COVARIANCE, chained=True)


@pytest.mark.slow
def test_at_its_own_settings_mile_loses_a_few_percent_of_the_variance():
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(100), 1.0).to_event(1))

    draws = MILE(model, compile="graph", progress=False).run().get_samples(True)["z"]
    assert_mean(draws.square().mean(-1), 0.96, chained=True, slack=0.01)
