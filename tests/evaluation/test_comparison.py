import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyrobnn
from pyrobnn import Prediction, evaluation
from tests.posterior.test_mixture import line, slopes


def test_the_table_holds_each_score_and_pairs_the_rows():
    x = torch.randn(60, 1)
    y = x[:, 0] + torch.randn(60)
    posteriors = {"off": slopes(1.9, 2.1), "right": slopes(1.0)}
    table = evaluation.compare(posteriors, pd.DataFrame(x.numpy()), y.numpy()[:, None], mass=0.8)
    assert (list(table), table.best) == (["right", "off"], "right")
    off, right = (posterior.predict(x) for posterior in posteriors.values())
    expected = {
        **evaluation.scores(off, y),
        "behind_best": (right.log_prob(y) - off.log_prob(y)).mean().item(),
        "crps": evaluation.crps(off, y),
        "interval_coverage": evaluation.interval_coverage(off, y, 0.8),
        "interval_width": evaluation.interval_width(off, 0.8),
        "risk_area": evaluation.risk_coverage(off, y).area,
    }
    assert {name: e.value for name, e in table["off"].items()} == pytest.approx(expected)
    paired = stats.sem(right.log_prob(y) - off.log_prob(y))
    assert table["off"]["behind_best"].error == pytest.approx(paired)
    assert table.to_frame().loc["off", "behind_best_se"] == table["off"]["behind_best"].error
    assert str(table["off"]["crps"]) in str(table).splitlines()[2]
    assert list(evaluation.compare([off, posteriors["right"]], x, y)) == ["1: samples", "0"]


def regression():
    scale = 0.5 + torch.rand(200)
    return dist.Normal(torch.full((1, 200), 0.6), scale), scale * torch.randn(200)


def classification():
    logits = torch.randn(200, 3)
    return dist.Categorical(logits=3 * logits[None]), dist.Categorical(logits=logits).sample()


@pytest.mark.parametrize("draw", [regression, classification])
def test_standard_errors_are_the_spread_over_fresh_rows(draw, monkeypatch):
    monkeypatch.setattr(evaluation.comparison, "_RESAMPLES", 30)
    repeats, rows = 50, []
    for _ in range(repeats):
        draws, y = draw()
        rows.append(evaluation.compare([Prediction(draws)], None, y)["0"])
    for score in rows[0].keys() - {"behind_best"}:
        values, errors = np.array([row[score] for row in rows]).T
        ratio = values.std(ddof=1) / np.sqrt(np.mean(errors**2))
        assert ratio == pytest.approx(1, abs=4 / np.sqrt(2 * repeats)), score


@pytest.mark.parametrize(
    ("estimate", "text"),
    [((1.23456, 0.0123), "1.235 ± 0.012"), ((1234.5, 321.0), "1234 ± 3.2e+02"), ((0.5, 0), "0.5")],
)
def test_an_estimate_shows_the_digits_that_its_error_allows(estimate, text):
    assert str(evaluation.Estimate(*estimate)) == text


def test_misuse_is_named():
    x, counts = torch.ones(3, 1), Prediction(dist.Poisson(torch.ones(1, 3)))
    with pytest.raises(ValueError, match="different kinds of target"):
        evaluation.compare([slopes(1.0), counts], x, x)
    with pytest.raises(ValueError, match=r"While scoring 'a': y has shape \(2, 1\)"):
        evaluation.compare({"a": slopes(1.0)}, x, x[:2])
    with pytest.raises(TypeError, match=r"Posterior or Prediction objects; got .*BNN"):
        evaluation.compare([slopes(1.0).model], x, x)


def test_a_posterior_is_not_behind_itself():
    x, y = torch.randn(20, 1), torch.randn(20)
    posterior = pyrobnn.guides.AutoMeanField(line(), init_scale=1.0).posterior(x, y)
    table = evaluation.compare({"a": posterior, "b": posterior}, x, y, num_samples=5)
    assert table["a"] == table["b"]
    with pytest.raises(TypeError, match=r"rmse needs a Prediction"):
        evaluation.rmse(posterior, y)
