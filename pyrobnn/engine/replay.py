"""A graph as a Python function, which spends as little as it can on each call of an operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

# Torch's usual functions read their arguments faster than the operators of the same name.
_UNARY = ("neg", "exp", "log", "log1p", "sqrt", "abs", "relu", "tanh", "sigmoid", "sum", "t", "all")
_ARITHMETIC = {getattr(aten, n).Tensor: getattr(torch, n) for n in ("add", "sub", "mul", "div")}
_FUNCTIONS = {
    **_ARITHMETIC,
    **{getattr(aten, n).default: getattr(torch, n) for n in (*_UNARY, "mm", "bmm", "addmm")},
    **{getattr(aten, n).default: getattr(torch, n) for n in ("reshape", "unsqueeze", "permute")},
    aten.where.self: torch.where,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.lerp.Tensor: torch.lerp,
    aten.transpose.int: torch.transpose,
    aten.select.int: torch.select,
}
_METHODS = {aten.copy_.default: "copy_", aten.expand.default: "expand", aten.view.default: "view"}


def replaying(recorded: fx.Graph) -> Callable[[list[Tensor]], Any]:
    graph, numbers = fx.Graph(), dict[tuple[str, torch.dtype], tuple[fx.Node, Tensor]]()
    graph.output(graph.graph_copy(recorded, {}))
    for node in list(graph.nodes):
        if node.target in _ARITHMETIC and _has_plain_number(node):
            number, dtype = node.args[1], node.meta["example"].dtype
            if (key := (repr(number), dtype)) not in numbers:
                with graph.inserting_before(None):
                    given = graph.placeholder(f"number_{len(numbers)}")
                numbers[key] = given, torch.tensor(number, dtype=dtype, device="cpu")
            node.update_arg(1, numbers[key][0])
        if node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS[node.target]
        elif node.op == "call_function":
            node.target = _FUNCTIONS.get(node.target, node.target)
    forward = fx.GraphModule(torch.nn.Module(), graph).forward
    constants = [tensor for _, tensor in reversed(numbers.values())]
    return lambda inputs: forward(*constants, *inputs)


def _has_plain_number(node: Any) -> bool:
    """Torch would make a tensor of it at every call."""
    (first, second), result = node.args[:2], node.meta["example"]
    is_real = result.dtype in (torch.float32, torch.float64) and result.device.type == "cpu"
    is_alike = isinstance(first, fx.Node) and first.meta["example"].dtype == result.dtype
    return is_real and is_alike and type(second) in (int, float)
