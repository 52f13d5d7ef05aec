import copy
import math

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyrobnn
from pyrobnn import BNN, Ensemble, NonFiniteError, PyrobnnWarning, kernels, likelihoods, priors
from pyrobnn.target.feed import ArrayFeed, Stream
from pyrobnn.target.minibatch import Rows
from tests.problems import ONE_WEIGHT, TWO_WEIGHTS, assert_mean, mlp, regression_data

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
QUIET = {"progress": False}
SETTLE = {"num_steps": 400, "learning_rate": 0.05, **QUIET}


def normalised_net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.parametrize("size", [1, 3])
def test_every_member_finds_the_ridge_solution(size):
    ensemble = Ensemble(TWO_WEIGHTS.model(), size)
    posterior = ensemble.fit(*TWO_WEIGHTS.data, **SETTLE)
    expected = TWO_WEIGHTS.mean.expand(size, 1, 2)
    torch.testing.assert_close(posterior.sample(size)["weight"], expected, atol=1e-4, rtol=0)
    x, y = TWO_WEIGHTS.data
    least = ((y - x @ TWO_WEIGHTS.mean).square().sum() + TWO_WEIGHTS.mean.square().sum()) / 2
    assert ensemble.losses.shape == (400, size)
    assert ensemble.losses[-1].tolist() == pytest.approx(
        [least.item() + 2.5 * math.log(math.tau)] * size
    )
    assert (posterior.method, ensemble.route) == ("ensemble", "graph")


def test_a_weight_that_only_the_prior_moves_ends_at_zero_and_not_subnormal():
    x, y = TWO_WEIGHTS.data
    posterior = Ensemble(TWO_WEIGHTS.model(), 4).fit(x * torch.tensor([1, 0]), y, **QUIET)
    used, idle = posterior.sample(4)["weight"].reshape(4, 2).T
    ridge = x[:, 0] @ y / (1 + x[:, 0] @ x[:, 0])
    assert used.tolist() == pytest.approx([ridge.item()] * 4, abs=1e-4)
    assert idle.tolist() == [0] * 4


@pytest.mark.parametrize("source", ["arrays", "loader"])
def test_minibatches_are_scaled_to_the_whole_data(source):
    """Unscaled, single rows would give 11/17."""
    loader = DataLoader(TensorDataset(*ONE_WEIGHT.data), 1, shuffle=True)
    data, batch_size = (ONE_WEIGHT.data, 1) if source == "arrays" else ([loader], None)
    posterior = Ensemble(ONE_WEIGHT.model(), 8).fit(*data, batch_size=batch_size, **SETTLE)
    assert_mean(posterior.sample(8)["weight"], 11 / 15, slack=0.01)


def test_a_wrong_num_data_is_named_and_not_used():
    with pytest.warns(PyrobnnWarning, match="declares 30 rows"):
        posterior = Ensemble(ONE_WEIGHT.model(num_data=30), 1).fit(*ONE_WEIGHT.data, **SETTLE)
    assert posterior.mean["weight"].item() == pytest.approx(11 / 15, abs=1e-4)


def test_members_equal_networks_that_torch_trains_one_by_one():
    """With learned parameters, batch normalisation in training mode, and weight decay."""
    net, (x, y) = normalised_net().double(), (part.double() for part in regression_data())
    model = BNN(net, priors.Normal(0.5), likelihoods.Gaussian(0.3), only=["3.*"])
    before = copy.deepcopy(model.state_dict())
    ensemble = Ensemble(model, 3, compile=False)
    starts = ensemble.fit(x, y, num_steps=0, seed=1, **QUIET)._source.draws
    means = ensemble.fit(x, y, num_steps=15, seed=1, **QUIET).predict(x).means
    for member in range(3):
        twin = copy.deepcopy(net)
        own = {name.rpartition("module.")[2]: value[0, member] for name, value in starts.items()}
        assert not twin.load_state_dict(own, strict=False).unexpected_keys
        optimizer = torch.optim.Adam(twin.parameters(), 0.01, eps=1e-9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
        for _ in range(15):
            optimizer.zero_grad()
            decay = sum(p.square().sum() for p in twin[3].parameters()) / 0.5**2
            (((twin(x)[:, 0] - y) / 0.3).square().sum() / 2 + decay / 2).backward()
            optimizer.step()
            schedule.step()
        torch.testing.assert_close(means[member], twin.eval()(x)[:, 0], atol=1e-4, rtol=0)
    assert means.std(0).mean() > 0.05
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_one_member_starts_at_the_network_and_several_start_apart():
    net, (x, y) = mlp(3, 20, 1), regression_data()
    single = Ensemble(BNN(net), 1).fit(x, y, num_steps=0, **QUIET)
    torch.testing.assert_close(single.predict(x).mean, net(x)[:, 0])
    fresh, near = (
        Ensemble(BNN(net), 30, init=init).fit(x, y, num_steps=0, **QUIET).sample(30)["0.weight"]
        for init in (None, "network")
    )
    assert_mean(((fresh - fresh.mean()) * (net[0].weight - fresh.mean())).mean((1, 2)), 0.0)
    assert (near - net[0].weight).square().mean().sqrt() < 0.15 * net[0].weight.std()


def test_bootstrap_members_fit_their_own_resamples():
    y, size = torch.randn(20), 400
    model = BNN(nn.Linear(1, 1, bias=False), FLAT, likelihoods.Gaussian(1.0))
    ensemble = Ensemble(model, size, bootstrap=True)
    fitted = ensemble.fit(torch.ones(20), y, batch_size=10, **SETTLE).sample(size)["weight"][
        :, 0, 0
    ]
    torch.testing.assert_close(fitted, y[ensemble.resamples].mean(1), atol=0.01, rtol=0)
    assert_mean((fitted - y.mean()).square(), (y - y.mean()).square().sum() / 20**2)
    seen = torch.tensor([len(rows.unique()) / 20 for rows in ensemble.resamples])
    assert_mean(seen, 1 - (1 - 1 / 20) ** 20)
    whole = ensemble.fit(torch.ones(20), y, **SETTLE).sample(size)["weight"][:, 0, 0]
    torch.testing.assert_close(whole, y[ensemble.resamples].mean(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("count", "size"), [(7, 3), (5000, 999)])
def test_each_epoch_holds_every_row_once_in_an_order_of_the_members_own(count, size):
    rows = Rows(pyrobnn.core.calls.Call((torch.zeros(count),), {}, ("x",)))
    batches = Stream(ArrayFeed(rows, size, torch.device("cpu")), 2)
    stream = torch.cat([next(batches)[0] for _ in range(3 * count // size + 1)], 1)
    epochs = stream[:, : 3 * count].unflatten(1, (3, count))
    assert (epochs.sort().values == torch.arange(count)).all()
    assert not epochs[0].equal(epochs[1])


def with_param(x, y=None):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0))
    scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(weight * x, scale), obs=y)


class WithPyroParam(PyroModule):
    def __init__(self):
        super().__init__()
        self.weight = PyroSample(dist.Normal(0.0, 1.0))
        self.scale = PyroParam(torch.tensor(1.0), dist.constraints.positive)

    def forward(self, x, y=None):
        mean, scale = self.weight * x, self.scale
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, scale), obs=y)


@pytest.mark.parametrize("build", [lambda: with_param, WithPyroParam])
def test_each_member_learns_a_programs_parameters_from_its_own_rows(build):
    x = torch.randn(30)
    y = x + 0.5 * torch.randn(30)
    ensemble = Ensemble(build(), 3, bootstrap=True)
    posterior = ensemble.fit(x, y, **SETTLE)
    weight, rows = posterior.sample(3)["weight"][:, None], ensemble.resamples
    variance = (y[rows] - weight * x[rows]).square().mean(1, keepdim=True)
    expected = dist.Normal(weight * x, variance.sqrt()).log_prob(y)
    torch.testing.assert_close(posterior.log_likelihood(x, y)["y"], expected, atol=1e-2, rtol=0)
    assert list(posterior.mean) == ["weight"]


def test_a_buffer_that_a_layer_replaces_follows_its_member():
    class Remembering(nn.Linear):
        def forward(self, x):
            if self.training:
                self.last = self.bias.detach() + 0
            return super().forward(x) if self.training else self.last.expand(len(x), 1)

    net = Remembering(3, 1)
    net.register_buffer("last", torch.zeros(1))
    (x, y), ensemble = regression_data(), Ensemble(BNN(net), 3)
    starts = ensemble.fit(x, y, num_steps=0, seed=0, **QUIET).sample(3)["bias"]
    assert ensemble.fit(x, y, num_steps=1, seed=0, **QUIET).predict(x[:1]).means.equal(starts)


def test_members_keep_their_own_state_in_files_exports_and_further_fits(tmp_path):
    model, (x, y) = BNN(normalised_net(), only=["3.*"]), regression_data()
    posterior = Ensemble(model, 3).fit(x, y, num_steps=20, **QUIET)
    means = posterior.predict(x).means
    posterior.save(tmp_path / "p")
    loaded = pyrobnn.load(tmp_path / "p", BNN(normalised_net(), only=["3.*"]))
    assert loaded.predict(x).means.equal(means)
    torch.testing.assert_close(posterior.predict(x[:1], chunk_size=1).means, means[:, :1])
    again = Ensemble(model, 3, init=posterior).fit(x, y, num_steps=0, **QUIET)
    torch.testing.assert_close(again.predict(x).means, means)
    exported = posterior.to_arviz(x, y, num_prior_samples=2)["posterior"]
    assert set(exported) == {*posterior.sample(1), "output"}
    assert set(posterior.sample(1)) == {"3.weight", "3.bias", "likelihood.scale"}
    assert "not sampled" in posterior.diagnose(x, y)["Convergence"].text


def test_chains_can_start_at_the_members():
    model, data = BNN(mlp(3, 4, 1)), regression_data()
    posterior = Ensemble(model, 2).fit(*data, num_steps=5, **QUIET)
    kernel = kernels.SGLD(model, 1e-12)
    mcmc = pyrobnn.MCMC(kernel, 1, 0, num_chains=2, init=posterior, **QUIET).run(*data)
    torch.testing.assert_close(mcmc.last_state, posterior.sample(2), atol=1e-4, rtol=0)


def test_data_as_people_hold_them_give_the_same_members():
    (x, y), ensemble = regression_data(), Ensemble(BNN(mlp(3, 4, 1)), 2)
    options = {"epochs": 2, "batch_size": 8, "seed": 3, **QUIET}
    state, clean = torch.get_rng_state(), ensemble.fit(x, y, **options).sample(2)
    assert torch.get_rng_state().equal(state)
    held = ensemble.fit(pd.DataFrame(x.double().numpy()), y.double().numpy()[:, None], **options)
    torch.testing.assert_close(held.sample(2), clean, atol=0, rtol=0)
    assert len(ensemble.losses) == 5


def test_a_failure_names_its_site_and_keeps_the_last_good_members():
    def model(y):
        location = pyro.sample("location", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(location + 0 * (3 - location).sqrt(), 0.1), obs=y)

    ensemble = Ensemble(model, 2, init={"location": [0.0, 0.1]})
    with pytest.raises(NonFiniteError, match="'location' is non-finite in member") as caught:
        ensemble.fit(torch.tensor(9.0), learning_rate=0.1, **QUIET)
    assert caught.value.step == len(ensemble.losses) > 20
    assert 3 < ensemble.posterior().sample(2)["location"].max() < 3.11


def loader_of(x, y):
    return DataLoader(TensorDataset(x, y), 4, shuffle=True)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m, x, y: Ensemble(m, 0), "size must be a whole number"),
        (lambda m, x, y: Ensemble(mlp(3, 1), 2), r"needs a Pyro model, such as pyrobnn.BNN\(net\)"),
        (lambda m, x, y: Ensemble(m, 2, repulsion="rbf"), "repulsion must be one of"),
        (lambda m, x, y: Ensemble(m, 2, repulsion="kde", bootstrap=True), "Choose one"),
        (lambda m, x, y: Ensemble(m, 2).posterior(), "call fit first"),
        (lambda m, x, y: Ensemble(m, 2).fit(x), "no observations"),
        (lambda m, x, y: Ensemble(m, 2).fit(x, y[:5]), "lengths must match"),
        (lambda m, x, y: Ensemble(m, 2).fit(x, y / 0), "non-finite"),
        (lambda m, x, y: Ensemble(m, 2).fit(x, y, epochs=1, num_steps=1), "not both"),
        (lambda m, x, y: Ensemble(m, 2, init="new").fit(x, y), "init must be one of"),
        (lambda m, x, y: Ensemble(m, 2).fit(loader_of(x, y), batch_size=2), "own batches"),
        (lambda m, x, y: Ensemble(m, 2, bootstrap=True).fit(loader_of(x, y)), "needs arrays"),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(BNN(mlp(3, 1)), *regression_data())


@pytest.mark.parametrize("size", [1, 2])
def test_a_fit_continues_on_a_rebuilt_model_and_from_a_mixture(size):
    (x, y), rebuilt = regression_data(), BNN(normalised_net(), only=["3.*"])
    first, second = (
        Ensemble(BNN(normalised_net(), only=["3.*"]), size).fit(x, y, num_steps=5, **QUIET)
        for _ in range(2)
    )
    for init, count in ((first, size), (pyrobnn.Mixture([first, second]), 2 * size)):
        again = Ensemble(rebuilt, count, init=init).fit(x, y, num_steps=0, **QUIET)
        torch.testing.assert_close(again.predict(x).means, init.predict(x).means)


def test_chains_start_at_the_member_whose_statistics_they_get():
    model, (x, y) = BNN(normalised_net()), regression_data()
    posterior = Ensemble(model, 3).fit(x, y, num_steps=20, **QUIET)

    def starts(model):
        mcmc = pyrobnn.MCMC(kernels.SGLD(model, 1e-12), 1, 0, num_chains=3, init=posterior, **QUIET)
        return mcmc.run(x, y).last_state["0.weight"]

    first = posterior.sample(3)["0.weight"][0]
    assert ((starts(model) - first).flatten(1).norm(dim=1) < 0.2 * first.norm()).all()
    other = BNN(normalised_net())
    other(x)
    with pytest.warns(PyrobnnWarning, match="other values of net.module.1.running_mean"):
        starts(other)


def test_a_pretrained_prior_keeps_its_network_as_the_start():
    net = mlp(3, 20, 1)
    members = Ensemble(BNN(net, priors.Pretrained()), 3).fit(
        *regression_data(), num_steps=0, **QUIET
    )
    gaps = (members.sample(3)["0.weight"] - net[0].weight).flatten(1).norm(dim=1)
    assert (gaps < 0.2 * net[0].weight.norm()).all()
