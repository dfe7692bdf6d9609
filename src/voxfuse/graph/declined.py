"""Saves passes around a convolution that stays with cuDNN."""

import torch
from torch.fx import Node

from voxfuse import ops
from voxfuse.graph.anchors import Anchor
from voxfuse.graph.nodes import Builder, aten, erase_if_dead, is_channels_last, replace, value
from voxfuse.graph.vocabulary import is_cast, is_float
from voxfuse.layout import dense_strides
from voxfuse.region import CHANNELS_LAST


def _split_off_bias(anchor: Anchor, bias: Node) -> None:
    """cuDNN does not add it, so the next kernel may as well."""
    build = Builder(anchor.node)
    biased = build(aten.add.Tensor, anchor.node, build.reshape(bias, (anchor.convolution.out_channels, 1, 1, 1)))
    anchor.node.replace_all_uses_with(biased, lambda user: user is not biased)
    anchor.node.update_arg(2, None)


def _convert_weight(anchor: Anchor) -> None:
    weight = anchor.weight
    source = weight.all_input_nodes[0] if is_cast(weight) and is_float(weight.all_input_nodes[0]) else weight
    anchor.node.update_arg(1, Builder(anchor.node)(ops.convert_weight, source, value(weight).dtype, True))
    erase_if_dead(weight)


def prepare_for_cudnn(anchor: Anchor) -> None:
    """The new nodes may come before their operands. The caller sorts the graph."""
    if anchor.node.target is not aten.convolution.default:
        return
    if anchor.bias is not None:
        _split_off_bias(anchor, anchor.bias)
    if is_channels_last(anchor.input) and not value(anchor.weight).is_contiguous(memory_format=torch.channels_last_3d):
        _convert_weight(anchor)


def prepare_gradient_for_cudnn(call: Node, result: Node, input: Node, weight: Node) -> None:
    """PyTorch would copy the weight to channels-last, though its gradient needs only its shape.

    It would also widen that gradient in one pass, and give it the parameter's strides in another.
    """
    like = value(weight)
    if not is_channels_last(input) or like.is_contiguous(memory_format=torch.channels_last_3d):
        return
    strides = list(dense_strides(like.shape, CHANNELS_LAST))
    blank = Builder(weight, call)(
        aten.empty_strided.default, list(like.shape), strides, dtype=like.dtype, device=like.device
    )
    call.update_arg(2, blank)
    erase_if_dead(weight)
    for cast in filter(is_cast, list(result.users)):
        if like.is_contiguous():
            replace(cast, Builder(cast)(ops.convert_weight, result, value(cast).dtype, False))
