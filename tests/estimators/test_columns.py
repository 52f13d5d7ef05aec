import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from pyrobnn import PyrobnnWarning
from pyrobnn.estimators import targets
from pyrobnn.estimators.columns import Encoder, as_table

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.normal(size=60)
COLOURS = RANDOM.choice(["red", "green", "blue"], 60)


def encoded(train, test=None):
    table = as_table(train)
    return Encoder(table)(table if test is None else as_table(test))


def column(cells, **options):
    return pd.DataFrame({"a": pd.Series(cells, **options)})


@given(st.integers(-100, 100), st.floats(-1e3, 1e3))
def test_units_and_origin_do_not_matter(power, shift):
    rescaled = (NUMBERS + shift) * 10.0**power
    np.testing.assert_allclose(encoded(column(rescaled)), encoded(column(NUMBERS)), atol=1e-8)


@given(st.lists(st.floats(-1e30, 1e30, width=64) | st.just(np.nan), min_size=2, max_size=30))
@pytest.mark.filterwarnings("ignore:.*has no values")
def test_any_numbers_become_small_and_keep_their_order(cells):
    values, found = np.array(cells), encoded(column(cells))
    assert np.abs(found).max() <= len(cells) ** 0.5
    known = ~np.isnan(values)
    assert (np.diff(found[known, 0][values[known].argsort()]) >= 0).all()


def test_an_outlier_does_not_swamp_its_column():
    found = encoded(column([*NUMBERS, 1e12]))[:, 0]
    assert found[:-1].std() > 0.05
    assert np.corrcoef(found[:-1], NUMBERS)[0, 1] > 0.99


def test_a_missing_number_is_the_centre_and_has_a_mark():
    found = encoded(column([np.nan, *NUMBERS]))
    np.testing.assert_allclose(found[0], [0, 1])
    np.testing.assert_allclose(found[1:], np.c_[encoded(column(NUMBERS)), np.zeros(60)])


def test_categories_are_indicators_and_an_unseen_one_has_none():
    np.testing.assert_array_equal(encoded(column(COLOURS)), pd.get_dummies(COLOURS))
    np.testing.assert_array_equal(
        encoded(column(COLOURS), column(["teal", None])), np.zeros((2, 3))
    )


def test_an_unseen_category_joins_the_rare_ones():
    train = column([*COLOURS, "teal", "pink"])
    np.testing.assert_array_equal(encoded(train, column(["plum"])), encoded(train)[-1:])


def test_a_code_is_the_same_category_after_a_missing_value_made_it_a_float():
    train = column([1, 2, 3] * 4, dtype="category")
    np.testing.assert_array_equal(encoded(train, column([2.0, np.nan]))[0], [0, 1, 0])


WHOLE = np.arange(60) % 7
SAME_AS_WHOLE = {
    "float32": WHOLE.astype("float32")[:, None],
    "lists": [[int(value)] for value in WHOLE],
    "sparse": sparse.csr_array(WHOLE[:, None]),
    "old dates": column(np.datetime64("1500-01-01", "s") + WHOLE * np.timedelta64(1, "D")),
    "objects": column(WHOLE, dtype=object),
    "nullable": column(WHOLE, dtype="Int64"),
    "dates": column(pd.Timestamp("2020-01-01") + pd.to_timedelta(WHOLE, "D")),
    "periods": column(pd.Period("2020-01-01") + WHOLE),
    "durations": column(pd.to_timedelta(WHOLE, "h")),
    "another index": column(WHOLE).set_axis(np.arange(60) // 2),
    "beside constants": column(WHOLE).assign(b=3.0, c="same"),
}


@pytest.mark.parametrize("name", SAME_AS_WHOLE)
def test_numbers_held_another_way_are_encoded_alike(name):
    np.testing.assert_allclose(encoded(SAME_AS_WHOLE[name]), encoded(column(WHOLE)), atol=1e-8)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_text_held_another_way_is_encoded_alike(dtype):
    cells = [None, None, *COLOURS]
    np.testing.assert_array_equal(encoded(column(cells, dtype=dtype)), encoded(column(cells)))


def test_numbers_that_a_question_mark_turned_into_text_are_numbers():
    text = "\n".join(["a", "?", *map(str, NUMBERS)])
    with pytest.warns(PyrobnnWarning, match=r"'a' is read as numbers, with \['\?'\] as missing"):
        found = encoded(pd.read_csv(io.StringIO(text)))
    np.testing.assert_allclose(found, encoded(column([np.nan, *NUMBERS])), atol=1e-8)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [([f"id{n}" for n in range(60)], "is different in every row"), ([None] * 60, "has no values")],
)
def test_a_column_that_tells_nothing_is_left_out_with_a_warning(cells, cause):
    with pytest.warns(PyrobnnWarning, match=f"'b' {cause}"):
        found = encoded(column(NUMBERS).assign(b=cells))
    np.testing.assert_array_equal(found, encoded(column(NUMBERS)))


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (column([[1], [2]]), None, "'a' cannot be used: it holds a list"),
        (column([1j, 2j]), None, "'a' cannot be used: it holds a complex"),
        (column([1, np.inf]), None, "'a' is infinite in row 1"),
        (column(NUMBERS), column(["many"]), "'a' must hold numbers"),
        (column(NUMBERS), SAME_AS_WHOLE["dates"], "'a' must hold numbers.*dates"),
        (NUMBERS, None, "Reshape"),
    ],
)
def test_what_cannot_be_used_is_named(train, test, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        encoded(train, test)


def test_text_with_too_many_values_is_warned_of():
    with pytest.warns(PyrobnnWarning, match="'a' has 60 values, such as 'id0'.*parse them"):
        encoded(column([f"id{row}" for row in range(60)] * 2))


@pytest.mark.filterwarnings("ignore:.*is read as numbers")
@pytest.mark.parametrize(
    ("train", "new", "cause"),
    [
        (COLOURS, ["teal", "plum"], r"Most rows of the column 'a' .*\['teal', 'plum'\]"),
        (COLOURS, [None, None], "'a' is empty, though it was never missing"),
        (NUMBERS, [np.nan], "'a' is empty, though it was never missing"),
        (NUMBERS, ["?", "1"], r"'a' has \['\?'\], which are not numbers"),
        (["?", *"123456789"], ["?", "3 kg"], r"'a' has \['3 kg'\], which are not numbers"),
    ],
)
def test_cells_that_would_be_lost_in_a_new_table_are_warned_of(train, new, cause):
    def read(cells):
        encoder.check(column(cells))
        return encoder(column(cells))

    encoder = Encoder(column(train))
    read(train)
    with pytest.warns(PyrobnnWarning, match=cause):
        read(new)


def test_numbered_columns_in_another_order_are_refused():
    table = pd.DataFrame(NUMBERS.reshape(30, 2))
    with pytest.raises(ValueError, match=r"ordered as in fit, \[0, 1\]"):
        Encoder(table).check(table[[1, 0]])


def test_a_wild_target_hardly_moves_the_centre_and_spread():
    values = np.tile(NUMBERS, 20)
    assert targets.centre_and_spread(values) == pytest.approx((values.mean(), values.std()))
    wild = targets.centre_and_spread(np.append(values, 1e9))
    assert wild == pytest.approx((values.mean(), values.std()), abs=0.05)


def test_graded_targets_cannot_get_a_density_above_one_over_their_gap():
    floor = targets.least_noise(WHOLE * 0.5)
    assert 0.99 < 0.5 / (floor * np.sqrt(2 * np.pi)) <= 1
