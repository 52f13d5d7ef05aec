"""A typed cell gives what the clean cell gives, or a message with the column and the cause."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyrobnn import PyrobnnWarning
from pyrobnn.estimators import targets
from pyrobnn.estimators.columns import Encoder
from tests.estimators.test_columns import column, encoded

pytestmark = pytest.mark.filterwarnings("ignore:.*is read as numbers")

DAYS = pd.date_range("2024-01-01", periods=60)
SWAP = str.maketrans(".,", ",.")
NOTATIONS = {
    "plain": "{:.2f}".format,
    "percent": "{:.2f} %".format,
    "dollars": lambda v: f"{'-' * (v < 0)}${abs(v):,.2f}",
    "comma": lambda v: f"{v:.2f}".translate(SWAP),
    "euros": lambda v: f"{v:,.2f}\xa0€".translate(SWAP),
    "spaces": lambda v: f" {v:,.2f} ".replace(",", "\u202f").replace("-", "−"),
    "swiss": lambda v: f"{v:,.2f}".replace(",", "'"),
    "unit": "{:.2f}kg".format,
    "scientific": "{:.12E}".format,
}


def read(train, new):
    return Encoder(column(train)).numbers(column(new))[:, 0]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=8, unique=True))
@pytest.mark.parametrize("notation", NOTATIONS)
def test_numbers_in_any_notation_are_read_alike_in_fit_and_for_one_row(notation, cents):
    values = np.array(cents) / 100
    cells = [*map(NOTATIONS[notation], values.tolist())]
    np.testing.assert_allclose(encoded(column(cells)), encoded(column(values)), atol=1e-8)
    np.testing.assert_allclose(read(cells, cells[:1]), values[:1])


@pytest.mark.parametrize("mark", ["?", "N/A", " ", "-"])
def test_a_few_integers_with_many_gaps_are_numbers(mark):
    np.testing.assert_array_equal(read(["1", "2", "30", mark], ["15", mark]), [15, np.nan])


def test_the_training_rows_settle_what_one_cell_leaves_open():
    assert read(["1,5", "2,25"], ["1,234"]) == 1.234
    assert read(["1,234.5", "2"], ["1,234"]) == 1234
    assert read(np.arange(5.0), ["1,5"]) == 1.5
    assert read(DAYS.strftime("%d.%m.%Y"), ["01.02.2024"]) == read(DAYS, DAYS[31:32])


@pytest.mark.parametrize(
    "style",
    ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d %H:%M"],
)
def test_dates_as_text_are_dates(style):
    text = DAYS.strftime(style)
    np.testing.assert_allclose(encoded(column(text)), encoded(column(DAYS)), atol=1e-8)
    np.testing.assert_array_equal(read(DAYS, text), read(DAYS, DAYS))


@pytest.mark.parametrize(
    ("train", "new", "cause"),
    [
        (DAYS, ["01.02.2024", "09.02.2024"], "'a' is ambiguous: '01.02.2024' may be 2024-01-02 or"),
        (["01/02/2024", "03/04/2024"], None, "'a' is ambiguous"),
        (
            DAYS.strftime("%d/%m/%Y"),
            ["02/01/2024", "01/13/2024"],
            "one format; it has '01/13/2024'",
        ),
        (["01/01/2024", "02/02/2024"], ["01/02/2024"], "'a' is ambiguous"),
        (DAYS, ["soon"], "'a' must hold dates"),
        (["1,234", "12"], None, "'a' is ambiguous: '1,234' may be 1234.0 or 1.234"),
        (np.arange(5.0), ["15%"], "'a' must hold numbers.*15%"),
        (["5%", "7%"], [0.05], "'a' held percentages"),
    ],
)
def test_what_has_two_readings_is_refused(train, new, cause):
    with pytest.raises(ValueError, match=cause):
        read(train, new)


def test_numbers_in_several_units_are_not_taken_for_one():
    cells = [f"{n} {unit}" for n in range(1, 9) for unit in ("g", "kg")] * 2
    with pytest.warns(PyrobnnWarning, match="'a' has 16 values.*read as categories"):
        assert Encoder(column(cells)).kinds == ["category"]


def test_case_and_spaces_do_not_make_a_new_category():
    clean = ["Elm", "Ash"] * 4
    np.testing.assert_array_equal(
        read(clean, ["elm", "Elm ", " ASH"]), read(clean, ["Elm", "Elm", "Ash"])
    )
    with pytest.warns(PyrobnnWarning, match="'a' has labels that differ.*'elm' as 'Elm'"):
        found = encoded(column([*clean, "elm", "ash "]))
    np.testing.assert_array_equal(found, encoded(column([*clean, "Elm", "Ash"])))
    for kept_apart in (column(["Elm", "elm"] * 2, dtype="category"), column(["a", "A"] * 2)):
        np.testing.assert_array_equal(encoded(kept_apart).sum(0), [2, 2])


def test_typed_targets():
    amounts = pd.Series([f"{n / 4}".translate(SWAP) for n in range(300)])
    np.testing.assert_array_equal(targets.real_values("y", amounts), np.arange(300) / 4)
    with pytest.raises(ValueError, match=r"y has '\?' in row 2"):
        targets.real_values("y", pd.Series(["1", "2", "?"]))
    with pytest.raises(ValueError, match="Use BNNRegressor"):
        targets.classes_of("y", amounts)
    labels = pd.Series(["no", "No", "yes", "yes "])
    with pytest.raises(ValueError, match="differ only in their typing"):
        targets.classes_of("y", labels)
    assert len(targets.classes_of("y", labels.astype("category"))) == 4


@pytest.mark.parametrize("typed", ["Zu\u0308rich", "Zürich.", "Ｚürich"])
def test_a_label_typed_another_way_is_the_same_category(typed):
    clean = pd.DataFrame({"town": ["Zürich", "Bern"] * 3})
    other = pd.DataFrame({"town": [typed, *clean["town"][1:]]})
    with pytest.warns(PyrobnnWarning, match="count as one"):
        encoder = Encoder(other)
    np.testing.assert_array_equal(encoder(other), Encoder(clean)(clean))
