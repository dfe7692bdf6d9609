"""Finds the values that must be computed only once, because a graph looks for exact ties between them.

`heat == heat.amax()` finds its peak only if both sides see the same bits of `heat`. Our kernels, Inductor's kernels
and a backward pass that recomputes a value all round differently. The same holds for `(top - heat).sqrt()`, which
gives NaN if `top` is too small by one bit.
"""

import operator

from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse._compat.fx import is_from_backward, visible_results
from voxfuse.graph.match.aliasing import is_view
from voxfuse.graph.match.aten_ops import has_pointwise_tag, is_reshape
from voxfuse.graph.match.data_movement import is_movement
from voxfuse.graph.match.nodes import aten, is_tensor, is_volume, packet, prims, title, value

_COMPARED = "voxfuse compared"
MAY_BE_INEXACT = "voxfuse may be inexact"  # This key of a node's meta marks a maximum that no element has to equal.
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.isin, aten.searchsorted)
# These pick some of their input's elements by comparing them.
_SELECTIONS = (
    *(aten.amax, aten.amin, aten.max, aten.min, aten.aminmax, aten.argmax, aten.argmin, aten.cummax, aten.cummin),
    *(aten.sort, aten.topk, aten.kthvalue, aten.median, aten.nanmedian, aten.mode),
    *(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, prims._low_memory_max_pool_with_offsets),
    *(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d),
)
_MOVES = (
    *(operator.getitem, prims.convert_element_type, prims.rev, aten.gather, aten.repeat),
    *(aten.split, aten.split_with_sizes, aten.unbind),
)
# These subtract a maximum only to keep exp from overflowing, and any number near it would do.
_SHIFT_INVARIANT = ("softmax", "log_softmax", "safe_softmax", "logsumexp")

# A route pairs a tensor that a value derives from elementwise with the last selection on the way, if there is one.
Route = tuple[Node, Node | None]


def _is_selection(node: Node) -> bool:
    return packet(node) in _SELECTIONS and title(node) not in _SHIFT_INVARIANT and MAY_BE_INEXACT not in node.meta


def _keeps_elements(node: Node) -> bool:
    """Returns whether ties survive the node. They do not survive a sum, a matrix product or a boolean result."""
    passes = has_pointwise_tag(node) or is_view(node) or is_reshape(node) or is_movement(node) or packet(node) in _MOVES
    return passes and (not is_tensor(node) or value(node).is_floating_point())


def _may_be_fused(node: Node) -> bool:
    """A kernel of ours may also compute a value of one position: a global mean, or a convolution after one."""
    return node.target in (aten.convolution.default, ops.convolve) or any(map(is_volume, node.all_input_nodes))


def _tied_sources(node: Node, sides: list[set[Route]]) -> set[Node]:
    """Returns the tensors that two of the node's operands both follow from, in a way that can make them equal."""
    is_comparison = packet(node) in _COMPARISONS
    if not (is_comparison or node.op == "output" or (has_pointwise_tag(node) and not is_from_backward(node))):
        return set()
    pairs = ((a, b) for index, side in enumerate(sides) for other in sides[:index] for a in side for b in other)
    return {a[0] for a, b in pairs if a[0] is b[0] and (is_comparison or a[1] is not b[1])}


def find_ties(graph: Graph) -> tuple[set[Node], set[Node]]:
    """Returns the nodes at which values may tie, and the values that lead to them.

    The graph's output counts as such a node, since the caller may compare two results.
    """
    routes, meetings, compared = dict[Node, set[Route]](), set[Node](), set[Node]()

    def follow_back(node: Node, sources: set[Node]) -> None:
        pending, seen = [node], set[Node]()
        while pending:
            if (each := pending.pop()) not in seen and any(source in sources for source, _ in routes.get(each, ())):
                seen.add(each)
                pending += each.all_input_nodes if each not in sources else []
        compared.update(seen)

    for node in graph.nodes:
        inputs = visible_results(graph) if node.op == "output" else node.all_input_nodes
        operands = [operand for operand in inputs if operand in routes]
        if sources := _tied_sources(node, [routes[operand] for operand in operands]):
            meetings.add(node)
            for operand in operands:
                follow_back(operand, sources)
        incoming = {route for operand in operands for route in routes[operand]}
        if is_volume(node):  # A statistic that is spread over a volume ties with none of its elements.
            incoming = {(source, selection) for source, selection in incoming if is_volume(source)}
        if incoming and _is_selection(node):
            routes[node] = {(source, node) for source, _ in incoming}
        elif incoming and _keeps_elements(node):
            routes[node] = incoming
        elif is_tensor(node) and value(node).is_floating_point() and (is_volume(node) or _may_be_fused(node)):
            routes[node] = {(node, None)}
    return meetings, compared


def mark_compared_values(graph: Graph) -> None:
    for node in find_ties(graph)[1]:
        node.meta[_COMPARED] = True


def is_compared(node: Node) -> bool:
    return bool(node.meta.get(_COMPARED))
