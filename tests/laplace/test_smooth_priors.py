"""Laplace under priors that are not independent Gaussians, against the whole Hessian."""

import math

import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobnn import BNN, Laplace, likelihoods, priors, selection
from tests.problems import assert_moments, mlp, regression_data, sites_of

QUIET = {"progress": False}
CORRELATED = dist.MultivariateNormal(torch.zeros(3), torch.eye(3) / 4 + 0.5)
PRIORS = {
    "Student-t": priors.StudentT(3.0, 0.5),
    "Cauchy": priors.Cauchy(0.5),
    "logistic": priors.Logistic(0.3),
    "scale mixture": priors.ScaleMixture(0.5, 1.0, 0.4),
    "correlated filters": priors.CorrelatedFilters(2.0, 0.7),
    "multivariate normal": lambda name, value: CORRELATED,
}


def linear(prior):
    """Its Gauss-Newton matrix is its Hessian. One weight is in the prior's tail."""
    net = nn.Sequential(nn.Conv1d(1, 1, 3, bias=False), nn.Flatten())
    x = torch.randn(12, 1, 3)
    return BNN(net, prior, likelihoods.Gaussian(1.0)), x, x[:, 0] @ torch.tensor([2.0, 0.1, -0.3])


def expansion(model, x, y, posterior):
    """The mode, minus the log joint there, and its Hessian."""
    mode = posterior._contents.source.example()["0.weight"].flatten()

    def loss(weight):
        found = sites_of(lambda x: model(x, y), x, **{"0.weight": weight.reshape(1, 1, 3)})
        return -sum(site["fn"].log_prob(site["value"]).sum() for site in found.values())

    assert torch.autograd.functional.jacobian(loss, mode).abs().max() < 1e-2
    return mode, float(loss(mode)), torch.autograd.functional.hessian(loss, mode)


@pytest.mark.parametrize("curvature", ["full", "diagonal", "kfac"])
@pytest.mark.parametrize("name", PRIORS)
def test_the_precision_and_the_evidence_are_those_of_the_hessian(name, curvature):
    model, x, y = linear(PRIORS[name])
    posterior = Laplace(model, curvature).fit(x, y, num_steps=500, learning_rate=0.05, **QUIET)
    mode, loss, hessian = expansion(model, x, y, posterior)
    data = x[:, 0].T @ x[:, 0]
    if curvature == "diagonal":
        hessian = hessian.diag().diag()
    elif curvature == "kfac":
        basis = torch.linalg.eigh(data)[1]
        prior = (basis.T @ (hessian - data).diag().diag() @ basis).diag()
        hessian = data + basis * prior @ basis.T
    expected = -loss + (3 * math.log(2 * math.pi) - float(hessian.logdet())) / 2
    assert posterior.log_evidence == pytest.approx(expected, abs=1e-3)
    assert_moments(posterior.sample(4000)["0.weight"].flatten(1), mode, hessian.inverse())


def test_a_tail_that_the_data_do_not_outweigh_gets_the_square_of_its_slope():
    net = nn.Linear(2, 1, bias=False)
    net.weight.data = torch.tensor([[0.0, 2.0]])
    model = BNN(net, priors.Cauchy(1.0), likelihoods.Gaussian(1.0))
    x = torch.tensor([[1.0, 0.0]])
    posterior = Laplace(model, "full").fit(x, torch.zeros(1), num_steps=0, **QUIET)
    assert posterior._contents.settings["prior_curvature"] == "floored"
    variances = torch.tensor([1 / (1 + 2), 1 / 0.8**2])
    assert_moments(posterior.sample(4000)["weight"][:, 0], net.weight.data[0], variances.diag())


@pytest.mark.parametrize("name", ["StudentT", "Cauchy", "Logistic", "ScaleMixture"])
def test_each_prior_has_a_finite_evidence_at_its_defaults(name):
    fitter = Laplace(BNN(mlp(3, 8, 1), getattr(priors, name)()))
    assert math.isfinite(fitter.fit(*regression_data(), num_steps=100, **QUIET).log_evidence)


@pytest.mark.parametrize("curvature", ["full", "diagonal", "kfac"])
def test_a_network_with_a_student_t_prior_predicts_as_well_as_a_gaussian_one(curvature):
    (x, y), (x_test, y_test), scores = regression_data(100), regression_data(200), []
    for prior in (priors.Normal(), priors.StudentT()):
        posterior = Laplace(BNN(mlp(3, 8, 1), prior), curvature).fit(x, y, num_steps=600, **QUIET)
        scores.append(posterior.predict(x_test).log_prob(y_test).mean())
    assert scores[1] > scores[0] - 0.3


def test_a_kink_is_refused_and_learn_prior_still_needs_a_gaussian():
    with pytest.raises(ValueError, match="smooth prior"):
        Laplace(BNN(mlp(3, 2, 1), priors.Laplace())).fit(*regression_data())
    with pytest.raises(ValueError, match="independent Gaussian priors"):
        selection.learn_prior(BNN(mlp(3, 2, 1), priors.StudentT()), *regression_data())
