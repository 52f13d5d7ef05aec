"""The kernels under `pyro.infer.MCMC`."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobnn import BNN, Posterior
from pyrobnn.kernels import NUTS, SGLD
from tests.arviz_import import az
from tests.problems import ONE_WEIGHT, assert_mean, assert_moments, mlp, regression_data

pytestmark = pytest.mark.filterwarnings("ignore:num_chains=")


def stock(kernel, draws, warmup, **options):
    return pyro.infer.MCMC(kernel, draws, warmup, disable_progbar=True, **options)


@pytest.mark.parametrize(
    ("make", "variance"),
    [
        (NUTS, 1 / 15),
        (lambda model: SGLD(model, 0.05, thinning=2), 0.10667),
        (lambda model: SGLD(model, 0.002, 2, thinning=20), 0.0697),
    ],
    ids=["NUTS", "SGLD", "SGLD in batches"],
)
def test_the_linear_posterior_is_recovered(make, variance):
    mcmc = stock(make(ONE_WEIGHT.model(num_data=3)), 600, 200)
    mcmc.run(*ONE_WEIGHT.data)
    draws = mcmc.get_samples(group_by_chain=True)["weight"][:, :, 0]
    assert_moments(draws, [11 / 15], [[variance]], chained=True)


@pytest.mark.parametrize("make", [NUTS, lambda model: SGLD(model, 0.1, thinning=10)])
def test_draws_come_back_constrained_and_under_their_own_names(make):
    def model():
        pyro.sample("s", dist.Exponential(1.0))
        pyro.sample("a", dist.Normal(-5.0, 1.0))

    mcmc = stock(make(model), 500, 150)
    mcmc.run()
    draws = mcmc.get_samples(group_by_chain=True)
    assert_mean(draws["s"], 1.0, chained=True)
    assert_mean(draws["a"], -5.0, chained=True)


def test_chains_start_apart_or_where_they_are_told():
    model = ONE_WEIGHT.model()
    apart = stock(SGLD(model, 1e-12), 1, 0, num_chains=2)
    apart.run(*ONE_WEIGHT.data)
    assert apart.get_samples()["weight"].std() > 1e-4
    start = {"weight": torch.tensor([3.0, -4.0]).reshape(2, 1, 1)}
    told = stock(SGLD(model, 1e-12), 1, 0, num_chains=2, initial_params=start)
    told.run(*ONE_WEIGHT.data)
    torch.testing.assert_close(told.get_samples(), start, atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [lambda m: NUTS(m, max_tree_depth=3), lambda m: SGLD(m, 1e-5, 4)])
def test_a_stock_run_reaches_arviz_both_ways(make):
    model, (x, y) = BNN(mlp(3, 8, 1)), regression_data(8)
    mcmc = stock(make(model), 4, 4, num_chains=2)  # draws = rows = width
    mcmc.run(x, y)
    ours = Posterior.from_mcmc(mcmc).to_arviz(x, y, num_prior_samples=0)
    assert ours["sample_stats"]["step_size"].shape == (2, 4)
    if hasattr(az, "from_pyro"):
        theirs = az.from_pyro(mcmc)
        assert list(theirs.log_likelihood) == ["y"]
        expected = ours["log_likelihood"]["y"].values
        assert theirs.log_likelihood["y"].values == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_the_kernels_model_runs_in_the_mode_that_was_sampled():
    model, (x, y) = BNN(nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1))), regression_data()
    mcmc = stock(SGLD(model, 1e-5), 4, 0)
    mcmc.run(x, y)
    trace = pyro.infer.Predictive(mcmc.kernel.model, mcmc.get_samples()).get_vectorized_trace(x, y)
    expected = Posterior.from_mcmc(mcmc).log_likelihood(x, y)["y"]
    torch.testing.assert_close(trace.nodes["y"]["fn"].log_prob(y), expected)
    assert model.net.module[0].training


def test_pyros_mcmc_replays_a_graph_too():
    routes = set()

    def note(kernel, *_):
        routes.add(kernel._chain.kernel.program.route)

    stock(SGLD(ONE_WEIGHT.model(), 0.01), 5, 100, hook_fn=note).run(*ONE_WEIGHT.data)
    assert routes == {"graph"}
