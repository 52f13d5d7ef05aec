import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from torch import nn

from pyrobnn import BNN, BayesianNet, Ensemble, Repulsion, likelihoods, priors
from pyrobnn.ensembles import function_space
from tests.problems import TEN_WEIGHTS, TWO_WEIGHTS, mlp, regression_data

QUIET = {"progress": False}
SETTLE = {"num_steps": 600, "learning_rate": 0.05, **QUIET}


def kernel_of(points, bandwidth=None):
    if bandwidth is None:
        bandwidth = np.median(torch.pdist(points).square()) / math.log(len(points) + 1)
    return lambda a, b: (-(a - b).square().sum(-1) / bandwidth).exp()


def brute_force_score(method, points, at=None, bandwidth=None):
    """From the definitions, with autograd and an eigendecomposition."""
    kernel, count = kernel_of(points, bandwidth), len(points)
    matrix = kernel(points[:, None], points)
    slopes = torch.stack([torch.func.grad(lambda a: kernel(a, points).sum())(p) for p in points])
    ridged = matrix + 0.01 * torch.eye(count).double()
    if method == "kde":
        return torch.stack(
            [torch.func.grad(lambda a: kernel(a, points).sum().log())(p) for p in points]
        )
    if method == "sge":
        return torch.linalg.solve(ridged, slopes)
    values, vectors = torch.linalg.eigh(ridged)

    def eigenfunctions(x):
        return math.sqrt(count) / values * (kernel(x, points) @ vectors)

    mean_slope = torch.stack([torch.func.jacrev(eigenfunctions)(p) for p in points]).mean(0)
    return -torch.stack([eigenfunctions(p) for p in (points if at is None else at)]) @ mean_slope


@given(st.sampled_from(["kde", "sge", "ssge"]), st.integers(2, 7), st.integers(1, 4), st.booleans())
def test_score_estimators_equal_their_definitions(method, count, size, is_fixed):
    points, bandwidth = 3 + torch.randn(count, size).double(), 1.5 if is_fixed else None
    found = Repulsion(method, bandwidth=bandwidth).score(points)
    torch.testing.assert_close(found, brute_force_score(method, points, bandwidth=bandwidth))


def test_the_priors_score_points_to_its_centre():
    draws, places = torch.randn(300, 2).double(), 0.7 * torch.randn(200, 2).double()
    found = Repulsion().prior_score(draws[:9], places)
    torch.testing.assert_close(found, brute_force_score("ssge", draws[:9], places))
    estimate = Repulsion(ridge=1.0).prior_score(draws, places)
    assert -(estimate * places).sum() / places.square().sum() == pytest.approx(1, abs=0.25)


def standard_normal():
    pyro.sample("z", dist.Normal(0.0, 1.0))


def balance(method):
    """Where the score estimate of the pair ±a cancels the density's own."""

    def excess(a):
        points = torch.tensor([[a], [-a]]).double()
        return a + brute_force_score(method, points, bandwidth=1.0)[0].item()

    return optimize.brentq(excess, 0.2, 2)


@pytest.mark.parametrize(
    ("method", "place"),
    [
        ("svgd", math.sqrt(math.log(5)) / 2),
        ("kde", math.sqrt(math.log(3)) / 2),
        ("sge", balance("sge")),
        ("ssge", balance("ssge")),
    ],
)
def test_two_particles_settle_where_the_forces_cancel(method, place):
    repulsion = Repulsion(method, bandwidth=1.0)
    ensemble = Ensemble(standard_normal, 2, repulsion=repulsion, init={"z": [-1.0, 0.5]})
    assert ensemble.fit(**SETTLE).sample(2)["z"].tolist() == pytest.approx(
        [-place, place], abs=1e-3
    )


@pytest.mark.parametrize("repulsion", ["svgd", "kde", "sge", "ssge"])
def test_one_particle_finds_the_mode(repulsion):
    posterior = Ensemble(TWO_WEIGHTS.model(), 1, repulsion=repulsion).fit(
        *TWO_WEIGHTS.data, **SETTLE
    )
    torch.testing.assert_close(posterior.mean["weight"][0], TWO_WEIGHTS.mean, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repulsion", "batch_size"),
    [("svgd", None), ("svgd", 2), ("sge", None), ("ssge", None), ("kde", None)],
)
def test_many_particles_are_as_close_to_the_posterior_as_independent_draws(repulsion, batch_size):
    count, covariance = 150, TWO_WEIGHTS.covariance
    ensemble = Ensemble(TWO_WEIGHTS.model(), count, repulsion=repulsion, init="prior")
    posterior = ensemble.fit(*TWO_WEIGHTS.data, batch_size=batch_size, **SETTLE)
    points, variance = posterior.sample(count)["weight"][:, 0], covariance[0, 0]
    assert (points.mean(0) - TWO_WEIGHTS.mean).abs().max() < (variance / count).sqrt()
    if repulsion == "kde":  # there the members' density estimate is the posterior, kernel and all
        bandwidth = torch.pdist(points).square().median() / math.log(count + 1)
        covariance = covariance - bandwidth / 2 * torch.eye(2)
    assert (points.T.cov() - covariance).abs().max() < variance * math.sqrt(2 / count)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["svgd", "kde", "sge", "ssge", "function_kde", "function_sge", "function_ssge"]
)
def test_twenty_members_keep_the_share_of_the_variance_that_the_manual_gives(kind):
    ensemble = Ensemble(TEN_WEIGHTS.model(), 20, repulsion=kind, compile="graph")
    assert 0.1 < TEN_WEIGHTS.share_of_variance(ensemble.fit(*TEN_WEIGHTS.data, **QUIET)) < 0.3


@pytest.mark.parametrize("method", ["kde", "sge", "ssge"])
def test_the_function_space_direction_is_the_pulled_back_score(method, monkeypatch):
    net, (x, y) = mlp(3, 4, 1).double(), (part.double() for part in regression_data(6))
    model, prior = BNN(net), []
    draw = function_space._prior_positions
    monkeypatch.setattr(
        function_space, "_prior_positions", lambda *a: prior.append(draw(*a)) or prior[-1]
    )
    ensemble = Ensemble(model, 4, repulsion=Repulsion(method, "function", num_prior_draws=20))
    ensemble.fit(x, y, num_steps=0, batch_size=3, **QUIET)
    descent, rows = ensemble._training, torch.tensor([4, 0, 2])
    found = descent.gradient(descent.state.position, (), (rows,))[1]

    def function(position):
        weights = descent.members.layout.split(position)
        weights.pop("likelihood.scale")
        return torch.func.functional_call(net, weights, x[rows])[:, 0]

    outputs, from_prior = (torch.vmap(function)(p) for p in (descent.state.position, prior[0]))
    scale, residuals = descent.state.position[:, -1:].exp(), y[rows] - outputs
    score = 2 * residuals / scale**2 + brute_force_score("ssge", from_prior, outputs)
    score -= brute_force_score(method, outputs)
    jacobians = torch.vmap(torch.func.jacrev(function))(descent.state.position)
    expected = (score[:, None] @ jacobians)[:, 0]
    # The noise keeps its own prior, a half-normal with the Jacobian of its logarithm.
    expected[:, -1:] = 2 * ((residuals / scale).square() - 1).sum(1, True) - scale**2 + 1
    torch.testing.assert_close(found, -expected)


def test_function_space_repulsion_keeps_the_prior_among_many_outputs():
    """Least squares is 0.6 away from this posterior's mean."""
    x, y = torch.randn(60, 30), torch.randn(60)
    model = BNN(nn.Linear(30, 1, bias=False), dist.Normal(0, 0.1), likelihoods.Gaussian(1.0))
    members = Ensemble(model, 10, repulsion="function_kde").fit(x, y, num_steps=300, **QUIET)
    exact = torch.linalg.solve(x.T @ x + 100 * torch.eye(30), x.T @ y)
    torch.testing.assert_close(members.mean["weight"][0], exact, atol=0.01, rtol=0)


def test_only_function_space_repulsion_sees_through_a_permutation_of_units():
    net, (x, y) = mlp(3, 2, 1), regression_data()
    twins = {
        n: torch.stack([p, p.flip(-1 if n == "2.weight" else 0)])
        for n, p in net.state_dict().items()
    }
    twins["2.bias"][1] += 1e-3
    model = BNN(net, likelihood=likelihoods.Gaussian(1.0))
    spreads = [
        Ensemble(model, 2, repulsion=kind, init=twins).fit(x, y, num_steps=100, **QUIET).predict(x)
        for kind in ("kde", "function_kde")
    ]
    assert spreads[1].epistemic.mean() > 10 * spreads[0].epistemic.mean()


def test_members_that_repel_each_other_learn_one_set_of_parameters():
    """For particles at ±a, the scale that fits them best is a."""

    def model():
        scale = pyro.param("scale", torch.tensor(3.0), constraint=dist.constraints.positive)
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, scale), obs=torch.tensor(0.0))

    ensemble = Ensemble(model, 2, repulsion=Repulsion(bandwidth=1.0), init={"z": [-1.0, 0.5]})
    posterior = ensemble.fit(**{**SETTLE, "num_steps": 1200})
    place, scale = posterior.sample(2)["z"][1], posterior._contents.state.params["scale"]
    assert list(posterior._source.draws) == ["z"]
    assert scale.item() == pytest.approx(place.abs().item(), abs=0.02)


def test_coinciding_members_stay_finite():
    for method in ("kde", "sge", "ssge"):
        assert not Repulsion(method).score(torch.ones(4, 3)).any()


def drawing_once(x, y, f=BayesianNet(nn.Linear(3, 1))):  # noqa: B008
    pyro.sample("y", dist.Normal(f.draw()(x)[:, 0], 1.0).to_event(1), obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (drawing_once, "called directly"),
        (lambda x, y: standard_normal(), "BayesianNet"),
        (BNN(mlp(3, 1), dist.ImproperUniform(dist.constraints.real, (), ())), "needs prior draws"),
        (BNN(mlp(3, 1), priors.Normal(), likelihoods.Gaussian(1.0), only=[]), "has none"),
    ],
)
def test_function_space_refuses_a_model_whose_prior_it_would_lose(model, message):
    with pytest.raises(ValueError, match=message):
        Ensemble(model, 3, repulsion=Repulsion(space="function", num_prior_draws=5)).fit(
            *regression_data(), **QUIET
        )
