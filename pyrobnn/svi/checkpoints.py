"""A file from which an `SVI` goes on. The format is in docs/reference/file-formats.md."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyrobnn.core.processes import checksum
from pyrobnn.core.randomness import RandomState, seeded
from pyrobnn.core.shared_weights import checksums, require_checksums
from pyrobnn.diagnostics.losses import LossCourse
from pyrobnn.run import guard, trees, version_1
from pyrobnn.run.checkpoint import another_run, locked, require_same_ranks, require_same_run
from pyrobnn.run.driver import Driver
from pyrobnn.run.options import Options, PathLike
from pyrobnn.run.trees import Tree
from pyrobnn.svi.epochs import Epochs, ScaledCall
from pyrobnn.svi.stepper import Stepper
from pyrobnn.target.frozen import takes_output_as_is

FORMAT = "pyrobnn.svi_checkpoint"
FORMAT_VERSION = 1


def write(svi: Stepper, path: PathLike, fit: dict[str, Any] | None = None) -> None:
    if not svi.parameters():
        raise ValueError("This SVI has taken no step, so there is nothing to save.")
    processes, tensors = svi.processes, svi.tensors()
    optimisers = svi.optim.optim_objs
    tree = {
        "method": type(svi).__name__,
        "tensors": tensors,
        "checksums": checksums(svi.tensors(shared=True)),
        "optimisers": {
            name: {type(part).__name__: part.state_dict() for part in _parts(optimisers[tensor])}
            for name, tensor in tensors.items()
            if tensor in optimisers
        },
        "averages": svi.averages,
        "steps": [svi.steps_taken, svi.step_number],
        "random": processes.gathered(RandomState(0).present()),
        "output_as_is": takes_output_as_is(svi.model),
        "is_backbone_free": any(
            g.backbone_scale is None for g in version_1.with_backbones(svi.guide)
        ),
        "losses": vars(svi.course),
        "fit": fit,
    }
    with processes.together():
        if processes.is_first:
            trees.write(Path(path).expanduser(), FORMAT, FORMAT_VERSION, tree)


def read(svi: Stepper, path: PathLike) -> Tree:
    processes, file = svi.processes, Path(path).expanduser()
    with processes.together():
        tree = trees.read(file, FORMAT, FORMAT_VERSION) if processes.is_first else {}
    tree = processes.of_first(tree)
    version_1.keep_earlier_model(tree, svi.model, svi.guide)
    base, saved = svi.tensors(shared=True), tree["tensors"]
    held = checksums({name: saved.pop(name) for name in base if name in saved})
    try:
        require_checksums(base, tree.get("checksums", {}) | held)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None
    return tree


def restore(svi: Stepper, tree: Tree, path: PathLike) -> None:
    """It changes nothing unless the whole file fits."""
    live, optim = svi.tensors(), svi.optim
    require_same_run(path, {"the method": tree["method"]}, {"the method": type(svi).__name__})
    require_same_run(path, *_shapes(tree["tensors"], live))
    trained = [live[name] for name in tree["optimisers"]]
    guard.clear_gradients(live)
    fresh = copy.copy(optim)
    fresh.optim_objs, fresh.grad_clip = {}, {}
    fresh(trained)  # without gradients, this only builds their optimisers
    for tensor, saved in zip(trained, tree["optimisers"].values(), strict=True):
        parts = _parts(fresh.optim_objs[tensor])
        kinds = [type(part).__name__ for part in parts]
        require_same_run(path, {"the optimiser": list(saved)}, {"the optimiser": kinds})
        for part, part_state in zip(parts, saved.values(), strict=True):
            part.load_state_dict(part_state)
    for tensor in live.values():
        optim.optim_objs.pop(tensor, None)
    optim.optim_objs.update(fresh.optim_objs)
    optim.grad_clip.update(fresh.grad_clip)
    guard.assign(live.values(), [tree["tensors"][name] for name in live])
    like = next(iter(svi.parameters().values()))
    svi.averages = {name: average.to(like) for name, average in tree["averages"].items()}
    svi.steps_taken, svi.step_number = tree["steps"]
    RandomState(0).switch_to(tree["random"][svi.processes.rank % len(tree["random"])])
    svi.course = LossCourse(**tree.get("losses", {}))
    if svi.course.steps:
        svi.publish_course()
    svi.forget_compiled()


def _parts(optimiser: Any) -> list[Any]:
    """An optimiser, and perhaps its scheduler."""
    return [optimiser.optimizer, optimiser] if hasattr(optimiser, "optimizer") else [optimiser]


def _shapes(*tables: dict[str, Any]) -> list[dict[str, Any]]:
    names = [name for table in tables for name in table]
    return [
        {f"the shape of {n!r}": (*t[n].shape,) if n in t else None for n in names} for t in tables
    ]


@contextmanager
def resumed(svi: Stepper, epochs: Epochs, options: Options, path: Path) -> Iterator[Driver]:
    """A driver that saves to `path`, and has gone on from there if the file exists.

    The file also holds the course of the fit, and enough of its data and loss to know them again.
    """
    processes, probes = svi.processes, (epochs.probe(), epochs.probe())
    arrays = epochs.arrays and checksum(*epochs.arrays.flatten().tensors)
    origin = {"the data's checksum": arrays, "the length of an epoch": epochs.length}

    def save() -> None:
        first, second = (_seeded_loss(svi, probe) for probe in probes)
        course = driver.state() | {
            "epoch_random": processes.of_first(epochs.random.states),
            "generators": [generator.get_state() for generator in epochs.generators],
        }
        loss = first if first == second else None  # it may be random beyond torch's seed
        fit = {"origin": origin, "loss": loss, "processes": processes.count, "course": course}
        write(svi, path, fit)

    driver = Driver(epochs, options, processes, save)
    with processes.together():
        if processes.is_first and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"checkpoint must name a file in an existing folder; got {path}.")
    require_same_ranks([path.is_file()], processes)
    with locked(path if processes.is_first else None, processes):
        if processes.of_first(path.exists()):
            tree = read(svi, path)
            _check_fit(svi, tree, path, origin, probes[0], epochs.is_recounted)
            restore(svi, tree, path)
            course = tree["fit"]["course"]
            epochs.random.states = course["epoch_random"]
            for generator, state in zip(epochs.generators, course["generators"], strict=False):
                generator.set_state(state)
            driver.resume(course)
            epochs.steps_taken = len(driver.history.losses)
            epochs.done = epochs.steps_taken - driver.epoch_start
        yield driver


def _check_fit(
    svi: Stepper, tree: Tree, path: Path, origin: Tree, probe: ScaledCall, is_recounted: bool
) -> None:
    """With the saved tensors and at the saved step, the loss must be the saved one."""
    fit, saved = tree["fit"], tree["tensors"]
    if fit is None:
        raise ValueError(f"{path} is from SVI.save, not from fit; open it with SVI.load.")
    is_comparable = "output_as_is" in tree or version_1.can_compare_with_uncorrected(
        svi.model, saved.values()
    )
    require_same_run(path, fit["origin"] if is_comparable else {}, origin)
    svi.create_parameters(*probe)
    live, step = svi.tensors(), svi.step_number
    require_same_run(path, *_shapes(saved, live))
    if is_recounted and "losses" not in tree:
        return  # its loss may be scaled to the wrong rows, which ends here
    if is_comparable and fit["loss"] is not None and fit["processes"] == svi.processes.count:
        try:
            with guard.preserved(live.values()):
                guard.assign(live.values(), [saved[name] for name in live])
                svi.step_number = tree["steps"][1]
                loss = svi.processes.of_first(_seeded_loss(svi, probe))
        finally:
            svi.step_number = step
        if not math.isclose(loss, fit["loss"], rel_tol=1e-5, abs_tol=1e-4):
            what = "the loss, which follows the prior and the likelihood,"
            raise another_run(path, f"{what} was {fit['loss']} there and is {loss} here")


def _seeded_loss(svi: Stepper, probe: ScaledCall) -> float:
    with seeded(0):
        return svi.trial_loss(*probe)
