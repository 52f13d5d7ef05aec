"""Each of Pyro's primitives and handlers, from the fit to ArviZ."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, autoguide
from pyro.infer.reparam import AutoReparam, LocScaleReparam
from torch import nn

import pyrobnn
from pyrobnn import MCMC, SVI, BayesianNet, Posterior, PyrobnnWarning, guides, kernels, priors
from tests.arviz_import import az, elpd
from tests.problems import assert_mean, assert_moments
from tests.programs.helpers import (
    assert_near,
    assert_posterior,
    exported,
    fitted_guide,
    nuts,
    pointwise,
    regression,
    reloaded,
)

pytestmark = pytest.mark.programs


def survival(time, died):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    with pyro.plate("data", len(time)):
        with poutine.mask(mask=died):
            pyro.sample("time", dist.Exponential(rate), obs=time)
        pyro.factor("survived", torch.where(died, 0.0, -rate * time))


def survival_in_two_plates(time, died):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    with pyro.plate("deaths", int(died.sum())):
        pyro.sample("time", dist.Exponential(rate), obs=time[died])
    with pyro.plate("survivors", int((~died).sum())):
        pyro.factor("survived", -rate * time[~died])


def survival_as_one_factor(time, died):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    with pyro.plate("data", len(time)):
        pyro.factor("time", died * rate.log() - rate * time)


def survival_without_plates(time, died):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    pyro.sample("time", dist.Exponential(rate).mask(died), obs=time)
    pyro.factor("survived", torch.where(died, 0.0, -rate * time))


@pytest.mark.parametrize(
    "model", [survival, survival_in_two_plates, survival_as_one_factor, survival_without_plates]
)
def test_a_factor_of_the_rows_counts_in_loo(model, tmp_path):
    lifetime = dist.Exponential(1.0).sample((80,))
    time, died = lifetime.clamp(max=0.7), lifetime < 0.7
    shape, rate = 2.0 + died.sum(), 2 + time.sum()
    # Without row i the posterior is a Gamma too.
    a, b = shape - died.float(), rate - time
    exact = (a * (b / rate).log() + died * (a / rate).log()).sum()
    draws = {"rate": dist.Gamma(shape, rate).sample((4000,))}
    posterior = reloaded(Posterior.from_samples(model, draws, time, died), tmp_path)
    found = exported(posterior, time, died)
    assert pointwise(found).shape == (4000, 80)
    total = pointwise(found).sum(1)
    assert elpd(az.loo(found)) == pytest.approx(
        float(exact), abs=4 * float(total.std()) / 4000**0.5
    )
    torch.testing.assert_close(
        sum(terms.sum(1) for terms in posterior.log_likelihood(time, died).values()), total
    )
    assert "Factors" not in str(posterior.diagnose(time, died))


def test_a_factor_that_belongs_to_no_row_is_named_in_the_diagnosis():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("collocation", 7):
            pyro.factor("physics", -w.square().expand(7))
            pyro.sample("residual", dist.Normal(w, 1.0), obs=torch.zeros(7))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    x, y, w = torch.randn(5), torch.randn(5), torch.randn(50)
    posterior = Posterior.from_samples(model, {"w": w}, x, y)
    expected = dist.Normal(w[:, None] * x, 1.0).log_prob(y)
    torch.testing.assert_close(pointwise(exported(posterior, x, y)), expected)
    assert "physics, residual as a part of the prior" in posterior.diagnose(x, y)["Factors"].text
    torch.testing.assert_close(posterior.predict(x).means, w[:, None] * x)


def two_outputs(how):
    f = BayesianNet(nn.Linear(1, 2, bias=False), priors.Normal(1.0))

    def model(x, y=None, seen=None):
        mean = f(x[:, None])
        noise = dist.Normal(mean, 0.5)
        if how == "obs_mask":
            with pyro.plate("data", len(x), dim=-2), pyro.plate("output", 2, dim=-1):
                return pyro.sample("y", noise, obs=y, obs_mask=seen)
        if how == "handler":
            mask = poutine.mask(mask=True if seen is None else seen)
            with pyro.plate("data", len(x), dim=-2), pyro.plate("output", 2, dim=-1), mask:
                return pyro.sample("y", noise, obs=y)
        if how == "method":
            noise = noise.mask(True if seen is None else seen).to_event(1)
        elif how == "nan":
            noise = dist.NanMaskedNormal(mean, 0.5).to_event(1)
        else:
            noise = dist.NanMaskedMultivariateNormal(mean, scale_tril=0.5 * torch.eye(2))
        with pyro.plate("data", len(x)):
            return pyro.sample("y", noise, obs=y)

    return model


def with_gaps(rows=40):
    """Data, and the posterior of each output's regression on its observed rows."""
    x, seen = torch.randn(rows), torch.rand(rows, 2) < 0.6
    y = x[:, None] * torch.tensor([1.0, -2.0]) + 0.5 * torch.randn(rows, 2)
    exact = [regression(x[seen[:, k]], y[seen[:, k], k], 0.5) for k in range(2)]
    return (x, y.where(seen, math.nan), seen), *torch.tensor(exact).T


MASKS = ["obs_mask", "handler", "method", "nan", "nan, multivariate"]


@pytest.mark.parametrize("how", MASKS)
def test_each_output_is_the_regression_on_its_observed_rows(how, tmp_path):
    model, (data, mean, variance) = two_outputs(how), with_gaps()
    mcmc = nuts(model, *data)
    assert_posterior(mcmc.get_samples(True)["weight"][..., 0], mean, variance)
    assert mcmc.route == "native"
    assert_near(fitted_guide(model, *data).posterior(), "weight", mean, variance)

    posterior, (x, y, seen) = reloaded(mcmc.posterior(), tmp_path, two_outputs(how)), data
    weights = mcmc.get_samples()["weight"][..., 0]
    new = torch.tensor([2.0, -1.0, 0.5])
    torch.testing.assert_close(posterior.predict(new).means, new[:, None] * weights[:, None])
    assert posterior.predict(new).aleatoric == pytest.approx(0.25)
    terms = dist.Normal(x[:, None] * weights[:, None], 0.5).log_prob(y.nan_to_num()) * seen
    found, rows = exported(posterior, *data), seen.any(1)
    torch.testing.assert_close(pointwise(found), terms.sum(2)[:, rows])
    (observed,) = found["observed_data"].data_vars.values()
    np.testing.assert_array_equal(observed, y[rows])
    assert observed["row"].values.tolist() == rows.nonzero()[:, 0].tolist()
    assert np.isfinite(elpd(az.loo(found)))
    lower, upper = posterior.predict(x).interval(0.9)
    inside = ((lower <= y) & (y <= upper))[seen].float().mean()
    assert posterior.diagnose(*data)["Coverage"].value == pytest.approx(inside)


@pytest.mark.parametrize("how", MASKS[:4])
def test_missing_cells_in_the_other_methods(how):
    model, (data, mean, variance) = two_outputs(how), with_gaps()
    laplace = pyrobnn.Laplace(model, "full").fit(
        *data, num_steps=400, learning_rate=0.1, progress=False
    )
    torch.testing.assert_close(laplace.mean["weight"][:, 0], mean, atol=1e-3, rtol=0)
    torch.testing.assert_close(laplace.stddev["weight"][:, 0].square(), variance)
    in_batches = fitted_guide(model, *data, batch_size=10, steps=2500).posterior()
    assert_near(in_batches, "weight", mean, variance)
    sgld = MCMC(kernels.SGLD(model, batch_size=20), 3000, num_chains=2, progress=False).run(*data)
    assert_mean(sgld.get_samples(True)["weight"][..., 0], mean, chained=True)


def test_missing_values_are_imputed_as_in_pyro():
    model, (data, mean, variance) = two_outputs("obs_mask"), with_gaps()
    x, y, seen = data
    expected, spread = x[:, None] * mean, x[:, None].square() * variance + 0.25
    draws = nuts(model, *data).get_samples(True)["y_unobserved"]
    assert_posterior(draws[..., ~seen][..., :5], expected[~seen][:5], spread[~seen][:5])
    guide = fitted_guide(model, *data)
    assert (guide.median()["y_unobserved"] - expected)[~seen].abs().max() < 0.15
    filled = guide.posterior().predict(*data, site="y").mean
    torch.testing.assert_close(filled[seen], y[seen])
    assert (filled - expected)[~seen].abs().max() < 0.2
    assert guide.posterior().predict(x, None, seen, site="y").aleatoric == pytest.approx(0.25)


@pytest.mark.parametrize("kind", [guides.AutoMeanField, autoguide.AutoNormal])
def test_obs_mask_under_pyros_own_loss_predicts_too(kind):
    model, ((x, y, seen), _, _) = two_outputs("obs_mask"), with_gaps()
    guide = kind(model)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    for _ in range(3):
        svi.step(x, y.nan_to_num(), seen)
    posterior = Posterior.from_guide(model, guide)
    assert_mean(posterior.predict(torch.ones(1)).means[:, 0], posterior.mean["weight"][:, 0])


def test_missing_labels_and_impossible_fillers():
    def model(y, seen):
        p = pyro.sample("p", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("data", len(seen)):
            pyro.sample("y", dist.Categorical(p), obs=y, obs_mask=seen)

    y = torch.tensor([0, 0, -9, 1, -9, 0, 2, 0])
    exact = dist.Dirichlet(torch.tensor([5.0, 2.0, 2.0]))
    mcmc = nuts(model, y, y >= 0)
    assert_posterior(mcmc.get_samples(True)["p"], exact.mean, exact.variance)
    found = exported(mcmc.posterior(), y, y >= 0)
    assert found["observed_data"]["y_observed"].values.tolist() == [0, 0, 1, 0, 2, 0]
    assert found["posterior_predictive"]["y_observed"].shape == (2, 400, 6)
    found = fitted_guide(model, y, y >= 0).posterior().mean["p"]
    torch.testing.assert_close(found, exact.mean, atol=0.03, rtol=0)


def missing_inputs(x, seen, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x, obs_mask=seen)
        pyro.sample("y", dist.Normal(x + b, 0.5), obs=y)


def test_a_missing_input_is_inferred_on_training_rows_and_drawn_afresh_on_new_ones(tmp_path):
    x, seen = torch.randn(8), torch.arange(8) % 2 == 0
    y, x = x + 1 + 0.5 * torch.randn(8), x.where(seen, math.nan)
    variances = torch.where(seen, 0.25, 1.25)
    precision = 1 + (1 / variances).sum()
    mean = ((y - x.nan_to_num()) / variances).sum() / precision
    mcmc = nuts(missing_inputs, x, seen, y, draws=1000)
    assert_posterior(mcmc.get_samples(True)["b"], mean, 1 / precision)
    assert mcmc.sample_stats()["tree_depth"].float().mean() < 4  # no flat direction
    posterior = reloaded(mcmc.posterior(), tmp_path)
    imputed = posterior.predict(x, seen, y, site="x").means.unflatten(0, (2, -1))
    assert_mean(imputed[..., ~seen], 0.8 * (y - mean)[~seen], chained=True)
    other = (-x, seen)  # as many rows, and the same gaps
    draws = posterior.predict(*other).means.unflatten(0, (2, -1))
    assert_posterior(draws, mean - x.nan_to_num(), 1 / precision + ~seen)
    guide = fitted_guide(missing_inputs, x, seen, y).posterior()
    assert guide.mean["b"] == pytest.approx(float(mean), abs=0.3 / float(precision) ** 0.5)
    assert guide.stddev["x_unobserved"].max() < 0.5


def test_nan_that_no_mask_hides_is_still_refused():
    model, ((x, y, seen), _, _) = two_outputs("handler"), with_gaps()
    everything = torch.ones_like(seen)
    svi = SVI(model, guides.AutoMeanField(model), compile="graph")
    for _ in range(3):
        svi.step(x, y, seen)
    for run in (svi.step, partial(nuts, model), svi.guide.posterior().log_likelihood):
        with pytest.raises(ValueError, match=r"y has \d+ non-finite"):
            run(x, y, everything)
    with pytest.raises(ValueError, match="x has 40 non-finite"):
        svi.guide.posterior().predict(x * math.nan)


def noisy_rows(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 0.4))
        pyro.sample("y", dist.Normal(w * x + z, 0.3), obs=y)


@pytest.mark.parametrize("compile", [False, "graph"])
def test_a_latent_for_each_row_is_drawn_afresh_on_request(compile):
    draws = {"w": torch.ones(2), "z": torch.full((2, 6), 9.0)}
    posterior, new = Posterior.from_samples(noisy_rows, draws), torch.tensor([1.0, 2.0])
    for _ in range(2):
        found = posterior.predict(new, resample=["z"], num_samples=4000, compile=compile)
        assert_moments(found.sample(), new, 0.25 * torch.eye(2))
    assert posterior.predict(new, resample="z*").num_samples == 500
    terms = posterior.log_likelihood(new, new, resample=["z"], num_samples=4000)["y"]
    assert_mean(terms.exp(), dist.Normal(0.0, 0.5).log_prob(torch.zeros(2)).exp())
    with pytest.raises(ValueError, match=r"resample=\['z'\]"):
        posterior.predict(new)
    with pytest.raises(ValueError, match=r"no draws of \['z'\].*resample=\['z'\]"):
        Posterior.from_samples(noisy_rows, {"w": torch.ones(2)}, new, new).predict(new)
    with pytest.raises(ValueError, match="'u' in resample matches no latent site"):
        posterior.predict(torch.ones(6), resample=["u"])


def groups(group, y=None, count=3):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("group", count):
        effect = pyro.sample("effect", dist.Normal(1.0, spread))
    with pyro.plate("data", len(group)):
        pyro.sample("y", dist.Normal(effect[group], 0.5), obs=y)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        partial(poutine.reparam, config={"effect": LocScaleReparam(0.0)}),
        lambda m: AutoReparam(centered=0.0)(m),
    ],
)
def test_a_new_group_has_an_effect_of_its_own_which_its_rows_share(wrap, tmp_path):
    model, group, y = wrap(groups), torch.arange(9) % 3, torch.randn(9)
    mcmc = nuts(model, group, y, draws=100)
    posterior, draws = reloaded(mcmc.posterior(), tmp_path), mcmc.get_samples()
    theirs = Predictive(model, draws, return_sites=["effect"])(group)["effect"].reshape(-1, 3)
    torch.testing.assert_close(posterior.predict(group).means, theirs[:, group])
    assert pointwise(exported(posterior, group, y)).shape == (200, 9)
    new = posterior.predict(torch.tensor([0, 0, 1]), count=2, resample=["effect"], num_samples=4000)
    between = draws["spread"].square().mean() * torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    assert_moments(new.means, torch.ones(3), between)


def subsampled(style):
    f = BayesianNet(nn.Linear(1, 1, bias=False), priors.Normal(1.0))

    def model(x, y=None):
        plate = pyro.plate("data", len(x), subsample_size=4)
        if style == "before":
            mean = f(x[plate.indices]).squeeze(-1)
        elif style == "all":
            mean = f(x).squeeze(-1)[plate.indices]
        else:
            g = f.draw()
        with plate as rows:
            if style == "inside":
                mean = g(pyro.subsample(x, event_dim=1)).squeeze(-1)
            pyro.deterministic("twice", 2 * mean)
            pyro.sample("y", dist.Normal(mean, 0.5), obs=None if y is None else y[rows])

    return model


@pytest.mark.parametrize("style", ["before", "all", "inside"])
def test_a_subsampled_plate_predicts_all_rows_in_their_order(style, tmp_path):
    model, x = subsampled(style), torch.randn(11, 1)
    y = x[:, 0] + 0.5 * torch.randn(11)
    posterior = reloaded(fitted_guide(model, x, y, steps=2500).posterior(), tmp_path)
    assert_near(posterior, "weight", *regression(x[:, 0], y, 0.5))
    w = posterior.sample(50)["weight"]
    posterior, w = Posterior.from_samples(model, {"weight": w}), w.reshape(-1, 1)
    for rows in (1, 3, 4, 8, 11):
        torch.testing.assert_close(posterior.predict(x[:rows]).means, w * x[:rows, 0])
    torch.testing.assert_close(posterior.predict(x, site="twice").means, 2 * w * x[:, 0])
    found = exported(posterior, x, y)
    torch.testing.assert_close(pointwise(found), dist.Normal(w * x[:, 0], 0.5).log_prob(y))
    np.testing.assert_array_equal(found["observed_data"]["y"], y)
    assert found["prior_predictive"]["y"].shape == (1, 3, 11)
    if style != "inside":
        np.testing.assert_allclose(found["posterior"]["output"][0, ..., 0], w * x[:, 0], 1e-5)
    assert pyrobnn.prior_predictive(model, x, num_samples=5).mean.shape == (11,)


def table_of_cells(y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    schools = pyro.plate("school", 5, subsample_size=2, dim=-2)
    with schools as i:
        u = pyro.sample("u", dist.Normal(b, 1.0))
        with pyro.plate("pupil", 3, subsample_size=2, dim=-1) as j:
            pyro.sample("y", dist.Normal(u + j, 1.0), obs=None if y is None else y[i[:, None], j])


def cells_guide(y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("school", 5, subsample_size=2, dim=-2) as i:
        pyro.sample("u", dist.Delta(b + i[:, None]))


@pytest.mark.filterwarnings("ignore:.*one value for each training row")  # it predicts those rows
def test_nested_subsampled_plates_with_a_latent_inside():
    y = torch.randn(5, 3)
    posterior = Posterior.from_guide(table_of_cells, cells_guide, y, num_samples=40)
    draws = posterior.sample(40)
    torch.testing.assert_close(draws["u"][..., 0], draws["b"][:, None] + torch.arange(5))
    means = draws["u"] + torch.arange(3)
    torch.testing.assert_close(posterior.predict().means, means)
    found = exported(posterior, y)
    torch.testing.assert_close(pointwise(found), dist.Normal(means, 1.0).log_prob(y).sum(2))
    assert found["observed_data"]["y"].dims == ("school", "pupil")
    shared = posterior.predict(resample=["b", "u"], num_samples=3000).means[:, :, 0]
    assert_moments(shared, torch.zeros(5), 1 + torch.eye(5))
    for kind in (autoguide.AutoNormal, guides.AutoMeanField):
        guide = kind(table_of_cells)
        SVI(table_of_cells, guide).fit(y, num_steps=5, progress=False)
        posterior = Posterior.from_guide(table_of_cells, guide, y)
        assert_mean(posterior.predict().means, posterior.mean["u"] + torch.arange(3))


def test_rows_that_the_model_draws_for_itself_are_refused():
    def model(x):
        w, rows = pyro.sample("w", dist.Normal(0.0, 1.0)), torch.randperm(len(x))[:4]
        with pyro.plate("data", len(x), subsample=rows):
            pyro.sample("y", dist.Normal(w * x[rows], 1.0))

    with pytest.raises(ValueError, match="random rows of its own choice"):
        Posterior.from_samples(model, {"w": torch.ones(2)}).predict(torch.randn(9))


def line(x, y=None):
    w, noise = pyro.sample("w", dist.Normal(0.0, 1.0)), pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(w * x, noise), obs=y)


@pytest.mark.parametrize("data_too", [False, True])
def test_a_conditioned_latent_is_no_data(data_too, tmp_path):
    x, y, noise = torch.randn(10), torch.randn(10), torch.tensor(0.5)
    model = poutine.condition(line, {"noise": noise} | ({"y": y} if data_too else {}))
    args = (x,) if data_too else (x, y)
    mcmc = nuts(model, *args)
    assert_posterior(mcmc.get_samples(True)["w"], *regression(x, y, 0.5))
    w = mcmc.get_samples()["w"]
    for posterior in (
        reloaded(mcmc.posterior(), tmp_path),
        Posterior.from_samples(model, {"w": w}),
    ):
        assert list(posterior.log_likelihood(*args)) == ["y"]
        found = exported(posterior, *args)
        assert list(found["observed_data"].data_vars) == ["y"]
        torch.testing.assert_close(pointwise(found), dist.Normal(w[:, None] * x, 0.5).log_prob(y))
    if not data_too:
        laplace = pyrobnn.Laplace(model, "full").fit(
            *args, num_steps=300, learning_rate=0.1, progress=False
        )
        assert_near(laplace, "w", *regression(x, y, 0.5))
        assert pyrobnn.prior_predictive(model, x).aleatoric == pytest.approx(0.25)


def test_a_series_that_is_observed_by_condition_stays_data():
    def series():
        drift, level = pyro.sample("drift", dist.Normal(0.0, 1.0)), 0.0
        for t in range(3):
            level = pyro.sample(f"y_{t}", dist.Normal(level + drift, 1.0))

    y, drift = torch.tensor([1.0, 3.0, 2.0]), torch.randn(40)
    model = poutine.condition(series, {f"y_{t}": y[t] for t in range(3)})
    found = exported(Posterior.from_samples(model, {"drift": drift}))
    steps = y.diff(prepend=torch.zeros(1))
    torch.testing.assert_close(pointwise(found), dist.Normal(drift[:, None], 1.0).log_prob(steps))


def test_an_intervention_applies_around_the_model_and_around_the_prediction(tmp_path):
    x, draws = torch.ones(2), {"w": torch.ones(3), "noise": torch.ones(3)}
    posterior, fixed = Posterior.from_samples(line, draws), {"w": torch.tensor(5.0)}
    assert reloaded(posterior, tmp_path, poutine.do(line, fixed)).predict(x).mean.tolist() == [5, 5]
    for handler in (poutine.do, poutine.condition):
        assert posterior.predict(x).mean.tolist() == [1, 1]
        with handler(data=fixed):
            assert posterior.predict(x).mean.tolist() == [5, 5]
    with pytest.warns(PyrobnnWarning, match="Wrap the model instead"), poutine.do(data=fixed):
        kernels.NUTS(line).potential_on((x, x), {})
    # The data say nothing of a site whose value is overridden.
    assert_posterior(nuts(poutine.do(line, fixed), x, 5 * x).get_samples(True)["w"], 0.0, 1.0)


def test_a_latent_under_a_false_mask_has_a_flat_prior():
    def model(y):
        with poutine.mask(mask=False):
            w = pyro.sample("w", dist.Normal(0.0, 0.01))
        with pyro.plate("data", 4):
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    y = torch.randn(4) + 3
    assert_posterior(nuts(model, y).get_samples(True)["w"], y.mean(), 0.25)
    assert_near(fitted_guide(model, y).posterior(), "w", y.mean(), 0.25)


def test_a_scale_weighs_rows_in_the_fit_and_not_in_the_score():
    def model(x, y, weight):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)), poutine.scale(scale=weight):
            pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    x, y, weight = torch.randn(6), torch.randn(6), torch.arange(1, 7)
    exact = regression(x.repeat_interleave(weight), y.repeat_interleave(weight), 1.0)
    mcmc = nuts(model, x, y, weight.float())
    assert_posterior(mcmc.get_samples(True)["w"], *exact)
    expected = dist.Normal(mcmc.get_samples()["w"][:, None] * x, 1.0).log_prob(y)
    torch.testing.assert_close(
        pointwise(exported(mcmc.posterior(), x, y, weight.float())), expected
    )


def test_a_loop_over_rows_has_a_term_for_each():
    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        for row in pyro.plate("data", len(y)):
            pyro.sample(f"y_{row}", dist.Normal(w, 1.0), obs=y[row])
            pyro.factor(f"f_{row}", -w.abs())

    y, w = torch.randn(3), torch.randn(40, 1)
    found = pointwise(exported(Posterior.from_samples(model, {"w": w}), y))
    torch.testing.assert_close(found, dist.Normal(w, 1.0).log_prob(y) - w.abs())


@pytest.mark.parametrize("loss", [pyrobnn.ELBO, Trace_ELBO])
def test_a_subsampled_plate_with_a_parameter_and_a_missing_value_for_each_row(loss):
    def model(y, seen):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 5, subsample_size=2) as rows:
            shift = pyro.param("shift", torch.arange(5.0), event_dim=0)
            pyro.sample("y", dist.Normal(w + shift, 1.0), obs=y[rows], obs_mask=seen[rows])

    y, seen = torch.randn(5), torch.arange(5) != 1
    svi = SVI(model, guides.AutoMeanField(model), loss=loss(), compile="graph")
    svi.fit(y, seen, num_steps=20, progress=False)
    posterior = svi.guide.posterior()
    means = posterior.sample(4, seed=0)["w"][:, None] + pyro.param("shift").detach()
    found = posterior.log_likelihood(y, seen, num_samples=4, seed=0)["y_observed"]
    torch.testing.assert_close(found, dist.Normal(means, 1.0).log_prob(y) * seen)
