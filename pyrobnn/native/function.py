"""The text of one C function. Where its arrays lie is in a table, so equal loops get equal text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from pyrobnn.native.axes import Layout
from pyrobnn.native.expressions import TYPES, literal
from pyrobnn.native.nodes import Access, Index, Node
from pyrobnn.native.schedule import address

ROW = "row"  # the loop variable of the rows within a tile
Values = Mapping[Any, str]  # the C text of each loop variable


class Machine(NamedTuple):
    lanes: int
    registers: int
    tile: int  # rows


class Place(NamedTuple):
    node: Node
    offset: int  # in elements


class Function:
    """`external` nodes stay in their tensors. Only numbers and our own names reach the text."""

    def __init__(self, machine: Machine, external: Mapping[Node, Layout]) -> None:
        self.machine, self.external = machine, external
        self.table: list[Place | int] = []
        self._pointers: dict[Place, str] = {}
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._known: list[dict[str, str]] = [{}]  # in each open scope, expressions that have a name
        self._count = 0

    @property
    def text(self) -> str:
        return "\n".join([*self._declarations, *self._lines, "  return 0;"])

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self._known) + text)

    def variable(self, c_type: str, expression: str) -> str:
        self._count += 1
        self.line(f"{c_type} v{self._count} = {expression};")
        return f"v{self._count}"

    def let(self, c_type: str, expression: str) -> str:
        for known in self._known:
            if expression in known:
                return known[expression]
        name = self._known[-1][expression] = self.variable(c_type, expression)
        return name

    @contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._known.append({})
        yield
        self._known.pop()
        self.line("}")

    @contextmanager
    def loops(self, variables: Sequence[Any], sizes: Mapping[Any, Any]) -> Iterator[dict[Any, str]]:
        with ExitStack() as stack:
            for v in variables:
                stack.enter_context(self.scope(f"for (i64 i{v} = 0; i{v} < {sizes[v]}; i{v}++)"))
            yield {v: f"i{v}" for v in variables}

    def number(self, value: int) -> str:
        """One that is given at run time."""
        self.table.append(value)
        name = f"n{len(self.table) - 1}"
        self._declarations.append(f"  const i64 {name} = at[{len(self.table) - 1}];")
        return name

    def address(self, access: Access) -> Index:
        node = access.node
        if layout := self.external.get(node):
            terms = [*zip(access.at, layout.strides, strict=True)][layout.outer :]
            return Index.total([*terms, (Index.of(ROW), layout.row_stride)])
        if not node.has_rows:
            return address(access)
        return Index.total([(address(access, self.machine.tile), 1), (Index.of(ROW), 1)])

    def element(self, access: Access, values: Values, is_written: bool = False) -> str:
        node, index = access.node, self.address(access)
        if not is_written and (text := literal(node)):
            return text
        terms = [_times(step, values[v]) for v, step in index.steps if v in values]
        if layout := self.external.get(node):
            terms += [_times(layout.row_stride, "first")] * node.has_rows
            for outer, stride in zip(access.at[: layout.outer], layout.strides, strict=False):
                position = [str(outer.offset), *(_times(s, values[v]) for v, s in outer.steps)]
                terms.append(f"{self.number(stride)} * ({' + '.join(position)})")
            return (
                f"{self._pointer(Place(node, 0), False)}[{' + '.join([*terms, str(index.offset)])}]"
            )
        is_local = node.has_rows or (is_written and node.sums_rows)
        return f"{self._pointer(Place(node, index.offset), is_local)}[{' + '.join(terms) or 0}]"

    def _pointer(self, place: Place, is_local: bool) -> str:
        if place not in self._pointers:
            own, entry = TYPES[place.node.dtype], len(self.table)
            where = f"{'local' if is_local else 'shared'} + at[{entry}]"
            found = (
                f"*({own} **)({where})" if place.node in self.external else f"({own} *)({where})"
            )
            self._declarations.append(f"  {own} *const p{entry} = {found};")
            self._pointers[place] = f"p{entry}"
            self.table.append(place)
        return self._pointers[place]


def _times(step: int, value: str) -> str:
    return value if step == 1 else f"{step} * {value}"
