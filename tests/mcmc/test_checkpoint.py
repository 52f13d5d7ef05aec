import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from pyrobnn import BNN, MCMC, kernels, likelihoods, load, priors, schedules
from pyrobnn.run.checkpoint import Checkpoint
from tests.kernels.test_custom import crank_nicolson

FILES = Path(__file__).parents[1] / "files" / "checkpoints-v1"
X = (torch.arange(24.0).reshape(12, 2) % 7 - 3) / 4
Y = (torch.arange(12.0) % 5 - 2) / 4


def build(prior=None, likelihood=None):
    """Each call has other starting weights, as each process would."""
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    return BNN(net, prior or priors.NormalGamma(5.0, 5.0), likelihood)


def augmented():
    shake = likelihoods.Augmented(
        likelihoods.Gaussian(), lambda x: x + torch.rand_like(x), num_views=2
    )
    return build(likelihood=shake)


CYCLES = schedules.Cyclical(cycle_length=8)
KERNELS = {
    "NUTS": lambda: kernels.NUTS(build(), max_tree_depth=2),
    "HMC": lambda: kernels.HMC(build(), num_steps=2),
    "MALA": lambda: kernels.MALA(build(), preconditioner="last_layer"),
    "RandomWalk": lambda: kernels.RandomWalk(build()),
    "MCLMC": lambda: kernels.MCLMC(build(), preconditioner="kronecker"),
    "SGLD": lambda: kernels.SGLD(build(), None, 4, preconditioner="riemannian"),
    "SGHMC": lambda: kernels.SGHMC(augmented(), CYCLES, 4, preconditioner="low_rank"),
    "GGMC": lambda: kernels.GGMC(build(), None, 4, num_steps=2),
    "ConstantSGD": lambda: kernels.ConstantSGD(
        build(priors.Normal()), None, 2, 1e-3, covariance="diagonal"
    ),
    "Gibbs": lambda: kernels.Gibbs(kernels.NUTS(build(), max_tree_depth=2), every=25),
    "Custom": lambda: kernels.Custom(build(), crank_nicolson),
}
pytestmark = pytest.mark.filterwarnings("ignore:ConstantSGD's step would be unstable")


def sampler(kernel, draws=6, warmup=100, **options):
    options = {"num_chains": 2, "thinning": 2, "seed": 0, "progress": False, **options}
    return MCMC(kernel, draws, warmup, **options)


def results(mcmc):
    return mcmc.get_samples(True), mcmc.sample_stats()


def assert_identical(first, second):
    torch.testing.assert_close(results(first), results(second), atol=0, rtol=0)


def keeping_copies(monkeypatch, folder):
    """Copies as a kill would leave them: new draws are on disk, their state is not."""
    write, copies = Checkpoint.write, []

    def copy_then_write(self, run):
        if self.folder == folder and (folder / "state.safetensors").exists():
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))
        write(self, run)

    monkeypatch.setattr(Checkpoint, "write", copy_then_write)
    return copies


def test_no_kernel_is_left_out():
    assert (
        set(KERNELS)
        == set(kernels.__all__) - {"Inputs", "State", "Transition"}
        == {path.name for path in FILES.iterdir()}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_run_resumes_to_the_draws_of_an_unbroken_one(name, tmp_path, monkeypatch):
    copies = keeping_copies(monkeypatch, tmp_path / "run")
    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    whole = sampler(KERNELS[name](), 3, **options).run(X, Y).extend(3)
    for folder in (copies[3 * len(copies) // 5], copies[-2]):
        assert_identical(sampler(KERNELS[name](), checkpoint=folder).run(X, Y), whole)


@pytest.mark.parametrize("name", ["NUTS", "SGHMC"])
def test_more_draws_from_a_checkpoint_equal_a_straight_run_in_memory(name, tmp_path):
    kernel = KERNELS[name]()
    straight = sampler(kernel, 8).run(X, Y)
    sampler(kernel, 4, checkpoint=tmp_path).run(X, Y)
    assert_identical(sampler(KERNELS[name](), 8, checkpoint=tmp_path).run(X, Y), straight)
    fewer = sampler(KERNELS[name](), 2, checkpoint=tmp_path).run(X, Y).get_samples(True)
    assert fewer["0.bias"].equal(straight.get_samples(True)["0.bias"][:, :2])


class Shaken(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(2), Y[row]


@pytest.mark.slow
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffling_and_augmenting_loader_resumes_too(own_generator, tmp_path):
    def finished(draws, **options):
        generator = torch.Generator().manual_seed(1) if own_generator else None
        loader = DataLoader(Shaken(), 5, shuffle=True, generator=generator)
        torch.manual_seed(0)
        return sampler(kernels.SGLD(build()), draws, 30, **options).run(loader)

    finished(20, checkpoint=tmp_path)
    assert_identical(finished(130, checkpoint=tmp_path), finished(130))


def test_a_loader_of_other_rows_is_refused(tmp_path):
    def attempt(y):
        loader = DataLoader(TensorDataset(X, y), 5, shuffle=True)
        sampler(kernels.SGLD(build(), 1e-4), 2, 0, checkpoint=tmp_path).run(loader)

    attempt(Y), attempt(Y)
    with pytest.raises(ValueError, match="checksum"):
        attempt(-Y)


@pytest.mark.slow
def test_a_resumed_run_keeps_the_route_that_it_had(tmp_path, no_compiler_needed):
    assert (
        sampler(kernels.SGLD(build(), 1e-5), 1000, checkpoint=tmp_path).run(X, Y).route == "native"
    )
    assert (
        sampler(kernels.SGLD(build(), 1e-5), 1001, checkpoint=tmp_path).run(X, Y).route == "native"
    )
    assert sampler(kernels.SGLD(build(), 1e-5), 1).run(X, Y).route == "graph"


def long_run(folder=None):
    torch.manual_seed(0)
    kernel = kernels.SGHMC(build(), batch_size=4)
    return sampler(kernel, 1000, checkpoint=folder, checkpoint_seconds=0).run(X, Y)


@pytest.mark.slow
def test_a_process_that_is_killed_loses_nothing(tmp_path):
    code = f"from tests.mcmc.test_checkpoint import *; long_run({str(tmp_path)!r})"
    child = subprocess.Popen([sys.executable, "-c", code], cwd=FILES.parents[2])
    draws = tmp_path / "draws.bin"
    while child.poll() is None and not (draws.exists() and draws.stat().st_size > 20_000):
        time.sleep(0.002)
    with pytest.raises(RuntimeError, match="Another run is using"):
        long_run(tmp_path)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    assert_identical(long_run(tmp_path), long_run())


def test_a_posterior_reads_its_draws_from_the_disk_and_saves_alone(tmp_path):
    mcmc = sampler(kernels.SGLD(build(), 1e-4), checkpoint=tmp_path / "run").run(X, Y)
    posterior, draws = mcmc.posterior(), mcmc.get_samples(True)
    on_disk = torch.from_file(str(tmp_path / "run" / "draws.bin"), size=6 * 2 * 14).view(6, 2, 14)
    assert on_disk[:, :, 1:5].equal(draws["0.weight"].flatten(2).transpose(0, 1))
    expected = posterior.predict(X).means
    mcmc.extend(5)
    posterior.save(tmp_path / "posterior")
    shutil.rmtree(tmp_path / "run")
    assert load(tmp_path / "posterior", build()).predict(X).means.equal(expected)


def test_learned_parameters_come_from_the_checkpoint(tmp_path):
    def finished(draws):
        model = BNN(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), only="1.*")
        with pytest.warns(UserWarning, match="Held fixed"):
            mcmc = sampler(kernels.SGLD(model, 1e-4), draws, 0, checkpoint=tmp_path).run(X, Y)
        return mcmc.posterior().predict(X).means.unflatten(0, (2, -1))

    first = finished(2)
    torch.testing.assert_close(finished(4)[:, :2], first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": lambda: kernels.SGHMC(build(), 1e-4)}, "kind was 'SGLD' there and is 'SGHMC'"),
        ({"kernel": lambda: kernels.SGLD(build(), 2e-4)}, "step_size was 0.0001"),
        ({"kernel": lambda: kernels.SGLD(build(), 1e-4, 3)}, "batch_size was None"),
        ({"kernel": lambda: kernels.SGLD(build(priors.Normal()), 1e-4)}, "the latent sites"),
        ({"kernel": lambda: kernels.SGLD(build(priors.NormalGamma(4.0, 4.0)), 1e-4)}, "density"),
        ({"y": Y.flip(0)}, "checksum"),
        ({"init": "prior"}, "init was None"),
        ({"seed": 1}, "seed was 0"),
        ({"num_chains": 3}, "num_chains was 2"),
        ({"warmup": 5}, "warmup_steps was 0"),
    ],
)
def test_another_run_is_refused_and_the_folder_is_left_alone(change, message, tmp_path):
    def attempt(kernel=lambda: kernels.SGLD(build(), 1e-4), y=Y, warmup=0, **options):
        sampler(kernel(), 2, warmup, checkpoint=tmp_path, **options).run(X, y)

    attempt()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"holds another run.*{message}"):
        attempt(**change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["draws.bin", "state.safetensors", "start.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda p: p.write_bytes(p.read_bytes()[:-3])])
def test_a_missing_or_cut_file_is_named(name, damage, tmp_path):
    sampler(kernels.SGLD(build(), 1e-4), 2, 0, checkpoint=tmp_path).run(X, Y)
    damage(tmp_path / name)
    with pytest.raises((ValueError, FileNotFoundError), match=name):
        sampler(kernels.SGLD(build(), 1e-4), 4, 0, checkpoint=tmp_path).run(X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NUTS", "MCLMC"])
def test_draws_that_the_run_did_not_write_are_refused(name, tmp_path):
    def attempt(folder, seed=0):
        return sampler(KERNELS[name](), 4, seed=seed, checkpoint=tmp_path / folder).run(X, Y)

    mcmc, path = attempt("own"), tmp_path / "own" / "draws.bin"
    attempt("other", seed=1)
    own, other = path.read_bytes(), (tmp_path / "other" / "draws.bin").read_bytes()
    for content in other, own[:-4] + bytes(4):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="does not hold the draws"):
            attempt("own")
    with pytest.raises(ValueError, match="does not hold the draws"):
        mcmc.extend(1)
    path.write_bytes(own)
    assert_identical(attempt("own"), mcmc)


def test_a_run_holds_its_folder_from_before_it_writes(tmp_path, monkeypatch):
    def attempt(y):
        return sampler(kernels.SGLD(build(), 1e-4), 2, 0, checkpoint=tmp_path).run(X, y)

    def race_then_begin(*arguments, begin=Checkpoint.begin):
        monkeypatch.undo()
        with pytest.raises(RuntimeError, match="Another run is using"):
            attempt(-Y)
        begin(*arguments)

    monkeypatch.setattr(Checkpoint, "begin", race_then_begin)
    first = attempt(Y)
    with FileLock(tmp_path / ".lock"), pytest.raises(RuntimeError, match="Another run is using"):
        first.extend(1)
    assert first.extend(1).get_samples(True)["0.bias"].shape[1] == 3


@pytest.mark.parametrize("name", KERNELS)
def test_checkpoints_of_format_version_1_open_and_go_on(name, tmp_path):
    """Each was stopped after two draws; `next.safetensors` has the run with one more."""
    folder = shutil.copytree(FILES / name, tmp_path / name)
    kernel = KERNELS[name]()
    found = sampler(kernel, 3, checkpoint=folder).run(X, Y).posterior()
    expected = load(folder / "next.safetensors", kernel.target)
    torch.testing.assert_close(found.sample(6), expected.sample(6), atol=1e-4, rtol=1e-3)
