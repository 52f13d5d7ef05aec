"""The code that talks to ArviZ, on NumPy arrays alone. CI also runs this file under ArviZ 1.x."""

import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.arviz_import import az, elpd

if importlib.util.find_spec("torch") is None:  # the package's own __init__ imports it
    sys.modules["pyrobnn"] = package = types.ModuleType("pyrobnn")
    package.__path__ = [str(Path(__file__).parents[2] / "pyrobnn")]

from pyrobnn import diagnostics

X, Y = np.array([1.0, 2.0, 3.0]), np.array([1.0, 2.0, 2.0])


@pytest.fixture
def weights():
    return np.random.default_rng(0).normal(11 / 15, 15**-0.5, (4, 1000, 1))


def diagnose(weights, y=Y, **options):
    defaults = {"method": "mcmc", "settings": {}, "sample_stats": {}, "coverage": {}}
    return diagnostics.diagnose(
        predictions={"y": weights * X},
        log_likelihood={"y": stats.norm.logpdf(y, weights * X)},
        **{**defaults, **options},
    )


def test_an_export_works_in_arviz_after_a_netcdf_round_trip(weights, tmp_path):
    groups = {
        "posterior": {"f/0.weight": weights},
        "log_likelihood": {"y": stats.norm.logpdf(Y, weights * X)},
        "posterior_predictive": {"y": weights * X},
        "sample_stats": {"diverging": np.zeros((4, 1000), bool)},
        "observed_data": {"y": Y},
        "prior": {},
    }
    built = diagnostics.build_inference_data(groups, {"y": ["row"]}, {"inference_method": "mcmc"})
    built.to_netcdf(tmp_path / "run.nc")
    loaded = az.from_netcdf(tmp_path / "run.nc")
    assert loaded["log_likelihood"]["y"].dims == ("chain", "draw", "row")
    assert loaded["observed_data"]["y"].dims == ("row",)
    assert loaded["posterior"].attrs["inference_method"] == "mcmc"
    assert float(az.summary(loaded, round_to=4)["mean"].iloc[0]) == pytest.approx(
        weights.mean(), abs=1e-3
    )
    assert float(az.rhat(loaded)["f.0.weight"][0]) < 1.01
    assert float(az.ess(loaded)["f.0.weight"][0]) > 3000
    # Four standard errors of the estimate from 4,000 draws.
    assert elpd(az.loo(loaded)) == pytest.approx(-3.6866, abs=0.15)


def test_ess_is_that_of_an_autoregressive_chain():
    noise = np.random.default_rng(0).normal(size=(4, 2000, 20))
    for step in range(1, 2000):
        noise[:, step] = 0.8 * noise[:, step - 1] + 0.6 * noise[:, step]
    ess, _ = diagnostics.ess_and_rhat(noise)
    assert ess.mean() == pytest.approx(8000 * 0.2 / 1.8, abs=4 * ess.std() / 20**0.5)


def test_exact_draws_pass(weights):
    diagnosis = diagnose(0.7 + (weights - 0.7) / 3)
    assert [(f.name, f.status) for f in diagnosis] == [
        ("R-hat", "ok"),
        ("ESS", "ok"),
        ("Pareto k", "ok"),
    ]
    assert diagnosis.ok


def test_each_fault_is_found_and_has_advice(weights):
    apart, sticky = weights + np.arange(4)[:, None, None], np.repeat(weights[:, :10], 100, axis=1)
    narrow = {"y": diagnostics.Coverage(np.arange(200) < 120, False)}
    for name, diagnosis in {
        "R-hat": diagnose(apart),
        "ESS": diagnose(sticky),
        "Divergences": diagnose(weights, sample_stats={"diverging": weights[..., 0] > 1.2}),
        "Coverage": diagnose(weights, coverage=narrow),
    }.items():
        assert diagnosis[name].status == "bad"
        assert not diagnosis.ok
        assert " ".join(str(diagnosis).split()).count(diagnosis[name].advice[:20]) >= 1


def test_what_a_sound_run_can_have_is_only_a_note(weights):
    outlier = diagnose(weights, y=np.array([1.0, 2.0, 12.0]))
    assert outlier["Pareto k"].value > 0.7
    rare = diagnose(weights, sample_stats={"diverging": weights[..., 0] == weights.max()})
    generous = diagnose(weights, coverage={"y": diagnostics.Coverage(np.arange(2000) > 50, False)})
    for name, diagnosis in {"Pareto k": outlier, "Divergences": rare, "Coverage": generous}.items():
        assert diagnosis[name].status == "note"
        assert diagnosis.ok


def test_too_little_evidence_is_not_taken_for_health(weights):
    assert diagnose(weights[:1])["R-hat"].status == "note"
    assert diagnose(weights[:, :2])["ESS"].status == "bad"
    assert diagnose(0 * weights)["ESS"].status == "bad"
    assert diagnose(weights[:, :1].repeat(50, 1))["R-hat"].status == "bad"


def test_loo_reads_the_first_log_likelihood_and_finds_the_others_by_name(weights, tmp_path):
    y, z = stats.norm.logpdf(Y, weights * X), stats.norm.logpdf(Y, weights * X, 2)[..., :2]
    groups = {
        "posterior": {"chain": weights, "row": weights[..., 0]},
        "log_likelihood": {"joint": y, "z": z},
        "observed_data": {"z": Y[:2]},
        "predictions": {"z": weights},
    }
    dims = {"joint": ["row"], "z": ["row"], "chain": ["draw"]}
    kept = {f"{group}/z": np.array([True, False, True]) for group in groups if group[0] != "p"}
    built = diagnostics.build_inference_data(groups, dims, {}, kept, {"row": ["a", "b", "c"]})
    built.to_netcdf(tmp_path / "run.nc")
    exported = az.from_netcdf(tmp_path / "run.nc")
    assert exported["observed_data"]["row_dim"].values.tolist() == ["a", "c"]
    for name, terms in ((None, y), ("z", z)):
        expected = diagnostics.leave_one_out(terms, 1.0)[0].sum()
        assert elpd(az.loo(exported, var_name=name, reff=1.0)) == pytest.approx(expected)
