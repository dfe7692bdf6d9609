"""Tells Inductor which of the values around our kernels to write to memory.

Left to itself it counts a per-channel operand as a full read, and so writes whole volumes out in float32 halfway
through a norm. With THRESHOLDS it writes only what is marked here and what an operator needs.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial, reduce
from math import prod

import torch
from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse._compat.fx import REALIZE, ROUND_AS_EAGER
from voxfuse.graph.match.aten_ops import Pool, inductor_can_fuse, is_float, is_reshape, read_pointwise, read_pool
from voxfuse.graph.match.comparisons import is_compared, mark_compared_values
from voxfuse.graph.match.convolution import CONVOLUTIONS
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    hint,
    is_tensor,
    is_volume,
    packet,
    prims,
    replace,
    same_shape,
    shape,
    value,
)

THRESHOLDS = {"realize_reads_threshold": 8, "realize_acc_reads_threshold": 16, "realize_opcount_threshold": 128}
_LARGEST_UNROLLED_WINDOW = 8


def _is_volume(node: Node) -> bool:
    return is_volume(node) and len(shape(node)) == 5


def _is_recomputed(node: Node) -> bool:
    """Returns whether Inductor would compute the value inside each user, and not just load it or cast it."""
    if is_reshape(node) or packet(node) in (aten.expand, prims.convert_element_type):
        return _is_recomputed(node.all_input_nodes[0])
    return node.op == "call_function" and inductor_can_fuse(node)


def _pool_of_slices(build: Builder, pool: Pool, size: Sequence[int], dtype: torch.dtype) -> Node:
    slices = [build.cast(pool.source, torch.float32)]
    for axis, (window, count) in enumerate(zip(pool.window, size, strict=True), 2):
        slices = [build(aten.slice.Tensor, s, axis, i, count * window, window) for s in slices for i in range(window)]
    total = reduce(partial(build, aten.add.Tensor if pool.kind == "Mean" else aten.maximum.default), slices)
    return build.cast(build(aten.div.Tensor, total, len(slices)) if pool.kind == "Mean" else total, dtype)


def unroll_pools(graph: Graph) -> None:
    """Rewrites a small pool as pointwise operators on slices, since Inductor would materialise a pool's input."""
    for node in list(graph.nodes):
        pool = node.op == "call_function" and read_pool(node)
        if (
            pool
            and prod(pool.window) <= _LARGEST_UNROLLED_WINDOW
            and len(pool.source.users) == 1
            and read_pointwise(pool.source)
        ):
            replace(node, _pool_of_slices(Builder(node), pool, shape(node)[2:], value(node).dtype))


def _long_sums(graph: Graph, stored: Collection[Node]) -> list[Node]:
    """Finds the values whose users would read more to recompute them than it takes to store and load them.

    The gradient of a chain of residual blocks is one. Each block adds a term, so the reads would grow as a square.
    """
    found, reads = [], dict[Node, set[Node]]()
    for node in graph.nodes:
        if node.op == "call_function" and _is_volume(node) and read_pointwise(node) and node not in stored:
            whole = [
                other for other in node.all_input_nodes if _is_volume(other) and same_shape(shape(other), shape(node))
            ]
            volumes = {each for other in whole for each in reads.get(other, {other})}
            users, read = len(node.users), sum(value(volume).itemsize for volume in volumes)
            if is_float(node) and (users - 1) * read > (users + 1) * value(node).itemsize:
                found.append(node)
            else:
                reads[node] = volumes
    return found


def _sliced_wholes(stored: Collection[Node]) -> list[Node]:
    """Finds the tensors whose stored slices overlap, as when a layer runs on one window of frames after another.

    Inductor would copy each slice. Once the whole is stored in the right layout, they are only views.
    """
    elements = Counter[Node]()
    for node in stored:
        if packet(node) is aten.slice:
            elements[node.all_input_nodes[0]] += hint(value(node).numel())
    return [whole for whole, count in elements.items() if count > hint(value(whole).numel())]


def mark_stored_values(graph: Graph) -> None:
    stored = []
    for node in graph.nodes:
        if node.target in (*CONVOLUTIONS, ops.run_region, ops.fused_weight_gradient):
            # Other users then read these, where they would otherwise recompute them.
            stored += [other for other in node.all_input_nodes if _is_volume(other)]
        elif _is_volume(node) and read_pointwise(node):
            stored += [node] * (sum(packet(user) is aten._unsafe_index for user in node.users) > 1)
            operands = [other for other in node.all_input_nodes if is_tensor(other)]
            stored += [other for other in operands if not is_volume(other) and _is_recomputed(other)]
    for node in stored + _sliced_wholes(set(stored)) + _long_sums(graph, set(stored)):
        if node.op == "call_function":
            node.meta[REALIZE] = True


def compute_compared_values_once(graph: Graph) -> None:
    """Makes all the users of a compared value see the same bits.

    Inductor would recompute the value for each user, and skip its rounding to 16 bits for some of them.
    """
    mark_compared_values(graph)  # Fusion has added nodes, such as the bias of a convolution that falls back.
    for node in graph.nodes:
        if is_compared(node) and node.op == "call_function" and is_tensor(node):
            node.meta[ROUND_AS_EAGER] = True
            if len(node.users) > 1 and _is_recomputed(node):
                node.meta[REALIZE] = True
