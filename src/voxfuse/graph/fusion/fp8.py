"""Gives a wide layer FP8 operands, under `precision="fp8"`.

Inductor rounds the input and the weight in the passes before the kernel, and the epilogue scales the sums back. Each
sample and each output channel gets its scale from its own largest value in that call, so nothing is calibrated.
After a norm over the channels, a bound stands in for that value, and the pass that would find it is saved.
"""

from dataclasses import dataclass
from functools import partial, reduce
from math import prod

import torch
from torch.fx import Graph, Node

from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.prologue import PrologueCandidate
from voxfuse.graph.match.bounds import Bound, Sources, sources_of
from voxfuse.graph.match.convolution import ConvNode, read_conv_node
from voxfuse.graph.match.materialization import cone_of
from voxfuse.graph.match.nodes import Builder, aten, device_of, layout_hint, order_of, prims, shape
from voxfuse.ir.dtypes import FP8
from voxfuse.ir.layout import CHANNEL, Layout
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER
from voxfuse.planner.arch import LAUNCH_SECONDS, Gpu
from voxfuse.planner.tile import fills_cells

_FEWEST_CHANNELS = 96
_LARGEST_FP8 = 448.0
_SMALLEST_PEAK = 2.0**-50  # A tensor of zeros needs a scale too, and the product of two scales must not underflow.
_SOURCES = "voxfuse sources"


def note_bounds(graph: Graph, settings: CompileSettings) -> None:
    """This comes before fusion, which hides a norm in the epilogue of the convolution before it."""
    for conv in filter(None, map(read_conv_node, graph.nodes if settings.precision else ())):
        conv.node.meta[_SOURCES] = sources_of(conv.input)


def _scale(build: Builder, peak: Node) -> Node:
    """Returns a power of two. With that, how a value rounds does not depend on the others, unless it is tiny."""
    ratio = build(aten.div.Tensor, build(aten.clamp_min.default, peak, _SMALLEST_PEAK), _LARGEST_FP8)
    return build(aten.exp2.default, build(aten.ceil.default, build(aten.log2.default, ratio)))


def _magnitudes(build: Builder, tensor: Node) -> Node:
    return build(aten.abs.default, build.cast(tensor, torch.float32))


def _peak_of_each_sample(build: Builder, piece: Node, reader: Node) -> Node:
    """Inductor runs a large reduction through the axes in their order, so that must be their order in memory."""
    magnitudes = _magnitudes(build, piece)
    if cone_of(piece, reader) is None:
        # Each position has operands of its own, as after a norm over the channels. That pass can take these too.
        magnitudes = build(aten.amax.default, magnitudes, [CHANNEL], True)
    return build(
        aten.amax.default,
        build(aten.permute.default, magnitudes, [0, *filter(None, order_of(piece))]),
        [1, 2, 3, 4],
        True,
    )


def _value_of(build: Builder, bound: Bound, one: Node) -> Node:
    def term(factor: float, weights: tuple[Node, ...]) -> Node:
        peaks = (build(aten.amax.default, _magnitudes(build, weight)) for weight in weights)
        return reduce(partial(build, aten.mul.Tensor), peaks, build(aten.mul.Tensor, one, factor))

    return reduce(partial(build, aten.add.Tensor), (term(*each) for each in bound))


def _rounded(build: Builder, tensor: Node, scale: Node, layout: torch.memory_format) -> Node:
    scaled = build(aten.mul.Tensor, build.cast(tensor, torch.float32), build(aten.reciprocal.default, scale))
    ordered = build(aten.clone.default, scaled, memory_format=layout)
    return build(prims.convert_element_type.default, ordered, getattr(torch, FP8))


@dataclass(frozen=True)
class Fp8Candidate(PrologueCandidate):
    """Reads FP8 copies of the pieces of a prologue that only moves data."""

    sources: Sources | None = None

    @staticmethod
    def of(moving: PrologueCandidate, conv: ConvNode) -> "Fp8Candidate | None":
        """Returns None unless the layer is wide. A narrow or pointwise one is bound by memory, and would not gain."""
        c, pieces = moving.convolution, [layout_hint(each).shape[CHANNEL] for each in moving.tensors]
        is_wide = c.groups == 1 and min(c.in_channels, c.out_channels) >= _FEWEST_CHANNELS and prod(c.kernel) > 1
        is_suited = is_wide and fills_cells(c, FP8, pieces)
        return Fp8Candidate(**vars(moving), sources=conv.node.meta.get(_SOURCES)) if is_suited else None

    def _layout_of(self, slot: int) -> Layout:
        return Layout.dense(layout_hint(self.tensors[slot]).shape, CHANNELS_LAST, FP8)

    @property
    def scale_layout(self) -> Layout:
        shape = self.layout.shape[0], self.convolution.out_channels, 1, 1, 1
        return Layout.dense(shape, DEFAULT_ORDER, "float32")

    def rounding_seconds(self, gpu: Gpu) -> float:
        """Estimates what the passes that find the scales and round the operands add to those that run anyway."""
        return 3 * LAUNCH_SECONDS + (3 * self.layout.bytes + 5 * prod(self.convolution.weight_shape)) / gpu.bandwidth

    def _peaks(self, build: Builder, conv: ConvNode) -> list[Node]:
        if not self.sources:
            return [_peak_of_each_sample(build, piece, conv.node) for piece in self.tensors]
        options = {"dtype": torch.float32, "device": device_of(conv.node)}
        one = build(aten.full.default, [shape(conv.node)[0], 1, 1, 1, 1], 1, **options)
        bounds = [_value_of(build, bound, one) for bound in self.sources.bounds]
        return bounds + [_peak_of_each_sample(build, piece, conv.node) for piece in self.sources.inputs]

    def region_arguments(self, build: Builder, conv: ConvNode) -> tuple[list[Node], Node, list[Node]]:
        of_input = _scale(build, reduce(partial(build, aten.maximum.default), self._peaks(build, conv)))
        summed_axes = [int(not self.convolution.transposed), 2, 3, 4]
        of_weight = _scale(build, build(aten.amax.default, _magnitudes(build, conv.weight), summed_axes, True))
        both = build(aten.mul.Tensor, of_input, build.reshape(of_weight, (1, self.convolution.out_channels, 1, 1, 1)))
        pieces = [_rounded(build, piece, of_input, torch.channels_last_3d) for piece in self.tensors]
        return pieces, _rounded(build, conv.weight, of_weight, torch.contiguous_format), [both]
