import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, NonFiniteError, likelihoods
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT, assert_mean, mlp, regression_data

X, Y = ONE_WEIGHT.data


def by_hand(x, y=None):
    w = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal((x @ w).squeeze(-1), 1.0), obs=y)


def padded_loader():
    rows = TensorDataset(torch.cat([X, X]), torch.cat([Y, -Y]))
    return DataLoader(rows, batch_size=2, sampler=SubsetRandomSampler([0, 1, 2]))


SOURCES = {
    "whole": lambda: ((X, Y), {}),
    "batches": lambda: ((X, Y), {"batch_size": 1}),
    "short last batch": lambda: ((X,), {"y": Y, "batch_size": 2}),
    "loader": lambda: ((DataLoader(TensorDataset(X, Y), batch_size=2, shuffle=True),), {}),
    "loader of a subset": lambda: ((padded_loader(),), {}),
    "loader of dicts": lambda: (
        (DataLoader([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], shuffle=True),),
        {},
    ),
}
MODELS = {
    "BNN": ONE_WEIGHT.model,
    "num_data": lambda: ONE_WEIGHT.model(num_data=3),
    "by hand": lambda: by_hand,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("model", MODELS)
def test_every_source_of_batches_is_scaled_to_the_whole_data(source, model):
    # A point at w = 1 leaves residuals (0, 0, -1), so scaling shows in the mean loss.
    model, (data, options) = MODELS[model](), SOURCES[source]()
    guide = AutoMeanField(model, init_scale=1e-6, init_loc_fn=lambda site: torch.ones(1, 1))
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.0}), ELBO(kl_weight=0.0))
    history = svi.fit(*data, epochs=150, progress=False, **options)
    assert_mean(torch.tensor(history.epoch_losses), 3 * 0.9189385 + 0.5, slack=1e-5)


def test_early_stopping_returns_to_the_best_epoch():
    (x, y), held_out = regression_data(10), regression_data(50)
    model, states = BNN(mlp(3, 30, 1), likelihood=likelihoods.Gaussian(0.1)), []
    guide = AutoMeanField(model)
    history = SVI(model, guide).fit(
        x,
        y + torch.randn(10),
        validation=held_out,
        patience=5,
        callbacks=[lambda _: states.append(copy.deepcopy(guide.state_dict()))],
        progress=False,
    )
    best = int(torch.tensor(history.validation_losses).argmin())
    assert (history.stopped_early, history.best_epoch, len(states)) == (True, best, best + 6)
    torch.testing.assert_close(guide.state_dict(), states[best], atol=0, rtol=0)
    prediction = guide.posterior().predict(held_out[0], num_samples=32, seed=0)
    score = pyrobnn.evaluation.log_likelihood(prediction, held_out[1])
    assert history.validation_losses[best] == pytest.approx(-score, rel=1e-4)


def test_early_stopping_waits_for_the_end_of_a_warm_up():
    model = ONE_WEIGHT.model()
    svi = SVI(model, AutoMeanField(model), loss=ELBO(kl_weight=pyrobnn.linear_warmup(30)))
    assert svi.fit(X, Y, patience=2, progress=False).best_epoch >= 29


def test_a_callback_can_stop_the_run_and_the_bar_shows_it(capsys):
    model = ONE_WEIGHT.model()
    history = SVI(model, AutoMeanField(model)).fit(
        X, Y, batch_size=2, epochs=9, callbacks=[lambda history: len(history.epoch_losses) == 4]
    )
    assert (len(history.losses), history.stopped_early) == (8, True)
    assert "8/18" in capsys.readouterr().err


def test_a_seed_repeats_a_fit_and_leaves_the_global_state_alone():
    model, before = ONE_WEIGHT.model(), torch.get_rng_state()
    first, second, other = (
        SVI(model, AutoMeanField(model))
        .fit(X, Y, batch_size=2, num_steps=7, seed=seed, progress=False)
        .losses
        for seed in (1, 1, 2)
    )
    assert first == second != other
    assert len(first) == 7
    assert torch.get_rng_state().equal(before)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def test_batches_that_cannot_be_scaled_are_refused():
    def unplated(x, y):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    def half_plated(x, y):
        by_hand(x, y)
        pyro.sample("z", dist.Normal(0.0, 1.0), obs=y)

    def local(x, y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    for model, message in (
        (unplated, "plate named 'data'"),
        (half_plated, "'z' follows the batch"),
        (local, "one value per row"),
    ):
        with pytest.raises(ValueError, match=message):
            SVI(model, AutoMeanField(model)).fit(X, Y, batch_size=2, progress=False)
    with pytest.raises(ValueError, match="num_data"):
        SVI(by_hand, AutoMeanField(by_hand)).fit(DataLoader(Stream()), progress=False)


def test_steps_on_batches_of_an_undeclared_data_set_are_warned_of():
    model = ONE_WEIGHT.model()
    svi = SVI(model, AutoMeanField(model))
    svi.step(X[:2], Y[:2])
    with pytest.warns(pyrobnn.PyrobnnWarning, match="num_data"):
        svi.step(X[2:], Y[2:])


@pytest.mark.parametrize("runner", ["stock SVI", "stock loss", "eager", "graph"])
def test_a_non_finite_loss_names_step_and_site_and_changes_nothing(runner):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    model, (x, y) = BNN(net, only="1.*"), regression_data()
    guide, optim = AutoMeanField(model), pyro.optim.Adam({"lr": 0.01})
    svi = {
        "stock SVI": lambda: pyro.infer.SVI(model.eval(), guide, optim, ELBO()),
        "stock loss": lambda: SVI(model, guide, optim, pyro.infer.Trace_ELBO()),
        "eager": lambda: SVI(model, guide, optim, compile=False),
        "graph": lambda: SVI(model, guide, optim),
    }[runner]()
    steps = 120 if runner == "graph" else 3
    for _ in range(steps):
        svi.step(x, y)
    before = copy.deepcopy([model.state_dict(), guide.state_dict(), optim.get_state()])
    with pytest.raises(NonFiniteError, match=f"step {steps}, at site 'y'") as caught:
        svi.step(x + 1, y * 1e30)
    assert (caught.value.step, caught.value.site) == (steps, "y")
    after = [model.state_dict(), guide.state_dict(), optim.get_state()]
    torch.testing.assert_close(after[:2], before[:2], atol=0, rtol=0)
    torch.testing.assert_close(*({k: v["state"] for k, v in s[2].items()} for s in (after, before)))
    assert svi.step(x, y) < torch.inf


def test_a_non_finite_gradient_or_update_names_its_site():
    def kinked():
        pyro.factor("f", (pyro.sample("w", dist.Normal(0.0, 1.0)) * 0).sqrt())

    with pytest.raises(NonFiniteError, match=r"gradient of .*site 'w'.*step 0"):
        SVI(kinked, AutoMeanField(kinked)).step()
    guide = AutoMeanField(by_hand)
    with pytest.raises(NonFiniteError, match=r"new value of .*site 'weight'"):
        SVI(by_hand, guide, pyro.optim.SGD({"lr": 1e38})).step(X, 100 * Y)
    assert all(parameter.isfinite().all() for parameter in guide.parameters())


def test_evaluating_the_loss_leaves_running_statistics_alone():
    model = BNN(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)))
    SVI(model, AutoMeanField(model)).evaluate_loss(*regression_data())
    assert not model.net.module[0].running_mean.any()


def test_a_model_that_scales_its_own_batches_is_not_scaled_twice():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=3 / len(x)):
            pyro.sample("y", dist.Normal(w * x[:, 0], 1.0), obs=y)

    svi = SVI(model, AutoMeanField(model))
    for run in (
        lambda: svi.fit(X, Y, batch_size=1),
        lambda: svi.fit(DataLoader(TensorDataset(X, Y)), progress=False),
        lambda: pyrobnn.MCMC(pyrobnn.kernels.SGLD(model, 0.01, 1), 1).run(X, Y),
    ):
        with pytest.raises(ValueError, match="scaled twice"):
            run()


def likelihood_at_one(model, *data, **options):
    guide = AutoMeanField(model, init_scale=1e-6, init_loc_fn=lambda site: torch.ones(1, 1))
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.0}), ELBO(kl_weight=0.0))
    return svi.fit(*data, epochs=1, progress=False, **options).epoch_losses[0]


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_wrong_num_data_is_warned_of_and_overruled(batch_size):
    with pytest.warns(pyrobnn.PyrobnnWarning, match="declares 30 rows"):
        found = likelihood_at_one(ONE_WEIGHT.model(num_data=30), X, Y, batch_size=batch_size)
    assert found == pytest.approx(3 * 0.9189385 + 0.5, abs=1e-4)


def test_constant_arguments_do_not_count_as_a_loaders_rows():
    def model(x, y, **constants):
        by_hand(x, y)

    constants = dict.fromkeys("abc", torch.ones(2))
    found = likelihood_at_one(model, DataLoader(TensorDataset(X, Y)), **constants)
    assert found == pytest.approx(3 * 0.9189385 + 0.5, abs=1e-4)


@pytest.mark.parametrize(("answer", "epochs"), [(np.True_, 1), (torch.tensor(True), 1), (7, 3)])
def test_any_truth_value_stops_a_fit_and_nothing_else_does(answer, epochs):
    svi = SVI(by_hand, AutoMeanField(by_hand))
    assert (
        len(svi.fit(X, Y, epochs=3, callbacks=[lambda _: answer], progress=False).losses) == epochs
    )
