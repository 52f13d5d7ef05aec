import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyrobnn import BayesianNet
from pyrobnn.core.calls import Call
from pyrobnn.curvature import layers
from pyrobnn.curvature.taps import Taps, tapped_run


def tapped(net, x):
    """Each layer's inputs and output gradients, under the loss Σ f² / 2."""
    f, values = BayesianNet(net), {n: p.detach() for n, p in net.named_parameters()}

    def model(x):
        pyro.sample("y", dist.Normal(f(x), 1.0).to_event(2), obs=torch.zeros(len(x), 1))

    taps = Taps(values, values)
    site = tapped_run(model, Call((x,), {}, ("x",)), taps)["y"]
    found = taps.gradients(-site["fn"].log_prob(site["value"]))
    return {tap.names: (tap.inputs(), tap.by_position(g)) for tap, g in found.items()}


@pytest.mark.parametrize(
    ("first", "shape"),
    [
        (lambda: nn.Linear(3, 4), (3,)),
        (lambda: nn.Linear(3, 2, bias=False), (2, 3)),
        (lambda: nn.Conv1d(2, 2, 2, padding=1, padding_mode="reflect", stride=2), (2, 3)),
        (lambda: nn.Conv2d(2, 2, (2, 1), dilation=2), (2, 4, 1)),
    ],
)
def test_per_example_gradients_are_those_of_one_row_at_a_time(first, shape):
    net = nn.Sequential(first(), nn.ELU(inplace=True), nn.Flatten(), nn.Linear(4, 1))
    x = torch.randn(5, *shape)
    found = tapped(net, x)
    assert len(found) == 2
    for names, statistics in found.items():
        parameters = [net.get_parameter(name) for name in names]
        rows = [torch.autograd.grad(net(row[None]).square().sum() / 2, parameters) for row in x]
        expected = torch.stack([torch.cat([g.reshape(len(g), -1) for g in r], 1) for r in rows])
        torch.testing.assert_close(layers.per_example_gradients(*statistics), expected)
        torch.testing.assert_close(layers.summed_squares(*statistics), expected.square().sum(0))


def test_the_kronecker_factors_of_one_row_are_its_exact_outer_product():
    inputs, gradients = torch.randn(1, 1, 3), torch.randn(1, 1, 2)
    a, s = layers.kronecker_factors(inputs, gradients)
    flat = layers.per_example_gradients(inputs, gradients).flatten()
    torch.testing.assert_close(torch.kron(s, a), flat.outer(flat))


def test_a_convolution_sums_its_patches_and_averages_its_gradients():
    net = nn.Sequential(nn.Conv2d(1, 2, 2, bias=False), nn.Flatten(), nn.Linear(8, 1))
    x = torch.randn(4, 1, 3, 3)
    a, s = layers.kronecker_factors(*tapped(net, x)["0.weight",])
    patches, slopes = F.unfold(x, 2), (net(x) * net[2].weight).reshape(4, 2, 4).detach()
    torch.testing.assert_close(a, (patches @ patches.mT).mean(0))
    torch.testing.assert_close(s, (slopes @ slopes.mT).mean(0) / 4)
