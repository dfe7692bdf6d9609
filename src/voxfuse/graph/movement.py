"""Padding, `cat` and nearest upsampling, as they appear after Inductor's decompositions.

Replicate and reflect padding and upsampling arrive as indexing. They are told apart by the values of their indices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from voxfuse.graph.nodes import aten, is_tensor, named_arguments, packet, prims, shape
from voxfuse.graph.vocabulary import is_reshape
from voxfuse.region import Triple, triple

_INDEXING = (aten._unsafe_index, aten.index)


@dataclass(frozen=True)
class Padding:
    edge: str
    before: int


def is_movement(node: Node) -> bool:
    return packet(node) in (*_INDEXING, aten.cat, aten.constant_pad_nd)


def _constant(node: Node) -> Any:
    """None if the value depends on an input of the graph."""
    is_arithmetic = torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_reshape(node)
    if not is_tensor(node) or not (is_arithmetic or packet(node) in (prims.iota, prims.convert_element_type)):
        return None
    inputs = {other: _constant(other) for other in node.all_input_nodes}
    if any(tensor is None for tensor in inputs.values()):
        return None
    keywords = {**node.kwargs, **({"device": torch.device("cpu")} if "device" in node.kwargs else {})}
    with _disable_current_modes():
        return node.target(*map_arg(node.args, inputs.get), **map_arg(keywords, inputs.get))  # type: ignore[operator]


def _indices(node: Node) -> dict[int, list[int]] | None:
    """For each spatial axis that is indexed, where its elements come from."""
    if packet(node) not in _INDEXING or not len(shape(node)) == len(shape(node.all_input_nodes[0])) == 5:
        return None
    indices: dict[int, Node] = {axis: n for axis, n in enumerate(node.args[1]) if n is not None}  # type: ignore[arg-type]
    first, last = min(indices), max(indices)
    if first < 2 or len(indices) != last - first + 1:
        return None
    found = {}
    for axis, index in indices.items():
        tensor, length = _constant(index), shape(node.all_input_nodes[0])[axis]
        if tensor is None or tensor.dtype != torch.int64 or type(length) is not int:
            return None
        with _disable_current_modes():
            sizes = (1,) * (len(indices) - tensor.dim()) + tuple(tensor.shape)
            if len(sizes) != len(indices) or sizes[axis - first] != tensor.numel():
                return None
            found[axis - 2] = tensor.flatten().tolist()
    return found


def _padding_behind(indices: Sequence[int], length: int) -> Padding | None:
    before = indices.count(0) - 1 if length > 1 else 0
    if before >= 0 and indices == [min(max(i - before, 0), length - 1) for i in range(len(indices))]:
        return Padding("Replicate", before)
    before = indices[0]
    if before >= 0 and indices == [length - 1 - abs(length - 1 - abs(i - before)) for i in range(len(indices))]:
        return Padding("Reflect", before) if min(indices) >= 0 else None
    return None


def read_padding(node: Node) -> dict[int, Padding] | None:
    """Of each spatial axis that it lengthens."""
    if packet(node) is aten.constant_pad_nd and len(shape(node)) == 5:
        arguments = named_arguments(node)
        amounts = [*arguments["pad"], *[0] * 6]
        if arguments["value"] != 0 or any(type(n) is not int or n < 0 for n in amounts) or any(amounts[6:]):
            return None
        return {2 - i: Padding("Zeros", amounts[2 * i]) for i in range(3) if any(amounts[2 * i : 2 * i + 2])}
    if (indices := _indices(node)) is None:
        return None
    paddings, size = {}, shape(node.all_input_nodes[0])[2:]
    for axis, sources in indices.items():
        if sources != list(range(size[axis])):
            padding = len(sources) > size[axis] and _padding_behind(sources, size[axis])
            if not padding or padding.before + size[axis] > len(sources):
                return None
            paddings[axis] = padding
    return paddings


def read_upsampling(node: Node) -> Triple | None:
    if (indices := _indices(node)) is None:
        return None
    factors, size = [1, 1, 1], shape(node.all_input_nodes[0])[2:]
    for axis, sources in indices.items():
        factors[axis] = len(sources) // size[axis]
        if not sources or sources != [i for i in range(size[axis]) for _ in range(factors[axis])]:
            return None
    return triple(factors)


def read_cat(node: Node) -> tuple[int, list[Node]] | None:
    """The axis and the parts, if it joins volumes along the channels or the depth."""
    if packet(node) is not aten.cat or len(shape(node)) != 5:
        return None
    arguments = named_arguments(node)
    axis, parts = arguments["dim"] % 5, arguments["tensors"]
    lengths = [shape(part)[axis] if len(shape(part)) == 5 else 0 for part in parts]
    known = all(type(n) is int and n > 0 for n in lengths[:-1]) and len(shape(parts[-1])) == 5
    return (axis, parts) if axis in (1, 2) and known and statically_known_true(lengths[-1] > 0) else None
