"""Gives a wide layer FP8 operands, under `precision="fp8"`.

Inductor rounds the input and the weight in the passes before the kernel, and the epilogue scales the sums back. Each
sample and each output channel gets its scale from its own largest value in that call, so nothing is calibrated.
After a norm over the channels, a bound stands in for that value, and the pass that would find it is saved. Such a scale
is known early, so fp8_stores.py can move the rounding into the kernel that computes the input.
"""

from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.prologue import PrologueCandidate
from voxfuse.graph.match.bounds import Bound, Sources, sources_of
from voxfuse.graph.match.comparisons import MAY_BE_INEXACT
from voxfuse.graph.match.convolution import ConvNode, read_conv_node
from voxfuse.graph.match.materialization import cone_of
from voxfuse.graph.match.nodes import Builder, aten, device_of, layout_hint, named_arguments, order_of, prims, shape
from voxfuse.ir.dtypes import FP8
from voxfuse.ir.layout import CHANNEL, DEPTH, Layout
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER
from voxfuse.planner.arch import LAUNCH_SECONDS, Gpu
from voxfuse.planner.tile import fills_cells

_FEWEST_CHANNELS = 96
_LARGEST_FP8 = 448.0
_SMALLEST_PEAK = 2.0**-50  # A tensor of zeros needs a scale too, and the product of two scales must not underflow.
_SOURCES, _SHARED, _ROUNDING = "voxfuse sources", "voxfuse shared", "voxfuse rounding"


def note_bounds(graph: Graph, settings: CompileSettings) -> None:
    """This comes before fusion, which hides a norm in the epilogue of the convolution before it."""
    for conv in filter(None, map(read_conv_node, graph.nodes if settings.precision else ())):
        conv.node.meta[_SOURCES] = sources_of(conv.input)


class _SharingBuilder(Builder):
    """Reuses a node that it has built before. A decoder calls each layer for every chunk, with the same scales."""

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = super().__call__(target, *args, **kwargs)
        inputs, call = node.all_input_nodes, (target, node.args, node.kwargs)
        for earlier in inputs[0].users if inputs else node.graph.find_nodes(op=node.op, target=target):
            if _SHARED in earlier.meta and (earlier.target, earlier.args, earlier.kwargs) == call:
                node.graph.erase_node(node)
                return earlier
        node.meta[_SHARED] = True
        return node


class Rounding(NamedTuple):
    """Its result is a channels-last FP8 copy of tensor * factor, and the factor does not depend on the tensor."""

    result: Node
    tensor: Node
    factor: Node


def early_roundings(graph: Graph) -> list[Rounding]:
    casts = graph.find_nodes(op="call_function", target=prims.convert_element_type.default)
    return [Rounding(cast, *cast.meta[_ROUNDING]) for cast in casts if _ROUNDING in cast.meta]


def _scale(build: Builder, peak: Node) -> Node:
    """Returns a power of two. With that, how a value rounds does not depend on the others, unless it is tiny."""
    ratio = build(aten.div.Tensor, build(aten.clamp_min.default, peak, _SMALLEST_PEAK), _LARGEST_FP8)
    return build(aten.exp2.default, build(aten.ceil.default, build(aten.log2.default, ratio)))


def _magnitudes(build: Builder, tensor: Node) -> Node:
    return build(aten.abs.default, build.cast(tensor, torch.float32))


def _peak(build: Builder, magnitudes: Node, axes: list[int]) -> Node:
    """A peak may be off by one rounding to 16 bits, since FP8 rounds anything up to 3% above its largest value to that.

    So the passes that find it and that apply the scale can each recompute the tensor, and neither has to store it.
    """
    peak = build(aten.amax.default, magnitudes, axes, True)
    peak.meta[MAY_BE_INEXACT] = True
    return peak


def _peak_of_each_sample(build: Builder, piece: Node, reader: Node) -> Node:
    """Inductor runs a large reduction through the axes in their order, so that must be their order in memory."""
    magnitudes = _magnitudes(build, piece)
    if cone_of(piece, reader) is None:
        # Each position has operands of its own, as after a norm over the channels. That pass can take these too.
        magnitudes = _peak(build, magnitudes, [CHANNEL])
    return _peak(build, build(aten.permute.default, magnitudes, [0, *filter(None, order_of(piece))]), [1, 2, 3, 4])


def _value_of(build: Builder, bound: Bound, one: Node) -> Node:
    def term(factor: float, weights: tuple[Node, ...]) -> Node:
        peaks = (build(aten.amax.default, _magnitudes(build, weight)) for weight in weights)
        return reduce(partial(build, aten.mul.Tensor), peaks, build(aten.mul.Tensor, one, factor))

    return reduce(partial(build, aten.add.Tensor), (term(*each) for each in bound))


def _rounded(build: Builder, tensor: Node, factor: Node, layout: torch.memory_format) -> Node:
    scaled = build(aten.mul.Tensor, build.cast(tensor, torch.float32), factor)
    ordered = build(aten.clone.default, scaled, memory_format=layout)
    return build(prims.convert_element_type.default, ordered, getattr(torch, FP8))


def _earlier_rounding(build: Builder, piece: Node, known: dict[Node, Node]) -> Node | None:
    """Finds the piece in an FP8 copy that the graph has already, as it does for the frames that a layer has cached."""
    if piece in known:
        return known[piece]
    arguments = named_arguments(piece) if piece.target is aten.slice.Tensor else {}
    is_frames = (arguments.get("dim"), arguments.get("step")) == (DEPTH, 1)
    if not (is_frames or piece.target is aten.clone.default):
        return None
    whole = _earlier_rounding(build, piece.all_input_nodes[0], known)
    return build(aten.slice.Tensor, whole, *piece.args[1:]) if whole and is_frames else whole


def _rounded_early(build: Builder, piece: Node, factor: Node) -> Node:
    known = {each.tensor: each.result for each in early_roundings(piece.graph) if each.factor is factor}
    if not (result := _earlier_rounding(build, piece, known)):
        result = _rounded(build, piece, factor, torch.channels_last_3d)
        result.meta[_ROUNDING] = piece, factor
    return result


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

    def _peaks(self, build: Builder, sharing: Builder, conv: ConvNode) -> list[Node]:
        if not self.sources:
            return [_peak_of_each_sample(build, piece, conv.node) for piece in self.tensors]
        options = {"dtype": torch.float32, "device": device_of(conv.node)}
        one = sharing(aten.full.default, [shape(conv.node)[0], 1, 1, 1, 1], 1, **options)
        bounds = [_value_of(sharing, bound, one) for bound in self.sources.bounds]
        return bounds + [_peak_of_each_sample(build, piece, conv.node) for piece in self.sources.inputs]

    def region_arguments(self, build: Builder, conv: ConvNode) -> tuple[list[Node], Node, list[Node]]:
        """Only the scales are shared among the calls of a layer. Its rounded weights would take too much memory."""
        sharing, c = _SharingBuilder(conv.node), self.convolution
        of_input = _scale(sharing, reduce(partial(sharing, aten.maximum.default), self._peaks(build, sharing, conv)))
        peaks = _peak(sharing, _magnitudes(sharing, conv.weight), [int(not c.transposed), 2, 3, 4])
        of_weight = _scale(sharing, peaks)
        both = sharing(aten.mul.Tensor, of_input, sharing.reshape(of_weight, (1, c.out_channels, 1, 1, 1)))
        for_input, for_weight = (sharing(aten.reciprocal.default, scale) for scale in (of_input, of_weight))
        round_piece = _rounded_early if self.sources else partial(_rounded, layout=torch.channels_last_3d)
        pieces = [round_piece(build, piece, for_input) for piece in self.tensors]
        return pieces, _rounded(build, conv.weight, for_weight, torch.contiguous_format), [both]
