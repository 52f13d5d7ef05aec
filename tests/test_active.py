import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.special import entr
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from pyrobnn import BNN, Mixture, Posterior, PyrobnnWarning, active, likelihoods
from pyrobnn.posterior import pieces
from tests.problems import TWO_WEIGHTS, assert_mean
from tests.serving.posteriors import built

LOG_2 = math.log(2)


def of_table(probs):
    """A posterior whose draw k predicts `probs[k, row]`, where a row's input is its number."""

    def model(rows, y=None):
        table = pyro.sample("table", dist.Dirichlet(torch.ones(probs.shape[1:])).to_event(1))
        with pyro.plate("data", len(rows)):
            pyro.sample("y", dist.Categorical(table[rows]), obs=y)

    return Posterior.from_samples(model, {"table": probs}), torch.arange(probs.shape[1])


def information(probs, weights, rows):
    """Of these rows' labels about the draw, by a sum over all labellings."""
    joint = weights[:, None]
    for row in rows:
        joint = (joint[:, :, None] * probs[:, row, None]).flatten(1)
    return float(entr(joint.sum(0)).sum() + entr(weights).sum() - entr(joint).sum())


def greedy(gain, size, count):
    chosen = []
    for _ in range(count):
        chosen.append(max({*range(size)} - {*chosen}, key=lambda row: gain([*chosen, row])))
    return chosen


def test_two_draws_that_are_sure_of_opposite_classes():
    posterior, rows = of_table(torch.eye(2)[torch.tensor([[0, 0, 0], [1, 1, 0]])])
    assert_close(active.bald(posterior, rows), torch.tensor([LOG_2, LOG_2, 0]), atol=1e-5, rtol=0)
    assert active.epig(posterior, rows[:1], targets=rows[1:2]) == pytest.approx(LOG_2, abs=1e-5)
    assert active.epig(posterior, rows[:1], targets=rows[2:]) == pytest.approx(0, abs=1e-5)
    with pytest.warns(PyrobnnWarning, match="first 1 rows tell all the draws apart"):
        active.batch_bald(posterior, rows, count=2)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_scores_of_classes_are_those_of_brute_force_also_in_pieces(is_weighted, monkeypatch):
    probs = dist.Dirichlet(torch.full((3,), 0.4).double()).sample((60, 20)).repeat(1, 2, 1)
    posterior, rows = of_table(probs)
    weights = torch.full((60,), 1 / 60).double()
    if is_weighted:
        posterior = Mixture([of_table(probs[:20])[0], of_table(probs[20:])[0]], [3, 1])
        weights = torch.tensor([0.75 / 20] * 20 + [0.25 / 40] * 40).double()
    monkeypatch.setattr(pieces, "_MOST_RESULTS", 2000)

    def gain(chosen):
        return information(probs, weights, chosen)

    shared = [[gain([a]) + gain([b]) - gain([a, b]) for b in range(5)] for a in range(40)]
    for pool in (rows, DataLoader(TensorDataset(rows), 7)):
        assert active.bald(posterior, pool).tolist() == pytest.approx([gain([r]) for r in rows])
        found = active.epig(posterior, pool, targets=rows[:5])
        assert_close(found, torch.tensor(shared, dtype=torch.float64).mean(1))
        chosen = active.batch_bald(posterior, pool, count=4).tolist()
        assert [row % 20 for row in chosen] == [row % 20 for row in greedy(gain, 40, 4)]


def test_sampled_labellings_give_the_exact_gain_on_average():
    probs = dist.Dirichlet(torch.ones(3)).sample((30, 9))
    posterior, rows = of_table(probs)
    reading, weights = active._Classes(posterior.predict(rows)), torch.full((30,), 1 / 30)
    known = (
        reading.knowledge(reading.rows[:7], torch.Generator().manual_seed(s)) for s in range(40)
    )
    before = information(probs, weights, range(7))
    exact = [information(probs, weights, [*range(7), row]) - before for row in (7, 8)]
    assert_mean(torch.stack([reading.gains(own)[7:] for own in known]), exact)


def test_the_scores_of_numbers_are_those_of_the_linear_model():
    posterior, x = TWO_WEIGHTS.exact_posterior(300), 4 * torch.randn(6, 2).repeat(2, 1)
    covariance = posterior.sample(300)["weight"][:, 0].T.cov(correction=0)
    gram = x @ covariance @ x.T

    def gain(chosen):
        return float((gram[chosen][:, chosen] + torch.eye(len(chosen))).logdet()) / 2

    assert active.bald(posterior, x).tolist() == pytest.approx([gain([r]) for r in range(12)], 1e-3)
    chosen = active.batch_bald(posterior, x, count=4).tolist()
    assert chosen[1] % 6 != chosen[0] % 6  # its copy has the second highest score of its own
    assert [row % 6 for row in chosen] == [row % 6 for row in greedy(gain, 12, 4)]
    shared = [[gain([a]) + gain([b]) - gain([a, b]) for b in range(3)] for a in range(12)]
    assert_close(active.epig(posterior, x, targets=x[:3]), torch.tensor(shared).mean(1))


def test_nearly_exact_labels_are_chosen_as_in_float64():
    def chosen(dtype):
        model = BNN(torch.nn.Linear(3, 1, bias=False), likelihood=likelihoods.Gaussian(1e-3)).to(
            dtype
        )
        return active.batch_bald(Posterior.from_samples(model, draws), x, count=5).tolist()

    draws, x = {"weight": torch.randn(200, 1, 3)}, torch.randn(40, 3)
    assert chosen(torch.float32) == chosen(torch.float64)


def test_thompson_picks_a_row_as_often_as_it_is_the_best():
    means = torch.tensor([[3.0, 2, 1], [1, 3, 2], [0, 5, 2], [1, 2, 0]])
    posterior, rows = of_table(torch.full((4, 3, 2), 0.5))
    with pytest.raises(ValueError, match="objective"):
        active.thompson(posterior, rows)

    def model(rows, y=None):
        mean = pyro.sample("mean", dist.Normal(torch.zeros(3), 1).to_event(1))
        pyro.sample("y", dist.Normal(mean[rows], 1), obs=y)

    first, rest = (Posterior.from_samples(model, {"mean": own}) for own in (means[:1], means[1:]))
    for posterior, share in (
        (Posterior.from_samples(model, {"mean": means}), 0.25),
        (Mixture([first, rest], [3, 2]), 0.6),
    ):
        picks = torch.cat([active.thompson(posterior, rows) for _ in range(400)])
        assert_mean(torch.eye(3)[picks], [share, 1 - share, 0])
    assert active.thompson(first, rows, count=3).tolist() == [0, 1, 2]
    assert active.thompson(first, rows, objective=torch.neg).tolist() == [2]
    with pytest.raises(ValueError, match="all but 1 row"):
        active.thompson(first, rows, count=2, objective=lambda m: m.where(m > 2, -torch.inf))
    with pytest.raises(ValueError, match="only 3 rows"):
        active.thompson(first, rows, count=4)


@pytest.mark.parametrize("name", ["laplace, classes", "bernoulli", "two outputs", "hand-written"])
def test_any_posterior_scores_copies_alike_and_epig_is_at_most_bald(name):
    posterior, inputs = built(name)
    pool, options = (
        tuple(torch.cat([part, part]) for part in inputs(4)),
        {"seed": 0, "num_samples": 50},
    )
    bald = active.bald(posterior, *pool, **options)
    assert_close(bald[:4], bald[4:])
    assert (active.epig(posterior, *pool, targets=inputs(5), **options) <= bald + 1e-5).all()
    assert active.batch_bald(posterior, *pool, count=2, **options)[0] % 4 == bald.argmax() % 4
