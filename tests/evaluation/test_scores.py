import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import calibration, metrics

from pyrobnn import Prediction, evaluation


@given(seed=st.integers(0, 100), classes=st.integers(2, 5))
def test_class_scores_match_scikit_learn(seed, classes):
    torch.manual_seed(seed)
    prediction = Prediction(dist.Categorical(logits=2 * torch.randn(3, 60, classes).double()))
    y, probs = torch.randint(classes, (60,)).numpy(), prediction.probs.numpy()
    hits, confidence = probs.argmax(1) == y, probs.max(1)
    frequency, stated = calibration.calibration_curve(hits, confidence, n_bins=15)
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
