"""The fast quantiles of Gaussian, Student-t and count mixtures, against SciPy's CDFs."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from pyrobnn import Prediction
from pyrobnn.distributions.student_t import StudentTPair


def exact(level, weights, loc, scale, df):
    side = stats.t.cdf if level < 0.5 else stats.t.sf

    def excess(value):
        return weights @ side(value, df, loc, scale) - min(level, 1 - level)

    return optimize.brentq(excess, -1e12, 1e12, xtol=1e-13, maxiter=500)


@given(
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.0, 0.3, 30.0]),
    df=st.sampled_from([None, 1.0, 2.5, 40.0]),
    rows=st.sampled_from([1, 150]),
    level=st.sampled_from([1e-4, 0.05, 0.41, 0.95, 0.999]),
)
def test_a_quantile_is_the_root_of_the_cdf(seed, spread, df, rows, level):
    torch.manual_seed(seed)
    loc, scale = 5 + spread * torch.randn(7, rows).double(), torch.randn(7, rows).double().exp()
    dfs = (df or torch.inf) * (1 + torch.rand(7, 1).double())
    draws = dist.StudentT(dfs, loc, scale) if df else dist.Normal(loc, scale)
    found = Prediction(draws).quantile(level)
    for row in range(min(rows, 4)):
        own = (part.numpy() for part in (loc[:, row], scale[:, row], dfs[:, 0]))
        assert found[row] == pytest.approx(
            exact(level, np.full(7, 1 / 7), *own), rel=1e-6, abs=1e-6
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weighted_pairs_with_several_outputs(dtype):
    def pair(draws):
        loc, scale, gap, ratio, odds = torch.randn(5, draws, 120, 2, dtype=dtype)
        df = 2 + 5 * torch.rand(draws, 1, 1, dtype=dtype)
        return Prediction(StudentTPair(df, 100 + loc, scale.exp(), 9 * gap, ratio.exp(), odds))

    prediction = Prediction.mixture([pair(3), pair(20)], [3, 1])
    for end, level in zip(prediction.interval(0.8), (0.1, 0.9), strict=True):
        assert end.shape == (120, 2)
        assert (prediction.cdf(end) - level).abs().max() < max(300 * torch.finfo(dtype).eps, 1e-7)


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([0.01, 3.0, 90.0, 5000.0]),
    is_poisson=st.booleans(),
)
def test_a_quantile_of_counts_is_where_the_cdf_first_reaches_the_level(seed, size, is_poisson):
    torch.manual_seed(seed)
    mean = size * (0.3 * torch.randn(5, 6, 2).double()).exp()
    draws = (
        dist.Poisson(mean) if is_poisson else dist.NegativeBinomial(2.5, logits=(mean / 2.5).log())
    )
    prediction = Prediction(draws)
    for end, level in zip(prediction.interval(0.9), (0.05, 0.95), strict=True):
        assert (prediction.cdf(end - 1) < level).all()
        assert (prediction.cdf(end) >= level).all()
