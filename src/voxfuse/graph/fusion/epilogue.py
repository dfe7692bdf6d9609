"""Grows a convolution's fusion group, which says what nodes its epilogue computes and what values it stores."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from voxfuse.graph.fusion.pool_tail import PoolTail, tail_of
from voxfuse.graph.match.aten_ops import (
    CHANNELS,
    IN_PLANE,
    inductor_can_fuse,
    is_float,
    is_pool,
    is_random,
    pointwise_operation,
    read_constant,
    read_pointwise,
    read_pool,
    read_reduction,
)
from voxfuse.graph.match.comparisons import is_compared
from voxfuse.graph.match.convolution import ConvNode
from voxfuse.graph.match.materialization import cone_of, is_materialized
from voxfuse.graph.match.nodes import is_volume, packet, padded_shape, same, same_shape, shape, value
from voxfuse.graph.match.provenance import lies_on, normalises_row, reduces_channels
from voxfuse.graph.simplify.canonicalize import is_canonical, is_over_volume

_NEEDS_STATISTIC = "it needs a statistic of the whole output first"
_NO_STAGE = "kernels have no stage for it"


@dataclass
class FusionGroup:
    conv: ConvNode
    members: dict[Node, None] = field(default_factory=dict)  # These are unreduced in space, in the graph's order.
    reduced: dict[Node, Node] = field(default_factory=dict)  # This maps each pool or statistic to its input.
    # This maps the sum that a softmax divides by to its maximum. Both are also among the `reduced`.
    softmax_sums: dict[Node, Node] = field(default_factory=dict)
    tails: dict[Node, PoolTail] = field(default_factory=dict)  # Each pool among the `reduced` has one.
    borrowed: set[Node] = field(default_factory=set)  # The epilogue recomputes these operands.
    stored: list[Node] = field(default_factory=list)
    refusals: dict[Node, str] = field(default_factory=dict)  # This says why a member's user is not fused.

    def outside_users(self, member: Node) -> list[Node]:
        return [user for user in member.users if user in self.refusals or user.op == "output"]

    def waiting(self) -> set[Node]:
        """Returns the nodes that need a statistic first, and those that follow from them pointwise, as a residual."""
        found = {node for node, reason in self.refusals.items() if reason == _NEEDS_STATISTIC}
        pending = list(found)
        while pending:
            following = {user for user in pending.pop().users if read_pointwise(user)} - found
            found |= following
            pending += following
        return found

    def row_norms(self) -> list[Node]:
        return list(filter(normalises_row, self.members))

    def reductions_after_pools(self) -> list[Node]:
        return [node for tail in self.tails.values() for node in tail.reductions()]

    def reductions(self) -> list[Node]:
        of_channels = filter(reduces_channels, self.members)
        return [*of_channels, *self.row_norms(), *self.reduced, *self.reductions_after_pools()]

    def is_of_rows(self, member: Node) -> bool:
        """Returns whether a value has one element for each row. A kernel can neither store nor reduce such a one."""
        return len(shape(member)) == 5 and not same(shape(member)[4], shape(self.conv.node)[4])

    def costly(self) -> list[Node]:
        """Returns the nodes that take registers or restrict the tiling, in the graph's order."""
        members = [node for node in self.members if node is not self.conv.node]
        with_operands = [node for node in members if not self.members.keys() >= set(node.all_input_nodes)]
        with_operands += [node for tail in self.tails.values() for node in tail.with_operands()]
        return sorted({*with_operands, *self.reductions()})


def is_random_mask(operand: Node) -> bool:
    """Inductor's pass draws the numbers in registers, and a kernel of ours would need them written out."""
    return any(map(is_random, [operand, *operand.all_input_nodes]))


def _operand_refusal(operand: Node, conv: ConvNode, descendants: Collection[Node]) -> str | None:
    if is_random_mask(operand):
        return "it draws random numbers"
    if not is_float(operand) or value(operand).device != value(conv.node).device:
        return "an operand is not a float tensor on the same device"
    if operand in descendants:
        # A norm's gradient has a full-size term that depends on the kernel only through the statistics.
        cone = is_volume(operand) and cone_of(operand, conv.node)
        waits = not is_volume(operand) or (cone and cone.root not in descendants)
        return _NEEDS_STATISTIC if waits else "an operand comes from outside the kernel but depends on it"
    is_recomputed = inductor_can_fuse(operand) and all(map(inductor_can_fuse, operand.users))
    if is_volume(operand) and lies_on(operand, conv) and is_recomputed and not is_materialized(operand, conv.node):
        return "a full-size operand would have to be written to memory first"
    return None


def _borrowable(operand: Node, conv: ConvNode, descendants: Collection[Node]) -> tuple[Node, ...]:
    """Returns the nodes with which the epilogue can recompute a full-size operand from a materialised tensor.

    An activation's derivative in the backward pass is one such operand.
    """
    if operand in descendants or not is_volume(operand) or not lies_on(operand, conv):
        return ()
    cone = cone_of(operand, conv.node)
    return cone.nodes if cone and not (is_random(cone.root) or any(map(is_compared, cone.nodes))) else ()


def _pointwise_refusal(node: Node, group: FusionGroup, descendants: Collection[Node]) -> str | None:
    variables = [other for other in node.all_input_nodes if read_constant(other) is None]
    operands = [other for other in variables if other not in group.members]
    borrowed = [earlier for operand in operands for earlier in _borrowable(operand, group.conv, descendants)]
    operands += [other for earlier in borrowed for other in earlier.all_input_nodes if read_constant(other) is None]
    for operand in operands:
        if operand not in borrowed and (refusal := _operand_refusal(operand, group.conv, descendants)):
            return refusal
    is_like_source = any(other in group.members and same_shape(shape(other), shape(node)) for other in variables)
    keeps_positions = is_like_source or lies_on(node, group.conv)
    if not keeps_positions or not any(same(padded_shape(v)[1], shape(node)[1]) for v in variables):
        return "it broadcasts the convolution's output to a larger shape"
    group.borrowed.update(borrowed)
    return None


def _reduction_refusal(node: Node) -> str | None:
    reduction = read_reduction(node)
    assert reduction
    if not is_canonical(node, reduction) or (reduction.axes == CHANNELS and not reduces_channels(node)):
        return "kernels have no such reduction over these axes"
    if reduction.axes in IN_PLANE and len(reduction.source.users) > 1:
        return "its input is needed elsewhere, and one pass serves both"
    return None


def _grow(group: FusionGroup, banned: Mapping[Node, str], takes_rows: bool) -> None:
    conv = group.conv.node
    descendants = {conv}
    group.members[conv], node = None, conv
    while (node := node.next).op != "output":
        if descendants.isdisjoint(node.all_input_nodes):
            continue
        descendants.add(node)
        sources = [other for other in node.all_input_nodes if other in group.members]
        if not sources or packet(node) is torch.ops.aten.sym_size:
            continue
        # A max pool hands its values on through getitem.
        result = next((user for user in node.users if packet(user) is operator.getitem and user.args[1] == 0), node)
        reduction = read_reduction(node)
        is_row_norm = takes_rows and normalises_row(node) and reduction and is_canonical(node, reduction)
        if result in banned:
            refusal: str | None = banned[result]
        elif is_row_norm:
            refusal = None
        elif read_pointwise(node):
            refusal = _pointwise_refusal(node, group, descendants)
        elif group.is_of_rows(sources[0]):
            refusal = _NO_STAGE
        elif is_pool(node):
            refusal = None if read_pool(result) else "its windows overlap or are padded, or its indices are needed"
        else:
            refusal = _reduction_refusal(node) if reduction else _NO_STAGE

        if refusal:
            group.refusals[node] = refusal
        elif read_pointwise(node) or reduces_channels(node) or is_row_norm:
            group.members[node] = None
        else:
            group.reduced[result] = sources[0]
    for pool in filter(read_pool, group.reduced):
        group.tails[pool] = tail_of(pool, banned, lambda other: not _operand_refusal(other, group.conv, descendants))


def _repeats(argument: Any, own: Any, group: FusionGroup) -> bool:
    """Returns whether an argument is the group's own, or is computed alike by a second run of the convolution."""
    if argument == own or not (isinstance(argument, Node) and isinstance(own, Node) and own in group.members):
        return bool(argument == own)
    is_alike = (argument.target, argument.kwargs, len(argument.args)) == (own.target, own.kwargs, len(own.args))
    return is_alike and all(_repeats(a, b, group) for a, b in zip(argument.args, own.args, strict=True))


def _add_softmax_sums(group: FusionGroup, banned: Collection[Node]) -> None:
    """Finds each sum of exp(x - max(x)) over a volume, which an epilogue gathers together with that maximum."""
    for top, source in list(group.reduced.items()):
        differences = [user for user in top.users if pointwise_operation(user) == "Subtract" and read_pointwise(user)]
        differences = [each for each in differences if each.args[1] is top and _repeats(each.args[0], source, group)]
        powers = [user for each in differences for user in each.users if pointwise_operation(user) == "Exp"]
        for total in (user for each in powers for user in each.users):
            if is_over_volume(top, "Max") and is_over_volume(total, "Sum") and total not in banned:
                group.reduced[total], group.softmax_sums[total] = source, top


def _is_worth_storing(member: Node, group: FusionGroup) -> bool:
    """Returns whether the epilogue should store a value that is needed outside the group.

    It cannot store booleans. A value in a larger dtype than the convolution's output is cheaper to recompute.
    """
    call = read_pointwise(member)
    if not call or not is_float(member) or is_compared(member):
        return is_float(member)
    if call.operation == "Cast":
        return bool(value(call.arguments[0]).itemsize >= value(member).itemsize)
    is_wider = _is_wider(member, group.conv.node)
    return not (is_wider and all(map(inductor_can_fuse, group.outside_users(member))))


def _is_wider(member: Node, conv: Node) -> bool:
    return same(shape(member)[1], shape(conv)[1]) and value(member).itemsize > value(conv).itemsize


def _choose_stores(group: FusionGroup) -> None:
    """Fills `group.stored`. A member that is not stored stays in the graph, where Inductor computes it if needed."""
    wanted, left_in_graph = set[Node](), set[Node]()
    for member in reversed(group.members):
        if group.outside_users(member) or not left_in_graph.isdisjoint(member.users):
            (wanted if _is_worth_storing(member, group) else left_in_graph).add(member)

    available = set[Node]()
    for member in group.members:
        sources = [other for other in member.all_input_nodes if other in group.members]
        follows_stores = bool(sources) and available.issuperset(sources) and not is_compared(member)
        if member in wanted and not (follows_stores and all(map(inductor_can_fuse, group.outside_users(member)))):
            group.stored.append(member)
        if member in wanted or follows_stores:
            available.add(member)


def grow_group(conv: ConvNode, banned: Mapping[Node, str]) -> FusionGroup:
    """`banned` maps the nodes that must stay outside to the reasons, for `explain`.

    A norm over rows joins only as a whole, since the pass that finished a part of it could do all of it.
    """
    for takes_rows in (not banned, False):
        group = FusionGroup(conv)
        _grow(group, banned, takes_rows)
        _add_softmax_sums(group, banned)
        _choose_stores(group)
        of_rows = filter(group.is_of_rows, group.members)
        if not any(group.outside_users(member) or member in group.stored for member in of_rows):
            break
    return group
