"""From a table, as people hold it, to a network's standardised inputs."""

import math
from collections.abc import Hashable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from scipy import sparse
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, RobustScaler, StandardScaler
from sklearn.utils import check_array

from pyrobnn.core.memory import require_memory
from pyrobnn.errors import warn
from pyrobnn.estimators import typed_cells
from pyrobnn.estimators.features import LINEAR_RANGE, Features
from pyrobnn.estimators.typed_cells import Notation, spelling

Kind = Literal["number", "number as text", "date", "duration", "category", "unused"]

_MOST_CATEGORIES = 50
_NUMERIC_SHARE = 0.9  # of a text column's cells
_MISSING = "<missing>"
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("us")
_NARROWER = "Use fewer rows or columns, or pass categories as they are."
_FEWEST_MIXED = 10  # values, for numbers in several units to be worth a warning
# What pandas calls the contents of a column.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal", "boolean"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    **dict.fromkeys(("categorical", "interval", "time"), "category"),
}


def as_table(X: Any) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame) and X.size:
        return X
    if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):  # such as Polars'
        return as_table(pd.DataFrame({name: X[name].to_numpy() for name in X.columns}))
    if sparse.issparse(X):
        require_memory(8 * math.prod(X.shape), torch.device("cpu"), "X, made dense,", _NARROWER)
        X = X.toarray()
    if np.ma.is_masked(X):
        return pd.DataFrame(X)
    dtype = object if isinstance(X, list | tuple) else None
    return pd.DataFrame(check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X"))


class Encoder:
    """Learns each column's kind and scale from the training table."""

    _formats: Mapping[int, Any] = {}  # of the columns whose numbers or dates were text

    def __init__(self, table: pd.DataFrame) -> None:
        kinds, formats, cells = zip(*(_learned(*named) for named in table.items()), strict=True)
        self.kinds: list[Kind] = list(kinds)
        self._formats = {place: own for place, own in enumerate(formats) if own}
        self._known = [set(map(_label, own)) for own in cells]
        read = pd.DataFrame({n: self._cells(n, *named) for n, named in enumerate(table.items())})
        for place, column in read.items():
            if column.nunique(dropna=False) < 2:
                self.kinds[place] = "unused"
        self._names = list(table.columns)
        used = [place for place, kind in enumerate(self.kinds) if kind != "unused"]
        categories = [place for place in used if self.kinds[place] == "category"]
        numbers = [place for place in used if place not in categories]
        scaler = make_pipeline(
            RobustScaler(quantile_range=(10, 90), unit_variance=True),
            FunctionTransformer(_compressed),
            StandardScaler(),
            SimpleImputer(strategy="constant", fill_value=0.0, add_indicator=True),
        )
        one_hot = OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=2,
            max_categories=_MOST_CATEGORIES,
            sparse_output=False,
        )
        # RobustScaler takes a spread below 1e-15 for none, and a column may be all but constant.
        self._origins = read[numbers].median()
        self._units = (read[numbers] - self._origins).abs().replace(0, np.nan).median().fillna(1)
        steps = [("numbers", scaler, numbers), ("categories", one_hot, categories)]
        with config_context(transform_output="default"):
            self._transformer = ColumnTransformer(steps).fit(self._in_units(read))

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        return self.features(torch.from_numpy(self.numbers(table))).numpy()

    def numbers(self, table: pd.DataFrame) -> np.ndarray:
        """A column of float64 for each of the table's: seconds for times, codes for categories."""
        if self.is_numeric and all(dtype.kind in "fiub" for dtype in table.dtypes):
            values = np.array(table.to_numpy(float, na_value=np.nan))
            if not np.isinf(values).any():
                return values
        cells = [self._cells(place, *named) for place, named in enumerate(table.items())]
        for place, (codes, other) in self._codes.items():
            cells[place] = np.array([codes.get(label, other) for label in cells[place]])
        return np.stack(cells, 1, dtype=float)

    @property
    def is_numeric(self) -> bool:
        return {*self.kinds} <= {"number", "unused"}

    @cached_property
    def _codes(self) -> dict[int, tuple[dict[str, int], int]]:
        """For each column of categories, the code of each common one, and that of all others."""
        _, one_hot, places = self._transformer.transformers_[1]
        found = {}
        for number, place in enumerate(places):
            rare = one_hot.infrequent_categories_[number]
            common = sorted({*one_hot.categories_[number]} - {*(() if rare is None else rare)})
            codes = {label: code for code, label in enumerate(common)}
            found[place] = codes, -1 if rare is None else len(common)
        return found

    @cached_property
    def features(self) -> Features:
        _, scaler, places = self._transformer.transformers_[0]
        scalings, indicated = np.zeros((4, 0)), []
        if places:
            robust, _, standard, imputer = (step for _, step in scaler.steps)
            origins, units = (own[places].to_numpy(float) for own in (self._origins, self._units))
            first = origins + units * robust.center_, units * robust.scale_
            scalings = np.stack([*first, standard.mean_, standard.scale_])
            indicated = [places[number] for number in imputer.indicator_.features_]
        levels = [
            (place, code)
            for place, (codes, other) in self._codes.items()
            for code in range(len(codes) + (other >= 0))
        ]
        return Features.of(places, scalings, indicated, levels)

    def check(self, table: pd.DataFrame) -> None:
        """Of a new table: what scikit-learn lets pass, and what would be lost in silence."""
        names = list(table.columns)
        if names != self._names and set(names) == set(self._names):
            raise ValueError(f"The columns must be ordered as in fit, {self._names}; got {names}.")
        may_lack = {*self.features.indicated.tolist()}
        for place in np.flatnonzero(pd.isna(table.to_numpy()).all(0)).tolist():
            is_used = self.kinds[place] != "unused"
            if is_used and place not in may_lack and _MISSING not in self._categories(place):
                warn(f"The column {names[place]!r} is empty, though it was never missing in fit.")
        for place, (name, column) in enumerate(() if self.is_numeric else table.items()):
            known = self._known[place]
            if self.kinds[place] != "category" or len(known) > _MOST_CATEGORIES:
                continue
            labels = self._cells(place, name, column.dropna())
            if len(new := [label for label in labels if label not in known]) > len(table) / 2:
                examples = list(dict.fromkeys(new))[:5]
                warn(f"Most rows of the column {name!r} have categories new since fit: {examples}.")

    def _categories(self, place: int) -> Any:
        _, one_hot, places = self._transformer.transformers_[1]
        return one_hot.categories_[places.index(place)] if place in places else ()

    @cached_property
    def _spellings(self) -> list[dict[str, str]]:
        """For each column, its known labels by their `spelling`."""
        return [{spelling(label): label for label in sorted(known)} for known in self._known]

    def _cells(self, place: int, name: Hashable, column: pd.Series) -> np.ndarray:
        """The one rule by which `fit` and `predict` read a column."""
        kind, known = self.kinds[place], self._known[place]
        if kind == "unused":
            return np.zeros(len(column))
        if kind == "category":
            usual, labels = self._spellings[place], map(_label, column)
            return np.array(
                [n if n in known else usual.get(spelling(n), n) for n in labels], object
            )
        numbers = _numbers(kind, f"The column {name!r}", column, self._formats.get(place), known)
        if np.isinf(numbers).any():
            raise ValueError(
                f"The column {name!r} is infinite in row {column.index[np.isinf(numbers)][0]}. "
                "Give a finite value, or NaN for a missing one."
            )
        return numbers

    def _in_units(self, read: pd.DataFrame) -> pd.DataFrame:
        numbers = (read[self._units.index] - self._origins) / self._units
        return pd.concat([numbers, read.drop(columns=numbers.columns)], axis=1)[read.columns]


def _compressed(values: Any) -> Any:
    """Logarithmic far out: an outlier cannot swamp a column, and still looks far away."""
    return LINEAR_RANGE * np.arcsinh(values / LINEAR_RANGE)


def _learned(name: Hashable, column: pd.Series) -> tuple[Kind, Any, pd.Series]:
    """Its kind, the format of its text, and those cells that are labels or marks of a gap."""
    cells, subject = column.dropna(), f"The text column {name!r}"
    if cells.empty:
        warn(f"The column {name!r} has no values, so it is left out.")
        return "unused", None, cells
    if kind := _KINDS.get(types.infer_dtype(cells)):
        return kind, None, cells if kind == "category" else cells[:0]
    _require_plain(name, cells)
    text = typed_cells.as_text(cells)
    enough = max(_NUMERIC_SHARE * text.count(), 1)
    numbers, notation = typed_cells.numbers(subject, text, enough=_NUMERIC_SHARE)
    others = cells[numbers.isna().to_numpy()]
    if numbers.count() >= enough or (others.nunique() == 1 and cells.nunique() > _MOST_CATEGORIES):
        marks = f", with {list(others.unique()[:5])} as missing" if len(others) else ""
        warn(
            f"{subject} is read as numbers{marks}, so that {cells.iloc[numbers.idxmax()]!r} is "
            f"{numbers.max():g}. If they are codes, use astype('category')."
        )
        return "number as text", notation, others
    dates, date_format = typed_cells.dates(subject, text, enough=_NUMERIC_SHARE)
    if dates.count() >= enough:
        return "date", date_format, cells[:0]
    if cells.is_unique and len(cells) == len(column) > 1:
        warn(f"{subject} is different in every row, so it is left out.")
        return "unused", None, cells[:0]
    if variants := typed_cells.misspelt(cells):
        rare, usual = next(iter(variants.items()))
        warn(
            f"{subject} has labels that differ only in case or spaces, and these count as one: "
            f"{rare!r} as {usual!r}. To keep them apart, use astype('category')."
        )
        cells = cells.replace(variants)
    is_figures = text.str.match(r"\W*\d").sum() >= enough and cells.nunique() > _FEWEST_MIXED
    if cells.nunique() > _MOST_CATEGORIES or is_figures:
        warn(
            f"{subject} has {cells.nunique()} values, such as {cells.iloc[0]!r}, which are read as "
            f"categories, of which {_MOST_CATEGORIES} at most are told apart. If they are numbers "
            "or dates, parse them."
        )
    return "category", None, cells


def _require_plain(name: Hashable, cells: pd.Series) -> None:
    for cell in cells:
        if not isinstance(cell, str | bytes | Real | np.bool_):
            raise TypeError(
                f"The column {name!r} cannot be used: it holds a {type(cell).__name__}, and each "
                "cell of the argument must be a string, a number or a date. Encode or drop it."
            )


def _numbers(
    kind: Kind, subject: str, column: pd.Series, known: Any, marks: set[str]
) -> np.ndarray:
    """`known` is the format that the column had in `fit`, and `marks` its cells for a gap."""
    if column.isna().all():
        return np.full(len(column), np.nan)
    found = _KINDS.get(types.infer_dtype(column.dropna()), "category")
    if found != "category" and not kind.startswith(found):
        raise ValueError(f"{subject} must hold {kind}s, as in fit: it holds {found}s.")
    if found == "category" and kind != "duration":
        column = _parsed(kind, subject, column, known, marks)
    elif kind == "number as text" and known and known.unit == "%":
        raise ValueError(f"{subject} held percentages in fit, so give it as text such as '15%'.")
    try:
        if kind == "date":
            column = column.map(lambda cell: getattr(cell, "start_time", cell))  # of a period
            # Nanoseconds reach back to 1677 only.
            column = pd.to_datetime(column, utc=True).dt.as_unit("us") - _EPOCH
        if kind in ("date", "duration"):
            column = pd.to_timedelta(column).dt.total_seconds()
        numbers: np.ndarray = pd.to_numeric(column).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{subject} must hold {kind}s, as in fit: {error}") from None
    return numbers


def _parsed(kind: Kind, subject: str, column: pd.Series, known: Any, marks: set[str]) -> pd.Series:
    text = typed_cells.as_text(column)
    if kind == "date":
        values = typed_cells.dates(subject, text, known)[0]
    else:
        values = typed_cells.numbers(subject, text, known or Notation())[0]
    lost = values.isna().to_numpy() & column.notna().to_numpy()
    if kind != "number as text" and (unread := text[lost].dropna()).size:
        raise ValueError(f"{subject} must hold {kind}s in one format; it has {unread.iloc[0]!r}.")
    if new := [label for label in map(_label, column[lost]) if label not in marks]:
        examples, kinds = list(dict.fromkeys(new))[:5], f"{kind.split()[0]}s"
        warn(f"{subject} has {examples}, which are not {kinds} and count as missing.")
    return values


def _label(cell: Any) -> str:
    """One missing value makes pandas read the code 1 as 1.0."""
    if pd.isna(cell) is True:
        return _MISSING
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
