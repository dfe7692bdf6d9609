"""Reads a convolution's input as a smaller tensor whose planes are repeated, shifted and padded, and writes it again.

Padding, nearest upsampling and a `cat` of zeros or of repeated frames all come to this one form, however they are
spelled and nested. Sizes may be symbolic, so a form is accepted only if it holds for all of them.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from voxfuse.graph.match.aten_ops import is_float, read_constant
from voxfuse.graph.match.data_movement import read_padding, read_upsampling
from voxfuse.graph.match.materialization import is_copy
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    hint,
    named_arguments,
    packet,
    same,
    same_shape,
    shape,
    value,
)

ZERO = -1  # This stands for the index of the plane that zero padding reads.


@dataclass(frozen=True)
class Stretch:
    """Along one axis, position i of `length` holds plane (i - before) // factor of a tensor that has so many `planes`.

    Where there is no such plane, the `edge` is "Zeros" or "Replicate". It is empty if that happens nowhere.
    """

    planes: int
    length: int
    factor: int = 1
    before: int = 0
    edge: str = ""

    @property
    def after(self) -> int:
        return self.length - self.before - self.planes * self.factor

    def plane_at(self, position: int) -> int | None:
        """Returns None if the answer depends on a symbolic size."""
        plane = (position - self.before) // self.factor
        if known(plane < 0):
            return ZERO if self.edge == "Zeros" else 0
        if known(plane >= self.planes):
            return ZERO if self.edge == "Zeros" else self.planes - 1
        return plane if known(plane >= 0) and known(plane < self.planes) else None

    def window(self, start: int, length: int) -> "Stretch":
        """Returns so many positions from `start` on, which may lie beyond either end."""
        moved = replace(self, length=length, before=self.before - start)
        return replace(moved, edge="") if moved.before <= 0 and known(moved.after <= 0) else moved

    def repeated(self, times: int) -> "Stretch":
        return replace(self, length=self.length * times, factor=self.factor * times, before=self.before * times)

    def padded(self, edge: str, before: int, length: int) -> "Stretch | None":
        """Returns None if the padding would be mistaken for planes that were cut off, or for another kind of edge."""
        may_lack = self.factor - 1 if edge == "Replicate" else 0
        fits = self.edge in ("", edge) and self.before >= -may_lack and known(self.after >= -may_lack)
        return replace(self, edge=edge).window(-before, length) if fits and edge != "Reflect" else None


@dataclass(frozen=True)
class Stretched:
    source: Node
    axes: tuple[Stretch, ...]

    @staticmethod
    def plain(node: Node) -> "Stretched":
        return Stretched(node, tuple(Stretch(length, length) for length in shape(node)[2:]))

    def with_axis(self, axis: int, stretch: Stretch) -> "Stretched":
        return replace(self, axes=(*self.axes[:axis], stretch, *self.axes[axis + 1 :]))


def _same_stretch(a: Stretch, b: Stretch) -> bool:
    return (a.factor, a.before, a.edge) == (b.factor, b.before, b.edge) and same(a.length, b.length)


def read_padded(node: Node, paddings: dict[int, tuple[str, int, int]], dtype: torch.dtype) -> Stretched | None:
    """Reads `node` with the edge, the amount before it and the new length that are given for some of its axes."""
    for inner in (_read(node, dtype), Stretched.plain(node)):
        axes = [each.padded(*paddings[axis]) if axis in paddings else each for axis, each in enumerate(inner.axes)]
        if all(axes):
            return Stretched(inner.source, tuple(filter(None, axes)))
    return None


def _read_part(node: Node) -> tuple[Node, int, int] | None:
    """Returns the tensor, the axis and the start of a slice or of one part of a split."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    if packet(call) not in (aten.slice, aten.split, aten.split_with_sizes):
        return None
    arguments = named_arguments(call)
    whole, axis = arguments["self"], arguments["dim"] % 5
    if call is node:
        start = (arguments["start"] or 0) if arguments["step"] == 1 else None
    else:
        start = sum(part.shape[axis] for part in value(call)[: node.args[1]])
    return (whole, axis - 2, start) if axis >= 2 and type(start) is int and start >= 0 else None


def _read_repeats(node: Node) -> Sequence[int] | None:
    """Returns how often each plane is repeated along each axis. Tiling a single plane repeats it too."""
    if packet(node) not in (aten.expand, aten.repeat):
        return read_upsampling(node)
    before, after = shape(node.all_input_nodes[0]), shape(node)
    if len(before) != 5 or not same_shape(before[:2], after[:2]):
        return None
    axes = zip(before[2:], after[2:], strict=True)
    times = [1 if same(old, new) else new if same(old, 1) and type(new) is int else 0 for old, new in axes]
    return times if all(times) else None


def _read_cat(node: Node, dtype: torch.dtype) -> Stretched | None:
    """Extends the longest part over the whole axis, and checks that this gives the other parts."""
    axis, parts = named_arguments(node)["dim"] % 5 - 2, named_arguments(node)["tensors"]
    if axis < 0 or any(len(shape(part)) != 5 or value(part).dtype != value(node).dtype for part in parts):
        return None
    lengths = [shape(part)[2 + axis] for part in parts]
    starts = [0, *accumulate(lengths)]
    found = {index: _read(part, dtype) for index, part in enumerate(parts) if read_constant(part) != 0}
    longest = max(found, key=lambda index: (hint(lengths[index]), index), default=None)
    if longest is None or any(type(length) is not int for length in lengths[:longest] + lengths[longest + 1 :]):
        return None
    main = found[longest]
    edge = main.axes[axis].edge or ("Replicate" if len(found) == len(parts) else "Zeros")
    whole = replace(main.axes[axis], edge=edge).window(-starts[longest], starts[-1])

    def agrees(index: int) -> bool:
        part, positions = found.get(index), range(lengths[index])
        if part and not (
            part.source is main.source
            and all(map(_same_stretch, part.with_axis(axis, main.axes[axis]).axes, main.axes))
        ):
            return False
        planes = [(whole.plane_at(starts[index] + i), part.axes[axis].plane_at(i) if part else ZERO) for i in positions]
        return all(ours is not None and theirs is not None and same(ours, theirs) for ours, theirs in planes)

    return main.with_axis(axis, whole) if all(agrees(i) for i in range(len(parts)) if i != longest) else None


def _read(node: Node, dtype: torch.dtype) -> Stretched:
    """Sees through casts between float32 and `dtype`, since one cast of the source to `dtype` does as they all do."""
    plain = Stretched.plain(node)
    if node.op != "call_function" or not node.all_input_nodes or not is_float(node):
        return plain
    first = node.all_input_nodes[0]
    if is_copy(node) and value(first).dtype in (dtype, torch.float32):
        inner = _read(first, dtype)
        # The last value before the movement makes the best source, since other users may have it stored.
        return plain if inner.source is first and value(node).dtype == dtype else inner
    if (paddings := read_padding(node)) is not None and (paddings or same_shape(shape(first), shape(node))):
        amounts = {axis: (each.edge, each.before, shape(node)[2 + axis]) for axis, each in paddings.items()}
        return read_padded(first, amounts, dtype) or plain
    if times := _read_repeats(node):
        inner = _read(first, dtype)
        return Stretched(inner.source, tuple(map(Stretch.repeated, inner.axes, times)))
    if part := _read_part(node):
        whole, axis, start = part
        # A part of a padded tensor might hold nothing but padding, which no source could give.
        inner = Stretched.plain(whole) if (inner := _read(whole, dtype)).axes[axis].edge else inner
        return inner.with_axis(axis, inner.axes[axis].window(start, shape(node)[2 + axis]))
    return (packet(node) is aten.cat and _read_cat(node, dtype)) or plain


def _gather(build: Builder, node: Node, axis: int, index: Node, operation: object) -> Node:
    """Indexes one spatial axis. The prologue's reader and `explain` go by the name of the `operation`."""
    result = build(aten._unsafe_index.Tensor, node, [*[None] * (2 + axis), index])
    result.meta["original_aten"] = operation
    return result


def emit_stretched(build: Builder, source: Node, axes: Sequence[Stretch]) -> Node:
    """Upsamples, crops and pads, in the forms and the order that a prologue can take over."""
    node, zeros = source, [0] * 6
    for axis, each in enumerate(axes):
        if each.factor > 1:
            index = build.arange(each.planes * each.factor, node)
            index = build(aten.div.Tensor_mode, index, each.factor, rounding_mode="floor")
            node = _gather(build, node, axis, index, aten.upsample_nearest3d.default)
    for axis, each in enumerate(axes):
        if each.edge == "Replicate":
            index = build(aten.sub.Tensor, build.arange(each.length, node), each.before)
            index = build(aten.clamp_max.default, build(aten.clamp_min.default, index, 0), shape(node)[2 + axis] - 1)
            node = _gather(build, node, axis, index, aten.replication_pad3d.default)
        elif each.edge:
            zeros[4 - 2 * axis : 6 - 2 * axis] = each.before, each.after
        elif not same(each.length, shape(node)[2 + axis]):
            node = build(aten.slice.Tensor, node, 2 + axis, -each.before, each.length - each.before)
    if not all(same(amount, 0) for amount in zeros):
        node = build(aten.constant_pad_nd.default, node, zeros)
        node.meta["original_aten"] = aten.constant_pad_nd.default
    return node
