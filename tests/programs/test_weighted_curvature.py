"""A weight, a missing target and padding count in the curvature as rows repeated or left out."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyrobnn
from pyrobnn import BNN, guides, likelihoods, priors

pytestmark = pytest.mark.programs

X = torch.tensor([[1.0, 0.1], [-2.0, 0.2], [0.5, 9.0], [0.3, -7.0]])
Y, COUNTS = torch.tensor([1.0, -1.0, 0.0, 2.0]), torch.tensor([2, 3, 0, 0])


def by_laplace(net, *data):
    posterior = pyrobnn.Laplace(model_of(net)).fit(*data, num_steps=0)
    return posterior.stddev["weight"]


def by_noisy_kfac(net, *data):
    stepper = pyrobnn.NoisyKFAC(model_of(net))
    stepper.step(*data)
    return stepper.averages["A.weight"]


def by_shared_head(_, *data):
    torch.manual_seed(0)
    model = BNN(pyrobnn.models.SNGP(nn.Identity(), 2, 1, num_random_features=4), **OPTIONS)
    return guides.AutoHetSNGP(model, covariance="shared").posterior(*data).stddev["head.weight"]


OPTIONS = {"likelihood": likelihoods.Gaussian(1.0), "ignore": math.nan}


def model_of(net):
    return BNN(net, priors.Normal(1.0), **OPTIONS)


@pytest.mark.parametrize("measure", [by_laplace, by_noisy_kfac, by_shared_head])
def test_rows_count_by_their_weights(measure):
    net, repeated = nn.Linear(2, 1, bias=False), [v.repeat_interleave(COUNTS, 0) for v in (X, Y)]
    torch.testing.assert_close(measure(net, X, Y, COUNTS), measure(net, *repeated))
    missing = Y.where(COUNTS > 0, math.nan)
    torch.testing.assert_close(measure(net, X, missing), measure(net, X[:2], Y[:2]))


def test_ignored_positions_leave_the_kronecker_factors_alone():
    net, x, y = nn.Linear(2, 3), torch.randn(8, 3, 2), torch.randint(3, (8, 3))
    model = BNN(net, likelihood=likelihoods.Categorical(), ignore=-100)
    plain, padded = (
        pyrobnn.Laplace(model).fit(*data, num_steps=0).stddev
        for data in ((x, y), (F.pad(x, (0, 0, 0, 6), value=5.0), F.pad(y, (0, 6), value=-100)))
    )
    torch.testing.assert_close(padded, plain)
