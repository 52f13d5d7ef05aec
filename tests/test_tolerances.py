import pytest
import torch

from tests.problems import assert_mean


def test_stuck_chains_do_not_pass_for_a_mean_that_they_miss():
    stuck = torch.arange(0.5, 4)[:, None] + 1e-3 * torch.randn(4, 500).cumsum(1)
    with pytest.raises(AssertionError, match="expected 0"):
        assert_mean(stuck, 0, chained=True)
