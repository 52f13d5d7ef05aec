import gc
import os
from pathlib import Path

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

from pyrobnn.engine import program
from pyrobnn.engine.backends import Backend

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("PYROBNN_CACHE", str(Path(__file__).parents[1] / "output" / "compiled"))
torch.set_num_threads(1)
settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all of torch, Pyro and ArviZ


@pytest.fixture(autouse=True)
def _fresh_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture
def no_compiler_needed(monkeypatch):
    """`compile=True` records at once as usual, and the graph stands in for native code."""
    monkeypatch.setattr(program, "c_backend", lambda graph, *_: Backend(graph.bind(graph.plain)))
