"""A `DataLoader`, or arrays that are cut into pieces, give what whole arrays give."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import (
    BNN,
    MCMC,
    SVI,
    Posterior,
    PyrobnnWarning,
    evaluation,
    guides,
    kernels,
    likelihoods,
)
from pyrobnn.posterior import pieces
from tests.problems import ONE_WEIGHT, assert_mean, mlp
from tests.serving.posteriors import built, classifier, regression

pytestmark = pytest.mark.slow

ROWS = 70
FEW = {"num_samples": 40, "seed": 0}
TARGETS = {
    "mean-field": lambda: torch.randn(ROWS),
    "mcmc": lambda: torch.randn(ROWS),
    "weighted": lambda: torch.randn(ROWS),
    "two outputs": lambda: torch.randn(ROWS, 2),
    "laplace, classes": lambda: torch.randint(3, (ROWS,)),
    "hand-written": lambda: torch.randint(3, (ROWS,)).float(),
}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_RESULTS", 2000)
    monkeypatch.setattr(pieces, "_LARGEST_ACTIVATION", 120)


def loader(*data, size=16, **options):
    return DataLoader(TensorDataset(*data), size, **options)


def problem(name):
    posterior, inputs = built(name)
    return posterior, (*inputs(ROWS), TARGETS[name]())


def results(posterior, data, inputs):
    prediction = posterior.predict(*inputs, **FEW)
    conformal = evaluation.Conformal(posterior, *data, **FEW)
    return {
        "prediction": (prediction.means, prediction.variance),
        "conformal": (conformal.sets if prediction.is_classification else conformal.interval)(
            *inputs
        ),
        "compare": [*evaluation.compare({"it": posterior}, *data, **FEW)["it"].values()][:3],
    }


@pytest.mark.parametrize("name", TARGETS)
def test_pieces_give_what_the_whole_gives(name, request):
    posterior, data = problem(name)
    wanted = results(posterior, data, data[:-1])
    request.getfixturevalue("small_pieces")
    for given in ((data, data[:-1]), ([loader(*data)], [loader(*data)])):
        assert_close(results(posterior, *given), wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["mean-field", "mcmc", "laplace, classes", "hand-written"])
def test_the_likelihood_the_diagnosis_and_the_export_of_pieces(name, request):
    posterior, data = problem(name)
    terms, diagnosis = posterior.log_likelihood(*data, **FEW), posterior.diagnose(*data, **FEW)
    request.getfixturevalue("small_pieces")
    for given in (data, [loader(*data)]):
        assert_close(posterior.log_likelihood(*given, **FEW), terms)
        found = posterior.diagnose(*given, **FEW)
        assert [(f.name, f.value or 0) for f in found.findings] == [
            (f.name, pytest.approx(f.value or 0, abs=1e-3)) for f in diagnosis.findings
        ]
    exported = posterior.to_arviz(
        loader(*data), predictions=loader(*data), num_prior_samples=5, **FEW
    )
    draws = {
        site: torch.tensor(exported["posterior"][site].values).flatten(0, 1)
        for site in posterior.mean
    }
    if name != "laplace, classes":  # its draws go through the linearised network
        again = Posterior.from_samples(posterior.model, draws).log_likelihood(*data)["y"]
        assert_close(torch.tensor(exported["log_likelihood"]["y"].values).flatten(0, 1), again)
    assert np.array_equal(exported["observed_data"]["y"], data[-1])
    assert exported["prior_predictive"]["y"].shape == (1, 5, ROWS)
    assert exported["predictions"]["y"].shape[2] == ROWS


def test_the_pieces_of_an_export_have_noise_of_their_own_and_keep_their_masks(small_pieces):
    model = BNN(nn.Linear(1, 1, bias=False), likelihood=likelihoods.Gaussian(1.0), ignore=-1)
    posterior = Posterior.from_samples(model, {"weight": torch.zeros(1000, 1, 1)})
    y = torch.tensor([0.0, 0, 0, -1, 0, 0])
    exported = posterior.to_arviz(loader(torch.ones(6, 1), y, size=2), num_prior_samples=0, seed=0)
    assert list(exported["log_likelihood"]["row"]) == [0, 1, 2, 4, 5]
    noise = torch.tensor(exported["posterior_predictive"]["y"].values[0])
    assert_mean(noise[:, :1] * noise[:, 1:], 0.0)


def test_scores_take_a_loader_with_a_prediction_or_with_the_posterior(small_pieces):
    posterior, (x, y) = problem("mcmc")
    prediction, batches = posterior.predict(x), loader(x, y)
    for score in (
        evaluation.scores,
        evaluation.crps,
        evaluation.rmse,
        evaluation.calibration_error,
    ):
        wanted = pytest.approx(score(prediction, y), abs=1e-5)
        assert score(prediction, batches) == wanted
        assert score(posterior, loader(x, y, shuffle=True)) == wanted
    with pytest.raises(ValueError, match="shuffles"):
        evaluation.rmse(prediction, loader(x, y, shuffle=True))
    with pytest.warns(PyrobnnWarning, match="shuffles"):
        posterior.predict(loader(x, shuffle=True))
    with pytest.warns(PyrobnnWarning, match="drop_last"):
        evaluation.rmse(posterior, loader(x, y, drop_last=True))
    with pytest.raises(ValueError, match="need targets"):
        evaluation.rmse(posterior, loader(x))


def test_paired_methods_see_a_shuffled_loader_in_one_order(small_pieces):
    (first, (x, y)), second = problem("mcmc"), built("ensemble")[0]
    batches = loader(x, y, shuffle=True)
    found, wanted = (evaluation.compare({"a": first, "b": second}, *d) for d in ([batches], (x, y)))
    for name in "ab":
        assert found[name]["behind_best"] == pytest.approx(wanted[name]["behind_best"], abs=1e-5)
    stacked = [pyrobnn.Mixture.stacked([first, second], *d).weights for d in ([batches], (x, y))]
    assert_close(*stacked, atol=1e-3, rtol=0)
    scaled = [evaluation.temperature_scaled(first, *d).temperature for d in ([batches], (x, y))]
    assert scaled[0] == pytest.approx(scaled[1], rel=1e-2)


def test_rows_that_depend_on_each_other_are_not_cut(small_pieces):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * x.cumsum(0), 1.0), obs=y)

    posterior, x = Posterior.from_samples(model, {"w": torch.ones(2)}), torch.randn(300)
    assert_close(posterior.predict(x).mean, x.cumsum(0))


@pytest.mark.parametrize(
    "fitter", [lambda m: SVI(m, guides.AutoMeanField(m)), lambda m: pyrobnn.Ensemble(m, 2)]
)
def test_validation_takes_a_loader(fitter):
    x, y = torch.randn(ROWS, 3), torch.randn(ROWS)

    def losses(validation):
        torch.manual_seed(0)
        own = fitter(regression())
        found = own.fit(x, y, epochs=2, validation=validation, seed=0, progress=False)
        return (found if isinstance(found, pyrobnn.History) else own.history).validation_losses

    assert losses(loader(x, y)) == pytest.approx(losses((x, y)), abs=1e-5)


def test_sweeps_spread_checks_and_output_moments_take_loaders():
    data, model = ONE_WEIGHT.data, ONE_WEIGHT.model()
    mcmc = MCMC(kernels.MALA(model, 0.05), 20, 0, seed=0, progress=False)
    sweeps = [
        pyrobnn.temperature_sweep(mcmc, data, v, [1.0]) for v in (data, loader(*data, size=2))
    ]
    assert sweeps[0].scores["rmse"] == pytest.approx(sweeps[1].scores["rmse"])
    laplace = pyrobnn.Laplace(model).fit(*data, num_steps=0, progress=False)
    assert_close(laplace.output_moments(loader(*data, size=2)), laplace.output_moments(data[0]))
    options = {"kernel": mcmc.kernel, "num_steps": 20, "seed": 0, "progress": False}
    found = [pyrobnn.check_spread(laplace, *d, **options) for d in (data, [loader(*data, size=2)])]
    assert found[0]["Spread"].value == pytest.approx(found[1]["Spread"].value)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 3)

    def forward(self, input_ids, attention_mask):
        return (self.table(input_ids) * attention_mask[..., None]).sum(1)


def flat_batches(pads_each):
    """As Hugging Face's collators give them, and the same rows as arrays."""
    ids, lengths = torch.randint(6, (24, 5)), torch.arange(24) // 6 + 2
    x = {"input_ids": ids, "attention_mask": (torch.arange(5) < lengths[:, None]).long()}
    y = ids[:, 0] % 3
    cuts = [(slice(6 * n, 6 * n + 6), slice(n + 2 if pads_each else 5)) for n in range(4)]
    batches = [{name: v[cut] for name, v in x.items()} | {"labels": y[cut[0]]} for cut in cuts]
    return batches, x, y


@pytest.mark.parametrize("pads_each", [False, True])
def test_flat_batches_with_labels_fit_and_score(pads_each):
    (batches, x, y), model = (
        flat_batches(pads_each),
        BNN(Keywords(), likelihood=likelihoods.Categorical()),
    )
    shuffled, ordered = (DataLoader(batches, None, shuffle) for shuffle in (True, False))
    options = {"num_steps": 300, "learning_rate": 0.1, "progress": False, "compile": False}
    exact, found = (pyrobnn.Laplace(model, "full").fit(*d, **options) for d in ((x, y), [shuffled]))
    assert_close(found.mean, exact.mean, atol=0.05, rtol=0)
    assert_close(found.stddev, exact.stddev, atol=0.01, rtol=0)
    assert_close(found.predict(ordered, **FEW).probs, found.predict(x, **FEW).probs)
    assert evaluation.accuracy(found, ordered) == evaluation.accuracy(found.predict(x, seed=0), y)
    svi = SVI(model, guides.AutoMeanField(model), compile=False)
    history = svi.fit(shuffled, epochs=15, validation=ordered, progress=False)
    assert history.validation_losses[-1] < history.validation_losses[0]


def test_what_cannot_fit_is_refused_before_the_work():
    model = BNN(mlp(1, 1000), likelihood=likelihoods.Categorical())
    posterior, x = guides.AutoMeanField(model).posterior(torch.randn(2, 1)), torch.randn(1, 1)
    many, y = x.expand(10**7, 1), torch.zeros(1).long().expand(10**7)
    for work in (
        lambda: posterior.predict(many[:1000], num_samples=10**7),
        lambda: posterior.predict(loader(many, size=10**4), num_samples=2 * 10**5),
        lambda: posterior.diagnose(many, y, num_samples=10**4),
    ):
        with pytest.raises(MemoryError, match="smaller num_samples, or fewer rows"):
            work()


def test_the_diagnosis_never_holds_more_than_a_piece(small_pieces, monkeypatch):
    model, sizes = classifier(), []
    posterior = guides.AutoMeanField(model).posterior(torch.randn(2, 3))
    monkeypatch.setattr(pyrobnn.Prediction, "__init__", noting(pyrobnn.Prediction.__init__, sizes))
    posterior.diagnose(torch.randn(300, 3), torch.randint(3, (300,)), num_samples=40)
    assert 0 < max(sizes) <= pieces._MOST_RESULTS


def noting(build, sizes):
    def noted(self, draws, **options):
        sizes.append(draws.logits.numel())
        build(self, draws, **options)

    return noted
