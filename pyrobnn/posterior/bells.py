"""Quantiles of a mixture of Gaussians or Student-ts, in two or three passes over its draws.

Halley's method triples the correct digits in each step, from a start that matches the mixture's
spread. Only lower tails are computed, since an upper one is the lower one of the mirror image.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from statistics import NormalDist
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch import distributions as td

from pyrobnn.core.devices import precise
from pyrobnn.distributions.family import Family
from pyrobnn.distributions.student_t import StudentTPair
from pyrobnn.posterior.families import special

_AT_ONCE = 2**16  # numbers, which stay in the processor's cache
_MOST_STEPS = 200
_ENTRIES_THAT_REPAY = 50  # a table
_FINEST = 1e-12  # relative
_NODES_PER_UNIT, _NODES = 48, 409  # up to 8.5, where a tail is below 1e-17


class Bells(NamedTuple):
    """Each is (components, entries) or, if the entries share it, (components, 1)."""

    weight: Tensor
    loc: Tensor
    scale: Tensor
    df: Tensor | None = None

    @classmethod
    def of(cls, stacked: Sequence[Any], weights: Tensor) -> "Bells | None":
        """From distributions with a leading axis of draws, if they are all of one such family."""
        parts: list[tuple[Tensor, Any]] = []
        sizes = [draws.batch_shape[0] for draws in stacked]
        for draws, weight in zip(stacked, weights.split(sizes), strict=True):
            if isinstance(draws, StudentTPair):
                second = weight[:, None] * (share := draws.share.reshape(len(weight), -1))
                first = weight[:, None] * (1 - share)
                parts += zip((first, second), draws.components(), strict=True)
            elif isinstance(draws, td.MixtureSameFamily):
                shares = draws.mixture_distribution.probs.expand(*draws.batch_shape, -1)
                family = Family.of(own := draws.component_distribution)
                for place, share in enumerate(shares.unbind(-1)):
                    part = family.mapped(own, itemgetter((..., place)))
                    parts.append((weight[:, None] * share.reshape(len(weight), -1), part))
            else:
                parts.append((weight[:, None], draws))
        is_student = all(isinstance(draws, td.StudentT) for _, draws in parts)
        if not (is_student or all(type(draws).cdf is td.Normal.cdf for _, draws in parts)):
            return None

        def joined(columns: list[Tensor]) -> Tensor:
            flat = [column.reshape(len(column), -1).to(weights) for column in columns]
            width = max(column.shape[1] for column in flat)
            return flat[0] if len(flat) == 1 else torch.cat([c.expand(-1, width) for c in flat])

        names = ("loc", "scale", "df")[: 2 + is_student]
        loc, scale, *df = (joined([getattr(draws, name) for _, draws in parts]) for name in names)
        if not math.isfinite(loc.sum() + scale.sum()) or not scale.amin() > 0:
            return None
        df = [own[:, :1] if own.equal(own[:, :1].expand_as(own)) else own for own in df]
        return cls(joined([weight for weight, _ in parts]), loc, scale, *df)

    def entries(self, index: Any) -> "Bells":
        cut: Any = (p if p is None or p.shape[1] == 1 else p[:, index] for p in self)
        return Bells(*cut)


def quantiles(bells: Bells, tail: float, signs: Sequence[int]) -> Tensor:
    """(signs, entries): for the sign 1 that of the level `tail`, and for -1 that of 1 - `tail`."""
    (components, count), df = bells.loc.shape, bells.df
    has_table = (
        df is not None and df.shape[1] == 1 and count > _ENTRIES_THAT_REPAY and bool(df.amin() >= 2)
    )
    curve = _Curve(_StudentTable(df) if has_table and df is not None else None)
    gaussian = widest = usual = NormalDist().inv_cdf(tail)
    if df is not None:
        ends = torch.stack([df.amin(), df[:, 0].median()]).cpu()
        widest, usual = special("stdtrit")(
            ends, ends.new_tensor(tail, dtype=torch.float64)
        ).tolist()
    width, found = max(_AT_ONCE // (components * len(signs)), 1), []
    for start in range(0, count, width):
        own = bells.entries(slice(start, start + width))
        centre = (own.weight * own.loc).sum(0)
        loc = own.loc - centre
        spread = torch.addcmul((gaussian * loc).square(), own.scale, own.scale, value=usual**2)
        first = -(own.weight * spread).sum(0).sqrt()
        both = (p if p is None or p.shape[1] == 1 else p.repeat(1, len(signs)) for p in own)
        mirrored = Bells(*cast(Any, both))._replace(
            loc=torch.cat([sign * loc for sign in signs], 1)
        )
        roots = _root(mirrored, curve, tail, first.repeat(len(signs)), widest)
        found.append(centre + centre.new_tensor(signs)[:, None] * roots.reshape(len(signs), -1))
    return torch.cat(found, 1)


def _root(bells: Bells, curve: "_Curve", tail: float, point: Tensor, widest: float) -> Tensor:
    """`widest` is the quantile of the standard bell with the heaviest tail."""
    eps = max(torch.finfo(point.dtype).eps, _FINEST)
    lower, upper = (bells.loc + widest * bells.scale).amin(0), bells.loc.amax(0)
    # After a step this short, the error is of the order of eps.
    short = eps ** (1 / 3) * bells.scale.amin(0).expand_as(point)
    point, found = point.clamp(lower, upper), torch.empty_like(point)
    active = torch.arange(len(point), device=point.device)
    for _ in range(_MOST_STEPS):
        inverse = bells.scale.reciprocal()
        mass, density, slope = curve((point - bells.loc).mul_(inverse), bells.df)
        excess = mass.mul_(bells.weight).sum(0) - tail
        weight = inverse * bells.weight
        first, second = density.mul_(weight).sum(0), slope.mul_(weight).mul_(inverse).sum(0)
        newton = excess / first
        step = newton / (1 - newton * second / (2 * first)).clamp(0.5, 2)
        is_above = excess >= 0
        lower, upper = torch.where(is_above, lower, point), torch.where(is_above, point, upper)
        moved, is_short = point - step, step.abs() <= short
        is_inside = is_short | ((lower < moved) & (moved < upper))
        point = found[active] = torch.where(is_inside, moved, (lower + upper) / 2)
        goes_on = ~is_short & (upper - lower > eps * (point.abs() + short))
        if not (left := int(goes_on.sum())):
            break
        if left < len(active):
            bells = bells.entries(goes_on)
            active, point, lower, upper, short = (
                t[goes_on] for t in (active, point, lower, upper, short)
            )
    return found


class _Curve(NamedTuple):
    """The CDF of the standard bell, its density, and the slope of that."""

    table: "_StudentTable | None"

    def __call__(self, z: Tensor, df: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if self.table:
            return self.table(z)
        if df is None:
            # The clamps keep the results from being subnormal, which is slow.
            z = z.clamp_(-12, 12)
            density = z.square().mul_(-0.5).exp_().mul_(1 / math.sqrt(2 * math.pi))
            return (z * -math.sqrt(0.5)).erfc_().mul_(0.5), density, z.mul_(density).neg_()
        density = (_log_peak(df) - (df + 1) / 2 * (z.square() / df).log1p()).exp()
        return (
            special("stdtr")(df.cpu(), z.cpu()).to(z.dtype).to(z.device),
            density,
            -(df + 1) * z / (df + z.square()) * density,
        )


def _log_peak(df: Tensor) -> Tensor:
    half = precise(df) / 2
    return (
        ((half + 0.5).lgamma() - half.lgamma() - (2 * math.pi * half).log() / 2)
        .to(df.dtype)
        .to(df.device)
    )


class _StudentTable:
    """Each component's tail at nodes, from which Hermite's rule integrates the density onwards.

    The nodes are evenly spaced in u = sqrt(df log(1 + z² / df)), which is close to Gaussian.
    """

    def __init__(self, df: Tensor) -> None:
        self._df, self._log_peak = df, _log_peak(df)
        u = torch.arange(_NODES).to(df) / _NODES_PER_UNIT
        nodes = (df * (u.square() / df).expm1()).sqrt()
        _, density, fall = self._shape(nodes)
        strips = _integral(nodes.diff(), density[:, :-1], density[:, 1:], fall[:, :-1], fall[:, 1:])
        tails = torch.nn.functional.pad(strips.flip(1).cumsum(1).flip(1), (0, 1))
        self._columns, self._last = (nodes, tails, density, fall), nodes[:, -1:]

    def _shape(self, distance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """u², the density, and minus its slope."""
        df = self._df
        base = distance.square().div_(df)
        logarithm = base.log1p()
        density = torch.addcmul(self._log_peak, logarithm, df + 1, value=-0.5).exp_()
        fall = (distance * density).mul_((df + 1) / df).div_(base.add_(1))
        return logarithm.mul_(df), density, fall

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        distance, sign = z.abs().minimum(self._last), z.sign()
        square, density, fall = self._shape(distance)
        nearest = square.sqrt_().mul_(_NODES_PER_UNIT).add_(0.5).long().clamp_(0, _NODES - 1)
        node, tail, at_node, fall_at_node = (column.gather(1, nearest) for column in self._columns)
        tail -= _integral(distance.sub_(node), at_node, density, fall_at_node, fall)
        return torch.where(z > 0, 1 - tail, tail), density, fall.mul_(sign).neg_()


def _integral(
    width: Tensor, left: Tensor, right: Tensor, fall: Tensor, last_fall: Tensor
) -> Tensor:
    return torch.addcmul(left + right, width, last_fall - fall, value=1 / 6).mul_(width).mul_(0.5)
