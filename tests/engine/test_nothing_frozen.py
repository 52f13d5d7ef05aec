"""Whatever changes between two steps, a recorded step follows it as the Pyro program does."""

import collections
import copy
import dataclasses
import itertools
import os
import random
import time
import types
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, BayesianNet, PyrobnnWarning
from pyrobnn.guides import AutoMeanField
from tests.problems import mlp, regression_data

pytestmark = pytest.mark.usefixtures("no_compiler_needed")

GLOBAL_GAIN = 1.0


class Settings:
    class_gain = 1.0

    def __init__(self):
        self._gain = 1.0

    @property
    def gain(self):
        return self._gain * self.class_gain


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: object


def experiment(compile):
    """A model that reads a value from every kind of place, and handles to them all."""
    f = BayesianNet(
        nn.Sequential(
            nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1)
        ),
        only="3.*",
    )
    closed, table, settings, array = 1.0, {"gain": [1.0]}, Settings(), np.ones(1)
    holder = types.SimpleNamespace(tensor=torch.ones(()))

    slotted, wrapped, members = Slotted(1.0), collections.UserDict(gain=1.0), {1}

    def gain():
        others = getattr(holder, "extra", 1.0) * slotted.gain * wrapped["gain"] * sum(members)
        return others * closed * GLOBAL_GAIN * sum(table["gain"]) * settings.gain * float(array[0])

    def model(x, y, scale=1.0):
        mean = f(x).squeeze(-1) * gain() * holder.tensor * pyro.param("free", torch.ones(()))
        with pyro.plate("data", 20, subsample_size=min(len(x), 5)) as rows:
            pyro.sample("y", dist.Normal(mean[rows % len(x)], scale), obs=y[rows % len(x)])

    def set_closed(value):
        nonlocal closed
        closed = value

    optim = pyro.optim.StepLR(
        {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.01}, "step_size": 1}
    )
    svi, args = SVI(model, AutoMeanField(model), optim, compile=compile), list(regression_data())
    return types.SimpleNamespace(**locals())


def reload_optimizers(e):
    for scheduler in e.optim.optim_objs.values():
        state = copy.deepcopy(scheduler.optimizer.state_dict())
        state["state"][0]["exp_avg"] *= -5
        scheduler.optimizer.load_state_dict(state)


CHANGES = {
    "nothing": lambda e: None,
    "closure": lambda e: e.set_closed(2.0),
    "global": lambda e: globals().update(GLOBAL_GAIN=2.0),
    "list in a dict": lambda e: e.table["gain"].append(1.0),
    "private attribute": lambda e: setattr(e.settings, "_gain", 2.0),
    "class attribute": lambda e: setattr(Settings, "class_gain", 2.0),
    "class attribute shadowed": lambda e: setattr(e.settings, "class_gain", 2.0),
    "optional attribute": lambda e: setattr(e.holder, "extra", 2.0),
    "slot": lambda e: setattr(e.slotted, "gain", 2.0),
    "user dict": lambda e: e.wrapped.update(gain=2.0),
    "set": lambda e: e.members.symmetric_difference_update({1, 2}),
    "gradient left by the caller": lambda e: (1e3 * pyro.param("free")).backward(),
    "numpy array": lambda e: e.array.fill(2.0),
    "tensor in place": lambda e: e.holder.tensor.mul_(2),
    "tensor replaced": lambda e: setattr(e.holder, "tensor", torch.tensor(2.0)),
    "tensor's data replaced": lambda e: setattr(e.holder.tensor, "data", torch.tensor(2.0)),
    "evaluation mode": lambda e: e.f.eval(),
    "dropout rate": lambda e: setattr(e.f.module[2], "p", 0.6),
    "new hook": lambda e: e.f.module[2].register_forward_hook(lambda *call: 2 * call[-1]),
    "layer frozen": lambda e: e.f.module[0].requires_grad_(False),
    "prior": lambda e: setattr(e.f.priors["3.bias"], "scale", 0.01),
    "estimator": lambda e: setattr(e.svi.guide, "estimator", "local"),
    "learning rate": lambda e: e.optim.step(),
    "optimizer reloaded": reload_optimizers,
    "optimizer replaced": lambda e: setattr(e.svi, "optim", pyro.optim.SGD({"lr": 1e-3})),
    "kl weight": lambda e: setattr(e.svi.objective, "kl_weight", lambda step: step / 10),
    "temperature": lambda e: setattr(e.svi.objective, "temperature", lambda step: 1 / step),
    "particles": lambda e: setattr(e.svi.objective, "num_particles", 2),
    "param store cleared": lambda e: pyro.clear_param_store(),
    "param replaced": lambda e: pyro.get_param_store().__setitem__("free", torch.tensor(3.0)),
    "new data": lambda e: e.args.__setitem__(0, -e.args[0]),
    "short batch": lambda e: setattr(e, "args", [rows[:3] for rows in e.args]),
    "python argument": lambda e: e.args.append(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_step(change, monkeypatch):
    def run(compile):
        monkeypatch.setitem(globals(), "GLOBAL_GAIN", 1.0)
        monkeypatch.setattr(Settings, "class_gain", 1.0)
        pyro.clear_param_store()
        torch.manual_seed(0)
        e = experiment(compile)
        losses = [e.svi.step(*e.args) for _ in range(3)]
        assert (e.svi.route != "eager") == compile
        CHANGES[change](e)
        losses += [e.svi.step(*e.args) for _ in range(4)]
        assert (e.svi.route != "eager") == compile
        return torch.tensor(losses), e.f.state_dict(), e.svi.guide.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=1e-5, rtol=1e-4)


def simple_run(compile, term, steps=5, loss=ELBO, around=lambda step: nullcontext()):
    def model(x):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.factor("f", -((w - term(w, x)) ** 2))

    pyro.set_rng_seed(0)
    svi, losses = SVI(model, AutoMeanField(model), loss=loss(), compile=compile), []
    for step in range(steps):
        with around(step):
            losses.append(svi.step(torch.randn(3)))
    return torch.tensor(losses), svi.route


UNTRACEABLE = {
    "branches on a tensor": lambda w, x: 1.0 if x[0] > 0 else 0.0,
    r"with \.item": lambda w, x: x[0].item(),
    r"with \.tolist": lambda w, x: x.tolist()[0],
    r"with \.numpy": lambda w, x: float(x.numpy().sum()),
    "list of tensors": lambda w, x: torch.tensor([x[0], x[1]]).sum(),
    "depends on the data": lambda w, x: len(x[x > 0]),
    "random numbers with Python": lambda w, x: random.random(),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_what_cannot_be_recorded_runs_in_pyro_with_one_warning(reason):
    with pytest.warns(PyrobnnWarning, match=f"runs eagerly.*{reason}") as warnings:
        losses, route = simple_run(True, UNTRACEABLE[reason])
    assert (len(warnings), route) == (1, "eager")
    assert losses.equal(simple_run(False, UNTRACEABLE[reason])[0])


def test_a_model_with_side_effects_or_hidden_state_is_not_recorded():
    log, count = [], itertools.count()
    with pytest.warns(PyrobnnWarning, match="changes the Python value `log`"):
        assert simple_run(True, lambda w, x: log.append(0) or 0.0)[1] == "eager"
    calls = len(log)
    simple_run(False, lambda w, x: log.append(0) or 0.0)
    assert len(log) == 2 * calls
    with pytest.warns(PyrobnnWarning, match="hidden state"):
        assert simple_run(True, lambda w, x: time.perf_counter_ns() % 1_000_003)[1] == "eager"
    with pytest.warns(PyrobnnWarning, match="`count`, an iterator"):
        assert simple_run(True, lambda w, x: next(count))[1] == "eager"
    with pytest.warns(PyrobnnWarning, match="its loss is TraceGraph_ELBO"):
        assert simple_run(True, lambda w, x: 0.0, loss=pyro.infer.TraceGraph_ELBO)[1] == "eager"


def test_a_value_that_changes_at_every_step_is_followed_and_named_once():
    state = {"beta": 0.0}

    def annealing(step):
        state["beta"] = step / 10
        return nullcontext()

    with pytest.warns(
        PyrobnnWarning, match="`state.beta` that it reads keeps changing"
    ) as warnings:
        fast, _ = simple_run(True, lambda w, x: state["beta"], 40, around=annealing)
    assert len(warnings) == 1
    torch.testing.assert_close(
        fast, simple_run(False, lambda w, x: state["beta"], 40, around=annealing)[0]
    )


def test_a_value_out_of_sight_is_caught_by_the_audit(monkeypatch):
    def switching(step):
        monkeypatch.setenv("PYROBNN_TEST_SHIFT", str(int(step > 5)))
        return nullcontext()

    with pytest.warns(PyrobnnWarning, match="up to the last 100 steps used the old value"):
        _, route = simple_run(
            True, lambda w, x: int(os.environ["PYROBNN_TEST_SHIFT"]), 110, around=switching
        )
    assert route == "eager"


def test_a_handler_around_a_step_applies():
    def scaling(step):
        return poutine.scale(scale=3.0) if step == 3 else nullcontext()

    fast, slow = (
        simple_run(compile, lambda w, x: 0.0, around=scaling)[0] for compile in (True, False)
    )
    torch.testing.assert_close(fast, slow)


def test_one_tensor_given_twice_is_two_arguments():
    model, (x, _) = BNN(mlp(3, 3)), regression_data()
    runs = []
    for compile in (True, False):
        torch.manual_seed(0)
        svi = SVI(model, AutoMeanField(model), compile=compile)
        runs.append([svi.step(x, y) for y in (x, x, x, -x)])
    assert runs[0] == pytest.approx(runs[1], rel=1e-5)


def test_a_prediction_follows_a_changed_python_value():
    state = {"shift": 0.0}

    def model(x):
        pyro.sample(
            "y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) + state["shift"] + x, 1.0)
        )

    posterior = pyrobnn.Posterior.from_samples(model, {"w": torch.zeros(2)})
    for shift in (0.0, 0.0, 5.0, 5.0):
        state["shift"] = shift
        assert posterior.predict(torch.ones(1), compile=True).mean.item() == 1 + shift


def test_a_prediction_never_answers_for_an_earlier_batch_object():
    def model(batch):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) + batch.gain, 1.0))

    posterior = pyrobnn.Posterior.from_samples(model, {"w": torch.zeros(2)})
    means = [
        posterior.predict(Slotted(torch.full((1,), 1.0 * i)), compile=True).mean.item()
        for i in range(20)
    ]
    assert means == list(range(20))


def test_the_audit_sees_the_backward_pass(monkeypatch):
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, w):
            return 3 * w

        @staticmethod
        def backward(context, gradient):
            return gradient * int(os.environ["PYROBNN_TEST_SIGN"])

    def switching(step):
        monkeypatch.setenv("PYROBNN_TEST_SIGN", "3" if step < 5 else "-3")
        return nullcontext()

    with pytest.warns(PyrobnnWarning, match="used the old value"):
        simple_run(True, lambda w, x: Reversal.apply(w), 110, around=switching)


def test_a_gradient_hook_is_called_at_every_step():
    e, seen = experiment(True), []
    e.svi.step(*e.args), e.svi.step(*e.args)
    pyro.param("free").register_hook(seen.append)
    with pytest.warns(PyrobnnWarning, match="gradient hook"):
        [e.svi.step(*e.args) for _ in range(3)]
    assert len(seen) == 3


def test_a_python_argument_that_never_repeats_is_warned_of():
    e = experiment(True)
    with pytest.warns(PyrobnnWarning, match="arguments keep changing"):
        [e.svi.step(*e.args, 1 + step / 100) for step in range(70)]


def gain_model(read):
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) * read(), 0.1), obs=y)

    return model


def gain_in(place, monkeypatch):
    """A function that reads a gain, and one that sets it."""

    def holder():
        return holder.gain

    holder.gain, table, large = 1.0, pd.DataFrame({"gain": [1.0]}), np.ones(10**5)
    monkeypatch.setenv("PYROBNN_TEST_GAIN", "1")
    return {
        "function": (holder, lambda: setattr(holder, "gain", 2.0)),
        "table": (lambda: float(table["gain"].iloc[0]), lambda: table.__setitem__("gain", 2.0)),
        "large array": (lambda: float(large[0]), lambda: large.fill(2.0)),
        "environment": (
            lambda: float(os.environ["PYROBNN_TEST_GAIN"]),
            lambda: monkeypatch.setenv("PYROBNN_TEST_GAIN", "2"),
        ),
    }[place]


@pytest.mark.parametrize("place", ["function", "table", "large array", "environment"])
def test_no_stale_value_survives_from_one_fit_to_the_next(place, monkeypatch):
    runs, y = [], torch.tensor(2.0)
    for compile in ("graph", False):
        read, change = gain_in(place, monkeypatch)
        svi = SVI(model := gain_model(read), AutoMeanField(model), compile=compile)
        sampler = pyrobnn.MCMC(
            pyrobnn.kernels.SGLD(model, 1e-3), 3, 0, seed=0, compile=compile, progress=False
        )
        svi.fit(y, num_steps=5, seed=0, progress=False)
        sampler.run(y)
        change()
        losses = svi.fit(y, num_steps=5, seed=0, progress=False).losses
        runs.append((torch.tensor(losses), sampler.extend(3).get_samples()))
        assert svi.route == (compile or "eager")
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize("end", ["posterior", "fit"])
def test_a_value_out_of_sight_is_reported_before_a_result_is_handed_out(end, monkeypatch):
    (read, change), y = gain_in("environment", monkeypatch), torch.tensor(2.0)
    svi = SVI(model := gain_model(read), AutoMeanField(model), compile="graph")

    def in_own_loop():
        svi.step(y), svi.step(y), change(), svi.step(y)
        svi.guide.posterior()

    def in_fit():
        svi.fit(
            y, num_steps=9, callbacks=[lambda h: len(h.losses) == 4 and change()], progress=False
        )

    with pytest.warns(PyrobnnWarning, match="used the old value"):
        (in_fit if end == "fit" else in_own_loop)()


@pytest.mark.parametrize("derivative", ["jvp", "grad", "jacfwd", "autograd"])
def test_a_derivative_inside_the_model_is_recorded(derivative):
    f, x = BayesianNet(mlp(1, 4, 1)), torch.randn(6, 1)

    def model():
        g = f.draw()
        if derivative == "jvp":
            slope = torch.func.jvp(g, (x,), (torch.ones_like(x),))[1]
        elif derivative == "grad":
            slope = torch.func.grad(lambda t: g(t).sum())(x)
        elif derivative == "jacfwd":
            slope = torch.func.vmap(torch.func.jacfwd(g))(x)
        else:
            with torch.enable_grad():
                (slope,) = torch.autograd.grad(
                    g(t := x.clone().requires_grad_()).sum(), t, create_graph=True
                )
        pyro.factor("physics", -(slope - 1).square().sum())

    runs = []
    for compile in ("graph", False):
        torch.manual_seed(0)
        svi = SVI(model, AutoMeanField(model), compile=compile)
        sampler = pyrobnn.MCMC(
            pyrobnn.kernels.SGLD(model, 1e-3), 4, 0, num_chains=2, compile=compile, progress=False
        )
        runs.append((torch.tensor([svi.step() for _ in range(4)]), sampler.run().get_samples()))
        assert svi.route == sampler.route == (compile or "eager")
    torch.testing.assert_close(*runs)
