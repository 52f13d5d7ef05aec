"""A resumed fit is the fit that was never stopped."""

import json
import shutil
from pathlib import Path

import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, guides, models, priors
from tests import earlier_defaults
from tests.problems import TWO_WEIGHTS, mlp

FILES = Path(__file__).parents[1] / "files"
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(22, 3, generator=GENERATOR)
Y = X[:, 0].sin() + 0.3 * torch.randn(22, generator=GENERATOR)


def with_guide(kind, optim=None, net=lambda: mlp(3, 4, 1), only=None, prior=None):
    def build():
        model = BNN(net(), prior, only=only)
        loss = ELBO(kl_weight=pyrobnn.linear_warmup(20))
        return SVI(model, kind(model), optim and optim(), loss)

    return build


def normalised():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))


def stepped_down():
    settings = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "milestones": [2, 9]}
    return pyro.optim.MultiStepLR(settings)


BUILDERS = {
    "Adam": with_guide(guides.AutoMeanField),
    "a decaying rate": with_guide(
        guides.AutoMatrixNormal, lambda: pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.9})
    ),
    "Pyro's guide": with_guide(AutoNormal, lambda: pyro.optim.RMSprop({"lr": 0.01})),
    "batch norm": with_guide(guides.AutoMeanField, net=normalised, only="2.*"),
    "pseudo data": with_guide(lambda model: guides.AutoInducingPoint(model, 2)),
    "SNGP": with_guide(
        guides.AutoHetSNGP, net=lambda: models.SNGP(models.MLP(3, 4, None), 4, 1, noise_rank=0)
    ),
    "IVON": lambda: pyrobnn.IVON(BNN(mlp(3, 4, 1))),
    "noisy K-FAC": lambda: pyrobnn.NoisyKFAC(BNN(mlp(3, 4, 1))),
}


def fresh(build, seed):
    pyro.clear_param_store()
    torch.manual_seed(seed)
    return build()


def assert_same_state(first, second):
    torch.testing.assert_close(first.tensors(), second.tensors(), rtol=1e-4, atol=1e-5)
    assert first.steps_taken == second.steps_taken


def killed_at(svi, step):
    own = svi.step_on

    def stepping(*arguments):
        if svi.steps_taken == step:
            raise KeyboardInterrupt
        return own(*arguments)

    svi.step_on = stepping
    return svi


@pytest.mark.parametrize("name", BUILDERS)
def test_a_fit_killed_inside_an_epoch_ends_where_it_would_have(name, tmp_path):
    options = {"batch_size": 8, "epochs": 4, "seed": 1, "progress": False}
    whole = fresh(BUILDERS[name], 0)
    expected = whole.fit(X, Y, **options)
    options |= {"checkpoint": tmp_path / "fit.safetensors", "checkpoint_seconds": 0}
    for seed, step in ((0, 4), (5, 5), (6, 9)):
        with pytest.raises(KeyboardInterrupt):
            killed_at(fresh(BUILDERS[name], seed), step).fit(X, Y, **options)
    resumed = fresh(BUILDERS[name], 7)
    history = resumed.fit(X, Y, **options)
    assert_same_state(resumed, whole)
    assert history.losses == pytest.approx(expected.losses, rel=1e-4)
    assert history.epoch_losses == pytest.approx(expected.epoch_losses, rel=1e-4)


def test_a_loader_resumes_and_a_finished_fit_can_be_lengthened(tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 8, shuffle=True)
    whole = fresh(BUILDERS["Adam"], 0)
    whole.fit(loader, epochs=4, seed=1, progress=False)
    options = {"checkpoint": tmp_path / "f", "checkpoint_seconds": 0, "seed": 1, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        killed_at(fresh(BUILDERS["Adam"], 0), 4).fit(loader, epochs=2, **options)
    for epochs in (2, 4, 4):
        resumed = fresh(BUILDERS["Adam"], epochs)
        resumed.fit(loader, epochs=epochs, **options)
    assert_same_state(resumed, whole)


def test_a_loaders_own_generator_resumes_too(tmp_path):
    def fit(svi, **options):
        rows = DataLoader(TensorDataset(X, Y), 8, True, generator=torch.Generator().manual_seed(3))
        svi.fit(rows, epochs=4, seed=1, progress=False, **options)
        return svi

    options = {"checkpoint": tmp_path / "f", "checkpoint_seconds": 0}
    for step in (4, 6):
        with pytest.raises(KeyboardInterrupt):
            fit(killed_at(fresh(BUILDERS["Adam"], 0), step), **options)
    resumed = fit(fresh(BUILDERS["Adam"], 1), **options)
    assert_same_state(resumed, fit(fresh(BUILDERS["Adam"], 0)))


def test_writing_does_not_restart_the_pass_of_persistent_workers(tmp_path):
    svi, seen = fresh(BUILDERS["Adam"], 0), []
    step = svi.step_on
    svi.step_on = lambda call, *rest: seen.extend(call.args[1].tolist()) or step(call, *rest)
    loader = DataLoader(TensorDataset(X, Y), 8, True, num_workers=1, persistent_workers=True)
    svi.fit(loader, epochs=2, checkpoint=tmp_path / "f", checkpoint_seconds=0, progress=False)
    assert sorted(seen) == sorted(2 * Y.tolist())


def test_a_fit_that_a_callback_stopped_goes_on_only_without_it(tmp_path):
    def epochs_after(*callbacks):
        options = {"epochs": 5, "checkpoint": tmp_path / "f", "progress": False}
        return len(
            fresh(BUILDERS["Adam"], 0).fit(X, Y, callbacks=callbacks, **options).epoch_losses
        )

    assert [epochs_after(lambda h: len(h.epoch_losses) >= 2) for _ in range(2)] == [2, 2]
    assert epochs_after() == 5


@pytest.mark.slow
def test_early_stopping_remembers_its_best_epoch(tmp_path):
    def build():
        model = BNN(mlp(3, 4, 1))
        return SVI(model, guides.AutoMeanField(model), pyro.optim.Adam({"lr": 0.1}))

    options = {"epochs": 60, "validation": (X, -Y), "patience": 3, "seed": 1, "progress": False}
    whole = fresh(build, 0)
    expected = whole.fit(X, Y, **options)
    assert expected.stopped_early
    options |= {"checkpoint": tmp_path / "f", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        killed_at(fresh(build, 0), expected.best_epoch + 2).fit(X, Y, **options)
    for _ in range(2):
        resumed = fresh(build, 1)
        assert resumed.fit(X, Y, **options).best_epoch == expected.best_epoch
        assert_same_state(resumed, whole)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_loop_of_steps_resumes_with_its_scheduler(has_stepped, tmp_path, no_compiler_needed):
    def build():
        model = BNN(mlp(3, 4, 1))
        return SVI(model, guides.AutoMeanField(model), stepped_down(), compile=True)

    def loop(svi, steps):
        for _ in range(steps):
            svi.step(X, Y)
            svi.optim.step()

    whole = fresh(build, 0)
    loop(whole, 5)
    whole.save(tmp_path / "f")
    loop(whole, 8)
    resumed = fresh(build, 1)
    loop(resumed, 3 * has_stepped)
    resumed.load(tmp_path / "f", *(() if has_stepped else (X, Y)))
    loop(resumed, 8)
    assert resumed.route == "native"
    assert_same_state(resumed, whole)


@pytest.mark.parametrize(
    ("build", "y", "cause"),
    [
        (BUILDERS["Adam"], -Y, "the data's checksum"),
        (with_guide(guides.AutoMeanField, prior=priors.Normal(9.0)), Y, "follows the prior"),
        (with_guide(guides.AutoMeanField, net=lambda: mlp(3, 5, 1)), Y, "the shape of"),
        (with_guide(guides.AutoMeanField, stepped_down), Y, "the optimiser"),
    ],
)
def test_another_run_is_refused_and_the_file_kept(build, y, cause, tmp_path):
    options = {"checkpoint": tmp_path / "f", "num_steps": 3, "progress": False}
    BUILDERS["Adam"]().fit(X, Y, **options)
    saved = (tmp_path / "f").read_bytes()
    with pytest.raises(ValueError, match=cause):
        build().fit(X, y, **options)
    assert (tmp_path / "f").read_bytes() == saved


def test_what_cannot_be_saved_or_loaded_is_named(tmp_path):
    svi = BUILDERS["Adam"]()
    with pytest.raises(ValueError, match="no step"):
        svi.save(tmp_path / "f")
    with pytest.raises(ValueError, match="Pass a batch"):
        svi.load(tmp_path / "f")
    with pytest.raises(ValueError, match="must name a file"):
        svi.fit(X, Y, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="not a pyrobnn svi"):
        svi.load(FILES / "v1-prior.safetensors", X, Y)


def two_weights():
    model = TWO_WEIGHTS.model()
    return SVI(model, guides.AutoMeanField(model))


def test_a_version_1_file_resumes(tmp_path):
    (tmp_path / "f").write_bytes((FILES / "v1-svi.safetensors").read_bytes())
    options = {"batch_size": 2, "epochs": 6, "seed": 0, "progress": False}
    resumed, whole = fresh(two_weights, 1), fresh(two_weights, 0)
    whole.optim = pyro.optim.Adam({"lr": 0.01})  # the default of the run that was saved
    resumed.fit(*TWO_WEIGHTS.data, checkpoint=tmp_path / "f", **options)
    whole.fit(*TWO_WEIGHTS.data, **options)
    assert_same_state(resumed, whole)


@pytest.mark.parametrize("name", earlier_defaults.RUNS)
def test_a_run_saved_under_earlier_defaults_goes_on_under_them(name, tmp_path):
    """Each was stopped after two steps or draws; `expected.json` has the unbroken run of four."""
    folder = shutil.copytree(FILES / "checkpoints-v1-defaults", tmp_path / "runs")
    expected = json.loads((folder / "expected.json").read_text())[name]
    for steps in (3, 4):
        assert earlier_defaults.RUNS[name](folder, steps) == pytest.approx(expected[:steps], 1e-3)
