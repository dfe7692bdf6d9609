"""Reads and builds FX nodes whose sizes may be symbolic."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from voxfuse._compat.eager import OpOverload
from voxfuse._compat.fx import emit_size, enable_python_dispatcher, is_erased, schema_arguments
from voxfuse.config import DTYPE_NAMES
from voxfuse.ir.layout import Layout
from voxfuse.ir.region import Order

aten, prims = torch.ops.aten, torch.ops.prims
_UNKNOWN_SIZE = 16
_INHERITED_META = (
    "original_aten",
    "stack_trace",
    "source_fn_stack",
    "nn_module_stack",
    "fwd_nn_module_stack",
    "mutation_region_id",
)


def value(node: Node) -> Any:
    return node.meta.get("val")


def example(node: Any) -> Any:
    """Returns the fake value of a node in Dynamo's graph, as `value` does in an ATen graph."""
    return node.meta.get("example_value")


def results_of(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def shape(node: Node) -> tuple[int, ...]:
    return tuple(value(node).shape)


def device_of(node: Node) -> torch.device:
    return torch.device(value(node).device)


def padded_shape(node: Node, rank: int = 5) -> tuple[int, ...]:
    return (1,) * (rank - len(shape(node))) + shape(node)


def same(a: int, b: int) -> bool:
    """Returns whether two sizes are equal for every input that the graph may get. It adds no guard."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def has_strides(node: Node, strides: Sequence[int]) -> bool:
    """Returns whether the node has these strides. An axis of length 1 may have any stride."""
    return all(same(n, 1) or same(a, b) for n, a, b in zip(shape(node), value(node).stride(), strides, strict=True))


def all_ones(sizes: Iterable[int]) -> bool:
    return all(same(size, 1) for size in sizes)


def is_volume(node: Node) -> bool:
    """Returns whether a tensor varies along a spatial axis once it is broadcast to five dimensions."""
    return is_tensor(node) and not all_ones(padded_shape(node)[2:])


def product(sizes: Iterable[int]) -> int:
    return reduce(operator.mul, sizes, 1)


def hint(size: int | torch.SymInt) -> int:
    """Returns a size as it was in the traced call. Later calls may differ, so it is good only for estimates."""
    if isinstance(size, int):
        return size
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def axes_by_stride(strides: Sequence[int]) -> list[int]:
    """Returns the axes of a tensor of any rank, from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda axis: -hint(strides[axis]))


def order_of(node: Node) -> Order:
    strides = value(node).stride()
    return tuple(sorted(range(5), key=lambda axis: (-hint(strides[axis]), same(shape(node)[axis], 1))))


def is_channels_last(node: Node) -> bool:
    return hint(value(node).stride(1)) == 1 and hint(shape(node)[1]) > 1


def layout_hint(node: Node, axes_after: int = 0) -> Layout:
    tensor = value(node)
    strides = (0,) * (5 - axes_after - tensor.dim()) + tensor.stride() + (0,) * axes_after
    sizes = [max(1, hint(size)) for size in padded_shape(node, 5 - axes_after)] + [1] * axes_after
    return Layout.strided(sizes, [hint(stride) for stride in strides], DTYPE_NAMES[tensor.dtype])


def packet(node: Node) -> Any:
    """Returns the node's operator without its overload, such as `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", node.target) if node.op == "call_function" else None


def reads_strides(graph: Graph) -> bool:
    """Returns whether the graph's results depend on the strides of a value, which our rewrites do not preserve."""
    readers = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.resize)
    return any(packet(node) in readers or node.target is aten.view.dtype for node in graph.nodes)


def named_arguments(node: Node) -> dict[str, Any]:
    schema = schema_arguments(node)
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: argument.default_value for argument in schema} | given


def title(node: Node) -> str:
    """Returns the operator's name as the user knows it, from before decomposition."""
    target = node.meta.get("original_aten") or node.target
    name = getattr(getattr(target, "overloadpacket", target), "__name__", str(target))
    return name.strip("_").removeprefix("native_").removesuffix("_functional").removesuffix("_with_indices")


def can_refresh(node: Node) -> bool:
    """Returns whether the node's fake value can be recomputed.

    That of a subgraph cannot, nor one with a data-dependent size, which would get a new symbol.
    """
    is_operator = isinstance(node.target, OpOverload) or node.target is operator.getitem
    return is_operator and not node.meta.get("unbacked_bindings")


def refresh(node: Node, fake_mode: Any) -> None:
    """Recomputes a node's fake value from those of its inputs."""
    with fake_mode, enable_python_dispatcher():
        node.meta["val"] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))  # type: ignore[operator]


def erase_if_dead(node: Node) -> None:
    if node.op == "call_function" and not node.users and not is_erased(node) and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for earlier in inputs:
            erase_if_dead(earlier)


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    erase_if_dead(node)


class Builder:
    """Inserts nodes, by default just before `origin`. Each gets a fake value, and the source location of `origin`."""

    def __init__(self, origin: Node, before: Node | None = None) -> None:
        self._origin, self._before, self._graph = origin, before or origin, origin.graph
        self._fake_mode = value(origin).fake_mode
        self.built: list[Node] = []

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        args = torch.fx.node.map_aggregate(args, lambda a: self._size(a) if isinstance(a, torch.SymInt) else a)
        with self._graph.inserting_before(self._before):
            return self._record(self._graph.call_function(target, args, kwargs))

    def arange(self, length: int, like: Node) -> Node:
        """Returns the indices up to `length`, on the device of `like`."""
        options = {"dtype": torch.int64, "device": device_of(like), "requires_grad": False}
        return self(prims.iota.default, length, start=0, step=1, **options)

    def scalar(self, number: float, like: Node) -> Node:
        """Returns a tensor of no dimensions, with the dtype and the device of `like`."""
        return self(aten.full.default, [], number, dtype=value(like).dtype, device=device_of(like))

    def blank(self, like: torch.Tensor) -> Node:
        """Returns uninitialised memory with the sizes and the strides of a fake tensor."""
        sizes, strides = list(like.shape), list(like.stride())
        return self(aten.empty_strided.default, sizes, strides, dtype=like.dtype, device=like.device)

    def _record(self, node: Node) -> Node:
        node.meta.update({key: self._origin.meta[key] for key in _INHERITED_META if key in self._origin.meta})
        refresh(node, self._fake_mode)
        self.built.append(node)
        return node

    def _symbol(self, symbol: Any) -> Node:
        def stands_for_it(size: Any) -> bool:
            return isinstance(size, torch.SymInt) and size.node.expr == symbol

        for node in self._graph.nodes:
            if stands_for_it(value(node)):
                return node  # type: ignore[no-any-return]
            for axis, size in enumerate(shape(node) if is_tensor(node) else ()):
                if stands_for_it(size):
                    return self(aten.sym_size.int, node, axis)
        raise RuntimeError(f"voxfuse found nothing in the graph that gives the size {symbol}")

    def _size(self, size: torch.SymInt) -> Node | int:
        """Computes a size from the graph's inputs, so that it keeps no tensor alive."""
        expression, tracer = size.node.expr, GraphAppendingTracer(self._graph)
        if expression.is_number:
            return int(expression)
        symbols = {symbol: Proxy(self._symbol(symbol), tracer) for symbol in expression.free_symbols}
        last = self._before.prev
        with self._graph.inserting_before(self._before):
            result = emit_size(expression, symbols)
        while (last := last.next) is not self._before:
            self._record(last)
        return result

    def reshape(self, node: Node, sizes: Sequence[int]) -> Node:
        return node if same_shape(shape(node), sizes) else self(aten.reshape.default, node, list(sizes))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self(prims.convert_element_type.default, node, dtype)
