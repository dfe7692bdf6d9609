"""Makes PyTorch's compiler quicker while it works on one of our graphs. Its results stay the same."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import Identity

_OPERATIONS = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge", "_and_", "_or_", "_sym_max")
# Python's default is 700 new objects, and a compilation makes millions that live until its end.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _remembering(operation: Callable[[SymNode, SymNode], SymNode]) -> Callable[[SymNode, SymNode], SymNode]:
    """Each fake tensor works out its span and its layout again, from the same few sizes."""
    results: dict[tuple[Any, ...], dict[str, Any]] = {}

    def remembered(left: SymNode, right: SymNode) -> SymNode:
        if type(right) is not SymNode or get_proxy_mode():
            return operation(left, right)
        key = left._expr, right._expr, left.pytype, right.pytype, left.shape_env
        if (fields := results.get(key)) is None:
            result = operation(left, right)
            results[key] = dict(vars(result))
            return result
        # A tracer tells nodes apart by their identity, so each result is a new one.
        result = object.__new__(SymNode)
        vars(result).update(fields)
        return result

    remembered.remembers = True  # type: ignore[attr-defined]
    return remembered


def _remembering_by_expression(method: Callable[[SymNode], Any]) -> Callable[[SymNode], Any]:
    """SymPy walks the whole expression each time that it prints one, or is asked whether one is a number."""
    results: dict[tuple[type, Any], Any] = {}

    def remembered(node: SymNode) -> Any:
        expression = node.expr
        if (key := (type(expression), expression)) not in results:
            results[key] = method(node)
        return results[key]

    return remembered


def _exactly(convert: Callable[[sympy.Expr], int]) -> Callable[[sympy.Expr], int]:
    """Inductor wraps the offsets of a `cat` in Identity. SymPy would find the value of a sum of those numerically."""

    def converted(expression: sympy.Expr) -> int:
        bare = expression.replace(Identity, lambda inner: inner)
        return int(bare) if bare.is_Integer else convert(expression)

    return converted


def _unless_symbolic(suggest: Callable[[torch.Tensor], torch.memory_format]) -> Callable[[Any], torch.memory_format]:
    """Before PyTorch 2.14, each operator on fake tensors works out the format of symbolic ones and then discards it."""
    return lambda tensor: torch.contiguous_format if tensor._has_symbolic_sizes_strides else suggest(tensor)


_SHORTCUTS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *((SymNode, name, _remembering) for name in _OPERATIONS),
    *((SymNode, name, _remembering_by_expression) for name in ("str", "maybe_as_int")),
    (sympy.Expr, "__int__", _exactly),
    (fake_tensor, "suggest_memory_format", _unless_symbolic),
]


@contextmanager
def quick_compilation() -> Iterator[None]:
    if hasattr(SymNode._add, "remembers"):  # type: ignore[attr-defined]
        yield
        return
    thresholds = gc.get_threshold()
    with ExitStack() as stack:
        gc.set_threshold(max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS) if thresholds[0] else 0)
        stack.callback(gc.set_threshold, *thresholds)
        for owner, name, quicker in _SHORTCUTS:
            stack.enter_context(patch.object(owner, name, quicker(getattr(owner, name))))
        yield
