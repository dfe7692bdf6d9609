"""Bounds the magnitude of a tensor that comes from a norm over few values, without reading the tensor.

No value is larger than the root of a sum of squares that includes its own. So after such a norm, the bound depends on
the weights alone. It is also tight, since the values cannot all lie far below it.
"""

from dataclasses import dataclass
from math import inf, sqrt
from typing import Any

import torch
from torch.fx import Node

from voxfuse.graph.match.aten_ops import (
    is_cast,
    is_float,
    is_reshape,
    read_constant,
    read_pointwise,
    read_reduction,
    unreshaped,
)
from voxfuse.graph.match.data_movement import read_cat, read_padding, read_upsampling
from voxfuse.graph.match.nodes import aten, is_tensor, is_volume, packet, product, same, shape, value

# The bound is the root of this many times a typical value, which leaves FP8 eight powers of two below that.
_LONGEST_NORM = 4096
_GATES = ("Sigmoid", "Tanh", "Erf")

# A sum of products. Each has a factor, and the graph's inputs whose largest magnitudes it multiplies.
Bound = tuple[tuple[float, tuple[Node, ...]], ...]


@dataclass(frozen=True)
class Sources:
    """What a convolution's input is put together from."""

    bounds: tuple[Bound, ...]
    inputs: tuple[Node, ...]  # These are inputs of the graph, such as frame caches, of which nothing is known.


def _same_values(node: Any) -> Any:
    while isinstance(node, Node) and (is_cast(node) or packet(node) in (aten.clone, aten.expand)):
        node = node.args[0]
    return node


def _arguments(node: Any, *operations: str) -> tuple[Any, ...]:
    pointwise = read_pointwise(node) if is_tensor(node := _same_values(node)) else None
    return tuple(map(_same_values, pointwise.arguments)) if pointwise and pointwise.operation in operations else ()


def _without_epsilon(node: Any) -> Any:
    arguments = _arguments(node, "Add", "Maximum")
    return arguments[0] if arguments and (read_constant(arguments[1]) or 0) > 0 else node


def _after_norm(numerator: Any, under_root: Any) -> Bound | None:
    """Returns the bound of numerator / sqrt(under_root), if that is a norm."""
    total = _without_epsilon(under_root)
    if not (is_tensor(total) and (reduction := read_reduction(total)) and reduction.kind in ("Sum", "Mean")):
        return None
    squares = _same_values(reduction.source)
    is_square = _arguments(squares, "Power") == (numerator, 2) or _arguments(squares, "Multiply") == (numerator,) * 2
    # In float16 the squares of small values are lost, and the quotient can then exceed its bound.
    if not is_square or value(squares).dtype == torch.float16 or len(shape(total)) != len(shape(squares)):
        return None
    count = product(shape(squares)[axis] for axis in reduction.axes)
    if type(count) is not int or count > _LONGEST_NORM:
        return None
    return ((sqrt(count) if reduction.kind == "Mean" else 1.0, ()),)


def _of_quotient(numerator: Any, divisor: Any) -> Bound | None:
    if root := _arguments(_without_epsilon(divisor), "Sqrt"):
        return _after_norm(numerator, root[0])
    # This is how SiLU arrives.
    terms = _arguments(divisor, "Add")
    exponent = terms and terms[1] == 1 and _arguments(terms[0], "Exp")
    return _bound(numerator) if exponent and _arguments(exponent[0], "Negate") == (numerator,) else None


def _of_product(left: Any, right: Any) -> Bound | None:
    if root := _arguments(right, "Rsqrt"):
        return _after_norm(left, root[0])
    if (first := _bound(left)) is None or (second := _bound(right)) is None:
        return None
    return tuple((a * b, these + those) for a, these in first for b, those in second)


def _of_sum(left: Any, right: Any) -> Bound | None:
    """Two whole tensors might nearly cancel, so only a bias may be added."""
    is_bias = not is_tensor(right) or unreshaped(right).op == "placeholder"
    if not is_bias or (first := _bound(left)) is None or (second := _bound(right)) is None:
        return None
    return first + second


def _bound(node: Any) -> Bound | None:
    if (constant := read_constant(node := _same_values(node))) is not None:
        return ((abs(constant), ()),) * bool(constant) if abs(constant) < inf else None
    if not is_float(node):
        return None
    if node.op == "placeholder":
        is_vector = sum(not same(size, 1) for size in shape(node)) <= 1
        return ((1.0, (node,)),) if is_vector else None
    if is_reshape(node) or packet(node) is aten.permute or _arguments(node, "Relu"):
        return _bound(node.args[0])
    if arguments := _arguments(node, *_GATES):
        # The gate of any other value might be nearly shut, and the bound then far too high.
        return ((1.0, ()),) if is_volume(node) and _bound(arguments[0]) else None
    if arguments := _arguments(node, "Add", "Subtract"):
        return _of_sum(*arguments)
    if arguments := _arguments(node, "Multiply"):
        return _of_product(*arguments)
    return _of_quotient(*arguments) if (arguments := _arguments(node, "Divide")) else None


def _pieces(node: Node) -> list[Node]:
    """Goes back through what only moves values within a sample."""
    if cat := read_cat(node):
        return [piece for part in cat[1] for piece in _pieces(part)]
    if node.target is aten.unsqueeze.default and (frame := node.all_input_nodes[0]).target is aten.select.int:
        return _pieces(frame.all_input_nodes[0]) if node.args[1] == frame.args[1] == 2 else [node]
    is_slice = node.target is aten.slice.Tensor and node.args[1:2] in ((1,), (2,), (3,), (4,))
    is_copy = is_cast(node) or packet(node) is aten.clone
    is_moved = is_slice or is_copy or read_padding(node) is not None or read_upsampling(node)
    return _pieces(node.all_input_nodes[0]) if is_moved else [node]


def sources_of(input: Node) -> Sources | None:
    """Returns None unless a norm bounds each piece of the tensor that the graph itself computes."""
    pieces = dict.fromkeys(_pieces(input))
    bounds = [_bound(piece) for piece in pieces if piece.op != "placeholder"]
    if not (bounds and all(bounds) and all(map(is_float, pieces))):
        return None
    inputs = tuple(piece for piece in pieces if piece.op == "placeholder")
    return Sources(tuple(dict.fromkeys(filter(None, bounds))), inputs)
