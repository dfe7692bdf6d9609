"""An average pool after a convolution is itself a convolution, with a blurred filter and a larger stride.

That takes 64 products for each pooled output of a 3x3x3 filter, where its window of eight took 216.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

import torch
from torch.fx import Node

from voxfuse.graph.match.aten_ops import read_pool
from voxfuse.graph.match.convolution import RANK, ConvNode
from voxfuse.graph.match.nodes import Builder, aten, device_of, hint, layout_hint, order_of, prims, shape, value
from voxfuse.graph.match.provenance import Provenance
from voxfuse.graph.simplify.algebra import affine_source
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import Convolution, Expr, Output, Region, Triple, triple
from voxfuse.ops.plans import best_plan
from voxfuse.planner.arch import LAUNCH_SECONDS
from voxfuse.planner.plan import can_fuse


def _pooled(c: Convolution, window: Triple) -> Convolution | None:
    axes = list(zip(c.kernel, c.stride, c.padding, window, strict=True))
    if not c.transposed:
        kernel, stride = triple([k + (w - 1) * s for k, s, _, w in axes]), triple([s * w for _, s, _, w in axes])
        return replace(c, kernel=kernel, stride=stride)
    if c.groups > 1 or any(w % s or p >= k for k, s, p, w in axes):
        return None
    # A window covers whole periods of the stride, so each pooled output reads its inputs through the same taps.
    padding = triple([(k - 1 - p) // s for k, s, p, _ in axes])
    kernel = triple([before + (w - 1 + p) // s + 1 for before, (_, s, p, w) in zip(padding, axes, strict=True)])
    return replace(c, kernel=kernel, stride=triple([w // s for _, s, _, w in axes]), padding=padding, transposed=False)


def _pooled_weight(build: Builder, weight: Node, c: Convolution, window: Triple) -> Node:
    steps = (1, 1, 1) if c.transposed else c.stride
    reaches = [(count - 1) * step for count, step in zip(window, steps, strict=True)]
    weight = build(aten.constant_pad_nd.default, weight, [reach for reach in reaches[::-1] for _ in range(2)])
    axes = zip(c.kernel, c.stride, c.padding, window, steps, reaches, strict=True)
    for axis, (taps, stride, padding, count, step, reach) in enumerate(axes, 2):
        shifted = [build(aten.slice.Tensor, weight, axis, i * step, i * step + taps + reach) for i in range(count)]
        weight = build(aten.div.Tensor, reduce(partial(build, aten.add.Tensor), shifted), count)
        if c.transposed:
            weight = build(aten.slice.Tensor, weight, axis, (reach + padding) % stride, taps + reach, stride)
    if c.transposed:
        weight = build(aten.permute.default, build(prims.rev.default, weight, [2, 3, 4]), [1, 0, 2, 3, 4])
    return weight


def _padded_for(build: Builder, input: Node, c: Convolution, size: Sequence[int]) -> Node:
    """Returns exactly what outputs of this size read, with the padding spelled out."""
    amounts: list[int] = []
    for axis, (outputs, taps, stride, before) in enumerate(zip(size, c.kernel, c.stride, c.padding, strict=True), 2):
        end = (outputs - 1) * stride + taps - before
        input = build(aten.slice.Tensor, input, axis, 0, end) if end < shape(input)[axis] else input
        amounts = [before, end - shape(input)[axis], *amounts]
    return build(aten.constant_pad_nd.default, input, amounts) if any(amounts) else input


def _is_faster(pooled: Convolution, conv: ConvNode, node: Node, window: Triple, provenance: Provenance) -> bool:
    settings, input, order = provenance.settings, layout_hint(conv.input), order_of(node)
    gpu, size = settings.gpu(device_of(node)), triple([hint(n) for n in shape(node)[2:]])
    output = Output(0, pooled.out_channels, "float32", order, "Mean", window)
    before = conv.problem(Region(conv.convolution, (Expr("convolution"),), (output,)), input, (), settings)
    after = RegionProblem(Region.plain(pooled, "float32", order), input, (), size, settings.launch.allow_tf32)
    if not can_fuse(before, gpu):
        return True
    return best_plan(after, gpu).schedule.seconds + LAUNCH_SECONDS < best_plan(before, gpu).schedule.seconds


def pool_the_filter(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """It is for float32 alone, since 16 bits would round the summed weights."""
    pool = read_pool(node)
    if not pool or pool.kind != "Mean":
        return None
    chain = [pool.source]  # Scales and shifts may lie between the two, and then move behind the pool.
    while len(chain[-1].users) == 1 and (source := affine_source(chain[-1], provenance)):
        chain.append(source)
    conv = provenance.convs.get(chain[-1])
    if not conv or conv.node is not chain[-1] or len(conv.node.users) > 1 or conv.forced:
        return None
    sizes, wanted = shape(conv.input)[2:], shape(node)[2:]
    is_simple = value(conv.node).dtype == torch.float32 and set(conv.convolution.dilation) == {1}
    if not (is_simple and all(type(n) is int for n in sizes) and (pooled := _pooled(conv.convolution, pool.window))):
        return None
    if not _is_faster(pooled, conv, node, pool.window, provenance):
        return None
    input = conv.input
    if pooled.output_size(sizes) != tuple(wanted):  # The padding behind an axis then differs from that before it.
        input, pooled = _padded_for(build, input, pooled, wanted), replace(pooled, padding=(0, 0, 0))
    weight, (*geometry, groups) = _pooled_weight(build, conv.weight, conv.convolution, pool.window), pooled.arguments
    result = build(aten.convolution.default, input, weight, conv.bias, *geometry, [0] * 3, groups)
    result.meta[RANK] = pooled.rank
    for source, affine in pairwise(chain[::-1]):
        result = build(affine.target, *(result if argument is source else argument for argument in affine.args))
    return result
