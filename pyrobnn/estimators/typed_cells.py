"""Numbers, dates and labels as people type them. Pandas parses; this chooses the format.

A column has one format. If two fit it and disagree, that is an error and never a guess.
"""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd
from pandas.tseries.api import guess_datetime_format

_GAPS = {
    "",
    "?",
    "-",
    "--",
    "–",
    ".",
    "na",
    "n/a",
    "#n/a",
    "n.a.",
    "nan",
    "null",
    "none",
    "missing",
}
_CURRENCIES = "$€£¥₹₩₽"
_AMOUNT = (
    rf"^(?P<sign>[+-]?)(?P<before>[{_CURRENCIES}]?) ?"
    r"(?P<digits>[+-]?[.,]?\d(?:[\d.,'’ ]*\d)?[.,]?(?:[eE][+-]?\d+)?) ?"
    rf"(?P<after>%|[{_CURRENCIES}]|[^\W\d]+\.?|)$"
)
_CELLS_TO_GUESS_FROM = 5


class Notation(NamedTuple):
    unit: str = ""  # such as "$", "%" or "kg"
    decimal: str | None = None  # the mark, if some cell has shown it


def as_text(column: pd.Series) -> pd.Series:
    """Without surrounding space, and with marks such as "?" as missing."""
    text = column.astype(object).map(str, na_action="ignore").astype("string")
    text = text.str.normalize("NFKC").str.strip().str.replace("−", "-")
    return text.mask(text.str.casefold().isin(_GAPS)).reset_index(drop=True)


def numbers(
    subject: str, text: pd.Series, known: Notation | None = None, enough: float = 0.0
) -> tuple[pd.Series, Notation]:
    """NaN for a cell that is no number, or has another unit. `known` is from the training rows.

    Doubt about the decimal mark is an error, if at least the share `enough` of cells are numbers.
    """
    parts = text.str.extract(_AMOUNT)
    units = (parts["before"] + parts["after"]).str.casefold()
    unit = known.unit if known else next(iter(units[units != ""].mode()), "")
    # A bare number among percentages might be a fraction.
    is_ours = (units == unit) | ((units == "") & (unit != "%"))
    if known and not unit:
        is_ours |= units.isin([*_CURRENCIES])
    digits = (parts["sign"] + parts["digits"]).where(is_ours.fillna(False))
    digits = digits.str.replace(r"['’ ](?=\d{3}(?!\d))", "", regex=True)
    point, comma = _with_decimal(digits, "."), _with_decimal(digits, ",")
    decimal = known.decimal if known else None
    if decimal is None and point.count() != comma.count():
        decimal = "." if point.count() > comma.count() else ","
    differs = (point != comma) & point.notna() & comma.notna()
    if decimal is None and differs.any():
        is_doubtful = digits.str.contains(",").any() and unit not in ("$", "£")
        if is_doubtful and point.count() >= enough * text.count():
            cell, first, second = (own[differs].iloc[0] for own in (text, point, comma))
            raise ValueError(
                f"{subject} is ambiguous: {cell!r} may be {first} or {second}. Read the file with "
                "decimal= and thousands=."
            )
        decimal = "."
    return comma if decimal == "," else point, Notation(unit, decimal)


def _with_decimal(digits: pd.Series, mark: str) -> pd.Series:
    other = "," if mark == "." else "."
    is_grouped = digits.str.match(rf"[+-]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d*)?$", na=False)
    plain = digits.mask(is_grouped, digits.str.replace(other, ""))
    plain = plain.mask(plain.str.contains(other, regex=False, na=False)).str.replace(mark, ".")
    return pd.to_numeric(plain, errors="coerce").astype(float)


def dates(
    subject: str, text: pd.Series, known: str | None = None, enough: float = 0.0
) -> tuple[pd.Series, str | None]:
    """NaT for a cell that the best format does not fit, and that format if no other is as good.

    The arguments are as in `numbers`.
    """
    formats = [*filter(None, [known]), "ISO8601", *_formats_of(text.dropna().unique())]
    parsed = {f: pd.to_datetime(text, format=f, errors="coerce", utc=True) for f in formats}
    best = max(parsed, key=lambda own: parsed[own].count())
    found = parsed[best]
    if known and parsed[known].count() and known != "ISO8601":
        return parsed[known], known  # the other order of day and month might fit more cells
    tied = [own for own in parsed.values() if own.count() == found.count()]
    for other in tied:
        differs = (other != found) & found.notna() & other.notna()
        if differs.any() and found.count() >= enough * text.count():
            raise ValueError(
                f"{subject} is ambiguous: {text[differs].iloc[0]!r} may be "
                f"{found[differs].iloc[0].date()} or {other[differs].iloc[0].date()}. Parse it "
                "with pandas.to_datetime(..., format=)."
            )
    return found, best if len(tied) == 1 else None


def _formats_of(cells: Iterable[str]) -> Iterable[str]:
    for _, cell in zip(range(_CELLS_TO_GUESS_FROM), cells, strict=False):
        # Pandas guesses no format with a short year, which is how spreadsheets write dates.
        whole, is_short = re.subn(r"^(\d\d?([./-])\w{1,3}\2)(\d\d)(?!\d)", r"\g<1>20\3", cell)
        for is_day_first in (False, True):
            with warnings.catch_warnings(action="ignore"):
                guess = guess_datetime_format(whole, dayfirst=is_day_first) or ""
            has_month = any(month in guess for month in ("%m", "%b", "%B"))
            if "%Y" in guess and has_month and not re.match(r"%Y.?%d", guess):
                yield guess.replace("%Y", "%y") if is_short else guess


def spelling(label: Any) -> Any:
    """Without spare spaces, a last full stop, Unicode's variants or, beyond one letter, case."""
    if not isinstance(label, str):
        return label
    words = " ".join(unicodedata.normalize("NFKC", label).split()).removesuffix(".")
    return words.casefold() if len(words) > 1 else words


def misspelt(column: pd.Series) -> dict[Any, Any]:
    """Each label that has a commoner spelling, and that. The dtype "category" says none has."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return {}
    usual: dict[Any, Any] = {}
    found = {own: usual.setdefault(spelling(own), own) for own in column.value_counts().index}
    return {own: other for own, other in found.items() if own != other}
