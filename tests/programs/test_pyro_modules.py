"""A `PyroModule` as in Pyro's tutorial, and guides as Pyro's users handle them."""

import copy
import gc
import io
import pickle
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, Posterior, PyrobnnWarning, guides, likelihoods, priors
from tests.guides.catalogue import GUIDES
from tests.problems import assert_same_mean, mlp, regression_data

pytestmark = pytest.mark.programs


class Tutorial(PyroModule):
    def __init__(self, net):
        super().__init__()
        pyro.nn.module.to_pyro_module_(net := copy.deepcopy(net))
        self.net = net
        for layer in self.net.modules():
            for name, value in list(layer.named_parameters(recurse=False)):
                setattr(
                    layer, name, PyroSample(dist.Normal(0.0, 1.0).expand(value.shape).to_event())
                )

    def forward(self, x, y=None):
        mean = self.net(x).squeeze(-1)
        with pyro.plate("data", len(x)):
            return pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def twins(net=None):
    net = net or mlp(3, 6, 1)
    start = init_to_value(values={f"net.{name}": p.detach() for name, p in net.named_parameters()})
    return Tutorial(net), start, BNN(net, priors.Normal(1.0), likelihoods.Gaussian(0.5))


def mixture(model, component=guides.AutoGlobalInducing, init_loc_fn=None):
    """Of one component, since further ones start at new weights, which the twins draw apart."""
    return guides.AutoMixture(model, partial(component, init_loc_fn=init_loc_fn), size=1)


KINDS = {name: kind for name, kind in GUIDES.items() if name != "sngp"}
KINDS["mixture"] = mixture
KINDS["mixture, mean-field"] = partial(mixture, component=guides.AutoMeanField)
KINDS["local"] = partial(guides.AutoMeanField, estimator="local", init_scale=0.3)


@pytest.mark.parametrize("name", KINDS)
def test_every_guide_takes_the_steps_that_it_takes_on_a_bnn(name):
    (module, start, bnn), (x, y), runs = twins(), regression_data(), []
    for model, options in ((module, {"init_loc_fn": start}), (bnn, {})):
        torch.manual_seed(0)
        svi = SVI(model, KINDS[name](model, **options), compile="graph")
        losses = torch.tensor([svi.step(x, y) for _ in range(4)])
        assert svi.route == "graph"
        runs.append((losses, svi.guide.posterior().predict(x, num_samples=5, seed=0).means))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [pyrobnn.VOGN, pyrobnn.NoisyKFAC])
def test_natural_gradients_use_its_layers(kind):
    (module, start, bnn), (x, y), runs = twins(), regression_data(), []
    for model in (module, bnn):
        torch.manual_seed(0)
        stepper = kind(model)
        stepper.guide._start = start if model is module else stepper.guide._start
        runs.append([stepper.step(x, y) for _ in range(6)])
    assert runs[0] == pytest.approx(runs[1], rel=1e-4)


def test_the_last_layer_is_the_head_of_het_sngp():
    (model, start, _), (x, y) = twins(nn.Sequential(nn.Linear(3, 1, bias=False))), regression_data()
    guide = guides.AutoHetSNGP(model, init_loc_fn=start)
    SVI(model, guide).step(x, y)
    exact = (x.T @ x / 0.25 + torch.eye(3)).inverse().diagonal()
    torch.testing.assert_close(guide.posterior(x, y).stddev["net.0.weight"][0].square(), exact)


def test_pseudo_data_have_their_own_kl_under_pyros_loss_too():
    (model, start, _), (x, y) = twins(), regression_data()
    guide = guides.AutoInducingPoint(model, 2, init_loc_fn=start)
    ours, theirs = (
        torch.tensor([e.loss(model, guide, x, y) for _ in range(30)])
        for e in (ELBO(), Trace_ELBO())
    )
    assert_same_mean(ours, theirs)
    model.spread = PyroSample(dist.HalfNormal(1.0))
    model.net[0].weight = PyroSample(
        lambda _: dist.Normal(0.0, model.spread).expand([6, 3]).to_event(2)
    )
    with pytest.raises(ValueError, match=r"Use pyrobnn\.ELBO"):
        SVI(model, guides.AutoInducingPoint(model, 2), loss=Trace_ELBO()).step(x, y)


def test_a_weight_that_is_used_twice_is_sampled_directly():
    layer = nn.Linear(3, 3)
    model = Tutorial(nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 1)))
    with pytest.warns(PyrobnnWarning, match=r"cannot reach net\.[02]\.weight:"):
        SVI(model, guides.AutoMeanField(model, "local")).step(*regression_data())


def partly_bayesian():
    return BNN(mlp(3, 4, 1), {"2.weight": priors.Hierarchical()}, only="2.*")


def trained(model=None, kind=guides.AutoMeanField):
    model = model or partly_bayesian()
    svi = SVI(model, kind(model))
    svi.fit(*regression_data(), num_steps=5, progress=False)
    return svi.guide


def predicted(guide):
    return guide.posterior().predict(torch.ones(2, 3), num_samples=3, seed=0).means


def through_torch(guide):
    torch.save(guide, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "kind",
    [guides.AutoMeanField, guides.AutoMatrixNormal, guides.AutoDropout, guides.AutoInducingPoint],
)
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), through_torch]
)
def test_a_copy_of_a_guide_and_the_original_both_work_and_stay_apart(copied, kind):
    guide = trained(kind=kind)
    before, twin = predicted(guide), copied(guide)
    assert predicted(guide).equal(before)
    SVI(guide.model, guide).step(*regression_data())
    assert predicted(twin).equal(before)
    SVI(twin.model, twin).step(*regression_data())
    assert not predicted(twin).equal(before)
    with pytest.warns(PyrobnnWarning, match="another copy of the model"):
        SVI(guide.model, twin)


def test_a_model_that_cannot_be_pickled_is_left_behind_and_asked_for():
    bnn = BNN(nn.Linear(3, 1))
    guide = trained(lambda x, y=None: bnn(x, y))
    twin = pickle.loads(pickle.dumps(guide))
    with pytest.raises(ValueError, match=r"from_guide\(model, guide\)"):
        twin.posterior()
    assert (
        Posterior.from_guide(guide.model, twin).mean["bias"].equal(guide.posterior().mean["bias"])
    )
    assert predicted(copy.deepcopy(guide)).equal(predicted(guide))


@pytest.mark.parametrize("keeps_first", [True, False])
@pytest.mark.parametrize("before", ["nothing", "a call", "steps"])
def test_the_param_store_loads_into_a_guide_that_is_built_again(keeps_first, before, tmp_path):
    first, (x, y) = trained(), regression_data()
    expected = predicted(first)
    pyro.get_param_store().save(tmp_path / "store")
    first = first if keeps_first else None
    pyro.clear_param_store()
    gc.collect()
    model = partly_bayesian()
    svi = SVI(model, guides.AutoMeanField(model), pyro.optim.SGD({"lr": 0.0}), compile="graph")
    if before == "a call":
        svi.evaluate_loss(x, y)
    for _ in range(3 * (before == "steps")):
        svi.step(x, y)
    pyro.get_param_store().load(tmp_path / "store")
    if before == "steps" and keeps_first:
        with pytest.warns(PyrobnnWarning, match="keeps its own"):
            svi.step(x, y)
        return
    if before == "steps":
        svi.step(x, y)
    found = svi.guide.posterior(x, y).predict(torch.ones(2, 3), num_samples=3, seed=0).means
    assert found.equal(expected)


@pytest.mark.parametrize("runner", [pyro.infer.SVI, SVI])
def test_module_local_parameters(runner):
    runs, (x, y) = [], regression_data()
    for is_local in (True, False):
        with pyro.settings.context(module_local_params=is_local):
            torch.manual_seed(0)
            model = partly_bayesian()
            svi = runner(model, guides.AutoMeanField(model), pyro.optim.Adam({}), Trace_ELBO())
            runs.append((torch.tensor([svi.step(x, y) for _ in range(3)]), predicted(svi.guide)))
            runner(model, AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO()).step(x, y)
            assert pyrobnn.Ensemble(model, 2).fit(x, y, num_steps=2).predict(x).num_samples == 2
    torch.testing.assert_close(*runs)
