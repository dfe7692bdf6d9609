"""Which values lie in memory whatever a kernel does, and which it could work out from one that does."""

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
    """A convolution after `reader` may yet get a prologue. One before it was left to PyTorch."""
    if is_reshape(user) or packet(user) in _VIEWS:
        return any(_needs_memory(other, reader) for other in user.users)
    if user is reader or packet(user) is aten.sym_size or (packet(user) in _READS_THROUGH_PROLOGUE and user > reader):
        return False
    return not (inductor_can_fuse(user) or is_movement(user))


def is_materialized(node: Node, reader: Node) -> bool:
    """Whether a value is written out, even if `reader` does not ask for it."""
    if any(_needs_memory(user, reader) for user in node.users):
        return True
    if is_reshape(node) or packet(node) in _VIEWS:
        return is_materialized(node.all_input_nodes[0], reader)
    if not (inductor_can_fuse(node) or is_movement(node)):
        return True
    # Such as a residual sum, which each user would otherwise work out from all its terms.
    return sum(map(is_tensor, node.users)) > 1 and sum(map(is_volume, node.all_input_nodes)) > 1


def is_copy(node: Node) -> bool:
    """Inductor too skips a cast between two values that it keeps in registers."""
    source = node.all_input_nodes[:1]
    return (is_cast(node) or is_reshape(node)) and is_float(source[0]) and same_shape(shape(source[0]), shape(node))


def convolutions_after(node: Node) -> int:
    """That could read a value through their prologues."""
    passing = [user for user in node.users if is_movement(user) or is_copy(user)]
    return sum(packet(user) in _READS_THROUGH_PROLOGUE for user in node.users) + sum(map(convolutions_after, passing))


@dataclass(frozen=True)
class Cone:
    """Values that depend on one volume, and otherwise on operands that are constant over it."""

    root: Node
    nodes: tuple[Node, ...]  # in the graph's order, without the root


def _volume_inputs(node: Node) -> set[Node]:
    """Of a pointwise node whose other inputs a kernel can read. Empty for any other."""
    variables = {other for other in node.all_input_nodes if read_constant(other) is None}
    volumes = set(filter(is_volume, variables))
    whole = all(same_shape(shape(volume), shape(node)) for volume in volumes)
    readable = all(is_float(other) and not is_random(other) for other in variables - volumes)
    return volumes if (read_pointwise(node) or is_copy(node)) and whole and readable else set()


def cone_of(top: Node, reader: Node, passes: Callable[[Node], object] = lambda _: False) -> Cone | None:
    """How `top` follows from a float tensor in memory. `passes` admits a node that all of the cone goes through."""
    frontier, nodes = {top}, list[Node]()
    while True:
        node, is_only = max(frontier), len(frontier) == 1
        if is_only and is_materialized(node, reader):
            return Cone(node, tuple(reversed(nodes))) if is_float(node) else None
        if not (inputs := {node.all_input_nodes[0]} if is_only and passes(node) else _volume_inputs(node)):
            return None
        frontier = (frontier - {node}) | inputs
        nodes.append(node)
