import math
from functools import partial

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from pyrobnn import BNN, VOGN, NoisyKFAC, Posterior, guides, likelihoods, load, priors
from pyrobnn.kernels import MALA, NUTS, SGLD
from pyrobnn.likelihoods import Augmented
from tests.kernels.exact import run
from tests.problems import ONE_WEIGHT, assert_mean, assert_moments, mlp, sites_of

AVERAGES = ["losses", "probabilities", "logits"]
ORBIT = [lambda x: x, lambda x: x.flip(-1), lambda x: x.mul_(0.5)]


@pytest.mark.parametrize(
    ("average", "expected"), list(zip(AVERAGES, [-0.4100, -0.3705, -0.3133], strict=True))
)
def test_the_known_values(average, expected):
    for base, output in (
        (likelihoods.Bernoulli(), [[[0.0], [2.0]]]),
        (likelihoods.Categorical(), [[[0.0, 0.0], [0.0, 2.0]]]),
    ):
        found = Augmented(base, average=average).distribution(torch.tensor(output))
        assert found.log_prob(torch.ones(1)).item() == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_averaged_losses_bound_the_other_two(seed, views):
    torch.manual_seed(seed)
    output, y = 3 * torch.randn(4, views, 3), torch.randint(3, (4,))
    losses, *others = (
        Augmented(likelihoods.Categorical(), average=a).distribution(output).log_prob(y)
        for a in AVERAGES
    )
    assert all((losses <= other + 1e-5).all() for other in others)


def by_hand(average, base, outputs, y, **latents):
    if average == "logits":
        terms = base.distribution(sum(outputs) / len(outputs), **latents).log_prob(y)
    else:
        terms = torch.stack([base.distribution(o, **latents).log_prob(y) for o in outputs])
        terms = terms.mean(0) if average == "losses" else terms.exp().mean(0).log()
    return terms.reshape(len(y), -1).sum(1)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize(
    ("name", "outputs"), [("Categorical", 3), ("Gaussian", 1), ("Gaussian", 3), ("Poisson", 1)]
)
def test_fitting_and_predicting_equal_a_loop_over_views_and_draws(average, name, outputs):
    """Draws, rows, views and outputs all number three, so no wrong axis can show by its shape."""
    base, net, x = (
        getattr(likelihoods, name)(),
        nn.Linear(2, outputs, bias=False),
        torch.randn(3, 2),
    )
    y = torch.randint(3, (3, 3) if (name, outputs) == ("Gaussian", 3) else (3,)).float()
    model, given = (
        BNN(net, likelihood=Augmented(base, ORBIT, average=average), num_data=30),
        x.clone(),
    )
    draws = {"weight": torch.randn(3, outputs, 2)}
    if name == "Gaussian":
        draws["likelihood.scale"] = (0.5 + torch.rand(3, outputs)).squeeze(-1)

    def expected(average):
        rows = []
        for draw in range(3):
            latents = (
                {"scale": draws["likelihood.scale"][draw].reshape(-1)} if len(draws) > 1 else {}
            )
            views = [view(x.clone()) @ draws["weight"][draw].T for view in ORBIT]
            rows.append(by_hand(average, base, views, y, **latents))
        return torch.stack(rows)

    posterior = Posterior.from_samples(model, draws)
    torch.testing.assert_close(posterior.log_likelihood(x, y)["y"], expected(average))
    together = pyro.infer.Predictive(model, draws).get_vectorized_trace(x, y).nodes["y"]
    torch.testing.assert_close(together["fn"].log_prob(together["value"]), expected(average))
    assert together["scale"] == 10  # rows count, not views
    predictive = expected("logits" if average == "logits" else "probabilities")
    torch.testing.assert_close(
        posterior.predict(x).log_prob(y), predictive.logsumexp(0) - math.log(3)
    )
    assert x.equal(given)


def test_a_mixture_over_views_has_its_moments_quantiles_and_draws():
    model = BNN(nn.Linear(1, 1, bias=False), likelihood=Augmented(likelihoods.Gaussian(0.5)))
    x = torch.tensor([[[-1.0], [3.0]]])
    prediction = Posterior.from_samples(model, {"weight": torch.ones(2, 1, 1)}).predict(x)
    assert (prediction.mean.item(), prediction.variance.item()) == pytest.approx((1, 4.25))
    assert prediction.quantile(0.9).item() == pytest.approx(stats.norm.ppf(0.8, 3, 0.5), abs=1e-4)
    draws = sites_of(model, x, weight=torch.ones(1, 1))["y"]["fn"].sample((4000,))
    assert_moments(draws, [1.0], [[4.25]])


@pytest.mark.parametrize("average", AVERAGES)
def test_a_fixed_orbit_gives_the_posterior_of_quadrature(average):
    x, y, views = ONE_WEIGHT.x, torch.tensor([1.0, 0.0, 1.0]), [lambda x: x, lambda x: 2 - x]
    augmented = Augmented(likelihoods.Bernoulli(), views, average=average)
    model = BNN(nn.Linear(1, 1, bias=False), priors.Normal(2.0), augmented)
    grid = torch.linspace(-10, 10, 201)
    terms = [by_hand(average, augmented.base, [w * v(x) for v in views], y).sum() for w in grid]
    density = (torch.stack(terms) - grid**2 / 8).softmax(0)
    draws = run(MALA(model), x, y, warmup=60, thinning=2).get_samples(True)["weight"][:, :, 0]
    assert_mean(draws ** torch.tensor([1, 2]), [density @ grid, density @ grid**2], chained=True)


def test_fresh_views_of_averaged_losses_target_the_expected_loss():
    """Input noise of variance 1/4 adds N/4 to the precision, and N stays three."""
    noisy = Augmented(
        likelihoods.Gaussian(1.0), lambda x: x + torch.randn_like(x) / 2, average="losses"
    )
    model = BNN(nn.Linear(1, 1, bias=False), priors.Normal(1.0), noisy)
    draws = run(SGLD(model, 0.01), *ONE_WEIGHT.data, chains=200).get_samples(True)["weight"]
    assert_mean(draws, 11 / 15.75, chained=True)
    model.net.module.weight.zero_()  # which hides the noise at the start
    with pytest.raises(ValueError, match="random batch or augmentation"):
        run(NUTS(model), *ONE_WEIGHT.data)


def test_a_file_knows_how_it_was_averaged(tmp_path):
    first, second = (
        BNN(mlp(2, 2), likelihood=Augmented(likelihoods.Categorical(), ORBIT, average=a))
        for a in AVERAGES[:2]
    )
    Posterior.from_samples(
        first, {"0.weight": torch.ones(1, 2, 2), "0.bias": torch.ones(1, 2)}
    ).save(tmp_path / "p")
    with pytest.raises(ValueError, match=r"Augmented\(losses\) in the posterior"):
        load(tmp_path / "p", second)


def test_misuse_is_named():
    base = likelihoods.Categorical()
    model = BNN(mlp(1, 2), likelihood=Augmented(base))
    for make, message in [
        (lambda: Augmented(base, average="mean"), "average must be one of"),
        (lambda: Augmented(base, ORBIT, num_views=2), "num_views is for one random function"),
        *(
            (partial(method, model), "own gradient")
            for method in (VOGN, NoisyKFAC, guides.AutoHetSNGP)
        ),
        (lambda: Augmented(base, 4), "views must be a function"),
        (
            lambda: BNN(mlp(1, 2), likelihood=Augmented(base))(torch.ones(3)),
            r"\(rows, views, ...\)",
        ),
        (
            lambda: BNN(mlp(1, 2), likelihood=Augmented(base, lambda x: x[:1]))(torch.ones(3, 1)),
            "1 rows",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make()
