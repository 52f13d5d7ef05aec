"""The gallery: each script as it is, and a small version against brute force and against Pyro."""

import math
from functools import partial

import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy import stats
from torch import nn

from examples.gallery import hierarchical, missing_targets, physics, segmentation, survival
from pyrobnn import MCMC, SVI, guides, kernels
from tests.arviz_import import az
from tests.problems import SIGMAS, assert_mean, assert_same_mean
from tests.programs.helpers import exported, pointwise, reloaded
from tests.test_project import ROOT, number_after, run

pytestmark = [pytest.mark.manual, pytest.mark.filterwarnings("ignore:Estimated shape parameter")]

PRIOR_DRAWS = 400_000


def normal(*shape):
    return torch.randn(PRIOR_DRAWS, *shape)


def line(x, outputs=1):
    """Draws from the default prior of a dense layer with one input: (draws, rows, outputs)."""
    return 2**0.5 * normal(1, outputs) * x + normal(1, outputs)


def noise(*shape):
    return (0.5 * normal(*shape) - 0.5).exp()


# Each gives a model's builder, its data, its keywords, its target, and under draws from the prior
# each row's log-likelihood and the log of any other factor.


def small_hierarchical():
    x, group, y = hierarchical.simulate(9, 3)
    mean = line(x)[..., 0] + (normal(1).abs() * normal(3))[:, group]
    terms = dist.Normal(mean, noise(1)).log_prob(y)
    return partial(hierarchical.build, ()), (x, group, y), {"groups": 3}, "y", terms, 0.0


def small_survival():
    x, time, died = survival.simulate(12)
    log_rate = -line(x)[..., 0]
    return (
        partial(survival.build, ()),
        (x, time, died),
        {},
        "time",
        died * log_rate - log_rate.exp() * time,
        0.0,
    )


def small_missing_targets():
    x, y = missing_targets.simulate(12)
    y = y + 0.5 * torch.randn_like(y)  # so that draws from the prior can cover the posterior
    terms = dist.Normal(line(x, 2), noise(1, 2), validate_args=False).log_prob(y).nansum(-1)
    return partial(missing_targets.build, ()), (x, y), {}, "y", terms[:, ~y.isnan().all(1)], 0.0


def small_physics():
    (t, y), grid = physics.simulate(8, 0.5), torch.linspace(0, 3, 4)
    inner, shift, outer, bias = 2**0.5 * normal(1), normal(1), 2**0.5 * normal(1), normal(1)
    hidden = (inner * grid + shift).tanh()
    residual = outer * inner * (1 - hidden**2) + (0.5 * normal(1)).exp() * (outer * hidden + bias)
    terms = dist.Normal(outer * (inner * t[:, 0] + shift).tanh() + bias, 0.5).log_prob(y)
    return (
        partial(physics.build, (1,), 4, 1.0, 0.5),
        (t, y),
        {},
        "y",
        terms,
        -residual.square().sum(1) / 2,
    )


def small_segmentation():
    images, labels = segmentation.simulate(8, 2)
    labels[:, 0, 0] = -100
    logits = line(images.reshape(-1, 1), 3).log_softmax(-1)
    terms = logits[:, range(32), labels.flatten().clamp(min=0)] * (labels.flatten() >= 0)
    return (
        partial(segmentation.build, nn.Conv2d(1, 3, 1)),
        (images, labels),
        {},
        "y",
        terms.unflatten(1, (8, 4)).sum(2),
        0.0,
    )


@pytest.mark.parametrize(
    "small",
    [small_hierarchical, small_survival, small_missing_targets, small_physics, small_segmentation],
)
def test_loo_is_that_of_brute_force_and_predictions_are_pyros(small, tmp_path):
    build, data, keywords, target, terms, others = small()
    # p(row | the rest) is a ratio of two evidences, each an average over the prior.
    joint = (terms.double().sum(1) + others).unflatten(0, (20, -1))
    terms = terms.unflatten(0, (20, -1))

    def log_mean(power):
        """Of each row's likelihood to this power under the posterior, and each batch's own."""
        weighted = (joint[..., None] + power * terms).logsumexp(1)
        return weighted.logsumexp(0) - joint.logsumexp((0, 1)), weighted - joint.logsumexp(1)[
            :, None
        ]

    (inverse, by_batch), (fitted, fitted_by_batch) = log_mean(-1), log_mean(1)
    # LOO weighs draws by 1 / likelihood. Where that has a huge variance, no error bar of it holds.
    exact, is_tame = -inverse, (log_mean(-2)[0] - 2 * inverse).exp() < 10
    assert is_tame.sum() >= 3

    model = build()
    svi = SVI(model, guides.AutoMeanField(model))
    for _ in range(300):
        svi.step(*data, **keywords)
    sampler = MCMC(
        kernels.NUTS(model),
        1000,
        200,
        num_chains=4,
        init=svi.guide,
        compile="graph",
        progress=False,
    )
    posterior = reloaded(sampler.run(*data, **keywords).posterior(), tmp_path, build())
    found = exported(posterior, *data, **keywords)
    for rows, estimate, expected, ratios, batches in (
        (
            slice(None),
            pointwise(found).logsumexp(0) - math.log(4000),
            fitted,
            pointwise(found) - fitted,
            fitted_by_batch,
        ),
        (
            is_tame,
            torch.tensor(az.loo(found, pointwise=True).loo_i.values),
            exact,
            exact - pointwise(found),
            by_batch,
        ),
    ):
        sums = ratios[:, rows].exp().sum(1).unflatten(0, (4, -1))  # each ratio has mean one
        error = math.hypot(az.mcse(sums.numpy()).item(), batches[:, rows].sum(1).std() / 20**0.5)
        assert error < 0.25
        assert float(estimate[rows].sum()) == pytest.approx(
            float(expected[rows].sum()), abs=SIGMAS * error
        )

    inputs = data[:2] if small is small_hierarchical else data[:1]
    for fit in (posterior, svi.guide.posterior()):
        draws = fit.sample(400, seed=0)
        theirs = Predictive(model, draws, return_sites=[target])(*inputs, **keywords)[target]
        ours = fit.predict(*inputs, num_samples=400, seed=0, **keywords)
        if ours.is_classification:
            counts = nn.functional.one_hot(theirs.reshape(400, *data[1].shape), 3).sum(0)
            # A rare class may never be drawn, so its error cannot come from the draws.
            lower, upper = stats.binom.interval(1 - 2 * stats.norm.sf(SIGMAS), 400, ours.probs)
            assert ((lower <= counts.numpy()) & (counts.numpy() <= upper)).all()
        else:
            below = theirs.reshape(400, *ours.mean.shape) <= ours.quantile(0.7)
            assert_mean(below.float(), 0.7)
            assert_same_mean(theirs.reshape(400, *ours.mean.shape), ours.sample())


CHECKS = {
    "hierarchical": lambda out: (
        0.75 < number_after("coverage", out) < 0.99
        and number_after("new groups", out) > 1.5 * number_after("known groups", out)
    ),
    "survival": lambda out: number_after("medians", out) < 0.25,
    "missing_targets": lambda out: number_after("gaps", out) < 0.15,
    "physics": lambda out: (
        abs(number_after("k", out) - 1) < 0.2 and number_after("data", out) < 0.1
    ),
    "segmentation": lambda out: (
        number_after("accuracy", out) > 0.8
        and number_after("wrong", out) > number_after("right", out)
    ),
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_script_runs_and_gets_its_answer(name, tmp_path):
    output = run(ROOT / "examples" / "gallery" / f"{name}.py", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert "elpd" in output
    assert CHECKS[name](output), output
