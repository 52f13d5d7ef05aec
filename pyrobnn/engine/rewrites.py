"""Views that suit any memory layout, and matrix products in the shapes that a CPU is fast at."""

from typing import Any

import torch
from torch import fx

from pyrobnn.engine import torch_private

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_NARROW = 16


def with_fast_products(module: fx.GraphModule) -> fx.GraphModule:
    rewritten: fx.GraphModule = _Rewriter(module).transform()
    return rewritten


def relax_views(graph: fx.Graph) -> None:
    """A replayed convolution may lay out its result otherwise than the recorded one did."""
    if not any(map(_needs_its_layout, graph.nodes)):
        for node in graph.nodes:
            if node.target in _VIEWS:
                node.target = aten.reshape.default


def _is_input(node: Any) -> bool:
    return bool(node.op == "placeholder")


def _needs_its_layout(node: fx.Node) -> bool:
    """Writes through views, and explicit strides, would notice a change of layout."""
    if not hasattr(node.target, "tags"):
        return False
    written = torch_private.written_arguments(node.target, node.args, node.kwargs)
    return "strided" in str(node.target) or not all(map(_is_input, written))


class _Rewriter(fx.Transformer):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._is_layout_free = not any(map(_needs_its_layout, module.graph.nodes))

    def run_node(self, node: fx.Node) -> Any:
        if node.target not in PRODUCTS or node.kwargs or node.meta["example"].device.type != "cpu":
            return super().run_node(node)
        (*bias, left, right), _ = self.fetch_args_kwargs_from_env(node)
        operands: Any = node.args[-2:]
        first, second = (operand.meta["example"] for operand in operands)
        product = self._product(left, right, first, second)
        if product is None:
            return super().run_node(node)
        total = self._call(aten.add.Tensor, product, *bias) if bias else product
        if self._is_layout_free:
            return total
        return self._call(aten.clone.default, total, memory_format=torch.contiguous_format)

    def _product(self, left: Any, right: Any, first: Any, second: Any) -> Any:
        call = self._call
        (*batch, rows, inner), columns = first.shape, second.shape[-1]
        if inner == 1:  # as loops, outer and vector products fuse with their neighbours
            return call(aten.mul.Tensor, left, right)
        if 1 in (rows, columns):
            wide = call(aten.unsqueeze.default, left, -1), call(aten.unsqueeze.default, right, -3)
            return call(aten.sum.dim_IntList, call(aten.mul.Tensor, *wide), [-2], dtype=first.dtype)
        # BLAS is several times faster on the transpose of a narrow result. The transpose of a tall
        # one has its rows innermost, and the loops that follow vectorise better along those.
        is_narrow = columns <= _NARROW < min(rows, inner)
        if is_narrow or (self._is_layout_free and inner <= _NARROW and rows >= 2 * columns):
            flipped = (call(aten.transpose.int, operand, -1, -2) for operand in (right, left))
            product = call(aten.bmm.default if batch else aten.mm.default, *flipped)
            return call(aten.transpose.int, product, -1, -2)
        return None

    def _call(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        return self.call_function(operator, args, kwargs)


_KEEP_VALUES = (aten.reshape.default, aten.expand.default, aten.squeeze.dim, aten.squeeze.dims)


def skip_idle_operations(graph: fx.Graph) -> None:
    """`vmap` leaves many that change nothing, and each costs as much as a small product."""
    relax_views(graph)
    writes = any(map(may_write, graph.nodes))  # a product is a copy, which may then matter
    for node in graph.nodes:
        is_product_with_one = node.target is aten.mul.Scalar and node.args[1] == 1 and not writes
        if node.target in _KEEP_VALUES or is_product_with_one:
            source = node.all_input_nodes[0]
            before, after = source.meta["example"], node.meta["example"]
            if (before.shape, before.dtype) == (after.shape, after.dtype):
                node.replace_all_uses_with(source)


def may_write(node: fx.Node) -> bool:
    if not hasattr(node.target, "tags"):
        return False
    return any(True for _ in torch_private.written_arguments(node.target, node.args, node.kwargs))
