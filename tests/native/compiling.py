"""Running a tensor function as C, without the engine's own check, and comparing it with torch."""

import torch

from pyrobnn.engine.graph import Graph
from pyrobnn.engine.recorder import record
from pyrobnn.native.compiler import translate
from pyrobnn.native.executable import Executable


def translated(function, *arguments):
    graph = Graph(record(function, arguments))
    return graph, translate(graph.recorded, graph.written, 0, graph.trained_inputs(arguments))


def compiled(function, *arguments):
    """The function in C, and its translation."""
    graph, translation = translated(function, *arguments)
    return graph.bind(Executable(translation, graph.recorded).bind({})), translation


def with_gradients(function):
    """Its results, and the gradients of a mixture of them by each real argument."""

    def both(*arguments):
        with torch.enable_grad():
            given = [a.detach().requires_grad_(a.is_floating_point()) for a in arguments]
            results = function(*given)
            results = [results] if isinstance(results, torch.Tensor) else list(results)
            total = sum((r * r + r).sum() for r in results if r.requires_grad)
            found = torch.autograd.grad(
                total, [a for a in given if a.requires_grad], allow_unused=True
            )
        return (*(r.detach() for r in results), *(g for g in found if g is not None))

    return both


def assert_same(found, expected, label=""):
    """To within the rounding of sums. Whether one is NaN or infinite depends on its order."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        where = f"{label}, result {index}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        if not theirs.is_floating_point():
            assert torch.equal(ours, theirs), where
            continue
        is_finite = theirs.isfinite()
        assert torch.equal(ours.isfinite(), is_finite), where
        if is_finite.any():
            ours, theirs = ours[is_finite], theirs[is_finite]
            allowed = 2000 * torch.finfo(theirs.dtype).eps * (1 + theirs.abs().max())
            assert (ours - theirs).abs().max() <= allowed, where
