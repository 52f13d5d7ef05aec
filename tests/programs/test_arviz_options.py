"""Names, labels and new predictions in the export, and the sampler's printed summary."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import summary
from torch import nn

import pyrobnn
from pyrobnn import BNN, Posterior, PyrobnnWarning, guides
from tests.arviz_import import az, elpd
from tests.problems import ONE_WEIGHT
from tests.programs.helpers import exported, nuts, pointwise

X, Y = ONE_WEIGHT.data


def two_sites(plate="data", other="data", latent="w"):
    def model(y=None, z=None):
        with pyro.plate("chain", 2):
            w = pyro.sample(latent, dist.Normal(0.0, 1.0))
        first = pyro.plate(plate, 3)
        with first:
            pyro.sample("y", dist.Normal(w[0], 1.0), obs=y)
        with first if other == plate else pyro.plate(other, 3):
            pyro.sample("z", dist.Normal(w[1], 2.0), obs=z)

    return model


@pytest.mark.parametrize(
    "names",
    [
        {},
        {"other": "more"},
        {"other": "row"},
        {"plate": "draw"},
        {"latent": "row"},
        {"latent": "draw"},
    ],
)
def test_loo_needs_no_argument_whatever_the_names(names, tmp_path):
    model, w = two_sites(**names), 0.3 * torch.randn(200, 2)
    posterior = Posterior.from_samples(model, {names.get("latent", "w"): w}, Y, -Y)
    exported(posterior, Y, -Y).to_netcdf(tmp_path / "run.nc")
    found = az.from_netcdf(tmp_path / "run.nc")
    y, z = dist.Normal(w[:, :1], 1.0).log_prob(Y), dist.Normal(w[:, 1:], 2.0).log_prob(-Y)
    is_one_plate = names.get("plate") == names.get("other")
    torch.testing.assert_close(pointwise(found), y + z if is_one_plate else torch.cat([y, z], 1))
    for terms, name in ((pointwise(found), None), (z, "z")):
        plain = -(-terms).logsumexp(0).sum() + terms.shape[1] * np.log(200)
        assert elpd(az.loo(found, var_name=name)) == pytest.approx(float(plain), abs=0.05)
    assert len(az.summary(found)) == 8
    assert posterior.diagnose(Y, -Y)["Pareto k (z)"].status == "ok"


def test_coords_and_dims_label_the_rows_that_are_kept():
    model = BNN(nn.Linear(1, 2), ignore=float("nan"))
    y = torch.tensor([[1.0, 2.0], [np.nan, np.nan], [3.0, np.nan]])
    posterior = guides.AutoMeanField(model).posterior(X, y)
    labels = {"patient": ["ann", "bob", "cy"], "test": ["iron", "zinc"]}
    found = exported(posterior, X, y, coords=labels, dims={"y": ["patient", "test"]})
    assert found["observed_data"]["y"].sel(patient="cy", test="iron") == 3
    for group in ("log_likelihood", "posterior_predictive", "prior_predictive"):
        assert found[group]["patient"].values.tolist() == ["ann", "cy"]
    assert found["posterior"]["output"]["patient"].values.tolist() == labels["patient"]
    by_plate = exported(posterior, X, y, coords={"data": labels["patient"]})
    assert by_plate["log_likelihood"]["row"].values.tolist() == ["ann", "cy"]
    with pytest.raises(ValueError, match="2 labels for 'row', which has 3"):
        exported(posterior, X, y, coords={"row": ["ann", "cy"]})
    with pytest.raises(ValueError, match="dims has 'target'"):
        exported(posterior, X, y, dims={"target": ["patient"]})
    with pytest.warns(PyrobnnWarning, match=r"labels for \['rows'\]"):
        exported(posterior, X, y, coords={"rows": [1, 2, 3]})


@pytest.mark.parametrize("kind", ["guide", "draws", "mixture"])
def test_predictions_come_from_the_exported_draws(kind):
    model = BNN(nn.Linear(1, 1, bias=False), likelihood=pyrobnn.likelihoods.Gaussian(1e-4))
    posterior = guides.AutoMeanField(model, init_scale=1.0).posterior(X, Y)
    if kind == "draws":
        posterior = Posterior.from_samples(
            model, {"weight": torch.randn(2, 10, 1, 1)}, group_by_chain=True
        )
    elif kind == "mixture":
        posterior = pyrobnn.Mixture([posterior, posterior])
    new = np.array([[10.0], [20.0]])
    forms = [new, (new,)]
    if kind == "draws":
        forms += [posterior.predict(new), {"y": posterior.predict(new).sample()}]
    for form in forms:
        found = exported(
            posterior, X, Y, predictions=form, num_samples=20, coords={"new_row": ["a", "b"]}
        )
        weights, predicted = found["posterior"]["weight"].values[..., 0], found["predictions"]["y"]
        np.testing.assert_allclose(predicted, weights * new[:, 0], atol=1e-3)
        assert predicted["new_row"].values.tolist() == ["a", "b"]


def test_a_model_keeps_its_own_argument_of_an_options_name():
    def model(y=None, coords=0.0, resample=0.0):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(w + coords + resample, 1.0), obs=y)

    posterior = Posterior.from_samples(model, {"w": torch.zeros(2)})
    assert posterior.predict(coords=1.0, resample=2.0).mean == 3
    assert (exported(posterior, torch.tensor(0.0), coords=4.0)["posterior"]["y_mean"] == 4).all()


def test_the_summary_has_pyros_figures_after_the_predictions(capsys):
    x = torch.randn(30, 1)
    mcmc = nuts(ONE_WEIGHT.model(), x, x[:, 0], draws=50)
    mcmc.summary(0.8, max_rows=5)
    header, *lines = capsys.readouterr().out.strip().splitlines()
    assert header.split() == ["mean", "std", "median", "10.0%", "90.0%", "n_eff", "r_hat"]
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    weights = mcmc.get_samples(True)["weight"]
    theirs = summary(
        {"weight[0,0]": weights[..., 0, 0], "y_mean[0]": weights[..., 0, 0] * x[0]}, 0.8
    )
    for name, columns in theirs.items():
        assert list(map(float, rows[name])) == pytest.approx(
            list(map(float, columns.values())), abs=0.011
        )
    assert next(iter(rows)) == "y_mean[0]"
    assert len(lines) < 10
    assert lines[-1] == "Number of divergences: 0"


@pytest.mark.parametrize("count", [1, 3])
def test_a_few_stored_draws_are_a_fair_choice_that_follows_the_seed(count):
    posterior = Posterior.from_samples(ONE_WEIGHT.model(), {"weight": torch.arange(10.0)})
    drawn = torch.stack([posterior.sample(count, seed=seed)["weight"] for seed in range(600)])
    shares = (drawn[..., None] == torch.arange(10)).float().sum(1)
    assert (shares.mean(0) - count / 10).abs().max() < 4 * (
        count / 10 * (1 - count / 10) / 600
    ) ** 0.5
    for seed in range(5):
        assert posterior.predict(X[:1], num_samples=count, seed=seed).means[:, 0].equal(drawn[seed])
    assert posterior.sample(10)["weight"].tolist() == list(range(10))
