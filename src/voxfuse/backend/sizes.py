"""Writes a free size as a multiple of what the model divides it by.

After three strided layers, a size s is `(s - 1) // 8 + 1`, and a volume is a polynomial in such terms. PyTorch takes
minutes to simplify those, and Inductor's kernels still divide at every element. But a U-Net only runs if its skip
connections fit, and Dynamo has guards for that. Where these leave one remainder, s becomes `8 * q`, and every later
size is a plain multiple of q. The graph then serves exactly the calls that it served before.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from voxfuse._compat import symbols
from voxfuse._compat.dynamo import is_whole_trace

_LARGEST_DIVISOR = 256


def _period(size: torch.SymInt) -> int:
    """Returns the distance between the sizes that the guards admit, if those lie evenly apart, and else 1."""
    conditions, symbol, traced = symbols.conditions_on(size), size.node.expr, size.node.hint

    def next_admitted(after: int) -> int | None:
        sizes = range(after + 1, after + 1 + _LARGEST_DIVISOR)
        return next((n for n in sizes if all(each.subs(symbol, n) for each in conditions)), None)

    first = next_admitted(traced)
    is_even = first and next_admitted(first) == 2 * first - traced
    # PyTorch takes a symbol to be at least 2.
    return int(first - traced) if is_even and traced >= 2 * (first - traced) else 1


def factor_sizes(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Any], dict[int, int]]:
    """Makes the graph take quotients in place of some sizes. Returns its new inputs, and the divisor of each."""
    inputs, divisors, graph = list(inputs), dict[int, int](), module.graph
    placeholders = graph.find_nodes(op="placeholder") if is_whole_trace(graph) else []
    for index, node in enumerate(placeholders):
        size = node.meta["example_value"]
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and (divisor := _period(size)) > 1:
            users, remainder = list(node.users), size.node.hint % divisor
            inputs[index] = node.meta["example_value"] = symbols.replace_by_quotient(node, divisor)
            with graph.inserting_before(placeholders[-1].next):
                multiple = graph.call_function(operator.mul, (node, divisor))
                whole = graph.call_function(operator.add, (multiple, remainder))
            whole.meta["example_value"], divisors[index] = size, divisor
            for user in users:
                user.replace_input_with(node, whole)
    return inputs, divisors


def with_quotients(compiled: Callable[..., Any], divisors: dict[int, int]) -> Callable[..., Any]:
    """Returns a function that takes the sizes themselves, as Dynamo passes them."""

    def call(*given: Any) -> Any:
        arguments = list(given)
        for index, divisor in divisors.items():
            arguments[index] //= divisor
        return compiled(*arguments)

    return call if divisors else compiled
