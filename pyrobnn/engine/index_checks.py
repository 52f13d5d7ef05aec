"""Bounds checks ahead of native loops: one that fails inside a threaded loop kills the process."""

from typing import Any

import torch
from torch import Tensor, fx

from pyrobnn.engine import torch_private

aten = torch.ops.aten


@torch.library.custom_op("pyrobnn::checked_index", mutates_args=())
def _checked_index(index: Tensor, lowest: int, size: int, ignored: int) -> Tensor:
    if (((index < lowest) | (index >= size)) & (index != ignored)).any():
        raise IndexError(f"An index is out of range for an axis of length {size}.")
    return index.clone(memory_format=torch.contiguous_format)


_checked_index.register_fake(lambda index, *_: index.new_empty(index.shape))


def may_use_threads(module: fx.GraphModule) -> bool:
    sizes = (n.meta["example"].shape.numel() for n in module.graph.nodes if "example" in n.meta)
    return torch.get_num_threads() > 1 and max(sizes) >= torch_private.SMALLEST_THREADED_LOOP


def check_indices(graph: fx.Graph) -> None:
    """Pass each index through a check before its first use."""
    checked = set()
    for node in list(graph.nodes):
        for index, *bounds in _indices(node):
            if (index, bounds[1]) not in checked:
                checked.add((index, bounds[1]))
                with graph.inserting_before(node):
                    check = graph.call_function(
                        torch.ops.pyrobnn.checked_index.default, (index, *bounds)
                    )
                check.meta["example"] = index.meta["example"]
                node.replace_input_with(index, check)


def _indices(node: fx.Node) -> list[tuple[Any, int, int, int]]:
    """Each index that the node uses: its lowest value, its axis's length, a value to let pass."""
    if not hasattr(node.target, "tags") or not node.all_input_nodes:
        return []
    given = torch_private.named_arguments(node.target, node.args, node.kwargs)
    example = node.all_input_nodes[0].meta.get("example")
    shape = example.shape if example else ()
    if not shape:
        return []
    if node.target is aten.embedding.default:
        found = [(given["indices"], 0, shape[0], 0)]
    elif node.target is aten.nll_loss_forward.default:
        found = [(given["target"], 0, shape[-1], given["ignore_index"])]
    elif isinstance(given.get("indices"), list):
        pairs = zip(given["indices"], shape, strict=False)
        found = [(index, -size, size, 0) for index, size in pairs]
    elif isinstance(given.get("index"), fx.Node) and "dim" in given:
        found = [(given["index"], 0, shape[given["dim"]], 0)]
    else:
        return []
    return [row for row in found if row[0] and row[0].meta["example"].dtype != torch.bool]
