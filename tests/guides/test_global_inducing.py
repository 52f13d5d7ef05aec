import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from torch import nn

from pyrobnn import BNN, ELBO, SVI, BayesianNet, PyrobnnWarning, likelihoods, models, priors
from pyrobnn.core.randomness import seeded
from pyrobnn.distributions.regression import draw_all_units, draw_each_unit
from pyrobnn.guides import AutoGlobalInducing, AutoMixture, layer_regression
from tests.guides.catalogue import shaken
from tests.problems import TWO_WEIGHTS, assert_mean, assert_moments

sizes = st.integers(1, 4)


def conditioned(rows, targets, precisions, scale):
    precision = torch.diag(scale**-2) + rows.T @ (precisions[:, None] * rows)
    mean = precision.inverse() @ rows.T @ (precisions * targets)
    return dist.MultivariateNormal(mean, precision_matrix=precision)


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@given(sizes, sizes, sizes, sizes)
def test_a_precision_for_each_unit_gives_bayesian_regressions(points, positions, inputs, units):
    rows, targets = random(points, positions, inputs), random(points, positions, units)
    log_precision, log_scale = random(units, points), random(units, inputs)
    draw, log_density = draw_each_unit(rows, targets, log_precision, log_scale)
    expected = sum(
        conditioned(
            rows.flatten(0, 1),
            targets[..., j].flatten(),
            log_precision[j].exp().repeat_interleave(positions),
            log_scale[j].exp(),
        ).log_prob(draw[j])
        for j in range(units)
    )
    torch.testing.assert_close(log_density, expected)


@pytest.mark.parametrize("points", [2, 5])
def test_shared_precisions_give_bayesian_regressions(points):
    given = random(points, 3), random(points, 2), random(points), random(2), random(3)
    rows, targets, log_precision, outputs, inputs = given
    draws, densities = torch.vmap(lambda _: draw_all_units(*given), randomness="different")(
        torch.zeros(4000)
    )
    exact = [
        conditioned(rows, targets[:, j], (log_precision - 2 * c).exp(), (inputs + c).exp())
        for j, c in enumerate(outputs)
    ]
    torch.testing.assert_close(densities, sum(q.log_prob(draws[:, j]) for j, q in enumerate(exact)))
    assert_moments(draws[:, 1], exact[1].mean, exact[1].covariance_matrix)


def log_evidence(rows, y, noise=1.0):
    covariance = rows @ rows.T + noise**2 * torch.eye(len(y))
    return float(dist.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y))


@pytest.mark.parametrize("is_convolution", [False, True])
def test_the_data_as_pseudo_data_give_the_evidence_at_every_draw(is_convolution):
    net = nn.Conv1d(2, 1, 3, stride=2, padding=1) if is_convolution else nn.Linear(2, 1)
    x = random(6, 2, 5) if is_convolution else random(6, 2)
    y = random(*net.double()(x).shape)
    model = BNN(net, priors.Normal(1.0), likelihoods.Gaussian(0.5))
    guide = AutoGlobalInducing(model, 6, init_scale=1.0)
    guide(x, y)
    with torch.no_grad():
        for name in ("loc.weight", "loc.bias"):
            guide.stored_parameter(name).zero_()
        guide.stored_parameter("offsets.weight").copy_(y.reshape(6, -1, 1))
        guide.stored_parameter("log_precision.weight").fill_(math.log(4))
    jacobian = torch.func.jacrev(lambda p: torch.func.functional_call(net, p, x).flatten())
    rows = torch.cat([v.flatten(1) for v in jacobian(dict(net.named_parameters())).values()], 1)
    for loss in (ELBO(), pyro.infer.Trace_ELBO()):
        for _ in range(3):
            assert -loss.loss(model, guide, x, y) == pytest.approx(
                log_evidence(rows, y.flatten(), 0.5)
            )


@pytest.mark.slow
def test_at_its_defaults_it_finds_a_correlated_linear_posterior():
    model = TWO_WEIGHTS.model()
    guide = AutoGlobalInducing(model)
    history = SVI(model, guide, compile="graph").fit(*TWO_WEIGHTS.data, progress=False)
    losses = torch.tensor(history.losses[-500:])
    evidence = log_evidence(*TWO_WEIGHTS.data)
    assert_mean(losses, -evidence, slack=0.01)  # mean-field stays 0.059 above it
    draws = guide.posterior().sample(1000)["weight"][:, 0]
    assert_moments(draws, TWO_WEIGHTS.mean, TWO_WEIGHTS.covariance)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("prior", [priors.Normal(), priors.StudentT(5), priors.NormalGamma(9, 9)])
def test_a_deep_guide_is_a_density_so_its_loss_is_a_bound(prior, is_shared, monkeypatch):
    """E_q[r / q] = 1 for any density r that q covers: here, a narrow Gaussian at its centre."""
    monkeypatch.setattr(layer_regression, "_MOST_OPERATIONS", 0 if is_shared else math.inf)
    net = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1, bias=False))
    model, x, y = BNN(net, prior, likelihoods.Gaussian(1.0)), torch.randn(5, 1), torch.randn(5)
    guide = shaken(AutoGlobalInducing(model, 2), x, y, by=0.1)
    assert set(guide.structure.values()) == {"shared" if is_shared else "per unit"}
    with torch.no_grad(), pyro.plate("draws", 4000, dim=-1):
        trace = poutine.trace(guide).get_trace(x, y)
    log_q = trace.nodes["0.weight_log_density"]["fn"].log_factor
    weights = torch.cat([trace.nodes[n]["value"].flatten(1) for n in model.net.random_sites], 1)
    inner = dist.MultivariateNormal(weights.mean(0), 0.5 * weights.T.cov())
    assert_mean((inner.log_prob(weights) - log_q).exp(), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [priors.Horseshoe(), priors.Cauchy(), priors.MatrixNormal()])
def test_heavy_tailed_and_hierarchical_priors_give_a_sound_fit(prior):
    x = torch.randn(100, 2)
    y = x[:, 0] + 0.2 * torch.randn(100)
    model = BNN(nn.Linear(2, 1), prior, likelihoods.Gaussian(0.2))
    guide = AutoGlobalInducing(model, 8)
    SVI(model, guide, compile="graph").fit(x, y, num_steps=800, progress=False)
    draws = guide.posterior().sample(1000)["weight"][:, 0, 0]
    # The data outweigh these priors, so least squares is the answer.
    rows = torch.cat([x, torch.ones(100, 1)], 1)
    covariance = 0.2**2 * (rows.T @ rows).inverse()
    error = covariance[0, 0].sqrt()
    assert (draws.mean() - (covariance @ rows.T @ y)[0] / 0.2**2).abs() < 2 * error
    assert 0.5 < draws.std() / error < 2


def test_wide_layers_share_their_precisions():
    guide = AutoGlobalInducing(BNN(models.MLP(8, [100, 50], 1)))
    guide(torch.randn(10, 8), torch.randn(10))
    assert guide.structure == {"0.weight": "per unit", "2.weight": "shared", "4.weight": "per unit"}


def test_what_it_cannot_reach_is_named():
    x, y = torch.randn(6, 2, 3), torch.randn(6)
    net = nn.Sequential(nn.Conv1d(2, 2, 3, groups=2), nn.Flatten(), nn.Linear(2, 1))
    with pytest.warns(PyrobnnWarning, match="cannot reach 0.weight"):
        AutoGlobalInducing(BNN(net))(x, y)
    with pytest.raises(ValueError, match="no dense or convolutional layer"):
        AutoGlobalInducing(BNN(net[:2]))(x, torch.randn(6, 2))
    with pytest.raises(ValueError, match="num_inducing"):
        AutoGlobalInducing(BNN(net), 0)


@pytest.mark.parametrize("kind", [AutoGlobalInducing, partial(AutoMixture, size=2)])
@pytest.mark.parametrize("stepper", [partial(SVI, compile="graph"), pyro.infer.SVI])
def test_pseudo_inputs_may_go_wherever_later_rows_are(kind, stepper):
    x = torch.linspace(-2, 2, 8)[:, None]
    model = BNN(nn.Linear(1, 1), num_data=8)
    guide = kind(model)
    svi = stepper(model, guide, pyro.optim.Adam({}), ELBO())
    for rows in [[0]] * 11 + [[7]]:
        svi.step(x[rows], x[rows])
    assert (guide.stored_parameter("input_range.x")[..., 0] == torch.tensor([-2, 2])).all()
    assert guide.stored_parameter("pseudo_inputs.x").std() > 0.01


def test_indices_held_as_real_numbers_and_missing_inputs_survive_reloading():
    table, f = torch.randn(4, 1), BayesianNet(nn.Linear(2, 1))

    def model(index, x, y=None):
        mean = f(torch.cat([table[index.long()], torch.where(x.isnan(), 0, x)], 1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean[:, 0], 1), obs=y)

    data = torch.arange(4.0), torch.tensor([[1.0], [math.nan], [2], [0]]), torch.randn(4)
    first, second = AutoGlobalInducing(model, 3), AutoGlobalInducing(model, 3)
    SVI(model, first).fit(*data, num_steps=3, progress=False)
    second.load_state_dict(first.state_dict())
    second(*(part.flip(0) for part in data))
    with seeded(0):
        expected = ELBO().loss(model, first, *data)
    with seeded(0):
        assert ELBO().loss(model, second, *data) == expected
