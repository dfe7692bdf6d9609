"""Recognises pointwise operators, reductions and pools, as they appear after Inductor's decompositions."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from voxfuse._compat.eager import on_real_tensors
from voxfuse.config import DTYPE_NAMES
from voxfuse.graph.match.nodes import Builder, aten, is_tensor, named_arguments, packet, prims, same_shape, shape, value
from voxfuse.ir.region import Triple, lifted, triple

CHANNELS, DEPTH, ROW, VOLUME = (1,), (2,), (4,), (2, 3, 4)
# A tile may be smaller than a plane. So the epilogue reduces these axes over a window, and a small kernel finishes.
IN_PLANE: dict[tuple[int, ...], Triple] = {(3, 4): (1, 2, 8), ROW: (1, 1, 8), (3,): (1, 4, 1)}
ROUNDINGS = {torch.float16: "RoundFloat16", torch.bfloat16: "RoundBfloat16"}

# This maps ATen operators to the operations of kernels/common/operations.cuh. Activations arrive decomposed into them.
_POINTWISE = {
    aten.add: "Add",
    aten.sub: "Subtract",
    aten.mul: "Multiply",
    aten.div: "Divide",
    aten.remainder: "Remainder",
    aten.pow: "Power",
    aten.maximum: "Maximum",
    aten.clamp_min: "Maximum",
    aten.minimum: "Minimum",
    aten.clamp_max: "Minimum",
    aten.neg: "Negate",
    aten.abs: "Abs",
    aten.reciprocal: "Reciprocal",
    aten.sqrt: "Sqrt",
    aten.rsqrt: "Rsqrt",
    aten.exp: "Exp",
    aten.expm1: "Expm1",
    aten.log: "Log",
    aten.log1p: "Log1p",
    aten.erf: "Erf",
    aten.tanh: "Tanh",
    aten.sigmoid: "Sigmoid",
    aten.relu: "Relu",
    aten.eq: "Equal",
    aten.ne: "NotEqual",
    aten.lt: "Less",
    aten.le: "LessEqual",
    aten.gt: "Greater",
    aten.ge: "GreaterEqual",
    aten.logical_and: "And",
    aten.bitwise_and: "And",
    aten.logical_or: "Or",
    aten.bitwise_or: "Or",
    aten.where: "Where",
}
_GIVE_TRUTH = {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "And", "Or"}
_RESHAPES = {aten.reshape, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.clone}
_REDUCTIONS = {
    aten.sum: "Sum",
    aten.mean: "Mean",
    aten.amax: "Max",
    aten.max: "Max",
    aten.amin: "Min",
    aten.min: "Min",
    aten.var: "Variance",
    aten.var_mean: "Variance",
}
_REDUCERS = {"Sum": aten.sum.dim_IntList, "Mean": aten.mean.dim, "Max": aten.amax.default, "Min": aten.amin.default}
_POOLS = {
    **dict.fromkeys((aten.avg_pool2d, aten.avg_pool3d), "Mean"),
    **dict.fromkeys((aten.max_pool2d_with_indices, aten.max_pool3d_with_indices), "Max"),
    prims._low_memory_max_pool_with_offsets: "Max",
}
_ADAPTIVE_POOLS = {
    **dict.fromkeys((aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d), "Mean"),
    **dict.fromkeys((aten.adaptive_max_pool2d, aten.adaptive_max_pool3d), "Max"),
}


@dataclass(frozen=True)
class Pointwise:
    operation: str  # This names an operation of operations.cuh, or is "Cast".
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reduction:
    kind: str
    source: Node
    axes: tuple[int, ...]
    correction: int = 0


@dataclass(frozen=True)
class Pool:
    """Describes a pool whose stride equals its window, so that the windows neither overlap nor leave gaps."""

    kind: str
    source: Node
    window: Triple


def is_float(node: Node) -> bool:
    return is_tensor(node) and value(node).dtype in DTYPE_NAMES


def has_pointwise_tag(node: Node) -> bool:
    """Returns whether PyTorch calls the operator pointwise, whether or not our kernels have it."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_random(node: Node) -> bool:
    """Inductor replaces `rand` by an operator of its own, which takes a seed and so lacks the tag."""
    is_inductors = packet(node) is prims.inductor_random
    return is_inductors or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def pointwise_operation(node: Node) -> str | None:
    return _POINTWISE.get(packet(node))


def is_cast(node: Node) -> bool:
    return packet(node) is prims.convert_element_type and is_float(node)


def read_pointwise(node: Node) -> Pointwise | None:
    if is_cast(node):
        return Pointwise("Cast", node.args[:1])
    operation = pointwise_operation(node)
    if operation is None or node.kwargs or not is_tensor(node):
        return None
    if not (value(node).dtype == torch.bool if operation in _GIVE_TRUTH else is_float(node)):
        return None
    if operation == "Power" and node.args[1] == 0.5:
        return Pointwise("Sqrt", node.args[:1])
    return Pointwise(operation, node.args)


def read_constant(argument: Any) -> float | None:
    """Returns the value of a number, or of a tensor that is filled with one, as that tensor's dtype holds it."""
    if isinstance(argument, Node) and packet(argument) in (aten.full, aten.scalar_tensor):
        dtype, fill = value(argument).dtype, argument.args[-1]
        return _in_dtype(repr(fill), fill, dtype) if isinstance(fill, (int, float)) and not dtype.is_complex else None
    return float(argument) if isinstance(argument, (int, float)) else None


@cache
def _in_dtype(text: str, number: float, dtype: torch.dtype) -> float:
    """Rounds a number to the dtype. `text` is only part of the cache's key, where it keeps 0.0 and -0.0 apart."""
    with on_real_tensors():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def is_reshape(node: Node) -> bool:
    if packet(node) is aten.slice:
        return same_shape(shape(node), shape(node.args[0]))  # type: ignore[arg-type]
    return packet(node) in _RESHAPES and node.target is not aten.view.dtype


def unreshaped(node: Node) -> Node:
    """Returns the tensor before any reshapes and copies, which has the same elements in the same order."""
    while is_reshape(node):
        node = node.args[0]  # type: ignore[assignment]
    return node


def _producer(node: Node) -> Node | None:
    """Returns the call that produces a float tensor, or None if that call also returns indices that are used."""
    if packet(node) is not operator.getitem:
        return node if is_float(node) else None
    call: Node = node.args[0]  # type: ignore[assignment]
    only_values = all(user.args[1] == 0 or not user.users for user in call.users if packet(user) is operator.getitem)
    return call if is_float(node) and (only_values or packet(call) is aten.var_mean) else None


def read_reduction(node: Node) -> Reduction | None:
    call = _producer(node)
    if call is None or (packet(call) not in _REDUCTIONS and packet(call) not in _ADAPTIVE_POOLS):
        return None
    arguments = named_arguments(call)
    source = arguments["self"]
    if not is_float(source) or not shape(source) or "other" in arguments:
        return None
    if packet(call) in _ADAPTIVE_POOLS:
        is_global = len(shape(source)) == 5 and list(arguments["output_size"]) == [1, 1, 1]
        return Reduction(_ADAPTIVE_POOLS[packet(call)], source, VOLUME) if is_global else None
    dims, rank = arguments.get("dim"), len(shape(source))
    axes = tuple(sorted(axis % rank for axis in ([dims] if isinstance(dims, int) else dims or range(rank))))
    kind = "Mean" if packet(call) is aten.var_mean and node.args[1] == 1 else _REDUCTIONS[packet(call)]
    if kind != "Variance":
        return Reduction(kind, source, axes)
    correction = 1 if arguments.get("correction", 2) is None else arguments.get("correction")
    return Reduction(kind, source, axes, int(correction)) if correction in (0, 1) else None


def emit_reduction(build: Builder, kind: str, source: Node, axes: tuple[int, ...]) -> Node:
    """Inserts a reduction with `keepdim=True`. A variance is the biased one."""
    if kind == "Variance":
        return build(aten.var.correction, source, list(axes), correction=0, keepdim=True)
    return build(_REDUCERS[kind], source, list(axes), True)


def is_pool(node: Node) -> bool:
    return packet(node) in _POOLS or packet(node) in _ADAPTIVE_POOLS


def _pooled_axes(call: Node) -> int:
    if packet(call) is prims._low_memory_max_pool_with_offsets:
        return len(named_arguments(call)["kernel_size"])
    return 3 if "3d" in str(call.target) else 2


def read_pool(node: Node, rank: int = 3) -> Pool | None:
    """Reads a pool over all the `rank` spatial axes of a batch. Its window is given for three axes."""
    call = _producer(node)
    if call is None or not is_pool(call) or len(shape(node)) != rank + 2 or _pooled_axes(call) != rank:
        return None
    arguments = named_arguments(call)
    source = arguments["self"]
    sizes = list(zip(lifted(shape(source)[2:], rank, 1), lifted(shape(node)[2:], rank, 1), strict=True))
    divides = all(type(before) is int and type(after) is int and before % after == 0 for before, after in sizes)
    if packet(call) in _ADAPTIVE_POOLS:
        return Pool(_ADAPTIVE_POOLS[packet(call)], source, triple([a // b for a, b in sizes])) if divides else None
    window, stride = (
        lifted(arguments[name] or arguments["kernel_size"], rank, 1) for name in ("kernel_size", "stride")
    )
    if stride != window or not all(type(length) is int for length in window):
        return None
    if any(arguments["padding"]) or set(arguments.get("dilation", [1])) != {1} or arguments.get("divisor_override"):
        return None
    if arguments["ceil_mode"] and not (divides and window == tuple(a // b for a, b in sizes)):
        return None
    return Pool(_POOLS[packet(call)], source, window)


def emit_pool(build: Builder, kind: str, source: Node, window: Triple) -> Node:
    if kind == "Mean":
        return build(aten.avg_pool3d.default, source, list(window), list(window))
    pooled = build(aten.max_pool3d_with_indices.default, source, list(window), list(window), [0] * 3, [1] * 3)
    return build(operator.getitem, pooled, 0)


def inductor_can_fuse(node: Node) -> bool:
    """Returns whether Inductor can fuse this node with its producer, so that its input need not be materialised."""
    if is_reshape(node):
        return all(map(inductor_can_fuse, node.users))
    pointwise = has_pointwise_tag(node) or packet(node) is prims.convert_element_type
    return pointwise or packet(node) in _REDUCTIONS or is_pool(node)
