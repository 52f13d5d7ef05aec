"""Resuming a checkpoint of format version 1."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.core.calls import Model
from pyrobnn.core.data import NARROW
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.errors import warn
from pyrobnn.run.options import History
from pyrobnn.target.feed import Feed, LoaderFeed
from pyrobnn.target.frozen import keep_output_as_is

_EARLIER_BIAS = 0.05
# What a kernel that tunes itself held beside its state, in the order of the state's last fields.
_NOW_IN_STATE = ("size", "length", "_error_sum", "_weight_sum", "_largest")


def translated(run: dict[str, Any]) -> dict[str, Any]:
    """An MCMC run under the names of version 2."""
    record = {"checksums": [0] * len(run["record"]["lengths"]), **run["record"]}
    return {
        "method": {"kernel": _kernel(run["sampler"]), "record": record},
        "driver": {"history": vars(History()), "epoch_start": 0, "best": None},
        "random": run["random"],
    }


def _kernel(saved: dict[str, Any]) -> dict[str, Any]:
    if "_inner" in saved:  # Gibbs
        return saved | {"_inner": _kernel(saved["_inner"])}
    for adaptation in saved.get("_adaptations", ()):  # NUTS
        adaptation["_variance"] = {n[1:]: value for n, value in adaptation["_variance"].items()}
    if "_divergences" in saved:
        saved["state"] += [saved[name] for name in _NOW_IN_STATE if name in saved]
    if "size" in saved:
        saved["_step_sizes"], saved["_positions"] = saved["size"], saved.get("_trail")
        saved.setdefault("_steepest", torch.full_like(saved["size"], torch.inf))
    steps = saved["_steps"]  # for NUTS, each chain's
    steps = min(steps) if isinstance(steps, list) else steps
    return saved | {"steps_taken": steps, "has_hidden_state": False}


def keep_earlier_defaults(kernel: Any, stored: Mapping[str, Any]) -> None:
    """A stochastic-gradient run from before these defaults changed goes on as it began."""
    if hasattr(kernel, "kernel") and "kernel" in stored:
        keep_earlier_defaults(kernel.kernel, stored["kernel"])
    elif hasattr(kernel, "bias") and stored["kind"] == type(kernel).__name__:
        if kernel.preconditioner == "auto" and stored.get("preconditioner") is None:
            kernel.preconditioner = None
        if kernel.bias is None and stored.get("bias") == _EARLIER_BIAS:
            kernel.bias = _EARLIER_BIAS


def keep_earlier_count(feed: Feed | None, stored: list[int] | None) -> None:
    """A run that took its data set's length for its rows must not mix two posteriors' draws."""
    dataset = feed.loader.dataset if isinstance(feed, LoaderFeed) else None
    if feed and stored and isinstance(dataset, Sized) and stored[0] == len(dataset) != feed.count:
        warn(
            f"The checkpoint's run scales its batches to {stored[0]} rows, but the DataLoader "
            f"gives {feed.count}. It goes on so, to a wrong posterior: start anew in another "
            "folder."
        )
        feed.count = stored[0]


def keep_earlier_model(tree: Mapping[str, Any], model: Model, guide: Model) -> None:
    """An SVI run goes on reading its output as it did, and without a prior that it lacked."""
    if tree.get("output_as_is", True):
        keep_output_as_is(model)
    for part in with_backbones(guide) if tree.get("is_backbone_free", True) else ():
        if part.backbone_scale == "auto":
            part.backbone_scale = None


def with_backbones(guide: Model) -> list[Any]:
    return [module for module in _layers(guide) if hasattr(module, "backbone_scale")]


def can_compare_with_uncorrected(model: Model, saved: Iterable[Tensor]) -> bool:
    """With a run from before padding rows were fixed, and half precision was widened."""
    embeddings = (layer for layer in _layers(model) if isinstance(layer, nn.Embedding))
    if any(e.padding_idx is not None for e in embeddings) or any(t.dtype in NARROW for t in saved):
        warn(
            "The checkpoint was saved with a random padding row, or in half precision. The run "
            "goes on without either, so its model and data cannot be checked to be the same."
        )
        return False
    return True


def _layers(root: Model) -> Iterable[nn.Module]:
    return (layer for module in reachable_modules(root).values() for layer in module.modules())
