"""Applies the rewrite rules until none matches."""

from collections import defaultdict
from collections.abc import Callable

from torch.fx import Graph, Node

from voxfuse.graph import algebra, canonical
from voxfuse.graph.anchors import Settings
from voxfuse.graph.lineage import Lineage
from voxfuse.graph.nodes import Builder, is_tensor, replace
from voxfuse.graph.vocabulary import unreshaped

# A rule returns the node that replaces the one it was given, or None before it builds anything.
Rule = Callable[[Node, Builder, Lineage], Node | None]

RULES: tuple[Rule, ...] = (
    canonical.skip_identities,
    canonical.sink_reshape,
    canonical.split_reduction,
    algebra.merge_pools,
    algebra.average_before_affine,
    algebra.mean_before_convolution,
    algebra.fold_scales,
)


def _convolution_behind(node: Node, lineage: Lineage) -> Node:
    pending = [node]
    while (found := unreshaped(pending.pop(0))) not in lineage:
        pending += found.all_input_nodes
    return lineage.anchors[found].node


def apply_rules(graph: Graph, settings: Settings) -> dict[Node, list[str]]:
    """Returns the names of the rules that were applied behind each convolution."""
    applied: dict[Node, list[str]] = defaultdict(list)
    changed = True
    while changed:
        changed, lineage = False, Lineage(settings)
        for node in list(graph.nodes):
            lineage.learn(node)
            if node.op != "call_function" or not is_tensor(node) or not node.users:
                continue
            build = Builder(node)
            for rule in RULES:
                if replacement := rule(node, build, lineage):
                    names = applied[_convolution_behind(node, lineage)]
                    names.append(rule.__name__.replace("_", " "))
                    for built in build.built:
                        lineage.learn(built)
                    if rule is algebra.mean_before_convolution:
                        applied[replacement] = names
                    replace(node, replacement)
                    changed = True
                    break
    return applied
