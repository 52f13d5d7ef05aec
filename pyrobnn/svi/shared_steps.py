"""SVI steps in which each process has a part of the batch.

Each estimates the whole loss from its own rows, so the prior counts once in their mean.
"""

from typing import TYPE_CHECKING, Any

import torch

from pyrobnn.core.calls import Call
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.primitives import sites
from pyrobnn.run import guard
from pyrobnn.target.identity import is_same_value
from pyrobnn.target.minibatch import Rows, ScaleData
from pyrobnn.target.structure import inspect_model

if TYPE_CHECKING:
    from pyrobnn.svi.stepper import Stepper


class SharedSteps:
    def __init__(self, svi: "Stepper") -> None:
        self._svi, self._has_begun, self._is_model_scaled = svi, False, False

    def step(
        self, call: Call, scale: ScaleData | None, controls: tuple[float, ...], upcoming: int
    ) -> Any:
        svi, processes = self._svi, self._svi.processes
        if not self._has_begun:
            with processes.together():
                svi.create_parameters(call, scale)
            processes.adopt(svi.tensors())
            self._require_same_loss(call)
            self._has_begun = True
        try:
            with guard.undone_on_error(buffers := svi.moving_buffers()):
                with processes.together():
                    if scale is None and not self._is_model_scaled:
                        self._check_scale(call)
                    loss, statistics = svi.own_step(call, scale, controls, upcoming)
                parameters = list(svi.optimised.values())
                gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
                is_used = svi.as_tensor([p.grad is not None for p in parameters])
                rows = Rows(call).count if call.flatten().tensors else 1
                own = [svi.as_tensor(loss), is_used, *gradients, *buffers, *statistics.values()]
                mean_loss, is_used, *rest = processes.averaged(own, rows)
                means = iter(rest)
                for parameter, used, mean in zip(parameters, is_used.tolist(), means, strict=False):
                    parameter.grad = mean if used else None  # or weight decay would move it
                guard.assign(buffers, [next(means) for _ in buffers])
                svi.apply(dict(zip(statistics, means, strict=True)), controls)
        finally:
            guard.clear_gradients(svi.optimised)
        return tuple(mean_loss.tolist()) if mean_loss.dim() else float(mean_loss)

    def _require_same_loss(self, call: Call) -> None:
        """On the first process's batch, unless the model is random beyond torch's seed."""
        processes, own = self._svi.processes, call.flatten()
        tensors = processes.of_first(list(own.tensors))
        shared = call.with_tensors(
            [t.to(mine) for t, mine in zip(tensors, own.tensors, strict=True)]
        )
        losses = []
        with processes.together():
            for _ in range(2):
                with seeded(0):
                    losses.append(self._svi.trial_loss(shared, None))
        first, *others = processes.gathered(torch.tensor(losses[0]) if len({*losses}) < 2 else None)
        if not all(is_same_value(first, other) for other in others):
            raise ValueError("The processes have different models or guides: their losses differ.")

    def _check_scale(self, call: Call) -> None:
        with forked_random_state():
            trace = inspect_model(self._svi.model, call).trace
        self._is_model_scaled = any(
            (torch.as_tensor(site["scale"]) > 1).any()
            or any(sites.plate_factor(site, frame.name) > 1 for frame in site["cond_indep_stack"])
            for _, site in sites.sample_sites(trace)
            if sites.is_data(site)
        )
        if not self._is_model_scaled:
            raise ValueError(
                "With split='data', step takes this process's part of a batch, and the model must "
                "scale it to the rows of all processes: BNN(..., num_data=), or a plate with a "
                "subsample. Or pass the whole data set to fit."
            )
