"""Ways around what Inductor compiles wrongly, or Dynamo does not trace."""

import operator
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker
from torch._guards import TracingContext
from torch._inductor.ir import Layout
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from voxfuse.graph.match.nodes import Builder, all_ones, aten, replace, shape, value


def fix_pool_indices(graph: Graph) -> None:
    """Over a single element, Inductor's Triton code drops a max pool's padding mask, and its index lies outside."""
    for pool in graph.find_nodes(op="call_function", target=aten.max_pool3d_with_indices.default):
        if all_ones(shape(pool.all_input_nodes[0])[-3:]):
            for indices in [user for user in pool.users if user.target is operator.getitem and user.args[1] == 1]:
                sizes, device = list(shape(indices)), value(indices).device
                replace(indices, Builder(indices)(aten.full.default, sizes, 0, dtype=torch.int64, device=device))


def report_symbolic_strides(compiled: Any) -> None:
    """Inductor reports a saved tensor's strides at the traced sizes, and the backward graph would build those in."""
    context: Any = TracingContext.try_get()
    if context and context.output_strides:
        parse = context.fake_mode.shape_env.deserialize_symexpr
        context.output_strides[:] = [strides and tuple(map(parse, strides)) for strides in compiled.output_strides]


def comparing_strides_by_size() -> AbstractContextManager[Any]:
    """PyTorch 2.13 also tries their remainder, which can crash, and helps only where sizes depend on the data."""
    name = "_stride_expr_ge_or_false"
    with_remainder: Any = getattr(Layout, name, None)

    def is_at_least(left: Any, right: Any) -> Any:
        if free_unbacked_symbols((left, right)):
            return with_remainder(left, right)
        return V.graph.sizevars.guard_or_false(sympy.Ge(left, right))

    return patch.object(Layout, name, staticmethod(is_at_least), create=True)


def trace_tensors_compared_with_strings(backends: Collection[str]) -> None:
    """Dynamo in PyTorch 2.11 gives up a whole loop at `tensor == "text"`, which caches use to mark their state.

    Only the graphs of the named backends change.
    """

    def compare(tensor: TensorVariable, tracer: Any, other: VariableTracker) -> VariableTracker | None:
        is_ours = getattr(tracer.output.compiler_fn, "_compiler_name", None) in backends
        is_text = other.is_python_constant() and type(other.as_python_constant()) is str
        return ConstantVariable.create(False) if is_ours and is_text and type(tensor) is TensorVariable else None

    TensorVariable.method___eq__ = compare  # type: ignore[attr-defined]
