import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.overrides import TorchFunctionMode

import pyrobnn
from pyrobnn import BNN, SVI, BayesianNet, Posterior, likelihoods
from pyrobnn.guides import AutoMeanField
from tests.problems import ONE_WEIGHT, assert_mean, assert_moments, mlp, regression_data

X, Y = ONE_WEIGHT.data


def mixed_supports(y=None):
    a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    s = pyro.sample("s", dist.Exponential(1.0))
    p = pyro.sample("p", dist.Dirichlet(torch.ones(3)))
    u = pyro.sample("u", dist.Uniform(-1.0, 3.0))
    pyro.sample("y", dist.Normal(a.sum(-1) + p[..., 0] + u, s), obs=y)


def flat(draws):
    return torch.cat([draws[name].reshape(len(draws["s"]), -1) for name in "aspu"], 1)


@pytest.mark.parametrize(
    "kind",
    [
        AutoMeanField,
        autoguide.AutoNormal,
        autoguide.AutoDiagonalNormal,
        autoguide.AutoLowRankMultivariateNormal,
        autoguide.AutoMultivariateNormal,
        autoguide.AutoDelta,
        autoguide.AutoNormalMessenger,
    ],
)
def test_a_posterior_has_its_guides_distribution_also_after_loading(kind, tmp_path):
    guide, y = kind(mixed_supports), torch.tensor(1.0)
    SVI(mixed_supports, guide, pyro.optim.Adam({"lr": 0.05})).fit(y, num_steps=40, progress=False)
    Posterior.from_guide(mixed_supports, guide, num_samples=500).save(tmp_path / "p")
    posterior = pyrobnn.load(tmp_path / "p", mixed_supports)
    with torch.no_grad():
        theirs = flat(
            {
                name: torch.stack([d[name] for d in draws])
                for draws in [[guide(y) for _ in range(500)]]
                for name in "aspu"
            }
        )
    ours = flat(posterior.sample(500))
    products = [torch.cat([v, (v[:, :, None] * v[:, None]).flatten(1)], 1) for v in (ours, theirs)]
    assert_mean(products[0] - products[1], 0.0, slack=1e-5)
    mean, sd = (
        flat({k: v[None] for k, v in m.items()})[0] for m in (posterior.mean, posterior.stddev)
    )
    assert_mean(ours, mean, slack=1e-5)
    assert_mean((ours - mean) ** 2, sd**2)


def test_a_hand_written_guide_and_a_stock_kernel_give_the_exact_prediction():
    model = ONE_WEIGHT.model()
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model), 300, 100, disable_progbar=True)
    mcmc.run(X, Y)
    for posterior in (
        Posterior.from_guide(model, ONE_WEIGHT.exact_guide),
        Posterior.from_mcmc(mcmc),
    ):
        assert_moments(posterior.predict([[2.0]]).means[None], [22 / 15], [[4 / 15]], chained=True)
    assert posterior.diagnose(X, Y)["Divergences"].value == 0


def test_samples_may_be_numpy_or_padded_by_predictive():
    model, (x, _) = BNN(mlp(3, 4, 1)), regression_data()
    draws = Predictive(model, num_samples=6)(x)
    assert draws["0.weight"].shape == (6, 1, 4, 3)
    expected = Predictive(model, {k: v for k, v in draws.items() if k != "y"}).get_vectorized_trace(
        x
    )
    posterior = Posterior.from_samples(model, {k: v.double().numpy() for k, v in draws.items()})
    torch.testing.assert_close(posterior.predict(x).means, expected.nodes["y"]["fn"].loc)


@pytest.mark.parametrize("stored", [True, False])
def test_chunk_size_does_not_change_the_result(stored):
    model, (x, y) = BNN(mlp(3, 4, 2)), (torch.randn(7, 3), torch.randn(7, 2))
    posterior = AutoMeanField(model, init_scale=0.5).posterior(x, y)
    posterior = Posterior.from_samples(model, posterior.sample(10)) if stored else posterior
    whole, *others = (
        posterior.predict(x, num_samples=10, chunk_size=size, seed=0) for size in (None, 1, 3, 7)
    )
    for other in others:
        torch.testing.assert_close(other.means, whole.means)
        torch.testing.assert_close(other.log_prob(y), whole.log_prob(y))


class LargestStorage(TorchFunctionMode):
    nbytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.nbytes = max(self.nbytes, result.nbytes if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", [AutoMeanField, autoguide.AutoNormal])
def test_a_million_weights_are_never_drawn_all_at_once(kind):
    model = BNN(nn.Linear(1000, 1000, bias=False), likelihood=likelihoods.Gaussian(1.0))
    guide, x = kind(model), torch.randn(2, 1000)
    guide(x, x)
    posterior = Posterior.from_guide(model, guide)
    with LargestStorage() as largest:
        assert posterior.predict(x, num_samples=40, compile=False).num_samples == 40
    assert largest.nbytes <= 2**24
    with pytest.raises(ValueError, match="weights=False"):
        posterior.to_arviz(x, x)


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
        self.gain = nn.Parameter(torch.ones(()))
        self.noise = PyroParam(torch.ones(()), dist.constraints.positive)
        self.head = PyroSample(dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    def forward(self, x, y=None):
        mean = self.gain * self.body(x) @ self.head
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def function_model():
    body, f = (
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)),
        BayesianNet(mlp(3, 2, 1), only="2.*"),
    )

    def model(x, y):
        noise = pyro.param("noise", torch.ones(()), dist.constraints.positive)
        mean = f(pyro.module("body", body)(x))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean.squeeze(-1), noise), obs=y)

    return model


def partly_bayesian():
    return BNN(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), only="1.*")


@pytest.mark.parametrize("kind", [AutoMeanField, autoguide.AutoNormal])
@pytest.mark.parametrize("build", [Module, function_model, partly_bayesian])
def test_a_posterior_is_a_snapshot_that_loads_into_a_fresh_model(build, kind, tmp_path):
    model, (x, y) = build(), regression_data()
    guide = kind(model)
    svi = SVI(model, guide)
    svi.fit(x, y, num_steps=5, progress=False)
    posterior = Posterior.from_guide(model, guide)
    expected = posterior.predict(x, num_samples=4, seed=0).log_prob(y)
    svi.fit(x + 1, y, num_steps=5, progress=False)
    assert (
        not Posterior.from_guide(model, guide)
        .predict(x, num_samples=4, seed=0)
        .log_prob(y)
        .allclose(expected)
    )
    assert posterior.predict(x, num_samples=4, seed=0).log_prob(y).equal(expected)
    posterior.save(tmp_path / "p")
    pyro.clear_param_store()
    loaded = pyrobnn.load(tmp_path / "p", build())
    assert loaded.predict(x, num_samples=4, seed=0).log_prob(y).equal(expected)
    assert not pyro.get_param_store()


def two_targets(x, y=None, z=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    pyro.factor("penalty", -w.abs())
    mean = pyro.deterministic("mean", w * x)
    with pyro.plate("data", len(x)):
        y = pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
        pyro.sample("z", dist.Normal(2 * y, 0.5), obs=z)


def test_any_site_can_be_predicted_and_earlier_targets_are_sampled():
    x = torch.tensor([3.0])
    posterior = Posterior.from_samples(two_targets, {"w": torch.ones(1000)}, x, x, x)
    with pytest.raises(ValueError, match=r"one of \['mean', 'y', 'z'\]"):
        posterior.predict(x)
    assert posterior.predict(x, site="mean").mean.item() == 3
    assert posterior.predict(x, site="y").variance.item() == 1
    assert_moments(posterior.predict(x, site="z").means, [6.0], [[4.0]])
    assert posterior.predict(x, y=x + 1, site="z").mean.item() == 8
    assert list(posterior.log_likelihood(x, x, x)) == ["y", "z"]


def test_rows_follow_the_data_plate_and_masked_rows_count_for_nothing():
    def model(y, mask):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2, 1]).to_event(2))
        with pyro.plate("data", 3, dim=-1), pyro.plate("task", 2, dim=-2), poutine.mask(mask=mask):
            pyro.sample("y", dist.Normal(w, 1.0), obs=y)

    w, y, mask = torch.randn(4, 2, 1), torch.randn(2, 3), torch.tensor([True, False, True])
    posterior = Posterior.from_samples(model, {"w": w})
    expected = dist.Normal(w, 1.0).log_prob(y).sum(1) * mask
    torch.testing.assert_close(posterior.log_likelihood(y, mask)["y"], expected)
    torch.testing.assert_close(posterior.predict(None, mask).mean, w.mean(0).T.expand(3, 2))


def test_nothing_is_silently_drawn_from_the_prior():
    model, (x, y) = BNN(nn.Linear(3, 1)), regression_data()
    draws = {
        "weight": torch.zeros(2, 1, 3),
        "bias": torch.zeros(2, 1),
        "likelihood.scale": torch.ones(2),
    }
    for samples, message in [
        ({k: v for k, v in draws.items() if k != "bias"}, r"no draws of \['bias'\]"),
        ({**draws, "other": torch.ones(2)}, r"no site \['other'\]"),
        ({**draws, "weight": torch.zeros(2, 4)}, r"shape \(4,\) at 'weight'"),
        ({**draws, "bias": torch.zeros(3, 1)}, "same leading draws"),
        ({**draws, "bias": torch.full((2, 1), torch.nan)}, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            Posterior.from_samples(model, samples).predict(x)
    with pytest.raises(ValueError, match="no draws of"):
        Posterior.from_samples(mixed_supports, {"s": torch.ones(2)}).predict()
    assert Posterior.from_samples(model, draws).predict(x, y).mean.abs().max() == 0


def test_the_prior_predictive_of_the_linear_problem():
    prediction = pyrobnn.prior_predictive(ONE_WEIGHT.model(), X, num_samples=1000)
    assert_moments(prediction.sample(), torch.zeros(3), X @ X.T + torch.eye(3))


def test_predictions_that_hold_only_for_their_batch_are_warned_of():
    def per_row(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(x, 1.0)), 1.0), obs=y)

    with pytest.warns(pyrobnn.PyrobnnWarning, match=r"\['u'\] have one value for each training"):
        Posterior.from_samples(per_row, {"u": torch.zeros(2, 3)}).predict(Y)
    model = BNN(nn.BatchNorm1d(1, track_running_stats=False))
    with pytest.warns(pyrobnn.PyrobnnWarning, match="depends on its batch"):
        AutoMeanField(model).posterior(X, Y).predict(X)


def test_a_conditioned_site_of_a_bnn_is_not_taken_for_data():
    model = poutine.condition(
        BNN(nn.Linear(1, 1, bias=False)), {"likelihood.scale": torch.tensor(2.0)}
    )
    posterior = Posterior.from_samples(model, {"weight": torch.ones(1)})
    assert posterior.predict(X).variance.tolist() == [4, 4, 4]
    assert list(posterior.log_likelihood(X, Y)) == ["y"]
