"""The pass over one forward or backward graph."""

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph

from voxfuse.graph.anchors import Settings, read_anchor
from voxfuse.graph.backward import split_backward
from voxfuse.graph.fusion import fuse
from voxfuse.graph.nodes import aten, packet
from voxfuse.graph.report import Decision
from voxfuse.graph.rules import apply_rules

# What these compute depends on the strides of their input, which the rules do not keep.
_STRIDE_READERS = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.resize)


def rewrite(graph: Graph, settings: Settings) -> list[Decision]:
    decisions = []
    for call in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        decisions += split_backward(call, settings)
    if not any(map(read_anchor, graph.nodes)):
        return decisions
    reads_strides = any(packet(node) in _STRIDE_READERS for node in graph.nodes)
    rules = {} if reads_strides else apply_rules(graph, settings)

    seen = set()
    while anchor := next(filter(None, (read_anchor(node) for node in graph.nodes if node not in seen)), None):
        seen.add(anchor.node)
        if anchor.node.users:
            decisions.append(fuse(anchor, settings, rules.get(anchor.node, [])))
            stable_topological_sort(graph)
    return decisions
