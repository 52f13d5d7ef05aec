"""One operation in C, on numbers or on vectors. The types and functions are those of vectors.c."""

import math
from collections.abc import Sequence

import torch

from pyrobnn.native.nodes import Node

TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.bool: "mask",  # all ones, or zero
    torch.uint8: "byte",  # a truth value as torch stores it
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_PREFIX = {"neg": "-", "not": "~"}
_COMPARED = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ANY_TYPE = ("where", "abs", "maximum", "minimum", "relu")
_OWN = (*_ANY_TYPE, "remainder", "floor_divide", "digamma")
_ANY_VECTOR = (*_ANY_TYPE, "sqrt", "exp", "expm1", "log", "log1p", "tanh")
_FLOAT32_VECTOR = ("erf", "lgamma", "digamma", "sin", "cos")
# Other numbers are read from memory, since they may follow from the number of rows.
_LITERALS = {0: "0", 1: "1", -1: "-1", 0.5: "0.5", math.inf: "INF", -math.inf: "-INF"}


def c_type(dtype: torch.dtype, is_vector: bool) -> str:
    return "v" * is_vector + TYPES[dtype]


def literal(node: Node) -> str | None:
    if node.op != "constant" or (node.value == 0 and math.copysign(1, node.value) < 0):
        return None
    text = _LITERALS.get(-node.value if node.dtype == torch.bool else node.value)
    return text and f"({TYPES[node.dtype]}){text}"


def neutral(op: str, dtype: torch.dtype) -> str:
    largest = "INF" if dtype.is_floating_point else "__LONG_LONG_MAX__"
    return {"sum": "0", "min": largest, "max": f"-{largest}"}[op]


def combined(op: str, dtype: torch.dtype, total: str, term: str) -> str:
    """A reduction's vector after one more term."""
    return f"{total} + {term}" if op == "sum" else f"{op}imum_v{TYPES[dtype]}({total}, {term})"


def expression(node: Node, operands: Sequence[str], is_vector: bool) -> str:
    op, given = node.op, node.nests[0].operands[-1].node.dtype
    own = c_type(node.dtype, is_vector)
    if op == "sub" and operands[0] == operands[1]:
        return f"{operands[0]} * 0 + 0"  # a fused multiply-add could leave an error in x - x
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    if op in _PREFIX:
        return _PREFIX[op] + operands[0]
    if op in _COMPARED:
        test = f" {_COMPARED[op]} ".join(operands)
        return f"MASK({test})" if is_vector else f"-({test})"
    if op == "cast":
        number = f"({operands[0]} & 1)" if given == torch.bool else operands[0]
        return f"CONVERT({number}, {own})" if is_vector else f"({own}){number}"
    if not given.is_floating_point and op in ("floor", "ceil", "trunc"):
        return operands[0]
    is_vectorised = op in _ANY_VECTOR or (op in _FLOAT32_VECTOR and given == torch.float32)
    if is_vector and not is_vectorised:
        return f"EACH_LANE({own}, {expression(node, [f'{o}[lane]' for o in operands], False)})"
    name = f"{op}_{own}" if is_vector or op in _OWN else f"__builtin_{op}" + "f" * (own == "f32")
    return f"{name}({', '.join(operands)})"
