"""Every kernel against the exact law of its draws, with and without batches, hot and cold."""

import pyro
import pytest
import torch

from pyrobnn import Posterior, PyrobnnWarning, kernels, preconditioners
from pyrobnn.kernels import (
    GGMC,
    HMC,
    MALA,
    MCLMC,
    NUTS,
    SGHMC,
    SGLD,
    ConstantSGD,
    Gibbs,
    RandomWalk,
)
from tests.kernels import exact
from tests.kernels.exact import COVARIANCE, MEAN, Recursion, X, Y, model, run, weights
from tests.problems import assert_mean, assert_moments

BATCH = 6


def no_bias(temperature, batch_size):
    return temperature * COVARIANCE


def constant_sgd(covariance):
    def law(temperature, batch_size):
        noise = exact.gradient_noise(batch_size)
        taken = {"scalar": noise.trace() / 3 * torch.eye(3), "diagonal": noise.diag().diag()}
        q = 2 * temperature * taken.get(covariance, noise).inverse()
        return Recursion(0.0, 1.0, 1.0, 0.0, q).covariance(batch_size)

    return lambda t, b: ConstantSGD(model, None, b, t, covariance=covariance), law, [BATCH]


# How to build a kernel and its draws' covariance, from a temperature and a batch size.
CASES = {
    "NUTS": (lambda t, b: NUTS(model, temperature=t, max_tree_depth=3), no_bias, [None]),
    "HMC": (lambda t, b: HMC(model, num_steps=3, temperature=t), no_bias, [None]),
    "MALA": (lambda t, b: MALA(model, temperature=t), no_bias, [None]),
    "RandomWalk": (lambda t, b: RandomWalk(model, temperature=t, thinning=3), no_bias, [None]),
    "GGMC": (lambda t, b: GGMC(model, None, b, t, num_steps=3), no_bias, [None, BATCH]),
    "Gibbs": (
        lambda t, b: Gibbs(GGMC(model, None, b, t, num_steps=2), "w", every=2),
        no_bias,
        [None, BATCH],
    ),
    "MCLMC": (lambda t, b: MCLMC(model, 0.15 * t**0.5, temperature=t), no_bias, [None]),
    "SGLD": (
        lambda t, b: SGLD(model, 0.02, b, t),
        lambda t, b: Recursion.sgld(0.02, t).covariance(b),
        [None, BATCH],
    ),
    "SGHMC": (
        lambda t, b: SGHMC(model, 0.1, b, t, momentum=0.6),
        lambda t, b: Recursion.sghmc(0.1, 0.6, t).covariance(b),
        [None, BATCH],
    ),
    "GGMC unadjusted": (
        lambda t, b: GGMC(model, 0.12, b, t, momentum=0.6, metropolis=False),
        lambda t, b: Recursion.ggmc(0.12, 0.6, t).covariance(b),
        [None, BATCH],
    ),
    **{f"ConstantSGD {kind}": constant_sgd(kind) for kind in ("scalar", "diagonal", "full")},
}


def test_no_kernel_is_left_out():
    assert {name.split()[0] for name in CASES} == set(kernels.__all__) - {
        "Custom",
        "Inputs",
        "State",
        "Transition",
    }


@pytest.mark.parametrize("temperature", [1.0, 0.25])
@pytest.mark.parametrize(("name", "batch_size"), [(n, b) for n, c in CASES.items() for b in c[2]])
def test_the_draws_have_their_exact_mean_and_covariance(name, batch_size, temperature):
    make, law, _ = CASES[name]
    options = {"thinning": 1, "warmup": 60, "chains": 24} if name == "NUTS" else {"thinning": 3}
    mcmc = run(make(temperature, batch_size), X, Y, **options)
    covariance = law(temperature, batch_size)
    assert_moments(weights(mcmc), MEAN, covariance, chained=True)
    # The mean of θᵀ∇U is tr(H Σ), which is D T only where there is no bias.
    reading = mcmc.sample_stats()["configurational_temperature"]
    expected = (exact.PRECISION @ covariance).trace() / 3
    assert_mean(reading, expected, chained=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_same_draws_in_pyros_mcmc(name):
    make, _, batch_sizes = CASES[name]
    start = {"w": torch.tensor([0.4, -0.3]), "s": torch.tensor(0.2)}
    torch.manual_seed(0)
    stock = pyro.infer.MCMC(make(0.5, batch_sizes[-1]), 4, 3, start, disable_progbar=True)
    stock.run(X, Y)
    torch.manual_seed(0)
    kernel = make(0.5, batch_sizes[-1])
    potential, plan, kept = kernel.potential_on((X, Y), {}), kernel.draw_plan(3), []
    first = potential.layout.flatten(start)[None]
    list(kernel.started(potential, first, plan, "auto", kept.append).advance(*[plan.steps(4)] * 2))
    found = [draws.positions for draws in kept]
    torch.testing.assert_close(weights(stock), torch.cat(found, 1), atol=1e-4, rtol=1e-4)
    exported = Posterior.from_mcmc(stock).to_arviz(X, Y, num_prior_samples=0)
    assert exported["sample_stats"]["configurational_temperature"].shape == (1, 4)


UNIT = torch.ones(1, 1, 1).double(), torch.zeros(1, 1).double()


def standard_normal():
    pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("kernel", "recursion", "variance", "kinetic"),
    [
        (SGLD(standard_normal, 1.0), Recursion.sgld(1.0), 2.0, None),
        (MALA(standard_normal, 1.0), None, 1.0, None),
        (SGHMC(standard_normal, 0.5, momentum=0.8), Recursion.sghmc(0.5, 0.8), 1.074627, 1.074627),
        (GGMC(standard_normal, 1.0, metropolis=False), Recursion.ggmc(1.0, 0.9), 4 / 3, 1.0),
        (GGMC(standard_normal, 1.0, num_steps=2), None, 1.0, 1.0),
        (GGMC(standard_normal, 1.8, num_steps=1, momentum=0.7), None, 1.0, 1.0),
    ],
    ids=["SGLD", "MALA", "SGHMC", "GGMC unadjusted", "GGMC", "GGMC that often rejects"],
)
def test_the_bias_on_a_standard_normal_is_as_predicted_and_a_test_removes_it(
    kernel, recursion, variance, kinetic
):
    mcmc = run(kernel, chains=256, draws=150, warmup=60)
    assert_moments(mcmc.get_samples(True)["z"][..., None], [0.0], [[variance]], chained=True)
    assert_mean(mcmc.sample_stats()["configurational_temperature"], variance, chained=True)
    if recursion:
        assert float(recursion.covariance(terms=UNIT)) == pytest.approx(variance, abs=1e-6)
    if kinetic:
        assert_mean(mcmc.sample_stats()["kinetic_temperature"], kinetic, chained=True)


@pytest.mark.parametrize(
    ("kernel", "covariance"),
    [
        (lambda q: SGLD(model, 0.8, preconditioner=q), COVARIANCE / (1 - 0.8 / 2)),
        (lambda q: MALA(model, 0.8, preconditioner=q), COVARIANCE),
        (lambda q: SGHMC(model, 1.0, momentum=0.5, preconditioner=q), COVARIANCE / (1 - 1 / 3)),
        (lambda q: GGMC(model, 1.0, metropolis=False, preconditioner=q), COVARIANCE * 4 / 3),
        (lambda q: MCLMC(model, 0.5, decoherence_length=2.0, preconditioner=q), COVARIANCE),
    ],
    ids=["SGLD", "MALA", "SGHMC", "GGMC unadjusted", "MCLMC"],
)
def test_under_the_exact_preconditioner_every_direction_has_the_same_bias(kernel, covariance):
    mcmc = run(kernel(preconditioners.Fixed(COVARIANCE)), X, Y, warmup=60)
    assert_moments(weights(mcmc), MEAN, covariance, chained=True)


@pytest.mark.parametrize("batch_size", [None, BATCH])
@pytest.mark.parametrize("name", ["sghmc", "ggmc"])
def test_a_tuned_step_with_momentum_keeps_to_its_bias(name, batch_size):
    make = SGHMC if name == "sghmc" else lambda *a, **k: GGMC(*a, **k, metropolis=False)
    kernel = make(model, None, batch_size, 0.5, bias=0.1, preconditioner=None)  # as `Recursion`
    mcmc = run(kernel, X, Y, draws=1, chains=16)
    excess = []
    for h in mcmc.sample_stats()["step_size"][:, 0].tolist():
        covariance = getattr(Recursion, name)(h, 0.9, 0.5).covariance(batch_size)
        excess.append(
            float(torch.linalg.eigvals(exact.PRECISION @ covariance / 0.5).real.max()) - 1
        )
    # Eight batches give the noise's variance to within a half, and the bias follows its inverse.
    assert torch.tensor(excess).median() == pytest.approx(0.1, rel=0.5 if batch_size else 0.15)


def many_rows():
    x = torch.randn(3000, 3)
    y = x.sum(1) + torch.randn(3000)
    precision = x.T @ x + torch.eye(3)
    return (x, y), torch.linalg.solve(precision, x.T @ y), precision


@pytest.mark.parametrize("make", [SGLD, SGHMC])
def test_warm_up_drains_the_heat_of_its_descent_or_says_that_it_could_not(make):
    data, mean, precision = many_rows()
    errors = (
        weights(run(make(model, None, 16), *data, draws=1, warmup=3000, chains=64))[:, 0] - mean
    )
    # Freezing leaves a heat of N / B over the steps that cool, and the final step adds its 5%.
    assert_mean((errors @ precision * errors).mean(1), 1.1, slack=0.1)
    with pytest.warns(PyrobnnWarning, match=r"times too hot.*warmup_steps=\d+"):
        run(make(model, None, 16, 0.01), *data, draws=1, warmup=300, chains=4)


def test_a_metropolis_test_that_rounding_blinds_is_reported():
    def offset():
        pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))
        pyro.factor("constant", torch.tensor(-1e7))

    for kernel in (MALA(offset), Gibbs(offset, "z")):
        with pytest.warns(PyrobnnWarning, match="Use a float64 model"):
            run(kernel, draws=1, warmup=0, chains=2)


def test_a_given_step_leaves_constant_sgd_no_temperature_to_sweep():
    with pytest.raises(ValueError, match="Leave step_size out"):
        ConstantSGD(model, 0.01).at_temperature(0.1)
