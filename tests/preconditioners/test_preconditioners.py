import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pyrobnn import BNN, likelihoods, priors
from pyrobnn.kernels import GGMC, HMC, MALA, MCLMC, SGHMC, SGLD, RandomWalk
from pyrobnn.kernels.unadjusted import UnadjustedKernel
from pyrobnn.preconditioners import Diagonal, Fixed, Kronecker, LastLayer, LowRank, Riemannian
from tests.kernels.exact import run
from tests.problems import assert_mean, assert_moments, mlp, regression_data

FITTED = [Diagonal(), LowRank(3), Kronecker(), LastLayer(), Riemannian()]


def metric_of(preconditioner, net, chains=1):
    potential = SGLD(BNN(net, likelihood=likelihoods.Gaussian(1.0))).potential_on(
        regression_data(), {}
    )
    return preconditioner.metric(potential, torch.randn(chains, potential.layout.size))


def matrix_of(metric):
    """The Q of the first chain."""
    units = torch.eye(metric.scale.shape[1])
    return torch.stack(
        [metric.move(metric.force(unit.expand_as(metric.scale)))[0] for unit in units]
    )


def random_covariance(size):
    factor = torch.randn(size, size) * torch.linspace(0.5, 3, size)[:, None]
    return factor @ factor.T / size + 0.5 * torch.eye(size)


@given(st.sampled_from(FITTED[:4]), st.integers(0, 100), st.integers(2, 40))
def test_force_is_the_transpose_of_move_after_any_fit(preconditioner, seed, samples):
    torch.manual_seed(seed)
    metric = metric_of(preconditioner, mlp(3, 2, 1), chains=2)
    gradients = torch.randn(2, samples, 11) @ torch.randn(11, 11)
    gradients[..., seed % 11] = 0
    metric.fit(gradients)
    step, gradient = torch.randn(2, 2, 11)
    work = (metric.move(step) * gradient).sum(-1), (step * metric.force(gradient)).sum(-1)
    torch.testing.assert_close(*work, atol=1e-4, rtol=1e-4)
    assert torch.linalg.eigvalsh(matrix_of(metric)).min() > 0
    assert metric.scale.log().mean(-1).abs().max() < 1e-5


@pytest.mark.parametrize("kind", ["diagonal", "low_rank", "kronecker", "last_layer"])
def test_a_fit_inverts_gradients_of_its_own_structure(kind):
    spread, signs = torch.linspace(1, 4, 8).diag(), torch.tensor([1.0, -1.0] * 4)
    layers = torch.kron(random_covariance(2), random_covariance(3)), random_covariance(2)
    preconditioner, covariance = {
        "diagonal": (Diagonal(), spread**2),
        "low_rank": (LowRank(1), spread @ (torch.eye(8) + 5 * signs.outer(signs)) @ spread),
        "last_layer": (LastLayer(), torch.block_diag(spread[:6, :6], layers[1])),
        "kronecker": (Kronecker(), torch.block_diag(*layers)),
    }[kind]
    net, count = nn.Sequential(nn.Linear(3, 2, False), nn.Linear(2, 1, False)), 40_000
    metric = metric_of(preconditioner, net)
    metric.fit(dist.MultivariateNormal(torch.zeros(8), covariance).sample((1, count)))
    eigenvalues = torch.linalg.eigvals(matrix_of(metric) @ covariance).real
    # A sample covariance's eigenvalues spread by 2 √(D / S) either way.
    assert eigenvalues.max() / eigenvalues.min() < 1 + 8 * (8 / count) ** 0.5


def ill_conditioned():
    x = torch.randn(40, 3) @ torch.tensor([[1.0, 0.97, 0.0], [0.0, 0.24, 0.0], [0.0, 0.0, 0.2]])
    y = x.sum(1) + 0.3 * torch.randn(40)
    precision = x.T @ x / 0.3**2 + torch.eye(3)
    model = BNN(nn.Linear(3, 1, bias=False), priors.Normal(1.0), likelihoods.Gaussian(0.3))
    return model, (x, y), torch.linalg.solve(precision, x.T @ y / 0.3**2), precision


@pytest.mark.parametrize("name", ["diagonal", "low_rank", "kronecker", "last_layer", "riemannian"])
def test_mala_stays_exact_under_each_and_a_dense_one_makes_its_steps_even(name):
    model, data, mean, precision = ill_conditioned()
    mcmc = run(
        MALA(model, preconditioner=name), *data, warmup=600, thinning=8, chains=24, init="map"
    )
    assert_moments(
        mcmc.get_samples(True)["weight"][:, :, 0], mean, precision.inverse(), chained=True
    )
    if name in ("low_rank", "kronecker", "last_layer"):
        stiffness = torch.linalg.eigvals(matrix_of(mcmc._run.kernel.metric) @ precision).real
        assert torch.linalg.cond(precision) > 40
        assert stiffness.max() / stiffness.min() < 4


def test_the_scales_of_a_hand_written_model_are_learned_under_batches_too():
    scales = torch.tensor([0.01, 1.0, 30.0])

    def model(y):
        z = pyro.sample("z", dist.Normal(0.0, scales).to_event(1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(z[1], 3.0), obs=y)

    y = torch.tensor([-1.0, 1.0] * 4)
    mcmc = run(SGHMC(model, None, 4, preconditioner="diagonal"), y, warmup=1500, thinning=10)
    variances = scales**2 / torch.tensor([1, 1 + 8 / 9, 1])
    assert_mean(mcmc.get_samples(True)["z"] ** 2 / variances, 1.025, chained=True, slack=0.025)


def standard_normal():
    pyro.sample("z", dist.Normal(0.0, 1.0))


SHRINKING = Riemannian(lambda free: {"z": 1 / (1 + free["z"] ** 2)})


@pytest.mark.parametrize(
    ("kernel", "first_order_bias"),
    [
        (SGLD(standard_normal, 0.03, None, 1.0, preconditioner=SHRINKING), 0.03),
        (SGLD(standard_normal, 0.03, None, 0.5, preconditioner=SHRINKING), 0.03),
        (SGHMC(standard_normal, 0.15, momentum=0.3, preconditioner=SHRINKING), 0.03),
        (SGHMC(standard_normal, 0.08, momentum=0.9, preconditioner=SHRINKING), 0.03),
        (
            GGMC(standard_normal, 0.18, momentum=0.3, metropolis=False, preconditioner=SHRINKING),
            0.03,
        ),
        (MALA(standard_normal, 1.0, preconditioner=SHRINKING), 0.0),
        (SGHMC(standard_normal, preconditioner=SHRINKING), 0.1),
    ],
    ids=["SGLD", "cold SGLD", "SGHMC", "SGHMC with little friction", "GGMC", "MALA", "tuned"],
)
def test_a_position_dependent_preconditioner_keeps_the_target(kernel, first_order_bias):
    draws = run(kernel, chains=600, warmup=300, thinning=8, init="prior").get_samples(True)["z"]
    assert_mean(draws**2 / kernel.temperature, 1.0, chained=True, slack=first_order_bias)


def test_without_the_correction_the_variance_would_double(monkeypatch):
    monkeypatch.setattr(UnadjustedKernel, "correction", lambda *_: None)
    mcmc = run(
        SGLD(standard_normal, 0.05, preconditioner=SHRINKING), chains=600, warmup=500, thinning=8
    )
    assert_mean(mcmc.get_samples(True)["z"] ** 2, 2.0, chained=True, slack=0.05)


def test_the_default_correction_is_the_divergence_by_brute_force():
    metric = metric_of(Riemannian(), mlp(3, 2, 1), chains=1)
    metric.fit(3 * torch.randn(1, 50, 11))
    position, nothing = torch.randn(1, 11), torch.zeros(1, 11)
    shifts = 0.003 * torch.eye(11)[:, None]
    slopes = [
        (metric.at(position + s).stretch - metric.at(position - s).stretch) / 0.006 for s in shifts
    ]
    estimates = torch.cat(
        [-metric.at(position).force(nothing, torch.tensor(1.0)) for _ in range(300)]
    )
    expected = metric.scale[0] * torch.cat(slopes).diagonal()
    assert expected.abs().max() > 0.1
    assert_mean(estimates, expected, slack=1e-3)


def test_what_cannot_work_is_refused_by_name():
    model, data = BNN(mlp(3, 2, 1)), regression_data()
    for kernel in (HMC, MCLMC, RandomWalk, GGMC):
        with pytest.raises(ValueError, match="position-dependent"):
            kernel(model, preconditioner="riemannian")
    with pytest.raises(ValueError, match=r"one of \['diagonal'"):
        SGLD(model, preconditioner="rmsprop")
    for preconditioner, message in [
        ("diagonal", "at least 100 steps; got warmup_steps=20"),
        (Fixed(torch.ones(3)), r"needs shape \(12,\)"),
        (Fixed(-torch.ones(12)), "positive definite"),
        (Fixed(2 - torch.eye(12)), "positive definite"),
        (LastLayer("head.*"), "matches no parameter"),
        (Riemannian(lambda free: {"z": 1.0}), "dict with keys"),
        (Riemannian(lambda free: {"0.bias": -1.0}), "positive values"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(SGLD(model, preconditioner=preconditioner), *data, warmup=20, chains=2)
    for name, message in (("kronecker", "a matrix"), ("last_layer", "no last layer")):
        with pytest.raises(ValueError, match=message):
            run(SGLD(standard_normal, preconditioner=name), chains=2)
