"""When native code is built, and what happens where it cannot be."""

import os
import re
import subprocess
import sys

import pytest
import torch

from pyrobnn import BNN, MCMC, SVI, Ensemble, kernels, likelihoods, models
from pyrobnn.engine import program
from pyrobnn.engine.backends import Backend
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT

CHILD = """
import warnings, pyro, torch, pyrobnn
from torch._dynamo.utils import counters
warnings.simplefilter("always", pyrobnn.PyrobnnWarning)
torch.set_num_threads(2)

def fit(compile):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Embedding(5, 1), torch.nn.Hardsigmoid())  # not in our own C
    model = pyrobnn.BNN(net, likelihood=pyrobnn.likelihoods.Gaussian(1.0))
    svi = pyrobnn.SVI(model, pyrobnn.guides.AutoMeanField(model), compile=compile)
    x, y = torch.randint(5, (70_000,)), torch.randn(70_000)
    losses = torch.tensor([svi.step(x, y) for _ in range(4)])
    route = svi.route
    assert "because it calls aten.hardsigmoid" in svi.explain_route() or not compile
    try:
        svi.step(x + 1, y)
    except IndexError:
        return losses, route

(fast, route), (slow, _) = fit(True), fit(False)
torch.testing.assert_close(fast, slow, rtol=1e-4, atol=0)
print(route, counters["inductor"]["fxgraph_cache_miss"])
"""


def child(**variables):
    done = subprocess.run(
        [sys.executable, "-c", CHILD],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.split(), done.stderr.count("PyrobnnWarning: ")


@pytest.mark.native
def test_with_inductor_a_second_process_builds_nothing_and_survives_a_bad_index():
    child()
    assert child() == (["native", "0"], 0)


@pytest.mark.slow
def test_without_a_compiler_for_inductor_the_results_are_the_same_after_one_warning():
    (route, _), warnings = child(CXX="no-such-compiler")
    assert (route, warnings) == ("graph", 1)


@pytest.fixture
def builds(monkeypatch):
    built = []
    monkeypatch.setattr(
        program,
        "c_backend",
        lambda graph, *_: built.append(graph) or Backend(graph.bind(graph.plain)),
    )
    return built


def test_auto_records_only_a_run_that_goes_on(builds):
    model = ONE_WEIGHT.model()
    svi = SVI(model, AutoMeanField(model))
    routes = [svi.step(*ONE_WEIGHT.data) and svi.route for _ in range(120)]
    assert (set(routes[:100]), routes[-1], builds) == ({"eager"}, "graph", [])


@pytest.mark.parametrize(("steps", "route"), [(50, "eager"), (200, "graph"), (2000, "native")])
def test_auto_goes_by_the_length_of_a_run_that_is_known(builds, steps, route):
    model = ONE_WEIGHT.model()
    svi, stop = SVI(model, AutoMeanField(model)), lambda history: len(history.losses) == 3
    svi.fit(*ONE_WEIGHT.data, num_steps=steps, callbacks=[stop], progress=False)
    assert (svi.route, len(builds)) == (route, int(route == "native"))


@pytest.mark.parametrize(
    ("compile", "steps", "explanation"),
    [
        (False, 200, "eagerly, in Pyro, because of compile=False"),
        ("auto", 20, "eagerly, in Pyro, because a step is recorded only after the first"),
        ("auto", 150, r"recorded graph, because compiling pays only from \d+ steps"),
        ("graph", 5, "recorded graph, because of compile='graph'"),
        (True, 5, r"own C code, on 3 rows in tiles of 128, with \d+ vector lanes\.$"),
    ],
)
def test_one_call_explains_the_route(compile, steps, explanation):
    model = ONE_WEIGHT.model()
    svi = SVI(model, AutoMeanField(model), compile=compile)
    svi.fit(*ONE_WEIGHT.data, num_steps=steps, progress=False)
    assert re.search(explanation, svi.explain_route())


def test_a_short_chain_is_never_compiled(builds):
    mcmc = MCMC(kernels.SGLD(ONE_WEIGHT.model(), 0.01), 20, progress=False).run(*ONE_WEIGHT.data)
    assert (mcmc.route, builds) == ("eager", [])


def test_images_with_their_channels_last_in_memory_are_recorded():
    images, labels = torch.rand(32, 32, 32, 3).permute(0, 3, 1, 2), torch.randint(10, (32,))
    net = models.LeNet(channels=(16, 32), hidden=4, in_channels=3, image_size=32)
    ensemble = Ensemble(BNN(net, None, likelihoods.Categorical()), 1)
    ensemble.fit(images, labels, num_steps=100, batch_size=16, progress=False)
    assert ensemble.route == "graph"
