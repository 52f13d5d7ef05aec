import copy
import gc

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, AutoGuideList
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, Posterior, likelihoods, priors
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT, TWO_WEIGHTS, assert_mean, averaged_fit, mlp, regression_data

ESTIMATORS = ["weights", "local", "flipout"]


def sgd(rate):
    # Adam normalises skewed gradients, which moves the centre of its wandering.
    return pyro.optim.SGD({"lr": rate})


def assert_fit(chains, mean, variance):
    assert_mean(chains[0], mean, chained=True)
    assert_mean(chains[1], variance, chained=True)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("batch_size", [3, 1])
def test_the_optimum_has_the_exact_mean_and_the_inverse_diagonal_precision(
    estimator, temperature, batch_size
):
    model, (x, y) = TWO_WEIGHTS.model(num_data=3), TWO_WEIGHTS.data
    guide = AutoMeanField(model, estimator, init_scale=0.3)
    svi = SVI(model, guide, sgd(0.03), ELBO(temperature=temperature))

    def step(svi):
        batch = torch.randperm(3)[:batch_size]
        svi.step(x[batch], y[batch])

    assert_fit(averaged_fit(svi, guide, step, steps=3000), [7 / 8, 3 / 8], temperature / 3)


@pytest.mark.parametrize(
    ("loss", "mean", "variance"),
    [
        (lambda: ELBO(kl_weight=0.5), 22 / 29, 1 / 29),
        (lambda: ELBO(temperature=0.5), 11 / 15, 1 / 30),
    ],
    ids=["kl_weight", "temperature"],
)
def test_kl_weight_and_temperature_have_different_targets(loss, mean, variance):
    model = ONE_WEIGHT.model()
    guide = AutoMeanField(model, init_scale=0.2)
    svi = SVI(model, guide, sgd(0.02), loss())
    assert_fit(
        averaged_fit(svi, guide, lambda svi: svi.step(*ONE_WEIGHT.data), steps=4000), mean, variance
    )


def test_batches_of_one_row_find_the_posterior_of_all_three():
    model, (x, y) = ONE_WEIGHT.model(num_data=3), ONE_WEIGHT.data
    guide = AutoMeanField(model, init_scale=0.2)

    def step(svi):
        row = torch.randint(3, (1,))
        svi.step(x[row], y[row])

    assert_fit(averaged_fit(SVI(model, guide, sgd(0.01)), guide, step, steps=4000), 11 / 15, 1 / 15)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("loss", [ELBO, Trace_ELBO, TraceMeanField_ELBO])
def test_stock_svi_has_no_gradient_on_average_at_the_optimum(estimator, loss):
    model = TWO_WEIGHTS.model()
    guide = AutoMeanField(
        model, estimator, init_scale=3**-0.5, init_loc_fn=lambda site: TWO_WEIGHTS.mean[None]
    )
    svi, moves, losses = pyro.infer.SVI(model, guide, sgd(1.0), loss()), [], []
    guide(*TWO_WEIGHTS.data)
    optimum = copy.deepcopy(guide.state_dict())
    for _ in range(300):
        losses.append(svi.step(*TWO_WEIGHTS.data))
        moves.append(
            torch.cat([value - optimum[name] for name, value in guide.state_dict().items()])
        )
        guide.load_state_dict(optimum)
    assert torch.stack(moves).std(0).min() > 0.1
    assert_mean(torch.stack(moves), 0.0)
    assert_mean(torch.tensor(losses), 4.667928)


def sine_error(seed, likelihood):
    torch.manual_seed(seed)
    x = torch.rand(100, 1) * 4 - 2
    y = (3 * x).sin() + 0.1 * torch.randn(100, 1)
    model = BNN(mlp(1, 32, 1), priors.Normal(1.0), likelihood)
    guide = AutoMeanField(model)
    SVI(model, guide, pyro.optim.Adam({"lr": 0.01})).fit(x, y, num_steps=600, progress=False)
    return pyrobnn.evaluation.rmse(guide.posterior().predict(x), y)


@pytest.mark.parametrize("seed", range(5))
def test_the_default_guide_fits_a_sine_of_known_noise(seed):
    assert sine_error(seed, likelihoods.Gaussian(0.1)) < 0.25


def test_the_default_guide_does_not_explain_a_sine_as_noise():
    # While the noise is being inferred, a slow seed needs more than these 600 steps to reach 0.25.
    errors = torch.tensor([sine_error(seed, likelihoods.Gaussian()) for seed in range(5)])
    assert errors.median() < 0.25
    assert errors.max() < 0.7 / 2  # a constant gives 0.7


@pytest.mark.parametrize("loss", [ELBO, Trace_ELBO, TraceMeanField_ELBO])
def test_a_lone_positive_site_keeps_its_jacobian(loss):
    def model():
        pyro.sample("s", dist.LogNormal(2.0, 1.0))

    guide = AutoMeanField(model, init_scale=0.5)
    chains = averaged_fit(SVI(model, guide, sgd(0.05), loss()), guide, SVI.step, "s", 1500)
    assert_mean(chains[0], 2.0, chained=True, slack=1e-4)
    assert_mean(chains[1], 1.0, chained=True, slack=1e-4)


def test_a_bounded_site_recovers_a_logit_normal_prior():
    def model():
        squash = dist.transforms.SigmoidTransform()
        pyro.sample("p", dist.TransformedDistribution(dist.Normal(1.0, 0.5), squash))

    guide = AutoMeanField(model, init_scale=0.5)
    assert_fit(averaged_fit(SVI(model, guide, sgd(0.02)), guide, SVI.step, "p"), 1.0, 0.25)


def test_subsampled_local_sites_each_reach_their_own_posterior():
    y = torch.tensor([-2.0, 0.0, 1.0, 4.0])

    def model():
        with pyro.plate("rows", 4, subsample_size=2) as index:
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y[index])

    guide = AutoMeanField(model, init_scale=0.5)
    assert_fit(averaged_fit(SVI(model, guide, sgd(0.04)), guide, SVI.step, "z", 3000), y / 2, 0.5)


def test_a_pyro_module_gets_the_guide_too():
    class Line(PyroModule):
        def __init__(self):
            super().__init__()
            self.linear = PyroModule[nn.Linear](1, 1, bias=False)
            self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))

        def forward(self, x, y=None):
            mean = self.linear(x).squeeze(-1)
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    model, data = Line(), [tensor.double().numpy() for tensor in ONE_WEIGHT.data]
    guide = AutoMeanField(model, init_scale=0.2)
    chains = averaged_fit(
        SVI(model, guide, sgd(0.02)), guide, lambda svi: svi.step(*data), "linear.weight"
    )
    assert_fit(chains, 11 / 15, 1 / 15)
    with pytest.warns(pyrobnn.PyrobnnWarning, match="cannot reach w:"):
        AutoMeanField(lambda: pyro.sample("w", dist.Normal(0.0, 1.0)), "local")()


def test_the_guide_starts_at_the_network_so_a_trained_one_keeps_its_accuracy():
    net, x = mlp(20, 200, 10, activation=nn.ReLU), torch.randn(200, 20)
    labels = torch.randint(10, (200,))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), labels).backward()
        optimizer.step()
    guide = AutoMeanField(BNN(net, likelihood=likelihoods.Categorical()))
    posterior = guide.posterior(x, labels)
    torch.testing.assert_close(posterior.mean, dict(net.state_dict()))
    assert pyrobnn.evaluation.accuracy(posterior.predict(x, num_samples=20), labels) == 1


def train(seed, width=4, steps=5):
    torch.manual_seed(seed)
    model = BNN(mlp(3, width, 1), only=["2.*"])
    guide = AutoMeanField(model)
    svi, data = (
        pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), ELBO()),
        regression_data(),
    )
    for _ in range(steps):
        svi.step(*data)
    return model, guide


def state(parts):
    return copy.deepcopy([part.state_dict() for part in parts])


def test_a_second_model_neither_inherits_nor_disturbs_the_first():
    first = train(1)
    before = state(first)
    second = state(train(2))
    torch.testing.assert_close(state(first), before, atol=0, rtol=0)
    pyro.clear_param_store()
    torch.testing.assert_close(state(train(2)), second, atol=0, rtol=0)


def test_a_copied_model_has_parameters_of_its_own():
    model, _ = train(1)
    twin, before = copy.deepcopy(model), state([model])
    SVI(twin, AutoMeanField(twin)).step(*regression_data())
    torch.testing.assert_close(state([model]), before, atol=0, rtol=0)
    assert not twin.net.module[0].weight.equal(model.net.module[0].weight)


def test_the_param_store_lets_go_of_discarded_guides():
    for seed in range(4):
        train(seed, steps=1)
        gc.collect()
    assert len(pyro.get_param_store()) == 8


def test_a_state_dict_loads_into_a_guide_that_has_not_run():
    model, guide = train(1)
    fresh = AutoMeanField(model)
    fresh.load_state_dict(guide.state_dict())
    torch.testing.assert_close(fresh.posterior(*regression_data()).stddev, guide.posterior().stddev)


def test_it_combines_with_stock_guides_in_a_list():
    model, (x, y) = BNN(mlp(3, 4, 1)), regression_data()
    guide = AutoGuideList(model)
    guide.append(AutoMeanField(poutine.block(model, hide=["likelihood.scale"]), "local"))
    guide.append(AutoDelta(poutine.block(model, expose=["likelihood.scale"])))
    SVI(model, guide).fit(x, y, num_steps=120, progress=False)
    posterior = guide[0].posterior()
    torch.testing.assert_close(posterior.mean, guide.median())
    assert posterior.stddev["likelihood.scale"] == 0
    theirs = Predictive(model, guide=guide, num_samples=400, parallel=True)(x[:3])["y"]
    assert_mean(theirs, Posterior.from_guide(model, guide).predict(x[:3], num_samples=40_000).mean)


def test_quantiles_are_those_of_the_draws():
    _, guide = train(1)
    quantiles, draws = guide.quantiles([0.1]), guide.posterior().sample(4000)
    for name, values in draws.items():
        assert_mean((values < quantiles[name]).float(), 0.1)


def test_sites_that_it_cannot_follow_are_refused():
    def discrete():
        pyro.sample("k", dist.Poisson(1.0))

    def dependent():
        pyro.sample("u", dist.Uniform(0.0, pyro.sample("top", dist.Exponential(1.0))))

    def local(x):
        with pyro.plate("data", 10, subsample=x):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pytest.raises(ValueError, match="'k' is discrete"):
        AutoMeanField(discrete)()
    with pytest.raises(ValueError, match="support of 'u' depends"):
        AutoMeanField(dependent)()
    with pytest.raises(ValueError, match="create_plates"):
        AutoMeanField(local)(torch.zeros(2))
    with pytest.raises(ValueError, match="has not been fitted"):
        AutoMeanField(discrete).posterior()
    with pytest.raises(ValueError, match="estimator must be one of"):
        AutoMeanField(discrete, "lrt")
