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
from sklearn.utils import check_array

from pyrobnn.core.memory import require_memory
from pyrobnn.errors import warn
from pyrobnn.estimators import scaling, typed_cells
from pyrobnn.estimators.scaling import MOST_INDICATORS
from pyrobnn.estimators.table_network import Layout
from pyrobnn.estimators.text import Topics
from pyrobnn.estimators.typed_cells import Notation, spelling

Kind = Literal["number", "number as text", "date", "duration", "category", "text", "unused"]

_compressed = scaling.compressed  # earlier pickles name it here

_MOST_EMBEDDED = 5000  # levels of one column
_UNREPEATED_SHARE = 0.2  # of the cells of free text
_NUMERIC_SHARE = 0.9  # of a text column's cells
_UNSEEN_SHARE = 0.9  # of the cells of a large category, beyond which they were misread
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
        table = pd.DataFrame({name: X[name].to_numpy() for name in X.columns})
        coded = (n for n in X.columns if str(X[n].dtype).startswith(("Categorical", "Enum")))
        return as_table(table.astype(dict.fromkeys(coded, "category")))
    if sparse.issparse(X):
        require_memory(8 * math.prod(X.shape), torch.device("cpu"), "X, made dense,", _NARROWER)
        X = X.toarray()
    if np.ma.is_masked(X):
        return pd.DataFrame(X)
    dtype = object if isinstance(X, list | tuple) else None
    return pd.DataFrame(check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X"))


def require_order(what: str, names: list[Any], usual: list[Any]) -> None:
    if names != usual and set(names) == set(usual):
        raise ValueError(f"The {what} must be ordered as in fit, {usual}; got {names}.")


class Encoder:
    """Learns each column's kind and scale from the training table.

    With `for_default`, it also gives what only the default network takes: the topics of free text,
    and codes for categories with many levels. `is_original` marks the rows that are not repeats.
    """

    # The defaults are for earlier pickles.
    formats: Mapping[int, Any] = {}  # of the columns whose numbers or dates were text
    topics: Mapping[int, Topics] = {}

    def __init__(
        self, table: pd.DataFrame, for_default: bool = False, is_original: Any = ()
    ) -> None:
        # Repeats would hide free text and identifiers, but a short table may list frequencies.
        given = table[is_original] if np.sum(is_original) > MOST_INDICATORS else table
        found = (_learned(name, column, for_default) for name, column in given.items())
        kinds, formats, cells = zip(*found, strict=True)
        self.names, self.kinds = list(table.columns), list(kinds)
        self.formats = {place: own for place, own in enumerate(formats) if own}
        self.known = [set(map(_label, own.unique())) for own in cells]
        read = pd.DataFrame({n: self._cells(n, *named) for n, named in enumerate(table.items())})
        for place, column in read.items():
            if column.nunique(dropna=False) < 2:
                self.kinds[place] = "unused"
        texts, categories = self._places("text"), self._places("category")
        self.topics = {place: Topics.of(read[place].to_numpy()) for place in texts}
        self.had_gaps = [p for p in (*texts, *categories) if table.iloc[:, p].isna().any()]
        large = {p: own for p in categories if for_default and (own := _many_levels(read[p]))}
        numbers = self._places("number", "number as text", "date", "duration")
        features, codes = scaling.learned(read, numbers, [p for p in categories if p not in large])
        self.codes = codes | {place: (own, len(own)) for place, own in large.items()}
        passed = [*range(len(self.kinds), len(self.sources)), *large]
        self.features = features._replace(passed=torch.tensor(passed, dtype=torch.int64))

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        return self.features(torch.from_numpy(self.numbers(table))).numpy()

    def numbers(self, table: pd.DataFrame) -> np.ndarray:
        """Seconds for times and codes for categories, in float64, and then any topics."""
        if self.is_numeric and all(dtype.kind in "fiub" for dtype in table.dtypes):
            values = np.array(table.to_numpy(float, na_value=np.nan))
            if not np.isinf(values).any():
                return values
        cells = [self._cells(place, *named) for place, named in enumerate(table.items())]
        for place, (codes, other) in self.codes.items():
            cells[place] = np.array([codes.get(label, other) for label in cells[place]])
        for place, topics in self.topics.items():
            cells += [*topics(cells[place]).T]
            cells[place] = np.zeros(len(table))
        return np.stack(cells, 1, dtype=float)

    @property
    def is_numeric(self) -> bool:
        return {*self.kinds} <= {"number", "unused"}

    @property
    def sources(self) -> np.ndarray:
        """For each column of `numbers`, the table's column that it comes from."""
        of_topics = [place for place, own in self.topics.items() for _ in own.centre]
        return np.array([*range(len(self.kinds)), *of_topics])

    @property
    def layout(self) -> Layout:
        own, sources = self.features, self.sources
        origins = np.r_[own.places, -1 - own.indicated, own.levels[0], sources[own.passed.numpy()]]
        groups = np.unique(origins, return_inverse=True)[1].tolist() or [0]
        levels = [self.codes[p][1] + 1 for p in own.passed.tolist() if p in self.codes]
        return Layout(len(own.places), groups, levels)

    def reads_like(self, other: "Encoder") -> bool:
        """Whether both tell the same things apart, whatever their scales."""
        is_alike = self.kinds == other.kinds and self.codes == other.codes
        return is_alike and self.features.indicated.equal(other.features.indicated)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_transformer" in state:  # an earlier release pickled scikit-learn's objects
            fitted = [state.pop(name) for name in ("_transformer", "_origins", "_units")]
            state = {n.lstrip("_"): v for n, v in state.items() if n != "_spellings"}
            state["features"], state["codes"] = scaling.as_plain(*fitted)
            _, one_hot, places = fitted[0].transformers_[1]
            seen = enumerate(places)
            state["had_gaps"] = [p for n, p in seen if _MISSING in one_hot.categories_[n]]
        self.__dict__.update(state)

    def _places(self, *kinds: Kind) -> list[int]:
        return [place for place, kind in enumerate(self.kinds) if kind in kinds]

    def check_order(self, table: pd.DataFrame) -> None:
        """scikit-learn compares the names only if they are text."""
        require_order("columns", list(table.columns), self.names)

    def check(self, table: pd.DataFrame) -> None:
        """Of a new table: what would be lost in silence."""
        self.check_order(table)
        names = list(table.columns)
        may_lack = {*self.features.indicated.tolist(), *self.had_gaps}
        for place in np.flatnonzero(pd.isna(table.to_numpy()).all(0)).tolist():
            if self.kinds[place] != "unused" and place not in may_lack:
                warn(f"The column {names[place]!r} is empty, though it was never missing in fit.")
        for place, (name, column) in enumerate(() if self.is_numeric else table.items()):
            known = self.known[place]
            if self.kinds[place] != "category":
                continue
            # Among very many categories, new ones are usual.
            is_large = len(known) > MOST_INDICATORS
            most = max(_UNSEEN_SHARE * len(table), _FEWEST_MIXED) if is_large else len(table) / 2
            labels = self._cells(place, name, column.dropna())
            if len(new := [label for label in labels if label not in known]) > most:
                examples = list(dict.fromkeys(new))[:5]
                warn(f"Most rows of the column {name!r} have categories new since fit: {examples}.")

    def require_known(self, place: int, cells: pd.Series) -> None:
        labels = self._cells(place, self.names[place], cells.dropna())
        if new := [label for label in labels if label not in self.known[place]]:
            raise ValueError(f"The column {self.names[place]!r} never held {new[:5]} in fit.")

    @cached_property
    def _spellings(self) -> list[dict[str, str]]:
        """For each column, its known labels by their `spelling`."""
        return [{spelling(label): label for label in sorted(known)} for known in self.known]

    def _cells(self, place: int, name: Hashable, column: pd.Series) -> np.ndarray:
        """The one rule by which `fit` and `predict` read a column."""
        kind, known = self.kinds[place], self.known[place]
        if kind == "unused":
            return np.zeros(len(column))
        if kind == "text":
            return np.array(["" if pd.isna(cell) is True else str(cell) for cell in column], object)
        if kind == "category":
            usual, (codes, cells) = self._spellings[place], column.factorize(use_na_sentinel=False)
            labels = [n if n in known else usual.get(spelling(n), n) for n in map(_label, cells)]
            return np.array(labels, object)[codes]
        numbers = _numbers(kind, f"The column {name!r}", column, self.formats.get(place), known)
        if np.isinf(numbers).any():
            raise ValueError(
                f"The column {name!r} is infinite in row {column.index[np.isinf(numbers)][0]}. "
                "Give a finite value, or NaN for a missing one."
            )
        return numbers


def _many_levels(labels: pd.Series) -> dict[str, int]:
    """A code for each label that is seen twice, if they are too many for indicators."""
    counts = labels.value_counts().sort_index()
    common = sorted(counts[counts > 1].nlargest(_MOST_EMBEDDED).index)
    return {own: code for code, own in enumerate(common)} if len(common) >= MOST_INDICATORS else {}


def _is_prose(cells: pd.Series, text: pd.Series) -> bool:
    unrepeated = (cells.value_counts() == 1).sum()
    is_varied = unrepeated > max(_UNREPEATED_SHARE * len(cells), _FEWEST_MIXED)
    return bool(is_varied and text.str.count(r"[^\W\d]{2,}\W*(?:\s|$)").dropna().median() >= 2)


def _learned(name: Hashable, column: pd.Series, for_default: bool) -> tuple[Kind, Any, pd.Series]:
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
    if numbers.count() >= enough or (others.nunique() == 1 and cells.nunique() > MOST_INDICATORS):
        marks = f", with {list(others.unique()[:5])} as missing" if len(others) else ""
        warn(
            f"{subject} is read as numbers{marks}, so that {cells.iloc[numbers.idxmax()]!r} is "
            f"{numbers.max():g}. If they are codes, use astype('category')."
        )
        return "number as text", notation, others
    dates, date_format = typed_cells.dates(subject, text, enough=_NUMERIC_SHARE)
    if dates.count() >= enough:
        return "date", date_format, cells[:0]
    if for_default and _is_prose(cells, text):
        return "text", None, cells[:0]
    if cells.is_unique and len(cells) == len(column) > 1:
        warn(f"{subject} is different in every row, so it is left out.")
        return "unused", None, cells[:0]
    if variants := typed_cells.misspelt(cells):
        rare, usual = next(iter(variants.items()))
        warn(
            f"{subject} has labels that differ only in their typing, and these count as one: "
            f"{rare!r} as {usual!r}. To keep them apart, use astype('category')."
        )
        cells = cells.replace(variants)
    is_figures = text.str.match(r"\W*\d").sum() >= enough and cells.nunique() > _FEWEST_MIXED
    most = _MOST_EMBEDDED if for_default else MOST_INDICATORS
    if cells.nunique() > most or is_figures:
        warn(
            f"{subject} has {cells.nunique()} values, such as {cells.iloc[0]!r}, which are read as "
            f"categories, of which {most} at most are told apart. If they are numbers or dates, "
            "parse them."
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
