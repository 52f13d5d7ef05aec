import numpy as np
import pyro.distributions as dist
import pytest
import scoringrules
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from pyrobnn import Prediction, evaluation
from pyrobnn.evaluation import terms
from tests.problems import assert_mean


@given(seed=st.integers(0, 100), classes=st.integers(2, 5))
def test_class_scores_match_scikit_learn(seed, classes):
    torch.manual_seed(seed)
    prediction = Prediction(dist.Categorical(logits=2 * torch.randn(3, 60, classes).double()))
    y, probs = torch.randint(classes, (60,)).numpy(), prediction.probs.numpy()
    hits, confidence = probs.argmax(1) == y, probs.max(1)
    frequency, stated = calibration_curve(hits, confidence, n_bins=15)
    counts = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    assert evaluation.scores(prediction, y[:, None]) == pytest.approx(
        {
            "log_likelihood": -metrics.log_loss(y, probs, labels=range(classes)),
            "accuracy": metrics.accuracy_score(y, probs.argmax(1)),
            "calibration_error": np.average(abs(frequency - stated), weights=counts[counts > 0]),
        }
    )


def test_regression_scores_match_scipy():
    loc, y = torch.randn(1, 200).double(), np.random.default_rng(0).normal(size=200)
    reference, levels = stats.norm(loc[0], 0.7), np.arange(1, 16) / 16
    lower, upper = reference.interval(0.9)
    below = (y <= reference.ppf(levels[:, None])).mean(1)
    assert evaluation.scores(Prediction(dist.Normal(loc, 0.7)), y[:, None]) == pytest.approx(
        {
            "log_likelihood": reference.logpdf(y).mean(),
            "rmse": metrics.root_mean_squared_error(y, loc[0]),
            "interval_coverage": ((lower <= y) & (y <= upper)).mean(),
            "calibration_error": abs(below - levels).mean(),
        }
    )


def test_counts_from_the_prediction_itself_are_calibrated():
    prediction = Prediction(dist.Poisson(torch.rand(1, 4000) * 2))
    y = prediction.sample()[0]
    assert evaluation.calibration_error(prediction, y) < 2 / 4000**0.5
    assert evaluation.calibration_error(prediction, y + 1) > 0.1


@pytest.mark.parametrize("uncertainty", ["epistemic", "total"])
def test_the_roc_area_is_the_chance_that_an_unfamiliar_row_is_less_certain(uncertainty):
    near, far = (
        Prediction(dist.Normal(s * torch.randn(5, 30), torch.rand(30) + 0.1)) for s in (1, 1.5)
    )
    a, b = (p.epistemic if uncertainty == "epistemic" else p.variance for p in (near, far))
    assert evaluation.ood_auroc(near, far, uncertainty) == pytest.approx(
        (b[:, None] > a).double().mean().item()
    )


def test_a_score_of_the_wrong_kind_is_refused():
    with pytest.raises(ValueError, match="use rmse"):
        evaluation.accuracy(Prediction(dist.Normal(torch.zeros(1, 2), 1.0)), [0, 1])
    with pytest.raises(ValueError, match="use accuracy"):
        evaluation.rmse(Prediction(dist.Bernoulli(logits=torch.zeros(1, 2))), [0, 1])


@given(st.integers(2, 6))
def test_the_brier_score_agrees_with_scikit_learn(classes):
    prediction = Prediction(dist.Categorical(logits=torch.randn(3, 40, classes).double()))
    y = torch.arange(40) % classes
    expected = metrics.brier_score_loss(y, prediction.probs)
    assert evaluation.brier_score(prediction, y) == pytest.approx(expected)
    labels = Prediction(dist.Bernoulli(logits=torch.randn(3, 40, classes).double()))
    y = torch.randint(2, (40, classes))
    expected = metrics.brier_score_loss(y.flatten(), labels.probs[..., 1].flatten())
    assert evaluation.brier_score(labels, y) == pytest.approx(expected)


@given(st.integers(1, 5), st.integers(1, 3))
def test_the_crps_of_a_weighted_gaussian_mixture_agrees_with_scoringrules(draws, outputs):
    loc, scale = 3 * torch.randn(draws + 1, 7, outputs), 0.1 + torch.rand(draws + 1, 7, outputs)
    parts = [Prediction(dist.Normal(loc[rows], scale[rows])) for rows in (slice(1), slice(1, None))]
    prediction, y = Prediction.mixture(parts, [0.7, 0.3]), torch.randn(7, outputs)
    columns = (v.movedim(0, -1).double().numpy() for v in (loc, scale))
    weights = np.broadcast_to([0.7, *[0.3 / draws] * draws], (7, outputs, draws + 1))
    expected = scoringrules.crps_mixnorm(y.double().numpy(), *columns, weights)
    assert evaluation.crps(prediction, y) == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("draws", "exact"),
    [
        (
            dist.StudentT(4.0, torch.ones(1, 50), 2.0),
            lambda y: scoringrules.crps_t(y, 4.0, 1.0, 2.0),
        ),
        (dist.Poisson(torch.full((1, 50), 3.0)), lambda y: scoringrules.crps_poisson(y, 3.0)),
        (dist.Normal(torch.ones(600, 50), 2.0), lambda y: scoringrules.crps_normal(y, 1.0, 2.0)),
    ],
)
def test_the_sampled_crps_agrees_with_scoringrules(draws, exact):
    y = draws.sample()[0].double()
    assert_mean(terms.crps(Prediction(draws), y) - torch.tensor(exact(y.numpy())), 0.0)


def test_the_width_of_an_interval_is_scipys():
    prediction = Prediction(dist.StudentT(3.0, torch.randn(1, 2), torch.tensor([1.0, 3.0])))
    expected = 2 * np.diff(stats.t.interval(0.8, 3)).item()
    assert evaluation.interval_width(prediction, 0.8) == pytest.approx(expected, rel=1e-5)


def test_the_reliability_diagram_agrees_with_scikit_learn():
    prediction = Prediction(dist.Categorical(logits=2 * torch.randn(2, 300, 4).double()))
    y, (confidence, best) = torch.randint(4, (300,)), prediction.probs.max(-1)
    found = evaluation.reliability(prediction, y, 8)
    observed, stated = calibration_curve(best == y, confidence, n_bins=8)
    np.testing.assert_allclose([found.stated, found.observed], [stated, observed])
    assert found.counts.sum() == 300


def test_risk_is_the_error_of_the_surest_rows():
    prediction = Prediction(dist.Categorical(logits=torch.randn(2, 30, 3)))
    y, order = torch.randint(3, (30,)), prediction.entropy.argsort()
    guesses = prediction.probs.argmax(-1)
    expected = [metrics.zero_one_loss(y[order[:n]], guesses[order[:n]]) for n in range(1, 31)]
    curve = evaluation.risk_coverage(prediction, y)
    assert curve.risk.tolist() == pytest.approx(expected)
    assert (curve.area, curve.coverage[2]) == pytest.approx((np.mean(expected), 0.1))


def test_rows_that_tie_share_their_risk_whatever_their_order():
    prediction = Prediction(dist.Normal(torch.zeros(1, 3), torch.tensor([2.0, 1.0, 1.0])))
    for y in ([3.0, 0.0, 2.0], [3.0, 2.0, 0.0]):
        assert evaluation.risk_coverage(prediction, y).risk.tolist() == pytest.approx(
            [2, 2, 13 / 3]
        )
