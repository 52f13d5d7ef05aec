"""SVI steps in which each process has a part of the batch.

Each estimates the whole loss from its own rows, so the prior counts once in their mean.
"""

from typing import Any

import torch

from pyrobnn.core.calls import Call
from pyrobnn.core.processes import Processes
from pyrobnn.core.randomness import forked_random_state, seeded
from pyrobnn.primitives import sites
from pyrobnn.svi import finite, state
from pyrobnn.target.identity import is_same_value
from pyrobnn.target.minibatch import Rows, ScaleData
from pyrobnn.target.structure import inspect_model


class SharedSteps:
    def __init__(self, processes: Processes) -> None:
        self._processes, self._has_begun, self._is_model_scaled = processes, False, False

    def step(self, svi: Any, call: Call, scale: ScaleData | None, upcoming: int) -> Any:
        processes = self._processes
        if not self._has_begun:
            with processes.together():
                state.create_parameters(svi, call, scale)
            processes.adopt(state.tensors(svi))
            self._require_same_loss(svi, call)
            self._has_begun = True
        counts = svi._step_number, svi.steps_taken
        buffers = [b for b in finite.moving_buffers(svi._modules) if b.is_floating_point()]
        backup = finite.Backup(buffers)
        try:
            with processes.together():
                if scale is None and not self._is_model_scaled:
                    self._check_scale(svi, call)
                loss = svi._own_step(call, scale, upcoming)
            parameters = list(svi._parameters.values())
            own = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            rows = Rows(call).count if call.flatten().tensors else 1
            flags = own[0].new_tensor([p.grad is not None for p in parameters])
            message = [*own, *buffers, flags, own[0].new_tensor(loss)]
            *means, flags, loss = processes.averaged(message, rows)
            for parameter, gradient, is_used in zip(
                parameters, means, flags.tolist(), strict=False
            ):
                parameter.grad = gradient if is_used else None  # or weight decay would move it
            finite.restore(buffers, means[len(own) :])
            finite.guarded_update(svi.optim, svi._parameters, counts[0])
        except Exception:
            finite.clear_gradients(svi._parameters)
            backup.restore()
            svi._step_number, svi.steps_taken = counts
            raise
        return tuple(loss.tolist()) if loss.dim() else float(loss)

    def _require_same_loss(self, svi: Any, call: Call) -> None:
        """On the first process's batch, unless the model is random beyond torch's seed."""
        processes, own = self._processes, call.flatten()
        tensors = processes.of_first(list(own.tensors))
        shared = call.with_tensors(
            [t.to(mine) for t, mine in zip(tensors, own.tensors, strict=True)]
        )
        losses = []
        with processes.together():
            for _ in range(2):
                with seeded(0):
                    losses.append(state.trial_loss(svi, shared, None))
        first, *others = processes.gathered(torch.tensor(losses[0]) if len({*losses}) < 2 else None)
        if not all(is_same_value(first, other) for other in others):
            raise ValueError("The processes have different models or guides: their losses differ.")

    def _check_scale(self, svi: Any, call: Call) -> None:
        with forked_random_state():
            trace = inspect_model(svi.model, call).trace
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
