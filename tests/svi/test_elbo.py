import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import integrate, stats
from torch import nn

import pyrobnn
from pyrobnn import ELBO, SVI, BayesianNet, priors
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT, assert_mean, averaged_fit

KL_OF_ONE_WEIGHT = math.log(2) + (0.25 + 1) / 2 - 0.5  # from N(1, 0.5²) to N(0, 1)


def without_data(net, prior=None):
    model = BayesianNet(net, prior or priors.Normal(1.0)).draw
    return model, AutoMeanField(
        model, init_scale=0.5, init_loc_fn=lambda s: torch.ones(s["fn"].shape())
    )


def losses(elbo, model, guide, *data, count=500):
    return torch.tensor([elbo.loss(model, guide, *data) for _ in range(count)])


@pytest.mark.parametrize("elbo", [ELBO(), ELBO(num_particles=3), TraceMeanField_ELBO()])
def test_the_kl_is_exact_on_every_call(elbo):
    found = losses(elbo, *without_data(nn.Linear(3, 1, bias=False)), count=3)
    assert found.tolist() == pytest.approx([2.4544] * 3, abs=1e-4)


@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_the_kl_is_a_sum_over_scalars_however_they_are_grouped(sizes):
    net = nn.ParameterList([torch.zeros(size) for size in sizes])
    assert ELBO().loss(*without_data(net)) == pytest.approx(sum(sizes) * KL_OF_ONE_WEIGHT, rel=1e-5)


@pytest.mark.parametrize("particles", [1, 8])
def test_the_loss_at_the_exact_posterior_is_minus_the_log_evidence(particles):
    found = losses(
        ELBO(num_particles=particles), ONE_WEIGHT.model(), ONE_WEIGHT.exact_guide, *ONE_WEIGHT.data
    )
    assert_mean(found, 4.5775, slack=1e-4)
    # With w = m + s e, the loss is a constant + 7/15 e² - (11/15) s e.
    assert_mean((found - 4.5775) ** 2, (2 * (7 / 15) ** 2 + (11 / 15) ** 2 / 15) / particles)


def test_a_sampled_kl_is_weighted_on_both_sides():
    q, p = stats.norm(1, 0.5), stats.t(3)
    expected = integrate.quad(lambda w: q.pdf(w) * (q.logpdf(w) - p.logpdf(w)), -5, 7)[0]
    pair = without_data(nn.Linear(50, 1, bias=False), priors.StudentT(3, 1.0))
    assert_mean(losses(ELBO(kl_weight=0.3), *pair, count=200), 0.3 * 50 * expected)


@pytest.mark.parametrize("runner", [pyro.infer.SVI, SVI])
def test_a_warm_up_starts_at_zero_and_counts_only_steps(runner):
    model, guide = without_data(nn.Linear(1, 1, bias=False))
    elbo = ELBO(kl_weight=pyrobnn.linear_warmup(4))
    svi, found = runner(model, guide, pyro.optim.SGD({"lr": 0.0}), elbo), []
    for _ in range(6):
        svi.evaluate_loss()
        found.append(svi.step() / KL_OF_ONE_WEIGHT)
    assert found == pytest.approx([0, 0.25, 0.5, 0.75, 1, 1], abs=1e-5)


def lone_gamma():
    pyro.sample("s", dist.Gamma(3.0, 2.0))


def test_temperature_acts_on_the_unconstrained_density():
    # In u = log s the target is exp((3u - 2 e^u) / T); the best Gaussian has variance T / 3.
    guide = AutoMeanField(lone_gamma, init_scale=0.4)
    svi = SVI(
        lone_gamma, guide, pyro.optim.SGD({"lr": 0.01}), ELBO(temperature=0.5, num_particles=8)
    )
    means, variances = averaged_fit(svi, guide, SVI.step, "s", 4000)
    assert_mean(means, math.log(1.5) - 1 / 12, chained=True)
    assert_mean(variances, 1 / 6, chained=True)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_a_stock_autoguide_keeps_its_jacobian(temperature):
    def model():
        pyro.sample("s", dist.LogNormal(2.0, 1.0))

    guide, path = AutoNormal(model, init_scale=0.7), []
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.03}), ELBO(temperature=temperature))
    for _ in range(3000):
        svi.step()
        path.append(torch.stack([guide.locs.s, guide.scales.s**2]).detach())
    assert_mean(torch.stack(path)[None, 600:], [2.0, temperature], chained=True)


def test_no_closed_form_is_used_where_the_guide_reverses_a_dependence():
    def model():
        pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 1.0))

    def same_joint():
        b = pyro.sample("b", dist.Normal(0.0, 2**0.5))
        pyro.sample("a", dist.Normal(b / 2, 0.5**0.5))

    assert_mean(losses(ELBO(), model, same_joint), 0.0)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda: None, r"does not sample \['s'\]"),
        (lambda: pyro.sample("s", dist.Poisson(3.0)), "TraceGraph_ELBO"),
        (
            lambda: pyro.sample("s", dist.LogNormal(torch.zeros(2), 1.0)),
            r"\(\) in the model and \(2,\)",
        ),
        (
            lambda: [pyro.sample(n, dist.LogNormal(0.0, 1.0)) for n in "st"],
            "'t', which is not a latent",
        ),
    ],
)
def test_a_guide_that_does_not_fit_the_model_is_refused(guide, message):
    with pytest.raises(ValueError, match=message):
        ELBO().loss(lone_gamma, guide)


@pytest.mark.parametrize("options", [{"kl_weight": -1}, {"temperature": 0}, {"num_particles": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ELBO(**options)
