"""Lifts 1D and 2D convolutions to five dimensions, so that no later pass knows of another rank.

An image becomes a volume of depth 1, and a signal a volume of one row. Whatever could fuse with the convolution is
lifted with it: pointwise operators, pads, `cat`, upsampling and pools. Views lead into that part of the graph and out
of it. Reductions stay as they are, since the rules of simplify/ see through a view.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from voxfuse.graph.match.aten_ops import emit_pool, has_pointwise_tag, is_reshape, read_pool, unreshaped
from voxfuse.graph.match.convolution import CONVOLUTIONS, RANK, SPATIAL_ARGUMENTS
from voxfuse.graph.match.data_movement import INDEXING
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    erase_if_dead,
    has_strides,
    is_tensor,
    named_arguments,
    packet,
    prims,
    same_shape,
    shape,
    value,
)
from voxfuse.ir.region import lifted


def _rank(node: Any) -> int:
    return len(shape(node)) if is_tensor(node) else 0


def _lifted_shape(sizes: Sequence[Any]) -> list[Any]:
    return [*sizes[:2], *[1] * (5 - len(sizes)), *sizes[2:]]


def _lifted_format(node: Node) -> torch.memory_format | None:
    if value(node).is_contiguous():
        return torch.contiguous_format
    return torch.channels_last_3d if value(node).is_contiguous(memory_format=torch.channels_last) else None


def _is_low_convolution(node: Node) -> bool:
    return node.target in CONVOLUTIONS and _rank(named_arguments(node)["weight"]) in (3, 4)


def _only_changes_rank(node: Node) -> bool:
    """Returns whether the node is a view that only adds or drops the axes of length 1 that lifting adds.

    PyTorch decomposes a 1D pool, for example, into a 2D pool between two such views.
    """
    if not is_reshape(node) or packet(node) is aten.clone:
        return False
    if {_rank(node), _rank(node.args[0])} not in ({3}, {4}, {3, 4}, {3, 5}, {4, 5}):
        return False
    return same_shape(*(_lifted_shape(shape(each)) for each in (node, node.all_input_nodes[0])))


def _is_pointwise(node: Node) -> bool:
    is_tagged = has_pointwise_tag(node) and not node.is_impure()
    return is_tagged or packet(node) in (prims.convert_element_type, aten.clone)


def _operands(node: Node) -> list[Node] | None:
    """Returns the inputs that are lifted with the node, or None if it cannot be lifted."""
    if node.op != "call_function":
        return None
    if _is_low_convolution(node) or _only_changes_rank(node):
        return [each for each in node.all_input_nodes if _rank(each) > 2]
    if (rank := _rank(node)) not in (3, 4):
        return None
    if pool := read_pool(node, rank - 2):
        return [pool.source]
    first, alike = node.all_input_nodes[:1], [each for each in node.all_input_nodes if _rank(each) == rank]
    if node.target is operator.getitem:
        return first if _is_low_convolution(first[0]) else None
    if _is_pointwise(node) or (packet(node) is aten.cat and alike == node.all_input_nodes):
        return alike
    if packet(node) is aten.constant_pad_nd:
        return first if len(named_arguments(node)["pad"]) <= 2 * (rank - 2) else None
    if packet(node) in INDEXING:
        indices = named_arguments(node)["indices"]
        is_spatial = indices[:2] == [None, None] and all(i is None or value(i).dtype == torch.int64 for i in indices)
        return first if is_spatial and _rank(first[0]) == rank else None
    return first if packet(node) in (aten.slice, aten.expand) and _rank(first[0]) == rank else None


def _around_convolutions(graph: Graph) -> set[Node]:
    """Returns the nodes that can be lifted, and that such nodes connect to a convolution."""
    pending, found = list(filter(_is_low_convolution, graph.nodes)), set[Node]()
    # The decomposition of a norm has five dimensions already, and would cut off what follows it.
    pending += [node for node in graph.nodes if pending and _only_changes_rank(node) and _rank(node.args[0]) == 5]
    # A causal decoder upsamples its first frame as an image, and then joins it to the others.
    frames = [node for node in graph.nodes if _only_changes_rank(node) and _rank(node) == 5]
    pending += [node for node in frames if packet(unreshaped(node)) in INDEXING]
    while pending:
        if (node := pending.pop()) not in found and (operands := _operands(node)) is not None:
            found.add(node)
            # A max pool hands its values on through getitem.
            users = [each for user in node.users for each in (user, *user.users) if node in (_operands(each) or ())]
            pending += [*operands, *users]
    return found


class _Lifter:
    def __init__(self) -> None:
        self._volumes: dict[Node, Node] = {}  # For a node of lower rank, this holds the same tensor in five dimensions.

    def _volume(self, node: Node, rank: int, build: Builder) -> Node:
        """Lifts an operand of an operator of this rank. One that has only spatial axes broadcasts as it is."""
        if _rank(node) == 5 or _rank(node) <= rank - 2:
            return node
        if _rank(node) < rank:
            return self._volume(build(aten.unsqueeze.default, node, 0), rank, build)
        if node not in self._volumes:
            volume = node
            for _ in range(5 - rank):
                volume = build(aten.unsqueeze.default, volume, 2)
            self._volumes[node] = volume
        return self._volumes[node]

    def _convolution(self, node: Node, build: Builder) -> Node:
        arguments = named_arguments(node)
        rank = _rank(arguments["weight"])
        for name, argument in arguments.items():
            if name in SPATIAL_ARGUMENTS:
                arguments[name] = list(lifted(argument, rank - 2, SPATIAL_ARGUMENTS[name]))
            elif _rank(argument) == rank:
                arguments[name] = self._volume(argument, rank, build)
        result = build(node.target, *arguments.values())
        result.meta[RANK] = rank - 2
        return result

    def _lifted(self, node: Node, build: Builder) -> Node:
        rank, (first, *others) = _rank(node), node.args
        if _is_low_convolution(node):
            return self._convolution(node, build)
        if _only_changes_rank(node):
            return self._volume(node.all_input_nodes[0], _rank(first), build)
        if pool := read_pool(node, rank - 2):
            return emit_pool(build, pool.kind, self._volume(pool.source, rank, build), pool.window)
        if node.target is operator.getitem:
            return build(operator.getitem, self._volumes[node.all_input_nodes[0]], *others)

        def volumes(arguments: Any) -> Any:
            return map_arg(arguments, lambda each: self._volume(each, rank, build))

        if _is_pointwise(node):
            is_last = node.kwargs.get("memory_format") == torch.channels_last
            keywords = {**node.kwargs, **({"memory_format": torch.channels_last_3d} if is_last else {})}
            return build(node.target, *volumes(node.args), **keywords)
        arguments = named_arguments(node)
        if "dim" in arguments:
            axis = arguments["dim"] % rank
            arguments["dim"] = axis + (5 - rank) * (axis >= 2)
        if "indices" in arguments:
            arguments["indices"] = [None] * (5 - rank) + list(arguments["indices"])
        if "size" in arguments:
            arguments["size"] = _lifted_shape(arguments["size"])
            arguments.pop("implicit")
        return build(node.target, volumes(first), *list(arguments.values())[1:])

    def lift(self, node: Node) -> None:
        tensor = node if is_tensor(node) else node.all_input_nodes[0]
        build = Builder(tensor, before=node)
        volume = result = self._lifted(node, build)
        if is_tensor(node):
            result = _lowered(volume, _rank(node), build)
            # PyTorch has no channels-last for signals, and an axis of length 1 can hide it, so strides may differ.
            if not has_strides(result, value(node).stride()) and (layout := _lifted_format(node)):
                volume = build(aten.clone.default, volume, memory_format=layout)
                result = _lowered(volume, _rank(node), build)
        for built in build.built:
            built.meta.update({key: each for key, each in node.meta.items() if key not in ("val", "tensor_meta")})
        if is_tensor(node):
            node.replace_all_uses_with(result)
            self._volumes[result] = volume
        else:
            # The gradient of the bias has one axis, so it is not lifted, but its call is.
            node.replace_all_uses_with(volume, lambda user: _rank(user) < 3)
        self._volumes[node] = volume


def _lowered(volume: Node, rank: int, build: Builder) -> Node:
    for _ in range(5 - rank):
        volume = build(aten.squeeze.dim, volume, 2)
    return volume


def lift_to_volumes(graph: Graph) -> None:
    if not (chosen := _around_convolutions(graph)):
        return
    lifter, before = _Lifter(), set(graph.nodes)
    for node in [node for node in graph.nodes if node in chosen]:
        lifter.lift(node)
    for node in reversed(list(graph.nodes)):
        if node in chosen or node not in before:
            erase_if_dead(node)
