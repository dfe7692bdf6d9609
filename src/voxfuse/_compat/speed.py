"""Makes PyTorch's compiler quicker while it works on one of our graphs. Its results stay the same."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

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


@contextmanager
def quick_compilation() -> Iterator[None]:
    if hasattr(SymNode._add, "remembers"):  # type: ignore[attr-defined]
        yield
        return
    thresholds = gc.get_threshold()
    with ExitStack() as stack:
        gc.set_threshold(max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS) if thresholds[0] else 0)
        stack.callback(gc.set_threshold, *thresholds)
        for name in _OPERATIONS:
            stack.enter_context(patch.object(SymNode, name, _remembering(getattr(SymNode, name))))
        for name in ("str", "maybe_as_int"):
            stack.enter_context(patch.object(SymNode, name, _remembering_by_expression(getattr(SymNode, name))))
        yield
