"""Turns the gradient of a max pool into pointwise operators, which fuse with what follows.

PyTorch fills the result with zeros, and scatters into it. Here each input asks the windows that cover it whether it
won. For a small window the forward pass saves the winner's offset in one byte, and that is compared as it is.
"""

from functools import partial, reduce
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from voxfuse.graph.match.nodes import Builder, aten, named_arguments, packet, prims, replace, shape
from voxfuse.ir.region import triple
from voxfuse.planner.tile import ceil_div

_MOST_WINDOWS = 4


class _Cover(NamedTuple):
    """One of the windows that may cover each position along an axis."""

    window: Node
    covers: Node
    position: Node
    offset: Node  # This is the position within the window.


def _covers(
    build: Builder, input: Node, pooled: Node, axis: int, length: int, stride: int, padding: int
) -> list[_Cover]:
    position = build.reshape(build.arange(shape(input)[axis], input), (shape(input)[axis], *[1] * (4 - axis)))
    padded = build(aten.add.Tensor, position, padding)
    last, found = build(aten.div.Tensor_mode, padded, stride, rounding_mode="floor"), []
    for back in range(ceil_div(length, stride)):
        wanted = build(aten.sub.Tensor, last, back)
        window = build(aten.clamp_max.default, build(aten.clamp_min.default, wanted, 0), shape(pooled)[axis] - 1)
        offset = build.cast(build(aten.sub.Tensor, padded, build(aten.mul.Tensor, window, stride)), torch.int32)
        exists, reaches = build(aten.eq.Tensor, window, wanted), build(aten.lt.Scalar, offset, length)
        found.append(_Cover(window, build(aten.logical_and.default, exists, reaches), position, offset))
    return found


def _gathered(call: Node) -> Node | None:
    arguments, build = named_arguments(call), Builder(call)
    gradient, input, indices = (arguments[name] for name in ("grad_output", "self", "indices"))
    lengths, padding = triple(arguments["kernel_size"]), triple(arguments["padding"])
    strides = triple(arguments["stride"] or lengths)
    is_plain = all(type(n) is int for n in (*lengths, *strides, *padding)) and set(arguments["dilation"]) == {1}
    if not (len(shape(input)) == 5 and is_plain and prod(map(ceil_div, lengths, strides)) <= _MOST_WINDOWS):
        return None
    has_offsets = packet(indices) is prims._low_memory_max_pool_offsets_to_indices
    winners, radices = (indices.args[0], lengths) if has_offsets else (indices, shape(input)[2:])
    terms = []
    for choice in product(*map(partial(_covers, build, input, gradient), (2, 3, 4), lengths, strides, padding)):
        own, *digits = (cover.offset if has_offsets else cover.position for cover in choice)
        for digit, radix in zip(digits, radices[1:], strict=True):
            own = build(aten.add.Tensor, build(aten.mul.Tensor, own, radix), digit)
        windows = [None, None, *(cover.window for cover in choice)]
        winner, share = (build(aten._unsafe_index.Tensor, each, windows) for each in (winners, gradient))
        conditions = *(cover.covers for cover in choice), build(aten.eq.Tensor, winner, own)
        has_won = reduce(partial(build, aten.logical_and.default), conditions)
        terms.append(build(aten.where.self, has_won, share, build.scalar(0, share)))
    return reduce(partial(build, aten.add.Tensor), terms)


def gather_pool_gradients(joint_graph: Graph) -> None:
    for call in joint_graph.find_nodes(op="call_function", target=aten.max_pool3d_with_indices_backward.default):
        if result := _gathered(call):
            replace(call, result)
