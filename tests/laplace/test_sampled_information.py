import pytest
import torch

from pyrobnn import BNN, Laplace, likelihoods
from tests.problems import assert_mean, mlp


def test_on_average_it_is_the_gauss_newton_matrix():
    model = BNN(mlp(2, 2, 4), likelihood=likelihoods.Categorical())
    data = torch.randn(10, 2), torch.randint(4, (10,))

    def precisions(information, curvature="diagonal"):
        laplace = Laplace(model, curvature, information=information)
        found = laplace.fit(*data, num_steps=0, progress=False).stddev
        return torch.cat([value.flatten() for value in found.values()]) ** -2

    draws = torch.stack([precisions("sampled") for _ in range(40)])
    assert_mean(draws, precisions("ggn"))
    assert draws.std(0).max() > 0.01
    with pytest.raises(ValueError, match="full"):
        precisions("sampled", "full")
