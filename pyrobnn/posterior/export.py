"""From evaluated draws to the arrays and dimension names that ArviZ takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobnn.core.memory import require_memory
from pyrobnn.posterior.plan import Plan
from pyrobnn.posterior.task import Results
from pyrobnn.primitives import sites
from pyrobnn.primitives.sites import Site
from pyrobnn.target.loaders import UNEVEN
from pyrobnn.target.roles import row_axis
from pyrobnn.target.subsamples import plate_axes, whole_shape

_ROW = "row"
_WEIGHT_AXES = {1: ["out"], 2: ["out", "in"], 3: ["out", "in", "x"], 4: ["out", "in", "y", "x"]}


class Export(NamedTuple):
    """The arguments of `diagnostics.build_inference_data`."""

    groups: dict[str, dict[str, np.ndarray]]
    dims: dict[str, list[str]]
    attributes: dict[str, Any]
    kept: dict[str, np.ndarray]  # for a "group/variable" without its masked rows, those that it has
    coords: dict[str, Any]

    @property
    def draws(self) -> int:
        group = self.groups["posterior_predictive"] or self.groups["log_likelihood"]
        return int(np.prod(next(iter(group.values())).shape[:2]))

    def renamed(self, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any]) -> "Export":
        """With the user's names. A new name for a target's rows holds wherever they appear."""
        for name, axes in dims.items():
            if name not in self.dims or isinstance(axes, str) or len(axes) > len(self.dims[name]):
                raise ValueError(
                    f"dims has {name!r}: {axes!r}, but it needs a list of names for the axes of "
                    f"one of these variables, without chain and draw: {self.dims}."
                )
        targets = [name for name in dims if name in self.groups["observed_data"] and dims[name]]
        rows = {self.dims[name][0]: dims[name][0] for name in targets}
        named = {name: [rows.get(axis, axis) for axis in axes] for name, axes in self.dims.items()}
        named |= {name: [*axes, *named[name][len(axes) :]] for name, axes in dims.items()}
        used = {axis for axes in named.values() for axis in axes}
        if sites.DATA_PLATE in coords and sites.DATA_PLATE not in used:
            coords = {_ROW if axis == sites.DATA_PLATE else axis: v for axis, v in coords.items()}
        return self._replace(dims=named, coords={**self.coords, **coords})


def pooled(exports: Sequence[Export], picks: Sequence[np.ndarray], labels: np.ndarray) -> Export:
    """The picked draws of several exports as one chain, of the variables that all have alike."""

    def joined(group: str, chosen: Sequence[Any]) -> dict[str, np.ndarray]:
        pairs = [
            (e.groups[group], c) for e, c in zip(exports, chosen, strict=True) if group in e.groups
        ]
        return {
            name: np.concatenate([t[name].reshape(-1, *first.shape[2:])[c] for t, c in pairs])[None]
            for name, first in (pairs[0][0].items() if pairs else ())
            if all(name in t and t[name].shape[2:] == first.shape[2:] for t, _ in pairs)
        }

    of_draws = ("posterior", "posterior_predictive", "log_likelihood", "predictions")
    groups = {group: joined(group, picks) for group in of_draws}
    groups |= {g: joined(g, [slice(None)] * len(exports)) for g in ("prior", "prior_predictive")}
    groups["posterior"]["component"] = labels[None]
    groups["observed_data"] = exports[0].groups["observed_data"]
    return exports[0]._replace(groups=groups, attributes={"inference_method": "mixture"})


def _row_axes(export: Export) -> dict[tuple[str, str], int]:
    """For each group and variable that has the data's rows, their axis."""
    scored = (export.dims.get(name, [])[:1] for name in export.groups["log_likelihood"])
    rows = {axis for axes in scored for axis in axes}
    return {
        (group, name): 0 if group == "observed_data" else 2
        for group, arrays in export.groups.items()
        for name in arrays
        if group not in ("predictions", "sample_stats") and rows & {*export.dims.get(name, [])[:1]}
    }


def require_room(first: Export, rows: int) -> None:
    """For an export of so many `rows`, whose `first` piece is done."""
    arrays = ((first.groups[group][name], axis) for (group, name), axis in _row_axes(first).items())
    size = sum(array.nbytes // max(array.shape[axis], 1) for array, axis in arrays)
    require_memory(size * rows, torch.device("cpu"), "The export")


def of_all_rows(pieces: Sequence[Export]) -> Export:
    """Exports of successive rows at the same draws, as one."""
    first = pieces[0]
    if first.coords and len(pieces) > 1:
        raise ValueError("A model with rows in several plates needs arrays, not a DataLoader.")
    groups, kept = {group: dict(arrays) for group, arrays in first.groups.items()}, {}
    for (group, name), axis in _row_axes(first).items():
        arrays, key = [piece.groups[group][name] for piece in pieces], f"{group}/{name}"
        try:
            groups[group][name] = np.concatenate(arrays, axis)
        except ValueError:
            raise ValueError(UNEVEN) from None
        if any(key in piece.kept for piece in pieces):
            masks = zip(pieces, (np.ones(array.shape[axis], bool) for array in arrays), strict=True)
            kept[key] = np.concatenate([piece.kept.get(key, whole) for piece, whole in masks])
    return first._replace(groups=groups, kept=kept)


def by_chain(values: Mapping[str, Tensor], chains: int) -> dict[str, np.ndarray]:
    return {n: to_numpy(v).reshape(chains, -1, *v.shape[1:]) for n, v in values.items()}


def to_numpy(tensor: Tensor) -> np.ndarray:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).detach().cpu().numpy().copy()


def function_values(plan: Plan, results: Results) -> dict[str, Tensor]:
    """The networks' outputs or, for a model that has none, the means of its targets."""
    values = dict(results.outputs)
    if not plan.outputs:
        means = predicted_means(results)
        values.update({f"{name}_mean": means[name] for name in means})
    return values


def predicted_means(results: Results) -> dict[str, Tensor]:
    means = {}
    for name, prediction in results.predictions.items():
        try:
            if torch.stack(prediction.means.aminmax()).isfinite().all():
                means[name] = prediction.means
        except NotImplementedError:  # the family has no formula for its mean
            continue
    return means


def dimensions(plan: Plan, values: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Names for the axes of each variable, after the leading one of draws."""
    rows = {name: len(values[name][0]) for name in plan.targets if values[name].dim() > 1}
    is_one_length = len(set(rows.values())) == 1
    row_names = {n: row_dimension(plan, n, _ROW if is_one_length else None) for n in rows}
    named = {}
    for name, value in values.items():
        shape = value.shape[1:]
        axes = [f"{name}_dim_{axis}" for axis in range(len(shape))]
        site = plan.sites.get(name)
        if site and site["infer"].get(sites.IS_WEIGHT) and len(shape) in _WEIGHT_AXES:
            axes = [f"{name}_{axis}" for axis in _WEIGHT_AXES[len(shape)]]
        elif name in rows:
            others = [p for a, p in sorted(_plates(plan, site).items()) if a != row_axis(site)]
            axes = [row_names[name], *others, *axes[1 + len(others) :]][: len(shape)]
        elif site and site["cond_indep_stack"] and whole_shape(site) == shape:
            axes = [_plates(plan, site).get(axis, default) for axis, default in enumerate(axes)]
        elif shape and set(rows.values()) == {shape[0]} and (not site or site["is_observed"]):
            axes[0] = next(iter(row_names.values()))
        named[name] = axes
    return named


def row_dimension(plan: Plan, name: str, default: str | None = None) -> str:
    site = plan.sites[name]
    return _plates(plan, site).get(row_axis(site), default or f"{name}_{_ROW}")


def _plates(plan: Plan, site: Site) -> dict[int, str]:
    """The data plate is called "row", unless the model has another use for that name."""
    is_taken = _ROW in plan.sites or _ROW in plan.plates.indices
    return {
        axis: _ROW if name == sites.DATA_PLATE and not is_taken else name
        for name, axis in plate_axes(site).items()
    }
