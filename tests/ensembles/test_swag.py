import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyrobnn
from pyrobnn import BNN, SWAG, NonFiniteError, likelihoods, priors
from tests.problems import ONE_WEIGHT, assert_moments, mlp, regression_data

QUIET = {"progress": False}
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def weights(*values):
    return ({"weight": [[value]]} for value in values)


@pytest.mark.parametrize(("rank", "variance"), [(3, 31 / 48), (20, 31 / 48), (0, 2 / 3)])
def test_the_iterates_one_two_three(rank, variance):
    posterior = SWAG(ONE_WEIGHT.model(), rank).from_iterates(weights(1, 2, 3), *ONE_WEIGHT.data)
    assert posterior.mean["weight"].item() == 2
    assert posterior.stddev["weight"].item() ** 2 == pytest.approx(variance)
    assert posterior.method == "swag"


@given(st.integers(2, 9), st.integers(2, 6))
def test_the_covariance_is_half_diagonal_and_half_the_last_deviations(count, rank):
    """Far from zero, where a mean square less a squared mean fails in float32."""
    iterates = 1000 + 0.01 * torch.randn(count, 3)
    swag = SWAG(BNN(nn.Linear(3, 1, bias=False), FLAT, likelihoods.Gaussian(1.0)), rank)
    posterior = swag.from_iterates(({"weight": w[None]} for w in iterates), *regression_data())
    exact = iterates.double()
    last = (exact - exact.cumsum(0) / torch.arange(1, count + 1)[:, None])[-rank:]
    covariance = exact.var(0, correction=0).diag() / 2 + last.T @ last / (2 * (len(last) - 1))
    assert_moments(
        posterior.sample(4000)["weight"][:, 0] - posterior.mean["weight"], 0.0, covariance
    )
    torch.testing.assert_close(posterior.stddev["weight"][0], covariance.diag().sqrt().float())


def test_a_positive_site_is_gaussian_in_its_logarithm():
    iterates = [{"weight": [[0.0]], "likelihood.scale": scale} for scale in (0.1, 10.0)]
    swag = SWAG(BNN(nn.Linear(1, 1, bias=False)), 0)
    logs = swag.from_iterates(iterates, *ONE_WEIGHT.data).sample(4000)["likelihood.scale"].log()
    assert_moments(logs[:, None], 0.0, torch.tensor(10.0).log() ** 2)


def mean_model():
    return BNN(nn.Linear(1, 1, bias=False), FLAT, likelihoods.Gaussian(1.0))


@pytest.mark.parametrize(("rate", "momentum"), [(0.5, 0.0), (0.2, 0.5), (None, 0.5)])
def test_sgd_has_its_exact_stationary_variance(rate, momentum):
    y, count, batch = torch.randn(40), 800, 8
    options = {"sgd_rate": rate, "momentum": momentum, "num_iterates": count, "collect_every": 8}
    swag = SWAG(mean_model(), 0, **options)
    posterior = swag.fit(torch.ones(40), y, batch_size=batch, num_steps=100, **QUIET)
    used, noise = swag.used_rate, y.var(correction=0).item() / batch
    exact = used * noise * (1 + momentum) / ((1 - momentum) * (2 + 2 * momentum - used))
    assert posterior.stddev["weight"].item() ** 2 == pytest.approx(
        exact, rel=4 * (2 / count) ** 0.5
    )
    assert posterior.mean["weight"].item() == pytest.approx(
        y.mean().item(), abs=4 * (exact / count) ** 0.5
    )
    if rate is None:  # Mandt's, from 32 gradients; it gives the posterior's variance 1 / 40
        inverse = (1 - momentum) * 2 / (40 * noise) / used
        assert inverse == pytest.approx(1, abs=4 * (2 / 31) ** 0.5)


def test_the_measured_rate_stays_stable_where_gradients_have_no_noise():
    swag = SWAG(mean_model(), num_iterates=2, momentum=0)
    swag.fit(torch.full((20,), 3.0), 1e-3 * torch.randn(20), num_steps=300, **QUIET)
    assert swag.used_rate == pytest.approx(1 / (2 * 9), rel=0.01)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_each_draw_has_the_batch_norm_statistics_of_its_own_weights(momentum, tmp_path):
    def build():
        norms = nn.BatchNorm1d(4, momentum=momentum), nn.BatchNorm1d(4).eval()
        return nn.Sequential(nn.Linear(3, 4), nn.Dropout(), *norms, nn.Tanh(), nn.Linear(4, 1))

    net, (x, y) = build(), regression_data(50)
    swag = SWAG(BNN(net), num_iterates=4, collect_every=3, num_samples=3, compile=False)
    posterior = swag.fit(x, y, num_steps=5, **QUIET)
    draws, means = posterior.sample(3), posterior.predict(x).means
    for index in range(3):
        twin = copy.deepcopy(net).eval()
        twin.load_state_dict({name: value[index] for name, value in draws.items()}, strict=False)
        twin[2].running_var, twin[2].running_mean = torch.var_mean(twin[0](x).detach(), 0)
        torch.testing.assert_close(means[index], twin(x)[:, 0])
    posterior.save(tmp_path / "p")
    assert pyrobnn.load(tmp_path / "p", BNN(build())).predict(x).means.equal(means)


def test_statistics_over_several_batches_of_sorted_rows_are_those_of_all_rows():
    net = nn.Sequential(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1, bias=False))
    x, model = torch.linspace(0, 10, 2048)[:, None], BNN(net, None, likelihoods.Gaussian(1.0))
    iterates = [{"1.weight": [[value]]} for value in (1.0, 2.0)]
    posterior = SWAG(model, num_samples=2).from_iterates(iterates, x, torch.zeros(2048))
    normalised = posterior.predict(x).means / posterior.sample(2)["1.weight"][:, 0]
    assert normalised.mean().abs() < 1e-4
    assert normalised.var() == pytest.approx(1, abs=4 * (2 / 7) ** 0.5 * 7 / 2048)


def test_learned_parameters_are_averaged_and_have_no_spread():
    def model(y):
        centre = pyro.param("centre", torch.tensor(0.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(centre + 0 * slope, 1.0), obs=y)

    y, count = 2 + torch.randn(30), 300
    swag = SWAG(model, sgd_rate=1.0, momentum=0, num_iterates=count, collect_every=1)
    prediction = swag.fit(y, batch_size=1, num_steps=0, **QUIET).predict(y)
    assert (prediction.mean[0] - y.mean()).abs() < 4 * y.std() / count**0.5
    assert prediction.epistemic.max() < 1e-10


def test_a_rate_that_diverges_is_named():
    with pytest.raises(NonFiniteError, match="sgd_rate=50"):
        SWAG(mean_model(), sgd_rate=50).fit(*ONE_WEIGHT.data, num_steps=0, **QUIET)


@pytest.mark.parametrize(
    ("iterates", "message"),
    [
        ([{"weight": [[1.0]]}], "two or more different"),
        ([{"weight": [[1.0]]}] * 3, "changes in place"),
        ([{"weights": [[1.0]]}], "exactly the latent sites"),
        ([{"weight": [1.0, 2.0]}], r"'weight' is \(2,\) there"),
        ([{"weight": [[float("nan")]]}], "NaN"),
    ],
)
def test_bad_iterates_are_named(iterates, message):
    with pytest.raises(ValueError, match=message):
        SWAG(ONE_WEIGHT.model()).from_iterates(iterates, *ONE_WEIGHT.data)


def test_a_model_with_nothing_random_is_refused():
    model = BNN(mlp(3, 1), priors.Normal(), likelihoods.Gaussian(1.0), only=[])
    with pytest.raises(ValueError, match="at least one latent site"):
        SWAG(model).fit(*regression_data())


def test_few_rows_still_give_the_spread_of_the_posterior():
    y = torch.randn(30)
    y = (y - y.mean()) / y.std(correction=0)
    swag = SWAG(mean_model(), 0, num_iterates=200, collect_every=10)
    posterior = swag.fit(torch.ones(30, 1), y, num_steps=100, progress=False)
    # Four standard errors of a standard deviation from some hundred independent iterates.
    assert float(posterior.stddev["weight"]) == pytest.approx(31**-0.5, rel=0.28)
