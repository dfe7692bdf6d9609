"""Makes the tensors between a graph's convolutions channels-last, which every kernel reads and writes fastest.

It only sets the strides of fake values. Our kernels and Inductor's then write what those say, so nothing is converted.
"""

import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse._compat.fx import VISIBLE_OUTPUTS, detect_fake_mode
from voxfuse.graph.match.aten_ops import is_float, read_pointwise, unreshaped
from voxfuse.graph.match.convolution import CONVOLUTIONS, convolution_of
from voxfuse.graph.match.data_movement import is_movement
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    can_refresh,
    hint,
    is_channels_last,
    is_tensor,
    named_arguments,
    packet,
    reads_strides,
    refresh,
    results_of,
    shape,
    value,
)
from voxfuse.graph.post_grad.returned_views import returned_views_kept

_FEWEST_CHANNELS = 8


def _is_convolution(node: Node) -> bool:
    return node.target in CONVOLUTIONS and convolution_of(node) is not None


def _is_convolution_output(node: Node) -> bool:
    """Returns whether this is what a convolution or its dgrad writes."""
    if node.target is operator.getitem:
        return bool(node.args[1] == 0) and _is_convolution(node.all_input_nodes[0])
    return node.target is not ops.weight_gradient and is_tensor(node) and _is_convolution(node)


def _activations(convolution: Node) -> list[Node]:
    arguments = named_arguments(convolution)
    return [arguments[name] for name in ("input", "grad_output", "gradient") if name in arguments]


def _has_many_channels(node: Node) -> bool:
    sizes = [hint(size) for size in shape(node)] if is_tensor(node) else []
    return len(sizes) == 5 and sizes[1] >= _FEWEST_CHANNELS and max(sizes[2:]) > 1


def _before_convolutions(graph: Graph, passes: Callable[[Node], bool]) -> set[Node]:
    found = set[Node]()
    for node in reversed(graph.nodes):
        if _is_convolution(node):
            found.update(_activations(node))
        elif node in found and passes(node):
            found.update(node.all_input_nodes)
    return found


def _keeps_axes(node: Node) -> bool:
    return bool(read_pointwise(node)) or is_movement(node) or packet(node) in (aten.clone, aten.slice)


def _convert(node: Node, visible: list[int], kept: set[Node]) -> Node:
    """Inserts a channels-last copy and moves the node's users to it, so that Inductor writes only the copy."""
    output, results = node.graph.output_node(), results_of(node.graph)
    copy = Builder(node)(aten.clone.default, node, memory_format=torch.channels_last_3d)
    node.append(copy)
    node.replace_all_uses_with(copy, lambda user: user is not copy and user not in kept)
    output.args = (tuple(copy if r is node and i not in visible else r for i, r in enumerate(results)),)
    return copy


def prefer_channels_last(graph: Graph) -> None:
    """Changes only the tensors between the first convolution and the last. The graph's results keep their strides."""
    if any(map(_is_convolution, graph.nodes)) and not reads_strides(graph):
        with returned_views_kept(graph) as kept:
            _propagate(graph, kept)


def _propagate(graph: Graph, kept: set[Node]) -> None:
    results = results_of(graph)
    visible = graph.output_node().meta.get(VISIBLE_OUTPUTS, range(len(results)))
    saved = {result for index, result in enumerate(results) if index not in visible and is_tensor(result)}
    saved |= set(map(unreshaped, saved))
    read = {activation for node in filter(_is_convolution, graph.nodes) for activation in _activations(node)}
    upstream, following, changed = _before_convolutions(graph, lambda _: True), set[Node](), set[Node]()
    # Elsewhere, as after a permute, the second axis may not be the channels.
    feeding = {node for node in _before_convolutions(graph, _keeps_axes) if packet(node) is not aten.expand}
    fake_mode = detect_fake_mode([value(node) for node in read])

    for node in [node for node in graph.nodes if node not in kept]:
        if unreshaped(node).op == "placeholder" and _has_many_channels(node) and is_channels_last(node):
            following.add(node)
        elif node.op != "call_function" or (_is_convolution(node) and not is_tensor(node)):
            continue
        elif _is_convolution_output(node):
            if node in upstream and _has_many_channels(node):
                node.meta["val"] = torch.empty_like(value(node), memory_format=torch.channels_last_3d)
                following.add(node)
                changed.add(node)
        elif not following.isdisjoint(node.all_input_nodes) and node.target is not ops.weight_gradient:
            following.add(node)
            reorders = node.target is aten.clone.default and node in feeding and _has_many_channels(node)
            if reorders:
                node.update_kwarg("memory_format", torch.channels_last_3d)
            if reorders or (not changed.isdisjoint(node.all_input_nodes) and can_refresh(node)):
                refresh(node, fake_mode)
                changed.add(node)
            wanted = node in feeding or node in saved
            if wanted and is_float(node) and _has_many_channels(node) and not is_channels_last(node):
                copy = _convert(node, visible, kept)
                following.add(copy)
                changed.add(copy)
