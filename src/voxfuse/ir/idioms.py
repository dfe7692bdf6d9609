"""Finds the runs of expressions that activations decompose into, and that one cheaper operation computes.

GELU and Mish would otherwise take more instructions than the convolution before them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from voxfuse.ir.region import Expr

# A pattern is a constant, POSITIVE for any such constant, X for the idiom's one argument, or an operation followed by
# the patterns of its inputs.
X, POSITIVE = "x", "positive"
_IDIOMS: tuple[tuple[Any, str], ...] = (
    (("Add", ("Erf", X), 1), "OnePlusErf"),
    (("Add", ("Tanh", X), 1), "OnePlusTanh"),
    (("Tanh", ("Where", ("Greater", X, 20), X, ("Log1p", ("Exp", X)))), "TanhOfSoftplus"),
)
# The gradient of a rectifier compares its result with zero. Its argument gives the same answer, and is there sooner.
_RECTIFIERS = (("Relu", X), ("Where", ("Greater", X, 0), X, ("Multiply", X, POSITIVE)))


def _matches(exprs: Sequence[Expr], index: int, pattern: Any, arguments: set[int]) -> bool:
    """Adds to `arguments` whatever stands where the pattern has X."""
    expr = exprs[index]
    if pattern == X:
        arguments.add(index)
        return True
    if not isinstance(pattern, tuple):
        fits = expr.constant > 0 if pattern == POSITIVE else expr.constant == pattern
        return bool(expr.operation == "constant" and fits)
    # A sum may have its constant first.
    is_swapped = expr.operation == "Add" and exprs[expr.inputs[0]].operation == "constant"
    inputs = expr.inputs[::-1] if is_swapped else expr.inputs
    return expr.operation == pattern[0] and all(
        _matches(exprs, input, part, arguments) for input, part in zip(inputs, pattern[1:], strict=True)
    )


def _argument_of(exprs: Sequence[Expr], index: int, pattern: Any) -> int | None:
    is_match = _matches(exprs, index, pattern, arguments := set[int]()) and len(arguments) == 1
    return arguments.pop() if is_match else None


def _as_idiom(exprs: Sequence[Expr], index: int) -> Expr:
    expr = exprs[index]
    for pattern, operation in _IDIOMS:
        if (argument := _argument_of(exprs, index, pattern)) is not None:
            return Expr(operation, (argument,))
    if expr.operation in ("Greater", "LessEqual") and _matches(exprs, expr.inputs[1], 0, set()):
        for pattern in _RECTIFIERS:
            if (argument := _argument_of(exprs, expr.inputs[0], pattern)) is not None:
                return replace(expr, inputs=(argument, expr.inputs[1]))
    return expr


def with_idioms(exprs: Sequence[Expr], results: Sequence[int]) -> tuple[tuple[Expr, ...], list[int]]:
    """Returns the expressions that the results then need, and the results' new indices."""
    rewritten = [_as_idiom(exprs, index) for index in range(len(exprs))]
    # The first expression and the operands stand for the kernel's arguments, so they stay.
    needed = {0, *results, *(index for index, expr in enumerate(exprs) if expr.operation == "operand")}
    for index in reversed(range(len(exprs))):
        needed.update(rewritten[index].inputs if index in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = (replace(rewritten[old], inputs=tuple(numbers[i] for i in rewritten[old].inputs)) for old in numbers)
    return tuple(kept), [numbers[result] for result in results]
