"""What every guide promises. A new guide joins by an entry in the catalogue."""

from functools import partial

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO, autoguide

import pyrobnn
from pyrobnn import BNN, ELBO, SVI, evaluation, guides, likelihoods
from tests.guides.catalogue import GUIDES, data, network, prior, program, shaken
from tests.problems import assert_mean, assert_same_mean

every_guide = pytest.mark.parametrize("name", GUIDES)


def test_every_guide_is_in_the_catalogue():
    classes = {getattr(make, "func", make) for make in GUIDES.values()}
    classes.add(guides.AutoAttention)  # it needs a transformer; see test_attention.py
    exported = {guides.Guide if issubclass(kind, guides.Guide) else kind for kind in classes}
    assert {kind.__name__ for kind in exported} == set(guides.__all__)
    assert all(issubclass(kind, autoguide.AutoGuide) for kind in classes)


@pytest.mark.slow
@every_guide
def test_a_stock_svi_loop_trains_every_parameter_beside_other_sites(name):
    model, (x, y) = program(name), data(30)
    guide = GUIDES[name](model)
    before = evaluation.rmse(guide.posterior(x, y).predict(x, num_samples=50), y)
    starts = {key: value.clone() for key, value in guide.state_dict().items()}
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(40):
        svi.step(x, y)
    still = [key for key, value in guide.state_dict().items() if value.equal(starts[key])]
    assert still in ([], ["input_range/x", "pseudo_inputs/y"])
    assert evaluation.rmse(guide.posterior(x, y).predict(x, num_samples=50), y) < 0.7 * before


@pytest.mark.slow
@every_guide
def test_pyros_losses_have_the_same_expectation_as_ours(name):
    model, (x, y) = program(name), data(3)
    guide = shaken(GUIDES[name](model), x, y)

    def losses(elbo):
        return torch.tensor([elbo.loss(model, guide, x, y) for _ in range(15)])

    ours = losses(ELBO(num_particles=40))
    for stock in (Trace_ELBO, TraceMeanField_ELBO):
        assert_same_mean(ours, losses(stock(40, max_plate_nesting=1, vectorize_particles=True)))


@every_guide
def test_predictive_draws_the_weights_that_the_posterior_describes(name):
    model, (x, y) = program(name), data()
    guide = shaken(GUIDES[name](model), x, y)
    posterior = guide.posterior(x, y)
    stock = Predictive(model, guide=guide, num_samples=3000, parallel=True, return_sites=None)
    for draws in (stock(x), posterior.sample(3000)):
        for site, mean in posterior.mean.items():
            centred = draws[site].reshape(3000, *mean.shape) - mean
            spread = posterior.stddev[site]
            # The moments of a noisy pseudo-data layer are themselves averages over 1,000 draws,
            # as are those of a user's distribution that is no Normal.
            is_sampled = "inducing" in name or name in ("mixture", "own, student", "own, low rank")
            slack = 4 * spread.numpy() / 1000**0.5 if is_sampled else 0.0
            assert_mean(centred, 0.0, slack=slack)
            assert_mean(centred.square(), spread.square(), slack=slack * spread.numpy())


@every_guide
def test_a_posterior_is_a_snapshot_that_survives_saving_in_double_precision(name, tmp_path):
    model, (x, y) = program(name, torch.float64), data()
    guide = shaken(GUIDES[name](model), x.double(), y.double())
    posterior = guide.posterior(x.numpy(), y.numpy())
    expected = posterior.predict(x, num_samples=5, seed=1).means
    assert expected.dtype == torch.float64
    SVI(model, guide).step(x, y)
    posterior.save(tmp_path / "p")
    for found in (posterior, pyrobnn.load(tmp_path / "p", program(name, torch.float64))):
        torch.testing.assert_close(found.predict(x, num_samples=5, seed=1).means, expected)


@every_guide
def test_a_new_guide_shares_nothing_until_it_loads_the_state(name):
    model, (x, y) = BNN(network(name), prior(name)), data()
    first, second, third = (GUIDES[name](model) for _ in range(3))
    shaken(first, x, y)
    second(x, y)
    third.load_state_dict(first.state_dict())
    third(x, y)
    torch.testing.assert_close(third.median(), first.median())
    assert not any(value.equal(first.median()[site]) for site, value in second.median().items())


@every_guide
def test_a_guide_is_one_part_of_a_list(name):
    model, (x, y) = program(name), data()
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, expose=["noise"])))
    guide.append(part := GUIDES[name](poutine.block(model, hide=["noise"])))
    SVI(model, guide).fit(x, y, num_steps=2, progress=False)
    posterior = part.posterior(x, y, num_samples=20)
    assert posterior.stddev["noise"] > 0
    if "mixture" in name or "global" in name or "own" in name:  # their draws are stored
        assert (posterior.mean["offset"] - part.median()["offset"]).abs() < 0.2
    else:
        torch.testing.assert_close(posterior.mean["offset"], part.median()["offset"])
    assert posterior.predict(x, num_samples=3).mean.isfinite().all()


@pytest.mark.parametrize("name", ["matrix, full", "inducing", "dropout", "sngp"])
def test_the_posterior_reaches_arviz(name):
    model, (x, y) = BNN(network(name), likelihood=likelihoods.Gaussian(1.0)), data()
    export = partial(GUIDES[name](model).posterior(x, y).to_arviz, num_prior_samples=2)
    groups = export(x, y, num_samples=4)
    outputs = torch.tensor(groups["posterior"]["output"].values).reshape(4, -1)
    expected = pyro.distributions.Normal(outputs, 1.0).log_prob(y)
    torch.testing.assert_close(torch.tensor(groups["log_likelihood"]["y"].values)[0], expected)
