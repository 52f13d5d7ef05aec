"""One way to call ArviZ 0.23 and 1.x."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = Mapping[str, np.ndarray]


def _arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 on import
        import arviz

    return arviz


def build_inference_data(
    groups: Mapping[str, Arrays], dims: Mapping[str, list[str]], attributes: Mapping[str, Any]
) -> Any:
    """ArviZ's own container, from arrays shaped (chain, draw, ...) or, if observed, (...)."""
    az = _arviz()
    datasets = {
        group: _dataset(arrays, dims, has_draws=group != "observed_data", attributes=attributes)
        for group, arrays in groups.items()
        if arrays
    }
    attributes = {"inference_library": "pyrobnn", **attributes}
    # 0.23 takes a nested dict without complaint, and gets it wrong, so go by the version.
    if int(az.__version__.split(".")[0]) < 1:
        return az.InferenceData(attrs=attributes, **datasets)
    import xarray

    tree = xarray.DataTree.from_dict(datasets)
    tree.attrs.update(attributes)
    return tree


def _dataset(
    arrays: Arrays, dims: Mapping[str, list[str]], has_draws: bool, attributes: Mapping[str, Any]
) -> Any:
    import xarray

    leading = ["chain", "draw"] if has_draws else []
    variables = {}
    coordinates: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        own = [*dims.get(name, []), *(f"{name}_dim_{axis}" for axis in range(array.ndim))]
        axes = [_safe(axis) for axis in [*leading, *own][: array.ndim]]
        variables[_safe(name)] = axes, array
        coordinates.update(zip(axes, map(np.arange, array.shape), strict=True))
    return xarray.Dataset(variables, coordinates, {"inference_library": "pyrobnn", **attributes})


def _safe(name: str) -> str:
    return name.replace("/", ".")  # netCDF and DataTree read a slash as a path


def ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bulk effective sample size and rank-normalised R-hat; the latter is NaN for one chain."""
    az, dataset = _arviz(), _dataset({"x": draws}, {}, True, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ess = np.asarray(az.ess(dataset, method="bulk")["x"])
        rhat = np.asarray(az.rhat(dataset)["x"]) if len(draws) > 1 else np.full(ess.shape, np.nan)
    return ess, rhat


def leave_one_out(
    log_likelihood: np.ndarray, relative_efficiency: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each row's log density and Pareto shape, and the largest shape that can be trusted."""
    arrays = {"y": log_likelihood.astype(float)}
    container = build_inference_data({"posterior": arrays, "log_likelihood": arrays}, {}, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the diagnosis says it in its own words
        result = _arviz().loo(container, pointwise=True, reff=relative_efficiency)
    densities = result.elpd_i if hasattr(result, "elpd_i") else result.loo_i
    return np.asarray(densities), np.asarray(result.pareto_k), float(result.good_k)
