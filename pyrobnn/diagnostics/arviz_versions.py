"""One way to call ArviZ 0.23 and 1.x."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyrobnn.errors import warn

Arrays = Mapping[str, np.ndarray]

_LEADING = ("chain", "draw")


def _arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 on import
        import arviz

    return arviz


def build_inference_data(
    groups: Mapping[str, Arrays],
    dims: Mapping[str, list[str]],
    attributes: Mapping[str, Any],
    kept: Arrays | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """ArviZ's own container, from arrays shaped (chain, draw, ...) or, if observed, (...).

    `kept` has a mask for each "group/variable" that holds only some of its rows, and `coords` has
    labels for all the entries of a dimension.
    """
    az, names = _arviz(), {name for arrays in groups.values() for name in arrays}
    axes = _Axes(dims, names, kept or {}, coords or {})
    datasets = {g: _dataset(arrays, attributes, axes, g) for g, arrays in groups.items() if arrays}
    if unused := sorted(axes.coords.keys() - axes.used):
        warn(f"coords has labels for {unused}, but the dimensions are {sorted(axes.used)}.")
    attributes = {"inference_library": "pyrobnn", **attributes}
    # 0.23 takes a nested dict without complaint, and gets it wrong, so go by the version.
    if int(az.__version__.split(".")[0]) < 1:
        return az.InferenceData(attrs=attributes, **datasets)
    import xarray

    tree = xarray.DataTree.from_dict(datasets)
    tree.attrs.update(attributes)
    return tree


@dataclass
class _Axes:
    dims: Mapping[str, list[str]]
    variables: set[str]
    kept: Arrays
    coords: Mapping[str, Any]
    used: set[str] = field(default_factory=set)

    def of(self, group: str, name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
        """Each axis of a variable, with a name that nothing else has, and with its labels."""
        for index, length in enumerate(shape):
            axis = [*self.dims.get(name, [])[index:], f"{name}_dim_{index}"][0]
            axis = f"new_{axis}" if group == "predictions" and not index else axis
            rows = None if index else self.kept.get(f"{group}/{name}")
            whole = length if rows is None else len(rows)
            labels = np.asarray(self.coords.get(axis, range(whole)))
            if labels.shape != (whole,):
                raise ValueError(
                    f"coords has {labels.size} labels for {axis!r}, which has {whole} entries in "
                    f"{name!r}."
                )
            self.used.add(axis)
            while axis in self.variables or axis in _LEADING:
                axis += "_dim"
            yield _safe(axis), labels if rows is None else labels[rows]


def _dataset(arrays: Arrays, attributes: Mapping[str, Any], axes: _Axes, group: str) -> Any:
    import xarray

    leading = () if group == "observed_data" else _LEADING
    variables = {}
    coordinates: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        own = list(leading)
        coordinates.update(zip(leading, map(np.arange, array.shape), strict=False))
        for axis, labels in axes.of(group, name, array.shape[len(leading) :]):
            while axis in own or not np.array_equal(coordinates.setdefault(axis, labels), labels):
                axis = f"{_safe(name)}_{axis}"
            own.append(axis)
        variables[_safe(name) + "_" * (name in _LEADING)] = own, array
    dataset = xarray.Dataset(variables, coordinates, {"inference_library": "pyrobnn", **attributes})
    # `az.loo` wants one variable, and still finds a coordinate by `var_name`.
    return dataset.set_coords(list(variables)[1:]) if group == "log_likelihood" else dataset


def _safe(name: str) -> str:
    return name.replace("/", ".")  # netCDF and DataTree read a slash as a path


def ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bulk effective sample size and rank-normalised R-hat; the latter is NaN for one chain."""
    az, dataset = _arviz(), _dataset({"x": draws}, {}, _Axes({}, set(), {}, {}), "posterior")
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
