from collections import Counter

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import PyrobnnWarning
from pyrobnn.kernels import GGMC, NUTS, SGHMC, SGLD, ConstantSGD
from tests.kernels import exact
from tests.kernels.exact import MEAN, Recursion, X, Y, model, run, weights
from tests.problems import assert_moments

ROWS = TensorDataset(X, Y)


def test_independent_batches_from_a_loader_give_the_law_of_those_from_arrays():
    rows = torch_data.RandomSampler(ROWS, replacement=True, num_samples=6 * 64)
    sampler = torch_data.BatchSampler(rows, 6, drop_last=False)
    loader = DataLoader(TensorDataset(X.double(), Y.double()), None, sampler=sampler)
    mcmc = run(SGLD(model, 0.02, temperature=0.25), loader, chains=8, draws=150, warmup=100)
    assert_moments(weights(mcmc), MEAN, Recursion.sgld(0.02, 0.25).covariance(6), chained=True)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": y} for x, y in ROWS)


@pytest.mark.parametrize(
    ("loader", "count"),
    [
        (DataLoader(ROWS, 7, shuffle=True), 60),
        (DataLoader(ROWS, 7, shuffle=True, drop_last=True), 60),
        (DataLoader(ROWS, 7, sampler=torch_data.SubsetRandomSampler(range(21))), 21),
        (DataLoader(Stream(), 7), 60),
    ],
    ids=["a short last batch", "drop_last", "a subset", "a stream of dicts"],
)
def test_batches_are_full_and_scaled_to_all_the_rows(loader, count):
    potential = SGLD(model).potential_on((loader,), {})
    batches, point = potential.draw_batches((60,)), torch.zeros(60, 3)
    assert [part.shape for part in batches] == [(60, 7, 3), (60, 7)]
    if not loader.drop_last:  # these are whole epochs, so their mean is exact
        exact_gradient = (
            SGLD(model).potential_on((X[:count], Y[:count]), {}).value_and_gradient(point)[1]
        )
        gradients = potential.value_and_gradient(point, *batches)[1]
        torch.testing.assert_close(gradients.mean(0), exact_gradient[0], atol=1e-4, rtol=1e-4)
    assert potential.feed.count == count


def test_each_chain_sees_every_row_of_a_loader_that_does_not_shuffle():
    with pytest.warns(PyrobnnWarning, match="does not shuffle"):
        potential = SGLD(model).potential_on((DataLoader(ROWS, 30),), {})
    seen = Counter(potential.draw_batches((200, 2))[1][:, 0, 0].tolist())
    assert sorted(seen) == sorted(Y[[0, 30]].tolist())
    assert min(seen.values()) > 100 - 4 * 50**0.5


def test_constant_sgd_solves_for_the_same_step_from_a_loader_also_in_pyro():
    kernel = ConstantSGD(model)
    stock = pyro.infer.MCMC(kernel, 4, 0, disable_progbar=True)
    with pytest.warns(PyrobnnWarning, match="too narrow"):
        stock.run(DataLoader(ROWS, 6, shuffle=True))
    found = pyrobnn.Posterior.from_mcmc(stock).to_arviz(X, Y)["sample_stats"]["step_size"].values
    assert found == pytest.approx(2 * 3 / float(exact.gradient_noise(6).trace()), rel=0.01)


def test_keyword_arguments_go_to_the_model_whole():
    def shifted(x, y, *, prior_mean):
        w = pyro.sample("w", dist.Normal(prior_mean, 1e-3).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x[:, 0] * w.sum(), 1.0), obs=y)

    kernel, centre = SGHMC(shifted), torch.arange(6.0)
    mcmc = pyrobnn.MCMC(kernel, 2, 0, progress=False)
    draws = mcmc.run(DataLoader(ROWS, 6, shuffle=True), prior_mean=centre.numpy()).get_samples()
    torch.testing.assert_close(draws["w"][0], centre, atol=0.01, rtol=0)


SPOILED = TensorDataset(X, Y.index_fill(0, torch.tensor([59]), torch.nan))


@pytest.mark.parametrize(
    ("kernel", "loader", "message"),
    [
        (NUTS(model), DataLoader(ROWS, 6, True), "not a DataLoader"),
        (GGMC(model), DataLoader(ROWS, 6, True), "metropolis=False"),
        (SGLD(model, None, 6), DataLoader(ROWS, 6, True), "leave batch_size"),
        (SGLD(model), DataLoader(SPOILED, 6, True), "y has 1 non-finite"),
        (SGLD(model), DataLoader(ROWS, 7, drop_last=True), "never gives its last rows"),
        (
            SGLD(model),
            DataLoader(ROWS, 6, sampler=torch_data.WeightedRandomSampler(Y.abs(), 60)),
            "Weighted",
        ),
        (SGLD(model), DataLoader(ROWS, 99, True, drop_last=True), "no batches"),
    ],
)
def test_what_would_change_the_posterior_is_refused(kernel, loader, message):
    with pytest.raises(ValueError, match=message):
        run(kernel, loader)
