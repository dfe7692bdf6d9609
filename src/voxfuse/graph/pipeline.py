"""The pass over one forward or backward graph."""

from torch.fx import Graph

from voxfuse._compat.fx import stable_topological_sort
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.backward import split_backward
from voxfuse.graph.fusion.fuse import fuse
from voxfuse.graph.match.convolution import read_conv_node
from voxfuse.graph.match.nodes import aten, reads_strides
from voxfuse.graph.pre_grad.norms import early_rules
from voxfuse.graph.report import Decision
from voxfuse.graph.simplify.driver import apply_rules


def rewrite(graph: Graph, settings: CompileSettings) -> list[Decision]:
    decisions = []
    for call in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        decisions += split_backward(call, settings)
    if not any(map(read_conv_node, graph.nodes)):
        return decisions
    rules = {} if reads_strides(graph) else apply_rules(graph, settings)

    seen = set()
    while conv := next(filter(None, (read_conv_node(node) for node in graph.nodes if node not in seen)), None):
        seen.add(conv.node)
        if conv.node.users:
            decisions.append(fuse(conv, settings, early_rules(conv.node) + rules.get(conv.node, [])))
            stable_topological_sort(graph)
    return decisions
