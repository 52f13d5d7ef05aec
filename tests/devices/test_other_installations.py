"""Other types, and other builds of torch, as far as mocks can show them."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import distributed, nn

from pyrobnn import BNN, SVI, PyrobnnWarning, likelihoods, priors
from pyrobnn.core import processes
from pyrobnn.core.devices import moved
from pyrobnn.core.randomness import RandomState
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT, sites_of


def test_priors_made_of_python_numbers_take_the_networks_type():
    given = dist.Normal(0.0, 1.0)
    prior = {"0.weight": given, "0.bias": lambda: given, "1.*": priors.Hierarchical(dist.Chi2(1.0))}
    net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).double()
    model = BNN(net, prior, likelihoods.Gaussian(dist.HalfNormal(1.0)))
    assert {site["value"].dtype for site in sites_of(model, ONE_WEIGHT.x).values()} == {
        torch.double
    }
    assert given.loc.dtype is torch.float32


def test_a_moved_distribution_keeps_its_gradient_and_forgets_its_old_inverse():
    scale = torch.tensor(2.0, requires_grad=True)
    given, cpu = dist.Weibull(scale, 1.0), torch.device("cpu")
    given.cdf(torch.ones(()))
    assert moved(given, cpu, torch.float32) is given
    wide = moved(given, cpu, torch.float64)
    assert wide.transforms[1].inv.inv.scale.dtype is torch.float64
    wide.mean.backward()
    assert float(scale.grad) == pytest.approx(1.0)


@pytest.mark.parametrize("is_started", [True, False])
def test_each_gpu_in_use_has_its_state_under_the_released_name(monkeypatch, is_started):
    states = {0: torch.zeros(1), 1: torch.ones(1)}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_started)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, d: states.update({d.index: s}))
    monkeypatch.setattr(torch, "Generator", lambda _, make=torch.Generator: make())
    random = RandomState(3, [torch.Generator("cpu")])
    assert list(random.states) == ["global", *["cuda 0", "cuda 1"] * is_started, "given 0"]
    assert states == {0: 0, 1: 1}


def losses(compile):
    pyro.clear_param_store()
    torch.manual_seed(0)
    model = ONE_WEIGHT.model()
    svi = SVI(model, AutoMeanField(model), compile=compile)
    return svi.fit(*ONE_WEIGHT.data, num_steps=5, progress=False).losses, svi.route


def broken(*args, **kwargs):
    raise KeyError("not in this version")


@pytest.mark.parametrize("trace", [broken, lambda *args, **kwargs: broken, None])
def test_a_graph_runs_without_torchscript(monkeypatch, trace):
    monkeypatch.setattr(torch.jit, "trace", trace)
    assert losses("graph") == (pytest.approx(losses(False)[0], rel=1e-5), "graph")


def test_if_torch_hides_the_gradient_hooks_pyro_takes_the_step(monkeypatch):
    def hidden(_):
        raise AttributeError

    monkeypatch.setattr(torch.Tensor, "_post_accumulate_grad_hooks", property(hidden))
    with pytest.warns(PyrobnnWarning, match="gradient hook"):
        assert losses("graph") == losses(False)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_nccl_is_asked_for_only_where_torch_has_it(monkeypatch, has_nccl, backend):
    asked = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed, "init_process_group", lambda name, **_: asked.append(name))
    processes.Processes("data", ["data"])
    assert asked == [backend]
