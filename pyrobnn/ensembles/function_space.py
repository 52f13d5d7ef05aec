"""Repulsion between the functions that members compute (D'Angelo and Fortuin 2021).

    direction = ∇ log p(y, weights) - Jᵀ ŝ(f)

f holds a member's outputs on the batch. The paper has Jᵀ ŝ_prior(f), estimated from prior draws, in
place of the gradient of the weights' prior. That estimate is near zero for ten outputs or more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyrobnn.core.data import join
from pyrobnn.ensembles.members import Evaluation, Members
from pyrobnn.ensembles.repulsion import Repulsion
from pyrobnn.models import BayesianNet
from pyrobnn.posterior.prior import ImproperPriorError, prior_draw
from pyrobnn.run.descent import Gradient
from pyrobnn.target.feed import Batch


def function_gradient(members: Members, repulsion: Repulsion) -> Gradient:
    latents = members.potential.structure.latents
    nets = [layer for layer in members.layers if isinstance(layer, BayesianNet)]
    weights = {name for net in nets for name in net.random_sites if name in latents}
    names = sorted({net.site_name("output") for net in nets if weights & set(net.random_sites)})
    from_prior = _prior_positions(members, count) if (count := repulsion.num_prior_draws) else None
    replaced = weights if count else ()

    def functions(found: Evaluation) -> Tensor:
        if not names or set(names) - found.outputs.keys():
            raise ValueError(
                "Repulsion in function space needs every random network to be a BayesianNet (or a "
                "BNN) that is called directly and returns one tensor. Use weight space instead."
            )
        outputs = (found.outputs[name] for name in names)
        return torch.cat([value.reshape(len(value), -1) for value in outputs], 1)

    @torch.no_grad()
    def prior_functions(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Tensor:
        assert from_prior is not None
        learned = positions[:1, members.site_count :].expand(len(from_prior), -1)
        copies = [buffer[:1].expand(len(from_prior), *buffer.shape[1:]) for buffer in buffers]
        return functions(members.evaluate(torch.cat([from_prior, learned], 1), copies, batch, True))

    def gradient(positions: Tensor, buffers: Sequence[Tensor], batch: Batch) -> Sequence[Tensor]:
        draws = prior_functions(positions, buffers, batch) if count else None
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            found = members.evaluate(positions, buffers, batch, True)
            outputs = functions(found)
            push = repulsion.score(outputs.detach())
            if draws is not None:
                push = push - repulsion.prior_score(draws, outputs.detach())
            rest = sum(term.sum() for name, term in found.terms.items() if name not in replaced)
            (slope,) = torch.autograd.grad((outputs * push).sum() - rest, positions)
        return found.losses.detach(), slope, *found.buffers

    return gradient


def _prior_positions(members: Members, count: int) -> Tensor:
    potential = members.potential
    context = potential.frozen, potential.example_call, tuple(potential.structure.observed)
    try:
        draws = join(torch.stack, [prior_draw(*context) for _ in range(count)])
    except ImproperPriorError as reason:
        raise ValueError(f"Repulsion in function space needs prior draws. {reason}") from None
    return potential.layout.flatten(potential.layout.unconstrain(draws))
