"""Guides under an optimiser of torch's that was built before they had run."""

import copy

import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.testing import assert_close

from pyrobnn import BNN, ELBO, PyrobnnWarning, guides
from tests.guides.catalogue import GUIDES, data, network, prior, program
from tests.problems import ONE_WEIGHT, assert_mean, settled

pytestmark = pytest.mark.slow


def trained(model, guide, batch, is_early, steps=3, **autocast):
    modules = nn.ModuleList([m for m in (model, guide) if isinstance(m, nn.Module)])
    optimiser = torch.optim.Adam(modules.parameters(), 0.01) if is_early else None
    torch.manual_seed(0)
    guide(*batch)
    optimiser, elbo = optimiser or torch.optim.Adam(modules.parameters(), 0.01), ELBO()
    for _ in range(steps):
        optimiser.zero_grad()
        with torch.autocast("cpu", **{"enabled": False, **autocast}):
            loss = elbo.differentiable_loss(model, guide, *batch)
        loss.backward()
        optimiser.step()
    return loss.detach(), modules.state_dict()


@pytest.mark.parametrize("name", GUIDES)
def test_an_early_optimiser_trains_what_a_late_one_trains_also_in_mixed_precision(name):
    batch, model = data(), BNN(network(name), prior(name))

    def run(is_early, **options):
        return trained(own := copy.deepcopy(model), GUIDES[name](own), batch, is_early, **options)

    late, early, mixed = run(False), run(True), run(True, enabled=True)
    assert_close(early, late)
    assert mixed[0].dtype == torch.float32
    assert_close(mixed[0], late[0], rtol=0.1, atol=0)
    assert all(value.isfinite().all() for value in mixed[1].values())


def test_a_hand_written_program_too():
    batch, model = data(), program("mean-field")
    assert_close(*(trained(model, guides.AutoMeanField(model), batch, early) for early in (0, 1)))


def test_pyros_own_guides_get_a_warning():
    batch, model = data(), BNN(network("mean-field"))
    guide = AutoNormal(model)
    optimiser = torch.optim.Adam(nn.ModuleList([model, guide]).parameters())
    with pytest.warns(PyrobnnWarning, match="will not train them"):
        ELBO().differentiable_loss(model, guide, *batch).backward()
    assert all(p.grad is None for p in optimiser.param_groups[0]["params"])


def test_the_loop_finds_the_exact_posterior():
    model = ONE_WEIGHT.model()
    guide = guides.AutoMeanField(model, init_scale=0.2)
    loss = ELBO()(model, guide)
    parameters = list(loss.parameters())  # as for clipping gradients
    optimiser = torch.optim.Adam(parameters, 0.01)

    def step():
        optimiser.zero_grad()
        loss(*ONE_WEIGHT.data).backward()
        optimiser.step()

    chain = settled(step, lambda: torch.cat([p.flatten() for p in guide.parameters()]))
    assert_mean(chain[..., 0], 11 / 15, chained=True)
    assert_mean((2 * chain[..., 1]).exp(), 1 / 15, chained=True)
    assert [*map(id, parameters)] == [*map(id, loss.parameters())]


@pytest.mark.parametrize("name", ["mean-field", "matrix", "global inducing", "mixture"])
@pytest.mark.parametrize("loads_first", [False, True])
def test_a_state_dict_goes_into_a_guide_that_has_not_run(name, loads_first):
    batch, model = data(), BNN(network(name))
    old, new = GUIDES[name](model), GUIDES[name](model)
    assert not new.state_dict()
    trained(model, old, batch, True)
    if loads_first:
        new.load_state_dict(old.state_dict())
    optimiser = torch.optim.Adam(new.parameters())
    new.load_state_dict(old.state_dict())
    found, wanted = (guide.posterior(num_samples=4) for guide in (new, old))
    assert [*map(id, optimiser.param_groups[0]["params"])] == [*map(id, new.parameters())]
    assert_close(new.state_dict(), old.state_dict())
    if name in ("mean-field", "matrix"):  # the others store random draws
        assert_close(found.stddev, wanted.stddev)


def test_a_first_call_in_inference_mode_leaves_the_guide_trainable():
    batch, model = data(), BNN(network("matrix"))
    guide = guides.AutoMatrixNormal(model)
    with torch.inference_mode():
        before = ELBO().loss(model, guide, *(part.clone() for part in batch))
    assert trained(model, guide, batch, True, 60)[0] < before
