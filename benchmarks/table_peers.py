"""Other libraries' models for a table. Each gives class probabilities, or a normal's parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

Peer = Callable[[pd.DataFrame, np.ndarray, pd.DataFrame, bool], Any]


def _text(x: pd.DataFrame) -> list[str]:
    return [*x.select_dtypes(exclude=["number", "bool"]).columns]


def _filled(x: pd.DataFrame) -> pd.DataFrame:
    return x.fillna(dict.fromkeys(_text(x), "missing"))


def _encoder(x: pd.DataFrame) -> Any:
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((one_hot, _text(x)), remainder=numbers)


def _answer(fitted: Any, new: Any, is_label: bool) -> np.ndarray:
    return fitted.predict_proba(new) if is_label else fitted.predict(new)


def _booster(x: pd.DataFrame, is_label: bool) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if is_label else CatBoostRegressor
    return kind(cat_features=_text(x), verbose=False, thread_count=1, allow_writing_files=False)


def catboost(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, is_label: bool) -> np.ndarray:
    return _answer(_booster(x, is_label).fit(_filled(x), y), _filled(new), is_label)


def stopped(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, is_label: bool) -> np.ndarray:
    """CatBoost, stopped after 50 trees without progress on a fifth of the rows."""
    x, x_held, y, y_held = train_test_split(
        _filled(x), y, test_size=0.2, random_state=0, stratify=y if is_label else None
    )
    fitted = _booster(x, is_label).fit(x, y, eval_set=(x_held, y_held), early_stopping_rounds=50)
    return _answer(fitted, _filled(new), is_label)


def linear(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, is_label: bool) -> np.ndarray:
    logistic = LogisticRegressionCV(Cs=np.logspace(-3, 3, 10), scoring="neg_log_loss", max_iter=300)
    last = logistic if is_label else RidgeCV(np.logspace(-3, 5, 25))
    return _answer(make_pipeline(_encoder(x), last).fit(x, y), new, is_label)


def realmlp(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, is_label: bool) -> np.ndarray:
    """Its tuned defaults; for log loss, with the two settings that its authors advise."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    def prepared(rows: pd.DataFrame) -> pd.DataFrame:
        medians = x.drop(columns=_text(x)).median()
        return _filled(rows).fillna(medians).astype(dict.fromkeys(_text(x), "category"))

    shared = {"device": "cpu", "n_threads": 1, "random_state": 0}
    model = (
        RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **shared)
        if is_label
        else RealMLP_TD_Regressor(**shared)
    )
    return _answer(model.fit(prepared(x), y), prepared(new), is_label)


def ngboost(x: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, is_label: bool) -> Any:
    encoder = _encoder(x).fit(x)
    return ngboost_normal(encoder.transform(x), y, encoder.transform(new))


def ngboost_normal(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A fifth of the rows chooses the number of trees, up to 500, and then all are fitted."""
    from ngboost import NGBRegressor

    def booster(trees: int) -> Any:
        share = min(2000 / len(x), 1.0)
        return NGBRegressor(
            n_estimators=trees,
            learning_rate=0.04,
            minibatch_frac=share,
            verbose=False,
            random_state=0,
        )

    trial, cut = booster(500), len(x) * 4 // 5
    trial.fit(x[:cut], y[:cut], x[cut:], y[cut:], early_stopping_rounds=30)
    found = booster(trial.best_val_loss_itr + 1).fit(x, y).pred_dist(new).params
    return found["loc"], found["scale"]


PEERS: dict[str, Peer] = {
    "CatBoost": catboost,
    "stopped": stopped,
    "linear": linear,
    "NGBoost": ngboost,
    "RealMLP": realmlp,
}
