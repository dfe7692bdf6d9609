"""Finds the ways in which a kernel can read its input: as it is, or through a prologue that computes it on the fly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch.fx import Node

from voxfuse import ops
from voxfuse.config import DTYPE_NAMES
from voxfuse.graph.fusion.unrounded import unrounded_exprs
from voxfuse.graph.match.aten_ops import is_float
from voxfuse.graph.match.convolution import ConvNode
from voxfuse.graph.match.data_movement import read_cat, read_padding, read_upsampling
from voxfuse.graph.match.materialization import cone_of, convolutions_after, is_copy, is_materialized, paired_cone_of
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    is_channels_last,
    layout_hint,
    padded_shape,
    same,
    shape,
    title,
    value,
)
from voxfuse.ir.layout import Layout
from voxfuse.ir.region import CHANNELS_LAST, MOST_PIECES, NO_PROLOGUE, Convolution, Piece, Prologue, triple
from voxfuse.planner.arch import LAUNCH_SECONDS, Gpu
from voxfuse.planner.tile import MOST_OPERANDS, fills_cells


@dataclass(frozen=True)
class PrologueCandidate:
    input: Node
    convolution: Convolution  # Its padding includes the pads that the prologue fuses.
    prologue: Prologue
    tensors: tuple[Node, ...]
    titles: tuple[str, ...] = ()  # These name the fused operators, for `explain`.

    @staticmethod
    def plain(input: Node, convolution: Convolution) -> "PrologueCandidate":
        return PrologueCandidate(input, convolution, NO_PROLOGUE, (input,))

    def _is_copied(self, slot: int) -> bool:
        return slot in self.prologue.tensor_indices and not _is_like(self.tensors[slot], self.input)

    def _layout_of(self, slot: int) -> Layout:
        layout = layout_hint(self.tensors[slot])
        if not self._is_copied(slot):
            return layout
        dtype = DTYPE_NAMES[value(self.input).dtype]
        return (
            Layout.dense(layout.shape, CHANNELS_LAST, dtype)
            if is_channels_last(self.input)
            else replace(layout, dtype=dtype)
        )

    @property
    def layout(self) -> Layout:
        return Layout.joined(self.prologue, [self._layout_of(slot) for slot in range(len(self.tensors))])

    @property
    def scale_layout(self) -> Layout | None:
        """The layout of the factors by which the epilogue must first multiply the sums, if there are any."""
        return None

    def _writing_seconds(self, reader: Node, gpu: Gpu) -> float:
        """Estimates the time to materialise the pieces that this candidate reads.

        The time for each piece is shared among all the convolutions that read it.
        """
        written = [
            n
            for n in self.prologue.tensor_indices
            if self._is_copied(n) or not is_materialized(self.tensors[n], reader)
        ]
        passes = [LAUNCH_SECONDS + 2 * self._layout_of(slot).bytes / gpu.bandwidth for slot in written]
        return sum(each / max(1, convolutions_after(self.tensors[n])) for n, each in zip(written, passes, strict=True))

    def saved_seconds(self, reader: Node, gpu: Gpu) -> float:
        """Estimates the time to materialise the whole input, less the time for the pieces that are still written."""
        whole = PrologueCandidate.plain(self.input, self.convolution)._writing_seconds(reader, gpu)
        partners = set(self.prologue.volume_indices).difference(self.prologue.tensor_indices)
        reading_partners = sum(self._layout_of(slot).bytes for slot in partners) / gpu.bandwidth
        return whole + reading_partners - self._writing_seconds(reader, gpu)

    def arguments(self, build: Builder) -> list[Node]:
        def argument(slot: int, node: Node) -> Node:
            if not self._is_copied(slot):
                return build.reshape(node, padded_shape(node))
            node = build.cast(node, value(self.input).dtype)
            return (
                node
                if _is_like(node, self.input)
                else build(aten.clone.default, node, memory_format=torch.channels_last_3d)
            )

        return [argument(slot, node) for slot, node in enumerate(self.tensors)]

    def region_arguments(self, build: Builder, conv: ConvNode) -> tuple[list[Node], Node, list[Node]]:
        """Returns a region's inputs, its weight, and the factors of `scale_layout`."""
        return self.arguments(build), conv.weight, []


def _is_like(piece: Node, input: Node) -> bool:
    """Returns whether a piece has the input's dtype, and is channels-last if the input is.

    One piece in the default layout would keep the loads of all the others from being vectorised.
    """
    return value(piece).dtype == value(input).dtype and is_channels_last(piece) >= is_channels_last(input)


class _Walk:
    """Walks back from a convolution's input, and fuses each node that nothing else needs materialised."""

    def __init__(self, input: Node, reader: Node, with_exprs: bool, one_piece: bool) -> None:
        self._input, self._reader, self._with_exprs, self._one_piece = input, reader, with_exprs, one_piece
        self._fused: list[Node] = []

    def _up(self, node: Node, takes: Callable[[Node], bool]) -> Node:
        """Fuses nodes while `takes` accepts them, and returns the tensor that the kernel then reads.

        Casts and copies before the earliest fused node stay with Inductor, unless they lead to a `cat` or to a
        materialised tensor that the kernel can read as it is.
        """
        top = node
        while not is_materialized(node, self._reader):
            if not is_copy(node):
                if not takes(node):
                    break
                self._fused.append(node)
                top = node.all_input_nodes[0]
            node = node.all_input_nodes[0]
        return node if read_cat(node) or (is_materialized(node, self._reader) and _is_like(node, self._input)) else top

    def _pads_itself(self, convolution: Convolution, axis: int) -> bool:
        """Returns whether the convolution has zero padding of its own along this axis.

        `ops.convolve` names its output size, so it may pad only at the end, as "same" does for a kernel of size 2.
        """
        if self._reader.target is not ops.convolve or convolution.padding[axis]:
            return convolution.padding[axis] > 0
        return not same(shape(self._reader)[2 + axis], convolution.output_size(shape(self._input)[2:])[axis])

    def _unpadded(self, convolution: Convolution) -> tuple[Node, Convolution, tuple[str, ...]]:
        amounts = list(convolution.padding)
        edges = ["Zeros" if self._pads_itself(convolution, axis) else "" for axis in range(3)]

        def takes(node: Node) -> bool:
            # A kernel skips planes of zeros, but a hidden layer turns zeros into something else.
            paddings = None if convolution.transposed or convolution.hidden or self._one_piece else read_padding(node)
            if paddings is None or any(edges[i] and (edges[i], p.edge) != ("Zeros",) * 2 for i, p in paddings.items()):
                return False
            for axis, padding in paddings.items():
                amounts[axis], edges[axis] = amounts[axis] + padding.before, padding.edge
            return True

        node = self._up(self._input, takes)
        return node, replace(convolution, padding=triple(amounts)), tuple(edge or "Zeros" for edge in edges)

    def _piece(self, top: Node, may_compute: bool) -> tuple[Piece, list[Node]]:
        cone = may_compute and (cone_of(top, self._reader, read_upsampling) or paired_cone_of(top, self._reader))
        roots = list(filter(None, (cone.root, cone.partner))) if cone else []
        exprs, _, operands = unrounded_exprs(roots, cone.nodes, [top]) if cone else ((), [], [])
        paired, on_device = len(roots) == 2, all(value(operand).device == value(top).device for operand in operands)
        are_readable = on_device and all(_is_like(root, self._input) for root in roots)
        if cone and are_readable and len(operands) - paired <= MOST_OPERANDS:
            root, nodes = cone.root, list(cone.nodes)
            self._fused += nodes
        else:
            known, paired = len(self._fused), False
            root, exprs, operands = (
                self._up(top, lambda node: bool(read_upsampling(node))),
                Piece().exprs,
                [],
            )
            nodes = self._fused[known:]
        upsampling = triple((1,))
        for factors in filter(None, map(read_upsampling, nodes)):
            upsampling = triple([a * b for a, b in zip(upsampling, factors, strict=True)])
        dtypes = tuple(DTYPE_NAMES[value(operand).dtype] for operand in operands)
        return Piece(upsampling, exprs, dtypes, paired), [root, *operands]

    def candidate(self, convolution: Convolution) -> PrologueCandidate:
        node, convolution, edges = self._unpadded(convolution)
        dtype, axis, parts = DTYPE_NAMES[value(self._input).dtype], 1, [node]
        whole_cells = fills_cells(convolution, dtype)
        if whole_cells and not self._one_piece and not is_materialized(node, self._reader) and (cat := read_cat(node)):
            channels = [shape(part)[1] for part in cat[1][:-1]] if cat[0] == 1 else []
            if len(cat[1]) <= MOST_PIECES and all(map(is_float, cat[1])) and fills_cells(convolution, dtype, channels):
                axis, parts = cat
                self._fused.append(node)
        pieces, tensors = zip(*(self._piece(part, self._with_exprs and whole_cells) for part in parts), strict=True)
        names = (title(node) for node in sorted(self._fused) if not is_copy(node))
        # Nearest upsampling was rewritten as indexing before tracing, so its nodes have lost their name.
        titles = tuple(dict.fromkeys(name.replace("unsafe_index", "upsample_nearest") for name in names))
        return PrologueCandidate(
            self._input, convolution, Prologue(pieces, axis, edges), tuple(chain(*tensors)), titles
        )


def prologue_candidates(
    input: Node, convolution: Convolution, reader: Node, one_piece: bool = False
) -> Iterator[PrologueCandidate]:
    """Yields the candidates, starting with the one that fuses most.

    Data movement is always cheaper in the kernel's producer. Arithmetic may not be, so one candidate leaves it out.
    With `one_piece`, no candidate joins or pads.
    """
    full = _Walk(input, reader, with_exprs=True, one_piece=one_piece).candidate(convolution)
    if full.prologue.has_exprs:
        yield full
    moving = _Walk(input, reader, with_exprs=False, one_piece=one_piece).candidate(convolution)
    yield moving if moving.titles else PrologueCandidate.plain(input, convolution)
