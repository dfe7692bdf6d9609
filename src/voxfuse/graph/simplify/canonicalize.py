"""Rules that bring what follows a convolution into one form: five dimensions, and reductions that a kernel has.

Norms and flattened softmaxes reach us as arithmetic on reshaped tensors. None of them is matched by name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from voxfuse.graph.match.aten_ops import (
    CHANNELS,
    DEPTH,
    IN_PLANE,
    ROW,
    VOLUME,
    Reduction,
    emit_pool,
    emit_reduction,
    read_pointwise,
    read_pool,
    read_reduction,
    unreshaped,
)
from voxfuse.graph.match.nodes import (
    Builder,
    all_ones,
    aten,
    hint,
    is_tensor,
    packet,
    padded_shape,
    product,
    same,
    same_shape,
    shape,
    value,
)
from voxfuse.graph.match.provenance import Provenance, has_short_rows

# Axes before a reshape, and the axes after it that hold the same elements.
Group = tuple[list[int], list[int]]


def axis_groups(before: Sequence[int], after: Sequence[int]) -> list[Group] | None:
    """Axes of size 1 are in no group. None if symbolic sizes hide the answer."""
    shapes = (before, after)
    pending = [[axis for axis, size in enumerate(sizes) if not same(size, 1)] for sizes in shapes]
    groups: list[Group] = []
    while pending[0] and pending[1]:
        group = [pending[0].pop(0)], [pending[1].pop(0)]
        while not same(*(counts := [product(shapes[side][axis] for axis in group[side]) for side in (0, 1)])):
            smaller = int(hint(counts[1]) < hint(counts[0]))
            if not pending[smaller]:
                return None
            group[smaller].append(pending[smaller].pop(0))
        groups.append(group)
    return None if any(pending) else groups


def _without_identity(argument: Any, user: Node, provenance: Provenance) -> Any:
    """Skips reshapes that come back to where they began, and an expand that the user would do by broadcasting."""
    if not is_tensor(argument):
        return argument
    others = [other for other in user.all_input_nodes if is_tensor(other) and packet(other) is not aten.expand]
    if packet(argument) is aten.expand and any(same_shape(shape(other), shape(user)) for other in others):
        return argument.args[0] if provenance.may_fuse(unreshaped(argument.args[0])) else argument
    base = unreshaped(argument)
    reduction = read_reduction(base)
    is_ours = provenance.may_fuse(base) or (reduction and provenance.may_fuse(reduction.source))
    return base if is_ours and same_shape(shape(base), shape(argument)) else argument


def skip_identities(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    if pool := read_pool(node):
        source = _without_identity(pool.source, node, provenance)
        return None if source is pool.source else emit_pool(build, pool.kind, source, pool.window)
    if not read_pointwise(node):
        return None
    arguments = [_without_identity(argument, node, provenance) for argument in node.args]
    return None if all(a is b for a, b in zip(arguments, node.args, strict=True)) else build(node.target, *arguments)


def sink_reshape(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """f(reshape(y), a) = reshape(f(y, a')), where a' is `a` in the axes of y."""
    if not read_pointwise(node) or provenance.may_fuse(node):
        return None
    after = shape(node)
    whole = [other for other in node.all_input_nodes if is_tensor(other) and same_shape(shape(other), after)]
    base = next(filter(provenance.may_fuse, map(unreshaped, whole)), None)
    groups = None if base is None else axis_groups(shape(base), after)
    if base is None or groups is None or same_shape(shape(base), after):
        return None
    before = shape(base)

    def in_base_axes(argument: Any) -> Any:
        if not is_tensor(argument) or not shape(argument):
            return argument
        if argument in whole and same_shape(shape(unreshaped(argument)), before):
            return unreshaped(argument)
        sizes = padded_shape(argument, len(after))
        varying = [group for group in groups if not all_ones(sizes[axis] for axis in group[1])]
        kept = [
            [size if any(axis in group[side] for group in varying) else 1 for axis, size in enumerate(full)]
            for side, full in enumerate((before, after))
        ]
        expanded = argument if same_shape(sizes, kept[1]) else build(aten.expand.default, argument, kept[1])
        return build.reshape(expanded, kept[0])

    return build.reshape(build(node.target, *map(in_base_axes, node.args)), after)


def is_canonical(node: Node, reduction: Reduction) -> bool:
    """A reduction that an epilogue has: in float32, and keeping its axes."""
    axes = (VOLUME,) if reduction.kind == "Variance" else (VOLUME, CHANNELS, DEPTH, *IN_PLANE)
    float32 = value(node).dtype == value(reduction.source).dtype == torch.float32
    direct = reduction.source in node.all_input_nodes and not reduction.correction
    return float32 and direct and reduction.axes in axes and len(shape(node)) == len(shape(reduction.source)) == 5


def is_over_volume(node: Node, *kinds: str) -> bool:
    """Returns whether this is a canonical reduction of each volume, of one of these kinds if any are given."""
    if not (reduction := read_reduction(node)) or (kinds and reduction.kind not in kinds):
        return False
    return reduction.axes == VOLUME and is_canonical(node, reduction)


def _variance(build: Builder, source: Node, axes: tuple[int, ...]) -> Node:
    if axes == VOLUME:
        return emit_reduction(build, "Variance", source, axes)
    deviation = build(aten.sub.Tensor, source, emit_reduction(build, "Mean", source, axes))
    return emit_reduction(build, "Mean", build(aten.mul.Tensor, deviation, deviation), axes)


def _first_axes(node: Node, reduction: Reduction, is_of_short_rows: bool) -> list[tuple[int, ...]]:
    """Any other norm or softmax within a plane is left whole, since Inductor needs only one pass for it."""
    row = [ROW] * is_of_short_rows
    if reduction.kind == "Variance":
        return [VOLUME, CHANNELS, *row]
    is_alone = len(reduction.source.users) == 1 and packet(node.all_input_nodes[0]) is not aten.var_mean
    return [VOLUME, CHANNELS, DEPTH, *(IN_PLANE if is_alone else row)]


def _first_axes_after_pool(reduction: Reduction, reduced: set[int]) -> list[tuple[int, ...]]:
    """A kernel takes a statistic of a pool's results only in place of storing them, so nothing else may need them."""
    is_alone = len(unreshaped(reduction.source).users) == len(reduction.source.users) == 1
    return [VOLUME] * (is_alone and reduction.kind != "Variance") + [CHANNELS] * (reduced == set(CHANNELS))


def split_reduction(node: Node, build: Builder, provenance: Provenance) -> Node | None:
    """Reduces axes that a kernel has first, and the rest on the small result."""
    reduction = read_reduction(node)
    if reduction is None or not provenance.may_fuse(base := unreshaped(reduction.source)):
        return None
    before, after, kind = shape(base), shape(reduction.source), reduction.kind
    if (base is reduction.source and is_canonical(node, reduction)) or not (groups := axis_groups(before, after)):
        return None
    reduced = {axis for group in groups if set(group[1]) <= set(reduction.axes) for axis in group[0]}
    if base in provenance.pooled:
        choices = _first_axes_after_pool(reduction, reduced)
    else:
        choices = _first_axes(node, reduction, reduced == set(ROW) and has_short_rows(base))
    for first in choices:
        if reduced & set(first) and all_ones(before[axis] for axis in first if axis not in reduced):
            break
    else:
        return None

    left = list(after)
    for base_axes, axes in groups:
        if set(base_axes) & set(first):
            for axis in axes:
                left[axis] = product(before[a] for a in base_axes if a not in first) if axis == axes[0] else 1

    def finish(second_kind: str, partial: Node) -> Node:
        if all_ones(left[axis] for axis in reduction.axes):
            return partial
        return emit_reduction(build, second_kind, build.reshape(partial, left), reduction.axes)

    source = build.cast(base, torch.float32)
    if kind != "Variance":
        result = finish(kind, emit_reduction(build, kind, source, first))
    else:
        result = finish("Mean", _variance(build, source, first))
        if not all_ones(left[axis] for axis in reduction.axes):
            result = build(aten.add.Tensor, result, finish(kind, emit_reduction(build, "Mean", source, first)))
        if reduction.correction:
            count = product(after[axis] for axis in reduction.axes)
            result = build(aten.div.Tensor, build(aten.mul.Tensor, result, count), count - 1)
    return build.reshape(build.cast(result, value(node).dtype), shape(node))
