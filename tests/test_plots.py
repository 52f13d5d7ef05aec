"""What is drawn is read back from the axes."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot
from scipy import stats
from torch import nn

from pyrobnn import BNN, Posterior, Prediction, evaluation, likelihoods, plots
from tests.evaluation.test_shifts import uncertain
from tests.problems import ONE_WEIGHT


@pytest.fixture(autouse=True)
def _render_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def test_bands_split_a_gaussian_interval_by_its_deviations():
    weights = 11 / 15 + stats.norm.ppf((np.arange(2000) + 0.5) / 2000) / 15**0.5
    posterior = Posterior.from_samples(ONE_WEIGHT.model(), {"weight": weights[:, None, None]})
    ax = plots.predictive_bands(posterior, np.array([2.0, 0.0, 1.0]), data=ONE_WEIGHT.data)
    inner, _, upper = (band.get_paths()[0].vertices for band in ax.collections)
    assert inner[:, 1].max() == pytest.approx(22 / 15 + 1.96 * (4 / 15) ** 0.5, abs=2e-3)
    assert upper[:, 1].max() == pytest.approx(22 / 15 + 1.96 * (19 / 15) ** 0.5, abs=2e-3)
    np.testing.assert_allclose(
        ax.lines[0].get_data(), [[0, 1, 2], [0, 11 / 15, 22 / 15]], atol=1e-5
    )
    with pytest.raises(ValueError, match="must hold one input"):
        plots.predictive_bands(posterior, torch.zeros(3, 2))


def test_a_map_has_its_first_input_across():
    model = BNN(nn.Linear(2, 1, bias=False), likelihood=likelihoods.Gaussian(1.0))
    posterior = Posterior.from_samples(model, {"weight": [[[1.0, 0.0]], [[-1.0, 0.0]]]})
    data = torch.rand(4, 2), torch.randn(4)
    ax = plots.uncertainty_map(posterior, (0, 2), (0, 9), resolution=3, data=data)
    np.testing.assert_allclose(ax.collections[0].get_array(), [[0, 1, 2]] * 3)


def test_curves_are_those_of_the_evaluation():
    y = torch.randint(3, (50,))
    predictions = {n: Prediction(dist.Categorical(logits=torch.randn(2, 50, 3))) for n in "ab"}
    ax, points = plots.reliability(predictions, y), evaluation.reliability(predictions["b"], y, 10)
    np.testing.assert_allclose(ax.lines[-1].get_data(), [points.stated, points.observed])
    count, hits = int(points.counts[0]), round(float(points.counts[0] * points.observed[0]))
    wilson = stats.binomtest(hits, count).proportion_ci(1 - 2 * stats.norm.sf(1), "wilson")
    np.testing.assert_allclose(ax.collections[-1].get_segments()[0][:, 1], wilson, atol=1e-9)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]
    risk = plots.risk_coverage(predictions["a"], y).lines[0].get_ydata()
    np.testing.assert_allclose(risk, evaluation.risk_coverage(predictions["a"], y).risk)


def test_shift_plots_show_the_response_in_order_of_amount():
    images = torch.rand(5, 3, 4)
    response = evaluation.shift_response(uncertain(), images, shift="scaling", amounts=[2, 0.5, 1])
    line = plots.shift_curves({"a": response}, "epistemic").lines[0]
    expected = [[0.5, 1, 2], response.curves["epistemic"][[1, 2, 0]]]
    np.testing.assert_allclose(line.get_data(), expected, rtol=1e-6)
    ax = plots.shift_probabilities(response, 3, class_names=["no", "yes"])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), response.probs[[1, 2, 0], 3, 1])
    assert (ax.lines[1].get_label(), len(ax.artists)) == ("yes", 3)
    with pytest.raises(ValueError, match="accuracy needs labels"):
        plots.shift_curves(response, "accuracy")
