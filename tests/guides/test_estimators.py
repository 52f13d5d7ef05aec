import itertools

import pytest
import torch
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import BNN, BayesianNet
from pyrobnn.guides import AutoMeanField
from tests.networks import Recurrent, Tied
from tests.problems import assert_mean

SCALE = 0.3
LAYERS = {
    "dense": lambda: (nn.Linear(3, 2), (3,)),
    "no bias": lambda: (nn.Linear(3, 2, bias=False), (3,)),
    "sequence": lambda: (nn.Linear(3, 2), (2, 3)),
    "conv1d": lambda: (nn.Conv1d(2, 2, 2, padding=1, padding_mode="circular"), (2, 3)),
    "grouped, strided, dilated": lambda: (
        nn.Conv2d(4, 2, 2, stride=2, dilation=2, groups=2),
        (4, 5, 3),
    ),
    "conv3d": lambda: (nn.Conv3d(1, 2, 2), (1, 2, 2, 3)),
}


def outputs(net, guide, x):
    return poutine.replay(net, poutine.trace(guide).get_trace(x))(x)


def exact_moments(layer, row, random):
    """The layer is linear in its parameters, so its Jacobian gives the covariance."""
    weights = {name: value for name, value in layer.named_parameters() if name in random}
    jacobians = torch.func.jacrev(lambda w: torch.func.functional_call(layer, w, row).flatten())(
        weights
    )
    jacobian = torch.cat([block.flatten(1) for block in jacobians.values()], 1).detach()
    return layer(row).detach().flatten(), SCALE**2 * jacobian @ jacobian.T


@pytest.mark.parametrize("estimator", ["local", "flipout"])
@pytest.mark.parametrize("only", [["*"], ["weight"]], ids=["random bias", "learned bias"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_row_has_the_moments_of_weight_sampling_and_noise_of_its_own(estimator, only, name):
    layer, shape = LAYERS[name]()
    net, row = BayesianNet(layer, only=only), torch.randn(1, *shape)
    guide = AutoMeanField(net, estimator, init_scale=SCALE)
    mean, covariance = exact_moments(layer, row, net.priors)
    with torch.no_grad():
        draws = torch.stack([outputs(net, guide, row.expand(20, *shape)) for _ in range(250)])
    centred = draws.flatten(2) - mean
    assert_mean(centred.mean(1), 0.0)
    assert_mean(centred.square().mean(1), covariance.diagonal())
    assert_mean((centred[:, ::2] * centred[:, 1::2]).mean(1), 0.0)
    if estimator == "flipout":  # it also keeps the correlation between positions
        assert_mean(centred[..., 0].mul(centred[..., 1]).mean(1), covariance[0, 1])


def test_a_flipout_row_is_the_layer_at_a_sign_flipped_perturbation():
    layer, x = nn.Linear(2, 2, bias=False), torch.randn(16, 2)
    net = BayesianNet(layer)
    trace = poutine.trace(AutoMeanField(net, "flipout", init_scale=1.0)).get_trace(x)
    shift = trace.nodes["weight"]["value"] - layer.weight
    signs = [torch.tensor(pair) for pair in itertools.product([1.0, -1.0], repeat=2)]
    options = torch.stack([x @ (layer.weight + shift * r.outer(s)).T for r in signs for s in signs])
    distances = (options - poutine.replay(net, trace)(x)).norm(dim=-1)
    assert distances.min(0).values.max() < 1e-5
    assert len(set(distances.argmin(0).tolist())) > 3


@pytest.mark.parametrize("estimator", ["local", "flipout"])
def test_a_row_of_zeros_has_finite_gradients(estimator):
    model = BNN(nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU(), nn.Linear(3, 1, bias=False)))
    guide = AutoMeanField(model, estimator)
    pyrobnn.ELBO().differentiable_loss(model, guide, torch.zeros(2, 2), torch.ones(2)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in guide.parameters())


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(1, 3))

    def forward(self, x):
        return x @ self.w.T


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x))


@pytest.mark.parametrize("estimator", ["local", "flipout"])
@pytest.mark.parametrize(
    ("make", "shape", "named"),
    [
        (ByHand, (4, 3), "w:"),
        (lambda: Twice(3, 3), (4, 3), "weight:"),
        (Tied, (4, 3), "blocks.first.0.weight:"),
        (lambda: Recurrent(nn.GRU).cell, (4, 5, 2), "weight_ih_l0, weight_hh_l0:"),
    ],
)
def test_a_weight_that_the_rule_cannot_serve_is_named_and_sampled(estimator, make, shape, named):
    net, x = BayesianNet(make()), torch.randn(shape)
    trace = poutine.trace(AutoMeanField(net, estimator, init_scale=1.0)).get_trace(x)
    with pytest.warns(pyrobnn.PyrobnnWarning, match=f"cannot reach {named}"):
        found = poutine.replay(net, trace)(x)
    values = {name: trace.nodes[name]["value"] for name in net.priors}
    torch.testing.assert_close(found, poutine.condition(net, values)(x))


def test_local_noise_lowers_the_variance_of_the_gradient():
    model, x = (
        BNN(nn.Linear(5, 1), likelihood=pyrobnn.likelihoods.Gaussian(1.0)),
        torch.randn(200, 5),
    )
    y, spreads = model.net.module(x).detach(), {}
    for estimator in ("weights", "local", "flipout"):
        guide, gradients = AutoMeanField(model, estimator, init_scale=1.0), []
        for _ in range(40):
            loss = pyrobnn.ELBO().differentiable_loss(model, guide, x, y)
            gradients.append(torch.autograd.grad(loss, guide.stored_parameter("loc.weight"))[0])
        spreads[estimator] = torch.stack(gradients).var(0).mean()
    # In theory the ratio is about rows / (features + 1), or 33.
    assert spreads["weights"] > 10 * max(spreads["local"], spreads["flipout"])


def test_prediction_uses_whole_functions_whatever_the_estimator():
    model = BNN(nn.Linear(1, 1, bias=False))
    posterior = AutoMeanField(model, "local", init_scale=1.0).posterior(
        torch.ones(2, 1), torch.ones(2)
    )
    means = posterior.predict(torch.tensor([[1.0], [2.0]])).means
    torch.testing.assert_close(2 * means[:, 0], means[:, 1])
