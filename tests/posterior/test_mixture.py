import arviz as az
import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import pyrobnn
from pyrobnn import BNN, Mixture, Posterior, Prediction, PyrobnnWarning, likelihoods, priors
from pyrobnn.posterior import shares, stacking
from tests.problems import ONE_WEIGHT, LinearGaussian, assert_mean, mlp

X = torch.tensor([[1.0], [2.0]])


def line(likelihood=None):
    return BNN(nn.Linear(1, 1, bias=False), likelihood=likelihood or likelihoods.Gaussian(1.0))


def slopes(*values, model=None):
    weights = torch.tensor(values).reshape(-1, 1, 1)
    return Posterior.from_samples(model or line(), {"weight": weights})


def unlike():
    """One heavy-tailed draw that outweighs three Gaussian ones."""
    heavy = slopes(4.0, model=line(likelihoods.StudentT(5.0, 0.5)))
    return Mixture({"a": slopes(-1.0, 0.0, 1.0), "b": heavy}, [1, 3])


def test_different_families_mix_exactly():
    prediction, x = unlike().predict(X), X[:, 0].numpy()
    parts = [*(stats.norm(slope * x, 1) for slope in (-1, 0, 1)), stats.t(5, 4 * x, 0.5)]
    weights, y = np.array([1 / 12, 1 / 12, 1 / 12, 3 / 4]), np.array([0.5, 7.0])

    def mixed(read):
        return pytest.approx(weights @ [read(part) for part in parts], rel=1e-5)

    assert prediction.weights.numpy() == pytest.approx(weights)
    assert prediction.mean.numpy() == mixed(lambda part: part.mean())
    assert prediction.aleatoric.numpy() == mixed(lambda part: part.var())
    assert prediction.epistemic.numpy() == mixed(lambda part: (part.mean() - 3 * x) ** 2)
    assert prediction.log_prob(y).exp().numpy() == mixed(lambda part: part.pdf(y))
    assert prediction.cdf(y).numpy() == mixed(lambda part: part.cdf(y))
    assert np.full(2, 0.1) == mixed(lambda part: part.cdf(prediction.quantile(0.1)))
    assert prediction.rescale(1.0, 2.0).cdf(1 + 2 * y).numpy() == mixed(lambda part: part.cdf(y))
    values = torch.stack([prediction.sample() for _ in range(500)])
    assert_mean(values.mean(1), prediction.mean)
    assert_mean((values - prediction.mean).square().mean(1), prediction.variance)


def test_classes_mix_as_probabilities():
    sure = [Prediction(dist.Categorical(torch.tensor([[row]]))) for row in ([1.0, 0], [0, 1.0])]
    prediction = Prediction.mixture(sure, [0.2, 0.8])
    assert prediction.probs[0].tolist() == pytest.approx([0.2, 0.8], abs=1e-6)
    assert prediction.epistemic.item() == pytest.approx(stats.entropy([0.2, 0.8]), abs=1e-5)


def test_bare_draws_are_shared_out_by_weight():
    mixture = Mixture([slopes(-1.0, 0.0, 1.0), slopes(4.0), slopes(9.0)], [1, 3, 0])
    assert mixture.sample(12)["weight"].flatten().sort().values.tolist() == [-1, 0, 1, *[4] * 9]
    assert mixture.mean["weight"].item() == pytest.approx(3)
    assert mixture.stddev["weight"].item() ** 2 == pytest.approx(2 / 12 + 12 - 9)
    y = torch.tensor([0.5, 7.0])
    terms = mixture.log_likelihood(X, y, num_samples=12)["y"]
    torch.testing.assert_close(terms.exp().mean(0), mixture.predict(X).log_prob(y).exp())
    exported = mixture.to_arviz(X, y, num_samples=12, num_prior_samples=8)
    assert exported["posterior"]["component"].values.tolist() == [[0] * 3 + [1] * 9]
    assert exported["posterior"]["weight"].values.flatten().tolist() == [-1, 0, 1, *[4] * 9]
    assert (exported["log_likelihood"]["y"].values[0] == terms.numpy()).all()
    assert exported["prior"]["weight"].shape[:2] == (1, 8)
    assert {finding.name[:2] for finding in mixture.diagnose(X, y)} == {"0:", "1:"}


@given(st.lists(st.floats(0, 1), min_size=1, max_size=5).filter(any), st.integers(0, 20))
def test_allotted_draws_add_up_and_are_right_on_average(weights, count):
    parts = shares.normalised(torch.tensor(weights, dtype=torch.float64), len(weights))
    counts = torch.tensor([shares.allot(parts, count) for _ in range(300)]).double()
    assert (counts.sum(1) == count).all()
    assert ((counts - parts * count).abs() < 1 + 1e-9).all()
    assert ((counts.mean(0) - parts * count).abs() < 4 * 0.5 / 300**0.5).all()


def test_models_with_other_sites_and_types_predict_and_export_together():
    wide = BNN(mlp(1, 3, 1).double(), likelihood=likelihoods.Gaussian(1.0))
    other = pyrobnn.guides.AutoMeanField(wide).posterior(X, torch.zeros(2))
    mixture = Mixture([slopes(2.0), other])
    expected = (2 * X[:, 0] + other.predict(X, seed=0).mean) / 2
    torch.testing.assert_close(mixture.predict(X, seed=0).mean, expected)
    assert set(mixture.to_arviz(X, X, num_prior_samples=2)["posterior"]) == {"output", "component"}
    with pytest.raises(ValueError, match="different latent sites"):
        mixture.sample(2)


def test_stacking_weights_are_the_optimum_on_a_grid():
    y = torch.where(torch.rand(300) < 0.3, -1.0, 1.5) + torch.randn(300)
    parts = [slopes(-1.0), slopes(1.5), slopes(30.0)]
    mixture = Mixture.stacked(parts, np.ones((300, 1)), y.numpy())
    first, second = (stats.norm.pdf(y, centre) for centre in (-1, 1.5))
    grid = np.linspace(0, 1, 2001)[:, None]
    best = grid[np.log(grid * first + (1 - grid) * second).sum(1).argmax(), 0]
    assert mixture.weights.tolist() == pytest.approx([best, 1 - best, 0], abs=1e-3)
    assert mixture.weights[2] == 0


def test_leave_one_out_densities_are_the_exact_ones():
    prediction = ONE_WEIGHT.exact_posterior(20_000).predict(ONE_WEIGHT.x)
    found = stacking.leave_one_out(prediction._draw_log_probs(ONE_WEIGHT.y), prediction.weights, 0)
    assert found.sum().item() == pytest.approx(-3.6866, abs=0.03)


def test_stacking_by_leave_one_out_agrees_with_arviz():
    x = torch.randn(80, 2)
    y = torch.where(torch.rand(80) < 0.4, x[:, 0], x[:, 1]) * 2 + 0.5 * torch.randn(80)
    parts = {}
    for column in range(2):
        draws = LinearGaussian(x[:, [column]], y).exact_posterior(2000).sample(2000)["weight"]
        padded = draws * torch.eye(2)[column]
        parts[str(column)] = Posterior.from_samples(
            LinearGaussian(x, y).model(), {"weight": padded}
        )
    found = Mixture.stacked(parts, x, y, leave_one_out=True).weights
    table = az.compare({n: p.to_arviz(x, y, num_prior_samples=0) for n, p in parts.items()})
    assert found.tolist() == pytest.approx(table["weight"].sort_index().tolist(), abs=0.01)
    assert 0.1 < found[0] < 0.9


def test_leave_one_out_says_when_it_cannot_be_trusted():
    with pytest.raises(ValueError, match=r"component 0 .* Stack on held-out rows"):
        Mixture.stacked([slopes(1.0, 2.0)], X, X, leave_one_out=True)
    with pytest.warns(PyrobnnWarning, match="unreliable for component 0"):
        Mixture.stacked([slopes(*torch.randn(500).mul(5).tolist())], X, X, leave_one_out=True)


def test_a_mixture_of_mixtures_is_saved_whole(tmp_path):
    inner = unlike()
    outer = Mixture([inner, inner.components[0]], [0.9, 0.1])
    outer.save(tmp_path / "p")
    loaded = pyrobnn.load(tmp_path / "p", [[line(), line(likelihoods.StudentT(1.0, 1.0))], line()])
    assert loaded.predict(X).log_prob(X).equal(outer.predict(X).log_prob(X))
    for models in (line(), [line()]):
        with pytest.raises(ValueError, match="a list with the model of each component"):
            pyrobnn.load(tmp_path / "p", models)


def test_chains_can_start_from_a_mixture():
    model = line()
    mixture = Mixture([slopes(1.0, model=model), slopes(5.0, model=model)])
    starts = pyrobnn.Ensemble(model, 2, init=mixture).fit(X, X, num_steps=0, progress=False)
    assert sorted(starts.sample(2)["weight"].flatten().tolist()) == [1, 5]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Mixture([]), "needs a list of posteriors"),
        (lambda: Mixture(slopes(1.0)), "needs a list of posteriors"),
        (lambda: Mixture([slopes(1.0)] * 2, [1.0]), "weights needs 2 numbers"),
        (lambda: Mixture([slopes(1.0)] * 2, [2.0, -1.0]), "none negative"),
        (lambda: Mixture.stacked([slopes(1.0)], X), "inputs and then the targets"),
        (lambda: priors.FromPosterior(unlike()), "not a Mixture"),
        (
            lambda: Mixture([slopes(1.0), slopes(1.0, model=line(likelihoods.Poisson()))]).predict(
                X
            ),
            "Cannot mix",
        ),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def test_stacking_refuses_what_it_would_get_wrong():
    counts = slopes(1.0, model=line(likelihoods.Poisson()))
    with pytest.raises(ValueError, match="all be real, or counts"):
        Mixture.stacked([slopes(1.0), counts], X, torch.ones(2))
    iterates = [{"weight": [[value]]} for value in (0.7, 0.71)]
    narrow = pyrobnn.SWAG(line()).from_iterates(iterates, *ONE_WEIGHT.data)
    with pytest.raises(ValueError, match="component 0 is 'swag'"):
        Mixture.stacked([Mixture([narrow]), narrow], *ONE_WEIGHT.data, leave_one_out=True)


def test_weights_may_go_by_name():
    mixture = Mixture({"a": slopes(1.0), "b": slopes(2.0)}, {"b": 3, "a": 1})
    assert mixture.weights.tolist() == [0.25, 0.75]
