import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO, autoguide
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, guides, kernels, models
from pyrobnn.guides import AutoMeanField, AutoMixture
from tests.problems import assert_mean

LOCS, SCALE = torch.tensor([-2.0, 2.0]), 0.3


def two_modes():
    """Its posterior is an equal mixture of two Gaussians, and its evidence 1."""
    z = pyro.sample("z", dist.Normal(0.0, 1.0).mask(False))
    pyro.factor(
        "modes", dist.Normal(LOCS, SCALE).log_prob(z[..., None]).logsumexp(-1) - math.log(2)
    )


def one_in_each_mode(kind=AutoMeanField):
    starts = iter(LOCS / 2)
    return AutoMixture(two_modes, lambda m: kind(m, init_loc_fn=partial(start, next(starts))), 2)


def start(value, site):
    return value.clone()


@pytest.mark.parametrize("kind", [AutoMeanField, autoguide.AutoNormal])
def test_components_take_a_mode_each_and_the_loss_is_log_size_above_the_evidence(kind):
    guide = one_in_each_mode(kind)
    history = SVI(two_modes, guide, compile="graph").fit(progress=False)
    assert_mean(torch.tensor(history.losses[-400:]), math.log(2), slack=0.01)
    stock = [Predictive(two_modes, guide=guide, num_samples=300, parallel=p) for p in (False, True)]
    draws = guide.posterior().sample(1000)["z"]
    assert_mean((draws > 0).float(), 0.5)
    assert_mean((draws.abs() - 2).square(), SCALE**2, slack=0.01)
    for predictive in stock:
        predictive.return_sites = ["z"]
        assert_mean((predictive()["z"].flatten() > 0).float(), 0.5)


def test_one_step_moves_every_component_and_pyros_loss_moves_one():
    for loss, expected in ((ELBO(), 2), (Trace_ELBO(), 1)):
        guide = one_in_each_mode()
        pyro.infer.SVI(two_modes, guide, pyro.optim.SGD({"lr": 0.01}), loss).step()
        assert (guide.stored_parameter("loc.z") != LOCS / 2).sum() == expected


def test_components_of_a_network_start_apart_and_the_first_at_its_weights():
    net = models.MLP(3, 5, 1)
    guide = AutoMixture(BNN(net), AutoMeanField, 3)
    guide(torch.randn(4, 3), torch.randn(4))
    starts = guide.stored_parameter("loc.0.weight").flatten(1)
    assert starts[0].equal(net[0].weight.flatten())
    assert torch.corrcoef(starts).triu(1).abs().max() < 0.9


def test_an_exact_mixture_survives_saving(tmp_path):
    guide = one_in_each_mode()
    guide()
    guide.posterior().save(tmp_path / "p")
    loaded = pyrobnn.load(tmp_path / "p", two_modes)
    assert loaded.mean["z"] == 0
    torch.testing.assert_close(loaded.stddev["z"], torch.tensor(1 + 0.01**2).sqrt())


def test_bad_components_and_shared_running_statistics_are_refused():
    model = BNN(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)))
    with pytest.raises(TypeError, match="pass a class"):
        AutoMixture(model, AutoMeanField(model))
    with pytest.raises(TypeError, match="not itself a mixture"):
        AutoMixture(model, AutoMixture)
    with pytest.raises(ValueError, match="running statistics"):
        AutoMixture(model)(torch.randn(4, 2), torch.randn(4))


@pytest.mark.slow
def test_at_its_defaults_it_doubts_in_a_gap_as_nuts_does():
    x = (0.5 + torch.rand(60, 1)) * torch.randn(60, 1).sign()
    y = (2 * x[:, 0]).cos() + 0.15 * torch.randn(60)
    model, places = BNN(models.MLP(1, 10, 1, activation=nn.Tanh)), torch.tensor([[1.0], [0], [3]])
    guide = guides.AutoMixture(model)
    SVI(model, guide, compile="graph").fit(x, y, progress=False)
    kernel, options = kernels.NUTS(model, max_tree_depth=7), {"compile": "graph", "progress": False}
    exact = pyrobnn.MCMC(kernel, 100, num_chains=4, **options).run(x, y).posterior()
    found, expected = (p.predict(places).epistemic.sqrt() for p in (guide.posterior(), exact))
    assert (found / expected).log().abs().max() < 0.7
    assert guide.posterior().diagnose(x, y).ok


def test_a_mixture_around_a_pyro_module_compiles():
    layer = PyroModule[nn.Linear](2, 1, bias=False)
    layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))

    def model(x, y):
        mean = layer(x)[:, 0]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    svi = SVI(model, AutoMixture(model, size=2), compile="graph")
    svi.fit(torch.randn(5, 2), torch.randn(5), num_steps=3, progress=False)
    assert svi.route == "graph"


def test_sngp_heads_mix_and_modes_are_not_averaged_into_a_prior():
    model, x, y = BNN(models.SNGP(nn.Linear(2, 2), 2, 1)), torch.randn(9, 2), torch.randn(9)
    guide = AutoMixture(model, guides.AutoHetSNGP, 2)
    SVI(model, guide).fit(x, y, num_steps=2, progress=False)
    with pytest.raises(ValueError, match="different modes"):
        pyrobnn.priors.FromPosterior(guide.posterior(x, y), approximate=True)
    with pytest.warns(pyrobnn.PyrobnnWarning, match="start at one point"):
        AutoMixture(two_modes, autoguide.AutoNormal)()
