import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyrobnn
from pyrobnn import BNN, likelihoods
from pyrobnn.evaluation import Conformal
from tests.evaluation.test_calibration import identity
from tests.problems import assert_mean, mlp


def covered(conformal, x, y):
    if conformal.score in ("probability", "adaptive"):
        return conformal.sets(x).gather(-1, y[..., None].long())[..., 0]
    lower, upper = conformal.interval(x)
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("score", ["scaled", "quantile", "absolute", "probability", "adaptive"])
@pytest.mark.parametrize(("rows", "mass", "exact"), [(9, 0.9, 0.9), (12, 0.7, 10 / 13)])
def test_a_wrong_model_covers_at_the_exact_rate(score, rows, mass, exact):
    """Each of many outputs is calibrated alone, which makes them so many repetitions."""
    repeats, total = 1500, rows + 20
    if score in ("probability", "adaptive"):
        x, likelihood = 3 * torch.randn(total, repeats, 4), likelihoods.Categorical()
        y = dist.Categorical(logits=x / 3).sample()
    else:
        x, likelihood = torch.randn(total, 2 * repeats), likelihoods.HeteroscedasticGaussian()
        y = 3 * torch.randn(total, repeats).exp()
    conformal = Conformal(identity(likelihood), x[:rows], y[:rows], mass=mass, score=score)
    assert_mean(covered(conformal, x[rows:], y[rows:]).double().mean(0), exact)


@given(st.integers(1, 19))
def test_the_threshold_is_the_right_order_statistic(twentieths):
    y = torch.randperm(19) + 1.0
    posterior = identity(likelihoods.Gaussian(2.0))
    conformal = Conformal(posterior, torch.zeros(19, 1), y.numpy(), mass=twentieths / 20)
    ends = [end.item() for end in conformal.interval([[5.0]])]
    assert ends == pytest.approx([5 - twentieths, 5 + twentieths], abs=1e-3)  # the room for ties


def test_every_row_meets_the_same_draws():
    x, y = torch.randn(30, 2), torch.randn(30)
    guide = pyrobnn.guides.AutoMeanField(BNN(mlp(2, 3, 1)), init_scale=1.0)
    conformal = Conformal(guide.posterior(x, y), x, y, num_samples=5)
    torch.testing.assert_close(conformal.interval(x[7:8])[0], conformal.interval(x)[0][7:8])


def test_counts_and_binary_labels_are_covered_at_least_as_often_as_asked():
    x = torch.randn(4000, 1)
    cases = [
        (likelihoods.Poisson(), torch.poisson(2 * x[:, 0].exp()), "quantile"),
        (likelihoods.Bernoulli(), torch.bernoulli(x[:, 0].div(2).sigmoid()), None),
    ]
    for likelihood, y, score in cases:
        conformal = Conformal(identity(likelihood), x[:2000], y[:2000], score=score)
        share = covered(conformal, x[2000:], y[2000:]).double().mean()
        assert 0.9 - 4 * (2 * 0.09 / 2000) ** 0.5 < share < 1


def test_misuse_is_named():
    x, numbers = torch.randn(20, 1), identity(likelihoods.Gaussian(1.0))
    with pytest.raises(ValueError, match="at least 99 calibration rows; got 20"):
        Conformal(numbers, x, x, mass=0.99)
    with pytest.raises(ValueError, match=r"score must be one of .'scaled'"):
        Conformal(numbers, x, x, score="adaptive")
    with pytest.raises(ValueError, match="use interval"):
        Conformal(numbers, x, x).sets(x)
    with pytest.raises(ValueError, match='Use score="quantile"'):
        Conformal(identity(likelihoods.StudentT(1.5, 1.0)), x, x)
    with pytest.raises(TypeError, match="needs a Posterior"):
        Conformal(numbers.predict(x), x, x)


def test_rows_that_tie_with_the_threshold_are_covered_in_a_batch_of_any_size():
    model = BNN(mlp(3, 40, 1), likelihood=likelihoods.Poisson())
    x, y = torch.ones(199, 3), torch.arange(199.0) % 3
    for _ in range(8):
        drawn = {
            n: p + 0.1 * torch.randn(7, *p.shape) for n, p in model.net.module.named_parameters()
        }
        conformal = Conformal(pyrobnn.Posterior.from_samples(model, drawn), x, y)
        assert all(covered(conformal, x[:rows], y[:3, None]).all() for rows in (1, 5))
