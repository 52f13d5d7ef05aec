import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import BNN, SVI, Ensemble, Posterior, likelihoods, models
from tests.problems import assert_mean, mlp, regression_data

X = torch.zeros(1, 1)


def constant(gamma, nu, alpha, beta, regularisation=0.01):
    """One entry of each list for each target."""
    gamma, nu, alpha, beta = (torch.tensor(v).reshape(-1) for v in (gamma, nu, alpha, beta))
    head = models.EvidentialHead(1, len(gamma))
    head.bias.data = torch.cat([gamma, torch.cat([nu, alpha - 1, beta]).expm1().log()])
    return BNN(head, likelihood=likelihoods.Evidential(regularisation), only=[])


@pytest.mark.parametrize("regularisation", [0.0, 0.2])
def test_the_loss_has_the_regulariser_and_the_scores_do_not(regularisation):
    model, y = constant(0.0, 1.0, 2.0, 1.0, regularisation), torch.ones(1)
    loss = -poutine.trace(model).get_trace(X, y).log_prob_sum()
    assert loss.item() == pytest.approx(1.538688 + 4 * regularisation, abs=1e-5)
    posterior = Posterior.from_model(model)
    exported = posterior.to_arviz(X, y, num_prior_samples=0)["log_likelihood"]["y"]
    for density in (
        posterior.predict(X).log_prob(y),
        posterior.log_likelihood(X, y)["y"],
        exported,
    ):
        assert density.item() == pytest.approx(-1.538688, abs=1e-5)


@given(st.floats(0.2, 5), st.floats(3.5, 9), st.floats(0.1, 4))
def test_the_prediction_is_the_normal_inverse_gamma_integrated_out(nu, alpha, beta):
    prediction = Posterior.from_model(constant(0.5, nu, alpha, beta)).predict(X)
    variance = dist.InverseGamma(alpha, beta).sample((40_000,))
    mean = 0.5 + (variance / nu).sqrt() * torch.randn(40_000)
    assert_mean(variance, prediction.aleatoric)
    assert_mean((mean - 0.5).square(), prediction.epistemic)
    y = dist.Normal(mean, variance.sqrt())
    assert_mean(y.log_prob(torch.tensor(1.0)).exp(), prediction.log_prob([1.0]).exp())
    assert_mean(y.cdf(prediction.interval(0.8)[1]), 0.9)


def test_several_targets_and_a_change_of_units_keep_the_split():
    model = constant([0.0, 1.0], [1.0, 4.0], [2.0, 3.0], [1.0, 2.0])
    prediction = Posterior.from_model(model).predict(X).rescale([1.0, 2.0], [2.0, 3.0])
    found = torch.cat([prediction.mean, prediction.aleatoric, prediction.epistemic])
    torch.testing.assert_close(found, torch.tensor([[1.0, 5.0], [4.0, 9.0], [4.0, 2.25]]))
    torch.testing.assert_close(prediction.tempered(2.0).epistemic, 2 * prediction.epistemic)


def test_an_ensemble_adds_its_members_disagreement_to_their_own_doubt():
    members = [Posterior.from_model(constant(gamma, 2.0, 2.0, 1.0)) for gamma in (0.0, 2.0)]
    prediction = pyrobnn.Mixture(members).predict(X)
    assert (prediction.epistemic.item(), prediction.aleatoric.item()) == pytest.approx(
        (1.5, 1), 1e-5
    )


def by_svi(model, x, y):
    def no_sites(x, y=None):
        pass

    SVI(model, no_sites, pyro.optim.Adam({"lr": 0.02})).fit(x, y, num_steps=500, progress=False)
    assert Posterior.from_guide(model, no_sites).method == "point"
    return Posterior.from_model(model)


def by_ensemble(model, x, y):
    return Ensemble(model, 2).fit(x, y, num_steps=500, learning_rate=0.03, progress=False)


@pytest.mark.parametrize("fit", [by_svi, by_ensemble])
def test_a_fit_finds_the_noise_of_each_group_and_is_saved_whole(fit, tmp_path):
    def build():
        return BNN(models.EvidentialHead(1), likelihood=likelihoods.Evidential(0.0), only=[])

    x, noise = torch.tensor([[-1.0], [1.0]]), torch.tensor([0.2, 1.0])
    posterior = fit(build(), x.repeat(1000, 1), (x[:, 0] + noise * torch.randn(1000, 2)).flatten())
    posterior.save(tmp_path / "p")
    prediction = pyrobnn.load(tmp_path / "p", build()).predict(x)
    assert prediction.epistemic.equal(posterior.predict(x).epistemic)
    assert ((prediction.mean - x[:, 0]).abs() < 4 * noise / math.sqrt(1000)).all()
    lower, upper = prediction.interval(0.6827)
    assert ((upper - lower) / 2 / noise).tolist() == pytest.approx([1, 1], abs=4 / math.sqrt(1000))
    assert posterior.sample(3) == {}


def test_extreme_outputs_keep_finite_variances():
    head = models.EvidentialHead(1)
    head.bias.data.fill_(-200.0)
    model = BNN(head, likelihood=likelihoods.Evidential(), only=[])
    prediction = Posterior.from_model(model).predict(X)
    assert prediction.variance.isfinite() & prediction.log_prob([0.0]).isfinite()


def test_misuse_is_named():
    with pytest.raises(ValueError, match="four outputs for each target; the network has 2"):
        BNN(mlp(3, 2), likelihood=likelihoods.Evidential())(*regression_data())
    with pytest.raises(ValueError, match=r"needs inference.*only=\[\]"):
        Posterior.from_model(BNN(nn.Linear(3, 1)))
    with pytest.raises(ValueError, match=r"scale would need inference"):
        Posterior.from_model(BNN(nn.Linear(3, 1), only=[])).predict(torch.zeros(1, 3))
    with pytest.raises(ValueError, match="one belief for each row"):
        likelihoods.Augmented(likelihoods.Evidential())


def test_a_mask_hides_neither_the_penalty_nor_a_temperature():
    kept, y = torch.tensor([True, True, False]), torch.randn(3, 3)
    target = likelihoods.Evidential(1.0).distribution(torch.randn(3, 12))

    def model(x, y=None):
        with pyro.plate("data", 3):
            pyro.sample("y", target.to_event(1).mask(kept), obs=y)

    posterior = Posterior.from_model(model, X, y)
    plain = target.base_dist
    wider = dist.StudentT(plain.df, plain.loc, 2 * plain.scale)
    for found, exact in ((posterior, plain), (posterior._tempered(4.0, (X,), {}), wider)):
        torch.testing.assert_close(
            found.log_likelihood(X, y)["y"][0], exact.log_prob(y).sum(1) * kept
        )


def test_a_temperature_stays_out_of_the_prior_predictive():
    posterior = Posterior.from_model(
        BNN(nn.Linear(1, 1), likelihood=likelihoods.Gaussian(1.0), only=[])
    )
    exported = posterior._tempered(100.0, (X,), {}).to_arviz(X, X[0])
    draws = torch.tensor(exported["prior_predictive"]["y"].values[0])
    assert_mean((draws - posterior.predict(X).mean) ** 2, 1.0)
