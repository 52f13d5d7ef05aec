import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from torch import nn

from pyrobnn import plots, priors
from pyrobnn.estimators import BNNClassifier, BNNRegressor
from tests.problems import SIGMAS

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "idle": RANDOM.uniform(size=400),
        "size": RANDOM.uniform(0, 100, 400),
        "town": RANDOM.choice(["Ash", "Elm $\\x$"], 400, p=[0.6, 0.4]),
        "same": 1,
    }
)
PRICE = 2 * TABLE["size"] + 40 * (TABLE["town"] != "Ash") + 30 * RANDOM.normal(size=400)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


@pytest.fixture(scope="module")
def regressor():
    options = {"noise": "constant", "random_state": 0}
    return BNNRegressor(linear, priors.Normal(1.0), "nuts", **options).fit(TABLE, PRICE)


def exact(regressor, contrast):
    """The posterior of a linear function of the weights; so many rows leave the noise known."""
    design, spread = np.c_[regressor.encode(TABLE), np.ones(400)], PRICE.std(ddof=0)
    y = stats.zscore(PRICE)
    noise = np.var(y - design @ np.linalg.lstsq(design, y)[0], ddof=4)
    covariance = np.linalg.inv(design.T @ design / noise + np.eye(5))
    mean = contrast @ covariance @ design.T @ y / noise
    return stats.norm(spread * mean, spread * (contrast @ covariance @ contrast) ** 0.5)


def assert_summarises(row, truth, shift=0.0):
    """An 80% interval's ends, from 400 draws that are worth at least 200."""
    expected = np.array([truth.mean(), *truth.interval(0.8)]) + shift
    np.testing.assert_allclose(row, expected, atol=SIGMAS * 1.7 * truth.std() / 200**0.5)


@pytest.mark.parametrize(("column", "values"), [("size", [10, 80]), ("town", None)])
def test_an_effect_is_the_exact_posterior_of_the_average_prediction(regressor, column, values):
    found = regressor.column_effect(TABLE, column, values, mass=0.8)
    assert [*found.index] == (values or ["Ash", "Elm $\\x$"])
    for value, row in found.iterrows():
        average = np.append(regressor.encode(TABLE.assign(**{column: value})).mean(0), 1)
        assert_summarises(row, exact(regressor, average), PRICE.mean())
    ax = plots.column_effect(found)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), found["mean"])


def test_importance_is_a_slope_times_the_spread_of_its_column(regressor):
    found = regressor.column_importance(TABLE, mass=0.8)
    assert [*found.index] == ["size", "town", "idle", "same"]
    assert not found.loc["same"].any()
    for column, contrast in ("size", [0, 1, 0, 0, 0]), ("town", [0, 0, -0.49, 0.49, 0]):
        truth = exact(regressor, np.array(contrast))
        factor = found["mean"][column] / truth.mean()
        assert factor == pytest.approx(1, abs=SIGMAS / 2 / 400**0.5)  # the error of pairing rows
        assert_summarises(found.loc[column] / factor, truth)
    ax = plots.column_importance(found, most=2)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["town", "size"]
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), found["mean"][1::-1])


def test_a_classifier_is_explained_by_its_probabilities():
    chance = special.expit((TABLE["size"] - 50) / 20)
    labels = np.where(np.random.default_rng(1).random(400) < chance, "dear", "cheap")
    fitted = BNNClassifier(linear, method="ensemble", effort=0.3, random_state=0).fit(TABLE, labels)
    effect = fitted.column_effect(TABLE, "size")
    size, found = effect.loc["dear"].index[3], effect.loc["dear"]["mean"].iloc[3]
    assert found == pytest.approx(fitted.predict_proba(TABLE.assign(size=size))[:, 1].mean())
    assert len(plots.column_effect(effect).get_legend().texts) == 2
    spread = fitted.predict_proba(TABLE.assign(town="Ash", idle=0.5))[:, 1].std()
    assert fitted.column_importance(TABLE)["mean"]["size"] == pytest.approx(spread, rel=0.1)


def test_several_targets_of_an_array_are_explained_each_in_its_units():
    x = TABLE[["idle", "size"]].to_numpy()
    fitted = BNNRegressor(linear, method="ensemble", noise="constant", random_state=0)
    fitted.fit(x, x[:, ::-1] + [5, 0.05] * np.random.default_rng(1).normal(size=x.shape))
    importance = fitted.column_importance(x)["mean"]
    np.testing.assert_allclose([importance[0, 1], importance[1, 0]], x.std(0)[::-1], rtol=0.1)
    assert fitted.column_effect(x, 1, [40])["mean"][0, 40] == pytest.approx(40, abs=2)


@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("Size", None, "no column 'Size'"),
        ("town", ["Yew"], "never held"),
        ("size", [], "no values"),
    ],
)
def test_what_cannot_be_tried_is_named(regressor, column, values, cause):
    with pytest.raises(ValueError, match=cause):
        regressor.column_effect(TABLE, column, values)
