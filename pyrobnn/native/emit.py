"""Loops in vector instructions. The rows are in the lanes, or else an array's last axis is.

Every array ends in padding, so a vector may run past its last element. Such lanes hold anything,
and are masked where they would join a reduction.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from pyrobnn.native.expressions import TYPES, c_type, combined, expression, neutral
from pyrobnn.native.function import ROW, Function, Values
from pyrobnn.native.nodes import Access, Node, identity
from pyrobnn.native.schedule import Loop, reduced_variables


class _Lanes(NamedTuple):
    variable: Any  # `None` in a loop of scalars
    length: Any


def elementwise(out: Function, loop: Loop) -> None:
    """Pointwise nodes, and reductions of them to one number."""
    nest = loop.members[0].nests[0]
    sizes: dict[Any, Any] = dict(enumerate(nest.domain))
    if not nest.has_rows and not sizes:
        return _pointwise(out, loop, {}, _Lanes(None, 1), {})
    if nest.has_rows:
        lanes = _Lanes(ROW, "count")
    else:
        lanes = _Lanes(len(sizes) - 1, out.number(_merge_last_axes(out, loop, sizes)))
    sums = [node for node in loop.members if not node.is_pointwise]
    totals = [_accumulator(out, node) for node in sums]
    with out.loops(list(sizes), sizes) as values:
        _load_invariants(out, loop, values, lanes)
        with out.scope(f"for (i64 i = 0; i < {lanes.length}; i += LANES)"):
            values[lanes.variable], names = "i", dict[Node, str]()
            _pointwise(out, loop, values, lanes, names)
            for node, total in zip(sums, totals, strict=True):
                _accumulate(out, node, total, values, lanes, names, is_masked=True)
    for node, total in zip(sums, totals, strict=True):
        _flush(out, node, [({}, total)])
    return None


def product_block(out: Function, loop: Loop) -> None:
    """A reduction, such as a matrix product, and what follows it, in blocks of registers."""
    head, machine = loop.members[0], out.machine
    (nest,), axes = head.nests, list(range(len(head.sizes)))
    lanes = _Lanes(ROW, "count") if head.has_rows else _Lanes(axes[-1], head.sizes[axes.pop()])
    widest = 4 if machine.registers > 16 else 2
    height = _block_height(head.sizes[axes[-1]], 6) if axes else 1
    width = max(widest, 8 // height if height < 3 else 4 if height == 3 else 0)
    width = min(width, (machine.tile if head.has_rows else lanes.length) // machine.lanes) or 1
    own = {axis: index.steps[0][0] for axis, index in enumerate(nest.target)} | {ROW: ROW}
    inner = _Lanes(own[lanes.variable], lanes.length)
    result, bias = _with_bias(loop)
    with out.loops(axes[:-1], dict(enumerate(head.sizes))) as outer:
        for units in _blocks(out, [(axis, head.sizes[axis], height) for axis in axes[-1:]]):
            with out.scope(f"for (i64 i = 0; i < {lanes.length}; i += {width} * LANES)"):
                if not head.has_rows and lanes.length > machine.lanes:
                    last = lanes.length - width * machine.lanes  # overlaps, but stays in its row
                    out.line(f"if (i > {last}) i = {last};")
                starts = [{lanes.variable: f"(i + {v} * LANES)"} for v in range(width)]
                block = [outer | unit | start for unit in units for start in starts]
                totals = [
                    out.variable(c_type(head.dtype, True), _load(out, bias, values, lanes))
                    if bias
                    else _accumulator(out, head)
                    for values in block
                ]
                reduced = {f"k{v}": nest.domain[v] for v in reduced_variables(head)}
                with out.loops(list(reduced), reduced):
                    for values, total in zip(block, totals, strict=True):
                        at = {own[axis]: text for axis, text in values.items()}
                        at |= {v: f"ik{v}" for v in reduced_variables(head)}
                        _accumulate(out, head, total, at, inner, {}, is_masked=False)
                for values, total in zip(block, totals, strict=True):
                    _pointwise(out, loop, values, lanes, {result: total})


def _with_bias(loop: Loop) -> tuple[Node, Access | None]:
    """A sum that is only added to something may as well start from that."""
    head, *rest = loop.members
    users = [node for node in rest for operand in node.operands if operand.node is head]
    if head.op == "sum" and head not in loop.stored and [node.op for node in users] == ["add"]:
        other = next(operand for operand in users[0].operands if operand.node is not head)
        if other.node not in rest:
            return users[0], other
    return head, None


def fold_block(out: Function, loop: Loop) -> None:
    """Reductions across the lanes, such as a weight's gradient, in blocks of registers."""
    folds = [node for node in loop.members if not node.is_pointwise]
    (nest,), reduced = folds[0].nests, reduced_variables(folds[0])
    sizes, kept = dict(enumerate(nest.domain)), [index.steps[0][0] for index in nest.target]
    lanes = _Lanes(ROW, "count") if nest.has_rows else _Lanes(reduced[-1], sizes[reduced.pop()])
    room = 20 if out.machine.registers > 16 else 12
    width = min(sizes[kept[-1]], 8 if len(kept) == len(loop.members) == 1 else 4)
    shape = [(v, sizes[v], _block_height(sizes[v], min(room // width, 5))) for v in kept[-2:-1]]
    with out.loops(kept[:-2], sizes) as outer:
        for units in _blocks(out, [*shape, (kept[-1], sizes[kept[-1]], width)]):
            block = [outer | unit for unit in units]
            totals = {node: [_accumulator(out, node) for _ in block] for node in folds}
            with out.loops(reduced, sizes) as inner:
                for values in block:
                    _load_invariants(out, loop, values | inner, lanes)
                out.line("i64 i = 0;")
                whole = f"for (; i + LANES <= {lanes.length}; i += LANES)"
                for head in (whole, f"if (i < {lanes.length})"):
                    with out.scope(head):
                        for unit, values in enumerate(block):
                            at, names = values | inner | {lanes.variable: "i"}, dict[Node, str]()
                            _pointwise(out, loop, at, lanes, names)
                            for node, own in totals.items():
                                _accumulate(out, node, own[unit], at, lanes, names, head != whole)
            for node, own in totals.items():
                _flush(out, node, list(zip(block, own, strict=True)))


def _block_height(size: int, most: int) -> int:
    """A block of fewer than 8 registers waits for its own results, and so is no faster."""
    heights = range(min(most, size), max(min(most, size) - 3, 0), -1)
    least = 2 * most / 3
    return min(
        heights, key=lambda h: size // h * max(h, least) + (size % h and max(size % h, least))
    )


def _blocks(out: Function, axes: Sequence[tuple[Any, int, int]]) -> Iterator[list[dict[Any, str]]]:
    """Opens loops over (variable, size, step) triples, and yields the points of each block."""
    if not axes:
        yield [{}]
        return
    (variable, size, step), name = axes[0], f"i{axes[0][0]}"
    whole = size - size % step
    for start, stop, length in ((0, whole, step), (whole, size, size % step)):
        if start < stop:
            with out.scope(f"for (i64 {name} = {start}; {name} < {stop}; {name} += {length})"):
                for rest in _blocks(out, axes[1:]):
                    pairs = product(range(length), rest)
                    yield [{variable: f"({name} + {u})", **other} for u, other in pairs]


def _merge_last_axes(out: Function, loop: Loop, sizes: dict[Any, int]) -> int:
    """Removes the axes that make one run of memory with the last, and returns that run's length."""
    accesses = [operand for node in loop.members for operand in node.operands]
    steps = [dict(out.address(access).steps) for access in accesses]
    last, length = sizes.popitem()
    for axis in reversed(range(last)):
        if any(own.get(axis, 0) != own.get(last, 0) * length for own in steps):
            break
        length *= sizes.pop(axis)
    return length


def _load(out: Function, access: Access, values: Values, lanes: _Lanes) -> str:
    own, element = (
        c_type(access.node.dtype, lanes.variable is not None),
        out.element(access, values),
    )
    if lanes.variable is None:
        return out.let(own, element)
    step = dict(out.address(access).steps).get(lanes.variable, 0)
    if step in (0, 1):
        return out.let(own, f"*({own} *)&{element}" if step else f"splat_{own}({element})")
    left = f"{lanes.length} - {values[lanes.variable]}"
    return out.let(own, f"strided_{own}(&{element}, {step}, {left})")


def _load_invariants(out: Function, loop: Loop, values: Values, lanes: _Lanes) -> None:
    """The compiler cannot tell that the loop's stores leave these alone."""
    for operand in (o for node in loop.members for o in node.operands):
        is_invariant = lanes.variable not in dict(out.address(operand).steps)
        if is_invariant and operand.node not in loop.members:
            _load(out, operand, values, lanes)


def _operands(
    out: Function, node: Node, values: Values, lanes: _Lanes, names: Mapping[Node, str]
) -> list[str]:
    return [names.get(o.node) or _load(out, o, values, lanes) for o in node.operands]


def _pointwise(
    out: Function, loop: Loop, values: Values, lanes: _Lanes, names: dict[Node, str]
) -> None:
    is_vector = lanes.variable is not None
    for node in loop.members:
        own = c_type(node.dtype, is_vector)
        if node.is_pointwise and node not in names:
            operands = _operands(out, node, values, lanes, names)
            names[node] = out.variable(own, expression(node, operands, is_vector))
        if node in loop.stored and node in names:
            element = out.element(Access(node, identity(len(node.sizes))), values, True)
            out.line(f"*({own} *)&{element} = {names[node]};")


def _term_type(node: Node) -> Any:
    return next(node.operands).node.dtype


def _accumulator(out: Function, node: Node) -> str:
    own = c_type(_term_type(node), True)
    return out.variable(own, f"splat_{own}({neutral(node.op, node.dtype)})")


def _accumulate(
    out: Function,
    node: Node,
    total: str,
    values: Values,
    lanes: _Lanes,
    names: Mapping[Node, str],
    is_masked: bool,
) -> None:
    dtype, factors = _term_type(node), _operands(out, node, values, lanes, names)
    if is_masked:
        own, mask = c_type(dtype, True), out.let("vmask", f"first_lanes({lanes.length} - i)")
        other = f"splat_{own}({neutral(node.op, dtype)})"
        factors = [out.let(own, f"where_{own}({mask}, {factor}, {other})") for factor in factors]
    out.line(f"{total} = {combined(node.op, dtype, total, ' * '.join(factors))};")


def _flush(out: Function, node: Node, block: Sequence[tuple[dict[Any, str], str]]) -> None:
    """Each accumulator's lanes become one element. Sums over rows add up from tile to tile."""
    own, sign = TYPES[_term_type(node)], "+=" if node.sums_rows else "="
    target, waiting = Access(node, node.nests[0].target), list(block)
    last = target.at[-1].steps[0][0] if node.sizes else None
    while waiting:
        element, four = out.element(target, waiting[0][0], True), waiting[:4]
        is_run = len({values.get(last) for values, _ in four}) == 4 and all(
            values | {last: ""} == four[0][0] | {last: ""} for values, _ in four
        )
        if node.op == "sum" and is_run:
            totals = ", ".join(total for _, total in four)
            out.line(f"*(four_{own} *)&{element} {sign} four_sums_v{own}({totals});")
            del waiting[:4]
        else:
            out.line(f"{element} {sign} {node.op}_v{own}({waiting.pop(0)[1]});")
