import math

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, evaluation, models
from pyrobnn.distributions.pseudo_data import JITTER
from pyrobnn.guides import AutoInducingPoint
from tests.guides.catalogue import shaken, training_outputs
from tests.guides.test_matrix_normal import FORMS, covariance_of, layer_of
from tests.problems import TEN_WEIGHTS, assert_moments, assert_same_mean

NO_NOISE = 1e-14


def pseudo_data(guide):
    inputs, outputs = (guide.stored_parameter(f"pseudo_{k}s.weight") for k in ("input", "output"))
    return inputs.detach() / math.sqrt(inputs.shape[1]), outputs.detach()


def dense_conditioning(guide):
    """The mean and covariance of the flattened [W b], given W ã + b = b̃ for each pseudo point."""
    inputs, outputs = (part.double() for part in pseudo_data(guide))
    mean, covariance = layer_of(guide).matrix.flatten().double(), covariance_of(guide).double()
    seen = torch.kron(torch.eye(outputs.shape[1]).double(), inputs)
    gain = covariance @ seen.T @ (seen @ covariance @ seen.T).inverse()
    mean = mean + gain @ (outputs.T.flatten() - seen @ mean)
    return mean.detach().float(), (covariance - gain @ seen @ covariance).detach().float()


@pytest.mark.parametrize("form", FORMS)
def test_weights_and_activations_follow_dense_gaussian_conditioning(form):
    net, row = BayesianNet(nn.Linear(3, 2)), torch.randn(1, 3)
    guide = shaken(AutoInducingPoint(net, 2, covariance=form, max_noise=NO_NOISE), row)
    mean, covariance = dense_conditioning(guide)
    join = layer_of(guide).join
    assert_moments(join(*guide.posterior().sample(20_000).values()).flatten(1), mean, covariance)
    torch.testing.assert_close(join(*guide.median().values()).flatten(), mean, atol=1e-4, rtol=0)
    reading = torch.kron(torch.eye(2), F.pad(row, (0, 1), value=1.0))
    local = training_outputs(net, guide, row.expand(20_000, 3), 1)[0]
    assert_moments(local, reading @ mean, reading @ covariance @ reading.T)


def test_a_pseudo_input_returns_its_pseudo_output():
    net = BayesianNet(nn.Linear(4, 2, bias=False))
    guide = shaken(AutoInducingPoint(net, 3, max_noise=NO_NOISE), torch.ones(1, 4))
    inputs, outputs = pseudo_data(guide)
    drawn = inputs @ guide.posterior().sample(50)["weight"].mT
    jitter = (JITTER * layer_of(guide).outputs.diagonal()).sqrt()
    for found in (drawn, training_outputs(net, guide, inputs, 20)):
        assert ((found - outputs) / jitter).abs().max() < 5


def test_a_convolution_is_the_dense_layer_on_its_patches():
    image = torch.randn(3, 2, 4, 5)
    patches = F.unfold(image, 2, stride=2, padding=1).mT
    convolution, dense = BayesianNet(nn.Conv2d(2, 3, 2, 2, 1)), BayesianNet(nn.Linear(8, 3))
    first, second = (AutoInducingPoint(n, 4, covariance="full") for n in (convolution, dense))
    state = shaken(first, image).state_dict()
    second.load_state_dict(state | {"loc/weight": state["loc/weight"].flatten(1)})
    second(patches)
    results = []
    for net, guide, x in ((convolution, first, image), (dense, second, patches)):
        torch.manual_seed(1)
        results.append(training_outputs(net, guide, x, 1)[0])
    torch.testing.assert_close(results[0].flatten(2).mT, results[1], atol=1e-5, rtol=1e-4)


def test_prediction_agrees_with_training_under_noisy_pseudo_data():
    net, row = BayesianNet(models.MLP(3, 4, 1, activation=nn.Tanh)), torch.randn(1, 3)
    guide = shaken(AutoInducingPoint(net, 2, max_noise=0.2), row)
    trained = training_outputs(net, guide, row, 500).flatten()
    draws = guide.posterior().sample(5000)
    drawn = torch.vmap(lambda w: torch.func.functional_call(net.module, w, row))(draws).flatten()
    assert_same_mean(trained, drawn)
    assert_same_mean(*((values - drawn.mean()).square() for values in (trained, drawn)))


@pytest.mark.parametrize("loss", [ELBO, Trace_ELBO, TraceMeanField_ELBO])
def test_the_loss_is_the_unconditioned_kl_and_the_cubic_of_the_pseudo_noise(loss):
    net, x = BayesianNet(nn.Linear(3, 2), pyrobnn.priors.Normal(1.0)), torch.ones(1, 3)
    guide = shaken(AutoInducingPoint(net, 2, covariance="full", max_noise=0.5), x)

    def cubic(alpha):
        return (
            0.5 * alpha.log() + 1.16145124 * alpha - 1.50204118 * alpha**2 + 0.58629921 * alpha**3
        )

    expected = torch.distributions.kl_divergence(
        dist.MultivariateNormal(layer_of(guide).matrix.flatten(), covariance_of(guide)),
        dist.MultivariateNormal(torch.zeros(8), torch.eye(8)),
    )
    for kind in ("input", "output"):
        shares = guide.stored_parameter(f"{kind}_noise.weight").sigmoid()
        alpha = 0.5 * shares[:2].outer(shares[2:])
        expected = expected + (cubic(torch.tensor(0.5)) - cubic(alpha)).sum()
    assert loss().loss(net, guide, x) == pytest.approx(expected.item(), rel=1e-4)


def test_a_sampled_kl_is_also_that_of_the_unconditioned_weights():
    net, x = BayesianNet(nn.Linear(3, 2, bias=False), pyrobnn.priors.Cauchy(1)), torch.ones(1, 3)
    guide = shaken(AutoInducingPoint(net, 2), x)
    for kind in ("input", "output"):
        guide.stored_parameter(f"{kind}_noise.weight").data.fill_(30)
    guide.stored_parameter("pseudo_outputs.weight").data += 10
    free = layer_of(guide).weight_distribution()
    draws = free.sample((20_000,))
    expected = free.log_prob(draws) - dist.Cauchy(0.0, 1.0).log_prob(draws).sum((1, 2))
    for elbo in (ELBO(), Trace_ELBO()):
        assert_same_mean(torch.tensor([elbo.loss(net, guide, x) for _ in range(100)]), expected)


def test_it_starts_at_the_networks_function():
    net = models.MLP(3, 8, 1)
    guide = AutoInducingPoint(BNN(net))
    guide(torch.ones(2, 3))
    for name, value in net.named_parameters():
        torch.testing.assert_close(guide.median()[name], value)


@pytest.mark.slow
def test_the_defaults_fit_a_sine_without_overconfidence():
    x = torch.rand(400, 1) * 4 - 2
    y = (2 * x[:, 0]).sin() + 0.1 * torch.randn(400)
    model = BNN(models.MLP(1, 32, 1, activation=nn.Tanh))
    guide = AutoInducingPoint(model)
    SVI(model, guide).fit(x[:200], y[:200], num_steps=1500, progress=False)
    prediction = guide.posterior().predict(x[200:])
    assert evaluation.rmse(prediction, y[200:]) < 0.15
    assert evaluation.interval_coverage(prediction, y[200:], 0.9) >= 0.9


@pytest.mark.slow
def test_on_a_linear_model_it_finds_the_mean_and_keeps_half_the_variance():
    """Five pseudo inputs pin five of the ten directions."""
    guide, x = AutoInducingPoint(TEN_WEIGHTS.model()), TEN_WEIGHTS.x
    SVI(guide.model, guide, compile="graph").fit(*TEN_WEIGHTS.data, progress=False)
    posterior = guide.posterior()
    error = (posterior.predict(x).mean - x @ TEN_WEIGHTS.mean).square().sum()
    assert error < 0.02 * (x @ TEN_WEIGHTS.covariance * x).sum()
    assert TEN_WEIGHTS.share_of_variance(posterior) == pytest.approx(0.5, abs=0.1)


def test_a_layer_always_keeps_some_variance():
    guide = AutoInducingPoint(BNN(models.MLP(4, 20, 1)), 10)
    with pytest.warns(pyrobnn.PyrobnnWarning, match=r"get fewer: \{'0.weight': 4\}"):
        guide(torch.ones(2, 4))
    shapes = [guide.stored_parameter(f"pseudo_inputs.{i}.weight").shape for i in (0, 2)]
    assert shapes == [(4, 5), (10, 21)]


def test_bad_settings_are_named():
    model = BNN(models.MLP(4, 5, 1))
    with pytest.raises(ValueError, match="num_inducing must be a whole number"):
        AutoInducingPoint(model, 0)
    with pytest.raises(ValueError, match=r"'7\.\*' in num_inducing matches no parameter"):
        AutoInducingPoint(model, {"7.*": 2})(torch.ones(2, 4))
    with pytest.raises(ValueError, match=r"needs the weights of a BayesianNet or BNN, and \['w'\]"):
        AutoInducingPoint(lambda: pyro.sample("w", dist.Normal(torch.zeros(2, 2), 1).to_event(2)))()


def test_a_prior_that_pseudo_data_could_forget_is_named():
    model = BNN(models.MLP(4, 5, 1), {"0.weight": pyrobnn.priors.Pretrained()})
    with pytest.warns(pyrobnn.PyrobnnWarning, match=r"prior of 0\.weight is centred away"):
        AutoInducingPoint(model)(torch.ones(2, 4))
