"""However a loader chooses its rows, every fitter scales its batches to the same number."""

import shutil
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import ELBO, SVI, PyrobnnWarning, guides, kernels
from tests import earlier_defaults
from tests.problems import LinearGaussian, assert_moments

pytestmark = pytest.mark.filterwarnings("ignore:The DataLoader does not shuffle")

X = torch.linspace(-1, 2, 40)[:, None]
Y = X[:, 0].cos()
ROWS, CHOSEN = TensorDataset(X, Y), LinearGaussian(X[:12], Y[:12])
GROUPS = torch.arange(12).split(4)


class Shuffled(data.Sampler):
    def __init__(self, population, count):
        self.population, self.count = population, count

    def __iter__(self):
        return iter(torch.randperm(self.population)[: self.count].tolist())

    def __len__(self):
        return self.count


class Endless(Shuffled):
    def __iter__(self):
        while True:
            yield from super().__iter__()


class StreamOfBatches(data.IterableDataset):
    def __iter__(self):
        return (ROWS[group] for group in GROUPS)

    def __len__(self):
        return len(GROUPS)


LOADERS = {
    "array": DataLoader(ROWS, 4, sampler=np.arange(12)),
    "tensor": DataLoader(ROWS, 4, sampler=torch.arange(12)),
    "own sampler": DataLoader(ROWS, 4, sampler=Shuffled(12, 12)),
    "random among a range": DataLoader(ROWS, 4, sampler=data.RandomSampler(range(12))),
    "list of batches": DataLoader(ROWS, batch_sampler=[group.tolist() for group in GROUPS]),
    "tuples of rows": DataLoader(ROWS, batch_sampler=[tuple(group.tolist()) for group in GROUPS]),
    "batches of indices": DataLoader(ROWS, None, sampler=GROUPS),
    "slices": DataLoader(ROWS, None, sampler=[slice(0, 4), slice(4, 8), slice(8, 12)]),
    "ready-made": DataLoader([ROWS[group] for group in GROUPS], None, shuffle=True),
    "ready-made stream": DataLoader(StreamOfBatches(), None),
}


def mean_loss_at_one(loader, **length):
    model = CHOSEN.model()
    guide = guides.AutoMeanField(model, init_scale=1e-7, init_loc_fn=lambda site: torch.ones(1, 1))
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.0}), ELBO(kl_weight=0.0), compile=False)
    return np.mean(svi.fit(loader, progress=False, **(length or {"epochs": 1})).losses)


def exact_loss(count):
    return -float(torch.distributions.Normal(X[:count, 0], 1.0).log_prob(Y[:count]).sum())


@pytest.mark.parametrize("name", LOADERS)
def test_the_rows_of_a_pass_are_the_data(name):
    loader = LOADERS[name]
    assert mean_loss_at_one(loader) == pytest.approx(exact_loss(12), rel=1e-5)
    potential = kernels.SGLD(CHOSEN.model()).potential_on((loader,), {})
    gradients = potential.value_and_gradient(torch.ones(3, 1), *potential.draw_batches((3,)))[1]
    torch.testing.assert_close(gradients.mean(0), CHOSEN.precision @ (1 - CHOSEN.mean))


@pytest.mark.parametrize("name", ["own sampler", "ready-made"])
def test_laplace_finds_the_posterior_of_the_chosen_rows(name):
    posterior = pyrobnn.Laplace(CHOSEN.model()).fit(LOADERS[name], progress=False)
    assert_moments(posterior.sample(4000)["weight"].flatten(1), CHOSEN.mean, CHOSEN.covariance)


def test_a_sampler_of_other_rows_in_each_pass_stands_for_all_and_says_so():
    loader = DataLoader(ROWS, 4, sampler=Shuffled(40, 8))
    with pytest.warns(PyrobnnWarning, match="all 40 items"):
        assert kernels.SGLD(CHOSEN.model()).potential_on((loader,), {}).feed.count == 40
    endless = DataLoader(ROWS, 4, sampler=Endless(40, 40))
    assert mean_loss_at_one(endless, num_steps=10) == pytest.approx(exact_loss(40), rel=1e-5)


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        (DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler(Y.abs(), 40)), "counts some rows"),
        (DataLoader(ROWS, 7, drop_last=True), "never gives its last rows"),
        (DataLoader(ROWS, 7, sampler=np.arange(12), drop_last=True), "never gives its last rows"),
    ],
)
def test_no_fitter_takes_a_biased_loader_in_silence(loader, words):
    with pytest.warns(PyrobnnWarning, match=words):
        mean_loss_at_one(loader)
    with pytest.raises(ValueError, match=words):
        pyrobnn.Ensemble(CHOSEN.model(), 2).fit(loader, progress=False)


def test_runs_that_were_saved_with_miscounted_rows_resume(tmp_path):
    files = Path(__file__).parents[1] / "files" / "checkpoints-v1-defaults"
    folder = shutil.copytree(files, tmp_path / "runs")
    with pytest.warns(PyrobnnWarning, match="to 3 rows, but the DataLoader gives 6"):
        draws = earlier_defaults.miscounted_chain(folder, 4)
    assert draws == pytest.approx([-0.036152, -0.016649, 0.054159, 0.040310], abs=1e-5)
    losses = earlier_defaults.miscounted_fit(folder, 6)
    assert len(losses) == 6
    assert losses[:3] == pytest.approx([71.0173, 397.4865, 62.7975], rel=1e-5)
