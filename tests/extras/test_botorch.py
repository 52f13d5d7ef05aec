import copy
import pickle

import pandas as pd
import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.multi_objective import logei, qNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelList
from botorch.optim import optimize_acqf
from botorch.sampling import ListSampler, SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from torch.testing import assert_close

import pyrobnn
from pyrobnn.botorch import BNNModel, PosteriorModel
from pyrobnn.engine import program
from tests.problems import TWO_WEIGHTS, assert_mean, assert_same_mean
from tests.serving.posteriors import built

pytestmark = pytest.mark.extras

BOUNDS = torch.tensor([[100.0, -0.01], [300.0, 0.01]], dtype=torch.float64)
PEAK = torch.tensor([0.7, 0.3], dtype=torch.float64)


def points(*shape):
    return BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * torch.rand(*shape, 2, dtype=torch.float64)


def objectives(x):
    unit = (x - BOUNDS[0]) / (BOUNDS[1] - BOUNDS[0])
    return torch.stack(
        [5000 - 900 * (unit - PEAK).square().sum(-1), 1e-3 * (3 * unit[..., 0]).cos()], -1
    )


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    x = points(25)
    return [BNNModel(x, objectives(x)[:, :count], seed=0).fit() for count in (1, 2)]


def test_expected_improvement_is_the_mean_over_the_draws_for_every_copy():
    posterior = TWO_WEIGHTS.exact_posterior(64)
    model, x = (
        PosteriorModel(posterior, example=torch.zeros(1, 2)),
        torch.tensor([[1.0, 0.5]]).double(),
    )
    exact = (posterior.predict(x).means.double() - 1).relu().mean()
    for sampler in (None, SobolQMCNormalSampler(torch.Size([128]))):
        values = acq.qExpectedImprovement(model, 1.0, sampler)(x.expand(5, 1, 2))
        assert_close(values, exact.expand(5), atol=1e-6, rtol=0)
    assert acq.qNoisyExpectedImprovement(model, x)(x[None]) == 0


def test_noise_transforms_and_weights_have_their_exact_moments():
    first, second = (TWO_WEIGHTS.exact_posterior(draws) for draws in (1, 3))
    mixture, x = pyrobnn.Mixture([first, second], [3, 1]), torch.randn(3, 1, 2).double()
    model, prediction = PosteriorModel(mixture, example=x[0]), mixture.predict(x[:, 0])
    assert_close(model.posterior(x).mean.flatten().float(), prediction.mean)
    noisy = model.posterior(x, observation_noise=True)
    assert_close(noisy.variance.flatten().float(), prediction.variance)
    assert_mean((noisy.rsample(torch.Size([4000])) - noisy.mean).square(), noisy.variance)
    given = model.posterior(x, observation_noise=torch.full((3, 1, 1), 4.0))
    assert_close(given.variance, noisy.variance + 3)
    doubled = ScalarizedPosteriorTransform(torch.tensor([2.0]).double(), 1.0)
    found = model.posterior(x, observation_noise=True, posterior_transform=doubled)
    assert_close((found.mean, found.variance), (2 * noisy.mean + 1, 4 * noisy.variance))


@pytest.mark.parametrize(("name", "outputs"), [("laplace", 1), ("two outputs", 2), ("classes", 3)])
def test_any_posterior_can_be_wrapped(name, outputs):
    posterior, x = built(name)[0], torch.randn(4, 2, 3)
    model = PosteriorModel(posterior, 16, 5)
    assert model.num_outputs == outputs
    wanted = posterior.predict(x.flatten(0, 1), num_samples=16, seed=5).mean
    assert_close(model.posterior(x).mean, wanted.reshape(4, 2, outputs))


def test_models_in_a_list_are_independent_and_may_have_any_number_of_draws():
    posterior, x = built("laplace")[0], torch.randn(1, 1, 3)
    models = [PosteriorModel(own) for own in (posterior, posterior, built("ensemble")[0])]
    joint = ModelList(*models).posterior(x)
    first, second, _ = get_sampler(joint, torch.Size([512]))(joint)[::4, 0, 0].T
    assert_mean((first - first.mean()) * (second - second.mean()), 0.0)


def test_a_small_sampler_takes_any_of_the_draws_and_keeps_to_them(fitted):
    found = fitted[0].posterior(points(1))
    picks = torch.cat([SobolQMCNormalSampler(torch.Size([1]), s)(found) for s in range(200)])
    assert len(picks.unique()) > 64
    assert_mean(picks, found.mean)
    model, sampler = fitted[1], SobolQMCNormalSampler(torch.Size([5]))
    volume = qNoisyExpectedHypervolumeImprovement(
        model, model.train_Y.amin(0), model.train_X, sampler
    )
    assert volume(model.train_X[:, None]).max() < 1e-9


def test_the_defaults_fit_data_in_any_units(fitted):
    x = points(200)
    found, truth = fitted[1].posterior(x[:, None], observation_noise=True), objectives(x)
    errors = found.mean[:, 0] - truth
    assert (errors.square().mean(0).sqrt() < 0.2 * truth.std(0)).all()
    assert (errors.abs() < 2 * found.variance[:, 0].sqrt()).double().mean() > 0.9
    assert_close(fitted[1].posterior(x, output_indices=[1]).mean, found.mean[:, 0, 1:])


ACQUISITIONS = {
    "EI": lambda m: acq.qLogExpectedImprovement(m, m.train_Y.max()),
    "NEI": lambda m: acq.qLogNoisyExpectedImprovement(m, m.train_X, X_pending=points(1)),
    "NEI, Sobol": lambda m: acq.qLogNoisyExpectedImprovement(
        m, m.train_X, SobolQMCNormalSampler(torch.Size([64]))
    ),
    "UCB": lambda m: acq.qUpperConfidenceBound(m, 0.2),
    "regret": acq.qSimpleRegret,
    "analytic": lambda m: acq.LogExpectedImprovement(m, m.train_Y.max()),
}


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_acquisitions_find_the_peak_and_treat_copies_alike(name, fitted):
    acquisition, q = ACQUISITIONS[name](fitted[0]), 1 if name == "analytic" else 2
    copies = points(1, q).repeat(5, 1, 1)
    for values in (acquisition(copies), acquisition(copies.requires_grad_())):
        assert_close(values, values[:1].expand(5), rtol=1e-10, atol=0)
    found, _ = optimize_acqf(acquisition, BOUNDS, q, 4, 64, options={"maxiter": 30})
    assert objectives(found)[:, 0].max() > 4990  # a random point has 4780 on average


def test_several_objectives_and_lists_of_models(fitted):
    reference = objectives(points(100)).amin(0)
    second = BNNModel(fitted[1].train_X, fitted[1].train_Y[:, 1], seed=1).fit()
    few = ListSampler(*(SobolQMCNormalSampler(torch.Size([32])) for _ in range(2)))
    for model, sampler in ((fitted[1], None), (ModelList(fitted[0], second), few)):
        volume = logei.qLogNoisyExpectedHypervolumeImprovement(
            model, reference, fitted[1].train_X, sampler, prune_baseline=True
        )
        found, _ = optimize_acqf(volume, BOUNDS, 1, 2, 32, options={"maxiter": 15})
        # The first objective fixes the second input, and the first trades one against the other.
        assert ((found[:, 1] + 0.004).abs() < 0.003).all()
        assert (found[:, 0] < 250).all()
    assert objectives(MaxPosteriorSampling(fitted[0])(points(500), 3))[:, 0].min() > 4950


def test_noise_is_inferred_or_taken_as_given():
    x = points(100)
    y = objectives(x)[:, :1] + 50 * torch.randn(100, 1)
    for variance in (None, torch.full_like(y, 2500)):
        model = BNNModel(x, y, variance, seed=0).fit()
        clean, noisy = (model.posterior(x, observation_noise=flag) for flag in (False, True))
        assert (noisy.variance - clean.variance).mean().sqrt() == pytest.approx(
            50, abs=4 * 50 / 200**0.5
        )
        assert (clean.mean - objectives(x)[:, :1]).square().mean().sqrt() < 30


def test_an_update_agrees_with_a_fit_from_scratch_and_builds_nothing(monkeypatch):
    x, probes = points(50), points(6)
    x[:42, 0] = 100 + (x[:42, 0] - 100) / 2  # so the last rows are the first of their half
    y = objectives(x)[:, :1] + 20 * torch.randn(50, 1)
    probes[:, 0] = torch.linspace(120, 280, 6)

    def moments(model):
        found = model.posterior(probes)
        return torch.cat([found.mean, found.variance.sqrt()])[:, 0]

    scratch = torch.stack([moments(BNNModel(x, y, bounds=BOUNDS, seed=s).fit()) for s in range(6)])
    models = [BNNModel(x[:42], y[:42], bounds=BOUNDS, seed=s).fit() for s in range(6, 12)]
    before = torch.stack([*map(moments, models)])
    for name in ("record", "c_backend", "inductor_backend"):
        monkeypatch.setattr(program, name, lambda *_, name=name: pytest.fail(name))
    assert_same_mean(torch.stack([moments(m.update(x[42:], y[42:])) for m in models]), scratch)
    with pytest.raises(AssertionError):
        assert_same_mean(before, scratch)


def test_growing_past_the_spare_rows_compiles_nothing(fitted, monkeypatch):
    monkeypatch.setattr(
        "pyrobnn.native.build.subprocess.run", lambda *_, **__: pytest.fail("compiled")
    )
    x, model = points(110), fitted[0]
    grown = model.condition_on_observations(x, objectives(x)[:, :1])
    grown.update(x[0], objectives(x)[0, 0])
    assert (len(model.train_X), len(grown.train_X)) == (25, 136)
    assert (grown.posterior(x).mean[:, 0] - objectives(x)[:, 0]).abs().mean() < 5


def test_a_seed_repeats_and_copies_predict_alike(fitted):
    model, x = fitted[0], points(3)
    table = pd.DataFrame(model.train_X.numpy())
    again = BNNModel(table, model.train_Y[:, 0].numpy(), seed=0).fit()
    for other in (again, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other.posterior(x).mean, model.posterior(x).mean)


def test_bad_input_is_refused_and_nothing_is_lost(fitted):
    model, x = fitted[0], points(3)
    y, wanted = objectives(x)[:, :1], model.posterior(x).mean
    for work, cause in (
        (lambda: BNNModel(x, y).posterior(x), "call fit"),
        (lambda: BNNModel(x, y[:2]), r"\(rows, d\)"),
        (lambda: BNNModel(x, y, -y), "not negative"),
        (lambda: BNNModel(x, y, bounds=BOUNDS.flip(0)), "lower ends first"),
        (lambda: model.update(x, y * torch.nan), "NaN"),
        (lambda: model.update(x[:, :1], y), "columns"),
        (lambda: model.update(x, y, y), "Yvar"),
        (lambda: model.posterior(x[:, :1]), "takes 2 inputs"),
        (lambda: PosteriorModel(TWO_WEIGHTS.exact_posterior(2)), "example="),
    ):
        with pytest.raises(ValueError, match=cause):
            work()
    assert_close(model.posterior(x).mean, wanted)
