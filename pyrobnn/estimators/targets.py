"""Targets as people hold them: checked, and turned into what the model predicts."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse, stats
from sklearn.utils.multiclass import check_classification_targets

from pyrobnn.errors import warn
from pyrobnn.estimators import typed_cells

_TRUSTED_RANGE = 10.0  # in robust standard deviations
_FARTHEST = 1e6  # in standard deviations; its square must fit in float32
_LARGEST_MEAN = 1e16  # of a target that is not standardised, for the same reason
_LEAST_NOISE = 1e-3
_ATOM_SHARE, _NOISE_OF_AN_ATOM = 0.2, 0.05
_MOST_GRADES, _ROWS_PER_GRADE = 20, 5
_NOISE_PER_GRADE = 0.4  # a bell of this width peaks at one over the gap between grades


def columns_of(y: Any, rows: int, estimator: str) -> list[tuple[str, pd.Series]]:
    """Each target, with what an error calls it."""
    if y is None:
        raise ValueError(f"{estimator} requires y to be passed, but the target y is None.")
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = y.toarray() if sparse.issparse(y) else y
        is_mixed = isinstance(y, list | tuple)  # NumPy would turn NaN among strings into "nan"
        y = np.asanyarray(y, dtype=object if is_mixed else None)
        if y.ndim not in (1, 2):
            raise ValueError(f"y must have a row for each row of X; it has shape {y.shape}.")
    table = pd.DataFrame(y).infer_objects()
    if len(table) != rows or not table.shape[1]:
        raise ValueError(f"X has {rows} rows, but y has shape {table.shape}.")
    found = [(_called(name, table.shape[1]), column) for name, column in table.items()]
    for name, column in found:
        if (missing := column.isna().to_numpy()).any():
            raise ValueError(
                f"{name} is missing (NaN) in {missing.sum()} row(s), first in row "
                f"{column.index[missing][0]}. Drop those rows."
            )
    return found


def _called(name: Hashable, count: int) -> str:
    return "The target y" if name == 0 and count == 1 else f"The target {name!r}"


def real_values(name: str, column: pd.Series) -> np.ndarray:
    if types.infer_dtype(column) == "string":
        column = _from_text(name, column)
    try:
        if column.dtype.kind in "cmM":
            raise ValueError(f"it has type {column.dtype}")
        values: np.ndarray = column.to_numpy(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold real numbers ({error}). For labels, use BNNClassifier."
        ) from None
    if (bad := ~np.isfinite(values)).any():
        raise ValueError(f"{name} is infinite or NaN in row {column.index[bad][0]}. Drop that row.")
    return values


def _from_text(name: str, column: pd.Series) -> pd.Series:
    """The numbers, if most cells are numbers. A unit is dropped, so 15% is predicted as 15."""
    values, notation = typed_cells.numbers(name, typed_cells.as_text(column), enough=0.5)
    if (is_unread := values.isna().to_numpy()).mean() > 0.5:
        return column
    if is_unread.any():
        raise ValueError(
            f"{name} has {column[is_unread].iloc[0]!r} in row {column.index[is_unread][0]}, which "
            "is no number like the others. Correct or drop that row."
        )
    if notation.unit == "%":
        warn(f"{name} is read in percent, so that {column.iloc[0]!r} is {values.iloc[0]:g}.")
    return values.set_axis(column.index)


def _require_classes(name: str, column: pd.Series) -> None:
    """Of labels that are text."""
    if variants := typed_cells.misspelt(column):
        rare, usual = next(iter(variants.items()))
        raise ValueError(
            f"{name} has labels that differ only in their typing: {rare!r} and {usual!r}. "
            "Spell them alike or, if they are different classes, use astype('category')."
        )
    if column.nunique() > max(len(column) / 2, _MOST_GRADES):
        values = typed_cells.numbers(name, typed_cells.as_text(column), enough=2.0)[0]
        if values.notna().all() and (values % 1).any():
            raise ValueError(
                f"{name} holds real numbers as text, such as {column.iloc[0]!r}. Use BNNRegressor."
            )


def classes_of(name: str, column: pd.Series) -> np.ndarray:
    labels = np.asarray(column)
    if types.infer_dtype(column) == "string":
        _require_classes(name, column)
    try:
        if labels.dtype != object:
            with np.errstate(invalid="ignore"):
                check_classification_targets(labels)
        classes = np.unique(labels)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold labels of one kind. {error}") from None
    if len(classes) < 2:
        raise ValueError(f"{name} has only one class, {classes[0]!r}; it needs two or more.")
    return classes


def codes_of(name: str, column: pd.Series, classes: np.ndarray) -> np.ndarray:
    codes: np.ndarray = pd.Index(classes).get_indexer(np.asarray(column))
    if (codes < 0).any():
        raise ValueError(
            f"{name} has the label {column[codes < 0].iloc[0]!r}, which is not among the classes "
            f"{classes.tolist()}."
        )
    return codes


def require_support(name: str, column: pd.Series, values: np.ndarray, noise: str) -> None:
    is_count = noise == "count"
    if (is_bad := (values < 0) | (values % 1 != 0) if is_count else values <= 0).any():
        wanted = "whole numbers from zero up" if is_count else "numbers above zero"
        raise ValueError(
            f"noise={noise!r} needs {wanted}. {name} is {values[is_bad][0]:g} in row "
            f"{column.index[is_bad][0]}. The default noise takes any numbers."
        )
    if (size := values.mean()) and not 1 / _LARGEST_MEAN < size < _LARGEST_MEAN:
        raise ValueError(f"{name} has a mean of {size:g}. noise={noise!r} needs other units.")


def centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation, with wild values pulled in."""
    half_width = _TRUSTED_RANGE * stats.iqr(values, rng=(10, 90)) / (2 * stats.norm.ppf(0.9))
    middle = np.median(values)
    tamed = values.clip(middle - half_width, middle + half_width) if half_width else values
    return float(tamed.mean()), float(tamed.std() if np.ptp(tamed) else abs(middle) or 1)


def standardised(values: np.ndarray, centres: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    result: np.ndarray = ((values - centres) / spreads).clip(-_FARTHEST, _FARTHEST)
    return result


def least_noise(values: np.ndarray, unit: float = 0.0) -> float:
    """Of a standardised target, which may be a multiple of `unit`. Ties must not draw spikes."""
    if gap := _gap_between_grades(values):
        return max(_NOISE_PER_GRADE * gap, _LEAST_NOISE)
    return max(_NOISE_OF_AN_ATOM if has_atom(values) else _LEAST_NOISE, _NOISE_PER_GRADE * unit)


def has_repeated_integers(values: np.ndarray) -> bool:
    return not (values % 1).any() and len(np.unique(values)) <= len(values) / _ROWS_PER_GRADE


def has_ties(values: np.ndarray) -> bool:
    """Whether so many rows share values that one bell would suit them badly."""
    return has_atom(values) or _gap_between_grades(values) is not None


def has_atom(values: np.ndarray) -> bool:
    """Whether one value is common among many others, as zero is among claims."""
    counts = np.unique(values, return_counts=True)[1]
    is_common = counts.max() >= max(_ATOM_SHARE * len(values), _ROWS_PER_GRADE)
    return bool(is_common and len(counts) > 1 and not _gap_between_grades(values))


def _gap_between_grades(values: np.ndarray) -> float | None:
    grades = np.unique(values)
    is_graded = 1 < len(grades) <= min(_MOST_GRADES, len(values) / _ROWS_PER_GRADE)
    return float(np.diff(grades).min()) if is_graded else None
