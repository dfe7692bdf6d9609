"""Removes needless passes over memory around a convolution that falls back to cuDNN."""

import operator

import torch
from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse.graph.match.aliasing import base_of
from voxfuse.graph.match.aten_ops import is_cast, is_float
from voxfuse.graph.match.convolution import CONVOLUTIONS, RANK, SPATIAL_ARGUMENTS, ConvNode
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    erase_if_dead,
    hint,
    is_channels_last,
    is_tensor,
    named_arguments,
    replace,
    value,
)
from voxfuse.ir.region import CHANNELS_LAST
from voxfuse.planner.arch import LAUNCH_SECONDS, Gpu


def _is_only_channels_last(node: Node) -> bool:
    """A volume of one position is contiguous too, and cuDNN then gives other strides than PyTorch's fakes promise."""
    return is_channels_last(node) and not value(node).is_contiguous()


def _needs_conversion(input: Node, weight: Node) -> bool:
    return _is_only_channels_last(input) and not value(weight).is_contiguous(memory_format=torch.channels_last_3d)


def conversion_seconds(input: Node, weight: Node, gpu: Gpu) -> float:
    """Estimates the copy of the weight, or of its gradient, that only cuDNN needs. One side is taken to be float32."""
    moved = hint(value(weight).numel()) * (value(weight).itemsize + torch.float32.itemsize)
    return LAUNCH_SECONDS + moved / gpu.bandwidth if _needs_conversion(input, weight) else 0


def _split_off_bias(conv: ConvNode, bias: Node) -> None:
    """Makes the bias a separate addition, which the next kernel can fuse. cuDNN would need a pass of its own for it."""
    build = Builder(conv.node)
    biased = build(aten.add.Tensor, conv.node, build.reshape(bias, (conv.convolution.out_channels, 1, 1, 1)))
    conv.node.replace_all_uses_with(biased, lambda user: user is not biased)
    conv.node.update_arg(2, None)


def _convert_weight(conv: ConvNode) -> None:
    """The conversion takes over a parameter's cast. The cast of a computed weight is free in Inductor's pass."""
    weight = conv.weight
    source = weight.all_input_nodes[0] if is_cast(weight) else weight
    source = source if is_float(source) and base_of(source).op == "placeholder" else weight
    conv.node.update_arg(1, Builder(conv.node)(ops.convert_weight, source, value(weight).dtype, True))
    erase_if_dead(weight)


def prepare_for_cudnn(conv: ConvNode) -> None:
    """Splits off the bias, and gives the weight the input's layout.

    The new nodes may come before their operands, so the caller must sort the graph.
    """
    if conv.node.target is not aten.convolution.default:
        return
    if conv.bias is not None:
        _split_off_bias(conv, conv.bias)
    if _needs_conversion(conv.input, conv.weight):
        _convert_weight(conv)


def prepare_gradient_for_cudnn(call: Node, result: Node, input: Node, weight: Node) -> None:
    """Saves two copies around a wgrad that falls back to cuDNN.

    PyTorch would copy the weight to channels-last, though a wgrad needs only its shape. It would also upcast the
    gradient in one pass, and give it the parameter's strides in another.
    """
    if not _needs_conversion(input, weight):
        return
    like = value(weight)
    call.update_arg(2, Builder(weight, call).blank(torch.empty_like(like, memory_format=torch.channels_last_3d)))
    erase_if_dead(weight)
    for cast in filter(is_cast, list(result.users)):
        if like.is_contiguous():
            replace(cast, Builder(cast)(ops.convert_weight, result, value(cast).dtype, False))


def _as_image(build: Builder, volume: Node) -> Node:
    """A view of channels-last axes gives a batch of one a small stride, and PyTorch would then copy the tensor."""
    if not _is_only_channels_last(volume):
        return build(aten.squeeze.dim, volume, 2)
    pixels = build(aten.squeeze.dim, build(aten.permute.default, volume, list(CHANNELS_LAST)), 1)
    return build(aten.permute.default, pixels, [0, 3, 1, 2])


def lower_fallbacks(graph: Graph) -> None:
    """Turns each lifted convolution that falls back into a 2D one, for which PyTorch has better kernels than for 3D."""
    for node in [node for node in graph.nodes if node.target in CONVOLUTIONS and node.meta.get(RANK, 3) < 3]:
        arguments, build = named_arguments(node), Builder(node.all_input_nodes[0], before=node)
        for name, argument in arguments.items():
            if name in SPATIAL_ARGUMENTS:
                arguments[name] = list(argument)[1:]
            elif is_tensor(argument) and value(argument).dim() == 5:
                arguments[name] = _as_image(build, argument)
        call = build(node.target, *arguments.values())
        for old in [node] if is_tensor(node) else list(node.users):
            new = call if old is node else build(operator.getitem, call, old.args[1])
            replace(old, build(aten.unsqueeze.default, new, 2) if value(old).dim() == 5 else new)
