"""The propositions of Farquhar et al. (2020)."""

from functools import reduce
from itertools import pairwise

import pytest
import torch
from torch import nn

from pyrobnn import BNN, guides
from pyrobnn.evaluation import local_product_matrix, product_matrix
from tests.problems import assert_moments


def layers(*sizes):
    means = [torch.randn(n, m) for m, n in pairwise(sizes)]
    return means, [0.3 + 0.3 * torch.rand_like(mean) for mean in means]


def sampled_products(means, stddevs, count=50_000):
    draws = [m + s * torch.randn(count, *m.shape) for m, s in zip(means, stddevs, strict=True)]
    return reduce(lambda product, weight: weight @ product, draws).flatten(1)


def test_the_recursion_matches_sampling_and_a_subset_is_a_slice():
    means, stddevs = layers(2, 2, 4, 3)
    whole = product_matrix(means, stddevs)
    draws = sampled_products(means, stddevs).double()
    assert_moments(draws, whole.mean.flatten(), whole.covariance.reshape(6, 6))
    part = product_matrix(means, stddevs, outputs=[2, 0], inputs=[1])
    torch.testing.assert_close(part.covariance, whole.covariance[[2, 0], 1:][:, :, [2, 0], 1:])


def test_proposition_1_three_layers_correlate_any_two_entries():
    row, column = (
        index.flatten() for index in torch.meshgrid([torch.arange(3)] * 2, indexing="ij")
    )
    same_row, same_column = row[:, None] == row, column[:, None] == column
    patterns = [same_row & same_column, same_row | same_column, torch.ones(9, 9, dtype=torch.bool)]
    for depth, pattern in enumerate(patterns, 1):
        assert (product_matrix(*layers(*[3] * (depth + 1))).correlation != 0).equal(pattern)
    means, stddevs = layers(3, 3, 3, 3)
    centred = product_matrix([0 * mean for mean in means], stddevs)
    torch.testing.assert_close(centred.correlation, torch.eye(9).double())


def test_proposition_2_a_matrix_normal_is_three_mean_field_layers():
    (c, z, a), _ = layers(2, 3, 4, 3)
    found = product_matrix([c, z, a], [0 * c, torch.ones_like(z), 0 * a])
    torch.testing.assert_close(found.mean.float(), a @ z @ c)
    torch.testing.assert_close(found.covariance.reshape(6, 6).float(), torch.kron(a @ a.T, c.T @ c))


def posterior_of(activation, depth):
    parts = [part for _ in range(depth) for part in (nn.Linear(2, 2, bias=False), activation())]
    net = nn.Sequential(*parts[:-1])
    for weight in net.parameters():
        weight.data.uniform_(0.5, 1.0)
    net[0].weight.data[0, 0] = -0.7  # a unit that is active under some draws only
    return guides.AutoMeanField(BNN(net), init_scale=0.3).posterior(*[torch.ones(1, 2)] * 2)


def test_proposition_3_local_product_matrices_of_a_piecewise_linear_network():
    posterior, x = posterior_of(lambda: nn.LeakyReLU(0.2), 3), torch.ones(1, 2)
    found = local_product_matrix(posterior, x, num_samples=20_000, seed=0)
    draws, product, hidden = posterior.sample(20_000, seed=0), torch.eye(2), x.T
    for index in (0, 2, 4):
        product = draws[f"{index}.weight"] @ product
        hidden = product @ x.T
        if index < 4:
            product = torch.where(hidden > 0, 1.0, 0.2) * product
    outputs = posterior.predict(x, num_samples=20_000, seed=0).means[:, 0]
    torch.testing.assert_close(hidden[..., 0], outputs)  # P(x) x = f(x), draw by draw
    torch.testing.assert_close(found.covariance.reshape(4, 4).float(), product.flatten(1).T.cov())
    assert found.correlation[0, 3].abs() > 4 / 20_000**0.5  # they share no row and no column


def test_for_a_linear_network_the_local_matrix_is_the_analytic_one():
    posterior, names = posterior_of(nn.Identity, 2), ("0.weight", "2.weight")
    exact = product_matrix(*([t[n] for n in names] for t in (posterior.mean, posterior.stddev)))
    local = local_product_matrix(posterior, [[3.0, -1.0]], num_samples=40_000)
    # A correlation's standard error is 1 / √n for a Gaussian, and under twice that here.
    torch.testing.assert_close(local.correlation, exact.correlation, atol=8 / 200, rtol=0)
    assert (exact.plot().images[0].get_array() == exact.correlation.numpy()).all()


def test_bad_input_is_named():
    means, stddevs = layers(2, 3, 2)
    with pytest.raises(ValueError, match=r"Layer 1 has the shapes \(3, 2\)"):
        product_matrix([means[0]] * 2, [stddevs[0]] * 2)
    with pytest.raises(ValueError, match="inputs must list positions below 2"):
        product_matrix(means, stddevs, inputs=[2])
    with pytest.raises(ValueError, match="too large"):
        product_matrix(*layers(784, 100, 10))
    with pytest.raises(ValueError, match="leading axis of one"):
        local_product_matrix(posterior_of(nn.ReLU, 2), torch.ones(3, 2))
