"""How a network's output is read: its channels, a final squashing, and runs saved before that."""

import json
import shutil
import warnings
from pathlib import Path

import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyrobnn import BNN, PyrobnnWarning, evaluation, likelihoods
from tests import uncorrected_runs
from tests.layers.catalogue import Using
from tests.models.test_targets import log_likelihood, point
from tests.problems import sites_of
from tests.programs.helpers import reloaded

pytestmark = pytest.mark.programs


def gated(x, convolution, gate):
    return convolution(x) * gate(x.mean((2, 3))).sigmoid()[..., None, None]


def by_patch(x, head):
    return head(x.flatten(2).mT).transpose(1, 2).unflatten(2, x.shape[2:])


IMAGES = {
    "gated": lambda: Using(gated, nn.Conv2d(2, 3, 1), nn.Linear(2, 3)),
    "by patch": lambda: Using(by_patch, nn.Linear(2, 3)),
    "flattened": lambda: nn.Sequential(nn.Conv2d(2, 3, 1), nn.Flatten(2)),
}


@pytest.mark.parametrize("name", IMAGES)
@pytest.mark.parametrize("size", [(3, 3), (1, 3), (4, 5)])
@pytest.mark.filterwarnings("ignore:.*They are read first")
def test_channels_are_found_behind_gates_and_reshapes(name, size):
    net, x = IMAGES[name](), torch.randn(4, 2, *size)
    y = torch.randint(3, net(x)[:, 0].shape)
    found = log_likelihood(BNN(net, likelihood=likelihoods.Categorical()), x, y).sum()
    torch.testing.assert_close(found, -F.cross_entropy(net(x), y, reduction="sum").detach())
    assert sites_of(BNN(net), x)["likelihood.scale"]["value"].shape == (3,)


def test_an_image_from_a_dense_layer_is_a_guess():
    net = nn.Sequential(nn.Linear(2, 24), nn.Unflatten(1, (2, 3, 4)))
    with pytest.warns(PyrobnnWarning, match="read last"):
        BNN(net)(torch.randn(5, 2))


def test_a_likelihood_that_is_written_for_the_last_axis_keeps_it(tmp_path):
    net, x, scales = nn.Conv1d(3, 2, 1), torch.randn(4, 3, 5), torch.arange(1.0, 6)
    output, y = net(x).detach(), torch.randn(4, 2, 5)
    for likelihood, expected in (
        (lambda given: dist.Normal(given.cumsum(-1), 1.0), dist.Normal(output.cumsum(-1), 1.0)),
        (likelihoods.Gaussian(scales), dist.Normal(output, scales)),
    ):
        found = log_likelihood(BNN(net, likelihood=likelihood), x, y)
        torch.testing.assert_close(found, expected.log_prob(y).sum((1, 2)))
    model, labels = BNN(net, likelihood=likelihoods.Categorical()), torch.randint(5, (4, 2))
    with pytest.warns(PyrobnnWarning, match="as the targets or the saved run have them"):
        found = log_likelihood(model, x, labels)
    torch.testing.assert_close(found, dist.Categorical(logits=output).log_prob(labels).sum(1))
    loaded = reloaded(point(model), tmp_path, BNN(net, likelihood=likelihoods.Categorical()))
    torch.testing.assert_close(loaded.predict(x).probs, output.softmax(-1))


@pytest.mark.parametrize(
    ("ending", "likelihood"),
    [
        (lambda z: z.sigmoid()[:, 0], likelihoods.Bernoulli()),
        (lambda z: z.softmax(1)[:, 0], likelihoods.Bernoulli()),
        (lambda z: z.sigmoid().clamp(0.4, 0.6), likelihoods.Bernoulli()),
        (lambda z: z.sigmoid_(), likelihoods.Bernoulli()),
        (lambda z: torch.cat([z.sigmoid(), (2 * z).sigmoid()], 1), likelihoods.Bernoulli()),
        (lambda z: z.T.softmax(0).transpose(0, 1), likelihoods.Categorical()),
    ],
)
def test_probabilities_are_known_after_they_are_rearranged(ending, likelihood):
    net, x = nn.Sequential(nn.Linear(2, 3), Using(ending)), torch.randn(4, 2)
    with pytest.warns(PyrobnnWarning, match="ends in a (softmax|sigmoid)"):
        found = point(BNN(net, likelihood=likelihood)).predict(x).mean
    torch.testing.assert_close(found, net(x).detach())


@pytest.mark.parametrize("ending", [lambda z: z * z.sigmoid(), lambda z: z.sigmoid().mul_(9)])
def test_what_is_computed_from_probabilities_is_a_logit(ending):
    net, x = nn.Sequential(nn.Linear(2, 3), Using(ending)), torch.randn(4, 2)
    found = point(BNN(net, likelihood=likelihoods.Bernoulli())).predict(x).mean
    torch.testing.assert_close(found, net(x).sigmoid().detach())


def test_a_single_row_survives_a_bare_squeeze_and_a_mask_needs_no_channel():
    net, x = Using(lambda x, layer: layer(x).squeeze(), nn.Linear(2, 1)), torch.randn(1, 2)
    found = point(BNN(net, likelihood=likelihoods.Gaussian(1.0))).predict(x).mean
    torch.testing.assert_close(found, net(x).detach()[None])
    net, x, y = nn.Conv2d(2, 1, 1), torch.randn(3, 2, 4, 5), torch.randint(2, (3, 4, 5)).float()
    prediction = point(BNN(net, likelihood=likelihoods.Bernoulli())).predict(x)
    expected = F.binary_cross_entropy_with_logits(net(x)[:, 0], y, reduction="sum") / 3
    assert evaluation.scores(prediction, y)["log_likelihood"] == pytest.approx(-expected.item())


@pytest.mark.parametrize(
    "run",
    [
        lambda x, layer: layer(x.to(torch.bfloat16)),
        torch.autocast("cpu", torch.bfloat16)(lambda x, layer: layer(x)),
    ],
)
def test_a_network_that_narrows_its_own_numbers_runs_in_float32(run):
    net, x = Using(run, nn.Linear(2, 1).bfloat16()), torch.randn(4, 2).bfloat16().float()
    found = point(BNN(net, likelihood=likelihoods.Gaussian(1.0))).predict(x).mean
    torch.testing.assert_close(found, net.float().layers[0](x).detach()[:, 0])


@pytest.mark.parametrize("name", uncorrected_runs.PROBLEMS)
def test_a_run_that_was_saved_before_its_model_was_corrected_goes_on(name, tmp_path):
    folder = tmp_path / "runs"
    shutil.copytree(Path(__file__).parents[1] / "files" / "checkpoints-v1-as-is", folder)
    expected = json.loads((folder / "expected.json").read_text())[name]
    for steps in (3, 4):  # the second reads what this release has written
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = uncorrected_runs.fitted(name, folder, steps)
            draws = uncorrected_runs.sampled(name, folder, steps).get_samples()
        assert any("saved" in str(warning.message) for warning in caught)
        assert len(history.losses) == steps
        assert history.losses[:2] == expected["losses"]
        weights = draws["0.weight" if name == "sigmoid" else "weight"]
        assert len(weights) == steps
        assert weights[:2].flatten().tolist() == expected["draws"]
