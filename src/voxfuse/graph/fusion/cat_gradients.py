"""Computes the gradient of each piece of a `cat` along the channels with a dgrad of its own.

A U-Net needs the gradient of a skip connection much later than that of the piece beside it. As slices of one tensor,
both would stay in memory until then, and no epilogue could fuse what follows either.
"""

import dataclasses

import torch
from torch.fx import Graph, Node

from voxfuse.config import DTYPE_NAMES, CompileSettings
from voxfuse.graph.fusion.backward import is_dgrad
from voxfuse.graph.match.aliasing import base_of
from voxfuse.graph.match.convolution import ConvNode, read_conv_node
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    device_of,
    layout_hint,
    named_arguments,
    order_of,
    replace,
    shape,
    value,
)
from voxfuse.ir.region import Region
from voxfuse.ops.timers import CostModel

_LARGEST_WHOLE_BYTES = 2**27  # A gradient up to this size adds too little to the peak to be worth further launches.
# The separate kernels may be estimated this much slower, since later kernels then read dense tensors.
_LARGEST_SLOWDOWN = 1.15


def _channels_of(user: Node) -> range | None:
    """Returns the channels that a slice takes, or None for any other user."""
    if user.target is not aten.slice.Tensor:
        return None
    axis, start, step = (named_arguments(user)[name] for name in ("dim", "start", "step"))
    count = shape(user)[1]
    is_plain = axis == step == 1 and type(start) is type(count) is int and start >= 0 and count > 0
    return range(start, start + count) if is_plain else None


def _costs_little(conv: ConvNode, counts: list[int], settings: CompileSettings) -> bool:
    """Returns whether the pieces are about as fast as the whole. Each has its own launch, and reads the input again."""
    model, dtype = CostModel(settings.gpu(device_of(conv.node))), DTYPE_NAMES[value(conv.node).dtype]
    convolutions = conv.convolution, *(dataclasses.replace(conv.convolution, out_channels=n) for n in counts)
    regions = (Region.plain(each, dtype, order_of(conv.node)) for each in convolutions)
    whole, *pieces = (conv.problem(region, layout_hint(conv.input), (), settings) for region in regions)
    together = min(model.best_plan(whole).schedule.seconds, model.pytorch_seconds(whole))
    return sum(model.best_plan(piece).schedule.seconds for piece in pieces) <= _LARGEST_SLOWDOWN * together


def _dgrad_of_piece(conv: ConvNode, channels: range) -> Node:
    build = Builder(conv.node)
    filters = build(aten.slice.Tensor, conv.weight, int(conv.convolution.transposed), channels.start, channels.stop)
    node = build(conv.node.target, conv.input, filters, *conv.node.args[2:])
    whole = value(conv.node)
    node.meta = conv.node.meta | {"val": torch.empty_like(whole[:, channels.start : channels.stop])}
    return node


def split_gradients_of_cats(graph: Graph, settings: CompileSettings) -> None:
    """Leaves a gradient whole if the graph returns a slice of it, since that slice's strides have been promised."""
    returned = set(map(base_of, graph.output_node().all_input_nodes))
    for conv in list(filter(None, map(read_conv_node, filter(is_dgrad, graph.nodes)))):
        if conv.node in returned or conv.convolution.groups > 1 or layout_hint(conv.node).bytes <= _LARGEST_WHOLE_BYTES:
            continue
        pieces = {user: channels for user in conv.node.users if (channels := _channels_of(user))}
        if len(pieces) == len(conv.node.users) and _costs_little(conv, list(map(len, pieces.values())), settings):
            for user, channels in pieces.items():
                replace(user, _dgrad_of_piece(conv, channels))
