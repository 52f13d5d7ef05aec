import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, likelihoods, models, priors
from pyrobnn.distributions import log_uniform
from pyrobnn.guides import AutoDropConnect, AutoDropout, AutoVariationalDropout
from tests.guides.catalogue import training_outputs
from tests.guides.test_estimators import LAYERS
from tests.networks import Recurrent
from tests.problems import TWO_WEIGHTS, assert_mean, assert_moments, assert_same_mean, settled


def drawn_outputs(net, guide, row):
    draws = guide.posterior(row).sample(10_000)
    return torch.vmap(lambda w: torch.func.functional_call(net.module, w, row)[0])(draws)


@pytest.mark.parametrize("kind", [AutoDropout, AutoDropConnect])
def test_a_linear_layer_has_the_moments_of_inverted_dropout(kind):
    layer, row = nn.Linear(3, 2).requires_grad_(False), torch.randn(1, 3)
    net = BayesianNet(layer, only="*")
    covariance = (0.3 / 0.7) * (layer.weight * row.square()) @ layer.weight.T
    if kind is AutoDropConnect:  # the outputs share no mask
        covariance = covariance.diagonal().diag()
    assert_moments(drawn_outputs(net, kind(net, 0.3), row), layer(row)[0], covariance)


@pytest.mark.parametrize("name", ["dense", "sequence", "conv1d", "grouped, strided, dilated"])
def test_a_rows_own_mask_gives_what_a_draw_of_the_weights_gives(name):
    layer, shape = LAYERS[name]()
    net, row = BayesianNet(layer), torch.randn(1, *shape)
    guide = AutoDropout(net, 0.3)
    local = training_outputs(net, guide, row.expand(10_000, *shape), 1)[0].flatten(1)
    whole = drawn_outputs(net, guide, row).flatten(1)
    assert_same_mean(*(torch.cat([v, v * v, v * v.flip(1)], 1) for v in (local, whole)))


@pytest.mark.parametrize("kind", [AutoDropout, AutoDropConnect])
def test_the_optimum_is_that_of_weight_decay_at_the_model_precision(kind):
    (x, y), keep, decay, lengthscale = TWO_WEIGHTS.data, 0.8, 0.3, 1.5
    precision = AutoDropout.model_precision(1 - keep, lengthscale, decay, len(x))
    assert precision == pytest.approx(keep * lengthscale**2 / (2 * len(x) * decay))
    net, prior = nn.Linear(2, 1, bias=False), priors.Normal(1 / lengthscale)
    model = BNN(net, prior, likelihoods.Gaussian(precision=precision))
    guide = kind(model, 1 - keep)
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.02}))
    chain = settled(lambda: svi.step(x, y), lambda: guide.stored_parameter("loc.weight") / keep)
    # The minimum of E mean (y - x (m z))² / 2 + decay ‖m‖².
    gram = x.T @ x / len(x)
    curvature = (
        keep**2 * gram + keep * (1 - keep) * gram.diagonal().diag() + 2 * decay * torch.eye(2)
    )
    assert_mean(chain, curvature.inverse() @ (keep * x.T @ y / len(x)), chained=True, slack=0.005)


def test_a_recurrent_layer_keeps_one_mask_over_time():
    layer, x = Recurrent(nn.RNN), torch.randn(2, 6, 2)
    net = BayesianNet(layer)
    trace = poutine.trace(AutoDropout(net, {"cell.*": 0.5}, estimator="weights")).get_trace(x)
    cell, masks = layer.cell, {}
    for name in ("ih", "hh"):
        ratio = trace.nodes[f"cell.weight_{name}_l0"]["value"] / getattr(cell, f"weight_{name}_l0")
        assert ratio.eq(ratio[0]).all()
        masks[name] = ratio[0]
    assert set(torch.cat([*masks.values()]).tolist()) == {0.0, 2.0}
    state = torch.zeros(2, 3)
    for step in x.unbind(1):
        drive = (step * masks["ih"]) @ cell.weight_ih_l0.T + cell.bias_ih_l0
        state = (drive + (state * masks["hh"]) @ cell.weight_hh_l0.T + cell.bias_hh_l0).tanh()
    torch.testing.assert_close(poutine.replay(net, trace)(x), layer.head(state))


def test_an_embedding_drops_whole_words_and_a_lone_input_is_kept():
    guide = AutoDropout(BayesianNet(nn.Embedding(50, 3)), 0.5, estimator="weights")
    dropped = guide(torch.arange(3))["weight"] == 0
    assert dropped.all(1).equal(dropped.any(1))
    assert 10 < dropped.all(1).sum() < 40
    spread = AutoDropout(BNN(models.MLP(1, 4, 1))).posterior(torch.ones(2, 1), torch.ones(2)).stddev
    assert not spread["0.weight"].any()
    assert spread["2.weight"].all()


@pytest.mark.parametrize("rate", [1.0, -0.1, {"*": 2}, "half"])
def test_a_rate_that_is_no_probability_is_refused(rate):
    with pytest.raises(ValueError, match="rate"):
        AutoDropout(TWO_WEIGHTS.model(), rate)


def log_uniform_kl(alpha):
    """By quadrature over ξ."""
    noise = torch.linspace(-9, 9, 400_001, dtype=torch.float64) + 1e-6
    terms = dist.Normal(0, 1).log_prob(noise).exp() * (1 + math.sqrt(alpha) * noise).abs().log()
    return -0.5 * math.log(alpha) + torch.trapezoid(terms, noise).item() + 0.63518


@pytest.mark.parametrize("alpha", [0.01, 0.1, 1.0, 20.0])
def test_the_log_uniform_kl_and_density_match_quadrature(alpha):
    q, p = dist.Normal(torch.tensor(-2.0), 2 * math.sqrt(alpha)), log_uniform.LogUniform()
    expected = log_uniform_kl(alpha)
    assert torch.distributions.kl_divergence(q, p).item() == pytest.approx(expected, abs=0.01)
    draws = q.sample((50_000,))
    assert_mean(q.log_prob(draws) - p.log_prob(draws), expected)
    if alpha <= 1:
        gap = log_uniform.kl_below_cap(
            torch.ones(()), torch.tensor([alpha]).log(), torch.zeros(1)
        ).item()
        assert gap == pytest.approx(expected - log_uniform_kl(1.0), abs=0.05)


@pytest.mark.parametrize("loss", [ELBO, pyro.infer.Trace_ELBO])
def test_variational_dropout_starts_at_its_rate_and_uses_the_formula(loss):
    net, x = BayesianNet(nn.Linear(3, 2, bias=False), priors.LogUniform()), torch.ones(1, 3)
    guide = AutoVariationalDropout(net, 0.1 / 1.1)
    assert loss().loss(net, guide, x) == pytest.approx(6 * 1.7241, abs=6 * 0.005)
    torch.testing.assert_close(guide.rates()["weight"], torch.full((2, 3), 0.1 / 1.1))


@pytest.mark.parametrize(("max_rate", "useless"), [(None, 0.95), (0.5, 0.48)])
def test_useless_weights_learn_high_rates_and_a_useful_one_its_exact_variance(max_rate, useless):
    x = torch.linalg.qr(torch.randn(100, 3)).Q * 10
    model = BNN(nn.Linear(3, 1, bias=False), priors.LogUniform(), likelihoods.Gaussian(1.0))
    guide = AutoVariationalDropout(model, max_rate=max_rate)
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.997, "clip_norm": 1e9})
    SVI(model, guide, optim).fit(x, 2 * x[:, 0], num_steps=1500, progress=False)
    rates = guide.rates()["weight"][0]
    assert useless < rates[1:].min() <= rates.max() <= (max_rate or 1)
    # Far from zero the prior is flat, so the variance is 1 / Σ x².
    assert guide.posterior().stddev["weight"][0, 0].item() == pytest.approx(0.1, rel=0.1)


def test_samplers_and_prior_draws_refuse_the_log_uniform_prior():
    model = BNN(nn.Linear(2, 1), priors.LogUniform())
    with pytest.raises(ValueError, match="'weight' is improper"):
        pyrobnn.prior_predictive(model, TWO_WEIGHTS.x)
    with pytest.raises(ValueError, match="infinite mass at zero"):
        pyrobnn.MCMC(pyrobnn.kernels.NUTS(model), 2).run(*TWO_WEIGHTS.data)


def test_a_matrix_of_unknown_orientation_is_named():
    def model():
        pyro.sample("w", dist.Normal(torch.zeros(3, 2), 1).to_event(2))

    with pytest.warns(pyrobnn.PyrobnnWarning, match=r"reads w as \(outputs, inputs\)"):
        AutoDropout(model, estimator="weights")()
