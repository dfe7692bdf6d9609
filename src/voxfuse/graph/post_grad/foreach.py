"""Puts a graph's small pointwise work into a few launches at its start and at its end.

A network has several such values for each layer: casts of parameters, the scales of norms, the last sum of a bias's
gradient. A launch for each takes the host far longer than it takes the GPU.
"""

import operator
from collections import Counter
from math import prod

from torch.fx import Graph, Node

from voxfuse._compat.fx import FUSES_WITH_NOTHING, REALIZE
from voxfuse.graph.match.aliasing import base_of
from voxfuse.graph.match.aten_ops import inductor_can_fuse, is_float, is_reshape, read_pointwise, unreshaped
from voxfuse.graph.match.nodes import Builder, aten, shape

# This is for Inductor. Triton compiles a batch of this many tensors in a second, and one of 250 in ten or more.
BATCHING = {"combo_kernel_max_num_args": 96}
_MOST_ELEMENTS = 2**20
_FEWEST_VALUES = 4


def _is_small(node: Node) -> bool:
    is_static = is_float(node) and all(type(size) is int for size in shape(node))
    return is_static and 0 < prod(shape(node)) <= _MOST_ELEMENTS


def _together(values: list[Node], before: Node, sources: set[Node]) -> None:
    """Passes the values through a foreach multiplication by 1, so that Inductor computes many in one kernel."""
    build = Builder(values[0], before)
    batch = build(aten._foreach_mul.Scalar, values, 1)
    batch.meta[FUSES_WITH_NOTHING] = True
    for index, node in enumerate(values):
        result = build(operator.getitem, batch, index)
        node.replace_all_uses_with(result, lambda user: user is not batch and user not in sources)


def _batch_first_values(graph: Graph) -> None:
    """Batches the small values that depend only on the graph's inputs, and that would be materialised anyway."""
    early, values = set(graph.find_nodes(op="placeholder")), dict[Node, None]()
    for node in graph.nodes:
        is_elementwise = read_pointwise(node) or is_reshape(node) or node.target is aten.expand.default
        if is_elementwise and _is_small(node) and early.issuperset(node.all_input_nodes):
            early.add(node)
            is_written = node.meta.get(REALIZE) or not all(map(inductor_can_fuse, node.users))
            if is_written and read_pointwise(unreshaped(node)):
                values[unreshaped(node)] = None
    if len(values) < _FEWEST_VALUES:
        return
    sources = set(values)
    for node in reversed(graph.nodes):
        if node in sources:
            sources.update(other for other in node.all_input_nodes if other.op != "placeholder")
    first = next(node for node in graph.nodes if node.op != "placeholder" and node not in sources)
    for node in sorted(sources):
        first.prepend(node)
        node.meta.pop(REALIZE, None)
    _together(list(values), first, sources)


def _batch_last_values(graph: Graph) -> None:
    """Batches the small results that nothing in the graph reads."""
    output = graph.output_node()
    late = {output}
    for node in reversed(graph.nodes):
        if (is_reshape(node) or inductor_can_fuse(node)) and _is_small(node) and late.issuperset(node.users):
            late.add(node)
    # The batch would give a result and a view of it separate memory.
    sharers = Counter(map(base_of, output.all_input_nodes))
    values = [
        node for node in output.all_input_nodes if late >= {node, unreshaped(node)} and sharers[base_of(node)] == 1
    ]
    if len(values) >= _FEWEST_VALUES:
        _together(values, output, late - {output})


def batch_small_values(graph: Graph) -> None:
    _batch_first_values(graph)
    _batch_last_values(graph)
