"""Loops that move one number at a time: joining, transposing, indexing and factorising."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from pyrobnn.native.expressions import TYPES
from pyrobnn.native.function import ROW, Function
from pyrobnn.native.nodes import FACTORISATIONS, Access, Index, Nest, Node
from pyrobnn.native.schedule import Loop


def copy(out: Function, loop: Loop) -> None:
    (node,) = loop.members
    whole = Access(node, (Index(),) * len(node.sizes))
    if node.op in FACTORISATIONS:
        source = whole._replace(node=next(node.operands).node)
        arrays = f"&{out.element(whole, {}, True)}, &{out.element(source, {})}"
        size = node.sizes[-1]
        out.line(f"{node.op}_{TYPES[node.dtype]}({arrays}, {size}, {node.size // size**2});")
        return
    if node.op == "scatter" and not node.sums_rows:
        size = node.size * (out.machine.tile if node.has_rows else 1) * node.dtype.itemsize
        out.line(f"__builtin_memset(&{out.element(whole, {}, True)}, 0, {out.number(size)});")
    for nest in node.nests:
        with out.scope():
            (_transpose if _is_transposition(out, node, nest) else _nest)(out, node, nest)


def _is_transposition(out: Function, node: Node, nest: Nest) -> bool:
    """Whether it brings into a tile rows that are each a run of four numbers or more."""
    source, last = next(iter(nest.operands), None), len(nest.domain) - 1
    if node.op != "copy" or not source or not node.has_rows or node in out.external or last < 0:
        return False
    steps = [dict(out.address(a).steps).get(last) for a in (source, Access(node, nest.target))]
    is_fixed = not any(last in index.variables for index in nest.operands[1:])
    is_fixed &= all(variable <= last for variable in Access(node, nest.target).variables)
    is_wide = node.dtype.is_floating_point and nest.domain[last] >= 4
    return is_fixed and is_wide and steps == [1, out.machine.tile]


def _transpose(out: Function, node: Node, nest: Nest) -> None:
    own, last = TYPES[node.dtype], len(nest.domain) - 1
    with (
        out.scope("for (i64 i = 0; i < count; i += 4)"),
        out.loops(range(last), dict(enumerate(nest.domain))) as outer,
    ):
        rows = []
        for row in range(4):
            values = outer | {ROW: out.variable("i64", f"minimum_i64(i + {row}, count - 1)")}
            _look_up(out, nest, values)
            rows.append(f"&{out.element(nest.operands[0], values)}")
        written = out.element(Access(node, nest.target), outer | {ROW: "i"}, True)
        sizes = f"{out.machine.tile}, {nest.domain[last]}"
        out.line(f"transpose_{own}(&{written}, {', '.join(rows)}, {sizes});")


def _nest(out: Function, node: Node, nest: Nest) -> None:
    target, sizes = Access(node, nest.target), dict[Any, Any](enumerate(nest.domain))
    is_outside = any(access.node in out.external for access in (target, *nest.operands))
    if nest.has_rows:
        sizes = {ROW: "count", **sizes} if nest.bounds or is_outside else {**sizes, ROW: "count"}
    is_plain = node.op == "copy" and nest.operands[0].node.dtype == node.dtype and not nest.bounds
    run = _run_length(out, [target, *nest.operands], sizes) if is_plain else None
    with ExitStack() as stack:
        values: dict[Any, str] = {}
        for variable in sizes:
            _look_up(out, nest, values)
            values |= stack.enter_context(out.loops([variable], sizes))
        _look_up(out, nest, values)
        written = out.element(target, values, True)
        if node.op == "arange":
            out.line(f"{written} = {'first + irow' if node.has_rows else 'i0'};")
            return
        read = out.element(nest.operands[0], values)
        if run:
            out.line(f"__builtin_memcpy(&{written}, &{read}, {run} * sizeof {written});")
        elif node.dtype == torch.bool and nest.operands[0].node.dtype == torch.uint8:
            out.line(f"{written} = -({read} != 0);")
        else:
            sign = "+=" if node.op == "scatter" else "="
            out.line(f"{written} {sign} {read}{' & 1' * (node.dtype == torch.uint8)};")


def _run_length(out: Function, accesses: Sequence[Access], sizes: dict[Any, Any]) -> str | None:
    """Removes the innermost loops that go straight through the memory of every access."""
    if any(out.external[a.node].outer for a in accesses if a.node in out.external):
        return None
    steps, length = [dict(out.address(access).steps) for access in accesses], 1
    for variable in reversed(list(sizes)):
        if any(own.get(variable) != length for own in steps):
            break
        if variable == ROW:
            return f"{length} * {sizes.pop(ROW)}"
        length *= sizes.pop(variable)
    return out.number(length) if length > 1 else None


def _look_up(out: Function, nest: Nest, values: dict[Any, str]) -> None:
    """Reads and checks each index as soon as the loops that it depends on are open."""
    pairs = zip(nest.operands[1:], nest.bounds, strict=True)
    for variable, (access, (lowest, size)) in enumerate(pairs, len(nest.domain)):
        needed = {*access.variables, *[ROW] * access.node.has_rows}
        if variable not in values and needed <= values.keys():
            name = values[variable] = out.variable("i64", out.element(access, values))
            limit = out.number(size)
            if lowest:
                out.line(f"if ({name} < 0) {name} += {limit};")
            out.line(f"if ({name} < 0 || {name} >= {limit}) return 1;")
