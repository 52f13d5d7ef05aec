import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobnn import BNN, likelihoods, priors
from pyrobnn.kernels import HMC, MALA, MCLMC, NUTS, SGHMC, Gibbs, gibbs
from tests.kernels.exact import run
from tests.problems import TWO_WEIGHTS, assert_mean, assert_moments, mlp, regression_data

X, Y = TWO_WEIGHTS.data


@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_a_gaussian_layer_alone_gives_independent_exact_draws(temperature):
    kernel = Gibbs(TWO_WEIGHTS.model()).at_temperature(temperature)
    mcmc = run(kernel, X, Y, draws=20, warmup=0, thinning=1, chains=200)
    draws = mcmc.get_samples(True)["weight"][:, :, 0]
    assert_moments(draws.flatten(0, 1), TWO_WEIGHTS.mean, temperature * TWO_WEIGHTS.covariance)
    assert_mean(((draws - TWO_WEIGHTS.mean)[:, :2]).prod(1), 0.0)
    assert (mcmc.sample_stats()["gibbs_acceptance_rate.weight"] == 1).all()


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_precisions_have_their_gamma_conditionals(temperature):
    y = torch.tensor([[1.0, 0.1], [-2.0, 0.0], [0.5, -0.2]])

    def model():
        precision = pyro.sample("tau", dist.Gamma(2.0, 0.5).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(0.0, precision.rsqrt()).expand([3, 2]).to_event(2), obs=y)

    mcmc = run(
        Gibbs(NUTS(model, temperature=temperature)), draws=20, warmup=0, thinning=1, chains=200
    )
    law = dist.Gamma((2 + 3 / 2) / temperature, (0.5 + y.square().sum(0) / 2) / temperature)
    assert_moments(mcmc.get_samples()["tau"], law.mean, law.variance.diag())


def hierarchical():
    """The model, and by quadrature the means of both precisions and of the weights."""
    noise = likelihoods.Gaussian(precision=dist.Gamma(4.0, 2.0))
    model = BNN(nn.Linear(2, 1, bias=False), priors.NormalGamma(3.0, 3.0), noise)
    grid = torch.linspace(-5, 4, 200, dtype=torch.float64).exp()
    prior, data = torch.cartesian_prod(grid, grid).T[..., None, None]
    x, y = X.double(), Y.double()
    covariance = x @ x.T / prior + torch.eye(3) / data
    log_weight = dist.MultivariateNormal(0 * y, covariance).log_prob(y)
    for value, law in ((prior, dist.Gamma(3.0, 3.0)), (data, dist.Gamma(4.0, 2.0))):
        log_weight += (law.log_prob(value) + value.log()).flatten()
    means = (x.T / prior) @ covariance.inverse() @ y
    weight = log_weight.softmax(0)
    return model, weight @ prior.flatten(), weight @ data.flatten(), weight @ means


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        Gibbs,
        lambda m: Gibbs(NUTS(m, max_tree_depth=2), "*precision"),
        lambda m: Gibbs(HMC(m, num_steps=3), ["weight", "likelihood.*"]),
        lambda m: Gibbs(MCLMC(m, 0.25, thinning=3), "*precision", every=3),
        lambda m: Gibbs(SGHMC(m, 0.02, 2, momentum=0.9, thinning=10), "*precision", every=10),
    ],
    ids=["alone", "NUTS", "HMC", "MCLMC", "SGHMC in batches"],
)
def test_blocks_compose_with_a_kernel_to_the_joint_posterior(make):
    model, prior, data, weights = hierarchical()
    draws = run(make(model), X, Y, draws=70, warmup=50, thinning=1, chains=24).get_samples(True)
    assert_mean(draws["weight_precision"], prior, chained=True)
    assert_mean(draws["likelihood.precision"], data, chained=True)
    assert_mean(draws["weight"][:, :, 0], weights, chained=True)


def test_the_conjugate_blocks_of_a_network_are_found_and_always_accepted():
    prior = {"*": priors.NormalGamma(), "0.*": priors.MatrixNormal()}
    model = BNN(mlp(3, 8, 1), prior, likelihoods.Gaussian(precision=dist.Gamma(1.0, 0.01)))
    stats = run(Gibbs(MALA(model)), *regression_data(), draws=3, warmup=3, chains=2).sample_stats()
    rates = {name.partition(".")[2]: v for name, v in stats.items() if name.startswith("gibbs")}
    precisions = {"0.weight_row", "0.weight_column", "2.weight", "2.bias"}
    assert set(rates) == {
        "2.weight",
        "likelihood.precision",
        *(f"{n}_precision" for n in precisions),
    }
    assert min(rate.min() for rate in rates.values()) > 0.99


def test_a_wide_last_layer_of_nearly_equal_features_is_conjugate_in_float32():
    model = BNN(mlp(4, 50, 1), likelihood=likelihoods.Gaussian(0.1))
    mcmc = run(Gibbs(MALA(model)), *regression_data(1000, 4), draws=3, warmup=3, chains=2)
    assert mcmc.sample_stats()["gibbs_acceptance_rate.2.weight"].mean() > 0.9


def test_a_block_that_only_passes_for_conjugate_is_still_exact(monkeypatch):
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("tilt", z.sin())

    monkeypatch.setattr(gibbs, "_LARGEST_MISFIT", 100.0)
    mcmc = run(Gibbs(model), draws=60, warmup=20, thinning=1, chains=200)
    grid = torch.linspace(-8, 8, 2001)
    assert_mean(
        mcmc.get_samples(True)["z"], (grid.sin() - grid**2 / 2).softmax(0) @ grid, chained=True
    )
    assert mcmc.sample_stats()["gibbs_acceptance_rate.z"].mean() < 0.99


@pytest.mark.parametrize(
    ("options", "blocks", "message"),
    [
        ({"prior": priors.StudentT()}, None, "no conjugate block"),
        ({"likelihood": likelihoods.StudentT()}, "2.*", "not conjugate.*not Gaussian"),
        ({}, "0.*", "not conjugate"),
        ({}, "likelihood.scale", "not a Gamma precision"),
        ({}, "head", "matches no parameter"),
    ],
)
def test_what_is_not_conjugate_is_refused(options, blocks, message):
    with pytest.raises(ValueError, match=message):
        run(
            Gibbs(BNN(mlp(3, 4, 1), **options), blocks),
            *regression_data(),
            draws=1,
            warmup=0,
            chains=2,
        )
