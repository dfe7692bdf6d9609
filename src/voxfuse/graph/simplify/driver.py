"""Applies the rewrite rules until none matches."""

from collections.abc import Callable

from torch.fx import Graph, Node

from voxfuse.config import CompileSettings
from voxfuse.graph.match.aten_ops import unreshaped
from voxfuse.graph.match.convolution import note_rule, read_conv_node
from voxfuse.graph.match.nodes import Builder, is_tensor, reads_strides, replace
from voxfuse.graph.match.provenance import Provenance
from voxfuse.graph.simplify import algebra, canonicalize, monotone, pooled_filters

# A rule returns the node that replaces the one it was given, or None before it builds anything.
Rule = Callable[[Node, Builder, Provenance], Node | None]

RULES: tuple[Rule, ...] = (
    canonicalize.skip_identities,
    canonicalize.sink_reshape,
    canonicalize.split_reduction,
    algebra.reduce_before_slicing,
    algebra.merge_pools,
    algebra.average_before_affine,
    monotone.select_before_monotone,
    algebra.mean_before_convolution,
    algebra.fold_scales,
    pooled_filters.pool_the_filter,
)


def _convolution_behind(node: Node, provenance: Provenance) -> Node:
    pending = [node]
    while (found := unreshaped(pending.pop(0))) not in provenance:
        pending += found.all_input_nodes
    return provenance.convs[found].node


def simplify(graph: Graph, settings: CompileSettings) -> None:
    if reads_strides(graph) or not any(map(read_conv_node, graph.nodes)):
        return
    changed = True
    while changed:
        changed, provenance = False, Provenance(settings)
        for node in list(graph.nodes):
            provenance.learn(node)
            if node.op != "call_function" or not is_tensor(node) or not node.users:
                continue
            build = Builder(node)
            for rule in RULES:
                if replacement := rule(node, build, provenance):
                    convolution = _convolution_behind(node, provenance)
                    note_rule(convolution, rule.__name__.replace("_", " "))
                    for built in build.built:
                        provenance.learn(built)
                        if read_conv_node(built):
                            built.meta["custom"] = convolution.meta["custom"]
                    replace(node, replacement)
                    changed = True
                    break
