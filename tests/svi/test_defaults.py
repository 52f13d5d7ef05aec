import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobnn import BNN, SVI, guides, likelihoods, models, priors
from tests.problems import TWO_WEIGHTS, regression_data


def test_noise_levels_far_apart_are_both_learned():
    x = torch.randn(500, 1)
    noise = torch.tensor([0.1, 3.0]) * torch.randn(500, 2)
    model = BNN(nn.Linear(1, 2))
    guide = guides.AutoMeanField(model)
    SVI(model, guide, compile="graph").fit(x, x + noise, num_steps=2500, progress=False)
    found = guide.posterior().mean["likelihood.scale"]
    torch.testing.assert_close(found, noise.std(0), atol=0, rtol=4 / 1000**0.5)


def test_a_plain_loop_on_minibatches_ends_at_the_mean_field_optimum():
    model, (x, y) = TWO_WEIGHTS.model(num_data=3), TWO_WEIGHTS.data
    guide = guides.AutoMeanField(model)
    svi = SVI(model, guide, compile="graph")
    for rows in torch.randint(3, (5000, 2)):
        svi.step(x[rows], y[rows])
    # Adam's last rate of 0.0012 leaves a jitter of about 0.02.
    posterior, close = guide.posterior(), {"atol": 0.08, "rtol": 0}
    torch.testing.assert_close(posterior.mean["weight"][0], TWO_WEIGHTS.mean, **close)
    torch.testing.assert_close(posterior.stddev["weight"], torch.full((1, 2), 3**-0.5), **close)


def test_a_parameter_that_is_still_travelling_keeps_its_rate():
    def model():
        pyro.sample("y", dist.Normal(pyro.param("mean", torch.zeros(())), 1), obs=torch.tensor(85))

    SVI(model, lambda: None, compile="graph").fit(num_steps=6000, progress=False)
    assert pyro.param("mean") > 80  # falling rates alone reach 58


def test_only_the_scales_of_a_network_with_hidden_layers_start_slowly():
    def first_moves(net):
        model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian())
        guide, data = guides.AutoMeanField(model), regression_data()
        guide(*data)
        before = {name: value.clone() for name, value in guide.state_dict().items()}
        SVI(model, guide).step(*data)
        return {n: float((v - before[n]).abs().max()) for n, v in guide.state_dict().items()}

    deep = first_moves(models.MLP(3, 4, 1))
    assert deep["rho/0/weight"] == pytest.approx(0.003, rel=0.01)
    for move in deep["loc/0/weight"], deep["rho/likelihood/scale"]:
        assert move == pytest.approx(0.02, rel=0.01)
    assert first_moves(nn.Linear(3, 1))["rho/weight"] == pytest.approx(0.02, rel=0.01)


def test_a_wide_layer_that_starts_near_zero_still_moves():
    net = nn.Linear(1200, 1)
    nn.init.normal_(net.weight, std=1e-6)
    guide = guides.AutoMeanField(BNN(net))
    SVI(guide.model, guide).step(torch.randn(5, 1200), torch.randn(5))
    assert guide.median()["weight"].abs().median() == pytest.approx(0.15 / 60, rel=0.01)
