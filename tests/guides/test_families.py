import numpy as np
import pyro
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, priors
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT, assert_mean, settled

SCIPY = {
    "laplace": stats.laplace,
    "logistic": stats.logistic,
    "cauchy": stats.cauchy,
    "student_t": stats.t(df=3),
}


@pytest.mark.parametrize("family", SCIPY)
def test_draws_and_quantiles_follow_the_family(family):
    net = BayesianNet(nn.Linear(1, 1, bias=False), priors.Cauchy())
    guide = AutoMeanField(net, family=family, init_scale=0.5)
    posterior, loc = guide.posterior(torch.ones(1, 1)), net.module.weight.item()
    with pyro.plate("draws", 5000):
        stock = guide(torch.ones(1, 1))["weight"].detach()
    for draws in (stock, posterior.sample(5000)["weight"]):
        assert stats.kstest((draws.flatten() - loc) / 0.5, SCIPY[family].cdf).pvalue > 1e-4
    found = guide.quantiles([0.1, 0.8])["weight"].flatten()
    np.testing.assert_allclose(found, loc + 0.5 * SCIPY[family].ppf([0.1, 0.8]), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "estimator"),
    [("laplace", "flipout"), ("logistic", "weights"), ("student_t", "weights")],
)
def test_on_a_gaussian_posterior_the_best_member_has_its_mean_and_variance(family, estimator):
    model = ONE_WEIGHT.model()
    guide = AutoMeanField(model, estimator, family=family, df=8, init_scale=0.2)
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.002}))
    unit = (stats.t(df=8) if family == "student_t" else SCIPY[family]).var()
    best = optimize.minimize_scalar(lambda rho: 7.5 * unit * np.exp(2 * rho) - rho).x

    def read():
        return torch.cat([guide.stored_parameter(f"{role}.weight") for role in ("loc", "rho")])

    chain = settled(lambda: svi.step(*ONE_WEIGHT.data), read, 4000)
    assert_mean(chain, [11 / 15, best], chained=True, slack=0.01)


def test_the_kl_between_cauchy_weights_is_the_closed_form():
    net = BayesianNet(nn.Linear(2, 2, bias=False), priors.Cauchy(0.7))
    guide = AutoMeanField(net, family="cauchy", init_scale=0.2)
    expected = ((0.9**2 + net.module.weight.square()) / (4 * 0.2 * 0.7)).log().sum()
    assert ELBO().loss(net, guide, torch.ones(1, 2)) == pytest.approx(expected.item(), rel=1e-5)


def test_combinations_without_a_meaning_are_named():
    model = BNN(nn.Linear(2, 1))
    with pytest.raises(ValueError, match="estimator='local' needs Gaussian weights"):
        AutoMeanField(model, "local", family="laplace")
    with pytest.warns(pyrobnn.PyrobnnWarning, match="Gaussian prior of weight, bias is infinite"):
        AutoMeanField(model, family="cauchy")(torch.ones(1, 2))
