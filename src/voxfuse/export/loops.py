"""Writes one tensor of the graph as a kernel that computes each element from materialised tensors.

This stands in for Inductor, which an exported file does not have.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import count

from torch.fx import Node

from voxfuse.codegen.cpp import CPP_TYPES, block, float_literal
from voxfuse.config import DTYPE_NAMES
from voxfuse.export.sizes import flattened, scalar_text, size_text, unflattened
from voxfuse.graph.match.aten_ops import (
    ROUNDINGS,
    Pool,
    Reduction,
    is_float,
    is_reshape,
    pointwise_operation,
    read_constant,
    read_pointwise,
    read_pool,
    read_reduction,
)
from voxfuse.graph.match.nodes import aten, hint, is_tensor, named_arguments, packet, prims, product, same, shape, value
from voxfuse.graph.simplify.canonicalize import axis_groups

Index = tuple[str, ...]
_WARP = 32
_TRIVIAL_WORK = 2**20  # Recomputing this many elements costs less than a launch does.
_LONGEST_REDUCTION = 2**16  # Beyond this length, one warp for each result would leave the GPU idle.
_EXACT_INTEGERS = 2**24
_MOVES = (aten.expand, aten.permute, aten.slice, aten.select)


def _is_position(node: Node) -> bool:
    """Returns whether the node makes integers from a range and small constants. A float holds those exactly."""
    if packet(node) is prims.iota:
        return type(node.args[0]) is int and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    numbers_fit = all(abs(n) < _EXACT_INTEGERS**0.5 for n in node.args if isinstance(n, int))
    moves_on = is_reshape(node) or packet(node) in (aten.add, aten.sub, aten.mul, aten.remainder)
    inputs = node.all_input_nodes
    return moves_on and numbers_fit and not node.kwargs and len(inputs) == 1 and _is_position(inputs[0])


def _count(call: Reduction | Pool) -> int:
    return product(call.window if isinstance(call, Pool) else [shape(call.source)[axis] for axis in call.axes])


def can_compute(node: Node) -> bool:
    """Returns whether a loop can compute this node from its inputs."""
    if not is_tensor(node):
        return False
    if call := read_pool(node) or read_reduction(node):
        return 0 < hint(_count(call)) <= _LONGEST_REDUCTION
    tensors = [other for other in node.all_input_nodes if is_tensor(other)]
    if _is_position(node) or (read_constant(node) is not None and is_float(node)):
        return True
    if packet(node) is aten.cat:
        axis = named_arguments(node)["dim"]
        is_plain = all(len(shape(part)) == len(shape(node)) and type(shape(part)[axis]) is int for part in tensors)
        return is_plain and all(map(is_float, tensors))
    if packet(node) in (aten.slice, aten.select) and not is_reshape(node):
        is_fixed = type(shape(tensors[0])[named_arguments(node)["dim"]]) is int and len(node.all_input_nodes) == 1
        return is_fixed and is_float(node)
    is_known = read_pointwise(node) or is_reshape(node) or packet(node) in _MOVES
    return bool(is_known) and all(is_float(other) or can_compute(other) for other in tensors)


@dataclass
class _Scope:
    runs: int  # The scope's code runs this many times in the whole kernel.
    known: dict[tuple[Node, Index], str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


def _bare(expression: str) -> str:
    """Removes the one pair of brackets that index arithmetic comes in."""
    return expression.removeprefix("(").removesuffix(")")


def _broadcast(index: Index, sizes: Sequence[int]) -> Index:
    return tuple("0" if same(n, 1) else i for i, n in zip(index[len(index) - len(sizes) :], sizes, strict=True))


def _reshaped(index: Index, after: Sequence[int], before: Sequence[int]) -> Index:
    moved = ["0"] * len(before)
    for old, new in axis_groups(before, after) or [(list(range(len(before))), list(range(len(after))))]:
        offset = flattened([index[axis] for axis in new], [after[axis] for axis in new])
        for axis, i in zip(old, unflattened(offset, [before[axis] for axis in old]), strict=True):
            moved[axis] = i
    return tuple(moved)


def _moved(node: Node, index: Index) -> Index:
    """Returns the index that an element of a view has in the tensor beneath the view."""
    arguments, before = named_arguments(node), shape(node.args[0])  # type: ignore[arg-type]
    if is_reshape(node):
        return _reshaped(index, shape(node), before)
    if packet(node) is aten.expand:
        return _broadcast(index, before)
    if packet(node) is aten.permute:
        return tuple(i for _, i in sorted(zip([axis % len(index) for axis in arguments["dims"]], index, strict=True)))
    axis = arguments["dim"] % len(before)
    if packet(node) is aten.select:
        return (*index[:axis], str(arguments["index"] % before[axis]), *index[axis:])
    start, _, step = slice(arguments["start"], arguments["end"], arguments["step"]).indices(before[axis])
    moved = str(start) if index[axis] == "0" else f"({index[axis]} * {step} + {start})"
    return (*index[:axis], moved, *index[axis + 1 :])


class Loop:
    """The C++ `body` that computes one element of `root`, and the `tensors` that it reads.

    `stored` holds the nodes that are materialised already, and `store` materialises another by a routine of its own.
    """

    def __init__(self, root: Node, stored: Container[Node], store: Callable[[Node], object]) -> None:
        self._stored, self._store, self._names = stored, store, count()
        self.tensors: list[Node] = []
        self.lanes, self._is_reducing = 1, False
        self._scope = _Scope(hint(product(shape(root))))
        result = self._compute(root, self._named(unflattened("at", shape(root))))
        self.body = [*self._scope.lines, f"return {result};"]

    def _define(self, kind: str, expression: str) -> str:
        name = f"{kind[0].lower()}{next(self._names)}"
        self._scope.lines.append(f"const {kind} {name} = {expression};")
        return name

    def _named(self, index: Sequence[str]) -> Index:
        return tuple(self._define("Index", _bare(i)) if " " in i else i for i in index)

    def _value(self, argument: object, index: Index) -> str:
        if (constant := read_constant(argument)) is not None and not isinstance(argument, Node):
            return float_literal(constant)
        assert isinstance(argument, Node)
        if not is_tensor(argument):
            return f"float({scalar_text(argument)})"
        key = argument, _broadcast(index, shape(argument))
        if key not in self._scope.known:
            is_inline = argument not in self._stored and can_compute(argument) and not self._is_wasteful(argument)
            self._scope.known[key] = self._compute(*key) if is_inline else self._load(*key)
        return self._scope.known[key]

    def _is_wasteful(self, node: Node) -> bool:
        call, runs = read_pool(node) or read_reduction(node), self._scope.runs
        return bool(call and runs > hint(product(shape(node))) and runs * hint(_count(call)) > _TRIVIAL_WORK)

    def _load(self, node: Node, index: Index) -> str:
        self._store(node)
        if node not in self.tensors:
            self.tensors.append(node)
        kind, data = CPP_TYPES[DTYPE_NAMES[value(node).dtype]], f"data[{self.tensors.index(node)}]"
        return self._define("float", f"element<{kind}>({data}, {_bare(flattened(index, shape(node)))})")

    def _nested(self, repeats: int, opening: str, compute: Callable[[], str]) -> str:
        outer, self._scope = self._scope, _Scope(self._scope.runs * repeats, dict(self._scope.known))
        result = compute()
        inner, self._scope = self._scope, outer
        return block(opening, [*inner.lines, f"return {result};"])

    def _reduce(self, node: Node, call: Reduction | Pool, index: Index) -> str:
        sizes, counter = shape(call.source), f"r{next(self._names)}"
        axes = (2, 3, 4) if isinstance(call, Pool) else call.axes
        window = call.window if isinstance(call, Pool) else [sizes[axis] for axis in axes]
        outer = iter(index if len(index) < len(sizes) else [i for axis, i in enumerate(index) if axis not in axes])
        inner = dict(zip(axes, unflattened(counter, window), strict=True))
        if isinstance(call, Pool):
            inner = {axis: f"({index[axis]} * {n} + {inner[axis]})" for axis, n in zip(axes, window, strict=True)}
        source_index = [inner[axis] if axis in axes else next(outer) for axis in range(len(sizes))]

        # A warp shares the first reduction if it runs along memory, or if there are too few results to fill the GPU.
        is_first, repeats = not self._is_reducing, hint(_count(call))
        along_memory = isinstance(call, Reduction) and same(product(sizes[max(axes) + 1 :]), 1) and repeats >= _WARP
        if is_first and repeats >= _WARP // 4 and (along_memory or self._scope.runs * _WARP <= _TRIVIAL_WORK // 8):
            self.lanes = _WARP
        lanes, self._is_reducing = self.lanes if is_first else 1, True
        body = self._nested(
            repeats, f"[&](Index {counter})", lambda: self._value(call.source, self._named(source_index))
        )
        self._is_reducing = not is_first
        function = f"variance<{call.correction}" if call.kind == "Variance" else f"reduce<{call.kind}"  # type: ignore[union-attr]
        return f"{function}, {lanes}>(Index({size_text(_count(call))}), {body})"

    def _concatenate(self, node: Node, index: Index) -> str:
        arguments, start, choices = named_arguments(node), 0, []
        axis = arguments["dim"] % len(index)
        # Lanes may take different branches, so none of them may share a reduction.
        was_reducing, self._is_reducing = self._is_reducing, True
        runs, total = self._scope.runs, shape(node)[axis]
        for part in (part for part in arguments["tensors"] if shape(part)[axis]):
            moved = (*index[:axis], f"({index[axis]} - {start})", *index[axis + 1 :])
            self._scope.runs = runs * shape(part)[axis] // total
            start += shape(part)[axis]
            branch = self._nested(1, "[&]", lambda: self._value(part, self._named(moved)))  # noqa: B023
            choices.append(f"{branch}()" if start == total else f"{index[axis]} < {start} ? {branch}()")
        self._scope.runs, self._is_reducing = runs, was_reducing
        return " : ".join(choices)

    def _compute(self, node: Node, index: Index) -> str:
        if is_reshape(node) or packet(node) in _MOVES:
            return self._value(node.args[0], self._named(_moved(node, index)))
        if (constant := read_constant(node)) is not None:
            expression = float_literal(constant)
        elif packet(node) is prims.iota:
            expression = f"float({index[0]})"
        elif packet(node) is aten.cat:
            expression = self._concatenate(node, index)
        elif call := read_pool(node) or read_reduction(node):
            expression = self._reduce(node, call, index)
        else:
            pointwise = read_pointwise(node)
            operation, arguments = (
                (pointwise.operation, pointwise.arguments) if pointwise else (pointwise_operation(node), node.args)
            )
            values = ", ".join(self._value(argument, index) for argument in arguments)
            expression = values if operation == "Cast" else f"{operation}::apply({values})"
        rounding = ROUNDINGS.get(value(node).dtype)
        return self._define("float", f"{rounding}::apply({expression})" if rounding else expression)
