"""Keeps PyTorch's strides for a result that is a view, and keeps it in the memory of the results that it overlaps.

Inductor restores only the order of such a result's axes. So a slice of a tensor that we made channels-last would keep
its gaps, and a view that needs another order would be copied apart from its base.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import Graph, Node

from voxfuse._compat.fx import REALIZE, visible_results
from voxfuse.graph.match.aliasing import is_view
from voxfuse.graph.match.nodes import Builder, aten, axes_by_stride, erase_if_dead, has_strides, value


def _copy_like(node: Node, like: Tensor) -> Node:
    """Inductor works out the fake values of new nodes again, so the operators themselves must give the strides."""
    build, order = Builder(node, node.next), axes_by_stride(like.stride())
    dense = build(aten.clone.default, build(aten.permute.default, node, order), memory_format=torch.contiguous_format)
    restored = build(aten.permute.default, dense, sorted(range(like.dim()), key=order.__getitem__))
    copy = build(aten.mul.Tensor, restored, 1)  # Unlike a clone, a product is never dropped.
    copy.meta[REALIZE] = True
    return copy


@contextmanager
def returned_views_kept(graph: Graph) -> Iterator[set[Node]]:
    """Yields the nodes that lead from a base tensor to a returned view. The block may restride any other node."""
    output, copies, bases = graph.output_node(), dict[Node, Node](), dict[Node, Tensor]()

    def own_copy(node: Node) -> Node:
        if not is_view(node):
            bases[node] = value(node)
            return node
        if node not in copies:
            source = own_copy(node.all_input_nodes[0])
            with graph.inserting_before(output):
                copies[node] = graph.node_copy(node, lambda each: source if each is node.args[0] else each)
        return copies[node]

    for result in dict.fromkeys(filter(is_view, visible_results(graph))):
        output.replace_input_with(result, own_copy(result))
    kept = {output, *copies.values()}
    yield kept
    for base, before in bases.items():
        if not has_strides(base, before.stride()):
            base.replace_all_uses_with(_copy_like(base, before), kept.__contains__)
    for node in reversed(copies):
        erase_if_dead(node)
