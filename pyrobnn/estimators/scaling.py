"""scikit-learn learns a table's scales and categories, and we keep them as plain numbers."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, RobustScaler, StandardScaler

from pyrobnn.estimators.features import LINEAR_RANGE, Features

MOST_INDICATORS = 50  # of one column

# For each column of categories, the code of each common label, and that of all others.
Codes = dict[int, tuple[dict[str, int], int]]


def learned(
    read: pd.DataFrame, numbers: list[int], categories: list[int]
) -> tuple[Features, Codes]:
    scaler = make_pipeline(
        RobustScaler(quantile_range=(10, 90), unit_variance=True),
        FunctionTransformer(compressed),
        StandardScaler(),
        SimpleImputer(strategy="constant", fill_value=0.0, add_indicator=True),
    )
    one_hot = OneHotEncoder(
        handle_unknown="infrequent_if_exist", min_frequency=2, max_categories=MOST_INDICATORS
    )
    # RobustScaler takes a spread below 1e-15 for none, and a column may be all but constant.
    origins = read[numbers].median()
    units = (read[numbers] - origins).abs().replace(0, np.nan).median().fillna(1)
    in_units = pd.concat([(read[numbers] - origins) / units, read.drop(columns=numbers)], axis=1)
    steps = [("numbers", scaler, numbers), ("categories", one_hot, categories)]
    with config_context(transform_output="default"):
        return as_plain(ColumnTransformer(steps).fit(in_units[read.columns]), origins, units)


def as_plain(fitted: Any, origins: pd.Series, units: pd.Series) -> tuple[Features, Codes]:
    (_, scaler, numbers), (_, one_hot, categories) = fitted.transformers_[:2]
    codes = {}
    for number, place in enumerate(categories):
        rare = one_hot.infrequent_categories_[number]
        common = sorted({*one_hot.categories_[number]} - {*(() if rare is None else rare)})
        own = {label: code for code, label in enumerate(common)}
        codes[place] = own, -1 if rare is None else len(common)
    scalings, indicated = np.zeros((4, 0)), []
    if numbers:
        robust, _, standard, imputer = (step for _, step in scaler.steps)
        origin, unit = (own[numbers].to_numpy(float) for own in (origins, units))
        first = origin + unit * robust.center_, unit * robust.scale_
        scalings = np.stack([*first, standard.mean_, standard.scale_])
        indicated = [numbers[number] for number in imputer.indicator_.features_]
    levels = [
        (place, code)
        for place, (own, other) in codes.items()
        for code in range(len(own) + (other >= 0))
    ]
    return Features.of(numbers, scalings, indicated, levels), codes


def compressed(values: Any) -> Any:
    return LINEAR_RANGE * np.arcsinh(values / LINEAR_RANGE)
