import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, guides, likelihoods, priors
from tests.guides.catalogue import data, program, training_outputs
from tests.guides.own_guides import LowRank, SharedScale, Student
from tests.problems import (
    TEN_WEIGHTS,
    TWO_WEIGHTS,
    assert_mean,
    assert_moments,
    assert_same_mean,
    mlp,
    regression_data,
    settled,
)

VALID = [
    (SharedScale, "weights"),
    (SharedScale, "local"),
    (SharedScale, "flipout"),
    (Student, "weights"),
    (Student, "flipout"),
]
KINDS = [(SharedScale, "local"), (Student, "flipout"), (LowRank, "weights")]
VARIANCE = {SharedScale: 1.0, Student: Student.df / (Student.df - 2)}  # at scale 1


def own(make, starts=SharedScale.initial_parameters):
    """A subclass whose distribution is `make(loc, scale)`."""

    class Own(guides.Guide):
        initial_parameters = starts

        def distribution(self, name, parameters):
            return make(parameters["loc"], parameters["rho"].exp())

    return Own


def starting_at(rho):
    return lambda self, name, value: {"loc": value, "rho": rho}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "estimator"), VALID)
def test_a_shared_scale_reaches_the_optimum_of_its_family(kind, estimator):
    """That has the exact mean, and the variance 1 / (the mean of the precision's diagonal)."""
    model = TEN_WEIGHTS.model()
    guide = kind(model, estimator)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), compile="graph")

    def read():
        loc, rho = (guide.stored_parameter(f"{role}.weight") for role in ("loc", "rho"))
        return torch.cat([loc[0], VARIANCE[kind] * (2 * rho[None]).exp()])

    chain = settled(lambda: svi.step(*TEN_WEIGHTS.data), read, steps=4500)
    assert svi.route == "graph"
    variance = 1 / TEN_WEIGHTS.precision.diagonal().mean()
    assert_mean(chain, torch.cat([TEN_WEIGHTS.mean, variance[None]]), chained=True)


@pytest.mark.parametrize("is_stock", [False, True], ids=["pyrobnn", "pyro"])
def test_a_low_rank_guide_reaches_an_exact_correlated_posterior(is_stock):
    model = TWO_WEIGHTS.model()
    guide, optim = LowRank(model), pyro.optim.Adam({"lr": 0.02})
    if is_stock:
        svi = pyro.infer.SVI(model, guide, optim, Trace_ELBO(16, 1, vectorize_particles=True))
    else:
        svi = SVI(model, guide, optim, ELBO(num_particles=16), compile="graph")

    def moments():
        loc, rho, factor = (guide.stored_parameter(f"{r}.weight") for r in ("loc", "rho", "factor"))
        return loc.detach(), ((2 * rho).exp().diag() + factor @ factor.T).detach()

    def read():
        return torch.cat([part.flatten() for part in moments()])

    chain = settled(lambda: svi.step(*TWO_WEIGHTS.data), read, steps=1200)
    exact = torch.cat([TWO_WEIGHTS.mean, TWO_WEIGHTS.covariance.flatten()])
    assert_mean(chain, exact, chained=True)
    assert_moments(guide.posterior(num_samples=4000).sample(4000)["weight"][:, 0], *moments())


def gradients(kind, estimator, model, x, y, count):
    """At the scale 1/2."""
    guide = type("Wide", (kind,), {"initial_parameters": starting_at(-0.693147)})(model, estimator)

    def once():
        loss = ELBO().differentiable_loss(model, guide, x, y)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*guide.parameters()])])

    return torch.stack([once() for _ in range(count)])


@pytest.mark.parametrize("kind", VARIANCE)
def test_noise_for_each_row_gives_the_exact_gradient_with_less_variance(kind):
    problem = type(TEN_WEIGHTS)(torch.randn(100, 3), torch.randn(100))
    model, spreads = problem.model(), {}
    loc = model.net.module.weight.detach()[0]
    for_scale = VARIANCE[kind] / 4 * problem.precision.trace() - 3
    exact = torch.cat([problem.precision @ (loc - problem.mean), for_scale[None]])
    for estimator in (estimator for other, estimator in VALID if other is kind):
        found = gradients(kind, estimator, model, *problem.data, 400)
        assert_mean(found, exact)
        spreads[estimator] = found[:, :3].var(0).mean()
    # In theory the ratio is about rows / (features + 1), or 25.
    assert spreads.pop("weights") > 10 * max(spreads.values())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "estimator"), [(SharedScale, "local"), (Student, "flipout")])
def test_the_gradient_of_a_deep_network_keeps_its_mean(kind, estimator):
    model, (x, y) = BNN(mlp(3, 2, 1), likelihood=likelihoods.Gaussian(1.0)), regression_data()
    assert_same_mean(*(gradients(kind, e, model, x, y, 400) for e in ("weights", estimator)))


@pytest.mark.parametrize(
    ("make", "estimator"),
    [
        (torch.distributions.Normal, "local"),
        (lambda loc, scale: dist.Normal(loc.flatten(), scale).to_event(1), "local"),
        (lambda loc, scale: dist.Laplace(loc.flatten(), scale), "flipout"),
        (dist.Logistic, "flipout"),
        (dist.SoftLaplace, "flipout"),
    ],
)
def test_rows_have_the_moments_of_whole_weights_and_noise_of_their_own(make, estimator):
    layer, row = nn.Linear(3, 2), torch.randn(1, 3)
    net = BayesianNet(layer)
    guide = own(make, starting_at(0.0))(net, estimator)
    centred = training_outputs(net, guide, row.expand(20, 3), 250) - layer(row).detach()
    variance = make(torch.zeros(1), torch.ones(1)).variance * (row.square().sum() + 1)
    assert_mean(centred.mean(1), 0.0)
    assert_mean(centred.square().mean(1), variance)
    assert_mean((centred[:, ::2] * centred[:, 1::2]).mean(1), 0.0)


class Skewed(dist.Normal):
    def rsample(self, sample_shape=()):
        return super().rsample(sample_shape).abs()


@pytest.mark.parametrize(
    ("kind", "estimator", "message"),
    [
        (Student, "local", "Gaussian.*'0.weight' has a StudentT. Use estimator='flipout'"),
        (LowRank, "local", "independent.*LowRankMultivariateNormal. Use estimator='weights'"),
        (LowRank, "flipout", "independent.*LowRankMultivariateNormal. Use estimator='weights'"),
        (own(dist.Gumbel), "flipout", "symmetric.*has a Gumbel"),
        (own(Skewed), "local", "no subclass.*has a Skewed"),
        (own(Skewed), "flipout", "no subclass.*has a Skewed"),
    ],
)
def test_an_estimator_that_would_change_the_objective_is_refused(kind, estimator, message):
    model = BNN(mlp(3, 2, 1))
    with pytest.raises(ValueError, match=message):
        SVI(model, kind(model, estimator)).step(*regression_data())


def test_a_distribution_that_changes_later_is_checked_again():
    class Changing(Student):
        def distribution(self, name, parameters):
            return (Student if self.df else SharedScale).distribution(self, name, parameters)

    model, (x, y) = BNN(mlp(3, 2, 1)), regression_data()
    svi = SVI(model, Changing(model, "local"), compile="graph")
    svi.guide.df = 0
    svi.fit(x, y, num_steps=3, progress=False)
    assert svi.route == "graph"
    svi.guide.df = 5
    with pytest.raises(ValueError, match="has a StudentT"):
        svi.step(x, y)


def test_sites_that_are_declined_or_constrained_or_in_plates_are_mean_field():
    offered = []

    def starts(self, name, value):
        offered.append(name)
        return {"loc": value, "rho": -4.0} if name == "f.3.weight" else None

    model, (x, y) = program("own"), data()
    trace = poutine.trace(own(dist.Laplace, starts)(model, "flipout")).get_trace(x, y)
    assert offered == ["f.0.weight", "f.0.bias", "f.3.weight", "f.3.bias"]
    found = {name: trace.nodes[name] for name in ("f.3.weight", "f.0.weight", "offset", "noise")}
    kinds = [pyrobnn.primitives.sites.base_distribution(site["fn"]) for site in found.values()]
    assert all(map(isinstance, kinds, (dist.Laplace, dist.Normal, dist.Normal, dist.LogNormal)))
    assert [bool(site["infer"]) for site in found.values()] == [True, True, False, False]


@pytest.mark.parametrize("kind", [SharedScale, Student, LowRank])
def test_a_scalar_site_keeps_its_shape(kind):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    guide = kind(model)
    SVI(model, guide).step(torch.tensor(1.0))
    assert guide.median()["mean"].shape == guide.posterior().mean["mean"].shape == ()


class WithAttribute(SharedScale):
    def __init__(self, model):
        super().__init__(model)
        self.width = nn.Parameter(torch.zeros(()))


@pytest.mark.parametrize(
    ("kind", "error", "message"),
    [
        (WithAttribute, ValueError, r"Return \['width'\] from initial_parameters"),
        (guides.Guide, TypeError, "subclass that defines initial_parameters"),
        (
            type("Half", (guides.Guide,), {"initial_parameters": starting_at(0.0)}),
            TypeError,
            "Half must be a subclass that defines distribution",
        ),
        (lambda model: SharedScale(model, "rows"), ValueError, "estimator must be one of"),
        (own(dist.Normal, lambda *_: None), ValueError, "Own guides none of"),
        (own(dist.Normal, lambda s, n, value: value), TypeError, "a dict from.*'0.weight'"),
        (own(dist.Normal, lambda s, n, value: {"a.b": value}), TypeError, "Python names"),
        (own(dist.Normal, starting_at("wide")), TypeError, "tensors or numbers"),
        (own(lambda loc, scale: loc), TypeError, "'0.weight' it returned a Tensor"),
        (own(lambda loc, scale: None), TypeError, "returned a NoneType"),
        (own(dist.VonMises), TypeError, "has rsample.*returned a VonMises"),
        (own(lambda m, s: dist.Normal(m[0], s)), ValueError, r"\(3,\).*\(2, 3\).*flattened \(6,\)"),
        (own(lambda m, s: dist.Normal(m.T, s)), ValueError, r"has shape \(3, 2\)"),
        (own(lambda m, s: dist.Normal(m + torch.randn(()), s)), ValueError, "random numbers"),
    ],
)
def test_a_mistake_is_named(kind, error, message):
    with pytest.raises(error, match=message):
        kind(BNN(mlp(3, 2, 1)))(*regression_data())


def test_a_distribution_without_a_mean_has_a_posterior_but_no_median():
    def bent(loc, scale):
        return dist.TransformedDistribution(
            dist.Normal(loc, scale), dist.transforms.TanhTransform()
        )

    guide = own(bent)(BNN(mlp(3, 2, 1)))
    assert guide.posterior(*regression_data()).mean["0.weight"].shape == (2, 3)
    with pytest.raises(TypeError, match="has no mean"):
        guide.median()


def fitted(kind, estimator, steps, **options):
    torch.manual_seed(0)
    model, (x, y) = BNN(mlp(3, 2, 1)), regression_data()
    svi = SVI(model, kind(model, estimator), compile=options.pop("compile", "graph"))
    svi.fit(x, y, num_steps=steps, batch_size=10, seed=0, progress=False, **options)
    return svi


@pytest.mark.parametrize(("kind", "estimator"), KINDS)
def test_a_checkpoint_resumes_exactly(kind, estimator, tmp_path):
    whole = fitted(kind, estimator, 10, compile=False)
    fitted(kind, estimator, 4, compile=False, checkpoint=tmp_path / "c")
    epochs = []
    resumed = fitted(
        kind, estimator, 10, compile=False, checkpoint=tmp_path / "c", callbacks=[epochs.append]
    )
    assert len(epochs) == 3
    torch.testing.assert_close(resumed.guide.state_dict(), whole.guide.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("compile", ["graph", pytest.param(True, marks=pytest.mark.native)])
@pytest.mark.parametrize(("kind", "estimator"), KINDS)
def test_compiled_steps_are_the_eager_ones(kind, estimator, compile):
    fast, slow = (fitted(kind, estimator, 6, compile=mode) for mode in (compile, False))
    assert fast.route == ("native" if compile is True else "graph")
    torch.testing.assert_close(fast.guide.state_dict(), slow.guide.state_dict())


def test_a_copy_and_a_pickle_stand_alone():
    guide = fitted(Student, "flipout", 2).guide
    for twin in (copy.deepcopy(guide), pickle.loads(pickle.dumps(guide))):
        torch.testing.assert_close(twin.median(), guide.median())
        twin.df = 3.0
        found = poutine.trace(twin).get_trace(*regression_data()).nodes["0.weight"]
        assert (found["fn"].base_dist.df == 3).all()


def test_a_process_without_the_subclass_opens_the_posterior(tmp_path):
    x, expected = torch.ones(2, 3), []
    for index, (kind, estimator) in enumerate(KINDS):
        posterior = fitted(kind, estimator, 2).guide.posterior()
        posterior.save(tmp_path / str(index))
        expected.append(posterior.predict(x, num_samples=5, seed=0).means)
    code = """
import sys, torch, pyrobnn
from torch.nn import Linear, Sequential, Tanh
model = pyrobnn.BNN(Sequential(Linear(3, 2), Tanh(), Linear(2, 1)))
found = [pyrobnn.load(f"{sys.argv[1]}/{index}", model) for index in range(3)]
means = [one.predict(torch.ones(2, 3), num_samples=5, seed=0).means for one in found]
assert "tests" not in sys.modules
torch.save(means, f"{sys.argv[1]}/means")
"""
    command = [sys.executable, "-c", code, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=120)
    torch.testing.assert_close(torch.load(tmp_path / "means"), expected)


def test_normals_are_kept_exactly_and_others_as_draws():
    normal, student = (fitted(kind, "weights", 2).guide for kind in (SharedScale, Student))
    carried = priors.FromPosterior(normal.posterior()).site("0.weight")
    torch.testing.assert_close(carried.mean, normal.median()["0.weight"])
    assert (carried.stddev == normal.stored_parameter("rho.0.weight").exp()).all()
    assert "1 x 50 draws" in repr(student.posterior(num_samples=50))


def test_the_default_optimiser_moves_all_but_loc_as_slowly_as_a_networks_scales():
    svi = fitted(LowRank, "weights", 1)
    rates = [
        svi.optim.optim_objs[svi.guide.stored_parameter(f"{role}.0.weight")].param_groups[0]["lr"]
        for role in ("loc", "rho", "factor")
    ]
    assert rates == [0.02, 0.003, 0.003]


@pytest.mark.parametrize("kind", [SharedScale, LowRank])
def test_it_is_a_component_of_a_mixture(kind):
    model, (x, y) = BNN(mlp(3, 2, 1)), regression_data()
    guide = guides.AutoMixture(model, kind, size=2)
    SVI(model, guide, compile="graph").fit(x, y, num_steps=3, progress=False)
    posterior = guide.posterior()
    assert posterior.stddev["0.weight"].max() > 0.1  # the components start apart
    assert posterior.predict(x, num_samples=4).mean.isfinite().all()
