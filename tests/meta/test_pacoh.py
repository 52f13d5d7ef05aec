from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyrobnn
from pyrobnn import BNN, evaluation, guides, kernels, likelihoods, meta, priors
from pyrobnn.meta import PACOH, LearnedPrior
from tests.problems import assert_mean, mlp, regression_data, sites_of

FILE = Path(__file__).parents[1] / "files" / "v1-prior.safetensors"
QUIET = {"progress": False}


def constant():
    """y ~ N(θ, 1), for inputs of one."""
    return BNN(nn.Linear(1, 1, bias=False), priors.Normal(1.0), likelihoods.Gaussian(1.0))


def means_of(values, lengths):
    return [(torch.ones(m, 1), torch.full((m,), v)) for v, m in zip(values, lengths, strict=True)]


@pytest.mark.parametrize(
    ("lengths", "beta", "kappa", "per_step"),
    [((3,) * 4, None, 1 / 4, 4), ((1, 5, 2, 4), 2.0, 1.0, 2)],
)
def test_the_priors_follow_the_exact_hyperposterior(lengths, beta, kappa, per_step):
    """With θ ~ N(φ, s²) and φ ~ N(0, 1), task i tells of φ with the variance s² + 1 / β."""
    values = (1.0, 2.0, 0.5, 1.5)
    options = {"beta": beta, "relative_scale": 0.7, "scale_spread": 0}
    prior = PACOH(
        constant(), 30, num_samples=200, hyperprior_weight=1 / ((beta or 3) + 1) / kappa, **options
    ).fit(
        means_of(values, lengths),
        num_steps=500,
        tasks_per_step=per_step,
        learning_rate=0.1,
        **QUIET,
    )
    weight = kappa / (0.7**2 + 1 / (beta or 3))
    precision, found = 1 + weight * 4, prior.locs["weight"].flatten()
    assert float(found.mean()) == pytest.approx(weight * sum(values) / precision, abs=0.03)
    # SVGD with 30 particles in two dimensions is a little too narrow.
    assert float(found.std()) == pytest.approx(precision**-0.5, rel=0.15)
    assert prior.scales["weight"].unique().tolist() == pytest.approx([0.7])


def test_many_tasks_give_the_distribution_that_they_came_from():
    values = 2 + 0.8 * torch.randn(300)
    tasks = [(torch.ones(4, 1), value + torch.randn(4)) for value in values]
    prior = PACOH(constant(), 1, num_samples=300, hyperprior_weight=0.2, relative_scale=0.3).fit(
        tasks, num_steps=400, tasks_per_step=30, learning_rate=0.1, **QUIET
    )
    means = torch.stack([y.mean() for _, y in tasks])
    assert float(prior.locs["weight"]) == pytest.approx(float(means.mean()), abs=0.03)
    assert float(prior.scales["weight"]) == pytest.approx(
        float(means.var() - 1 / 4) ** 0.5, abs=0.03
    )


def two_components():
    locs = {"weight": torch.tensor([[[-1.0]], [[1.0]]]), "bias": torch.tensor([[-2.0], [2.0]])}
    scales = {"weight": torch.tensor([[[0.5]], [[1.0]]]), "bias": torch.ones(2, 1)}
    noise = {"likelihood.scale": torch.tensor([-1.0, -3.0])}
    return LearnedPrior(locs | noise, scales | {"likelihood.scale": torch.ones(2)})


def test_one_component_holds_for_the_whole_network():
    model, x = two_components().apply(BNN(nn.Linear(1, 1))), torch.ones(1, 1)
    found = sites_of(model, x, weight=torch.tensor([[0.3]]), bias=torch.tensor([-0.4]))
    density = sum(found[name]["fn"].log_prob(found[name]["value"]) for name in ("weight", "bias"))
    parts = dist.Normal(torch.tensor([[-1, -2.0], [1, 2]]), torch.tensor([[0.5, 1], [1, 1]]))
    exact = parts.log_prob(torch.tensor([0.3, -0.4])).sum(1).exp().mean().log()
    torch.testing.assert_close(density, exact)
    draws = pyro.infer.Predictive(model, num_samples=4000, parallel=True)(x)
    assert_mean(draws["weight"].flatten() * draws["bias"].flatten(), 2.0)
    assert_mean((draws["likelihood.scale"].log().flatten() + 2) ** 2, 2.0)


def test_guides_kernels_and_laplace_take_the_prior():
    locs = {"weight": torch.tensor([[[0.0]], [[1.5]]])}
    prior = LearnedPrior(locs, {"weight": torch.ones(2, 1, 1)})
    model, data = prior.apply(constant()), (torch.ones(1, 1), torch.tensor([2.0]))
    shares = dist.Normal(locs["weight"].flatten(), 2**0.5).log_prob(data[1]).softmax(0)
    exact = float(shares @ torch.tensor([1.0, 1.75]))
    mcmc = pyrobnn.MCMC(kernels.MALA(model), 300, 100, num_chains=8, **QUIET).run(*data)
    assert_mean(mcmc.get_samples(True)["weight"], exact, chained=True)
    guide = guides.AutoMeanField(model)
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})
    pyrobnn.SVI(model, guide, optim, pyrobnn.ELBO(num_particles=50)).fit(
        *data, num_steps=400, **QUIET
    )
    assert float(guide.posterior().mean["weight"]) == pytest.approx(exact, abs=0.05)
    settle = {"num_steps": 200, "learning_rate": 0.1, **QUIET}
    laplace = pyrobnn.Laplace(prior.components[1].apply(constant())).fit(*data, **settle)
    assert float(laplace.mean["weight"]) == pytest.approx(1.75, abs=1e-3)
    adapted = prior.adapt(constant(), *data, size=4, **settle)
    assert [float(p.mean["weight"]) for p in adapted.components] == pytest.approx(
        [1, 1.75], abs=0.02
    )


@pytest.mark.parametrize(("size", "least"), [(5, 0.55), (40, 0.85)])
def test_adapted_members_keep_a_known_share_of_the_exact_variance(size, least):
    """SVGD is too narrow, and less so with more members. The exact variance is 1 / 2."""
    prior = LearnedPrior({"weight": torch.zeros(1, 1, 1)}, {"weight": torch.ones(1, 1, 1)})
    settle = {"num_steps": 400, "learning_rate": 0.1, **QUIET}
    adapted = prior.adapt(constant(), torch.ones(1, 1), torch.tensor([2.0]), size=size, **settle)
    assert least < 2 * float(adapted.sample(size)["weight"].var(correction=0)) < 1


def test_a_prior_over_classifiers_helps_a_new_task():
    def task(rows):
        x = torch.randn(rows, 6)
        return x.numpy(), (x[:, 0] + 0.3 * torch.randn(()) * x[:, 1] > 0).long().numpy()

    model = BNN(mlp(6, 4, 2), likelihood=likelihoods.Categorical())
    prior = PACOH(model, 2).fit([task(8) for _ in range(60)], num_steps=200, **QUIET)
    (x, y), options = task(303), {"num_steps": 60, **QUIET}
    fits = {
        "learned": prior.adapt(model, x[:3], y[:3], **options),
        "plain": pyrobnn.Ensemble(model, 10, repulsion="svgd").fit(x[:3], y[:3], **options),
    }
    gap = evaluation.compare(fits, x[3:], y[3:])["plain"]["behind_best"]
    assert gap.value > 4 * gap.error


def test_a_recorded_graph_learns_the_same_prior(no_compiler_needed):
    model, tasks = BNN(mlp(3, 2, 1)), [regression_data(rows) for rows in (4, 6, 5)]
    learners = [PACOH(model, 2, num_samples=3, compile=mode) for mode in (False, True)]
    found = [one.fit(tasks, num_steps=4, tasks_per_step=2, seed=0, **QUIET) for one in learners]
    assert learners[0].route == "eager" != learners[1].route
    torch.testing.assert_close(found[0].locs, found[1].locs)


def test_a_prior_is_saved_whole_and_an_earlier_file_still_opens(tmp_path):
    two_components().save(tmp_path / "prior")
    for path in (tmp_path / "prior", FILE):
        loaded = meta.load_prior(path)
        torch.testing.assert_close(loaded.locs, two_components().locs)
        assert loaded.scales["weight"].equal(load_file(path)["scale/weight"])
    with pytest.raises(ValueError, match="not a pyrobnn posterior"):
        pyrobnn.load(FILE, constant())


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "no tasks"),
        ([torch.zeros(2, 1)], "pairs"),
        ([*means_of([1.0], [2]), (torch.ones(2, 1), torch.ones(3))], "In task 1: x has 2 rows"),
        (means_of([1.0, float("nan")], [2, 2]), "In task 1: y"),
    ],
)
def test_bad_tasks_are_named(tasks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PACOH(constant()).fit(tasks)


def test_models_that_do_not_suit_are_named():
    tasks = [regression_data(4)]
    with pytest.raises(ValueError, match=r"'0\.weight' has Cauchy"):
        PACOH(BNN(mlp(3, 1), priors.Cauchy())).fit(tasks)
    with pytest.raises(ValueError, match=r"learned for shape \(1, 1\)"):
        BNN(nn.Linear(3, 1), two_components())(tasks[0][0])


def test_parameters_that_are_not_random_get_the_value_that_suits_all_tasks(tmp_path):
    """Tasks differ in their level, and share a slope."""
    x = torch.tensor([[-1.0], [1.0]])
    tasks, net = [(x, level + 0.7 * x[:, 0]) for level in torch.randn(8)], nn.Linear(1, 1)
    model = BNN(net, likelihood=likelihoods.Gaussian(0.5), only="bias")
    PACOH(model, 2).fit(tasks, num_steps=300, learning_rate=0.5, **QUIET).save(tmp_path / "p")
    prior = meta.load_prior(tmp_path / "p")
    means = prior.adapt(model, x, torch.zeros(2), num_steps=20, **QUIET).predict(x).means
    torch.testing.assert_close(means.diff() / 2, torch.full((10, 1), 0.7), atol=1e-3, rtol=0)
    assert not list(pyro.get_param_store())
    with pytest.raises(ValueError, match=r"prior\.apply"):
        BNN(net, prior, only="bias")


def test_the_noise_is_learned_on_one_scale_whatever_its_own_prior():
    tasks = [(torch.zeros(50, 1), 0.3 * torch.randn(50)) for _ in range(4)]
    noise = likelihoods.Gaussian(dist.Uniform(0.01, 5.0))
    model = BNN(
        nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1, bias=False)), None, noise, only="1.*"
    )
    prior = PACOH(model, 1).fit(tasks, num_steps=300, learning_rate=0.1, **QUIET)
    assert float(prior.site("likelihood.scale").loc.exp()) == pytest.approx(0.3, rel=4 / 400**0.5)
    assert not any(layer.training for layer in prior.apply(model).modules())
