import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive
from scipy import stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, BayesianNet, guides, kernels, likelihoods, priors
from pyrobnn.distributions import NormalScaleMixture
from tests.problems import assert_mean, assert_moments, mlp, regression_data, sites_of

S = math.sqrt(2 / 8)


def site_of(prior, layer=None, name="weight", **values):
    layer = layer or nn.Linear(8, 3)
    return sites_of(BayesianNet(layer, prior).draw, **values)[name]


def log_density(site):
    return site["fn"].log_prob(site["value"]).item()


@pytest.mark.parametrize(
    ("prior", "weights", "biases"),
    [
        (None, stats.norm(0, S), stats.norm(0, 1)),
        (priors.Normal(0.3), stats.norm(0, 0.3), stats.norm(0, 0.3)),
        (priors.Laplace(), stats.laplace(0, S), stats.laplace(0, 1)),
        (priors.Logistic(), stats.logistic(0, S), stats.logistic(0, 1)),
        (priors.StudentT(df=5), stats.t(5, 0, S), stats.t(5, 0, 1)),
        (priors.Cauchy(), stats.cauchy(0, math.sqrt(2) / 8), stats.cauchy(0, 1)),
        (priors.Cauchy(2.0), stats.cauchy(0, 2), stats.cauchy(0, 2)),
        (dist.Gumbel(0.0, 2.0), stats.gumbel_r(0, 2), stats.gumbel_r(0, 2)),
        (lambda p: dist.Normal(0.0, p.fan_in), stats.norm(0, 8), stats.norm(0, 1)),
        (lambda name, value: dist.Normal(0.0, value.dim()), stats.norm(0, 2), stats.norm(0, 1)),
    ],
)
def test_densities_match_scipy(prior, weights, biases):
    for name, reference in (("weight", weights), ("bias", biases)):
        site = site_of(prior, name=name)
        assert log_density(site) == pytest.approx(reference.logpdf(site["value"]).sum(), rel=1e-5)


@given(weight=st.floats(0.01, 0.99), small=st.floats(1e-4, 1), value=st.floats(-100, 100))
def test_the_scale_mixture_is_stable_in_its_tails(weight, small, value):
    expected = np.logaddexp(
        math.log(weight) + stats.norm.logpdf(value),
        math.log(1 - weight) + stats.norm.logpdf(value, 0, small),
    )
    site = site_of(priors.ScaleMixture(weight, 1.0, small), weight=torch.full((3, 8), value))
    assert log_density(site) / 24 == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_the_scale_mixture_picks_a_component_for_each_weight():
    mixture = NormalScaleMixture(0.25, 2.0, 1e-4)
    draws = site_of(priors.ScaleMixture(0.25, 2.0, 1e-4), nn.Linear(100, 100))["value"].flatten()
    assert_mean((draws.abs() > 1e-3).float(), 0.25)
    assert_mean(draws.square(), mixture.variance)


@pytest.mark.parametrize("per_input", [False, True])
def test_a_hierarchical_prior_has_a_scale_for_the_layer_or_for_each_input(per_input):
    found = sites_of(BayesianNet(nn.Linear(8, 3), priors.Hierarchical(per_input=per_input)).draw)
    scale = found["weight_scale"]["value"]
    assert scale.shape == ((8,) if per_input else ())
    assert log_density(found["weight_scale"]) == pytest.approx(
        stats.halfnorm.logpdf(scale, 0, S).sum(), abs=1e-4
    )
    expected = stats.norm.logpdf(found["weight"]["value"], 0, scale).sum()
    assert log_density(found["weight"]) == pytest.approx(expected, abs=1e-4)


def test_per_input_scales_find_the_relevant_input():
    x = torch.randn(100, 3)
    y = torch.randn(8) * 2 * x[:, 1:2] + 0.1 * torch.randn(100, 8)
    model = BNN(
        nn.Linear(3, 8, bias=False), priors.Hierarchical(per_input=True), likelihoods.Gaussian(0.1)
    )
    guide = guides.AutoMeanField(model)
    pyrobnn.SVI(model, guide, pyro.optim.Adam({"lr": 0.03})).fit(
        x, y, num_steps=600, progress=False
    )
    scales = guide.posterior().mean["weight_scale"]
    assert scales[1] > 10 * max(scales[0], scales[2])


def test_the_horseshoe_is_a_product_of_half_cauchy_scales():
    found = sites_of(BayesianNet(nn.Linear(8, 3), priors.Horseshoe(0.1)).draw)
    tau, lam = found["weight_global_scale"]["value"], found["weight_local_scale"]["value"]
    expected = (
        stats.halfcauchy.logpdf(tau, 0, 0.1)
        + stats.halfcauchy.logpdf(lam).sum()
        + stats.norm.logpdf(found["weight"]["value"], 0, tau * lam).sum()
        + stats.norm.logpdf(found["bias"]["value"]).sum()
    )
    assert lam.shape == (3, 8)
    assert sum(map(log_density, found.values())) == pytest.approx(expected, abs=1e-3)


def test_the_matrix_normal_matches_scipy_given_its_gamma_precisions():
    found = sites_of(BayesianNet(nn.Linear(8, 3), priors.MatrixNormal(2.0, 3.0)).draw)
    row, column = (found[f"weight_{side}_precision"] for side in ("row", "column"))
    reference = stats.matrix_normal(
        None, np.eye(3) / row["value"].item(), np.eye(8) / column["value"].item()
    )
    assert log_density(found["weight"]) == pytest.approx(
        reference.logpdf(found["weight"]["value"]), abs=1e-3
    )
    assert log_density(row) == pytest.approx(
        stats.gamma.logpdf(row["value"], 2, 0, 1 / 3), abs=1e-5
    )


def filter_covariance(scale):
    pixels = np.array([(i, j) for i in range(3) for j in range(3)])
    return scale**2 * np.exp(-np.linalg.norm(pixels[:, None] - pixels, axis=-1))


def test_correlated_filters_are_dense_gaussians_slice_by_slice():
    site = site_of(priors.CorrelatedFilters(1.0), nn.Conv2d(2, 4, 3))
    covariance = filter_covariance(math.sqrt(2 / 18))
    assert covariance[0, [1, 4]] / covariance[0, 0] == pytest.approx([0.3679, 0.2431], abs=1e-4)
    expected = stats.multivariate_normal(None, covariance).logpdf(site["value"].reshape(8, 9)).sum()
    assert log_density(site) == pytest.approx(expected, abs=1e-3)
    assert_moments(site["fn"].sample((1000,)).reshape(-1, 9), torch.zeros(9), covariance)


def test_the_kl_to_correlated_filters_matches_the_dense_one():
    prior = site_of(priors.CorrelatedFilters(1.0, 0.5), nn.Conv2d(2, 4, 3))["fn"]
    loc, scale = torch.randn(4, 2, 3, 3), torch.rand(4, 2, 3, 3) + 0.1
    dense = torch.distributions.kl_divergence(
        dist.MultivariateNormal(loc.reshape(8, 9), scale.reshape(8, 9).square().diag_embed()),
        dist.MultivariateNormal(torch.zeros(9), torch.tensor(filter_covariance(0.5)).float()),
    )
    ours = torch.distributions.kl_divergence(dist.Normal(loc, scale).to_event(4), prior)
    torch.testing.assert_close(ours, dense.sum())


def test_the_pretrained_prior_is_centred_on_the_network_or_on_given_weights():
    layer, other = nn.Linear(8, 3), nn.Linear(8, 3)
    for prior, centre in (
        (priors.Pretrained(0.2), layer),
        (priors.Pretrained(0.2, weights=other), other),
    ):
        site = site_of(prior, layer)
        expected = stats.norm.logpdf(site["value"], centre.weight.detach(), 0.2).sum()
        assert log_density(site) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match=r"no 'weight' of shape \(3, 8\)"):
        site_of(priors.Pretrained(weights=nn.Linear(2, 2)), layer)


@pytest.mark.parametrize(
    ("layer", "name", "loc", "scale"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), "weight", 0, math.sqrt(2 / 18)),
        (nn.ConvTranspose1d(4, 6, 2), "weight", 0, math.sqrt(2 / 8)),
        (nn.LSTM(8, 2), "weight_ih_l0", 0, S),
        (nn.LSTM(8, 2), "bias_hh_l0", 0, 1),
        (nn.Embedding(5, 8), "weight", 0, 1),
        (nn.LayerNorm((2, 8)), "weight", 1, 1),
        (nn.LayerNorm((2, 8)), "bias", 0, 1),
    ],
)
def test_the_default_prior_knows_each_kind_of_layer(layer, name, loc, scale):
    base = site_of(None, layer, name)["fn"].base_dist
    assert (base.loc == loc).all()
    assert base.scale.flatten().tolist() == pytest.approx([scale] * base.scale.numel())


@pytest.mark.parametrize("width", [10, 1000])
def test_the_default_prior_keeps_outputs_of_order_one(width):
    model, x = BNN(mlp(4, width, 1, activation=nn.ReLU)), torch.ones(1, 4)
    means = pyrobnn.prior_predictive(model, x, num_samples=600).means
    # Hidden units have variance 3: the ReLU halves it, the next layer doubles it, a bias adds 1.
    assert_mean(means.square(), 4.0)


def test_the_most_specific_pattern_wins_whatever_the_order():
    chosen = {"*": priors.Cauchy(), "*.weight": priors.Laplace(), "0.weight": priors.StudentT()}
    for prior in (chosen, dict(reversed(chosen.items()))):
        listed = [row.prior for row in BayesianNet(mlp(2, 2, 1), prior).summary()]
        assert listed == ["StudentT(df=3.0)", "Cauchy()", "Laplace()", "Cauchy()"]
    assert BayesianNet(mlp(2, 2, 1), {"0.*": priors.Cauchy()}).summary()[2].prior == "Normal()"


@pytest.mark.parametrize("options", [{"prior": {"fc*": priors.Normal()}}, {"only": ["fc*"]}])
def test_a_pattern_that_matches_nothing_lists_the_names(options):
    with pytest.raises(ValueError, match=r"'fc\*'.*0\.weight, 0\.bias, 2\.weight, 2\.bias"):
        BNN(mlp(2, 2, 1), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.Normal(-1), "scale must be a positive number"),
        (lambda: priors.ScaleMixture(1.5), "between 0 and 1"),
        (lambda: priors.Hierarchical(dist.Normal(0, 1)), "positive numbers"),
        (lambda: site_of(priors.Normal), "call it"),
        (lambda: site_of(0.5), "A prior is"),
        (lambda: site_of(lambda p: 1.0), "must give a distribution"),
        (lambda: site_of(dist.Normal(torch.zeros(5), 1)), r"\(5,\).*\(3, 8\)"),
    ],
)
def test_a_bad_prior_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


class Bounded(priors.Prior):
    def distribution(self, parameter):
        return dist.Uniform(-0.1 * parameter.default_scale, 0.1 * parameter.default_scale)


@pytest.mark.parametrize(
    "prior",
    [
        Bounded(),
        priors.Horseshoe(),
        priors.MatrixNormal(),
        priors.ScaleMixture(),
        priors.Hierarchical(dist.LogNormal(0, 1), per_input=True),
    ],
    ids=repr,
)
def test_draws_of_every_method_lie_in_the_support_of_the_prior(prior):
    model, (x, y) = BNN(mlp(3, 4, 1), prior), regression_data(5)
    guide = guides.AutoMeanField(model)
    pyrobnn.SVI(model, guide).step(x, y)
    mcmc = pyrobnn.MCMC(kernels.NUTS(model, max_tree_depth=2), 3, 3, num_chains=2, progress=False)
    for draws in (guide.posterior().sample(5), mcmc.run(x, y).get_samples()):
        trace = Predictive(model, draws, parallel=True).get_vectorized_trace(x, y)
        assert trace.log_prob_sum().isfinite()


def test_only_convolution_kernels_get_correlated_filters():
    gain = site_of(priors.CorrelatedFilters(), nn.LayerNorm((2, 4, 4)))["fn"].base_dist
    assert isinstance(gain, dist.Normal)
    assert (gain.loc == 1).all()
