import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule
from pyro.ops.indexing import Vindex
from torch import nn

import pyrobnn
from pyrobnn import BNN, BayesianNet, Posterior, guides, kernels, likelihoods, priors
from tests.networks import NETWORKS, Tied
from tests.problems import mlp, regression_data, sites_of


def with_weights(net, weights):
    """The reference: an ordinary copy of the network, holding the weights."""
    twin = copy.deepcopy(net).eval()
    with torch.no_grad():
        for name, parameter in twin.named_parameters():
            parameter.copy_(weights[name])
    return twin


def run(net, x):
    if isinstance(x, dict):
        return net(**x)
    return net(*x) if isinstance(x, tuple) else net(x)


def random_weights(net, draws):
    return {name: 0.5 * torch.randn(draws, *p.shape) for name, p in net.named_parameters()}


@pytest.mark.parametrize("name", NETWORKS)
def test_many_draws_at_once_equal_the_plain_network_at_each(name):
    net, x = NETWORKS[name]()
    draws = random_weights(net, 3)
    expected = torch.stack(
        [run(with_weights(net, {k: v[i] for k, v in draws.items()}), x) for i in range(3)]
    )
    together = run(poutine.condition(BayesianNet(net).eval(), draws), x)
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=1e-4)
    model = BNN(net, likelihood=likelihoods.Gaussian(1.0))
    predicted = Posterior.from_samples(model, draws).predict(x).means
    torch.testing.assert_close(predicted, expected.squeeze(-1), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*batch normalisation")
@pytest.mark.parametrize("name", NETWORKS)
def test_the_potential_and_its_gradient_equal_the_plain_network(name):
    net, x = NETWORKS[name]()
    y, draws = torch.randn_like(run(copy.deepcopy(net), x)), random_weights(net, 2)
    model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian(1.0))
    potential = kernels.NUTS(model).potential_on((x, y), {})
    values, gradients = potential.value_and_gradient(potential.layout.flatten(draws))
    for chain in range(2):
        twin = with_weights(net, {k: v[chain] for k, v in draws.items()})
        terms = [run(twin, x) - y, *twin.parameters()]
        expected = -sum(dist.Normal(0.0, 1.0).log_prob(term).sum() for term in terms)
        slopes = torch.autograd.grad(expected, list(twin.parameters()))
        torch.testing.assert_close(values[chain], expected.detach(), atol=1e-3, rtol=1e-4)
        flat = torch.cat([slope.flatten() for slope in slopes])
        torch.testing.assert_close(gradients[chain], flat, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_svi_lowers_the_error_of_every_kind_of_network(name):
    net, x = NETWORKS[name]()
    y = torch.ones_like(run(copy.deepcopy(net), x)) * 2
    model = BNN(net, likelihood=likelihoods.Gaussian(0.1))
    guide = guides.AutoMeanField(model)
    svi = pyrobnn.SVI(model, guide, pyro.optim.Adam({"lr": 0.03}))
    before = pyrobnn.evaluation.rmse(guide.posterior(x, y).predict(x, num_samples=5), y)
    svi.fit(x, y, num_steps=120, progress=False)
    assert svi.route == "graph"
    assert pyrobnn.evaluation.rmse(guide.posterior().predict(x, num_samples=5), y) < before / 3


@given(draws=st.integers(1, 4), rows=st.integers(1, 4), width=st.integers(1, 4), pad=st.booleans())
def test_draws_of_weights_pair_with_draws_of_noise_at_any_sizes(draws, rows, width, pad):
    net, x = mlp(2, width, 1), torch.randn(rows, 2)
    samples = {**random_weights(net, draws), "likelihood.scale": torch.rand(draws) + 0.1}
    given_samples = {k: v.unsqueeze(1) if pad else v for k, v in samples.items()}
    trace = Predictive(BNN(net), given_samples, parallel=True).get_vectorized_trace(x)
    found = trace.nodes["y"]["fn"]
    assert found.batch_shape == (draws, rows)
    for i in range(draws):
        expected = with_weights(net, {k: v[i] for k, v in samples.items()})(x).squeeze(-1)
        torch.testing.assert_close(found.loc[i], expected.detach())
        assert (found.scale[i] == samples["likelihood.scale"][i]).all()


def test_a_vectorised_elbo_scores_each_particle_on_its_own_weights():
    net, (x, y) = mlp(3, 4, 1), regression_data(4)
    model = BNN(net, priors.Hierarchical(per_input=True))
    plate = pyro.plate("particles", 4, dim=-2)
    guide = guides.AutoMeanField(model, init_scale=0.5)
    guide(x, y)
    draws = plate(guide)(x, y)
    assert draws["0.weight"].shape == (4, 1, 4, 3)
    together = poutine.trace(poutine.condition(plate(model), draws)).get_trace(x, y).log_prob_sum()
    apart = [
        poutine.trace(poutine.condition(model, {k: v[i, 0] for k, v in draws.items()}))
        .get_trace(x, y)
        .log_prob_sum()
        for i in range(4)
    ]
    torch.testing.assert_close(together, sum(apart))
    for stock in (guide, AutoNormal(model)):
        assert Trace_ELBO(4, vectorize_particles=True).loss(model, stock, x, y) < torch.inf


def test_nested_containers_give_one_site_for_each_distinct_parameter():
    net = Tied()
    before = copy.deepcopy(net.state_dict())
    model = BNN(net, {"blocks.second.0.weight": priors.Laplace(0.3)}, likelihoods.Gaussian(1.0))
    x, y = torch.randn(5, 3), torch.randn(5, 3)
    found = sites_of(model, x, y)
    assert list(found) == [*dict(net.named_parameters()), "y"]
    assert isinstance(found["blocks.first.0.weight"]["fn"].base_dist, dist.Laplace)
    pyrobnn.SVI(model, guides.AutoMeanField(model)).step(x, y)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)
    assert all(p.requires_grad and p.grad is None for p in net.parameters())


def partly_bayesian():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    net[0].bias.requires_grad_(False)
    return BNN(net, only=["3.*"])


def test_the_summary_gives_shape_role_and_prior():
    summary = partly_bayesian().summary()
    assert [tuple(row) for row in summary] == [
        ("0.weight", (4, 3), "learned", ""),
        ("0.bias", (4,), "frozen", ""),
        ("1.weight", (4,), "learned", ""),
        ("1.bias", (4,), "learned", ""),
        ("3.weight", (1, 4), "random", "Normal()"),
        ("3.bias", (1,), "random", "Normal()"),
        ("likelihood.scale", (), "random", "HalfNormal()"),
    ]
    assert str(summary).endswith("6 random, 20 learned, 4 frozen")


@pytest.mark.parametrize("runner", [pyrobnn.SVI, pyro.infer.SVI])
def test_svi_moves_learned_parameters_only(runner):
    model, (x, y) = partly_bayesian(), regression_data()
    before = copy.deepcopy(dict(model.net.module.named_parameters()))
    runner(model, guides.AutoMeanField(model), pyro.optim.Adam({}), pyrobnn.ELBO()).step(x, y)
    after = model.net.module.named_parameters()
    assert [n for n, p in after if not p.equal(before[n])] == ["0.weight", "1.weight", "1.bias"]


def test_mcmc_names_the_parameters_that_it_holds_fixed():
    model, (x, y) = partly_bayesian(), regression_data()
    pyrobnn.SVI(model, guides.AutoMeanField(model)).step(x, y)
    with pytest.warns(pyrobnn.PyrobnnWarning, match="Held fixed: 0.weight, 1.weight, 1.bias"):
        pyrobnn.MCMC(kernels.NUTS(model, max_tree_depth=2), 2, progress=False).run(x, y)


def test_prediction_leaves_running_statistics_alone_and_rows_independent():
    model, (x, y) = partly_bayesian(), regression_data()
    guide = guides.AutoMeanField(model)
    pyrobnn.SVI(model, guide).fit(x, y, num_steps=5, progress=False)
    before, posterior = copy.deepcopy(model.state_dict()), guide.posterior()
    alone, among = (posterior.predict(rows, seed=1).mean for rows in (x[:1], 5 * x))
    torch.testing.assert_close(alone, posterior.predict(x, seed=1).mean[:1])
    assert not among[:1].allclose(alone)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(layer.training for layer in model.modules())


def test_parameters_without_gradient_stay_frozen_unless_named():
    net = mlp(2, 2, 1)
    net[0].requires_grad_(False)
    assert [row.role for row in BayesianNet(net).summary()] == ["frozen"] * 2 + ["random"] * 2
    assert {row.role for row in BayesianNet(net, only="*").summary()} == {"random"}
    with pytest.raises(ValueError, match="only="):
        BayesianNet(net.requires_grad_(False))


def test_a_hand_written_program_with_two_networks_vectorises():
    f, g = BayesianNet(mlp(3, 4, 1), name="f"), BayesianNet(nn.Linear(3, 1), name="g")

    def model(x, group, y=None):
        offset = pyro.sample("offset", dist.Normal(0, 1).expand([8]).to_event(1))
        rate = (f(x).squeeze(-1) + g(x).squeeze(-1) + Vindex(offset)[..., group]).tanh().exp()
        with pyro.plate("data", len(x)):
            return pyro.sample("y", dist.Poisson(rate), obs=y)

    x, group = torch.randn(4, 3), torch.randint(8, (4,))
    assert {"f.0.weight", "g.bias", "offset"} < sites_of(model, x, group).keys()
    trace = Predictive(model, num_samples=4, parallel=True).get_vectorized_trace(x, group)
    draws = {name: trace.nodes[name]["value"] for name in sites_of(model, x, group) if name != "y"}
    prediction = Posterior.from_samples(model, draws).predict(x, group)
    torch.testing.assert_close(prediction.means, trace.nodes["y"]["fn"].rate)


def test_one_draw_can_be_applied_twice():
    f, x = BayesianNet(nn.Linear(2, 1)), torch.randn(3, 2)
    with poutine.trace() as tracer:
        function = f.draw()
        first, second = function(x), function(2 * x)
    bias = tracer.trace.nodes["bias"]["value"]
    torch.testing.assert_close(second - bias, 2 * (first - bias))


def test_misuse_is_named():
    f = BayesianNet(nn.Linear(2, 1))
    with pytest.raises(ValueError, match="before you enter the plate"), pyro.plate("data", 3):
        f(torch.randn(3, 2))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        BayesianNet(lambda x: x)
    with pytest.raises(TypeError, match="PyroModule"):
        BayesianNet(PyroModule[nn.Linear](2, 1))
    broken = nn.Linear(2, 1)
    broken.bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="'bias' holds NaN"):
        BayesianNet(broken)


def test_a_network_that_a_copy_cannot_follow_is_refused():
    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.apply_layer = nn.Linear(3, 1), lambda x: self.layer(x)

        def forward(self, x):
            return self.apply_layer(x)

    with pytest.raises(ValueError, match="variable `self`"):
        BayesianNet(Closed())


def test_calling_a_network_twice_points_to_draw():
    f, x = BayesianNet(nn.Linear(2, 1)), torch.randn(3, 2)
    with pytest.raises(RuntimeError, match=r"f\.draw\(\)"):
        poutine.trace(lambda: f(x) + f(x))()
