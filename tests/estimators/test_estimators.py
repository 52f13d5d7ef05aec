import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from torch import nn

import pyrobnn
from pyrobnn import likelihoods, priors
from pyrobnn.estimators import BNNClassifier, BNNRegressor
from pyrobnn.estimators.noise import VaryingPair, VaryingStudentT
from tests.problems import SIGMAS, assert_mean, sites_of

QUICK = {"network": 8, "effort": 0.1, "random_state": 0}


def houses(rows, seed=0):
    """A table, its prices, and their true distribution, whose noise grows with the area."""
    random = np.random.default_rng(seed)
    area, town = random.uniform(-2, 2, rows), random.choice(["Ash", "Elm", "Oak"], rows)
    table = pd.DataFrame(
        {
            "area": 1e7 * (area + 5),
            "town": town,
            "idle": np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows)),
            "country": "same",
        }
    )
    truth = stats.norm(1e6 + 1e3 * (np.abs(area) + (town == "Elm")), 1e2 * np.exp(area / 2))
    return table, pd.Series(truth.rvs(random_state=random), name="price"), truth


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


TABLE, PRICES, _ = houses(200)
NEW, NEW_PRICES, TRUTH = houses(400, seed=1)


@pytest.mark.slow
def test_the_default_comes_close_to_the_true_distribution(tmp_path):
    fitted = BNNRegressor(random_state=0).fit(TABLE, PRICES)
    assert list(fitted.column_kinds_.values()) == ["number", "category", "number", "unused"]
    prediction = fitted.predict_dist(NEW)
    score = prediction.log_prob(NEW_PRICES).mean()
    constant_noise = stats.norm(TRUTH.mean(), TRUTH.var().mean() ** 0.5)
    assert score > constant_noise.logpdf(NEW_PRICES).mean()
    lower, upper = fitted.predict_interval(NEW, 0.8)
    mass = np.mean(TRUTH.cdf(upper) - TRUTH.cdf(lower))
    assert abs(mass - 0.8) < SIGMAS * (0.8 * 0.2 / len(TABLE)) ** 0.5
    np.testing.assert_allclose(prediction.cdf(upper) - prediction.cdf(lower), 0.8, atol=1e-5)

    inner = fitted.posterior_.predict(fitted.encode(NEW))
    mean, stddev = fitted.predict(NEW, return_std=True)
    np.testing.assert_allclose(mean, fitted.y_centre_ + fitted.y_spread_ * inner.mean.numpy())
    np.testing.assert_allclose(stddev, fitted.y_spread_ * inner.stddev.numpy())
    joblib.dump(fitted, tmp_path / "fitted")
    np.testing.assert_array_equal(joblib.load(tmp_path / "fitted").predict(NEW), mean)


def test_a_linear_network_gives_the_exact_predictive_distribution():
    x, y, new = TABLE[["area"]][:12], PRICES[:12], NEW[["area"]][:3]
    options = {"noise": "constant", "effort": 2, "random_state": 0}
    fitted = BNNRegressor(linear, priors.Normal(1.0), "nuts", **options).fit(x, y)
    design, ahead = (np.c_[fitted.encode(rows), np.ones(len(rows))] for rows in (x, new))
    observed, noises = stats.zscore(y), np.linspace(0.01, 5, 500)
    covariances = [design @ design.T + noise**2 * np.eye(12) for noise in noises]
    evidence = [stats.multivariate_normal(cov=c).logpdf(observed) for c in covariances]
    weights = special.softmax(evidence + stats.halfnorm.logpdf(noises))
    mean = weights @ [ahead @ design.T @ np.linalg.solve(c, observed) for c in covariances]
    draws = fitted.predict_dist(new).means.reshape(8, -1, 3)
    assert_mean(draws, y.mean() + y.std(ddof=0) * mean, chained=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "laplace", "mean_field"])
def test_a_linear_network_has_the_exact_epistemic_variance(method):
    """With 200 rows the noise is as good as known, and slope and bias are uncorrelated."""
    x, new = TABLE[["area"]], NEW[["area"]]
    fitted = BNNRegressor(linear, priors.Normal(1.0), method, noise="constant", random_state=0)
    fitted.fit(x, PRICES)
    design, ahead = (np.c_[fitted.encode(rows), np.ones(len(rows))] for rows in (x, new))
    noise = np.linalg.lstsq(design, stats.zscore(PRICES))[1][0] / (len(x) - 2)
    exact = (ahead @ np.linalg.inv(design.T @ design / noise + np.eye(2)) * ahead).sum()
    found = float(fitted.predict_dist(new).epistemic.sum()) / PRICES.var(ddof=0)
    assert found == pytest.approx(exact, rel=SIGMAS / 400**0.5)  # two variances, of 400 draws


def test_a_linear_classifier_gives_the_exact_probabilities():
    x, y = np.array([[-1.0], [0.0], [1.0], [2.0]]), np.array(["no", "yes", "no", "yes"])
    fitted = BNNClassifier(linear, priors.Normal(1.0), "nuts", random_state=0).fit(x, y)
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 201)] * 2), -1).reshape(-1, 2)
    yes = special.expit(grid @ np.c_[fitted.encode(x), np.ones(4)].T)  # by the logits' difference
    weights = np.exp(-(grid**2).sum(1) / 4) * np.where(y == "yes", yes, 1 - yes).prod(1)
    draws = fitted.predict_dist(x).means[..., 1]
    assert_mean(draws.reshape(8, -1, 4), weights @ yes / weights.sum(), chained=True)
    np.testing.assert_allclose(fitted.predict_proba(x)[:, 1], draws.mean(0))
    lower, upper = fitted.predict_interval(x, 0.5)
    inside = (lower[:, 1] <= draws.numpy()) & (draws.numpy() <= upper[:, 1])
    np.testing.assert_allclose(inside.mean(0), 0.5, atol=0.02)


def test_the_noise_is_the_student_t_of_the_manual():
    output, y = torch.randn(5, 4, dtype=torch.float64), torch.randn(5, 2, dtype=torch.float64)
    scale, tail = torch.tensor([[0.3, 2.0], [0.5, 20.0]], dtype=torch.float64)
    found = VaryingStudentT([0.01, 0.2]).distribution(output, scale=scale, tail=tail)
    half = output[:, 2:].numpy() / 2
    width = [0.01, 0.2] + scale.numpy() * np.where(half < 0, np.exp(half), 1 + half)
    np.testing.assert_allclose(found.log_prob(y), stats.t.logpdf(y, 2 + tail, output[:, :2], width))


def test_the_pair_is_the_mixture_of_two_student_ts():
    output = torch.tensor([[-1.0, -2.0, 3.0, 1.0, -1.2]], dtype=torch.float64)
    half, tail = torch.tensor([0.5]).double(), torch.tensor([7.0]).double()
    pair = VaryingPair([0.0]).distribution(output[None], scale=half, tail=tail)
    prediction, y = pyrobnn.Prediction(pair).rescale(10.0, 2.0), np.array([9.0])
    parts, share = stats.t(9, [8, 16], [np.exp(-1), 1.5]), special.expit([1.2, -1.2])
    mean = share @ parts.mean()
    variance = share @ (parts.var() + (parts.mean() - mean) ** 2)
    found = prediction.log_prob(y).exp(), prediction.cdf(y), prediction.mean, prediction.variance
    expected = share @ parts.pdf(y), share @ parts.cdf(y), mean, variance
    np.testing.assert_allclose(torch.cat(found), expected)
    assert share @ parts.cdf(prediction.quantile(0.9).item()) == pytest.approx(0.9)
    assert_mean((pair.sample((4000,)) < -0.5).double(), expected[1])


RANDOM = np.random.default_rng(0)
LINE, IS_RARE = RANDOM.normal(size=(300, 1)), RANDOM.random(300) < 0.2
TWO_MODES = {
    "mostly zeros": IS_RARE * RANDOM.gamma(5, 20, 300),
    "a second mode": LINE[:, 0] + 8 * IS_RARE + 0.2 * RANDOM.normal(size=300),
}


@pytest.mark.parametrize("name", TWO_MODES)
def test_a_second_mode_is_not_written_off_as_outliers(name):
    y = TWO_MODES[name]
    fitted = BNNRegressor(8, method="ensemble", effort=0.5, random_state=0).fit(LINE, y)
    assert fitted.noise_ == "mixture"
    assert_mean(torch.tensor(y - fitted.predict(LINE)), 0)
    assert_mean(torch.tensor(y > fitted.predict_interval(LINE)[1]).double(), 0.05)


def test_a_noise_that_does_not_suit_the_rows_is_warned_of():
    with pytest.warns(pyrobnn.PyrobnnWarning, match="off by -0.* another noise than 'varying'"):
        BNNRegressor(8, method="ensemble", noise="varying", effort=0.3).fit(
            LINE, TWO_MODES["mostly zeros"]
        )


def test_a_short_run_finds_a_large_constant_noise():
    y = np.random.default_rng(1).normal(size=300)
    fitted = BNNRegressor(noise="constant", **QUICK).fit(LINE, y)
    assert fitted.predict(LINE, True)[1].mean() == pytest.approx(1, abs=SIGMAS / 600**0.5)


def test_a_prior_for_weights_leaves_the_relevances_their_own():
    fitted = BNNRegressor(prior=priors.Normal(3.0), **QUICK).fit(TABLE, PRICES)
    sites = sites_of(fitted.posterior_.model, torch.zeros(1, 6).double())
    assert (sites["0.weight"]["fn"].stddev == 3).all()
    assert (sites["0.log_relevance"]["fn"].stddev == 1).all()


def own_method(model, x, y):
    assert isinstance(model.likelihood, VaryingStudentT)
    return pyrobnn.Ensemble(model, 2).fit(x, y, num_steps=300, progress=False)


@pytest.mark.parametrize("method", ["ensemble", "laplace", "mean_field", own_method])
def test_each_method_learns_the_curve(method):
    fitted = BNNRegressor(16, method=method, effort=0.3, random_state=0).fit(TABLE, PRICES)
    assert fitted.score(NEW, NEW_PRICES) > 0.8  # a straight line gets 0.4, and the truth 0.96
    np.testing.assert_array_equal(fitted.predict(NEW), fitted.predict(NEW))
    assert (fitted.predict_dist(NEW).epistemic > 0).all()


def test_a_module_is_copied_and_its_outputs_choose_the_noise():
    net = nn.Linear(6, 1)
    before = net.weight.clone()
    fitted = BNNRegressor(net, method="ensemble", effort=0.05).fit(TABLE, PRICES)
    assert isinstance(fitted.posterior_.model.likelihood, likelihoods.Gaussian)
    assert torch.equal(net.weight, before)


def test_the_seed_alone_decides_whatever_holds_the_data():
    numbers, state = TABLE[["area", "idle"]], torch.get_rng_state()
    first = BNNRegressor(**QUICK).fit(numbers, PRICES).predict(numbers)
    assert torch.equal(state, torch.get_rng_state())
    with torch.no_grad():
        second = BNNRegressor(**QUICK).fit(numbers.to_numpy(), PRICES.to_numpy()[:, None])
    np.testing.assert_array_equal(second.predict(numbers.to_numpy()), first)


def test_several_targets_keep_their_own_units():
    both = pd.DataFrame({"price": PRICES, "tiny": 1e-20 * TABLE["area"]})
    fitted = BNNRegressor(**QUICK | {"effort": 0.3}).fit(TABLE, both)
    assert fitted.score(NEW, np.c_[NEW_PRICES, 1e-20 * NEW["area"]]) > 0.9
    lower, upper = fitted.predict_interval(NEW)
    assert ((lower < fitted.predict(NEW)) & (fitted.predict(NEW) < upper)).all()


def test_several_targets_keep_their_own_labels():
    def labels(table):
        return pd.DataFrame({"town": table["town"], "large": table["area"] > 5e7})

    fitted = BNNClassifier(**QUICK).fit(TABLE, labels(TABLE))
    is_right = (fitted.predict(NEW) == labels(NEW).to_numpy()).all(1)
    assert fitted.score(NEW, labels(NEW)) == is_right.mean() > 0.94
    for probs, classes in zip(fitted.predict_proba(NEW), fitted.classes_, strict=True):
        assert probs.shape[1] == len(classes)
        np.testing.assert_allclose(probs.sum(1), 1)


def test_wild_targets_do_not_bend_the_fit():
    spoilt = PRICES.where(np.arange(200) % 40 > 0, 1e12)
    fitted = BNNRegressor(**QUICK | {"effort": 0.3}).fit(TABLE, spoilt)
    assert fitted.score(NEW, NEW_PRICES) > 0.8


def test_more_columns_than_rows():
    x = np.random.default_rng(0).normal(size=(240, 60))
    fitted = BNNRegressor(**QUICK | {"effort": 0.5}).fit(x[:40], x[:40, 7])
    assert fitted.score(x[40:], x[40:, 7]) > 0.8  # ridge regression is held to about 40 / 60


@pytest.mark.slow
def test_a_pipeline_is_cross_validated_in_other_processes():
    x = np.random.default_rng(0).normal(size=(100, 3))
    pipeline = make_pipeline(PCA(), BNNClassifier(method="ensemble", **QUICK))
    labels = np.where(x[:, 0] > 0, "up", "down")
    assert cross_val_score(pipeline, x, labels, cv=2, n_jobs=2, error_score="raise").min() > 0.85


@pytest.mark.parametrize(
    ("estimator", "y", "cause"),
    [
        (BNNRegressor(), PRICES.where(PRICES.index != 3), "'price' is missing.* first in row 3"),
        (BNNRegressor(), TABLE["town"], "'town' must hold real numbers.*BNNClassifier"),
        (BNNRegressor(), PRICES * np.inf, "'price' is infinite"),
        (BNNRegressor(), PRICES[:5], r"200 rows, but y has shape \(5, 1\)"),
        (BNNClassifier(), ["a", np.nan] * 100, "y is missing"),
        (BNNClassifier(), PRICES, "'price' must hold labels"),
        (BNNClassifier(), TABLE["country"], "'country' has only one class"),
        (BNNRegressor(method="magic"), PRICES, "method must be one of"),
        (BNNRegressor(method=lambda *_: 3), PRICES, "must return a Posterior"),
        (BNNRegressor(noise="loud"), PRICES, "noise must be one of"),
        (BNNRegressor(effort=0), PRICES, "effort"),
        (BNNRegressor("deep"), PRICES, "network must be"),
        (BNNRegressor(nn.Linear(4, 1)), PRICES, "has 6 columns"),
        (BNNRegressor(nn.Linear(6, 3)), PRICES, "has 3 output"),
    ],
)
def test_a_mistake_is_named(estimator, y, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        clone(estimator).fit(TABLE, y)


def test_a_failed_fit_leaves_the_last_one_and_other_columns_are_refused():
    fitted = BNNRegressor(method="ensemble", **QUICK).fit(TABLE, PRICES)
    before = fitted.predict(NEW)
    with pytest.raises(ValueError, match="missing"):
        fitted.fit(TABLE[["area"]], PRICES * np.nan)
    np.testing.assert_array_equal(fitted.predict(NEW), before)
    with pytest.raises(ValueError, match="town"):
        fitted.predict(NEW.drop(columns="town"))
