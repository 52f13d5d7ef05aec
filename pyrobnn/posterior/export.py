"""From evaluated draws to the arrays and dimension names that ArviZ takes."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from pyrobnn import sites
from pyrobnn.posterior.evaluator import Results, row_axis
from pyrobnn.posterior.plan import Plan
from pyrobnn.sites import Site

_ROW = "row"
_WEIGHT_AXES = {1: ["out"], 2: ["out", "in"], 3: ["out", "in", "x"], 4: ["out", "in", "y", "x"]}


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
            if prediction.means.isfinite().all():
                means[name] = prediction.means
        except NotImplementedError:  # the family has no formula for its mean
            continue
    return means


def observations(plan: Plan, results: Results) -> dict[str, Tensor]:
    return {
        name: results.predictions[name].aligned(plan.sites[name]["value"], check=False)
        for name in plan.observed
    }


def dimensions(plan: Plan, values: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Names for the axes of each variable, after the leading one of draws."""
    rows = {name: len(values[name][0]) for name in plan.targets if values[name].dim() > 1}
    row_names = {name: _ROW if len(set(rows.values())) == 1 else f"{name}_{_ROW}" for name in rows}
    named = {}
    for name, value in values.items():
        shape = value.shape[1:]
        axes = [f"{name}_dim_{axis}" for axis in range(len(shape))]
        site = plan.sites.get(name)
        if site and site["infer"].get(sites.IS_WEIGHT) and len(shape) in _WEIGHT_AXES:
            axes = [f"{name}_{axis}" for axis in _WEIGHT_AXES[len(shape)]]
        elif name in rows:
            axes[0] = _plate_axes(site).get(row_axis(site), row_names[name])
        elif site and site["cond_indep_stack"] and site["value"].shape == shape:
            axes = [_plate_axes(site).get(axis, default) for axis, default in enumerate(axes)]
        elif shape and set(rows.values()) == {shape[0]} and (not site or site["is_observed"]):
            first = next(iter(rows))
            axes[0] = _plate_axes(plan.sites[first]).get(row_axis(plan.sites[first]), _ROW)
        named[name] = axes
    return named


def _plate_axes(site: Site) -> dict[int, str]:
    batch_dims = site["value"].dim() - len(site["fn"].event_shape)
    return {
        batch_dims + frame.dim: _ROW if frame.name == sites.DATA_PLATE else frame.name
        for frame in site["cond_indep_stack"]
        if frame.dim is not None
        and batch_dims + frame.dim >= 0
        and site["value"].shape[batch_dims + frame.dim] == frame.size
    }
