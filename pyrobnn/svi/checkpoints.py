"""A file from which an `SVI` goes on. The format is in docs/saving.md."""

import copy
import math
import os
import time
from pathlib import Path
from typing import Any

from pyrobnn.core.processes import checksum
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.diagnostics.losses import LossCourse
from pyrobnn.engine.reachable import reachable_modules
from pyrobnn.posterior import trees
from pyrobnn.svi import finite, state
from pyrobnn.svi.epochs import Batch, Epochs
from pyrobnn.target.frozen import keep_output_as_is, takes_output_as_is
from pyrobnn.target.identity import can_compare_with_uncorrected

FORMAT = "pyrobnn.svi_checkpoint"
FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


def write(svi: Any, path: PathLike, fit: dict[str, Any] | None = None) -> None:
    if not svi._parameters:
        raise ValueError("This SVI has taken no step, so there is nothing to save.")
    processes, tensors = svi._processes, state.tensors(svi)
    optimisers = svi.optim.optim_objs
    tree = {
        "method": type(svi).__name__,
        "tensors": tensors,
        "optimisers": {
            name: {type(part).__name__: part.state_dict() for part in _parts(optimisers[tensor])}
            for name, tensor in tensors.items()
            if tensor in optimisers
        },
        "averages": svi._averages,
        "steps": [svi.steps_taken, svi._step_number],
        "random": processes.gathered(RandomState(0).present()),
        "output_as_is": takes_output_as_is(svi.model),
        "is_backbone_free": any(g.backbone_scale is None for g in _with_backbones(svi.guide)),
        "losses": vars(svi._course),
        "fit": fit,
    }
    with processes.together():
        if processes.is_first:
            trees.write(Path(path).expanduser(), FORMAT, FORMAT_VERSION, tree)


def read(svi: Any, path: PathLike) -> Any:
    processes, file = svi._processes, Path(path).expanduser()
    with processes.together():
        tree = trees.read(file, FORMAT, FORMAT_VERSION) if processes.is_first else None
    tree = processes.of_first(tree)
    if tree.get("output_as_is", True):
        keep_output_as_is(svi.model)
    for guide in _with_backbones(svi.guide) if tree.get("is_backbone_free", True) else ():
        if guide.backbone_scale == "auto":
            guide.backbone_scale = None
    return tree


def _with_backbones(guide: Any) -> list[Any]:
    """A run that was saved without a prior on its SNGP's backbone goes on without one."""
    modules = (m for root in reachable_modules(guide).values() for m in root.modules())
    return [module for module in modules if hasattr(module, "backbone_scale")]


def restore(svi: Any, tree: Any, path: PathLike) -> None:
    """It changes nothing unless the whole file fits."""
    live, optim = state.tensors(svi), svi.optim
    _require_same(path, "the method", tree["method"], type(svi).__name__)
    for name in {**live, **tree["tensors"]}:
        shapes = (tuple(t[name].shape) if name in t else None for t in (tree["tensors"], live))
        _require_same(path, f"the shape of {name!r}", *shapes)
    trained = [live[name] for name in tree["optimisers"]]
    finite.clear_gradients(live)
    fresh = copy.copy(optim)
    fresh.optim_objs, fresh.grad_clip = {}, {}
    fresh(trained)  # without gradients, this only builds their optimisers
    for tensor, saved in zip(trained, tree["optimisers"].values(), strict=True):
        parts = _parts(fresh.optim_objs[tensor])
        _require_same(path, "the optimiser", list(saved), [type(p).__name__ for p in parts])
        for part, part_state in zip(parts, saved.values(), strict=True):
            part.load_state_dict(part_state)
    for tensor in live.values():
        optim.optim_objs.pop(tensor, None)
    optim.optim_objs.update(fresh.optim_objs)
    optim.grad_clip.update(fresh.grad_clip)
    finite.restore(live.values(), [tree["tensors"][name] for name in live])
    like = next(iter(svi._parameters.values()))
    svi._averages = {name: average.to(like) for name, average in tree["averages"].items()}
    svi.steps_taken, svi._step_number = tree["steps"]
    RandomState(0).switch_to(tree["random"][svi._processes.rank % len(tree["random"])])
    svi._course = LossCourse(**tree.get("losses", {}))
    if svi._course.steps:
        svi._publish_course()
    svi._forget_compiled()


def _parts(optimiser: Any) -> list[Any]:
    """An optimiser, and perhaps its scheduler."""
    return [optimiser.optimizer, optimiser] if hasattr(optimiser, "optimizer") else [optimiser]


def _require_same(path: PathLike, what: str, saved: Any, present: Any) -> None:
    if saved != present:
        raise ValueError(
            f"{path} holds another run: {what} is {saved} there and {present} here. Repeat that "
            "run's arguments to resume it, or name another file."
        )


class FitCheckpoint:
    """Adds the course of a `fit`, and enough about its data and its loss to know them again."""

    def __init__(self, svi: Any, source: Epochs, path: PathLike, seconds: float) -> None:
        self._svi, self._path = svi, Path(path).expanduser()
        self._probes, self._is_recounted = (source.probe(), source.probe()), source.is_recounted
        self._seconds, self._saved_at = seconds, time.monotonic()
        arrays = source.arrays and checksum(*source.arrays.flatten().tensors)
        self._origin = {"the data's checksum": arrays, "the length of an epoch": source.length}

    def is_due(self) -> bool:
        is_due: bool = self._svi._processes.of_first(
            time.monotonic() - self._saved_at >= self._seconds
        )
        return is_due

    def write(self, course: dict[str, Any]) -> None:
        first, second = map(self._loss, self._probes)
        loss = first if first == second else None  # it may be random beyond torch's seed
        own = {"origin": self._origin, "loss": loss, "processes": self._svi._processes.count}
        write(self._svi, self._path, own | {"course": course})
        self._saved_at = time.monotonic()

    def resume(self) -> dict[str, Any] | None:
        svi, path, processes = self._svi, self._path, self._svi._processes
        with processes.together():
            if processes.is_first and (path.is_dir() or not path.parent.is_dir()):
                raise ValueError(f"checkpoint must name a file in an existing folder; got {path}.")
        if not processes.of_first(path.exists()):
            return None
        tree = read(svi, path)
        if (fit := tree["fit"]) is None:
            raise ValueError(f"{path} is from SVI.save, not from fit; open it with SVI.load.")
        is_comparable = "output_as_is" in tree or can_compare_with_uncorrected(
            svi.model, tree["tensors"].values()
        )
        for what, value in self._origin.items() if is_comparable else ():
            _require_same(path, what, fit["origin"][what], value)
        state.create_parameters(svi, *self._probes[0])
        if self._is_recounted and "losses" not in tree:
            is_comparable = False  # its loss may be scaled to the wrong rows, which ends here
        if is_comparable and fit["loss"] is not None and fit["processes"] == processes.count:
            self._check_loss(tree)
        restore(svi, tree, path)
        course: dict[str, Any] = fit["course"]
        return course

    def _loss(self, batch: Batch) -> float:
        with seeded(0):
            return state.trial_loss(self._svi, *batch)

    def _check_loss(self, tree: Any) -> None:
        """With the saved tensors and at the saved step, the loss must be the saved one."""
        svi, saved = self._svi, tree["tensors"]
        live = state.tensors(svi)
        if {n: t.shape for n, t in live.items()} != {n: t.shape for n, t in saved.items()}:
            return  # `restore` names the tensor
        backup, step = finite.Backup(live.values()), svi._step_number
        try:
            finite.restore(live.values(), [saved[name] for name in live])
            svi._step_number = tree["steps"][1]
            loss = svi._processes.of_first(self._loss(self._probes[0]))
        finally:
            backup.restore()
            svi._step_number = step
        if not math.isclose(loss, tree["fit"]["loss"], rel_tol=1e-5, abs_tol=1e-4):
            what = "the loss, which follows the prior and the likelihood,"
            _require_same(self._path, what, tree["fit"]["loss"], loss)
