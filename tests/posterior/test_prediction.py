import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyrobnn import Posterior, Prediction
from tests.problems import ONE_WEIGHT, assert_mean


def column(*values):
    return torch.tensor(values)[:, None]


def test_the_linear_problem_splits_its_variance_exactly():
    # Evenly spaced quantiles stand in for the posterior, with no Monte Carlo error to speak of.
    scores = torch.special.ndtri((torch.arange(20_000) + 0.5) / 20_000)
    weights = {"weight": 11 / 15 + scores / 15**0.5}
    posterior = Posterior.from_samples(ONE_WEIGHT.model(), weights)
    prediction, exact = posterior.predict(torch.tensor([[2.0]])), stats.norm(1.4667, 1.2667**0.5)
    found = [prediction.mean, prediction.epistemic, prediction.aleatoric, prediction.variance]
    assert torch.cat(found).tolist() == pytest.approx([1.4667, 0.2667, 1, 1.2667], abs=1e-4)
    assert torch.cat(prediction.interval(0.9)).tolist() == pytest.approx(
        exact.interval(0.9), abs=2e-4
    )
    assert prediction.log_prob([3.0]).item() == pytest.approx(exact.logpdf(3), abs=2e-4)


def test_a_mixture_is_never_collapsed_to_one_gaussian():
    prediction = Prediction(dist.Normal(column(0.0, 1.0), column(0.1, 1.0)))
    assert (prediction.mean.item(), prediction.epistemic.item()) == (0.5, 0.25)
    density = (stats.norm.pdf(0, 0, 0.1) + stats.norm.pdf(0, 1, 1)) / 2
    assert prediction.log_prob([0.0]).item() == pytest.approx(math.log(density))


def test_one_draw_has_a_finite_variance():
    prediction = Prediction(dist.Normal(column(3.0), 2.0))
    assert (prediction.epistemic.item(), prediction.variance.item()) == (0, 4)


@pytest.mark.parametrize(
    "draws",
    [
        dist.Categorical(probs=torch.eye(2)[:, None]),
        dist.Categorical(logits=torch.tensor([[[90.0, 0]], [[0, 30.0]]])),
        dist.Bernoulli(logits=column(-90.0, 30.0)),
    ],
)
def test_opposed_certain_draws_are_all_epistemic(draws):
    prediction = Prediction(draws)
    assert prediction.probs.tolist() == [[0.5, 0.5]]
    found = [
        prediction.entropy,
        prediction.epistemic,
        prediction.aleatoric,
        -prediction.log_prob([1]),
    ]
    assert torch.cat(found).tolist() == pytest.approx(
        [math.log(2)] * 2 + [0, math.log(2)], abs=1e-5
    )


FAMILIES = {
    "normal": (lambda a, b: dist.Normal(a, b), lambda a, b: stats.norm(a, b)),
    "student": (lambda a, b: dist.StudentT(1.5, a, b), lambda a, b: stats.t(1.5, a, b)),
    "cauchy": (lambda a, b: dist.Cauchy(a, b), lambda a, b: stats.cauchy(a, b)),
    "poisson": (lambda a, b: dist.Poisson(a), lambda a, b: stats.poisson(a)),
    "negative binomial": (
        lambda a, b: dist.NegativeBinomial(b, logits=(a / b).log()),
        lambda a, b: stats.nbinom(b, b / (a + b)),
    ),
}
POSITIVE = st.lists(st.floats(0.0625, 200, width=32), min_size=3, max_size=3)


@pytest.mark.parametrize("family", FAMILIES)
@given(first=POSITIVE, second=POSITIVE, level=st.floats(0.01, 0.99))
def test_quantiles_invert_the_mixtures_cdf(family, first, second, level):
    ours, theirs = FAMILIES[family]
    prediction = Prediction(ours(column(*first).double(), column(*second).double()))
    reference, quantile = (
        theirs(np.array(first), np.array(second)),
        prediction.quantile(level).item(),
    )
    step = 1 if prediction.is_discrete else 1e-9
    assert (
        reference.cdf(quantile - step).mean() - 1e-9
        <= level
        <= reference.cdf(quantile).mean() + 1e-9
    )
    assert prediction.cdf([quantile]).item() == pytest.approx(reference.cdf(quantile).mean())


def test_a_family_without_a_cdf_gets_quantiles_from_samples():
    quantile = Prediction(dist.Gamma(column(2.0, 9.0), 1.0)).quantile(0.3).item()
    assert stats.gamma([2, 9]).cdf(quantile).mean() == pytest.approx(
        0.3, abs=4 * (0.21 / 4000) ** 0.5
    )


def test_several_outputs_keep_their_axis_and_are_scored_jointly():
    loc = torch.randn(4, 5, 2)
    prediction, y = Prediction(dist.Normal(loc, 1.0).to_event(1)), torch.randn(5, 2)
    assert prediction.mean.shape == prediction.interval()[0].shape == (5, 2)
    expected = stats.norm.pdf(y, loc).prod(-1).mean(0)
    assert prediction.log_prob(y).exp().tolist() == pytest.approx(expected, rel=1e-5)


def test_samples_have_the_mixtures_moments():
    prediction = Prediction(dist.Normal(torch.randn(4000, 2), 2.0))
    assert_mean((prediction.sample() - prediction.mean) ** 2, prediction.variance)


@pytest.mark.parametrize("family", ["normal", "student"])
def test_rescaling_changes_units(family):
    prediction = Prediction(FAMILIES[family][0](torch.randn(4, 5), 0.5))
    moved, y = prediction.rescale(np.float64(10), 3), torch.randn(5)
    torch.testing.assert_close(moved.log_prob(10 + 3 * y), prediction.log_prob(y) - math.log(3))
    torch.testing.assert_close(moved.quantile(0.2), 10 + 3 * prediction.quantile(0.2))


def test_misuse_is_named():
    real = Prediction(dist.Normal(torch.zeros(2, 3), 1.0))
    classes = Prediction(dist.Categorical(logits=torch.zeros(2, 3, 4)))
    for action, message in [
        (lambda: real.log_prob(torch.zeros(4)), r"\(4,\).*\(3,\)"),
        (lambda: real.log_prob([0, math.nan, 0]), "NaN"),
        (lambda: real.interval(90), "between 0 and 1"),
        (lambda: real.probs, "not over classes"),
        (lambda: real.rescale(0, [1, 2, 3]), "one for each output"),
        (lambda: classes.log_prob([0, 4, 0]), "range 0 to 3"),
        (lambda: classes.interval(), "use probs"),
        (lambda: classes.rescale(0, 1), "cannot be rescaled"),
    ]:
        with pytest.raises((ValueError, AttributeError), match=message):
            action()
