"""Rules that multiply less, because some taps of a filter read zeros or read the same value as their neighbours.

Each is exact but for the rounding of sums. An infinite weight that met only zero padding no longer gives NaN.
The rules rewrite one graph's forward convolutions, so a backward graph still holds the model's own gradients.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from voxfuse import ops
from voxfuse.config import DTYPE_NAMES, CompileSettings
from voxfuse.graph.match import nodes
from voxfuse.graph.match.aten_ops import is_cast, read_pointwise
from voxfuse.graph.match.convolution import RANK, ConvNode, note_rule, read_conv_node, unsupported_reason
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    device_of,
    hint,
    is_volume,
    prims,
    reads_strides,
    same,
    shape,
    value,
)
from voxfuse.graph.simplify.stretching import Stretch, Stretched, emit_stretched, read_padded
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, Convolution, Piece, Prologue, Region, Triple, triple
from voxfuse.ops.dispatch import FORCED, TUNING_POLICIES
from voxfuse.ops.timers import MARGIN, CostModel
from voxfuse.planner.arch import LAUNCH_SECONDS
from voxfuse.planner.tile import ceil_div

_WeightEdit = Callable[[Builder, Node], Node]


@dataclass(frozen=True)
class _Layer:
    """One way to compute a convolution. No node is built until the best way is known.

    The input includes all padding, so the convolution's own `padding` only crops the output of a transposed one.
    """

    input: Stretched
    convolution: Convolution
    size: Triple
    edits: tuple[_WeightEdit, ...] = ()  # These make its weight from the model's.
    sums_weights: bool = False
    upsampling: tuple[Stretch, ...] = ()  # This is applied to the output.


def _taps(build: Builder, weight: Node, axis: int, groups: list[list[int]]) -> Node:
    """Returns a filter with one tap for each group of neighbouring taps."""
    if all(len(group) == 1 for group in groups):
        return build(aten.slice.Tensor, weight, 2 + axis, groups[0][0], groups[-1][0] + 1)
    parts = [build(aten.slice.Tensor, weight, 2 + axis, group[0], group[-1] + 1) for group in groups]
    sums = [build(aten.sum.dim_IntList, part, [2 + axis], True) for part in parts]
    return build(aten.cat.default, sums, 2 + axis) if len(sums) > 1 else sums[0]


def _with_taps(layer: _Layer, axis: int, groups: list[list[int]], start: int) -> _Layer:
    """Returns the layer with a tap for each group, of which the first lies where tap `start` did."""
    c, stretch = layer.convolution, layer.input.axes[axis]
    length = (layer.size[axis] - 1) * c.stride[axis] + (len(groups) - 1) * c.dilation[axis] + 1
    return replace(
        layer,
        input=layer.input.with_axis(axis, stretch.window(start * c.dilation[axis], length)),
        convolution=replace(c, kernel=triple([len(groups) if i == axis else k for i, k in enumerate(c.kernel)])),
        edits=(*layer.edits, partial(_taps, axis=axis, groups=groups)),
        sums_weights=layer.sums_weights or any(len(group) > 1 for group in groups),
    )


def _reach(layer: _Layer, axis: int) -> list[tuple[int, int]]:
    """Returns the first and the last plane that each tap reads, counting on into the padding."""
    c, stretch = layer.convolution, layer.input.axes[axis]
    firsts = [tap * c.dilation[axis] - stretch.before for tap in range(c.kernel[axis])]
    span = (layer.size[axis] - 1) * c.stride[axis]
    return [(first // stretch.factor, (first + span) // stretch.factor) for first in firsts]


def drop_taps_on_zeros(layer: _Layer) -> _Layer | None:
    """A tap that lies in the zero padding for every output adds nothing, as in a causal layer's first frame."""
    result = layer
    for axis, stretch in enumerate(layer.input.axes):
        reach = enumerate(_reach(layer, axis))
        kept = [tap for tap, (first, last) in reach if not (known(last < 0) or known(first >= stretch.planes))]
        if stretch.edge == "Zeros" and 0 < len(kept) < layer.convolution.kernel[axis]:
            result = _with_taps(result, axis, [[tap] for tap in kept], kept[0])
    return None if result is layer else result


def sum_taps_on_copies(layer: _Layer) -> _Layer | None:
    """Taps that meet only copies of the first plane, or only copies of the last, are one tap with their sum."""
    result = layer
    for axis, stretch in enumerate(layer.input.axes):
        reach, taps = _reach(layer, axis), list(range(layer.convolution.kernel[axis]))
        leading = [tap for tap in taps if known(reach[tap][1] <= 0) or same(stretch.planes, 1)]
        trailing = [tap for tap in taps[len(leading) :] if known(reach[tap][0] >= stretch.planes - 1)]
        between = [[tap] for tap in taps[len(leading) : len(taps) - len(trailing)]]
        groups = list(filter(None, [leading, *between, trailing]))
        if stretch.edge != "Zeros" and len(groups) < len(taps):
            result = _with_taps(result, axis, groups, groups[0][-1])
    return None if result is layer else result


def convolve_before_upsampling(layer: _Layer) -> _Layer | None:
    """A pointwise convolution gives the same result for each copy of a position."""
    c, axes = layer.convolution, layer.input.axes
    has_zeros = any(each.edge == "Zeros" for each in axes)
    if prod(c.kernel + c.stride) > 1 or has_zeros or all(each.factor == 1 for each in axes):
        return None
    # With an edge a crop is gathered too. A slice would be a view, and could not have the strides of the old result.
    axes = tuple(each if each.before == 0 and same(each.after, 0) else replace(each, edge="Replicate") for each in axes)
    source = layer.input.source
    return replace(layer, input=Stretched.plain(source), size=triple(shape(source)[2:]), upsampling=axes)


def _phase_weights(build: Builder, weight: Node, factors: Triple, groups: int) -> Node:
    """Returns the transposed filter, which is the mirrored one summed over a sliding window of `factors`."""
    weight = build(prims.rev.default, weight, [2, 3, 4])
    for axis, factor in enumerate(factors):
        amounts = [[0, 0] * (2 - axis) + [shift, factor - 1 - shift] for shift in range(factor)]
        if factor > 1:
            shifted = [build(aten.constant_pad_nd.default, weight, each) for each in amounts]
            weight = reduce(partial(build, aten.add.Tensor), shifted)
    outputs, inputs, *kernel = shape(weight)
    weight = build.reshape(weight, (groups, outputs // groups, inputs, *kernel))
    weight = build(aten.permute.default, weight, [0, 2, 1, 3, 4, 5])
    return build.reshape(weight, (groups * inputs, outputs // groups, *kernel))


def sum_taps_by_phase(layer: _Layer) -> _Layer | None:
    """After nearest upsampling, neighbouring taps read the same value, and which ones do depends on the output's phase.

    Summing them for each phase gives a transposed convolution of the small input. Three taps after a factor of 2
    become four taps with a stride of 2, of which each output takes two.
    """
    c, factors = layer.convolution, triple([each.factor for each in layer.input.axes])
    is_dilated = any(factor > 1 and dilation > 1 for factor, dilation in zip(factors, c.dilation, strict=True))
    if max(factors) == 1 or max(c.stride) > 1 or is_dilated or prod(c.kernel) == 1:
        return None
    axes, crops = [], []
    for each, taps, dilation in zip(layer.input.axes, c.kernel, c.dilation, strict=True):
        if not same(each.after, hint(each.after)):
            return None
        # A transposed convolution supplies zeros as far as its taps reach. Other padding is added to the small input.
        reach, is_written = (taps - 1) * dilation, each.edge == "Replicate"
        before = max(0, ceil_div(each.before - (0 if is_written else reach), each.factor))
        after = max(0, ceil_div(hint(each.after), each.factor)) * is_written
        axes.append(Stretch(each.planes, each.planes, edge=each.edge).window(-before, before + each.planes + after))
        crops.append(reach - each.before + before * each.factor)
    kernel = triple([taps + factor - 1 for taps, factor in zip(c.kernel, factors, strict=True)])
    return replace(
        layer,
        input=replace(layer.input, axes=tuple(axes)),
        convolution=replace(c, kernel=kernel, stride=factors, padding=triple(crops), transposed=True),
        edits=(*layer.edits, partial(_phase_weights, factors=factors, groups=c.groups)),
        sums_weights=True,
    )


# Each rule gets the result of those before it, and returns None if it does not match.
RULES = (drop_taps_on_zeros, sum_taps_on_copies, convolve_before_upsampling, sum_taps_by_phase)


def _joins_volumes(node: Node) -> bool:
    """Such a node takes a pass over memory in any case, and that pass can read one operand through an upsampling."""
    return bool(read_pointwise(node)) and sum(map(is_volume, node.all_input_nodes)) > 1


def _seconds(layer: _Layer, conv: ConvNode, settings: CompileSettings) -> float:
    """Estimates the convolution and the passes that it needs, in the layout that most of them will get."""
    c, axes, device = layer.convolution, layer.input.axes, device_of(conv.node)
    model, dtype = CostModel(settings.gpu(device)), DTYPE_NAMES[value(conv.input).dtype]

    def dense(channels: int, size: Iterable[int]) -> Layout:
        return Layout.dense([max(1, hint(n)) for n in (shape(conv.input)[0], channels, *size)], CHANNELS_LAST, dtype)

    def problem(convolution: Convolution, input: Layout) -> RegionProblem:
        region = replace(Region.plain(convolution, dtype, CHANNELS_LAST), prologue=input.prologue)
        return RegionProblem(region, input, (), triple([hint(n) for n in layer.size]), settings.launch.allow_tf32)

    def pass_seconds(moved_bytes: int) -> float:
        return LAUNCH_SECONDS + moved_bytes / model.gpu.bandwidth

    source, input = dense(c.in_channels, shape(layer.input.source)[2:]), dense(c.in_channels, (a.length for a in axes))
    writing = pass_seconds(source.bytes + input.bytes) * (source != input)
    if c.transposed:
        seconds = writing + model.best_plan(problem(c, input)).schedule.seconds
    else:
        prologue = Prologue((Piece(triple([each.factor for each in axes])),))
        padded = replace(c, padding=triple([max(0, each.before) for each in axes]))
        seconds = model.best_plan(problem(padded, Layout.joined(prologue, [source]))).schedule.seconds
    if not (conv.forced or settings.forces(device)):
        seconds = min(seconds, writing + model.pytorch_seconds(problem(c, input)))
    if layer.sums_weights:
        seconds += pass_seconds((prod(conv.convolution.weight_shape) + prod(c.weight_shape)) * input.element_bytes)
    if layer.upsampling and not all(map(_joins_volumes, conv.node.users)):
        seconds += pass_seconds(sum(dense(c.out_channels, size).bytes for size in (layer.size, shape(conv.node)[2:])))
    return seconds


def _pays(new: _Layer, old: _Layer, conv: ConvNode, settings: CompileSettings) -> bool:
    """Dropping taps needs only a view of the weight, so it always pays, and is not worth the time of planning."""
    if not (new.sums_weights or new.upsampling):
        return True
    return _seconds(new, conv, settings) * MARGIN < _seconds(old, conv, settings)


def _read_layer(conv: ConvNode) -> _Layer | None:
    c, size, paddings = conv.convolution, triple(shape(conv.node)[2:]), {}
    for axis, length in enumerate(shape(conv.input)[2:]):
        # Our own operator names its output size, and so may pad more after the end than before the start.
        needed = (size[axis] - 1) * c.stride[axis] + (c.kernel[axis] - 1) * c.dilation[axis] + 1
        is_even = same(size[axis], c.output_size(shape(conv.input)[2:])[axis])
        if c.padding[axis] or not is_even:
            paddings[axis] = "Zeros", c.padding[axis], length + 2 * c.padding[axis] if is_even else needed
    input = read_padded(conv.input, paddings, value(conv.input).dtype)
    return _Layer(input, replace(c, padding=(0, 0, 0)), size) if input else None


def _emit_weight(build: Builder, layer: _Layer, weight: Node) -> Node:
    """Sums in float32 and rounds once. Under autocast it starts from the parameter, which is not rounded yet."""
    dtype = value(weight).dtype
    if layer.sums_weights:
        is_rounded = is_cast(weight) and value(weight.all_input_nodes[0]).dtype == torch.float32
        weight = weight.all_input_nodes[0] if is_rounded else build.cast(weight, torch.float32)
    return build.cast(reduce(lambda node, edit: edit(build, node), layer.edits, weight), dtype)


def _emit(layer: _Layer, conv: ConvNode, settings: CompileSettings) -> tuple[Node, Node]:
    """Returns the new convolution, and the node that replaces the old one."""
    build, c, axes = Builder(conv.node), layer.convolution, list(layer.input.axes)
    if not c.transposed:
        # Zeros that the convolution adds itself cost no pass, even if PyTorch runs it.
        own = [a.before if a.edge == "Zeros" and a.before > 0 and same(a.before, a.after) else 0 for a in axes]
        axes = [each.window(amount, each.length - 2 * amount) for each, amount in zip(axes, own, strict=True)]
        c = replace(c, padding=triple(own))
    input = emit_stretched(build, build.cast(layer.input.source, value(conv.input).dtype), axes)
    tensors, (*geometry, groups) = (input, _emit_weight(build, layer, conv.weight), conv.bias), c.arguments
    extra = [wanted - given for wanted, given in zip(layer.size, c.output_size(shape(input)[2:]), strict=True)]
    limits = c.stride if c.transposed else (1, 1, 1)
    if not conv.forced and all(same(n, hint(n)) and 0 <= hint(n) < end for n, end in zip(extra, limits, strict=True)):
        node = build(aten.convolution.default, *tensors, *geometry, list(map(hint, extra)), groups)
    else:
        policy = TUNING_POLICIES[settings.tune] | FORCED * conv.forced
        node = build(ops.convolve, *tensors, list(layer.size), policy, *c.arguments)
    node.meta[RANK] = c.rank
    result = emit_stretched(build, node, layer.upsampling)
    result.meta["val"] = value(conv.node)  # What follows was traced with these strides, and a region can write any.
    return node, result


def save_taps(graph: Graph, settings: CompileSettings) -> None:
    if reads_strides(graph):
        return
    for conv in filter(None, map(read_conv_node, list(graph.nodes))):
        if conv.convolution.transposed or unsupported_reason(conv.convolution, conv.input, conv.weight, settings):
            continue
        if not (layer := _read_layer(conv)):
            continue
        applied = []
        for rule in RULES:
            if (new := rule(layer)) and _pays(new, layer, conv, settings):
                layer = new
                applied.append(rule.__name__.replace("_", " "))
        if applied:
            node, result = _emit(layer, conv, settings)
            node.meta["custom"] = conv.node.meta.get("custom", {})
            for name in applied:
                note_rule(node, name)
            nodes.replace(conv.node, result)
