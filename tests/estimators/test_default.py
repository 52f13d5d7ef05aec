"""The default network and its sampler."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torch import nn

import pyrobnn
from pyrobnn import likelihoods, priors
from pyrobnn.estimators import BNNClassifier, BNNRegressor, noise
from pyrobnn.estimators.rows import Rows
from pyrobnn.estimators.sghmc import AdaptiveSGHMC
from pyrobnn.estimators.table_network import Basis, Layout, TableNetwork
from tests.problems import SIGMAS, assert_mean


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize(
    ("rows", "batch", "scale"), [(150, 150, 1.0), (150, 150, 0.01), (1000, 192, 2.0)]
)
def test_the_sampler_finds_the_exact_posterior_of_a_regression(rows, batch, scale):
    """One column is all but idle, so its weight keeps nearly its prior."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 4)) * [1, 1, 0.3, 0.01]
    x[:, 1] += 0.5 * x[:, 0]
    y = x @ [1, -1, 0.5, 0] + scale * random.normal(size=rows)
    covariance = np.linalg.inv(x.T @ x / scale**2 + np.eye(4))
    mean, deviation = covariance @ x.T @ y / scale**2, np.diag(covariance) ** 0.5
    net = nn.Linear(4, 1, bias=False)
    model = pyrobnn.BNN(net, priors.Normal(1.0), likelihoods.Gaussian(scale))
    model._has_checked_scale = True
    options = {"num_chains": 16, "thinning": 50, "seed": 0, "progress": False}
    mcmc = pyrobnn.MCMC(AdaptiveSGHMC(model, batch), 200, 2000, **options).run(x, y)
    scores = (mcmc.get_samples(True)["weight"][:, :, 0] - torch.tensor(mean)) / torch.tensor(
        deviation
    )
    assert_mean(scores, 0, chained=True)
    assert_mean(scores.square(), 1, chained=True)


@given(st.lists(st.integers(-50, 50) | st.just(0), min_size=3, max_size=200, unique=False))
def test_the_ramps_join_up_and_cover_the_column(cells):
    values = np.array([-51, 0.5, 51, *cells])[:, None] / 20
    starts, slopes, means, _ = Basis.of(values, Layout(1, [0], [])).ramps[:, 0].double().numpy()
    used = slopes > 0
    ends = starts[used] + 1 / slopes[used]
    np.testing.assert_allclose([*starts[used], values.max()], [values.min(), *ends], atol=1e-5)
    np.testing.assert_allclose(((values - starts) * slopes).clip(0, 1).mean(0), means, atol=1e-5)


def test_the_components_are_uncorrelated_and_of_unit_variance():
    x = stats.zscore(np.random.default_rng(0).uniform(size=(500, 5)).cumsum(1))
    found = x @ Basis.of(x, Layout(5, range(5), [])).components.numpy().T
    np.testing.assert_allclose(np.cov(found.T, ddof=0), np.eye(5), atol=0.01)


@pytest.mark.parametrize("rounding", [1, 12])
def test_a_row_that_breaks_a_tie_between_two_columns_gets_a_sane_prediction(rounding):
    random = np.random.default_rng(0)
    celsius, wind = random.uniform(0, 30, (2, 150))
    x = np.column_stack([celsius, (32 + 1.8 * celsius).round(rounding), wind])
    y = celsius - wind + random.normal(size=150)
    regressor = BNNRegressor(noise="constant", effort=0.1, random_state=0).fit(x, y)
    mean, deviation = regressor.predict([[25, 50, 15]], return_std=True)  # 50 °F is 10 °C
    assert -5 - 3 < mean < 10 + 3
    assert deviation < y.std()


def test_the_weights_for_what_is_beyond_the_data_get_no_gradient_from_it():
    x = np.random.default_rng(0).normal(size=(50, 2))
    net = TableNetwork(Basis.of(x, Layout(2, [0, 1], [])), 8, 1)
    net(torch.tensor(x).float()).sum().backward()
    assert [n for n, own in net.named_parameters() if not own.grad.any()] == ["beyond_weight"]


def test_the_triple_is_a_mixture_of_three_student_ts():
    output = torch.tensor([[1.0, -1.0, 2.0, -3.0, 3.0, -1.0, 0.5, -1.0]], dtype=torch.float64)
    latents = {"scale": torch.tensor([0.5]).double(), "tail": torch.tensor([2.0]).double()}
    triple = noise.VaryingTriple([0.25]).distribution(output[None], **latents)
    prediction, y = pyrobnn.Prediction(triple).rescale(10.0, 2.0), np.array([13.0])
    parts = stats.t(22, [12, 16, 6], 0.5 + np.array([np.exp(-0.5), 2, np.exp(-1)]))
    share = special.softmax([0, 0.5, -1])
    mean = share @ parts.mean()
    variance = share @ (parts.var() + (parts.mean() - mean) ** 2)
    found = prediction.log_prob(y).exp(), prediction.cdf(y), prediction.mean, prediction.variance
    expected = share @ parts.pdf(y), share @ parts.cdf(y), mean, variance
    np.testing.assert_allclose(torch.cat(found), expected)
    for level in (0.01, 0.3, 0.9):
        assert share @ parts.cdf(prediction.quantile(level).item()) == pytest.approx(level)
    wider = prediction.tempered(3.0)
    np.testing.assert_allclose([wider.mean.item(), wider.variance.item()], [mean, 3 * variance])


def test_each_target_has_a_triple_of_its_own():
    output, y = torch.randn(1, 5, 16).double(), torch.randn(5, 2).double()
    scale, tail = torch.tensor([[0.3, 2.0], [0.5, 20.0]]).double()
    both = noise.VaryingTriple([0.1, 0.2]).distribution(output, scale=scale, tail=tail)
    for n, floor in enumerate([0.1, 0.2]):
        own = {"scale": scale[n : n + 1], "tail": tail[n : n + 1]}
        one = noise.VaryingTriple([floor]).distribution(output[..., n::2], **own)
        torch.testing.assert_close(both.log_prob(y)[..., n], one.log_prob(y[:, n]))
        quantiles = (pyrobnn.Prediction(d).quantile(0.2) for d in (both, one))
        torch.testing.assert_close(next(quantiles)[:, n], next(quantiles))


@pytest.mark.parametrize(
    ("truth", "is_misshapen"),
    [(stats.norm(), False), (stats.expon(-1), True), (stats.uniform(-1.7, 3.4), True)],
)
def test_noise_of_another_shape_is_noticed(truth, is_misshapen):
    prediction = pyrobnn.Prediction(torch.distributions.Normal(torch.zeros(1, 1000), 1.0))
    assert noise.is_misshapen(prediction, truth.rvs(1000, random_state=0)) == is_misshapen


@pytest.mark.slow
def test_steps_are_followed_and_doubt_grows_beyond_the_data():
    random = np.random.default_rng(0)
    x, new = random.integers(20, size=(2, 600, 3)).astype(float)
    y = x[:, 0] // 2 % 2 + 0.1 * random.normal(size=600)
    fitted = BNNRegressor(random_state=0).fit(x, y)
    assert rms(fitted.predict(new) - new[:, 0] // 2 % 2) < 0.05  # a mean for each value gets 0.018
    doubt = fitted.predict_dist([[own, 9, 9] for own in (19, 25, 50, 500)]).epistemic.sqrt().numpy()
    assert (doubt[1:] > 1.5 * doubt[:-1]).all()


@pytest.mark.slow
def test_a_signal_in_the_small_differences_of_a_spectrum_is_found():
    random, waves = np.random.default_rng(0), np.linspace(0, 1, 60)
    amounts = random.normal(size=(400, 3))
    x = amounts @ [np.ones(60), 0.3 * waves, 0.02 * np.exp(-((waves - 0.5) ** 2) / 0.02)]
    x, y = x + 1e-3 * random.normal(size=x.shape), amounts[:, 2] + 0.1 * random.normal(size=400)
    assert BNNRegressor(random_state=0).fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.97


@pytest.mark.slow
def test_the_levels_of_a_large_category_are_pooled_about_as_well_as_is_possible():
    random = np.random.default_rng(0)
    effects, shops = random.normal(size=300), np.arange(1200) % 300
    y, names = effects[shops] + 2 * random.normal(size=1200), pd.Series(shops).map("shop{}".format)
    fitted = BNNRegressor(random_state=0).fit(names.to_frame(), y)
    exact = np.bincount(shops, y) / 8  # the posterior mean, whose deviation is 0.71
    found = fitted.predict_dist(names[:300].to_frame())
    assert rms(found.mean.numpy() - exact) < 0.25  # the shops' own means are 0.71 off
    assert found.epistemic.mean() == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_free_text_is_read():
    random = np.random.default_rng(0)
    words = ["the", "parcel", "came", "on", "monday", "and", "was", "box", "with", "lamp", "aunt"]
    moods = random.choice(["wonderful", "dreadful"], 500)
    notes = [" ".join(random.permutation([mood, *random.choice(words, 6)])) for mood in moods]
    table = pd.DataFrame({"note": notes, "id": [f"A{n}" for n in range(500)]})
    with pytest.warns(pyrobnn.PyrobnnWarning, match="'id' is different in every row"):
        fitted = BNNClassifier(effort=0.3, random_state=0).fit(table[:300], moods[:300])
    assert fitted.column_kinds_ == {"note": "text", "id": "unused"}
    assert fitted.score(table[300:], moods[300:]) > 0.98
    module = fitted.as_module()(torch.tensor(fitted.as_numbers(table[300:])))
    np.testing.assert_allclose(module["probs"], fitted.predict_proba(table[300:]), atol=1e-4)


@pytest.mark.slow
def test_skewed_noise_gets_the_mixture_and_keeps_its_mean():
    random = np.random.default_rng(0)
    x, new = random.normal(size=(2, 1500, 2))
    fitted = BNNRegressor(random_state=0).fit(x, x[:, 0] + random.exponential(size=1500))
    assert fitted.noise_ == "mixture"
    assert abs(np.mean(fitted.predict(new) - new[:, 0] - 1)) < SIGMAS / 1500**0.5
    levels = np.array([0.1, 0.5, 0.9])
    below = stats.expon.cdf(fitted.predict_quantiles(new, levels) - new[:, :1]).mean(0)
    assert (np.abs(below - levels) < SIGMAS * np.sqrt(levels * (1 - levels) / 1500)).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["count", "positive"])
def test_counts_and_positive_targets_come_close_to_their_true_distribution(kind):
    def truth(x):
        mean = 8 * np.exp(x[:, 0] / 2)
        return (
            stats.nbinom(3, 3 / (3 + mean)) if kind == "count" else stats.gamma(3, scale=1e6 * mean)
        )

    x, new = np.random.default_rng(0).normal(size=(2, 1000, 2))
    fitted = BNNRegressor(noise=kind, random_state=0).fit(x, truth(x).rvs(random_state=0))
    y = truth(new).rvs(random_state=1)
    best = truth(new).logpmf(y) if kind == "count" else truth(new).logpdf(y)
    lost = best - fitted.predict_dist(new).log_prob(y).numpy()
    assert lost.mean() < 20 / (2 * 1000) + SIGMAS * stats.sem(lost)  # as with 20 free parameters
    lower, upper = fitted.predict_interval(new)
    assert (lower >= 0).all()
    assert (upper % 1 == 0).all() == (kind == "count")
    module = fitted.as_module()(torch.tensor(new))
    np.testing.assert_allclose(module["mean"], fitted.predict(new), rtol=1e-4)


@pytest.mark.parametrize(("kind", "bad"), [("count", 1.5), ("count", -1), ("positive", 0)])
def test_a_target_outside_the_support_is_named(kind, bad):
    with pytest.raises(ValueError, match=f"noise='{kind}' needs .* is {bad} in row 2"):
        BNNRegressor(noise=kind).fit(np.eye(3), [1, 2, bad])


def test_whole_numbers_cannot_draw_spikes():
    y = np.random.default_rng(0).geometric(0.1, 400)
    fitted = BNNRegressor(effort=0.005, random_state=0)
    fitted._learn_targets(Rows.of(pd.DataFrame(y), y, None, ""))
    assert fitted._floors * fitted.y_spread_ == pytest.approx(0.4)
