"""The pass over one forward or backward graph."""

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph

from voxfuse.graph.anchors import Settings, read_anchor
from voxfuse.graph.backward import split_backward
from voxfuse.graph.early import early_rules
from voxfuse.graph.fusion import fuse
from voxfuse.graph.nodes import aten, reads_strides
from voxfuse.graph.report import Decision
from voxfuse.graph.rules import apply_rules


def rewrite(graph: Graph, settings: Settings) -> list[Decision]:
    decisions = []
    for call in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        decisions += split_backward(call, settings)
    if not any(map(read_anchor, graph.nodes)):
        return decisions
    rules = {} if reads_strides(graph) else apply_rules(graph, settings)

    seen = set()
    while anchor := next(filter(None, (read_anchor(node) for node in graph.nodes if node not in seen)), None):
        seen.add(anchor.node)
        if anchor.node.users:
            decisions.append(fuse(anchor, settings, early_rules(anchor.node) + rules.get(anchor.node, [])))
            stable_topological_sort(graph)
    return decisions
