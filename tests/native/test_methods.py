"""Whole methods in C: the graph's answers, on any number of threads, built only once."""

import itertools
import signal
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobnn import (
    BNN,
    ELBO,
    IVON,
    MCMC,
    PBP,
    SVI,
    Ensemble,
    NonFiniteError,
    kernels,
    likelihoods,
    linear_warmup,
)
from pyrobnn.engine import backends
from pyrobnn.engine.program import Program
from pyrobnn.estimators import networks, noise
from pyrobnn.estimators.sghmc import AdaptiveSGHMC
from pyrobnn.estimators.table_network import Basis, Layout, TableNetwork
from pyrobnn.guides import AutoMeanField
from pyrobnn.mcmc.run import Sampling
from pyrobnn.native import build, executable
from tests.problems import TEN_WEIGHTS, assert_moments, mlp, regression_data

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:.*warm-up was too short")]
KERNELS = {
    "SGLD": partial(kernels.SGLD, batch_size=40),
    "SGHMC": partial(kernels.SGHMC, batch_size=40),
    "MCLMC": kernels.MCLMC,
    "HMC": partial(kernels.HMC, num_steps=4),
    "NUTS": partial(kernels.NUTS, max_tree_depth=5),
}
OWN_C = "It ran as pyrobnn's own C code"


def problem(rows=150, activation=nn.Tanh):
    torch.manual_seed(0)
    model = BNN(mlp(3, 5, 1, activation=activation).double())
    return model, [part.double() for part in regression_data(rows)]


def sampled(name, compile, rows=150, chains=3, **options):
    model, data = problem(rows)
    settings = {"num_chains": chains, "compile": compile, "progress": False, "seed": 1, **options}
    return MCMC(KERNELS[name](model), 12, 25, **settings).run(*data)


def outcome(mcmc):
    return mcmc.get_samples(), mcmc.sample_stats()


@pytest.mark.parametrize("name", KERNELS)
def test_a_sampler_tunes_and_draws_as_the_graph_does(name):
    native = sampled(name, True)
    assert f"{OWN_C}, on {40 if 'SG' in name else 150} rows" in native.explain_route()
    torch.testing.assert_close(
        outcome(native), outcome(sampled(name, "graph")), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("name", KERNELS)
def test_a_run_that_is_killed_between_blocks_resumes_to_the_same_bits(name, tmp_path, monkeypatch):
    expected, save, saves = outcome(sampled(name, True)), Sampling.flush, itertools.count()

    def killed(run):
        if min(run.record.lengths) > 3 and next(saves) == 1:
            raise KeyboardInterrupt
        save(run)

    options = {"checkpoint": tmp_path, "checkpoint_seconds": 0}
    with monkeypatch.context() as patch:
        patch.setattr(Sampling, "flush", killed)
        patch.setattr(kernels.nuts, "_LONGEST_NATIVE_BURST", 45)  # in the middle of a tree
        with pytest.raises(KeyboardInterrupt):
            sampled(name, True, **options)
    torch.testing.assert_close(outcome(sampled(name, True, **options)), expected, rtol=0, atol=0)


def test_nuts_in_c_has_the_exact_posterior():
    mcmc = MCMC(
        kernels.NUTS(TEN_WEIGHTS.model()), 1500, 300, num_chains=4, compile=True, progress=False
    )
    draws = mcmc.run(*TEN_WEIGHTS.data).get_samples(group_by_chain=True)["weight"][:, :, 0]
    assert OWN_C in mcmc.explain_route()
    assert_moments(draws, TEN_WEIGHTS.mean, TEN_WEIGHTS.covariance, chained=True)


FITS = {
    "whole data": ({}, {}),
    "even batches": ({"batch_size": 50}, {}),
    "a short last batch": ({"batch_size": 40}, {"optim": partial(pyro.optim.Adam, {"lr": 0.01})}),
    "schedules": (
        {"batch_size": 50},
        {
            "optim": partial(pyro.optim.ClippedAdam, {"lr": 0.01, "lrd": 0.98}),
            "loss": lambda: ELBO(
                kl_weight=linear_warmup(20), temperature=lambda step: 1 + (step > 30)
            ),
        },
    ),
    "watched": ({"batch_size": 30, "callbacks": [lambda history: len(history.losses) > 40]}, {}),
}


def fitted(name, compile, rows=150, **more):
    (model, data), (options, parts) = problem(rows), FITS[name]
    guide = AutoMeanField(model, "local" if name == "even batches" else "weights")
    svi = SVI(model, guide, **{key: make() for key, make in parts.items()}, compile=compile)
    history = svi.fit(*data, **{"num_steps": 64, "progress": False, "seed": 1, **options, **more})
    return svi, history


def state_of(svi, history):
    groups = [(o.param_groups[0]["lr"], *o.state.values()) for o in svi.optim.optim_objs.values()]
    return [*svi.guide.parameters()], groups, history.losses, history.epoch_losses, svi.course.sums


@pytest.mark.parametrize("name", FITS)
def test_blocks_of_svi_steps_do_as_the_graph_does(name, monkeypatch):
    lengths, scan = [], executable.Executable.scan
    monkeypatch.setattr(
        executable.Executable, "scan", lambda *given: lengths.append(given[3]) or scan(*given)
    )
    torch.testing.assert_close(state_of(*fitted(name, True)), state_of(*fitted(name, "graph")))
    assert sum(lengths) > 20


@pytest.mark.parametrize("name", ["even batches", "schedules"])
def test_a_fit_in_blocks_resumes_exactly(name, tmp_path):
    def interrupt(*given):
        if len(calls := interrupt.calls) == 1:
            raise KeyboardInterrupt
        calls.append(given)
        return scan(*given)

    whole, scan, interrupt.calls = state_of(*fitted(name, True)), executable.Executable.scan, []
    options = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(executable.Executable, "scan", interrupt)
        fitted(name, True, **options)
    # The first step after resuming runs in Python, and rounds otherwise.
    torch.testing.assert_close(
        state_of(*fitted(name, True, **options)), whole, rtol=1e-9, atol=1e-9
    )


def test_a_step_that_fails_inside_a_block_is_named_and_changes_nothing():
    def failing(compile):
        model, data = problem()
        loss = ELBO(kl_weight=lambda step: 1.0 if step < 17 else 1e308)
        svi = SVI(model, AutoMeanField(model), pyro.optim.Adam({}), loss, compile=compile)
        with pytest.raises(NonFiniteError, match="at step 17"):
            svi.fit(*data, batch_size=50, progress=False, seed=0)
        return [*svi.guide.parameters()], svi.steps_taken

    torch.testing.assert_close(failing(True), failing(False))


def other_fit(name, compile, rows=150):
    model, data = problem(rows, nn.ReLU)
    options = {"progress": False, "seed": 1, "compile": compile}
    if name == "PBP":
        (fitter := PBP(model)).fit(*data, epochs=2, **options)
    else:
        fitter = Ensemble(model, 3) if name == "Ensemble" else IVON(model)
        fitter.fit(*data, num_steps=45, batch_size=50, **options)
    torch.manual_seed(0)
    return fitter.explain_route(), fitter.posterior().predict(data[0], compile=compile).mean


@pytest.mark.parametrize("name", ["Ensemble", "PBP", "IVON"])
def test_other_methods_and_their_predictions_do_as_the_graph_does(name):
    (route, found), (_, expected) = (other_fit(name, compile) for compile in (True, "graph"))
    assert OWN_C in route
    torch.testing.assert_close(found, expected)


@pytest.fixture
def any_work_repays_a_thread(monkeypatch):
    monkeypatch.setattr(executable, "_THREAD_WORK", 1)
    monkeypatch.setattr(executable, "_SEGMENT_WORK", 1)
    monkeypatch.setattr(kernels.native_trees, "_SHORTEST_SHARED_TREE", 1)
    monkeypatch.setattr(backends, "_kept", {})
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("any_work_repays_a_thread")
@pytest.mark.parametrize(("name", "chains"), [("MCLMC", 3), ("NUTS", 3), ("MCLMC", 1), ("NUTS", 1)])
def test_a_seed_gives_the_same_bits_on_any_number_of_threads(name, chains, monkeypatch):
    def on(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)  # torch's own stay at one
        return outcome(sampled(name, True, 700, chains))

    expected = on(1)
    for threads in (2, 7):
        torch.testing.assert_close(on(threads), expected, rtol=0, atol=0)
    if chains == 1:  # the segments of the rows must add up
        graph = outcome(sampled(name, "graph", 700, chains))
        torch.testing.assert_close(expected, graph, rtol=1e-3, atol=1e-4)


@pytest.fixture
def sources(monkeypatch):
    seen, library = set(), build.library
    monkeypatch.setattr(backends, "_kept", {})
    monkeypatch.setattr(
        build, "library", lambda text: ("int loop0" in text and seen.add(text)) or library(text)
    )
    return seen


@pytest.mark.parametrize("name", ["MCLMC", "NUTS", "HMC", "SGLD"])
def test_other_numbers_of_rows_and_chains_need_no_other_code(name, sources):
    for rows, chains in [(150, 3), (61, 2), (1000, 5), (64, 64)]:
        sampled(name, True, rows, chains)
    assert len(sources) == 1


def test_nor_do_other_batches_even_if_a_layer_is_as_wide(sources):
    for rows, size in [(150, 40), (153, 5), (999, 300)]:
        fitted("even batches", True, rows, batch_size=size)
    assert len(sources) == 1


@pytest.mark.parametrize("kind", ["varying", "mixture"])
def test_the_estimators_model_is_tiled(kind):
    likelihood = noise.KINDS[kind]([0.01])
    model = BNN(networks.build([8, 8], 3, likelihood.outputs, True), likelihood=likelihood)
    mcmc = MCMC(kernels.MCLMC(model, 0.01), 2, 0, num_chains=2, compile=True, progress=False)
    assert "on 200 rows in tiles" in mcmc.run(*regression_data(200)).explain_route()


def test_the_estimators_default_is_tiled():
    x, y = regression_data(200)
    inputs = torch.cat([x, torch.arange(200)[:, None] % 60], 1).float()
    basis = Basis.of(inputs.numpy(), Layout(3, range(4), [60]))
    model = networks.model_of(TableNetwork(basis, 8, 8), None, noise.VaryingTriple([0.01]))
    mcmc = MCMC(AdaptiveSGHMC(model, 192), 2, 2, num_chains=2, compile=True, progress=False)
    assert "on 192 rows in tiles" in mcmc.run(inputs, y.float()).explain_route()


def simplex_mixture(x, y):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3, dtype=x.dtype)))
    slopes = pyro.sample("slopes", dist.Normal(x.new_zeros(3), 1.0).to_event(1))
    with pyro.plate("data", len(x)):
        part = pyro.sample("part", dist.Categorical(shares))
        pyro.sample("y", dist.Normal(slopes[part] * x[:, 0], 1.0), obs=y)


def with_layer(layer):
    return BNN(nn.Sequential(nn.Linear(3, 6), layer, nn.Tanh(), nn.Linear(6, 1)).double())


MODELS = {
    "dropout": lambda: with_layer(nn.Dropout(0.2)),
    "batch normalisation": lambda: with_layer(nn.BatchNorm1d(6)),
    "layer normalisation": lambda: with_layer(nn.LayerNorm(6)),
    "ordinal": lambda: BNN(mlp(3, 4, 1).double(), likelihood=likelihoods.Ordinal(3)),
    "a simplex, and a discrete site": lambda: simplex_mixture,
}


@pytest.mark.parametrize("method", ["SVI", "Ensemble"])
@pytest.mark.parametrize("name", MODELS)
def test_ordinary_models_reach_c_and_do_as_pyro_does(name, method):
    def fit(compile):
        _, (x, y) = problem()
        model, y = MODELS[name](), y.abs().long() % 3 if name == "ordinal" else y
        fitter = SVI(model, AutoMeanField(model)) if method == "SVI" else Ensemble(model, 2)
        found = fitter.fit(x, y, num_steps=8, progress=False, seed=0, compile=compile)
        return fitter.explain_route(), (found if method == "SVI" else fitter.history).losses

    (route, found), (_, expected) = fit(True), fit(False)
    assert f"{OWN_C}, on 150 rows" in route
    assert found == pytest.approx(expected, rel=1e-7)


def test_a_state_that_is_not_contiguous_is_never_carried():
    state, given = torch.randn(4, 3).T, torch.ones(3, 4)
    program = Program(None, [], True)
    assert not program.in_c(lambda a, b: ((a + b).contiguous(),), (state, given), carried=1)


def test_no_text_of_the_user_reaches_the_source(sources):
    name = '*/ #include "secret" /*'

    def model(y):
        pyro.sample(name + "y", dist.Normal(pyro.sample(name, dist.Normal(0.0, 1.0)), 1.0), obs=y)

    SVI(model, AutoMeanField(model), compile=True).fit(
        torch.tensor(1.0), num_steps=3, progress=False
    )
    assert ["secret" in text for text in sources] == [False]


@pytest.mark.parametrize("name", ["NUTS", "HMC"])
def test_an_interrupt_is_heard_inside_a_long_transition(name, monkeypatch):
    """Each call of native code is bounded by its work, however long the tree or the path."""
    model, data = problem(20_000)
    kernel = kernels.HMC(model, 1e-9, num_steps=4000) if name == "HMC" else None
    kernel = kernel or kernels.NUTS(model, step_size=1e-9, max_tree_depth=12)
    monkeypatch.setattr(executable, "_UNINTERRUPTED_WORK", 2**26)
    asked, function = [], executable.c_function

    def watched(source, symbol, count):
        def call(*given):
            asked.append(given[3 if symbol == "scan" else 5])
            if len(asked) == 5:
                signal.raise_signal(signal.SIGINT)
            return function(source, symbol, count)(*given)

        return call

    monkeypatch.setattr(backends, "_kept", {})
    monkeypatch.setattr(executable, "c_function", watched)
    monkeypatch.setattr(kernels.native_trees, "c_function", watched)
    with pytest.raises(KeyboardInterrupt):
        MCMC(kernel, 1, 0, compile=True, progress=False).run(*data)
    assert 1 < max(asked) < 200
