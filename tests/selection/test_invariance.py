import math

import pytest
import torch
from torch import nn

import pyrobnn
from pyrobnn import BNN, Laplace, evaluation, likelihoods, priors
from pyrobnn.likelihoods import Invariant
from pyrobnn.selection import learn_prior
from pyrobnn.selection.surface import Surface
from tests.laplace.brute_force import gaussian_evidence
from tests.problems import assert_mean, mlp

QUIET = {"progress": False}


@pytest.fixture
def slopes(monkeypatch):
    """The evidence and its gradient in the ranges, with the prior left as it is."""
    found, slope = [], Surface.slope
    best = Surface.best
    monkeypatch.setattr(Surface, "best", lambda self, limit: best(self, 0.0))
    monkeypatch.setattr(Surface, "slope", lambda *a: found.append(slope(*a)) or found[-1])

    def measure(model, x, y, **options):
        result = learn_prior(model, x, y, num_steps=0, num_updates=1, **options, **QUIET)
        return result.log_evidence, found[-1]

    return measure


@pytest.mark.parametrize("curvature", ["kfac", "full"])
def test_rotating_the_inputs_of_a_line_shrinks_them_by_a_sinc(curvature, slopes):
    x, y = torch.randn(30, 2).double(), torch.randn(30).double()
    angle = torch.tensor(1.25, dtype=torch.float64, requires_grad=True)
    shrunk = x * angle.sin() / angle
    exact = gaussian_evidence(shrunk, y, 1.0, 1.0)
    net = nn.Linear(2, 1, bias=False).double()
    net.weight.data = torch.linalg.solve(shrunk.T @ shrunk + torch.eye(2), shrunk.T @ y)[
        None
    ].detach()
    likelihood = Invariant(likelihoods.Gaussian(1.0), {"rotation": 1.25}, num_views=256)
    evidence, slope = slopes(BNN(net, priors.Normal(1.0), likelihood), x, y, curvature=curvature)
    assert evidence == pytest.approx(exact.item(), abs=1e-4)
    assert slope.item() == pytest.approx(torch.autograd.grad(exact, angle)[0].item(), abs=1e-4)


@pytest.mark.parametrize("information", ["ggn", "empirical"])
@pytest.mark.parametrize("curvature", ["diagonal", "full"])
def test_the_gradient_in_the_ranges_is_that_of_the_evidence(curvature, information, slopes):
    layers = [nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)]
    model = BNN(
        nn.Sequential(*layers), likelihood=Invariant(likelihoods.Categorical(), num_views=4)
    )
    model, x, y = model.double(), torch.rand(6, 1, 4, 5).double(), torch.arange(6) % 3
    kind = {"curvature": curvature, "information": information}
    slope, direction = slopes(model, x, y, **kind)[1], 1e-7 * torch.randn(6).double()
    ends = []
    for step in (direction, -2 * direction):
        model.likelihood.half_widths += step
        ends.append(Laplace(model, **kind).fit(x, y, num_steps=0, **QUIET).log_evidence)
    assert (ends[0] - ends[1]) / 2 == pytest.approx(float(slope @ direction), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("by_radius", "bounds"), [(True, (0.6, 3.2)), (False, (0.0, 0.6))])
def test_a_range_doubles_only_where_the_labels_ignore_rotation(by_radius, bounds):
    x = torch.randn(200, 2)
    y = (x.norm(dim=1) > 1.2 if by_radius else x.prod(1) > 0).long()
    likelihood = Invariant(likelihoods.Bernoulli(), {"rotation": 0.3}, num_views=6)
    model = BNN(mlp(2, 16, 1, activation=nn.ReLU), likelihood=likelihood)
    found = learn_prior(model, x, y, num_steps=400, learning_rate=0.05, **QUIET)
    assert bounds[0] < found.ranges["rotation"] < bounds[1]
    assert evaluation.accuracy(found.posterior.predict(x, num_samples=50), y) > 0.9


def test_views_of_an_oblong_image_are_rigid():
    images = torch.rand(2, 3, 5, 8).double()
    for name, shift, amount in [
        ("rotation", "rotation", math.degrees(0.4)),
        ("translation_x", "translation", -0.4 * 4),
    ]:
        likelihood = Invariant(likelihoods.Categorical(), {name: 0.8}, num_views=2).double().eval()
        views = likelihood.inputs(images)[0].unflatten(0, (2, 2))
        expected = evaluation.shifted(images, shift, amount)
        torch.testing.assert_close(views[:, likelihood.fixed_levels.argmax()], expected)


def test_training_views_are_uniform_and_each_row_has_its_own():
    likelihood = Invariant(likelihoods.Categorical(), {"translation_y": 3.0}, num_views=2)
    moves = likelihood.inputs(torch.zeros(4000, 2))[0][::2, 1]
    assert_mean(moves, 0.0)
    assert_mean(moves**2, 3.0)


def test_ranges_are_saved_with_the_posterior(tmp_path):
    def build(angle):
        return BNN(mlp(2, 3, 1), likelihood=Invariant(likelihoods.Gaussian(), {"rotation": angle}))

    x, y = torch.randn(9, 2), torch.randn(9)
    posterior = Laplace(build(2.0)).fit(x, y, num_steps=3, **QUIET)
    posterior.save(tmp_path / "p")
    loaded = pyrobnn.load(tmp_path / "p", build(0.1))
    assert loaded.predict(x, seed=0).mean.equal(posterior.predict(x, seed=0).mean)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="radians"):
        Invariant(likelihoods.Categorical(), {"rotation": 90})
    with pytest.raises(ValueError, match="keys of"):
        Invariant(likelihoods.Categorical(), {"zoom": 1})
    with pytest.raises(ValueError, match="flatten the images itself"):
        BNN(mlp(9, 2), likelihood=Invariant(likelihoods.Categorical()))(torch.zeros(3, 9))
