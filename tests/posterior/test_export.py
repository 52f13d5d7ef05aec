import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrobnn
from pyrobnn import BNN, MCMC, Posterior, likelihoods
from pyrobnn.guides import AutoMeanField
from pyrobnn.kernels import NUTS
from tests.arviz_import import az, elpd
from tests.problems import ONE_WEIGHT, assert_moments, mlp, regression_data

X, Y = ONE_WEIGHT.data


def test_the_log_likelihood_is_pointwise_and_unscaled():
    posterior = Posterior.from_samples(
        ONE_WEIGHT.model(num_data=300), {"weight": torch.full((2, 5), 11 / 15)}, group_by_chain=True
    )
    found = posterior.to_arviz(X, Y, num_prior_samples=0)["log_likelihood"]["y"]
    assert (found.dims, found.shape) == (("chain", "draw", "row"), (2, 5, 3))
    assert found.values == pytest.approx(np.tile([-0.9545, -1.0612, -0.9389], (2, 5, 1)), abs=1e-4)


def test_loo_gives_the_exact_elpd():
    estimates = [
        elpd(az.loo(ONE_WEIGHT.exact_posterior(2000, 2).to_arviz(X, Y, num_prior_samples=0)))
        for _ in range(8)
    ]
    assert np.mean(estimates) == pytest.approx(-3.6866, abs=4 * np.std(estimates, ddof=1) / 8**0.5)


def test_every_group_holds_the_right_distribution():
    exported = ONE_WEIGHT.exact_posterior(1000).to_arviz(X, Y, num_prior_samples=500)

    def draws(group, name):
        return torch.tensor(exported[group][name].values[0]).flatten(1)

    assert_moments(draws("posterior", "output"), X[:, 0] * 11 / 15, X @ X.T / 15)
    assert_moments(
        draws("posterior_predictive", "y"), X[:, 0] * 11 / 15, X @ X.T / 15 + torch.eye(3)
    )
    assert_moments(draws("prior", "weight"), [0.0], [[1.0]])
    assert_moments(draws("prior_predictive", "y"), torch.zeros(3), X @ X.T + torch.eye(3))
    assert exported["observed_data"]["y"].values.tolist() == Y.tolist()


def test_a_run_of_nuts_works_in_arviz_and_survives_netcdf(tmp_path):
    model, (x, y) = BNN(nn.Linear(3, 2)), (torch.randn(9, 3), torch.randn(9, 2))
    mcmc = MCMC(NUTS(model, max_tree_depth=3), 30, num_chains=2, progress=False).run(x, y)
    mcmc.posterior().to_arviz(x, y, num_prior_samples=5).to_netcdf(tmp_path / "run.nc")
    exported = az.from_netcdf(tmp_path / "run.nc")
    assert (
        exported["posterior"]["weight"].dims[2:]
        == exported["prior"]["weight"].dims[2:]
        == ("weight_out", "weight_in")
    )
    assert (
        exported["posterior"]["output"].dims[2] == exported["observed_data"]["y"].dims[0] == "row"
    )
    assert {"diverging", "energy", "n_steps", "tree_depth"} <= set(
        exported["sample_stats"].data_vars
    )
    summary = az.summary(exported, var_names=["bias"], round_to=5)
    assert summary["mean"].astype(float).tolist() == pytest.approx(
        mcmc.get_samples()["bias"].mean(0).tolist(), abs=1e-3
    )
    assert az.rhat(exported)["bias"].values == pytest.approx(
        mcmc.diagnostics()["bias"]["r_hat"].numpy()
    )
    assert az.ess(exported)["bias"].values == pytest.approx(
        mcmc.diagnostics()["bias"]["n_eff"].numpy()
    )
    thinned = mcmc.posterior().to_arviz(x, y, num_samples=20, weights=False, num_prior_samples=0)
    assert list(thinned["posterior"].data_vars) == ["output"]
    assert (
        thinned["sample_stats"]["energy"].values == mcmc.sample_stats()["energy"][:, ::3].numpy()
    ).all()


def test_a_guide_exports_as_one_variational_chain_and_gets_no_rhat():
    posterior = Posterior.from_guide(ONE_WEIGHT.model(), ONE_WEIGHT.exact_guide)
    exported = posterior.to_arviz(X, Y, num_prior_samples=2)
    assert exported["posterior"].attrs["inference_method"] == "variational"
    assert exported["posterior"]["weight"].shape == (1, 1000, 1, 1)
    assert np.isfinite(elpd(az.loo(exported)))
    diagnosis = posterior.diagnose(X, Y)
    assert [finding.name for finding in diagnosis] == ["Convergence", "Pareto k", "Coverage"]
    assert "R-hat" not in str(diagnosis)


def test_chains_that_differ_by_a_swap_of_units_agree_in_function_space():
    model, (x, y) = BNN(mlp(3, 2, 1)), regression_data()
    draws = {
        k: v.unflatten(0, (2, 500))
        for k, v in AutoMeanField(model).posterior(x, y).sample(1000).items()
    }
    for name, axis in (("0.weight", 1), ("0.bias", 1), ("2.weight", 2)):
        draws[name][1] = draws[name][1].flip(axis)
    posterior = Posterior.from_samples(model, draws, group_by_chain=True)
    rhat = az.rhat(posterior.to_arviz(x, y, num_prior_samples=0))
    assert rhat["0.weight"].max() > 1.5
    assert rhat["output"].max() < 1.02
    assert posterior.diagnose(x, y)["R-hat"].status == "ok"
    draws["2.bias"][1] += 1
    assert (
        Posterior.from_samples(model, draws, group_by_chain=True).diagnose(x, y)["R-hat"].status
        == "bad"
    )


def test_a_hand_written_model_exports_its_plates_and_no_factor():
    def model(y):
        mu = pyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.factor("penalty", -mu.abs())
        with pyro.plate("school", 3):
            theta = pyro.deterministic("theta", mu + pyro.sample("z", dist.Normal(0.0, 1.0)), 0)
            pyro.sample("y", dist.Normal(theta, 1.0), obs=y)

    draws = {"mu": torch.randn(6), "z": torch.randn(6, 3)}
    with pytest.warns(pyrobnn.PyrobnnWarning, match="improper prior"):
        exported = Posterior.from_samples(model, draws).to_arviz(Y)
    assert "prior" not in exported
    assert (
        list(exported["log_likelihood"].data_vars)
        == list(exported["observed_data"].data_vars)
        == ["y"]
    )
    for name in ("z", "theta", "y_mean"):
        assert exported["posterior"][name].dims == ("chain", "draw", "school")
    assert exported["posterior"]["theta"].values[0] == pytest.approx(
        (draws["mu"][:, None] + draws["z"]).numpy()
    )


@pytest.mark.parametrize(
    ("noise", "verdict"), [(1.0, "intervals hold"), (0.3, "too narrow"), (3.0, "too wide")]
)
def test_coverage_tells_a_wrong_noise_level(noise, verdict):
    x = torch.randn(500, 1)
    model = BNN(nn.Linear(1, 1, bias=False), likelihood=likelihoods.Gaussian(noise))
    posterior = Posterior.from_samples(model, {"weight": 1 + 0.01 * torch.randn(50)})
    finding = posterior.diagnose(x, x + torch.randn(500, 1))["Coverage"]
    assert verdict in finding.text
    assert (finding.status == "ok") == (noise == 1)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [(likelihoods.Categorical(), 3), (likelihoods.Bernoulli(), 1), (likelihoods.Poisson(), 1)],
)
def test_discrete_targets_drawn_from_the_model_are_covered(likelihood, outputs):
    model, x = BNN(nn.Linear(2, outputs), likelihood=likelihood), 2 * torch.randn(300, 2)
    posterior = AutoMeanField(model).posterior(x)
    y = posterior.predict(x, num_samples=1).sample()[0]
    assert posterior.diagnose(x, y, num_samples=50)["Coverage"].value > 0.85
    exported = posterior.to_arviz(x, y, num_samples=5, num_prior_samples=2)
    assert exported["posterior_predictive"]["y"].shape == (1, 5, 300)
