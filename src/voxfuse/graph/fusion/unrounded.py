"""Translates the nodes of a prologue, a hidden layer or a pool's tail into expressions.

Unlike an epilogue, these store nothing on the way. So they skip casts, and round once, at their end.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from voxfuse.graph.match.aten_ops import read_constant, read_pointwise, read_reduction
from voxfuse.ir.idioms import with_idioms
from voxfuse.ir.region import Expr


def unrounded_exprs(
    sources: Sequence[Node], nodes: Iterable[Node], results: Sequence[Node]
) -> tuple[tuple[Expr, ...], list[int], list[Node]]:
    """Returns the expressions, the index of each result among them, and the operands.

    The first source is the input. The other sources are operands, and so is whatever else the nodes read.
    """
    operands = list(sources[1:])
    exprs, numbers = [Expr("input"), *[Expr("operand")] * len(operands)], {node: i for i, node in enumerate(sources)}
    known: dict[str, int] = {}  # An expression is looked up by its text, which keeps 0.0 and -0.0 apart.

    def number_of(expr: Expr) -> int:
        if (text := repr(expr)) not in known:
            known[text] = len(exprs)
            exprs.append(expr)
        return known[text]

    def read(argument: Any) -> int:
        if (constant := read_constant(argument)) is not None:
            return number_of(Expr("constant", constant=constant))
        if argument not in numbers:
            numbers[argument] = len(exprs)
            exprs.append(Expr("operand"))
            operands.append(argument)
        return numbers[argument]

    for node in nodes:
        call = read_pointwise(node)
        if reduction := read_reduction(node):  # Only a pool's tail has any, and those are over the channels.
            numbers[node] = number_of(Expr("channels", (read(reduction.source),), reduction=reduction.kind))
        elif call is None or call.operation == "Cast":
            numbers[node] = read(node.args[0])
        else:
            numbers[node] = number_of(Expr(call.operation, tuple(map(read, call.arguments))))
    return *with_idioms(exprs, [numbers[result] for result in results]), operands
