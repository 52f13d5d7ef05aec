import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import kl_divergence

from pyrobnn.distributions.covariances import Diagonal, Full, LowRank, inverse_of
from pyrobnn.distributions.matrix_normal import LayerGaussian, MatrixNormal
from tests.problems import assert_moments

FORMS = ["diagonal", "low_rank", "full"]
forms, sizes, seeds = st.sampled_from(FORMS), st.integers(1, 4), st.integers(0, 999)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def covariance(form, size):
    """A covariance, and its matrix worked out by hand."""
    scale, factor = randn(size).mul(0.3).exp(), randn(size, 2)
    root = randn(size, size).tril(-1) + scale.diag()
    return {
        "diagonal": (Diagonal(scale), scale.square().diag()),
        "low_rank": (LowRank(scale, factor), scale.square().diag() + factor @ factor.T),
        "full": (Full(root), root @ root.T),
    }[form]


def with_dense_twin(row_form, column_form, rows, columns):
    (first, u), (second, v) = covariance(row_form, rows), covariance(column_form, columns)
    loc = randn(rows, columns)
    return MatrixNormal(loc, first, second), dist.MultivariateNormal(
        loc.flatten(), torch.kron(u, v)
    )


@given(forms, forms, sizes, sizes, seeds)
def test_density_entropy_and_kl_are_those_of_the_kronecker_product(one, other, rows, columns, seed):
    torch.manual_seed(seed)
    q, dense_q = with_dense_twin(one, other, rows, columns)
    p, dense_p = with_dense_twin(other, one, rows, columns)
    value, loc, scale = randn(3, rows, columns), randn(rows, columns), randn(rows, columns).exp()
    independent = dist.MultivariateNormal(loc.flatten(), scale_tril=scale.flatten().diag())
    torch.testing.assert_close(
        [
            q.log_prob(value),
            q.entropy(),
            q.variance.flatten(),
            kl_divergence(q, p),
            kl_divergence(q, dist.Normal(loc, scale).to_event(2)),
        ],
        [
            dense_q.log_prob(value.flatten(1)),
            dense_q.entropy(),
            dense_q.variance,
            kl_divergence(dense_q, dense_p),
            kl_divergence(dense_q, independent),
        ],
    )


@pytest.mark.parametrize("form", FORMS)
def test_draws_have_the_kronecker_covariance(form):
    q, dense = with_dense_twin(form, form, 2, 3)
    assert_moments(q.rsample((20_000,)).flatten(1), dense.mean, dense.covariance_matrix)


def test_the_kl_from_a_laplace_prior_is_its_sampled_value():
    q, _ = with_dense_twin("full", "low_rank", 2, 3)
    p, draws = dist.Laplace(randn(2, 3), 0.7).to_event(2), q.rsample((50_000,))
    gaps = q.log_prob(draws) - p.log_prob(draws)
    assert abs(gaps.mean() - kl_divergence(q, p)) < 4 * gaps.std() / len(gaps) ** 0.5


@given(forms, sizes, sizes, seeds)
def test_weight_and_bias_sites_make_up_the_layers_joint_distribution(form, rows, columns, seed):
    torch.manual_seed(seed)
    joint, dense = with_dense_twin(form, form, rows, columns + 1)
    layer = LayerGaussian(joint.loc[:, :-1], joint.loc[:, -1], joint.rows, joint.columns)
    weight, bias = layer.split(value := randn(rows, columns + 1))
    parts = layer.weight_distribution(), layer.bias_distribution(weight)
    torch.testing.assert_close(
        parts[0].log_prob(weight) + parts[1].log_prob(bias), dense.log_prob(value.flatten())
    )
    standard = dist.Normal(randn(1) * 0, 1.0)
    found = sum(
        kl_divergence(q, standard.expand(q.event_shape).to_event(q.event_dim)) for q in parts
    )
    prior = dist.MultivariateNormal(0 * dense.mean, torch.eye(len(dense.mean)).double())
    torch.testing.assert_close(found, kl_divergence(dense, prior))


@given(sizes, seeds)
def test_the_root_of_an_inverse_is_lower_triangular(size, seed):
    torch.manual_seed(seed)
    precision = covariance("full", size)[1]
    torch.testing.assert_close(inverse_of(precision), torch.linalg.cholesky(precision.inverse()))


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_whose_kronecker_product_would_take_a_terabyte(form):
    ones = torch.ones(700)
    side = {"diagonal": Diagonal(ones), "low_rank": LowRank(ones, torch.zeros(700, 2))}.get(
        form, Full(ones.diag())
    )
    q, p = MatrixNormal(torch.zeros(700, 700), side, side), dist.Normal(0.0, 1.0).expand((700, 700))
    value = q.rsample()
    torch.testing.assert_close(q.log_prob(value), p.log_prob(value).sum(), rtol=1e-5, atol=0)
    assert kl_divergence(q, p.to_event(2)) == kl_divergence(q, q) == 0
