"""What counts as a row, however the program names, cuts or supplies its rows."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.reparam import HaarReparam
from torch import nn

import pyrobnn
from pyrobnn import ELBO, SVI, Mixture, Posterior, PyrobnnWarning, guides, kernels
from tests.programs.helpers import exported, pointwise

pytestmark = pytest.mark.programs

X = torch.linspace(-1, 1, 12)
TWO = {"w": torch.full((4,), 2.0)}


def slope():
    return pyro.sample("w", dist.Normal(0.0, 2.0))


def line(x, y=None, seen=True, offset=0.0):
    w = slope()
    with pyro.plate("data", len(x)), poutine.mask(mask=seen):
        pyro.sample("y", dist.Normal(w * x + offset, 1.0), obs=y)


@pytest.mark.parametrize("is_factor", [True, False])
def test_a_law_with_as_many_points_as_rows_is_still_no_data(is_factor):
    def model(x, y=None):
        w = slope()
        if is_factor:
            pyro.factor("law", -((w * x) ** 2))
        else:
            pyro.sample("law", dist.Normal(w * x, 1.0), obs=torch.zeros_like(x))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    found = pointwise(exported(Posterior.from_samples(model, TWO, X, X), X, X))
    torch.testing.assert_close(found[0], dist.Normal(2 * X, 1.0).log_prob(X))


@pytest.mark.parametrize("count", [3, 12, 20])
def test_a_plate_that_only_scales_the_callers_batch_keeps_its_rows(count):
    def model(x, y=None):
        w = slope()
        with pyro.plate("data", 12, subsample_size=len(x)):
            pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    posterior, x = Posterior.from_samples(model, TWO), torch.randn(count)
    torch.testing.assert_close(posterior.predict(x).mean, 2 * x)
    torch.testing.assert_close(
        pointwise(exported(posterior, x, x))[0], dist.Normal(2 * x, 1.0).log_prob(x)
    )


def test_a_subsampled_loop_is_refused_and_a_subsample_without_event_dim_is_left_alone():
    def loop(x, y):
        w = slope()
        for row in pyro.plate("data", len(x), subsample_size=2):
            pyro.sample(f"y_{row}", dist.Normal(w * x[row], 1.0), obs=y[row])

    def uncut(x):
        w = slope()
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * pyro.subsample(x, 0), 1.0))

    with pytest.raises(ValueError, match="loop over the plate 'data'"):
        Posterior.from_samples(loop, TWO).log_likelihood(X, X)
    torch.testing.assert_close(Posterior.from_samples(uncut, TWO).predict(X).mean, 2 * X)


@pytest.mark.parametrize("name", ["data", "items"])
def test_the_class_of_an_item_is_summed_out_over_all_its_raters(name):
    def model(y, items=5):
        chances = pyro.sample("chances", dist.Beta(torch.ones(2), 1.0).to_event(1))
        with pyro.plate(name, items, dim=-2):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)))
            with pyro.plate("rater", 3, dim=-1):
                pyro.sample("y", dist.Bernoulli(chances[z]), obs=y)

    chances, y = torch.tensor([0.2, 0.8]), torch.randint(2, (5, 3)).float()
    posterior = Posterior.from_samples(model, {"chances": chances[None]}, y)
    by_class = dist.Bernoulli(chances[:, None, None]).log_prob(1 - y).sum(-1)
    torch.testing.assert_close(
        posterior.log_likelihood(1 - y)["y"][0], by_class.logsumexp(0) - math.log(2)
    )
    assert (posterior.predict(None, 2).mean - 0.5).abs().max() < 4 * 0.3 / 500**0.5


def per_row(x, y=None):
    w = slope()
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(w * x + z, 1.0), obs=y)


def test_latents_of_the_training_rows_are_not_lent_to_new_ones_in_silence():
    posterior = Posterior.from_samples(per_row, TWO | {"z": torch.randn(4, 12)}, X, X)
    with pytest.warns(PyrobnnWarning, match=r"resample=\['z'\]"):
        posterior.predict(X + 5)
    with pytest.warns(PyrobnnWarning, match=r"resample=\['z'\]"):
        posterior.to_arviz(X, X, predictions=X + 5, num_prior_samples=0)
    with poutine.do(data={"z": torch.ones(3)}):
        torch.testing.assert_close(posterior.predict(X[:3]).mean, 2 * X[:3] + 1)


def test_a_transformed_site_is_resampled_by_its_own_name():
    @poutine.reparam(config={"drift": HaarReparam()})
    def model():
        drift = pyro.sample("drift", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(drift.sum(), 1.0))

    posterior = Posterior.from_samples(model, {"drift_haar": torch.zeros(2, 4)})
    found = posterior.predict(resample="drift", num_samples=2000).epistemic
    assert found.item() == pytest.approx(4, abs=4 * 4 * (2 / 2000) ** 0.5)


def test_new_inputs_keep_the_settings_of_the_training_call():
    posterior, seen = Posterior.from_samples(line, {"w": torch.full((400,), 2.0)}), X > 0
    for args, kwargs in (((X, seen, 100.0), {}), ((), {"y": X, "seen": seen, "offset": 100.0})):
        found = posterior.to_arviz(X, *args, predictions=X[:3], num_prior_samples=0, **kwargs)
        means = torch.tensor(found["predictions"]["y"].values).mean((0, 1))
        torch.testing.assert_close(means, 100 + 2 * X[:3], atol=4 / 400**0.5, rtol=0)


def test_data_given_by_condition_are_scored_and_do_not_bind_new_rows():
    def chain(x, y=None):
        w = slope()
        with pyro.plate("data", len(x)):
            middle = pyro.sample("middle", dist.Normal(w * x, 1.0))
            pyro.sample("y", dist.Normal(middle, 1.0), obs=y)

    posterior = Posterior.from_samples(poutine.condition(line, {"y": X}), TWO, X)
    for rows in (1, 3):
        torch.testing.assert_close(posterior.predict(X[:rows]).mean, 2 * X[:rows])
    posterior = Posterior.from_samples(poutine.condition(chain, {"middle": X}), TWO, X, X)
    torch.testing.assert_close(
        posterior.log_likelihood(X, X)["middle"][0], dist.Normal(2 * X, 1.0).log_prob(X)
    )


@pytest.mark.parametrize("filler", [math.nan, -9.0])
def test_stacking_scores_the_observed_rows_alone(filler):
    y, seen = X + torch.randn(12), torch.arange(12) % 3 > 0
    parts = [Posterior.from_samples(line, {"w": torch.tensor([w])}) for w in (-1.0, 3.0)]
    expected = Mixture.stacked(parts, X[seen], y[seen]).weights
    y = y.where(seen, filler)
    for found in (Mixture.stacked(parts, X, y, seen), Mixture.stacked(parts, X, y, seen=seen)):
        torch.testing.assert_close(found.weights, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", [pyrobnn.VOGN, pyrobnn.IVON, pyrobnn.NoisyKFAC])
def test_natural_gradients_impute_with_the_models_noise(method):
    f = pyrobnn.BayesianNet(nn.Linear(1, 1, bias=False), pyrobnn.priors.Normal(2.0), name="f")

    def model(x, y=None, seen=None):
        mean = f(x[:, None]).squeeze(-1)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.5), obs=y, obs_mask=seen)

    seen, stepper = torch.arange(12) % 3 > 0, method(model, compile="graph")
    stepper.fit(X, 2 * X, seen, num_steps=600, progress=False)
    posterior = stepper.posterior()
    found = posterior.predict(X, 2 * X, seen, site="y", num_samples=2000)
    expected = posterior.predict(X, num_samples=2000)
    error = 4 * expected.stddev.max() * (2 / 2000) ** 0.5
    assert (found.mean - expected.mean)[~seen].abs().max() < error
    assert (found.stddev - expected.stddev)[~seen].abs().max() < error
    assert (posterior.stddev["y_unobserved"][~seen] - 0.5).abs().max() < 0.01


def test_missing_values_of_a_transformed_distribution_are_summed_out():
    def model(x, y, seen):
        w = slope()
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.LogNormal(w * x, 1.0), obs=y, obs_mask=seen)

    potential = kernels.NUTS(model).potential_on((X, X.exp(), X > 0), {})
    expected = dist.LogNormal(X, 1.0).log_prob(X.exp())[X > 0].sum()
    expected += dist.Normal(0.0, 2.0).log_prob(torch.tensor(1.0))
    torch.testing.assert_close(potential.value_and_gradient(torch.ones(2, 1))[0][0], -expected)


def without_plates(x, y):
    w, z = slope(), 0
    for step in pyro.markov(range(3)):
        z = pyro.sample(f"z_{step}", dist.Categorical(torch.tensor([[0.9, 0.1], [0.2, 0.8]])[z]))
        pyro.sample(f"y_{step}", dist.Normal(w * z, 1.0), obs=y[step])


def masked_by_class(x, y):
    w = slope()
    with pyro.plate("data", len(x)):
        z = pyro.sample("z", dist.Bernoulli(0.3))
        with poutine.mask(mask=z.bool()):
            k = pyro.sample("k", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
            pyro.sample("inlier", dist.Normal(w * x + k, 0.5), obs=y)
        with poutine.mask(mask=~z.bool()):
            pyro.sample("outlier", dist.Normal(0.0, 3.0), obs=y)


@pytest.mark.parametrize("model", [without_plates, masked_by_class])
def test_sums_without_plates_and_under_masks_equal_pyros(model):
    def guide(x, y):
        pyro.sample("w", dist.Delta(torch.tensor(2.0)))

    expected = TraceEnum_ELBO(max_plate_nesting=1).loss(config_enumerate(model), guide, X, X)
    assert ELBO().loss(model, guide, X, X) == pytest.approx(expected, rel=1e-5)
    if model is masked_by_class:
        terms = pointwise(exported(Posterior.from_samples(model, TWO, X, X), X, X))
        prior = dist.Normal(0.0, 2.0).log_prob(torch.tensor(2.0))
        assert (terms[0].sum() + prior).item() == pytest.approx(-expected, rel=1e-5)


@pytest.mark.parametrize("loss", [Trace_ELBO(), TraceEnum_ELBO(max_plate_nesting=1)])
def test_pyros_own_svi_cannot_draw_what_our_guide_leaves_to_be_summed(loss):
    guide = guides.AutoMeanField(masked_by_class)
    with pytest.raises(ValueError, match=r"leaves \['z', 'k'\] to be summed out"):
        pyro.infer.SVI(masked_by_class, guide, pyro.optim.Adam({}), loss).step(X, X)


def test_validation_takes_a_shared_discrete_site_from_the_training_rows():
    def model(x, y=None):
        sign, w = 2 * pyro.sample("up", dist.Bernoulli(0.5)) - 1, slope()
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(sign * 3 + 0 * w * x, 1.0), obs=y)

    svi, y = SVI(model, guides.AutoMeanField(model)), torch.full((12,), 3.0)
    history = svi.fit(X, y, num_steps=1, validation=(X, -y), progress=False)
    assert history.validation_losses[0] == pytest.approx(18 + math.log(2 * math.pi) / 2)
