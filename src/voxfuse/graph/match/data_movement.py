"""Recognises padding, `cat` and nearest upsampling, as they appear after Inductor's decompositions.

Replicate and reflect padding and upsampling arrive as indexing. They are told apart by the values of their indices.
With symbolic sizes those values are known only for the traced call. Then padding must also come from a pad operator,
and the indices of upsampling must be an integer division, as pre_grad/upsampling.py writes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from voxfuse._compat.eager import on_real_tensors
from voxfuse.graph.match.aten_ops import has_pointwise_tag, is_reshape, unreshaped
from voxfuse.graph.match.nodes import (
    all_ones,
    aten,
    hint,
    is_tensor,
    named_arguments,
    packet,
    padded_shape,
    prims,
    same,
    shape,
    title,
    value,
)
from voxfuse.ir.region import Triple, triple

INDEXING = (aten._unsafe_index, aten.index)


@dataclass(frozen=True)
class Padding:
    edge: str
    before: int


def is_movement(node: Node) -> bool:
    return packet(node) in (*INDEXING, aten.cat, aten.constant_pad_nd)


def _constant(node: Node, symbols: list[Any]) -> Any:
    """Evaluates an index tensor at the traced sizes, and appends the symbolic sizes that it uses to `symbols`.

    Returns None unless the tensor is arithmetic on sizes and ranges alone.
    """
    if isinstance(value(node), torch.SymInt):
        symbols.append(value(node))
        return value(node).node.hint
    is_arithmetic = has_pointwise_tag(node) or is_reshape(node)
    if not is_tensor(node) or not (is_arithmetic or packet(node) in (prims.iota, prims.convert_element_type)):
        return None
    inputs = {other: _constant(other, symbols) for other in node.all_input_nodes}
    if any(found is None for found in inputs.values()):
        return None
    keywords = {**node.kwargs, **({"device": torch.device("cpu")} if "device" in node.kwargs else {})}
    with on_real_tensors():
        return node.target(*map_arg(node.args, inputs.get), **map_arg(keywords, inputs.get))  # type: ignore[operator]


@dataclass(frozen=True)
class _Indexing:
    """Describes how an indexing operator gathers along one spatial axis."""

    sources: list[int]  # This is the input index of each output element, at the traced sizes.
    before: int  # This is the axis's length in the input, as `after` is in the output.
    after: int
    symbols: list[Any]  # The sources depend on these symbolic sizes.
    index: Node

    @property
    def is_static(self) -> bool:
        return type(self.before) is int and not self.symbols


def _indexings(node: Node) -> dict[int, _Indexing] | None:
    if packet(node) not in INDEXING or not len(shape(node)) == len(shape(node.all_input_nodes[0])) == 5:
        return None
    indices = {axis: index for axis, index in enumerate(named_arguments(node)["indices"]) if index is not None}
    first, last = min(indices), max(indices)
    if first < 2 or len(indices) != last - first + 1:
        return None
    found = {}
    for axis, index in indices.items():
        sizes, symbols = padded_shape(index, len(indices)), list[Any]()
        others = sizes[: axis - first] + sizes[axis - first + 1 :]
        if value(index).dtype != torch.int64 or len(sizes) != len(indices) or not all_ones(others):
            return None
        if (tensor := _constant(index, symbols)) is None:
            return None
        with on_real_tensors():
            sources = tensor.flatten().tolist()
        found[axis - 2] = _Indexing(sources, shape(node.all_input_nodes[0])[axis], shape(node)[axis], symbols, index)
    return found


def _lies_a_constant_from(size: int, length: int) -> bool:
    return same(size - length, hint(size) - hint(length))


def _padding_behind(indices: Sequence[int], length: int) -> Padding | None:
    before = indices.count(0) - 1 if length > 1 else 0
    if before >= 0 and indices == [min(max(i - before, 0), length - 1) for i in range(len(indices))]:
        return Padding("Replicate", before)
    before = indices[0]
    if before >= 0 and indices == [length - 1 - abs(length - 1 - abs(i - before)) for i in range(len(indices))]:
        return Padding("Reflect", before) if min(indices) >= 0 else None
    return None


def read_padding(node: Node) -> dict[int, Padding] | None:
    """Returns the padding of each spatial axis that the node lengthens, or None if a prologue cannot do the same."""
    if packet(node) is aten.constant_pad_nd and len(shape(node)) == 5:
        arguments = named_arguments(node)
        amounts = [*arguments["pad"], *[0] * 6]
        if arguments["value"] != 0 or any(type(n) is not int or n < 0 for n in amounts) or any(amounts[6:]):
            return None
        return {2 - i: Padding("Zeros", amounts[2 * i]) for i in range(3) if any(amounts[2 * i : 2 * i + 2])}
    if (indexings := _indexings(node)) is None:
        return None
    paddings = {}
    for axis, each in indexings.items():
        length, sizes = hint(each.before), (each.after, *each.symbols)
        is_fixed = title(node).endswith(("_pad1d", "_pad2d", "_pad3d")) and all(
            _lies_a_constant_from(n, each.before) for n in sizes
        )
        if not (each.is_static or is_fixed):
            return None
        if each.sources != list(range(length)):
            padding = len(each.sources) > length and _padding_behind(each.sources, length)
            if not padding or padding.before + length > len(each.sources):
                return None
            paddings[axis] = padding
    return paddings


def _is_quotient(indexing: _Indexing, factor: int) -> bool:
    """Returns whether the indices are arange(length * factor) // factor for every length."""
    node = unreshaped(indexing.index)
    if node.target is aten.div.Tensor_mode and node.args[1] == factor:
        node = unreshaped(node.all_input_nodes[0])
    elif factor > 1:
        return False
    counts = packet(node) is prims.iota and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    return counts and same(indexing.after, indexing.before * factor)


def read_upsampling(node: Node) -> Triple | None:
    if (indexings := _indexings(node)) is None:
        return None
    factors = [1, 1, 1]
    for axis, each in indexings.items():
        factors[axis] = factor = len(each.sources) // hint(each.before)
        repeats = factor and each.sources == [i for i in range(hint(each.before)) for _ in range(factor)]
        if not (repeats and (each.is_static or _is_quotient(each, factor))):
            return None
    return triple(factors)


def read_cat(node: Node) -> tuple[int, list[Node]] | None:
    """Returns the axis and the inputs of a `cat` that joins volumes along the channels or the depth."""
    if packet(node) is not aten.cat or len(shape(node)) != 5:
        return None
    axis, parts = named_arguments(node)["dim"] % 5, named_arguments(node)["tensors"]
    if axis not in (1, 2) or any(len(shape(part)) != 5 for part in parts):
        return None
    lengths = [shape(part)[axis] for part in parts]
    known = all(statically_known_true(n > 0) and (axis == 2 or type(n) is int) for n in lengths)
    return (axis, parts) if known else None
