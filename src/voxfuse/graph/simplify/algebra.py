"""Rules that save work. Each is exact for every input and weight, up to the rounding of sums."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import torch
from torch.fx import Node

from voxfuse.graph.match.aten_ops import (
    CHANNELS,
    VOLUME,
    Pool,
    emit_pool,
    emit_reduction,
    is_float,
    read_pointwise,
    read_pool,
    read_reduction,
)
from voxfuse.graph.match.convolution import RANK, ConvNode
from voxfuse.graph.match.nodes import (
    Builder,
    all_ones,
    aten,
    device_of,
    hint,
    is_tensor,
    is_volume,
    layout_hint,
    same_shape,
    shape,
    title,
    value,
)
from voxfuse.graph.match.provenance import Provenance
from voxfuse.graph.simplify.canonicalize import is_canonical
from voxfuse.ir.region import Expr, Output, Region, Triple, triple
from voxfuse.planner.plan import can_fuse

_MOST_SLICES, _FEWEST_ADJACENT = 32, 1024


def _with_axis(values: Triple, axis: int, new: int) -> Triple:
    return triple([new if index == axis else old for index, old in enumerate(values)])


def _beneath_casts(node: Node, provenance: Provenance, may_be_shared: bool) -> Node | None:
    """Returns the value beneath any casts. Unless it may be shared, nothing else may need it or them."""
    while node in provenance and (may_be_shared or len(node.users) == 1):
        call = read_pointwise(node)
        if call is None or call.operation != "Cast" or not is_float(call.arguments[0]):
            return node
        node = call.arguments[0]
    return None


def affine_source(node: Node, provenance: Provenance) -> Node | None:
    """The x of x + k, x - k, k - x, x * k or x / k, where k is constant over each volume."""
    call = read_pointwise(node)
    if call is None or call.operation not in ("Add", "Subtract", "Multiply", "Divide"):
        return None
    for x, k in [call.arguments, call.arguments[::-1]][: 1 if call.operation == "Divide" else 2]:
        constant = not is_tensor(k) or (k not in provenance and not is_volume(k))
        if constant and x in provenance and is_float(x) and same_shape(shape(x), shape(node)):
            return x  # type: ignore[no-any-return]
    return None


def _merged_pool(node: Node, provenance: Provenance) -> Pool | None:
    outer = read_pool(node)
    inner = outer and len(outer.source.users) == 1 and read_pool(outer.source)
    if not outer or not inner or inner.kind != outer.kind or inner.source not in provenance:
        return None
    window = triple([a * b for a, b in zip(inner.window, outer.window, strict=True)])
    conv = provenance.convs[inner.source]
    output = Output(0, conv.convolution.out_channels, "float32", reduction=inner.kind, window=window)
    region = Region(conv.convolution, (Expr("convolution"),), (output,))
    problem = conv.problem(region, layout_hint(conv.input), (), provenance.settings)
    fits = can_fuse(problem, provenance.settings.gpu(device_of(node)))
    return Pool(inner.kind, inner.source, window) if fits else None


def awaits_merging(pool: Node, provenance: Provenance) -> bool:
    """Returns whether the pool is about to merge with the next one, so that no rule may put anything between them."""
    return any(_merged_pool(user, provenance) for call in pool.users for user in (call, *call.users))


def merge_pools(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """A pool of a pool is one pool with the product of their windows."""
    pool = _merged_pool(node, provenance)
    return emit_pool(build, pool.kind, pool.source, pool.window) if pool else None


def fold_scales(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """Rewrites (y * a) * b as y * (a * b) within a BatchNorm, whose kernel in PyTorch does the same.

    Elsewhere it would be wrong, since a * b can overflow where neither of the model's own products does.
    """
    inner = affine_source(node, provenance)
    source = inner and len(inner.users) == 1 and affine_source(inner, provenance)
    if (
        not inner
        or not source
        or not all(n.target is aten.mul.Tensor and "batch_norm" in title(n) for n in (inner, node))
    ):
        return None
    first, second = (
        next(argument for argument in call.args if argument is not x) for call, x in ((inner, source), (node, inner))
    )
    if not all(is_tensor(k) and value(k).dtype == torch.float32 for k in (first, second, source)):  # type: ignore[arg-type]
        return None
    return build(node.target, source, build(node.target, first, second))


def average_before_affine(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """mean(y * a + b) = mean(y) * a + b. After a norm, this saves the second pass over y."""
    average: Callable[[Node], Node]
    if (pool := read_pool(node)) and pool.kind == "Mean" and pool.source in provenance.late:
        if awaits_merging(node, provenance):
            return None
        source, average = pool.source, lambda x: emit_pool(build, "Mean", x, pool.window)
    elif (mean := read_reduction(node)) and mean.kind == "Mean" and mean.axes != CHANNELS and is_canonical(node, mean):
        source, average = mean.source, lambda x: emit_reduction(build, "Mean", x, mean.axes)
    else:
        return None
    affine = _beneath_casts(source, provenance, may_be_shared=not pool and source in provenance.late)
    x = affine and affine_source(affine, provenance)
    if not affine or not x:
        return None
    averaged = average(build.cast(x, torch.float32))
    result = build(affine.target, *(averaged if argument is x else argument for argument in affine.args))
    return build.cast(result, value(node).dtype)


def reduce_before_slicing(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """A statistic of some channels is part of the statistic of all, which the epilogue can gather.

    The gradient of a bias before a `cat` is such a sum.
    """
    reduction = read_reduction(node)
    if not reduction or reduction.correction or reduction.axes not in (VOLUME, (0, *VOLUME)):
        return None
    part = reduction.source
    if part.target is not aten.slice.Tensor or part.args[1:2] != CHANNELS or (whole := part.args[0]) not in provenance:
        return None
    of_all = emit_reduction(build, reduction.kind, build.cast(whole, torch.float32), reduction.axes)  # type: ignore[arg-type]
    of_part = build(part.target, of_all, *part.args[1:])
    # The slice has gaps between its samples, which PyTorch's result has not.
    dense = build(aten.clone.default, of_part, memory_format=torch.contiguous_format)
    return build.reshape(build.cast(dense, value(node).dtype), shape(node))


def _sum_along(build: Builder, source: Node, axis: int) -> Node:
    """A short sum along an outer axis adds slices, so that no thread has to exchange its part with another."""
    length = shape(source)[axis]
    if length > _MOST_SLICES or hint(value(source).stride(axis)) < _FEWEST_ADJACENT:
        return emit_reduction(build, "Sum", source, (axis,))
    slices = [build(aten.slice.Tensor, source, axis, index, index + 1) for index in range(length)]
    return reduce(partial(build, aten.add.Tensor), slices)


def _average_under_taps(build: Builder, conv: ConvNode, input: Node, axis: int) -> Node:
    """Along one axis, what each tap reads on average over all outputs."""
    convolution, inputs, outputs = conv.convolution, shape(input)[2 + axis], shape(conv.node)[2 + axis]
    stride, device = convolution.stride[axis], value(input).device
    index = build.reshape(build.arange(inputs, input), (inputs, 1, 1)[: 3 - axis])
    zero, averages = build(aten.full.default, [], 0.0, dtype=torch.float32, device=device), []
    for tap in range(convolution.kernel[axis]):
        offset = tap * convolution.dilation[axis] - convolution.padding[axis]
        if convolution.transposed:
            position, end = build(aten.add.Tensor, build(aten.mul.Tensor, index, stride), offset), outputs
        else:
            position, end = build(aten.sub.Tensor, index, offset), outputs * stride
        read = build(aten.logical_and.default, build(aten.ge.Scalar, position, 0), build(aten.lt.Scalar, position, end))
        if not convolution.transposed and stride > 1:
            on_stride = build(aten.eq.Scalar, build(aten.remainder.Scalar, position, stride), 0)
            read = build(aten.logical_and.default, read, on_stride)
        total = _sum_along(build, build(aten.where.self, read, input, zero), 2 + axis)
        averages.append(build(aten.div.Tensor, total, outputs))
    return build(aten.cat.default, averages[::-1] if convolution.transposed else averages, 2 + axis)


def mean_before_convolution(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """The mean of a convolution along an axis is one step of it, on the mean of what each tap reads."""
    mean = read_reduction(node)
    if not mean or mean.kind != "Mean" or mean.axes == CHANNELS or not is_canonical(node, mean):
        return None
    conv = provenance.convs.get(mean.source)
    if not conv or conv.node is not mean.source or len(conv.node.users) > 1:
        return None
    sizes = shape(conv.input)[2:] + shape(conv.node)[2:]
    if not all(type(size) is int for size in sizes) or all_ones(shape(conv.node)[axis] for axis in mean.axes):
        return None
    shrunk, output_padding = conv.convolution, conv.convolution.output_padding(sizes[:3], sizes[3:])
    if output_padding is None:
        return None
    input = conv.input
    for axis in (axis - 2 for axis in mean.axes):
        input, output_padding = _average_under_taps(build, conv, input, axis), _with_axis(output_padding, axis, 0)
        shrunk = replace(
            shrunk,
            stride=_with_axis(shrunk.stride, axis, 1),
            dilation=_with_axis(shrunk.dilation, axis, 1),
            padding=_with_axis(shrunk.padding, axis, (shrunk.kernel[axis] - 1) * shrunk.transposed),
        )
    *geometry, groups = shrunk.arguments
    result = build(aten.convolution.default, input, conv.weight, conv.bias, *geometry, output_padding, groups)
    result.meta[RANK] = shrunk.rank
    return result
