import math

import pyro.distributions as dist
import pytest
import torch
from scipy import optimize
from sklearn.linear_model import BayesianRidge
from torch import nn

import pyrobnn
from pyrobnn import BNN, Laplace, likelihoods, priors
from pyrobnn.selection import learn_prior
from tests.laplace.brute_force import gaussian_evidence
from tests.problems import mlp, regression_data, sites_of

QUIET = {"progress": False}
SETTLE = {"num_steps": 400, "learning_rate": 0.05, **QUIET}


def linear_data(rows=40, features=12):
    x = torch.randn(rows, features).double()
    return x, x @ (0.4 * torch.randn(features).double()) + 0.7 * torch.randn(rows)


def line(features=12):
    return nn.Linear(features, 1, bias=False).double()


@pytest.mark.parametrize("curvature", ["kfac", "full"])
@pytest.mark.parametrize("noise", [{}, {"precision": dist.Gamma(1.0, 1.0)}])
def test_the_precision_and_the_noise_are_those_of_bayesian_ridge(curvature, noise):
    x, y = linear_data()
    flat = dict.fromkeys(("alpha_1", "alpha_2", "lambda_1", "lambda_2"), 0.0)
    ridge = BayesianRidge(fit_intercept=False, tol=1e-9, **flat).fit(x.numpy(), y.numpy())
    model = BNN(line(), likelihood=likelihoods.Gaussian(**noise))
    found = learn_prior(model, x, y, curvature=curvature, **SETTLE)
    assert found.precisions["weight"] == pytest.approx(ridge.lambda_, rel=5e-3)
    assert float(found.noise) == pytest.approx(ridge.alpha_**-0.5, rel=5e-3)
    exact = gaussian_evidence(x, y, ridge.lambda_, ridge.alpha_**-0.5)
    assert found.log_evidence == max(found.history) == pytest.approx(float(exact), abs=1e-3)
    variance = found.posterior.output_moments(x)[1].flatten() + found.noise**2
    assert variance.sqrt().tolist() == pytest.approx(
        ridge.predict(x.numpy(), return_std=True)[1], rel=5e-3
    )
    assert float(found.posterior.predict(x).aleatoric[0]) == pytest.approx(float(found.noise**2))


def test_minibatches_in_a_recorded_graph_follow_the_changing_prior(no_compiler_needed):
    class Groups(nn.Module):
        def __init__(self):
            super().__init__()
            self.strong, self.weak = line(6), line(6)

        def forward(self, x):
            return self.strong(x[:, :6]) + self.weak(x[:, 6:])

    x = torch.randn(80, 12).double()
    y = x @ torch.tensor([1.0, 0.1]).double().repeat_interleave(6) + 0.5 * torch.randn(80)

    def loss(logs):
        return -float(gaussian_evidence(x, y, torch.tensor(logs).exp().repeat_interleave(6), 0.5))

    best = optimize.minimize(loss, [0, 0], method="Nelder-Mead")
    model = BNN(Groups(), likelihood=likelihoods.Gaussian(0.5))
    found = learn_prior(model, x, y, curvature="full", batch_size=40, compile=True, **SETTLE)
    assert [math.log(v) for v in found.precisions.values()] == pytest.approx(best.x, abs=0.1)
    assert (found.log_evidence, found.noise) == (pytest.approx(-best.fun, abs=0.03), None)


@pytest.mark.parametrize("information", ["ggn", "empirical"])
@pytest.mark.parametrize("curvature", ["kfac", "diagonal", "full"])
def test_after_training_the_result_is_a_maximum_of_the_laplace_evidence(curvature, information):
    (x, y), net = (part.double() for part in regression_data(60)), mlp(3, 3, 1).double()
    kind = {"curvature": curvature, "information": information}
    found = learn_prior(BNN(net), x, y, num_steps=0, **kind, **QUIET)
    torch.testing.assert_close(found.model.net.module.state_dict(), net.state_dict())

    def evidence(noise=1.0, first=1.0):
        prior = found.prior | {"0.weight": priors.Normal(first * found.prior["0.weight"].scale)}
        model = BNN(net, prior, likelihoods.Gaussian(noise * found.noise))
        return Laplace(model, **kind).fit(x, y, num_steps=0, **QUIET).log_evidence

    assert evidence() == pytest.approx(found.log_evidence, abs=1e-6)
    moved = [evidence(**{name: factor}) for name in ("noise", "first") for factor in (0.95, 1.05)]
    assert max(moved) < found.log_evidence


def test_each_output_gets_its_own_noise():
    x = torch.randn(400, 2)
    y = x + torch.tensor([0.1, 1.0]) * torch.randn(400, 2)
    found = learn_prior(BNN(nn.Linear(2, 2)), x, y, **SETTLE)
    assert found.noise.tolist() == pytest.approx([0.1, 1.0], rel=4 / 800**0.5)


def test_a_prior_keeps_its_centre():
    (x, y), net = linear_data(), line()
    model = BNN(net, priors.Pretrained(), likelihoods.Gaussian(0.7))
    found = learn_prior(model, x, y, **SETTLE)
    shifted, precision = y - net(x)[:, 0].detach(), found.precisions["weight"]
    exact = [float(gaussian_evidence(x, shifted, precision * f, 0.7)) for f in (1, 0.9, 1.1)]
    assert found.log_evidence == pytest.approx(exact[0], abs=1e-3)
    assert exact[0] == max(exact)
    again = Laplace(found.model).fit(x, y, num_steps=0, **QUIET)
    assert again.log_evidence == pytest.approx(found.log_evidence, abs=1e-5)


def test_the_result_serves_other_methods_and_files_and_the_model_is_left_alone(tmp_path):
    def build():
        layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        return BNN(layers, only=["0.*", "3.*"])

    model, (x, y) = build(), regression_data(40)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    found = learn_prior(model, x, y, num_steps=30, num_updates=3, subset="last_layer", **QUIET)
    torch.testing.assert_close(model.state_dict(), before)
    assert (list(found.precisions), len(found.history)) == (["3.weight", "3.bias"], 3)
    found.posterior.save(tmp_path / "p")
    mean = pyrobnn.load(tmp_path / "p", build()).output_moments(x)[0]
    torch.testing.assert_close(found.model.net.module.eval()(x), mean)
    scale = sites_of(found.model, x)["3.bias"]["fn"].base_dist.scale
    assert float(scale) == pytest.approx(found.precisions["3.bias"] ** -0.5)


def test_misuse_is_named():
    with pytest.raises(TypeError, match=r"needs a pyrobnn\.BNN"):
        learn_prior(mlp(3, 1), *regression_data())
    with pytest.raises(ValueError, match="has StudentT"):
        learn_prior(BNN(mlp(3, 1), priors.StudentT()), *regression_data())


def test_after_training_each_output_gets_its_own_error_bar():
    x, net = torch.randn(60, 5).double(), nn.Linear(5, 2, bias=False).double()
    y = x[:, :2] + torch.tensor([0.02, 1.0]) * torch.randn(60, 2)
    net.weight.data = torch.linalg.lstsq(x, y).solution.T
    found = learn_prior(BNN(net), x, y, num_steps=0, num_updates=3, curvature="full", **QUIET)
    precision = x.T @ x / found.noise[:, None, None] ** 2 + found.precisions["weight"] * torch.eye(
        5
    )
    torch.testing.assert_close(
        found.posterior.stddev["weight"] ** 2, precision.inverse().diagonal(0, 1, 2)
    )
