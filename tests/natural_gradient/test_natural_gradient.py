import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrobnn
from pyrobnn import BNN, IVON, VOGN, NoisyKFAC, evaluation, likelihoods, models, priors
from tests.problems import TWO_WEIGHTS, assert_mean, assert_moments, regression_data, settled

METHODS = [IVON, VOGN, NoisyKFAC]
X, Y = TWO_WEIGHTS.data


def batch_of_two(stepper):
    rows = torch.randperm(3)[:2]
    stepper.step(X[rows], Y[rows])


def mean_and_precision(stepper):
    loc, rho = (stepper.guide.stored_parameter(f"{role}.weight") for role in ("loc", "rho"))
    return torch.cat([loc, (-2 * rho).exp()])


@pytest.mark.parametrize("kl_weight", [1.0, 0.5])
def test_ivon_finds_the_mean_field_optimum_in_batches(kl_weight):
    model = TWO_WEIGHTS.model(num_data=3)
    ivon = IVON(model, 0.05, curvature_rate=0.01, init_scale=0.5, kl_weight=kl_weight)
    precision = X.T @ X / kl_weight + torch.eye(2)
    expected = torch.cat([precision.inverse() @ X.T @ Y / kl_weight, precision.diagonal()])
    chain = settled(lambda: batch_of_two(ivon), lambda: mean_and_precision(ivon), 6000)
    # The term that keeps a precision positive raises it by about twice the rate.
    assert_mean(chain, expected, chained=True, slack=0.02 * expected.numpy())


def test_a_step_of_ivon_is_the_papers():
    model, rate, lr = TWO_WEIGHTS.model(), 0.2, 0.3
    ivon = IVON(model, lr, curvature_rate=rate, init_scale=0.5, max_step=None)
    ivon.guide(X, Y)
    mean, h, delta, momentum = model.net.module.weight[0].clone(), 4 / 3 - 1 / 3, 1 / 3, 0
    for step in (1, 2, 3):
        torch.manual_seed(step)
        variance = 1 / (3 * (h + delta))
        theta = mean + variance**0.5 * torch.randn(2)
        gradient = X.T @ (X @ theta - Y) / 3
        estimate = gradient * (theta - mean) / variance
        momentum = 0.9 * momentum + 0.1 * gradient
        h = h + rate * (estimate - h) + rate**2 * (h - estimate) ** 2 / (h + delta) / 2
        mean = mean - lr * (momentum / (1 - 0.9**step) + delta * mean) / (h + delta)
        torch.manual_seed(step)
        ivon.step(X, Y)
        torch.testing.assert_close(mean_and_precision(ivon), torch.stack([mean, 3 * (h + delta)]))


def test_vogn_finds_the_mean_and_the_precision_of_its_squared_gradients():
    vogn = VOGN(TWO_WEIGHTS.model(num_data=3), 0.01, curvature_rate=0.02, init_scale=0.5)
    precision, residuals = torch.ones(2), (Y - X @ TWO_WEIGHTS.mean).square()
    for _ in range(50):
        precision = 1 + X.square().T @ (residuals + X.square() @ (1 / precision))
    chain = settled(lambda: batch_of_two(vogn), lambda: mean_and_precision(vogn), 4000)
    expected = torch.cat([TWO_WEIGHTS.mean, precision])
    assert_mean(chain, expected, chained=True, slack=0.02 * expected.numpy())


def test_noisy_kfac_finds_the_mean_and_its_damped_precision():
    net, prior = nn.Linear(2, 1, bias=False), priors.Normal(2.0)
    model = BNN(net, prior, likelihoods.Gaussian(0.5), num_data=3)
    kfac = NoisyKFAC(model, 0.05, curvature_rate=0.003, refresh_every=1)
    a, s, damping = X.T @ X / 3, 4.0, (1 / (3 * 4)) ** 0.5
    balance = (a.diagonal().mean() / s).sqrt()
    precision = 3 * (a + balance * damping * torch.eye(2)) * (s + damping / balance)

    def read():
        layer = kfac.guide._parts[0].layer(kfac.guide.stored_parameter)
        return torch.cat([layer.weight, (layer.outputs.dense() * layer.inputs.dense()).inverse()])

    mean = (4 * X.T @ X + torch.eye(2) / 4).inverse() @ X.T @ Y * 4
    expected = torch.cat([mean, precision.flatten()])
    chain = settled(lambda: batch_of_two(kfac), read, 4000)
    assert_mean(chain, expected, chained=True, slack=0.01 * expected.numpy())


def test_noisy_kfac_correlates_outputs_as_their_noise_is():
    x, noise = torch.randn(5000, 2), torch.tensor([[1.0, 0.8], [0.8, 1.0]])
    net = pyrobnn.BayesianNet(nn.Linear(2, 2, bias=False), priors.Normal(10.0))

    def model(x, y):
        mean = net(x)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.MultivariateNormal(mean, noise), obs=y)

    kfac = NoisyKFAC(model)
    kfac.step(x, dist.MultivariateNormal(torch.zeros(2), noise).sample((5000,)))
    (draws,) = kfac.posterior().sample(1000).values()
    # With so many rows and so wide a prior, the damping is slight.
    covariance = torch.kron(noise, (x.T @ x / 5000).inverse().contiguous())
    assert_moments(5000**0.5 * (draws - draws.mean(0)).flatten(1), torch.zeros(4), covariance)


def test_the_empirical_fisher_of_one_batch_and_priors_that_differ_by_input():
    x, y = regression_data(6, 2)
    model = BNN(nn.Linear(2, 1), {"weight": priors.Normal(0.5)}, likelihoods.Gaussian(1.0))
    model.net.module.weight.data.fill_(1e-4)  # so that the first draw is all but the mean
    kfac = NoisyKFAC(model, fisher="empirical")
    kfac.step(x, y)
    units = torch.tensor([0.5, 0.5, 1.0])
    inputs = torch.cat([x, torch.ones(6, 1)], 1) * units
    a, s = inputs.T @ inputs / 6, (model.net.module(x)[:, 0] - y).square().mean()
    balance = (a.diagonal().mean() / s).sqrt()
    precision = 6 * (a + balance / 6**0.5 * torch.eye(3)) * (s + 1 / 6**0.5 / balance)
    spread = kfac.posterior().stddev
    found = torch.cat([spread["weight"][0], spread["bias"]])
    torch.testing.assert_close(
        found, units * precision.inverse().diagonal().sqrt(), atol=1e-4, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_defaults_fit_a_network_and_its_noise(method):
    x, y = regression_data(600, 2)
    stepper = method(BNN(models.MLP(2, 16, 1, activation=nn.Tanh)))
    stepper.fit(x[:400], y[:400], batch_size=100, num_steps=2500, progress=False)
    assert stepper.route == "native"
    assert evaluation.log_likelihood(stepper.posterior().predict(x[400:]), y[400:]) > 0.4


def mixed():
    """A convolution, running statistics, learned parameters, a hyperprior and a noise scale."""
    net = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 1))
    model = BNN(net, {"3.weight": priors.Hierarchical()}, only=["0.*", "3.*"], num_data=20)
    return model, (torch.randn(6, 1, 3), torch.randn(6))


def run(method, compile):
    torch.manual_seed(0)
    model, data = mixed()
    options = {"refresh_every": 2} if method is NoisyKFAC else {}
    stepper = method(model, lambda step: 0.1 / (1 + step), compile=compile, **options)
    losses = torch.tensor([stepper.step(*data) for _ in range(6)])
    assert stepper.route == ("native" if compile else "eager")
    assert (model.net.module[1].weight != 1).all()
    return losses, stepper.guide.state_dict(), model.state_dict()


@pytest.mark.usefixtures("no_compiler_needed")
@pytest.mark.parametrize("method", METHODS)
def test_a_recorded_step_equals_the_step_in_python(method):
    torch.testing.assert_close(run(method, True), run(method, False), atol=1e-4, rtol=1e-3)


@pytest.mark.native
@pytest.mark.parametrize("method", METHODS)
def test_native_code_equals_the_step_in_python(method):
    torch.testing.assert_close(run(method, True), run(method, False), atol=1e-4, rtol=1e-3)


@pytest.mark.usefixtures("no_compiler_needed")
@pytest.mark.parametrize("method", METHODS)
def test_a_failed_step_is_named_and_changes_nothing(method):
    model, (x, y) = mixed()
    stepper = method(model, compile=True)
    for _ in range(3):
        stepper.step(x, y)
    before = copy.deepcopy([stepper.guide.state_dict(), model.state_dict(), stepper.averages])
    with pytest.raises(ValueError, match="non-finite"):
        stepper.step(x / 0, y)
    with pytest.raises(pyrobnn.NonFiniteError, match="step 3, at site 'y'"):
        stepper.step(x, y * 1e30)
    after = [stepper.guide.state_dict(), model.state_dict(), stepper.averages]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_what_a_method_cannot_serve_is_named():
    with pytest.raises(ValueError, match=r"Gaussian prior with independent entries at 'weight'"):
        NoisyKFAC(BNN(nn.Linear(2, 1), priors.Laplace())).step(X, Y)
    with pytest.raises(ValueError, match="found no dense or convolutional layer"):
        NoisyKFAC(lambda: pyro.sample("z", dist.Normal(0.0, 1.0))).step()
    with pytest.raises(ValueError, match="momentum must be below 1"):
        IVON(TWO_WEIGHTS.model(), momentum=1)
    with pytest.raises(ValueError, match=r"linear_warmup\(steps, start=0.01\)"):
        IVON(TWO_WEIGHTS.model(), kl_weight=pyrobnn.linear_warmup(5))


def test_layers_whose_rows_are_not_the_observations_are_named():
    f = pyrobnn.BayesianNet(nn.Linear(2, 1))

    def grouped(y):
        means = f(X)[torch.arange(6) % 3, 0]
        with pyro.plate("data", 6):
            pyro.sample("y", dist.Normal(means, 1.0), obs=y)

    with pytest.raises(ValueError, match="it has 3 rows for 6"):
        VOGN(grouped).step(torch.zeros(6))

    class TimeFirst(nn.Linear):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).mean(0)

    kfac = NoisyKFAC(BNN(TimeFirst(2, 1), num_data=9), refresh_every=1)
    with pytest.warns(pyrobnn.PyrobnnWarning), pytest.raises(ValueError, match="with rows first"):
        kfac.step(torch.randn(3, 3, 2), Y)  # as many steps in time as rows


def test_vogn_reaches_a_sharp_posterior_in_a_thousand_steps():
    x = torch.randn(200, 3)
    y = x @ torch.tensor([1.0, -1.0, 0.5]) + 0.1 * torch.randn(200)
    vogn = VOGN(BNN(nn.Linear(3, 1, bias=False), priors.Normal(1.0), likelihoods.Gaussian(0.1)))
    vogn.fit(x, y, num_steps=1000, progress=False)
    precision = 100 * x.T @ x + torch.eye(3)
    spread, posterior = precision.diagonal().rsqrt(), vogn.posterior()
    assert ((posterior.mean["weight"] - 100 * y @ x @ precision.inverse()).abs() < 2 * spread).all()
    torch.testing.assert_close(posterior.stddev["weight"][0], spread, rtol=0.25, atol=0)
