"""A file that holds only the checksums of its frozen weights."""

from pathlib import Path

import pytest
import torch
from torch import nn

import pyrobnn
from pyrobnn import BNN, likelihoods

FILE = Path(__file__).parents[1] / "files" / "v1-shared-base.safetensors"


def model(base=2.0, share_frozen=True):
    net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    nn.init.constant_(net[0].weight, base).requires_grad_(False)
    return BNN(net, likelihood=likelihoods.Gaussian(1.0), share_frozen=share_frozen)


@pytest.mark.parametrize("share_frozen", [True, False])
def test_it_opens_on_its_own_base_alone(share_frozen):
    posterior = pyrobnn.load(FILE, model(share_frozen=share_frozen).double())
    assert posterior.as_module()(torch.ones(1, 1))["means"].tolist() == [[2.0], [6.0]]
    with pytest.raises(ValueError, match="another base network"):
        pyrobnn.load(FILE, model(5.0, share_frozen))


def test_a_file_that_holds_the_base_keeps_it(tmp_path):
    draws = {"1.weight": torch.ones(1, 1, 1)}
    pyrobnn.Posterior.from_samples(model(share_frozen=False), draws).save(tmp_path / "whole")
    assert pyrobnn.load(tmp_path / "whole", model(5.0)).predict(torch.ones(1, 1)).mean == 2
