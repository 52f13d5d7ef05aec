import pyro
import pytest
import torch
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, guides, likelihoods, models, priors
from tests.guides.catalogue import GUIDES, data, network, shaken
from tests.problems import TWO_WEIGHTS, assert_mean, settled, sites_of


@pytest.mark.parametrize(
    "name", ["mean-field", "laplace", "student_t", "matrix", "matrix, low rank", "matrix, full"]
)
def test_the_new_prior_has_the_old_guides_density_and_the_fit_starts_at_its_centre(name):
    net, x = network(name), data()[0]
    guide = shaken(GUIDES[name](BayesianNet(net)), x)
    successor = BayesianNet(net, priors.FromPosterior(guide.posterior()))
    trace = poutine.trace(guide).get_trace(x)
    replayed = poutine.trace(poutine.replay(successor, trace)).get_trace(x)
    torch.testing.assert_close(replayed.log_prob_sum(), trace.log_prob_sum())
    torch.testing.assert_close(guides.AutoMeanField(successor).posterior(x).mean, guide.median())
    twin = GUIDES[name](successor)
    twin.load_state_dict(guide.state_dict())
    assert ELBO().loss(successor, twin, x) == pytest.approx(0, abs=1e-4)


def test_learning_row_by_row_gives_the_posterior_of_all_rows():
    x, y = TWO_WEIGHTS.data
    first = guides.AutoMatrixNormal(TWO_WEIGHTS.model(), "full")
    covariance = (x[:2].T @ x[:2] + torch.eye(2)).inverse()
    root = torch.linalg.cholesky(covariance)
    first.load_state_dict(
        {
            "loc/weight": (covariance @ x[:2].T @ y[:2])[None],
            "output_rho/weight": torch.zeros(1),
            "input_rho/weight": root.diagonal().log(),
            "input_factor/weight": 2**0.5 * root / root.diagonal()[:, None],
        }
    )
    prior = priors.FromPosterior(first.posterior(x[:2], y[:2]))
    model = BNN(nn.Linear(2, 1, bias=False), prior, likelihoods.Gaussian(1.0))
    guide = guides.AutoMatrixNormal(model, "full", init_scale=0.5)
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.02}))

    def read():
        layer = guide._parts[0].layer(guide.stored_parameter)
        return torch.cat([layer.weight, layer.outputs.dense() * layer.inputs.dense()])

    expected = torch.cat([TWO_WEIGHTS.mean, TWO_WEIGHTS.covariance.flatten()])
    assert_mean(settled(lambda: svi.step(x[2:], y[2:]), read), expected, chained=True, slack=0.01)


def test_an_sngp_head_adds_new_rows_to_its_old_precision():
    net = models.SNGP(nn.Identity(), 2, 1, num_random_features=5).double()
    x, y = torch.randn(9, 2), torch.randn(9)

    def fit(prior, rows):
        return guides.AutoHetSNGP(BNN(net, prior, likelihoods.Gaussian(0.5))).posterior(
            x[rows], y[rows]
        )

    in_turn = fit(priors.FromPosterior(fit(None, slice(4))), slice(4, 9))
    torch.testing.assert_close(in_turn.stddev, fit(None, slice(9)).stddev)


def test_the_noise_scale_carries_over():
    guide = shaken(guides.AutoMeanField(BNN(nn.Linear(2, 1))), *TWO_WEIGHTS.data)
    prior = priors.FromPosterior(guide.posterior())
    model = BNN(nn.Linear(2, 1), prior, likelihoods.Gaussian(prior.site("likelihood.scale")))
    found = sites_of(model, *TWO_WEIGHTS.data)["likelihood.scale"]["fn"]
    torch.testing.assert_close(found.stddev, guide.posterior().stddev["likelihood.scale"])


def test_draws_become_a_prior_only_on_request():
    posterior, net = TWO_WEIGHTS.exact_posterior(100), nn.Linear(2, 1, bias=False)
    with pytest.raises(ValueError, match="approximate=True"):
        BNN(net, priors.FromPosterior(posterior))(*TWO_WEIGHTS.data)
    model = BNN(net, priors.FromPosterior(posterior, approximate=True))
    found = sites_of(model, *TWO_WEIGHTS.data)["weight"]["fn"]
    torch.testing.assert_close(found.stddev, posterior.stddev["weight"])


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Linear(2, 2, bias=False), r"shape \(1, 2\) at 'weight'"),
        (nn.Linear(2, 1), "has no site 'bias'"),
        (nn.Linear(2, 1, bias=False).double(), r"torch\.float32"),
    ],
)
def test_a_posterior_of_another_network_is_refused(net, message):
    prior = priors.FromPosterior(TWO_WEIGHTS.exact_posterior(10), approximate=True)
    with pytest.raises(ValueError, match=message):
        BayesianNet(net, prior)(TWO_WEIGHTS.x)


def test_other_random_features_are_named_and_the_old_network_keeps_its_roles():
    def build():
        return models.SNGP(nn.Linear(2, 2), 2, 1, num_random_features=5)

    old, (x, y) = BNN(build()), TWO_WEIGHTS.data
    prior = priors.FromPosterior(guides.AutoHetSNGP(old).posterior(x, y))
    with pytest.warns(pyrobnn.PyrobnnWarning, match=r"other values of .*features\.frequencies"):
        BNN(build(), prior)
    roles = [[row.role for row in m.summary()] for m in (old, BNN(old.net.module, prior))]
    assert roles[0] == roles[1]


def test_noisy_kfac_continues_from_its_own_marginals():
    first = pyrobnn.NoisyKFAC(TWO_WEIGHTS.model())
    first.step(*TWO_WEIGHTS.data)
    prior = priors.FromPosterior(first.posterior(), approximate=True)
    second = pyrobnn.NoisyKFAC(BNN(nn.Linear(2, 1, bias=False), prior, likelihoods.Gaussian(1e3)))
    second.step(*TWO_WEIGHTS.data)
    torch.testing.assert_close(
        second.posterior().stddev, first.posterior().stddev, rtol=0.01, atol=0
    )
