"""Repulsion between the functions that members compute (D'Angelo and Fortuin 2021).

    direction = Jᵀ [∇_f log p(y | f) + ŝ_prior(f) - ŝ(f)]

f holds a member's outputs on the batch. The weights' prior acts only through ŝ_prior; other latent
sites keep theirs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.data import join
from pyrobnn.engine.batch_sources import Batch
from pyrobnn.ensembles.descent import Gradient
from pyrobnn.ensembles.members import Evaluation, Members
from pyrobnn.ensembles.repulsion import Repulsion
from pyrobnn.models import BayesianNet
from pyrobnn.posterior.prior import ImproperPriorError, prior_draw


def function_gradient(members: Members, repulsion: Repulsion) -> Gradient:
    latents = members.potential.structure.latents
    nets = [layer for layer in members.layers if isinstance(layer, BayesianNet)]
    weights = {name for net in nets for name in net.random_sites if name in latents}
    names = sorted({net.site_name("output") for net in nets if weights & set(net.random_sites)})
    from_prior = _prior_positions(members, repulsion.num_prior_draws)

    def functions(found: Evaluation) -> Tensor:
        if not names or set(names) - found.outputs.keys():
            raise ValueError(
                "Repulsion in function space needs every random network to be a BayesianNet (or a "
                "BNN) that is called directly and returns one tensor. Use weight space instead."
            )
        outputs = (found.outputs[name] for name in names)
        return torch.cat([value.reshape(len(value), -1) for value in outputs], 1)

    def gradient(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Any:
        count, learned = len(from_prior), positions[:1, members.site_count :]
        with torch.no_grad():
            places = torch.cat([from_prior, learned.expand(count, -1)], 1)
            copies = [buffer[:1].expand(count, *buffer.shape[1:]) for buffer in buffers]
            draws = functions(members.evaluate(places, copies, batch, True))
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            found = members.evaluate(positions, buffers, batch, True)
            outputs = functions(found)
            points = outputs.detach()
            push = repulsion.score(points) - repulsion.prior_score(draws, points)
            rest = sum(term.sum() for name, term in found.terms.items() if name not in weights)
            (slope,) = torch.autograd.grad((outputs * push).sum() - rest, positions)
        return found.losses.detach(), slope, found.buffers

    return gradient


def _prior_positions(members: Members, count: int) -> Tensor:
    potential = members.potential
    context = potential.frozen, potential.example_call, tuple(potential.structure.observed)
    try:
        draws = join(torch.stack, [prior_draw(*context) for _ in range(count)])
    except ImproperPriorError as reason:
        raise ValueError(f"Repulsion in function space needs prior draws. {reason}") from None
    return potential.layout.flatten(potential.layout.unconstrain(draws))
