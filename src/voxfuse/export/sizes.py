"""Writes sizes and index arithmetic as text that Python and C++ read alike. The batch size is called `batch`."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from voxfuse.graph.match.nodes import product, same, value
from voxfuse.testing.model_file import UsageError

_SCALAR_FORMS = {
    operator.add: "({} + {})",
    operator.sub: "({} - {})",
    operator.mul: "({} * {})",
    operator.truediv: "(float({}) / {})",
    operator.neg: "(-{})",
    torch.sym_float: "float({})",
}


def _expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def size_at(size: int | torch.SymInt, batch: int) -> int:
    expression = _expression(size)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, batch)))


def size_text(size: int | torch.SymInt) -> str:
    expression = _expression(size)
    if not expression.free_symbols:
        return str(int(expression))
    terms = [
        " * ".join([str(factor)] * (factor != 1 or not power) + ["batch"] * power)
        for (power,), factor in sympy.Poly(expression).terms()
    ]
    return terms[0] if terms == ["batch"] else f"({' + '.join(terms)})"


def shape_text(sizes: Sequence[int]) -> str:
    return f"({', '.join(map(size_text, sizes))}{',' * (len(sizes) == 1)})"


def scalar_text(scalar: Any) -> str:
    """Writes a number, or the formula of a node that computes one from the batch size."""
    if not isinstance(scalar, Node):
        return repr(scalar)
    if scalar.target in _SCALAR_FORMS:
        return _SCALAR_FORMS[scalar.target].format(*map(scalar_text, scalar.args))
    if isinstance(value(scalar), (int, torch.SymInt)) and _expression(value(scalar)).is_polynomial():
        return size_text(value(scalar))
    raise UsageError(f"export cannot write the scalar operation {scalar.target}")


def flattened(index: Sequence[str], sizes: Sequence[int]) -> str:
    """Writes the offset of an element in a dense tensor."""
    strides = [size_text(product(sizes[axis + 1 :])) for axis in range(len(sizes))]
    kept = [
        (i, stride) for i, stride, size in zip(index, strides, sizes, strict=True) if i != "0" and not same(size, 1)
    ]
    terms = [i if stride == "1" else f"{i} * {stride}" for i, stride in kept]
    return "0" if not terms else terms[0] if len(terms) == 1 and " " not in terms[0] else f"({' + '.join(terms)})"


def unflattened(offset: str, sizes: Sequence[int]) -> list[str]:
    index = []
    for axis, size in enumerate(sizes):
        stride, is_outermost = product(sizes[axis + 1 :]), same(product(sizes[:axis]), 1)
        arithmetic = "" if same(stride, 1) else f" / {size_text(stride)}"
        arithmetic += "" if is_outermost else f" % {size_text(size)}"
        index.append("0" if same(size, 1) or offset == "0" else f"({offset}{arithmetic})" if arithmetic else offset)
    return index
