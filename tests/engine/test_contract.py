"""Speed never changes the answer: from one seed, a fast run equals the Pyro program's.

Every part is checked as a recorded graph. Native code takes seconds to build, so it is checked on
models that hold many parts at once.
"""

import copy
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO, autoguide
from torch import nn

from pyrobnn import (
    BNN,
    ELBO,
    MCMC,
    SVI,
    BayesianNet,
    Ensemble,
    NonFiniteError,
    kernels,
    likelihoods,
    models,
    preconditioners,
    priors,
)
from pyrobnn.engine import backends
from pyrobnn.guides import AutoMeanField
from pyrobnn.native import compiler
from pyrobnn.primitives.ownership import local_name
from pyrobnn.run.optimisers import fuse
from tests.guides import catalogue
from tests.kernels.test_custom import crank_nicolson
from tests.networks import NETWORKS
from tests.problems import mlp, regression_data

pytestmark = pytest.mark.slow

PRIORS = {
    "Normal": priors.Normal,
    "Laplace": priors.Laplace,
    "Logistic": priors.Logistic,
    "StudentT": priors.StudentT,
    "Cauchy": priors.Cauchy,
    "ScaleMixture": lambda: priors.ScaleMixture(scale2=0.1),
    "Hierarchical": lambda: priors.Hierarchical(per_input=True),
    "Horseshoe": priors.Horseshoe,
    "MatrixNormal": priors.MatrixNormal,
    "NormalGamma": priors.NormalGamma,
    "CorrelatedFilters": priors.CorrelatedFilters,
    "Pretrained": priors.Pretrained,
}
SPECIAL_PRIORS = {"LogUniform", "FromPosterior"}  # these have tests of their own below
LIKELIHOODS = [
    "Gaussian",
    "StudentT",
    "HeteroscedasticGaussian",
    "Categorical",
    "Bernoulli",
    "Poisson",
    "NegativeBinomial",
    "Evidential",
    "Censored",
    "LogNormal",
    "Weibull",
    "Ordinal",
    "ZeroInflated",
    "MixtureDensity",
]
OUTPUTS = {
    "HeteroscedasticGaussian": 2,
    "Categorical": 2,
    "Evidential": 4,
    "ZeroInflated": 2,
    "MixtureDensity": 6,
}
ARGUMENTS = {"Ordinal": [3], "MixtureDensity": [2]}
GUIDES = {
    "weights": AutoMeanField,
    "local": lambda model: AutoMeanField(model, "local"),
    "flipout": lambda model: AutoMeanField(model, "flipout"),
    "AutoNormal": autoguide.AutoNormal,
    "AutoDelta": autoguide.AutoDelta,
    "AutoLowRank": autoguide.AutoLowRankMultivariateNormal,
    "AutoMultivariateNormal": autoguide.AutoMultivariateNormal,
    "AutoNormalMessenger": autoguide.AutoNormalMessenger,
}
ALL_GUIDES = GUIDES | catalogue.GUIDES
STRETCH = preconditioners.Riemannian(lambda free: {n: 1 / (1 + v**2) for n, v in free.items()})
KERNELS = {
    "NUTS": lambda model: kernels.NUTS(model, step_size=0.002, max_tree_depth=2, temperature=0.5),
    "SGLD": lambda model: kernels.SGLD(model, 1e-6, batch_size=4),
}
OTHER_KERNELS = {
    "SGHMC": lambda model: kernels.SGHMC(model, 1e-3, 4, preconditioner=STRETCH),
    "GGMC": lambda model: kernels.GGMC(model, 1e-4, 4, num_steps=2),
    "MALA": lambda model: kernels.MALA(model, 1e-5, preconditioner=STRETCH),
    "HMC": lambda model: kernels.HMC(model, 1e-3, num_steps=2),
    "RandomWalk": lambda model: kernels.RandomWalk(model, 1e-3),
    "MCLMC": lambda model: kernels.MCLMC(model, 0.01, temperature=0.5),
    "ConstantSGD": lambda model: kernels.ConstantSGD(model, 1e-7, 4),
    "Gibbs": lambda model: kernels.Gibbs(kernels.SGLD(model, 1e-6, 4)),
    "Custom": lambda model: kernels.Custom(model, crank_nicolson),
}
OPTIMIZERS = {
    "Adam": ({}, True),
    "Adam with decay": ({"weight_decay": 0.1, "betas": (0.5, 0.9)}, True),
    "AdamW": ({"weight_decay": 0.5}, True),
    "ClippedAdam": ({"clip_norm": 2.0, "lrd": 0.9, "weight_decay": 0.1}, True),
    "SGD": ({"lr": 1e-5}, True),
    "SGD with momentum": ({"lr": 1e-5, "momentum": 0.9, "dampening": 0.2, "weight_decay": 9}, True),
    "SGD with Nesterov": ({"lr": 1e-5, "momentum": 0.9, "nesterov": True}, True),
    "Adam with amsgrad": ({"amsgrad": True}, False),
    "RMSprop": ({}, False),
    "Adagrad": ({}, False),
    "DCTAdam": ({}, False),
}


def test_every_prior_likelihood_guide_and_kernel_is_under_contract():
    assert set(PRIORS) == set(priors.__all__) - {"Prior", "Parameter", *SPECIAL_PRIORS}
    assert set(LIKELIHOODS) == set(likelihoods.__all__) - {
        "Likelihood",
        "Augmented",
        "Invariant",
        "HeteroscedasticCategorical",
    }
    assert {*KERNELS, *OTHER_KERNELS} == set(kernels.__all__) - {"Inputs", "State", "Transition"}


def problem(prior="Normal", likelihood="Gaussian"):
    outputs = OUTPUTS.get(likelihood, 1)
    net = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, outputs))
    model = BNN(
        net, PRIORS[prior](), getattr(likelihoods, likelihood)(*ARGUMENTS.get(likelihood, ()))
    )
    return model, (torch.randn(6, 1, 3), suited_targets(likelihood, torch.randint(2, (6,))))


def suited_targets(likelihood, bits):
    if likelihood == "Censored":
        return torch.stack([bits - 1 / bits + 1, bits + torch.arange(6) % 3], 1)
    return bits + (likelihood in ("LogNormal", "Weibull"))


def suited_to(guide):
    return catalogue.program(guide), catalogue.data()


def het_sngp():
    backbone = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3))
    net = models.SNGP(backbone, 3, 2, 1, norm_bound=0.5, num_random_features=8)
    return BNN(net, likelihood=likelihoods.HeteroscedasticCategorical(0.5, 8)), problem()[1]


def continued():
    model, data = problem()
    guide = catalogue.shaken(catalogue.GUIDES["matrix, full"](model), *data)
    return BNN(model.net.module, priors.FromPosterior(guide.posterior()), only="*"), data


def svi_run(compile, build=problem, guide="weights", loss=ELBO, optim=None, steps=5):
    pyro.clear_param_store()
    torch.manual_seed(0)
    model, data = build()
    optim = optim() if optim else pyro.optim.Adam({"lr": 0.01})
    svi = SVI(model, ALL_GUIDES[guide](model), optim, loss(), compile=compile)
    losses = torch.tensor([svi.step(*data) for _ in range(steps)])
    assert svi.route == ("native" if compile else "eager")
    buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
    return (
        losses,
        {local_name(name): p for name, p in svi.optimised.items()},
        buffers,
        torch.rand(3),
    )


def mcmc_run(compile, kernel, build=problem):
    torch.manual_seed(0)
    model, data = build()
    mcmc = MCMC(
        (KERNELS | OTHER_KERNELS)[kernel](model),
        3,
        0,
        num_chains=2,
        compile=compile,
        progress=False,
    )
    assert mcmc.run(*data).route == ("native" if compile else "eager")
    return mcmc.get_samples(), mcmc.sample_stats()


def prediction_run(compile, build=problem):
    torch.manual_seed(0)
    model, (x, y) = build()
    posterior = AutoMeanField(model).posterior(x, y)
    y = y[:, 1] if y.dim() == 2 else y  # a bound of a censored target
    return [posterior.predict(rows, num_samples=4, compile=compile).log_prob(y) for rows in (x, -x)]


def ensemble_run(compile, build=problem, **kind):
    torch.manual_seed(0)
    model, (x, y) = build()
    ensemble = Ensemble(model, 3, compile=compile, **kind)
    posterior = ensemble.fit(x, y, num_steps=4, batch_size=4, progress=False)
    assert ensemble.route == ("native" if compile else "eager")
    return ensemble.losses, posterior.predict(x).means, torch.rand(3)


def assert_same(run, *args, **options):
    fast, slow = (run(compile, *args, **options) for compile in (True, False))
    torch.testing.assert_close(fast, slow, atol=2e-5, rtol=2e-4)


@pytest.mark.usefixtures("no_compiler_needed")
class TestRecordedGraphs:
    @pytest.mark.parametrize(
        "parts",
        [{"prior": name} for name in PRIORS] + [{"likelihood": name} for name in LIKELIHOODS[1:]],
        ids=str,
    )
    def test_every_prior_and_likelihood_under_every_method(self, parts):
        build = partial(problem, **parts)
        assert_same(svi_run, build, steps=3)
        assert_same(prediction_run, build)
        assert_same(ensemble_run, build)
        for kernel in KERNELS:
            assert_same(mcmc_run, kernel, build)

    @pytest.mark.parametrize("repulsion", [None, "svgd", "kde", "sge", "function_ssge"])
    def test_ensembles_with_dropout_and_running_statistics(self, repulsion):
        assert_same(ensemble_run, unsized, repulsion=repulsion, bootstrap=not repulsion)

    def test_an_ensemble_with_spectral_bounds(self):
        assert_same(ensemble_run, het_sngp)

    @pytest.mark.parametrize("kernel", OTHER_KERNELS)
    def test_every_other_kernel(self, kernel):
        assert_same(mcmc_run, kernel)

    def test_a_distribution_built_before_the_run(self):
        def build():
            prior = dist.Normal(torch.zeros(3), 1).to_event(1)  # it validates, as a PyroSample's

            def model(x, y):
                pyro.sample("y", dist.Normal(x @ pyro.sample("w", prior), 1).to_event(1), obs=y)

            return model, regression_data()

        assert_same(svi_run, build, steps=3)
        assert_same(mcmc_run, "NUTS", build)

    @pytest.mark.parametrize("average", ["losses", "probabilities", "logits"])
    def test_random_views(self, average):
        def build():
            model, data = problem(likelihood="Categorical")
            shaken = likelihoods.Augmented(
                model.likelihood, lambda x: x + torch.rand_like(x), average=average, num_views=2
            )
            return BNN(model.net.module, likelihood=shaken), data

        assert_same(svi_run, build, steps=3)
        assert_same(mcmc_run, "SGLD", build)

    @pytest.mark.parametrize("guide", GUIDES)
    @pytest.mark.parametrize(
        "loss",
        [partial(ELBO, kl_weight=0.5, temperature=0.7, num_particles=3), Trace_ELBO],
        ids=["ELBO", "Trace_ELBO"],
    )
    def test_every_guide(self, guide, loss):
        assert_same(svi_run, guide=guide, loss=loss)

    @pytest.mark.parametrize("guide", catalogue.GUIDES)
    def test_every_structured_guide(self, guide):
        tempered = partial(ELBO, kl_weight=0.5, temperature=0.7, num_particles=2)
        for loss in (tempered, Trace_ELBO):
            assert_same(svi_run, partial(suited_to, guide), guide, loss, steps=3)

    @pytest.mark.parametrize(("build", "guide"), [(het_sngp, "sngp"), (continued, "matrix, full")])
    def test_logit_noise_and_a_posterior_as_prior(self, build, guide):
        assert_same(svi_run, build, guide, steps=3)
        assert_same(prediction_run, build)

        def with_nothing_to_learn():
            model, data = build()
            return model.requires_grad_(False), data

        assert_same(mcmc_run, "NUTS", with_nothing_to_learn)

    @pytest.mark.parametrize(
        "loss",
        [
            TraceMeanField_ELBO,
            partial(Trace_ELBO, 2),
            partial(Trace_ELBO, 3, vectorize_particles=True),
        ],
    )
    def test_stock_losses(self, loss):
        assert_same(svi_run, loss=loss)

    @pytest.mark.parametrize("name", OPTIMIZERS)
    def test_every_optimizer(self, name):
        settings, is_fused = OPTIMIZERS[name]
        made = []

        def optim():
            made.append(getattr(pyro.optim, name.split()[0])({"lr": 0.01, **settings}))
            return made[-1]

        assert_same(svi_run, optim=optim)
        assert (fuse(made[0], list(made[0].optim_objs)) is not None) == is_fused
        fast, slow = (
            [o.state_dict()["state"] for o in optim.optim_objs.values()] for optim in made
        )
        torch.testing.assert_close(fast, slow, atol=1e-3, rtol=1e-3)

    def test_settings_and_clipping_for_each_parameter(self):
        def rates(name):
            return {"lr": 0.1 if "rho" in name else 0.001}

        assert_same(svi_run, optim=lambda: pyro.optim.Adam(rates))
        assert_same(svi_run, optim=lambda: pyro.optim.SGD(rates, {"clip_norm": 0.1}))

    def test_a_guide_whose_noise_depends_on_its_parameters(self):
        def run(compile):
            def guide():
                pyro.sample("s", dist.Gamma(pyro.param("a", torch.tensor(2.0)), 1.0))
                pyro.sample("z", dist.Normal(0.0, 2.0))

            def model():
                pyro.sample("z", dist.Normal(0.0, pyro.sample("s", dist.LogNormal(0.0, 1.0))))

            pyro.clear_param_store()
            torch.manual_seed(0)
            svi = SVI(model, guide, compile=compile)
            return [svi.step() for _ in range(5)]

        assert_same(run)

    @pytest.mark.parametrize("name", ["lstm", "gru", "transformer"])
    def test_recurrent_and_attention_layers(self, name):
        def build():
            net, x = NETWORKS[name]()
            return BNN(net), (x, torch.randn(5))

        assert_same(svi_run, build, steps=3)
        assert_same(mcmc_run, "NUTS", build)


def stateful():
    net = nn.Sequential(
        nn.Conv2d(1, 2, 2, bias=False),
        nn.BatchNorm2d(2),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    model = BNN(net, likelihood=likelihoods.Categorical(), only=["0.*", "5.*"], num_data=50)
    return model, (torch.randn(6, 1, 3, 3), torch.randint(3, (6,)))


def unsized():
    model, data = stateful()
    model.num_data = None
    return model, data


def everything():
    """One filter for each prior, and one observed site for each likelihood."""
    net = nn.Sequential(*(nn.Conv1d(1, 1, 2, bias=False) for _ in PRIORS))
    f = BayesianNet(net, {f"{i}.weight": make() for i, make in enumerate(PRIORS.values())})
    parts = {name: getattr(likelihoods, name)(*ARGUMENTS.get(name, ())) for name in LIKELIHOODS}

    def model(x, y):
        output, scale = (x[..., 0, :2] + f(x)[..., 0, :]), pyro.sample("s", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            for name, part in parts.items():
                given = output.repeat(1, 3)[:, : OUTPUTS.get(name, 1)]
                latents = dict.fromkeys(part.latents(scale), scale[None] + 0.5)
                if name == "Ordinal":
                    latents["cutpoints"] = scale * torch.tensor([1.0, -1.0])
                observed = part.of_targets(part.distribution(given, **latents))
                pyro.sample(name, observed, obs=suited_targets(name, y))
            z = pyro.sample("z", dist.Bernoulli(logits=scale))
            gaps = dist.NanMaskedNormal(z * output[:, 0], scale)
            pyro.sample("summed and masked", gaps, obs=y / y)

    return model, (torch.randn(6, 1, 2 + len(PRIORS)), torch.randint(2, (6,)).float())


def dense():
    """Large enough for each rewrite of a matrix product to apply."""
    return BNN(mlp(3, 18, 1)), regression_data(40)


@pytest.mark.native
class TestNativeCode:
    @pytest.mark.parametrize(("guide", "optim"), [("local", "Adam"), ("flipout", "ClippedAdam")])
    def test_estimators_with_dropout_and_running_statistics(self, guide, optim):
        assert_same(
            svi_run, stateful, guide, optim=lambda: getattr(pyro.optim, optim)({"lr": 0.01})
        )

    def test_pseudo_data(self):
        assert_same(svi_run, lambda: (BNN(nn.Linear(3, 1)), regression_data()), "inducing, full")

    def test_het_sngp(self):
        assert_same(svi_run, het_sngp, "sngp")

    def test_all_priors_and_likelihoods(self):
        assert_same(svi_run, everything, optim=lambda: pyro.optim.SGD({"lr": 1e-4}))

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_kernels(self, kernel):
        assert_same(mcmc_run, kernel, dense)

    @pytest.mark.parametrize("kernel", ["SGLD", "NUTS"])
    def test_kernels_by_inductor(self, kernel, monkeypatch):
        monkeypatch.setattr(compiler, "_MOST_OPERATIONS", 0)
        monkeypatch.setattr(backends, "_kept", {})
        assert_same(mcmc_run, kernel, dense)

    def test_mclmc(self):
        (fast, fast_stats), (slow, slow_stats) = (
            mcmc_run(c, "MCLMC", dense) for c in (True, False)
        )
        torch.testing.assert_close(fast, slow, atol=2e-5, rtol=2e-4)
        # An energy error is a difference of two potentials, and has their rounding.
        rounding = 4 * torch.finfo().eps * float(slow_stats["lp"].abs().max())
        errors = fast_stats["energy_error"], slow_stats["energy_error"]
        torch.testing.assert_close(*errors, atol=rounding, rtol=0)
        assert errors[1].abs().max() > 10 * rounding

    def test_a_repulsive_ensemble_with_dropout_and_running_statistics(self):
        assert_same(ensemble_run, unsized, repulsion="sge")

    def test_prediction(self):
        assert_same(prediction_run, dense)

    def test_a_seed_repeats_exactly(self):
        first, second = (mcmc_run(True, "NUTS", dense) for _ in range(2))
        torch.testing.assert_close(first, second, atol=0, rtol=0)

    def test_bad_data_is_refused_by_name_and_changes_nothing(self):
        torch.manual_seed(0)
        model, (x, y) = stateful()
        svi = SVI(model, GUIDES["local"](model), compile=True)
        svi.step(x, y), svi.step(x, y)
        before = copy.deepcopy([model.state_dict(), svi.guide.state_dict()])
        for data, message in (((x, y + 9), "range 0 to 2"), ((x / 0, y), "non-finite")):
            with pytest.raises(ValueError, match=message):
                svi.step(*data)
        torch.testing.assert_close(
            [model.state_dict(), svi.guide.state_dict()], before, atol=0, rtol=0
        )
        svi.step(x, y)
        assert svi.route == "native"
        svi.guide.stored_parameter("rho.5.bias").data.fill_(100.0)
        before = copy.deepcopy(svi.guide.state_dict())
        with pytest.raises(NonFiniteError, match=r"step 3, at site '5\.bias'"):
            svi.step(x, y)
        torch.testing.assert_close(svi.guide.state_dict(), before, atol=0, rtol=0)
