"""Takes a maximum or a minimum before the monotone functions that precede it, so that they run on fewer values.

For a rising f, max(f(y)) = f(max(y)), and for a falling one it is f(-max(-y)). A norm rises or falls with the sign of
its weight, which is known before its statistics are. So one run of the convolution gives those and the pool together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf, isfinite, prod

from torch.fx import Node, map_arg

from voxfuse.graph.match.aten_ops import (
    CHANNELS,
    emit_pool,
    emit_reduction,
    is_cast,
    is_float,
    is_reshape,
    pointwise_operation,
    read_constant,
    read_pointwise,
    read_pool,
    read_reduction,
)
from voxfuse.graph.match.comparisons import find_ties
from voxfuse.graph.match.convolution import ConvNode
from voxfuse.graph.match.nodes import Builder, aten, device_of, is_volume, packet, same_shape, shape, value
from voxfuse.graph.match.provenance import Provenance
from voxfuse.graph.simplify.algebra import awaits_merging
from voxfuse.graph.simplify.canonicalize import is_canonical
from voxfuse.ir.region import Expr
from voxfuse.planner.pointwise_cost import instructions_of

# These rise and map zero to zero. Functions such as the logarithm are absent, since they give NaN for some values.
_RISING_THROUGH_ZERO = ("Cast", "Expm1", "Erf", "Tanh", "Relu")
_RISING = (*_RISING_THROUGH_ZERO, "Exp", "Sigmoid", "Add", "Maximum", "Minimum")
# Signs that are read from tensors take a small launch, so the rule must save this many instructions for each value.
_INSTRUCTIONS_FOR_SIGNS = 4
_LEAST_WINDOW_BEFORE_A_NORM = 4  # After a smaller one, a second run of the convolution may be the cheaper way.


@dataclass(frozen=True)
class _Step:
    """The last of its nodes is a monotone function of `source`, and nothing else needs any of them."""

    source: Node
    nodes: tuple[Node, ...]
    falls: bool = False
    factor: Node | None = None  # If set, the direction turns wherever this tensor is negative.


def _signed_inputs(factor: Node, conv: ConvNode, provenance: Provenance) -> list[Node] | None:
    """Returns the tensors whose product has the factor's sign, or None if that sign depends on the convolution."""
    if not provenance.depends_on(factor, conv):
        return [factor]
    if pointwise_operation(factor) in ("Rsqrt", "Sqrt"):
        return []
    is_product = pointwise_operation(factor) == "Multiply" and all(map(is_float, factor.args))  # type: ignore[arg-type]
    if not (is_product or is_cast(factor) or is_reshape(factor) or packet(factor) is aten.expand):
        return None
    parts = [_signed_inputs(each, conv, provenance) for each in filter(is_float, factor.all_input_nodes)]
    return None if None in parts else [tensor for part in parts for tensor in part or ()]


def _without_statistics(factor: Node, build: Builder, conv: ConvNode, provenance: Provenance) -> Node:
    """Returns the factor with ones for its square roots. That keeps its sign, and needs nothing of the convolution."""
    if not provenance.depends_on(factor, conv):
        return factor
    if pointwise_operation(factor) in ("Rsqrt", "Sqrt"):
        return build(aten.full.default, list(shape(factor)), 1, dtype=value(factor).dtype, device=device_of(factor))
    arguments = map_arg(factor.args, lambda n: _without_statistics(n, build, conv, provenance) if is_float(n) else n)
    return build(factor.target, *arguments, **factor.kwargs)


def _single_step(node: Node, provenance: Provenance) -> _Step | None:
    call = read_pointwise(node)
    sources = [each for each in call.arguments if each in provenance or is_volume(each)] if call else []
    if not call or len(sources) != 1 or not (sources[0] in provenance and is_float(sources[0]) and is_float(node)):
        return None
    source, operation = sources[0], call.operation
    if not same_shape(shape(source), shape(node)):
        return None
    is_first = call.arguments[0] is source
    if operation in (*_RISING, "Negate", "Subtract"):
        return _Step(source, (node,), operation == "Negate" or (operation == "Subtract" and not is_first))
    if not (operation == "Multiply" or (operation == "Divide" and is_first)):
        return None
    factor = call.arguments[is_first]
    if (constant := read_constant(factor)) is not None:
        return _Step(source, (node,), constant < 0) if constant and isfinite(constant) else None
    is_readable = is_float(factor) and device_of(factor) == device_of(node)
    signed = _signed_inputs(factor, provenance.convs[node], provenance) if is_readable else None
    if signed is None or (signed and operation == "Divide"):  # A divisor may be zero.
        return None
    return _Step(source, (node,), factor=factor if signed else None)


def _branch(node: Node, source: Node, provenance: Provenance) -> list[Node] | None:
    """Returns the nodes from `source` to `node`, if they rise and map zero to zero."""
    if node is source:
        return []
    step, call = _single_step(node, provenance), read_pointwise(node)
    if not step or not call or step.falls or step.factor or len(node.users) > 1:
        return None
    keeps_zero = call.operation in (*_RISING_THROUGH_ZERO, "Multiply", "Divide")
    before = _branch(step.source, source, provenance) if keeps_zero else None
    return None if before is None else [*before, node]


def _two_sided_step(node: Node, provenance: Provenance) -> _Step | None:
    """Reads a choice by sign between two rising branches that meet at zero, as in LeakyReLU and ELU."""
    if pointwise_operation(node) != "Where":
        return None
    condition, above, below = node.args
    assert isinstance(condition, Node)
    is_by_sign = pointwise_operation(condition) == "Greater" and read_constant(condition.args[1]) == 0
    if not is_by_sign or len(condition.users) > 1 or is_volume(condition.args[1]):  # type: ignore[arg-type]
        return None
    if (source := condition.all_input_nodes[0]) not in provenance:
        return None
    first, second = (_branch(each, source, provenance) for each in (above, below))  # type: ignore[arg-type]
    return None if first is None or second is None else _Step(source, (condition, *first, *second, node))


def _steps_before(node: Node, provenance: Provenance) -> Iterator[_Step]:
    """Walks back from a value that has one user."""
    while step := _single_step(node, provenance) or _two_sided_step(node, provenance):
        yield step
        if not set(step.nodes).issuperset(step.source.users):
            return
        node = step.source


def _saved_instructions(steps: list[_Step], provenance: Provenance, may_pass_norm: bool) -> float:
    """Estimates what each value saves if these steps run after the selection."""
    first, last = steps[-1].source, steps[0].nodes[-1]
    if (first in provenance.late) != (last in provenance.late):
        return inf if may_pass_norm else 0
    if value(first).itemsize < value(last).itemsize:
        return 0  # A pool's tail would not take the wider result.
    operations = filter(None, (pointwise_operation(node) for step in steps for node in step.nodes))
    has_factors, falls = any(step.factor for step in steps), sum(step.falls for step in steps) % 2
    return sum(instructions_of(Expr(each)) for each in operations) - (_INSTRUCTIONS_FOR_SIGNS if has_factors else falls)


def _direction(steps: list[_Step], build: Builder, provenance: Provenance) -> Node | int:
    """Returns 1 where the steps rise together, and -1 where they fall."""
    source = steps[-1].source
    direction: Node | int = (-1) ** sum(step.falls for step in steps)
    for factor in filter(None, (step.factor for step in steps)):
        signed = _without_statistics(factor, build, provenance.convs[source], provenance)
        is_negative = build.cast(build(aten.lt.Scalar, signed, 0), value(source).dtype)
        signs = build(aten.add.Tensor, build(aten.mul.Tensor, is_negative, -2), 1)
        direction = build(aten.mul.Tensor, signs, direction)
    return direction


def select_before_monotone(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    if (pool := read_pool(node)) and pool.kind == "Max" and not awaits_merging(node, provenance):
        source, select = pool.source, partial(emit_pool, build, "Max", window=pool.window)
        may_pass_norm, least_gain = prod(pool.window) >= _LEAST_WINDOW_BEFORE_A_NORM, 0
    elif (
        (top := read_reduction(node))
        and top.kind in ("Max", "Min")
        and top.axes != CHANNELS
        and is_canonical(node, top)
    ):
        source, select = top.source, partial(emit_reduction, build, top.kind, axes=top.axes)
        may_pass_norm, least_gain = True, _INSTRUCTIONS_FOR_SIGNS  # What follows a reduction takes a launch too.
    else:
        return None
    found = list(_steps_before(source, provenance)) if source in provenance and len(source.users) == 1 else []
    chains = [found[:count] for count in range(len(found), 0, -1)]
    gains = [_saved_instructions(chain, provenance, may_pass_norm) for chain in chains]
    if not gains or max(gains) <= least_gain:
        return None
    if source in find_ties(node.graph)[1]:  # Another kernel might round the selected value differently.
        return None
    steps = chains[gains.index(max(gains))]
    direction = _direction(steps, build, provenance)

    def turned(tensor: Node) -> Node:
        return tensor if direction == 1 else build(aten.mul.Tensor, tensor, direction)

    copies = {steps[-1].source: turned(select(turned(steps[-1].source)))}
    for each in (each for step in reversed(steps) for each in step.nodes):
        copies[each] = build(each.target, *map_arg(each.args, lambda other: copies.get(other, other)))
    return copies[source]
