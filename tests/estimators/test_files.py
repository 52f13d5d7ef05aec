import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import pyrobnn
from pyrobnn import estimators, priors
from pyrobnn.estimators import BNNClassifier, BNNRegressor
from tests.estimators.tables import shops

FILES = Path(__file__).parents[1] / "files"
EXPECTED = json.loads((FILES / "estimators.json").read_text())
QUICK = {"effort": 0.004, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:On the training rows", "ignore:.*read as numbers")


def reopened(fitted, folder, **code):
    fitted.save(folder / "estimator")
    return estimators.load(folder / "estimator", **code)


@pytest.mark.parametrize("noise", ["mixture", "positive"])
def test_the_default_opens_whole_and_can_go_on(noise, tmp_path):
    (table, y), new = shops(120), shops(9, seed=1)[0]
    fitted = BNNRegressor(noise=noise, warm_start=True, **QUICK).fit(table, y)
    state, opened = torch.get_rng_state(), reopened(fitted, tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert opened.get_params() == fitted.get_params()
    kinds = ["number", "category", "date", "number as text", "category", "text"]
    assert [*opened.column_kinds_.values()] == kinds
    np.testing.assert_array_equal(opened.predict_quantiles(new), fitted.predict_quantiles(new))
    np.testing.assert_array_equal(*(own.fit(table, y).predict(new) for own in (opened, fitted)))


LABELS = {
    "text": np.array(["a", "bb"]),
    "objects": np.array(["a", "bb"], object),
    "booleans": np.array([False, True]),
    "small integers": np.array([3, 7], np.int8),
    "dates": np.array(["2020-01-01", "2021-01-01"], "M8[us]"),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_keep_their_type(name, tmp_path):
    x, y = np.eye(4), LABELS[name][[0, 1, 1, 0]]
    weights = None if name == "dates" else {LABELS[name][0]: 2.0}
    fitted = BNNClassifier(method="ensemble", class_weight=weights, **QUICK).fit(x, y)
    opened = reopened(fitted, tmp_path)
    np.testing.assert_array_equal(opened.classes_, fitted.classes_, strict=True)
    np.testing.assert_array_equal(opened.predict_proba(x), fitted.predict_proba(x))
    assert opened.class_weight == weights


def test_code_must_be_given_again(tmp_path):
    code = {"network": nn.Linear, "prior": priors.StudentT()}
    table, y = shops(40, is_plain=True)
    fitted = BNNRegressor(**code, method="laplace", **QUICK).fit(table, np.c_[y, -y])
    with pytest.raises(ValueError, match=r"needs the keywords \['network', 'prior'\]"):
        reopened(fitted, tmp_path)
    opened = reopened(fitted, tmp_path, **code)
    np.testing.assert_allclose(opened.predict(table, True), fitted.predict(table, True), rtol=1e-12)


def test_another_kind_of_file_is_named():
    with pytest.raises(ValueError, match=r"not a pyrobnn estimator. Open it with pyrobnn\.load"):
        estimators.load(FILES / "v1-default-posterior.safetensors")


def test_a_file_of_version_1_predicts_as_it_did():
    opened = estimators.load(FILES / "v1-estimator.safetensors")
    np.testing.assert_allclose(opened.predict(shops(9, seed=1)[0]), EXPECTED["file"], rtol=1e-6)


def test_a_pickle_of_the_first_release_reads_a_table_as_it_did_and_can_be_saved(tmp_path):
    opened = pickle.loads((FILES / "v1-table-regressor.pickle").read_bytes())
    new = shops(9, seed=1, is_plain=True)[0]
    for own in opened, reopened(opened, tmp_path):
        np.testing.assert_allclose(own.predict(new), EXPECTED["pickle"], rtol=1e-6)


def test_a_posterior_of_the_first_default_opens_with_the_model_of_todays():
    fitted = BNNRegressor(**QUICK).fit(*shops(1300, is_plain=True))
    posterior = pyrobnn.load(FILES / "v1-default-posterior.safetensors", fitted.posterior_.model)
    found = posterior.predict(fitted.encode(shops(9, seed=1, is_plain=True)[0])).mean
    np.testing.assert_allclose(found, EXPECTED["posterior"], rtol=1e-6)


def test_a_polars_table_gives_what_a_pandas_one_does():
    table, y = shops(60, is_plain=True)
    table["code"] = pd.Categorical(np.arange(60) % 3).rename_categories(str)
    columns = {n: own.astype(object).where(own.notna(), None).tolist() for n, own in table.items()}
    other = pl.DataFrame(columns).with_columns(pl.col("code").cast(pl.Categorical))
    first, second = (
        BNNRegressor(8, method="ensemble", **QUICK).fit(*own)
        for own in ((table, y), (other, pl.Series(y.to_numpy())))
    )
    assert second.column_kinds_ == first.column_kinds_
    np.testing.assert_allclose(second.predict(other), first.predict(table))
