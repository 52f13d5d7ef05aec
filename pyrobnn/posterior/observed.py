"""The rows that hold an observation, and what ArviZ and the diagnosis are shown of them."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn import diagnostics
from pyrobnn.posterior import export, pointwise
from pyrobnn.posterior.plan import Plan
from pyrobnn.posterior.task import Results
from pyrobnn.primitives import sites

_OBSERVATION = "observation"  # the dimension that joins rows of different plates


class Observed:
    """A row is left out if all its observations are masked, and no factor speaks of it either."""

    def __init__(
        self, plan: Plan, results: Results, observations: Mapping[str, tuple[Tensor, Tensor]]
    ) -> None:
        self._plan, self._results = plan, results
        self._values, self._seen = {}, {}
        for name, (value, seen) in observations.items():
            self._values[name], self._seen[name] = (
                self._aligned(name, value),
                self._aligned(name, seen),
            )
        self._terms = {group: pointwise.of_group(results.terms, group) for group in plan.rows}
        self._counted = [group for group in plan.rows if group.is_data]
        self._rows = {group: self._has_data(group.observed, t) for group, t in self._terms.items()}
        self._group_of = {name: group for group in plan.rows for name in group.sites}

    def _aligned(self, name: str, value: Tensor) -> Tensor:
        if sites.indirect(self._plan.sites[name]["fn"]):
            return value
        return self._results.predictions[name].aligned(value, check=False)

    def _has_data(self, names: Any, terms: Tensor) -> Tensor:
        seen = (self._seen[name].reshape(terms.shape[1], -1).any(1) for name in names)
        return reduce(torch.logical_or, seen, (terms != 0).any(0))

    def _rows_of(self, name: str) -> Tensor | None:
        """`None` if they are all kept."""
        rows = self._rows.get(self._group_of.get(name))  # type: ignore[arg-type]
        return None if rows is None or rows.all() or len(rows) == 1 else rows

    def cut(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For draws of the targets."""
        rows = {name: self._rows_of(name) for name in values}
        return {n: v if rows[n] is None else v[:, rows[n]] for n, v in values.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        """The observations, with NaN for a masked one in a row that is kept."""
        values, seen = (
            self.cut({name: value[None] for name, value in table.items()})
            for table in (self._values, self._seen)
        )
        return {
            name: export.to_numpy(
                value if seen[name].all() else value.where(seen[name], torch.nan)
            )[0]
            for name, value in values.items()
        }

    def log_likelihood(self) -> dict[str, Tensor]:
        """First the variable for LOO, with a term for each row; then any parts, by their sites."""
        parts = {
            name: terms[:, self._rows_in_part(name)]
            for name, terms in self._results.log_likelihood.items()
        }
        if len(parts) == 1 or not self._counted:
            return parts
        joint = torch.cat([self._terms[group][:, self._rows[group]] for group in self._counted], 1)
        return {self._joint_name: joint} | {n: v for n, v in parts.items() if n != self._joint_name}

    @property
    def _joint_name(self) -> str:
        first, *others = self._counted
        if not others and len(first.observed) <= 1:
            return first.sites[0]
        return pointwise.JOINT + "_" * (pointwise.JOINT in self._plan.sites)

    def _rows_in_part(self, name: str) -> Tensor:
        observed = [site for site in self._sites_of(name) if site in self._seen]
        return self._has_data(observed, self._results.log_likelihood[name])

    def _sites_of(self, part: str) -> list[str]:
        return [part] if part in self._group_of else part.split("+")

    def kept(self) -> dict[str, np.ndarray]:
        rows = {f"log_likelihood/{n}": self._rows_in_part(n) for n in self._results.log_likelihood}
        if len(self._counted) == 1:
            rows[f"log_likelihood/{self._joint_name}"] = self._rows[self._counted[0]]
        for group in ("observed_data", "posterior_predictive", "prior_predictive"):
            found = {f"{group}/{name}": self._rows_of(name) for name in self._values}
            rows |= {name: own for name, own in found.items() if own is not None}
        return {name: export.to_numpy(own) for name, own in rows.items() if not own.all()}

    def dimensions(self, known: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """For the variables of the log-likelihood that are not targets."""

        def of(name: str) -> list[str]:
            group = self._group_of[self._sites_of(name)[0]]
            return known.get(group.sites[0], [])[:1] or [
                export.row_dimension(self._plan, group.sites[0])
            ]

        named = {name: of(name) for name in self._results.log_likelihood if name not in known}
        if self._counted and self._joint_name not in known:
            is_one = len(self._counted) == 1
            named[self._joint_name] = of(self._counted[0].sites[0]) if is_one else [_OBSERVATION]
        return named

    def coords(self) -> dict[str, Any]:
        if len(self._counted) < 2:
            return {}
        labels = [
            f"{group.sites[0]}[{row}]" if len(self._rows[group]) > 1 else group.sites[0]
            for group in self._counted
            for row in self._rows[group].nonzero()[:, 0].tolist()
        ]
        return {_OBSERVATION: labels}

    def left_out(self) -> list[str]:
        """The factors and the constraints that LOO takes for a part of the prior."""
        counted = {name for group in self._counted for name in group.sites}
        found = self._plan.sites
        return [
            n
            for n in found
            if n not in counted and (n in self._group_of or sites.is_factor(found[n]))
        ]

    def coverage(self) -> dict[str, diagnostics.Coverage]:
        found = {}
        for group in self._counted:
            for name in group.observed:
                prediction, seen = self._results.predictions[name], self._seen[name]
                # What censoring leaves is no fair sample of the targets.
                is_censored = bool(group.factors) and not seen.all()
                if is_censored or sites.indirect(self._plan.sites[name]["fn"]) or not seen.any():
                    continue
                target = self._values[name].where(seen, 0)
                if prediction.is_classification:
                    inside = _is_in_likeliest_set(prediction.probs, target)
                    seen = seen if seen.shape == inside.shape else seen.any(-1)
                else:
                    lower, upper = prediction.interval(diagnostics.COVERAGE_MASS)
                    inside = (lower <= target) & (target <= upper)
                found[name] = diagnostics.Coverage(
                    export.to_numpy(inside[seen]), prediction.is_discrete
                )
        return found


def _is_in_likeliest_set(probs: Tensor, labels: Tensor) -> Tensor:
    """Whether each label is among the likeliest classes that together reach the nominal mass."""
    labels = labels.argmax(-1) if labels.shape == probs.shape else labels.long()
    own = probs.gather(-1, labels.unsqueeze(-1))
    return (probs * (probs > own)).sum(-1) < diagnostics.COVERAGE_MASS
