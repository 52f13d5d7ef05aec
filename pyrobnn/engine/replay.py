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
_FUNCTIONS |= {aten.copy_.default: Tensor.copy_, aten.expand.default: Tensor.expand}


def replaying(graph: fx.Graph) -> Callable[[list[Tensor]], Any]:
    """The source holds only our own names. Each operator and constant is bound to one."""
    bound: dict[str, Any] = {}
    names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}
    last_user = {operand: node for node in graph.nodes for operand in node.all_input_nodes}

    def text(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        bound[name := f"c{len(bound)}"] = value
        return name

    lines = ["def run(inputs):", f"{text(graph.find_nodes(op='placeholder'))} = inputs"]
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        args: list[Any] = list(node.args)
        if node.target in _ARITHMETIC and _has_plain_number(node):
            args[1] = torch.tensor(args[1], dtype=node.meta["example"].dtype, device="cpu")
        given = [*map(text, args), *(f"{key}={text(value)}" for key, value in node.kwargs.items())]
        function = text(_FUNCTIONS.get(node.target, node.target))
        lines.append(f"{names[node]} = {function}({', '.join(given)})")
        lines += [f"del {names[o]}" for o in node.all_input_nodes if last_user[o] is node]
    exec("\n    ".join([*lines, f"return {text(graph.output_node().args[0])}"]), bound)
    run: Callable[[list[Tensor]], Any] = bound.pop("run")
    return run


def _has_plain_number(node: Any) -> bool:
    """Torch would make a tensor of it at every call."""
    (first, second), result = node.args[:2], node.meta["example"]
    is_real = result.dtype in (torch.float32, torch.float64) and result.device.type == "cpu"
    is_alike = isinstance(first, fx.Node) and first.meta["example"].dtype == result.dtype
    return is_real and is_alike and type(second) in (int, float)
