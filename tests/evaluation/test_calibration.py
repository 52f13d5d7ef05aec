import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from torch import nn

import pyrobnn
from pyrobnn import BNN, Mixture, Posterior, PyrobnnWarning, evaluation, likelihoods
from tests.posterior.test_mixture import line, slopes


def identity(likelihood):
    return Posterior.from_model(BNN(nn.Identity(), likelihood=likelihood))


def test_one_network_gets_scikit_learns_temperature():
    x = torch.randn(500, 3).double()
    y = dist.Categorical(logits=x).sample()
    classifier = LogisticRegression().fit(x, y)
    classifier.coef_ *= 3
    peer = CalibratedClassifierCV(FrozenEstimator(classifier), method="temperature").fit(x, y)
    logits = classifier.decision_function(x)
    scaled = evaluation.temperature_scaled(identity(likelihoods.Categorical()), logits, y)
    assert scaled.predict(logits).probs.numpy() == pytest.approx(peer.predict_proba(x), abs=1e-3)
    assert scaled.temperature == pytest.approx(3, rel=0.1)


def test_a_gaussians_temperature_is_its_mean_squared_residual_and_reaches_every_result(tmp_path):
    x, y, plain = torch.randn(50, 1), 3 * torch.randn(50), slopes(0.5)
    scaled = evaluation.temperature_scaled(plain, x, y)
    variance = (y - 0.5 * x[:, 0]).square().mean()
    assert (scaled.temperature, plain.temperature) == pytest.approx((variance.item(), 1), rel=1e-3)
    expected = dist.Normal(0.5 * x[:, 0], scaled.temperature**0.5).log_prob(y)
    scaled.save(tmp_path / "p")
    for posterior in (scaled, pyrobnn.load(tmp_path / "p", line())):
        exported = posterior.to_arviz(x, y, num_prior_samples=0)["log_likelihood"]["y"].values
        torch.testing.assert_close(posterior.predict(x).log_prob(y), expected)
        torch.testing.assert_close(posterior.log_likelihood(x, y)["y"][0], expected)
        torch.testing.assert_close(torch.tensor(exported[0, 0]), expected)
    again = evaluation.temperature_scaled(scaled, x, y)
    assert again.temperature == pytest.approx(scaled.temperature, rel=1e-3)


def test_a_mixture_gets_the_temperature_that_is_best_on_a_grid():
    model, x = line(likelihoods.Bernoulli()), torch.randn(400, 1)
    y = torch.bernoulli(x[:, 0].sigmoid())
    mixture = Mixture([slopes(2.0, 6.0, model=model), slopes(1.0, model=model)], [0.8, 0.2])
    scaled, grid = evaluation.temperature_scaled(mixture, x, y), torch.linspace(1, 8, 1401)
    probs = (x * torch.tensor([2.0, 6, 1]) / grid[:, None, None]).sigmoid() @ torch.tensor(
        [0.4, 0.4, 0.2]
    )
    best = dist.Bernoulli(probs.double()).log_prob(y.double()).sum(1).argmax()
    assert scaled.temperature == pytest.approx(grid[best].item(), abs=0.01)
    torch.testing.assert_close(scaled.predict(x).probs[:, 1], probs[best], atol=1e-3, rtol=0)


def test_only_the_named_site_is_tempered_and_its_mask_is_kept():
    def model(x, first=None, second=None):
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0)) + x
        with pyro.plate("data", len(x)):
            pyro.sample(
                "first", dist.Normal(centre, 1.0).mask(x[:, :1] >= 0).to_event(1), obs=first
            )
            pyro.sample("second", dist.Normal(centre, 1.0).to_event(1), obs=second)

    x, y = torch.zeros(4, 2), torch.full((4, 2), 2.0)
    posterior = Posterior.from_samples(model, {"centre": [0.0]}, x, y, y)
    scaled = evaluation.temperature_scaled(posterior, x, y, site="first")
    x[0] = -1
    terms = scaled.log_likelihood(x, y, y)
    own = 2 * dist.Normal(0.0, 2.0).log_prob(torch.tensor(2.0)).item()
    assert terms["first"][0].tolist() == pytest.approx([0, own, own, own], abs=1e-4)
    assert terms["second"].equal(posterior.log_likelihood(x, y, y)["second"])


def test_rows_that_fix_no_temperature_leave_the_posterior_as_it_is():
    posterior, x = identity(likelihoods.Categorical()), torch.eye(3)
    for y, cause in (([0, 1, 2], "no noise at all"), ([1, 2, 0], "no better than chance")):
        with pytest.warns(PyrobnnWarning, match=cause):
            assert evaluation.temperature_scaled(posterior, x, y).temperature == 1


def test_counts_are_refused_by_name():
    with pytest.raises(ValueError, match="Poisson has neither"):
        evaluation.temperature_scaled(identity(likelihoods.Poisson()), torch.zeros(3, 1), [0, 1, 2])
