"""Ordinal, censored, zero-inflated and mixture-density targets, against SciPy."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, SVI, Posterior, guides, likelihoods, priors
from pyrobnn.likelihoods import Censored, MixtureDensity, Ordinal, ZeroInflated
from tests.likelihoods.test_likelihoods import OUTPUT, F, G, rows
from tests.problems import assert_mean, sites_of
from tests.programs.helpers import assert_posterior, exported, nuts, pointwise, reloaded

INF, CUTS = math.inf, [-1.0, 0.2, 1.0]
MIXED = np.random.default_rng(0).normal(size=(3, 10))
GATE = special.expit(G)


def gaussians(output, targets):
    shares, parts = special.softmax(output[:, :2], 1), output[:, 2:].reshape(3, 2, 2, targets)
    return shares, stats.norm(parts[:, 0], np.log1p(np.exp(parts[:, 1])) + 1e-3)


def inflated(base, y):
    has_mass = hasattr(base, "pmf")
    plain = (1 - GATE) * (base.pmf(y) if has_mass else base.pdf(y))
    return np.log(np.where(y == 0, GATE + plain * has_mass, plain))


def mixed(output, y):
    shares, parts = gaussians(output, y.shape[1])
    return np.log((shares * parts.pdf(y[:, None]).prod(-1)).sum(1))


COUNTS, AMOUNTS = np.array([0, 0, 3]), np.array([0.0, 0.4, 3.0])
ORDERED = np.log(
    np.diff(special.expit(np.array([-INF, *CUTS, INF]) - F[:, None]))[range(3), [0, 3, 2]]
)
DENSITIES = {
    "ordinal": (Ordinal(4, CUTS), F, np.array([0, 3, 2]), {}, ORDERED),
    "ordinal, inferred": (Ordinal(4), F, np.array([0, 3, 2]), {"cutpoints": CUTS[::-1]}, ORDERED),
    "ordinal, two": (
        Ordinal(2),
        F,
        np.array([0, 1, 1]),
        {"cutpoints": 0.0},
        np.log(special.expit(F * [-1, 1, 1])),
    ),
    "Poisson": (ZeroInflated(), OUTPUT, COUNTS, {}, inflated(stats.poisson(np.exp(F)), COUNTS)),
    "negative binomial": (
        ZeroInflated(likelihoods.NegativeBinomial()),
        OUTPUT,
        COUNTS,
        {"concentration": 2.0},
        inflated(stats.nbinom(2, 2 / (2 + np.exp(F))), COUNTS),
    ),
    "hurdle": (
        ZeroInflated(likelihoods.LogNormal(0.5)),
        OUTPUT,
        AMOUNTS,
        {},
        inflated(stats.lognorm(0.5, scale=np.exp(F)), AMOUNTS),
    ),
    "function": (
        ZeroInflated(lambda output: dist.Poisson(output.exp())),
        OUTPUT,
        COUNTS,
        {},
        inflated(stats.poisson(np.exp(F)), COUNTS),
    ),
    "constant": (
        ZeroInflated(constant=True),
        F,
        COUNTS,
        {"gate": 0.3},
        np.log(0.3 * (COUNTS == 0) + 0.7 * stats.poisson.pmf(COUNTS, np.exp(F))),
    ),
    "mixture": (
        MixtureDensity(2),
        MIXED[:, :6],
        AMOUNTS,
        {},
        mixed(MIXED[:, :6], AMOUNTS[:, None]),
    ),
    "mixture of pairs": (MixtureDensity(2), MIXED, OUTPUT, {}, mixed(MIXED, OUTPUT)),
    "Weibull": (
        likelihoods.Weibull(),
        F,
        1 + AMOUNTS,
        {"concentration": 1.5},
        stats.weibull_min.logpdf(1 + AMOUNTS, 1.5, scale=np.exp(F)),
    ),
}


def passing(likelihood, latents):
    draws = {f"likelihood.{name}": torch.tensor([value] * 2) for name, value in latents.items()}
    model = BNN(nn.Identity(), likelihood=likelihood)
    return Posterior.from_samples(model, draws) if draws else Posterior.from_model(model)


@pytest.mark.parametrize("name", DENSITIES)
def test_the_density_and_the_prediction(name, tmp_path):
    likelihood, output, y, latents, expected = DENSITIES[name]
    assert rows(likelihood, output, y, **latents) == pytest.approx(expected, rel=1e-4)
    posterior = reloaded(passing(likelihood, latents), tmp_path)
    found = posterior.predict(output)
    assert found.log_prob(y).tolist() == pytest.approx(expected, rel=1e-4)
    assert pointwise(exported(posterior, output, y))[0].tolist() == pytest.approx(
        expected, rel=1e-4
    )
    if not found.is_classification:
        draws = torch.cat([found.sample() for _ in range(1500)])
        assert_mean(draws, found.mean)
        assert_mean((draws - found.mean).square(), found.variance)
        level = found.quantile(0.9)
        assert_mean((draws <= level).float(), found.cdf(level))
        assert found.is_discrete or (found.cdf(level) - 0.9).abs().max() < 1e-4


BOUNDS = np.array(
    [
        [0.7, 0.7],
        [-INF, 0.5],
        [1.2, INF],
        [0.3, 0.9],
        [4.0, 4.5],
        [-INF, INF],
        [25.0, INF],
        [25.0, 25.5],
    ]
)


@pytest.mark.parametrize(
    ("base", "family"),
    [
        (likelihoods.Gaussian(0.8), stats.norm(0.4, 0.8)),
        (likelihoods.LogNormal(0.8), stats.lognorm(0.8, scale=math.exp(0.4))),
        (likelihoods.Weibull(1.5), stats.weibull_min(1.5, scale=math.exp(0.4))),
        (lambda out: dist.Exponential(out.squeeze(-1)), stats.expon(scale=2.5)),
        (lambda out: dist.Gamma(2.0, out.squeeze(-1)), stats.gamma(2.0, scale=2.5)),
        (lambda out: dist.Cauchy(out.squeeze(-1), 1.0), stats.cauchy(0.4)),
    ],
)
def test_left_right_and_interval_censoring_far_into_the_tails(base, family):
    lower, upper = BOUNDS.T
    with np.errstate(divide="ignore"):
        between = family.logsf(lower) + np.log(-np.expm1(family.logsf(upper) - family.logsf(lower)))
    expected = np.where(lower == upper, family.logpdf(lower), between)
    output = torch.full((len(BOUNDS),), 0.4, requires_grad=True)
    assert rows(Censored(base), output, BOUNDS) == pytest.approx(expected, rel=2e-3, abs=1e-6)
    model = BNN(nn.Identity(), likelihood=Censored(base))
    site = sites_of(model, output, BOUNDS)["y"]
    (slopes,) = torch.autograd.grad(site["fn"].log_prob(site["value"]).sum(), output)
    above, below = (torch.tensor(rows(Censored(base), output + h, BOUNDS)) for h in (0.01, -0.01))
    torch.testing.assert_close(slopes[:6], (above - below)[:6] / 0.02, rtol=0.01, atol=1e-3)
    assert slopes.isfinite().all()


def test_a_censored_regression_has_its_exact_posterior_and_predicts_the_value_itself(tmp_path):
    x = torch.randn(30, 1)
    recorded = (x[:, 0] + 0.5 * torch.randn(30)).clamp(-1.0, 0.3)
    y = Censored.bounds(recorded, left=recorded == -1, right=(recorded == 0.3).int().numpy())
    grid = torch.linspace(-1, 3, 2001)[:, None]
    normal = stats.norm(grid * x[:, 0], 0.5)
    terms = np.where(
        recorded == -1,
        normal.logcdf(-1),
        np.where(recorded == 0.3, normal.logsf(0.3), normal.logpdf(recorded)),
    )
    weights = (torch.tensor(terms.sum(1)).float() - grid[:, 0].square() / 2).softmax(0)
    mean = weights @ grid[:, 0]
    model = BNN(
        nn.Linear(1, 1, bias=False), priors.Normal(1.0), Censored(likelihoods.Gaussian(0.5))
    )
    mcmc = nuts(model, x, y)
    assert mcmc.route == "graph"
    assert_posterior(mcmc.get_samples(True)["weight"], mean, weights @ (grid[:, 0] - mean).square())
    posterior = reloaded(mcmc.posterior(), tmp_path)
    assert posterior.predict(x).aleatoric == pytest.approx(0.25)
    np.testing.assert_array_equal(exported(posterior, x, y)["observed_data"]["y"], y)
    assert posterior.diagnose(x, y)["Pareto k"].status == "ok"
    laplace = pyrobnn.Laplace(model, information="empirical").fit(
        x, y, num_steps=300, learning_rate=0.1, progress=False
    )
    assert laplace.mean["weight"].item() == pytest.approx(grid[weights.argmax()].item(), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ordinal, inferred", "negative binomial", "constant", "mixture"])
def test_a_fit_at_the_defaults_comes_near_the_likelihood_of_the_truth(name):
    likelihood, output, _, latents, _ = DENSITIES[name]
    truth, x = nn.Linear(2, np.atleast_2d(output.T).shape[0]), torch.randn(1200, 2)
    with torch.no_grad():
        truth.weight *= 2
        true = passing(likelihood, latents).predict(truth(x))
    y = true.sample()[0]
    model = BNN(nn.Linear(2, truth.out_features), likelihood=likelihood)
    svi = SVI(model, guides.AutoMeanField(model), compile="graph")
    svi.fit(x[:800], y[:800], num_steps=1200, progress=False)
    gaps = true.log_prob(y)[800:] - svi.guide.posterior().predict(x[800:]).log_prob(y[800:])
    assert_mean(gaps, 0.0, slack=0.02)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: rows(Ordinal(3), OUTPUT, COUNTS), "one output"),
        (lambda: Ordinal(3, [1.0, 0.0]), "2 increasing"),
        (lambda: rows(ZeroInflated(), F, COUNTS), "constant=True"),
        (lambda: rows(MixtureDensity(2), OUTPUT, AMOUNTS), "needs 6 outputs"),
        (lambda: rows(Censored(), F, AMOUNTS), r"shape \(3, 2\)"),
        (lambda: rows(Censored(), F, np.array([[1.0, 0.0]] * 3)), r"must be \(lower, upper\)"),
        (lambda: rows(Censored(likelihoods.Poisson()), F, OUTPUT), "got Poisson"),
        (lambda: rows(Censored(likelihoods.StudentT()), F, OUTPUT), "got StudentT"),
        (lambda: Censored.bounds(AMOUNTS, right=[0, 1, 2]), "True or False"),
    ],
)
def test_misuse_is_named(run, message):
    with pytest.raises(ValueError, match=message):
        run()
