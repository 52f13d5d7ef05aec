import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, likelihoods, priors
from pyrobnn.guides import AutoMatrixNormal
from tests.guides.catalogue import shaken, training_outputs
from tests.guides.test_estimators import LAYERS
from tests.problems import TWO_WEIGHTS, assert_mean, assert_same_mean, settled

FORMS = ["diagonal", "low_rank", "full"]


def layer_of(guide):
    return guide._parts[0].layer(guide.stored_parameter)


def covariance_of(guide):
    layer = layer_of(guide)
    return torch.kron(layer.outputs.dense(), layer.inputs.dense())


@pytest.mark.parametrize(
    ("form", "estimator", "temperature"),
    [("full", "weights", 1.0), ("full", "local", 0.5), ("low_rank", "local", 1.0)],
)
def test_the_exact_posterior_of_a_weight_and_its_bias_is_found_in_batches(
    form, estimator, temperature
):
    x, y = torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([1.0, 2.0, 2.0])
    design = torch.cat([x, torch.ones(3, 1)], 1)
    covariance = (design.T @ design + torch.eye(2)).inverse()
    model = BNN(nn.Linear(1, 1), priors.Normal(1.0), likelihoods.Gaussian(1.0), num_data=3)
    guide = AutoMatrixNormal(model, form, estimator=estimator, init_scale=0.3)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), ELBO(temperature=temperature))

    def step():
        rows = torch.randperm(3)[:2]
        svi.step(x[rows], y[rows])

    def read():
        return torch.cat([layer_of(guide).matrix.flatten(), covariance_of(guide).flatten()])

    expected = torch.cat([covariance @ design.T @ y, temperature * covariance.flatten()])
    # Adam's constant rate leaves a bias of its own order.
    assert_mean(settled(step, read, 3000), expected, chained=True, slack=0.01)


def test_at_the_exact_posterior_the_loss_is_minus_the_log_evidence():
    model, data = TWO_WEIGHTS.model(), TWO_WEIGHTS.data
    guide, root = AutoMatrixNormal(model, "full"), torch.linalg.cholesky(TWO_WEIGHTS.covariance)
    guide.load_state_dict(
        {
            "loc/weight": TWO_WEIGHTS.mean[None],
            "output_rho/weight": torch.zeros(1),
            "input_rho/weight": root.diagonal().log(),
            "input_factor/weight": math.sqrt(2) * root / root.diagonal()[:, None],
        }
    )
    assert pyro.infer.Trace_ELBO().loss(model, guide, *data) == pytest.approx(4.609036, abs=1e-5)
    losses = torch.tensor([ELBO(num_particles=200).loss(model, guide, *data) for _ in range(20)])
    assert_mean(losses, 4.609036)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["dense", "no bias", "conv1d", "conv3d"])
def test_local_noise_has_the_covariance_of_weight_sampling_at_each_position(form, name):
    layer, shape = LAYERS[name]()
    net, row = BayesianNet(layer), torch.randn(1, *shape)
    guide = shaken(AutoMatrixNormal(net, form, estimator="local"), row)
    local = training_outputs(net, guide, row.expand(4000, *shape), 1)[0]
    draws = guide.posterior().sample(4000)
    whole = torch.vmap(lambda w: torch.func.functional_call(layer, w, row)[0])(draws)

    def statistics(outputs):
        centred = outputs - whole.mean(0)
        return torch.cat([outputs, centred.square(), centred[:, :1] * centred[:, 1:]], 1)

    assert_same_mean(statistics(local), statistics(whole))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loss", [ELBO, TraceMeanField_ELBO])
def test_the_kl_under_gamma_precisions_is_the_closed_form(form, loss):
    net, x = BayesianNet(nn.Linear(3, 2, bias=False), priors.MatrixNormal(2, 3)), torch.ones(1, 3)
    guide = shaken(AutoMatrixNormal(net, form), x)
    precisions = [
        dist.LogNormal(guide.stored_parameter(f"loc.{n}"), guide.stored_parameter(f"rho.{n}").exp())
        for n in ("weight_row_precision", "weight_column_precision")
    ]
    covariance = covariance_of(guide)
    size = covariance.trace() + layer_of(guide).weight.square().sum()
    logs = precisions[0].loc + precisions[1].loc
    expected = precisions[0].mean * precisions[1].mean * size - 6 * (1 + logs) - covariance.logdet()
    grid = torch.linspace(1e-4, 20, 200_000)
    for q in precisions:
        gaps = q.log_prob(grid) - dist.Gamma(2.0, 3.0).log_prob(grid)
        expected = expected + 2 * torch.trapezoid(q.log_prob(grid).exp() * gaps, grid)
    for _ in range(3):
        assert loss().loss(net, guide, x) == pytest.approx(expected.item() / 2, rel=1e-4)


def test_the_matrices_of_a_pyro_module_are_correlated_too():
    layer = PyroModule[nn.Linear](2, 3)
    layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
    layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    guide = shaken(AutoMatrixNormal(layer, "full"), torch.ones(1, 2))
    trace = poutine.trace(guide).get_trace(torch.ones(1, 2))
    joint = dist.MultivariateNormal(layer_of(guide).matrix.flatten(), covariance_of(guide))
    value = layer_of(guide).join(trace.nodes["weight"]["value"], trace.nodes["bias"]["value"])
    torch.testing.assert_close(trace.log_prob_sum(), joint.log_prob(value.flatten()))


class BiasByHand(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight) + self.bias


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Conv1d(4, 2, 2, groups=2), (3, 4, 2)), (BiasByHand(2, 2), (3, 2))]
)
def test_a_layer_that_the_local_rule_cannot_serve_is_named_and_sampled_whole(layer, shape):
    net, x = BayesianNet(layer), torch.randn(shape)
    trace = poutine.trace(shaken(AutoMatrixNormal(net, "full", estimator="local"), x)).get_trace(x)
    with pytest.warns(pyrobnn.PyrobnnWarning, match="cannot reach weight:"):
        found = poutine.replay(net, trace)(x)
    values = {name: trace.nodes[name]["value"] for name in net.priors}
    torch.testing.assert_close(found, poutine.condition(net, values)(x))


def test_bad_settings_are_named():
    model = TWO_WEIGHTS.model()
    with pytest.raises(ValueError, match="covariance must be one of"):
        AutoMatrixNormal(model, "kronecker")
    with pytest.raises(ValueError, match="rank= belongs to covariance='low_rank'"):
        AutoMatrixNormal(model, "full", rank=2)
    with pytest.raises(ValueError, match=r"no weight matrix among \['z'\]"):
        AutoMatrixNormal(lambda: pyro.sample("z", dist.Normal(0.0, 1.0)))()
