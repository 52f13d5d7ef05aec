import pyro
import pyro.distributions as dist
import pytest
import torch

from pyrobnn import BNN, MCMC, SVI, NonFiniteError, load, schedules
from pyrobnn.guides import AutoMeanField
from pyrobnn.kernels import NUTS, SGLD
from tests.problems import ONE_WEIGHT, assert_moments, mlp, regression_data

KERNELS = {"NUTS": lambda m: NUTS(m, max_tree_depth=3), "SGLD": lambda m: SGLD(m, 1e-5, 4)}


def jitter(weight):
    return 0.1 * (weight**2 + 0.01) ** 0.5


def starts(model, data, init, chains=4):
    mcmc = MCMC(SGLD(model, 1e-20), 1, 0, num_chains=chains, init=init, progress=False)
    return mcmc.run(*data).get_samples()


@pytest.mark.parametrize("kernel", KERNELS)
def test_four_chains_with_a_lambda_prior_repeat_under_a_seed(kernel):
    model, data = BNN(mlp(3, 4, 1), lambda p: dist.Normal(0.0, 1.0)), regression_data()
    before = torch.get_rng_state()
    first, second, other = (
        MCMC(KERNELS[kernel](model), 5, num_chains=4, seed=seed, progress=False)
        .run(*data)
        .get_samples(True)
        for seed in (3, 3, 4)
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["0.weight"].shape == (4, 5, 4, 3)
    assert torch.pdist(torch.cat([first["0.bias"][:, 0], other["0.bias"][:, 0]])).min() > 0
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("kernel", KERNELS)
def test_thinning_keeps_every_kth_draw_of_the_same_chain(kernel):
    model, data = BNN(mlp(3, 4, 1)), regression_data()
    every, thinned = (
        MCMC(
            KERNELS[kernel](model),
            12 // k,
            5,
            num_chains=2,
            thinning=k,
            seed=0,
            compile=False,
            progress=False,
        )
        .run(*data)
        .get_samples(True)
        for k in (1, 3)
    )
    torch.testing.assert_close(thinned, {name: draws[:, 2::3] for name, draws in every.items()})


@pytest.mark.parametrize("init", [None, "network", "prior", "map", "guide", "posterior", "dict"])
def test_every_kind_of_start_gives_distinct_points_in_the_right_place(init):
    model = ONE_WEIGHT.model()
    own = model.net.module.weight.item()
    guide = AutoMeanField(model, init_loc_fn=lambda site: torch.full((1, 1), 5.0), init_scale=0.1)
    guide(*ONE_WEIGHT.data)
    given, centre, spread = {
        None: (None, own, jitter(own)),
        "network": ("network", own, jitter(own)),
        "prior": ("prior", 0.0, 1.0),
        "map": ("map", 11 / 15, jitter(11 / 15)),
        "guide": (guide, 5.0, 0.1),
        "posterior": (ONE_WEIGHT.exact_posterior(), 11 / 15, 15**-0.5),
        "dict": ({"weight": [[-2.0]]}, -2.0, jitter(2)),
    }[init]
    found = starts(model, ONE_WEIGHT.data, given, chains=100)["weight"][:, 0]
    assert len(found.unique()) == 100
    assert_moments(found, [centre], [[spread**2]])


def test_a_run_can_start_where_another_ended():
    model, data = BNN(mlp(3, 4, 1)), regression_data()
    first = MCMC(NUTS(model, max_tree_depth=3), 5, num_chains=4, progress=False).run(*data)
    last = {name: draws[:, -1] for name, draws in first.get_samples(True).items()}
    torch.testing.assert_close(starts(model, data, first.last_state), last)


def test_a_wide_network_starts_without_trouble():
    model, data = BNN(mlp(3, 1000, 1)), regression_data()
    mcmc = MCMC(NUTS(model, max_tree_depth=3), 5, 20, num_chains=2, progress=False).run(*data)
    assert not mcmc.sample_stats()["diverging"].any()
    assert mcmc.get_samples()["0.weight"].std(0).min() > 0


def test_a_bad_start_names_its_site():
    model, data = BNN(mlp(3, 4, 1)), regression_data()
    with pytest.raises(NonFiniteError, match=r"value of site 'likelihood\.scale'"):
        starts(model, data, {"likelihood.scale": -1.0})
    with pytest.raises(NonFiniteError, match=r"log density of site '2\.bias'"):
        starts(model, data, {"2.bias": [1e30]}, chains=1)
    with pytest.raises(ValueError, match="latent sites are"):
        starts(model, data, {"bias": 0.0})
    with pytest.raises(ValueError, match=r"needs \(4,\), or \(4, 4\)"):
        starts(model, data, {"0.bias": torch.zeros(3)})


def test_a_flat_prior_can_be_sampled():
    def model(y):
        mu = pyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    mcmc = MCMC(NUTS(model), 150, 100, num_chains=4, progress=False).run(torch.tensor([9.0, 11.0]))
    assert_moments(mcmc.get_samples(True)["mu"][..., None], [10.0], [[0.5]], chained=True)
    assert mcmc.diagnostics()["mu"]["r_hat"] < 1.05


def test_a_posterior_keeps_the_learned_parameters_that_its_run_saw():
    model, data = BNN(mlp(3, 4, 1), only="2.*"), regression_data()
    with pytest.warns(UserWarning, match="Held fixed"):
        mcmc = MCMC(SGLD(model, 1e-5), 3, progress=False).run(*data)
    before = mcmc.posterior().predict(data[0]).means
    SVI(model, AutoMeanField(model)).step(*data)
    assert mcmc.posterior().predict(data[0]).means.equal(before)


def test_the_bar_counts_every_transition(capsys):
    MCMC(SGLD(ONE_WEIGHT.model(), 0.01), 5, 7, num_chains=2, thinning=3).run(*ONE_WEIGHT.data)
    assert "44/44" in capsys.readouterr().err


def test_misuse_is_named():
    model = ONE_WEIGHT.model()
    with pytest.raises(TypeError, match="from_mcmc"):
        MCMC(pyro.infer.NUTS(model), 1)
    with pytest.raises(RuntimeError, match="call run first"):
        MCMC(NUTS(model), 1).posterior()
    with pytest.raises(ValueError, match=r"no observations for \['y'\]"):
        MCMC(NUTS(model), 1).run(ONE_WEIGHT.x)
    for attempt, message in [
        (lambda: NUTS(mlp(1, 1)), "plain network"),
        (lambda: MCMC(NUTS, 1), "is the class NUTS"),
        (lambda: SGLD(model, schedules.Cyclical), "is the class Cyclical"),
        (lambda: MCMC(NUTS(model), 1, checkpoint=True), "path of a folder"),
    ]:
        with pytest.raises(TypeError, match=message):
            attempt()
    with pytest.raises(ValueError, match="num_chains"):
        MCMC(NUTS(model), 1, num_chains=0)


def test_a_loaded_posterior_starts_chains_with_its_learned_parameters(tmp_path):
    (x, y), models = regression_data(), [BNN(mlp(3, 4, 1), only="2.*") for _ in range(2)]
    AutoMeanField(models[0], init_scale=1e-6).posterior(x, y).save(tmp_path / "p")
    loaded = load(tmp_path / "p", models[1])
    with pytest.warns(UserWarning, match="Held fixed"):
        mcmc = MCMC(SGLD(models[1], 1e-20), 1, 0, init=loaded, progress=False).run(x, y)
    expected = models[0].net.module(x).detach().squeeze(-1)
    torch.testing.assert_close(mcmc.posterior().predict(x).mean, expected, atol=1e-4, rtol=0)
