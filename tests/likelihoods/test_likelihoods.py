import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, Posterior, guides, likelihoods
from tests.problems import sites_of

REAL, COUNTS, BITS = np.array([0.3, -1.2, 4.0]), np.array([0, 2, 7]), np.array([0, 1, 1])
OUTPUT = np.array([[0.5, -1.0], [0.1, 0.7], [1.5, 0.2]])
F, G = OUTPUT.T


def rows(likelihood, output, y, **latents):
    """Each row's log-likelihood, from a network that passes its input on."""
    values = {f"likelihood.{name}": torch.tensor(value) for name, value in latents.items()}
    site = sites_of(BNN(nn.Identity(), likelihood=likelihood), output, y, **values)["y"]
    return site["fn"].log_prob(site["value"]).tolist()


@pytest.mark.parametrize(
    ("likelihood", "output", "y", "latents", "expected"),
    [
        (likelihoods.Gaussian(0.5), F, REAL, {}, stats.norm.logpdf(REAL, F, 0.5)),
        (likelihoods.Gaussian(), F, REAL, {"scale": 2.0}, stats.norm.logpdf(REAL, F, 2)),
        (
            likelihoods.Gaussian([1, 3]),
            OUTPUT,
            0 * OUTPUT,
            {},
            stats.norm.logpdf(0, OUTPUT, [1, 3]).sum(1),
        ),
        (
            likelihoods.Gaussian(),
            OUTPUT,
            0 * OUTPUT,
            {"scale": [1.0, 3.0]},
            stats.norm.logpdf(0, OUTPUT, [1, 3]).sum(1),
        ),
        (
            likelihoods.HeteroscedasticGaussian(),
            OUTPUT,
            REAL,
            {},
            stats.norm.logpdf(REAL, F, np.log1p(np.exp(G)) + 1e-3),
        ),
        (likelihoods.StudentT(scale=0.5), F, REAL, {}, stats.t.logpdf(REAL, 4, F, 0.5)),
        (
            likelihoods.StudentT(None),
            F,
            REAL,
            {"df": 7.0, "scale": 2.0},
            stats.t.logpdf(REAL, 7, F, 2),
        ),
        (
            likelihoods.Categorical(),
            OUTPUT,
            BITS,
            {},
            special.log_softmax(OUTPUT, 1)[range(3), BITS],
        ),
        (
            likelihoods.Categorical(),
            OUTPUT,
            BITS[:, None] * 1.0,
            {},
            special.log_softmax(OUTPUT, 1)[range(3), BITS],
        ),
        (likelihoods.Bernoulli(), F, BITS == 1, {}, stats.bernoulli.logpmf(BITS, special.expit(F))),
        (
            likelihoods.Bernoulli(),
            OUTPUT,
            np.ones((3, 2)),
            {},
            np.log(special.expit(OUTPUT)).sum(1),
        ),
        (likelihoods.Poisson(), F, COUNTS, {}, stats.poisson.logpmf(COUNTS, np.exp(F))),
        (
            likelihoods.NegativeBinomial(3.0),
            F,
            COUNTS,
            {},
            stats.nbinom.logpmf(COUNTS, 3, 3 / (3 + np.exp(F))),
        ),
        (
            likelihoods.NegativeBinomial(),
            F,
            COUNTS,
            {"concentration": 0.5},
            stats.nbinom.logpmf(COUNTS, 0.5, 0.5 / (0.5 + np.exp(F))),
        ),
        (lambda output: dist.Laplace(output, 2.0), F, REAL, {}, stats.laplace.logpdf(REAL, F, 2)),
    ],
)
def test_densities_match_scipy(likelihood, output, y, latents, expected):
    assert rows(likelihood, output, y, **latents) == pytest.approx(expected, rel=1e-5)


def test_a_sequence_of_labels_counts_as_one_row():
    logits, tags = torch.randn(3, 4, 5), torch.randint(5, (3, 4))
    expected = -nn.functional.cross_entropy(logits.mT, tags, reduction="none").sum(1)
    assert rows(likelihoods.Categorical(), logits, tags) == pytest.approx(expected.tolist())


@pytest.mark.parametrize(
    ("likelihood", "reference"),
    [
        (likelihoods.Gaussian(), stats.halfnorm),
        (likelihoods.Gaussian(dist.Exponential(1.0)), stats.expon),
    ],
)
def test_the_noise_scale_has_its_prior_for_each_output(likelihood, reference):
    site = sites_of(BNN(nn.Identity(), likelihood=likelihood), OUTPUT)["likelihood.scale"]
    assert site["fn"].log_prob(site["value"]) == pytest.approx(
        reference.logpdf(site["value"]).sum()
    )


class Shifted(likelihoods.Likelihood):
    """With an unknown and a learned parameter of its own."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(()))

    def latents(self, like):
        return {"width": dist.LogNormal(like, 1.0)}

    def distribution(self, output, width):
        return dist.Normal(output + self.shift, width)


def test_a_users_likelihood_learns_its_parameters_and_saves_them(tmp_path):
    x, y = torch.zeros(200, 1), 2 + 0.5 * torch.randn(200)
    model = BNN(nn.Identity(), likelihood=Shifted())
    guide = guides.AutoMeanField(model)
    optim = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.995, "clip_norm": 1e6})
    pyrobnn.SVI(model, guide, optim).fit(x, y, num_steps=800, progress=False)
    guide.posterior().save(tmp_path / "p")
    prediction = pyrobnn.load(tmp_path / "p", BNN(nn.Identity(), likelihood=Shifted())).predict(x)
    # The posterior sd of both is about 0.03.
    assert prediction.mean[0] == pytest.approx(y.mean().item(), abs=0.01)
    assert prediction.stddev[0] == pytest.approx(y.std().item(), abs=0.02)


def test_a_family_that_cannot_be_stacked_is_kept_draw_by_draw():
    def likelihood(output):
        return dist.TransformedDistribution(
            dist.Normal(output, 1.0), dist.transforms.ExpTransform()
        )

    weights = torch.tensor([1.0, -2.0])
    model = BNN(nn.Linear(1, 1, bias=False), likelihood=likelihood)
    prediction = Posterior.from_samples(model, {"weight": weights}).predict(F)
    expected = np.mean([stats.lognorm.pdf(2.0, 1, scale=np.exp(w * F)) for w in (1, -2)], axis=0)
    assert prediction.log_prob(np.full(3, 2.0)).exp().tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: likelihoods.Gaussian(0.0), "scale must be a positive number"),
        (lambda: likelihoods.Gaussian(dist.Normal(0, 1)), "positive numbers"),
        (lambda: rows(likelihoods.Gaussian([1, 2, 3]), OUTPUT, OUTPUT), "3 entries.*2 output"),
        (lambda: rows(likelihoods.HeteroscedasticGaussian(), F, REAL), "two outputs for each"),
        (lambda: rows(likelihoods.Categorical(), F, BITS), "Bernoulli"),
        (lambda: rows(likelihoods.Categorical(), OUTPUT, OUTPUT), r"\(3, 2\).*\(3,\)"),
        (lambda: rows(likelihoods.Bernoulli(), F, 2 * BITS - 1), "-1.0 at index.*0 or 1"),
        (lambda: rows(likelihoods.Poisson(), F, REAL), "non-negative whole numbers"),
        (lambda: rows(likelihoods.Poisson, F, COUNTS), "call it"),
        (lambda: rows(lambda output: dist.Normal(0.0, 1.0), F, REAL), "one entry for each row"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
