"""Finds which values are materialised in any case, and which ones a kernel could recompute from those."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from voxfuse.graph.match.aten_ops import (
    inductor_can_fuse,
    is_cast,
    is_float,
    is_random,
    is_reshape,
    read_constant,
    read_pointwise,
)
from voxfuse.graph.match.data_movement import is_movement
from voxfuse.graph.match.nodes import aten, is_tensor, is_volume, packet, same_shape, shape

_VIEWS = (aten.slice, aten.select, aten.permute)
_READS_THROUGH_PROLOGUE = (aten.convolution, aten.convolution_backward)


def _needs_memory(user: Node, reader: Node) -> bool:
    """Returns whether this user needs its input materialised.

    Convolutions are fused in order. So one after `reader` may yet get a prologue, and one before it fell back.
    """
    if is_reshape(user) or packet(user) in _VIEWS:
        return any(_needs_memory(other, reader) for other in user.users)
    if user is reader or packet(user) is aten.sym_size or (packet(user) in _READS_THROUGH_PROLOGUE and user > reader):
        return False
    return not (inductor_can_fuse(user) or is_movement(user))


def is_materialized(node: Node, reader: Node) -> bool:
    """Returns whether a value is written to memory even if the convolution `reader` does not need it there."""
    if any(_needs_memory(user, reader) for user in node.users):
        return True
    if is_reshape(node) or packet(node) in _VIEWS:
        return is_materialized(node.all_input_nodes[0], reader)
    if not (inductor_can_fuse(node) or is_movement(node)):
        return True
    # A residual sum with several users is one example. Each user would otherwise recompute it from all its terms.
    return sum(map(is_tensor, node.users)) > 1 and sum(map(is_volume, node.all_input_nodes)) > 1


def is_copy(node: Node) -> bool:
    """Returns whether the node is a float cast or a copy that keeps the shape.

    A kernel may skip such a node, as Inductor skips a cast between two values that it keeps in registers.
    """
    source = node.all_input_nodes[:1]
    return (is_cast(node) or is_reshape(node)) and is_float(source[0]) and same_shape(shape(source[0]), shape(node))


def convolutions_after(node: Node) -> int:
    """Counts the convolutions that read this value, directly or through data movement that a prologue can fuse."""
    passing = [user for user in node.users if is_movement(user) or is_copy(user)]
    return sum(packet(user) in _READS_THROUGH_PROLOGUE for user in node.users) + sum(map(convolutions_after, passing))


@dataclass(frozen=True)
class Cone:
    """Holds a pointwise subgraph with one full-size input, the root. Its other operands do not vary in space."""

    root: Node
    nodes: tuple[Node, ...]  # These are in the graph's order, and leave out the root.
    partner: Node | None = None  # This is a second full-size input, which only `paired_cone_of` finds.


def _volume_inputs(node: Node) -> set[Node]:
    """Returns the full-size inputs of a pointwise node, or an empty set if a kernel could not recompute the node."""
    variables = {other for other in node.all_input_nodes if read_constant(other) is None}
    volumes = set(filter(is_volume, variables))
    whole = all(same_shape(shape(volume), shape(node)) for volume in volumes)
    readable = all(is_float(other) and not is_random(other) for other in variables - volumes)
    return volumes if (read_pointwise(node) or is_copy(node)) and whole and readable else set()


def cone_of(top: Node, reader: Node, passes: Callable[[Node], object] = lambda _: False) -> Cone | None:
    """Returns the subgraph that computes `top` from one materialised float tensor, if there is one.

    `passes` admits a node that is not pointwise, such as an upsampling, if every path from the root goes through it.
    """
    frontier, nodes = {top}, list[Node]()
    while True:
        node, is_only = max(frontier), len(frontier) == 1
        if is_only and is_materialized(node, reader):
            return Cone(node, tuple(reversed(nodes))) if is_float(node) else None
        if not (inputs := {node.all_input_nodes[0]} if is_only and passes(node) else _volume_inputs(node)):
            return None
        frontier = (frontier - {node}) | inputs
        nodes.append(node)


def paired_cone_of(top: Node, reader: Node) -> Cone | None:
    """Returns the subgraph that computes `top` from two materialised float tensors, if `reader` alone needs it.

    Each reader would load both tensors in place of one, so two readers lose about as much as the pass costs.
    """
    if len(top.users) > 1 or convolutions_after(top) > 1:
        return None
    frontier, nodes, roots = {top}, list[Node](), list[Node]()
    while frontier and len(roots) <= 2:
        frontier.remove(node := max(frontier))
        if is_materialized(node, reader):
            roots.append(node)
        elif inputs := _volume_inputs(node):
            frontier |= inputs
            nodes.append(node)
        else:
            return None
    return Cone(roots[0], tuple(reversed(nodes)), roots[1]) if len(roots) == 2 and all(map(is_float, roots)) else None
