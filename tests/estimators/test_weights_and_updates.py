import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from torch import nn

from pyrobnn import PyrobnnWarning, priors
from pyrobnn.estimators import BNNClassifier, BNNRegressor, load
from tests.problems import SIGMAS, assert_mean

X, Y = np.array([[-1.0], [0.0], [1.0], [2.0]]), np.array(["no", "yes", "no", "yes"])
RANDOM = np.random.default_rng(0)
LINE = RANDOM.normal(size=(300, 1))
NOISY = LINE[:, 0] + RANDOM.normal(size=300)
QUICK = {"network": 8, "method": "ensemble", "effort": 0.1, "random_state": 0}


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


def assert_exact(fitted, x, y, weights=1):
    """A grid over the slope and the bias of the two logits' difference."""
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 201)] * 2), -1).reshape(-1, 2)
    yes = special.expit(grid @ np.c_[fitted.encode(x), np.ones(len(x))].T)
    density = np.exp(-(grid**2).sum(1) / 4) * (np.where(y == "yes", yes, 1 - yes) ** weights).prod(
        1
    )
    draws = fitted.predict_dist(x).means[..., 1].reshape(8, -1, len(x))
    assert_mean(draws, density @ yes / density.sum(), chained=True)


@pytest.mark.parametrize(
    ("sample_weight", "class_weight", "together"),
    [
        ([0.5, 3.5, 0, 1], None, [0.5, 3.5, 0, 1]),
        ([1, 2, 1, 1], {"no": 4}, [4, 2, 4, 1]),
        ([1, 3, 1, 3], "balanced", [2, 2, 2, 2]),
    ],
)
def test_weights_give_the_exact_posterior(sample_weight, class_weight, together):
    options = {"class_weight": class_weight, "random_state": 0}
    fitted = BNNClassifier(linear, priors.Normal(1.0), "nuts", **options).fit(X, Y, sample_weight)
    assert_exact(fitted, X, Y, np.array(together))


def test_partial_fit_gives_the_exact_posterior_of_all_rows_though_their_array_is_reused():
    fitted = BNNClassifier(linear, priors.Normal(1.0), "nuts", random_state=0)
    x, y = X.copy(), Y.copy()
    encoder = fitted.partial_fit(x, y)._encoder
    x[:], y[:] = 2, "no"
    fitted = pickle.loads(pickle.dumps(fitted)).partial_fit(x[:3], y[:3])
    assert fitted._encoder.features.scalings.equal(encoder.features.scalings)  # it went on
    assert_exact(fitted, np.r_[X, x[:3]], np.r_[Y, y[:3]])


def test_a_warm_start_gives_the_exact_posterior_of_the_new_rows_alone():
    fitted = BNNClassifier(linear, priors.Normal(1.0), "nuts", warm_start=True, random_state=0)
    before = fitted.fit(X, Y).encode(X)
    assert_exact(fitted.fit(X + 1, Y[::-1]), X + 1, Y[::-1])
    np.testing.assert_array_equal(fitted.encode(X), before)


@pytest.mark.filterwarnings("ignore:On the training rows")
@pytest.mark.parametrize("method", ["ensemble", "laplace"])
def test_a_warm_start_keeps_what_was_learned(method):
    fitted = BNNRegressor(**QUICK | {"method": method, "effort": 0.3}).fit(LINE, NOISY)
    before = fitted.predict(LINE)
    fitted.set_params(warm_start=True, effort=1e-3).fit(LINE, NOISY)  # one step
    assert np.std(fitted.predict(LINE) - before) < 0.15 * before.std()


@pytest.mark.slow
def test_the_default_learns_from_parts_and_meets_new_things_in_them():
    table = pd.DataFrame({"x": LINE[:, 0], "town": ["Ash", "Elm"] * 125 + ["Yew"] * 50})
    y = LINE[:, 0] + (table["town"] == "Yew") + 0.1 * (NOISY - LINE[:, 0])
    fitted, scales = BNNRegressor(effort=0.3, random_state=0), []
    for part in slice(150), slice(150, 250), slice(250, 300):
        scales.append(fitted.partial_fit(table[part], y[part]).y_spread_)
        assert fitted.score(table[: part.stop], y[: part.stop]) > 0.98  # the truth gets 0.99
    assert scales[0] == scales[1] != scales[2]  # it went on, and then began again


def test_partial_fit_knows_promised_classes_and_takes_new_ones():
    fitted = BNNClassifier(**QUICK).partial_fit(X, ["no"] * 4, classes=["yes", "no", "maybe"])
    assert [*fitted.classes_] == ["maybe", "no", "yes"]
    assert (fitted.predict(X) == "no").all()
    with pytest.raises(ValueError, match="'never', which is not among the classes"):
        fitted.partial_fit(X[:1], ["never"])
    fitted = BNNClassifier(**QUICK).fit(X, Y).partial_fit([[9.0]] * 3, ["never"] * 3)
    assert fitted.predict([[9.0]]) == "never"


def test_a_pickle_holds_no_training_rows_unless_partial_fit_needs_them():
    saved = pickle.dumps(BNNRegressor(**QUICK).fit(LINE, NOISY))
    assert NOISY[:4].tobytes() not in saved
    with pytest.raises(ValueError, match="partial_fit needs the earlier rows"):
        pickle.loads(saved).partial_fit(LINE, NOISY)


def test_weights_that_shrink_the_table_are_warned_of():
    with pytest.warns(PyrobnnWarning, match="makes 4 rows count as 1,"):
        BNNClassifier(**QUICK).fit(X, Y, [0.25] * 4)


@pytest.mark.parametrize(
    ("options", "weights", "cause"),
    [
        ({}, [1, 1, -1, 1], "Negative .*sample_weight"),
        ({}, [1, 1, np.nan, 1], "sample_weight contains NaN"),
        ({}, [1, 1], r"4 rows, but sample_weight has shape \(2,\)"),
        ({"class_weight": {"No": 2}}, None, r"names \['No'\], but the classes are \['no', 'yes'\]"),
        ({"class_weight": "even"}, None, "class_weight must be"),
    ],
)
def test_a_bad_weight_is_named(options, weights, cause):
    with pytest.raises(ValueError, match=cause):
        BNNClassifier(**options).fit(X, Y, weights)


@pytest.mark.filterwarnings("ignore:On the training rows")
def test_a_conformal_interval_holds_its_mass_in_the_targets_units_under_a_wrong_model():
    fitted = BNNRegressor(**QUICK, noise="constant").fit(LINE, 500 + 100 * NOISY)
    x, new = RANDOM.normal(size=(2, 999, 1))
    y, later = (500 + 100 * own[:, 0] + 300 * RANDOM.normal(size=999) for own in (x, new))
    lower, upper = fitted.predict_interval(x, 0.8, calibration=(x, y))
    assert np.sum((lower - 1e-6 <= y) & (y <= upper + 1e-6)) == 800
    lower, upper = fitted.predict_interval(new, 0.8, calibration=(x, y))
    inside = np.mean((lower <= later) & (later <= upper))
    assert abs(inside - 0.8) < SIGMAS * (2 * 0.8 * 0.2 / 999) ** 0.5


def test_quantiles_are_those_of_each_target():
    fitted = BNNRegressor(**QUICK).fit(LINE, np.c_[NOISY, 1e3 * LINE[::-1]])
    found = fitted.predict_quantiles(LINE[:5], [0.7, 0.01])
    for place, level in enumerate([0.7, 0.01]):
        np.testing.assert_allclose(fitted.predict_dist(LINE[:5]).cdf(found[:, place]), level)


BRIEF = {"effort": 0.004, "random_state": 0}
brief = pytest.mark.filterwarnings("ignore:On the training rows")


def test_whole_weights_do_not_change_how_a_column_is_read():
    notes = [f"a good meal on day {day}" for day in range(60)]
    table = pd.DataFrame({"note": notes, "id": [f"n{row}x" for row in range(60)]})
    with pytest.warns(PyrobnnWarning, match="'id' is different in every row"):
        fitted = BNNClassifier(**BRIEF).fit(table, np.arange(60) % 2, 2)
    assert fitted.column_kinds_ == {"note": "text", "id": "unused"}
    frequencies = BNNClassifier(**QUICK).fit([["Ash"], ["Elm"]], ["no", "yes"], [30, 20])
    assert [*frequencies.predict([["Ash"], ["Elm"]])] == ["no", "yes"]


@brief
def test_rows_of_next_to_no_weight_do_not_set_the_targets_scale():
    y, weights = np.r_[NOISY[:200], [9999] * 100], np.r_[[1] * 200, [1e-9] * 100]
    fitted = BNNRegressor(**QUICK).fit(LINE, y, weights)
    np.testing.assert_allclose(fitted.y_spread_, NOISY[:200].std(), rtol=0.03)


@brief
@pytest.mark.parametrize(
    ("noise", "shift", "factor", "cause"),
    [("constant", 5, 1, "the column 0 is outside its range"), ("count", 0, 99, "targets are far")],
)
def test_rows_that_outgrow_a_model_start_it_afresh_or_get_a_warning(noise, shift, factor, cause):
    x, y = np.r_[LINE[:200], LINE[200:] + shift], (NOISY > 0) * np.r_[[1] * 200, [factor] * 100]
    first = BNNRegressor(noise=noise, **BRIEF).partial_fit(x[:200], y[:200])
    whole, warm = BNNRegressor(noise=noise, **BRIEF).fit(x, y), copy.copy(first)
    np.testing.assert_array_equal(first.partial_fit(x[200:], y[200:]).predict(x), whole.predict(x))
    with pytest.warns(PyrobnnWarning, match=cause):
        warm.set_params(warm_start=True).fit(x, y)


@brief
def test_targets_in_another_order_are_refused_also_after_loading(tmp_path):
    y = pd.DataFrame({"u": NOISY, "v": -NOISY})
    BNNRegressor(**QUICK, warm_start=True).fit(LINE, y).save(tmp_path / "file")
    fitted = load(tmp_path / "file").fit(LINE, y).partial_fit(LINE[:9], y[:9])
    with pytest.raises(ValueError, match="targets must be ordered as in fit"):
        fitted.partial_fit(LINE, y[["v", "u"]])
    with pytest.raises(ValueError, match="targets must be ordered as in fit"):
        fitted.predict_interval(LINE, calibration=(LINE, y[["v", "u"]]))


@brief
def test_a_large_category_whose_codes_lost_their_zeros_gets_a_warning():
    codes = pd.DataFrame({"postcode": np.arange(300) % 60})
    fitted = BNNRegressor(**BRIEF).fit(codes.map("{:05}".format).astype("category"), NOISY)
    with pytest.warns(PyrobnnWarning, match="'postcode' have categories new since fit"):
        fitted.predict(codes)


def test_a_positive_target_too_large_for_float32_is_named():
    with pytest.raises(ValueError, match="needs other units"):
        BNNRegressor(noise="positive").fit(LINE, 1e25 * np.exp(NOISY))
