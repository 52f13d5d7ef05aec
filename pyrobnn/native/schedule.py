"""Putting nodes into loops, and loops into stages.

A stage runs once, or once for each tile of rows. A value of the rows never outlives its tile, so a
later pass over the rows computes again what it needs, and memory does not grow with the data.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pyrobnn.native.nodes import (
    COPIES,
    FACTORISATIONS,
    LEAVES,
    REDUCTIONS,
    Access,
    Index,
    Node,
    UnsupportedError,
    ancestors,
    dense_strides,
    identity,
)

# A product keeps its own axis in the vector lanes, and a fold adds the lanes up.
Kind = Literal["elementwise", "product", "fold", "copy"]

_CHEAP = ("add", "sub", "mul", "neg", "where", "lt", "le", "maximum", "minimum", "relu")
_LONGEST_EPILOGUE = 6  # it is written out for every register of a block
_MOST_RECOMPUTING = 4.0


class Loop(NamedTuple):
    kind: Kind
    members: list[Node]
    stored: set[Node]  # the others live in registers


class Stage(NamedTuple):
    loops: list[Loop]
    has_rows: bool


def schedule(results: Sequence[Node]) -> list[Stage]:
    nodes = [node for node in ancestors(results) if node.op not in LEAVES]
    _lay_out_as_read(nodes, results)
    passes_before: dict[Node, int] = defaultdict(int)
    ends: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        before = (passes_before[o.node] + o.node.sums_rows for o in node.operands)
        passes_before[node] = max(before, default=0)
        if node.sums_rows or (node.has_rows and node in results):
            ends[passes_before[node]].append(node)
    passes = [
        [node for node in ancestors(ends[number], only_rows=True) if node.op not in LEAVES]
        for number in sorted(ends)
    ]
    if sum(map(len, passes)) > _MOST_RECOMPUTING * len({n for own in passes for n in own}):
        raise UnsupportedError("it needs too many passes over the rows")
    stages, done = [], set[Node]()
    for own in (*passes, results):
        needed = [n for n in ancestors(own) if n not in done and n.op not in LEAVES]
        done.update(needed)
        once = [node for node in needed if not (node.has_rows or node.sums_rows)]
        inside = set(once)
        read_later = {o.node for node in nodes if node not in inside for o in node.operands}
        stages.append(Stage(_loops(once, {*results, *read_later}), False))
        if own is not results:
            stages.append(Stage(_loops(own, set(results)), True))
    return [stage for stage in stages if stage.loops]


def _lay_out_as_read(nodes: Sequence[Node], results: Sequence[Node]) -> None:
    """A sum over rows that is only read transposed, as a weight's gradient is, is stored so."""
    reads: dict[Node, set[tuple[Index, ...]]] = defaultdict(set)
    for operand in (operand for node in nodes for operand in node.operands):
        reads[operand.node].add(operand.at)
    sums = (node for node in nodes if node.op == "sum" and node.sums_rows and node not in results)
    turned = {node for node in sums if reads[node] == {identity(2)[::-1]}}
    for node in nodes:
        order = -1 if node in turned else 1
        node.sizes, node.nests = (
            node.sizes[::order],
            tuple(
                nest._replace(
                    operands=tuple(
                        Access(n, at[::-1] if n in turned else at) for n, at in nest.operands
                    ),
                    target=nest.target[::order],
                )
                for nest in node.nests
            ),
        )


def kind_of(node: Node) -> Kind:
    if node.op in (*COPIES, *FACTORISATIONS):
        return "copy"
    if node.op not in REDUCTIONS:
        return "elementwise"
    if node.has_rows:
        return "product"
    if not node.sizes:
        return "elementwise"
    if node.sums_rows:
        return "fold"
    own, across = node.nests[0].target[-1].steps[0][0], reduced_variables(node)[-1]
    return "product" if _cost_in_lanes(node, own) <= _cost_in_lanes(node, across) else "fold"


def reduced_variables(node: Node) -> list[int]:
    (nest,) = node.nests
    return [v for v in range(len(nest.domain)) if Index.of(v) not in nest.target]


def address(access: Access, unit: int = 1) -> Index:
    return Index.total(zip(access.at, dense_strides(access.node.sizes, unit), strict=True))


def _cost_in_lanes(node: Node, variable: int) -> float:
    steps = [dict(address(operand).steps).get(variable, 0) for operand in node.operands]
    return (1 + 4 * sum(step not in (0, 1) for step in steps)) * (
        1 + 8 / node.nests[0].domain[variable]
    )


def _loops(nodes: Sequence[Node], needed_outside: set[Node]) -> list[Loop]:
    """From the last to the first, so that a value is computed where it is used if it can be."""
    users: dict[Node, list[tuple[Node, Access]]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand.node].append((node, operand))
    kinds = {node: kind_of(node) for node in nodes}
    waiting, loops = dict.fromkeys(reversed(nodes)), list[Loop]()
    while waiting:
        ready = [n for n in waiting if not any(user in waiting for user, _ in users[n])]
        # Scalars wait for each other, since any number of them make one loop. A sum for each unit
        # waits too, so that what it adds up can join it.
        seed = min(ready, key=lambda n: _is_unit_sum(n) + (2 if loops else -1) * _is_scalar(n))
        members = _gathered(seed, waiting, users, kinds)
        for node in members:
            del waiting[node]
        stored = {
            node
            for node in members
            if node in needed_outside
            or not users[node]
            or any(u not in members for u, _ in users[node])
        }
        first = next((node for node in members if kinds[node] != "elementwise"), seed)
        loops.append(Loop(kinds[first], list(members)[::-1], stored))
    return loops[::-1]


def _is_scalar(node: Node) -> bool:
    return node.is_pointwise and not node.sizes and not node.has_rows


def _is_unit_sum(node: Node) -> bool:
    return node.op == "sum" and node.sums_rows and len(node.sizes) == len(node.nests[0].domain) == 1


def _gathered(
    seed: Node,
    waiting: dict[Node, None],
    users: dict[Node, list[tuple[Node, Access]]],
    kinds: dict[Node, Kind],
) -> dict[Node, None]:
    """The nodes that share the seed's loop, from the last to the first."""
    if kinds[seed] != "elementwise" and not _is_unit_sum(seed):
        return {seed: None}
    domain, has_rows = seed.nests[0].domain, seed.nests[0].has_rows
    every, members = identity(len(domain)), dict[Node, None]()

    def can_join(node: Node) -> bool:
        inside = [(user, access) for user, access in users[node] if user in waiting]
        if not (node.is_pointwise or kinds[node] == "product"):
            return not inside
        return all(user in members and access.at == every for user, access in inside)

    def is_of_kind(node: Node) -> bool:
        if _is_unit_sum(seed):
            return node.is_pointwise or (_is_unit_sum(node) and node.sizes == domain)
        return kinds[node] == "elementwise"

    for node in waiting:
        nest = node.nests[0]
        if (
            (nest.domain, nest.has_rows) == (domain, has_rows)
            and is_of_kind(node)
            and can_join(node)
        ):
            members[node] = None
    if _is_scalar(seed):
        return members
    members = _connected(seed, members)
    others = [node for node in members if not _is_unit_sum(node)]
    is_cheap = len(members) <= _LONGEST_EPILOGUE and all(node.op in _CHEAP for node in others)
    read = (o.node for member in others for o in member.operands if o.node in waiting)
    products = [n for n in read if (kinds[n], n.sizes, n.has_rows) == ("product", domain, has_rows)]
    if _is_unit_sum(seed):
        return members if is_cheap and not products else {seed: None}
    product = next(filter(can_join, products), None)
    return members | {product: None} if product and is_cheap else members


def _connected(seed: Node, members: dict[Node, None]) -> dict[Node, None]:
    """Unrelated work stays apart, so that loops that do the same can share their code."""

    def touched(node: Node) -> set[Access]:
        own = Access(node, identity(len(node.sizes)))
        return {a for a in (own, *node.operands) if a.variables or a.node.has_rows}

    touching: dict[Access, list[Node]] = defaultdict(list)
    for node in members:
        for access in touched(node):
            touching[access].append(node)
    found, waiting = {seed}, [seed]
    while waiting:
        for access in touched(waiting.pop()):
            fresh = [node for node in touching.pop(access, ()) if node not in found]
            found.update(fresh)
            waiting += fresh
    return {node: None for node in members if node in found}
