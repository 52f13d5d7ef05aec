"""One layer of `AutoGlobalInducing`: its pseudo data, and the draw of its weights given them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn.distributions.regression import draw_all_units, draw_each_unit
from pyrobnn.guides.factorised import Read
from pyrobnn.primitives import sites
from pyrobnn.primitives.layer_rules import Layer

_MOST_OPERATIONS = 3e6  # of a layer's draw, up to which each unit has precisions of its own
_FIRST_LOG_PRECISION = 2.0
_FIRST_LOG_PRECISION_OF_A_ROW = 2.7  # as of noise that is a quarter of a standardised target
_PRIME = 7919  # a stride that scatters the chosen positions over an image


@dataclass(frozen=True)
class LayerRegression:
    names: tuple[str, ...]  # the sites of its weight and bias
    points: int
    positions: int  # of each point, such as the patches of an image
    inputs: int
    units: int
    first_log_prior: Tensor

    @classmethod
    def of(
        cls, layer: Layer, count: int, values: Mapping[str, Tensor], priors: Mapping[str, Any]
    ) -> "LayerRegression":
        points, positions, inputs = _rows(layer, count, has_bias=len(values) > 1).shape
        log_prior = _log_prior_scale([priors[name] for name in values], [*values.values()])
        return cls(tuple(values), points, positions, inputs, len(log_prior), log_prior.detach())

    @property
    def is_shared(self) -> bool:
        each_unit = self.points * self.positions + self.units * (self.points + self.inputs)
        return self.inputs**2 * each_unit > _MOST_OPERATIONS

    def starts(self, log_scale: float, data_rows: int | None) -> dict[str, Tensor]:
        """With `data_rows`, the pseudo data stand for so many, and the scales are the prior's.

        That lets an output layer make up for the noise below it from the first step on. It needs
        pseudo data that bind every direction of the weights.
        """
        site, rho, first = self.names[0], log_scale - self.first_log_prior, _FIRST_LOG_PRECISION
        if data_rows and self.points > self.inputs:
            rho = torch.zeros_like(rho)
            first = _FIRST_LOG_PRECISION_OF_A_ROW + math.log(max(data_rows / self.points, 1))
        if not self.is_shared:
            first -= math.log(self.positions)
            return {
                f"rho.{site}": rho,
                f"log_precision.{site}": rho.new_full((self.units, self.points), first),
                f"offsets.{site}": rho.new_zeros(self.points, self.positions, self.units),
            }
        outputs, inputs = _two_factors(rho)
        return {
            f"output_rho.{site}": outputs,
            f"input_rho.{site}": inputs,
            f"log_precision.{site}": rho.new_full((self.points,), first),
            f"offsets.{site}": rho.new_zeros(self.points, self.units),
        }

    def draw(
        self, read: Read, layer: Layer, misfit: Tensor, priors: Mapping[str, Any]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`misfit` is what the layer's output at the means lacks to be the centre's."""
        site, locs = self.names[0], [read(f"loc.{name}") for name in self.names]
        rows = _rows(layer, self.points, has_bias=len(locs) > 1)
        targets = _by_point(misfit.movedim(layer.channel_axis, -1), self.points)
        offsets, log_precision = read(f"offsets.{site}"), read(f"log_precision.{site}")
        log_prior = _log_prior_scale([priors[name] for name in self.names], locs)
        if self.is_shared:
            outputs, inputs = _two_factors(log_prior)
            point = torch.arange(self.points, device=rows.device)
            chosen = point, point * _PRIME % self.positions
            shift, log_density = draw_all_units(
                rows[chosen],
                targets[chosen] + offsets,
                log_precision,
                outputs + read(f"output_rho.{site}"),
                inputs + read(f"input_rho.{site}"),
            )
        else:
            log_scale = log_prior + read(f"rho.{site}")
            shift, log_density = draw_each_unit(rows, targets + offsets, log_precision, log_scale)
        shifts = shift.split([loc.numel() // self.units for loc in locs], dim=1)
        draws = (loc + part.reshape(loc.shape) for loc, part in zip(locs, shifts, strict=True))
        return dict(zip(self.names, draws, strict=True)), log_density


def _by_point(values: Tensor, points: int) -> Tensor:
    """(points, positions, channels), from channels last."""
    values = torch.atleast_2d(values)[:points]
    return values.reshape(len(values), -1, values.shape[-1])


def _rows(layer: Layer, points: int, has_bias: bool) -> Tensor:
    rows = _by_point(layer.patches(), points)
    return torch.cat([rows, torch.ones_like(rows[..., :1])], -1) if has_bias else rows


def _log_prior_scale(priors: Sequence[Any], locs: Sequence[Tensor]) -> Tensor:
    """As (units, inputs). The guide's scales are multiples of it, so they follow a hyperprior."""
    columns = []
    for prior, loc in zip(priors, locs, strict=True):
        scale: Any = getattr(sites.base_distribution(prior), "scale", None)
        fits = isinstance(scale, Tensor) and scale.shape in (loc.shape, ())
        log_scale = scale.log().to(loc).expand_as(loc) if fits else torch.zeros_like(loc)
        columns.append(log_scale.reshape(len(loc), -1))
    return torch.cat(columns, 1)


def _two_factors(logs: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest sum of a term for each unit and one for each input."""
    return logs.mean(1) - logs.mean(), logs.mean(0)
