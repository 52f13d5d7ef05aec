"""From a table, as people hold it, to a network's standardised inputs."""

from collections.abc import Hashable
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from pandas.api import types
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, RobustScaler, StandardScaler
from sklearn.utils import check_array

from pyrobnn.errors import warn
from pyrobnn.estimators.features import LINEAR_RANGE, Features

Kind = Literal["number", "number as text", "date", "duration", "category", "unused"]

_MOST_CATEGORIES = 50
_NUMERIC_SHARE = 0.9  # of a text column's cells
_MISSING = "<missing>"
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
    if np.ma.is_masked(X):
        return pd.DataFrame(X)
    dtype = object if isinstance(X, list | tuple) else None
    return pd.DataFrame(check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X"))


class Encoder:
    """Learns each column's kind and scale from the training table."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.kinds = [_kind(name, column) for name, column in table.items()]
        read = self._read(table)
        for place, column in read.items():
            if column.nunique(dropna=False) < 2:
                self.kinds[place] = "unused"
        self._names = list(table.columns)
        self._known = [set(_labels(kind, table.iloc[:, n])) for n, kind in enumerate(self.kinds)]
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
        cells = [
            _cells(kind, *named) for kind, named in zip(self.kinds, table.items(), strict=True)
        ]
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
        for place, (name, column) in enumerate(() if self.is_numeric else table.items()):
            kind, known = self.kinds[place], self._known[place]
            new = [label for label in _labels(kind, column) if label not in known]
            examples = list(dict.fromkeys(new))[:5]
            if new and kind == "number as text":
                warn(f"In the column {name!r}, {examples} are not numbers, and count as missing.")
            elif len(new) > len(table) / 2 and len(known) <= _MOST_CATEGORIES:
                warn(f"Most rows of the column {name!r} have categories new since fit: {examples}.")

    def _read(self, table: pd.DataFrame) -> pd.DataFrame:
        pairs = zip(self.kinds, table.items(), strict=True)
        return pd.DataFrame(dict(enumerate(_cells(kind, *named) for kind, named in pairs)))

    def _in_units(self, read: pd.DataFrame) -> pd.DataFrame:
        numbers = (read[self._units.index] - self._origins) / self._units
        return pd.concat([numbers, read.drop(columns=numbers.columns)], axis=1)[read.columns]


def _compressed(values: Any) -> Any:
    """Logarithmic far out: an outlier cannot swamp a column, and still looks far away."""
    return LINEAR_RANGE * np.arcsinh(values / LINEAR_RANGE)


def _kind(name: Hashable, column: pd.Series) -> Kind:
    cells = column.dropna()
    if cells.empty:
        warn(f"The column {name!r} has no values, so it is left out.")
        return "unused"
    if kind := _KINDS.get(types.infer_dtype(cells)):
        return kind
    _require_plain(name, cells)
    others = cells[pd.to_numeric(cells, errors="coerce").isna()]
    if 1 - len(others) / len(cells) >= _NUMERIC_SHARE or (
        others.nunique() == 1 and cells.nunique() > _MOST_CATEGORIES
    ):
        marks = f", with {list(others.unique()[:5])} as missing" if len(others) else ""
        warn(
            f"The text column {name!r} is read as numbers{marks}. If they are codes, use "
            "astype('category')."
        )
        return "number as text"
    if cells.is_unique and len(cells) == len(column) > 1:
        warn(f"The text column {name!r} is different in every row, so it is left out.")
        return "unused"
    if cells.nunique() > _MOST_CATEGORIES:
        warn(
            f"The text column {name!r} has {cells.nunique()} values, such as {cells.iloc[0]!r}, "
            "and only the commonest are told apart. If they are numbers or dates, parse them."
        )
    return "category"


def _require_plain(name: Hashable, cells: pd.Series) -> None:
    for cell in cells:
        if not isinstance(cell, str | bytes | Real | np.bool_):
            raise TypeError(
                f"The column {name!r} cannot be used: it holds a {type(cell).__name__}, and each "
                "cell of the argument must be a string, a number or a date. Encode or drop it."
            )


def _cells(kind: Kind, name: Hashable, column: pd.Series) -> np.ndarray:
    if kind == "unused":
        return np.zeros(len(column))
    if kind == "category":
        return np.array([_label(cell) for cell in column], dtype=object)
    try:
        numbers = _numbers(kind, column)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The column {name!r} must hold {kind}s, as in fit: {error}") from None
    if np.isinf(numbers).any():
        raise ValueError(
            f"The column {name!r} is infinite in row {column.index[np.isinf(numbers)][0]}. Give a "
            "finite value, or NaN for a missing one."
        )
    return numbers


def _numbers(kind: Kind, column: pd.Series) -> np.ndarray:
    if column.isna().all():
        return np.full(len(column), np.nan)
    found = _KINDS.get(types.infer_dtype(column.dropna()), "category")
    if found != "category" and not kind.startswith(found):
        raise ValueError(f"it holds {found}s.")
    if kind == "date":
        column = column.map(lambda cell: getattr(cell, "start_time", cell))  # of a period
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    if kind in ("date", "duration"):
        column = pd.to_timedelta(column).dt.total_seconds()
    parsed = pd.to_numeric(column, errors="coerce" if kind == "number as text" else "raise")
    numbers: np.ndarray = parsed.to_numpy(float, na_value=np.nan)
    return numbers


def _labels(kind: Kind, column: pd.Series) -> list[str]:
    """The cells that are neither missing nor read as numbers."""
    cells = column.dropna()
    if kind == "number as text":
        cells = cells[pd.to_numeric(cells, errors="coerce").isna()]
    return list(map(_label, cells)) if kind in ("category", "number as text") else []


def _label(cell: Any) -> str:
    """One missing value makes pandas read the code 1 as 1.0."""
    if pd.isna(cell) is True:
        return _MISSING
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
