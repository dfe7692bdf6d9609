"""Turns a draft into a region, and puts the operator that runs it into the graph."""

import operator
from dataclasses import replace as changed
from typing import Any

from torch.fx import Node

from voxfuse import ops
from voxfuse.graph.anchors import Settings
from voxfuse.graph.draft import Draft
from voxfuse.graph.feed import Feed
from voxfuse.graph.memory import is_copy
from voxfuse.graph.nodes import (
    Builder,
    aten,
    erase_if_dead,
    hint,
    layout_hint,
    order_of,
    padded_shape,
    product,
    shape,
    value,
)
from voxfuse.graph.vocabulary import (
    DEPTH,
    IN_PLANE,
    ROUNDINGS,
    emit_reduction,
    is_float,
    read_constant,
    read_pointwise,
    read_pool,
    read_reduction,
)
from voxfuse.modes import DTYPE_NAMES
from voxfuse.planner.problems import RegionProblem
from voxfuse.region import CHANNELS_LAST, WHOLE_DEPTH, Output, Region, Step, as_text


def _finished(build: Builder, node: Node, windows: Node, kind: str) -> Node:
    """A reduction within a plane, from its results over windows."""
    reduction = read_reduction(node)
    assert reduction
    result = emit_reduction(build, kind, windows, reduction.axes)
    if reduction.kind == "Mean":
        result = build(aten.div.Tensor, result, product(shape(reduction.source)[axis] for axis in reduction.axes))
    result.meta["val"] = value(node)
    return result


class Lowering:
    def __init__(self, draft: Draft, feed: Feed) -> None:
        self.draft, self.feed = draft, feed
        self._operands: list[tuple[Node, int]] = []  # each with the number of axes to append to it
        self.steps_of: dict[Node, int] = {}
        self._steps = [Step("convolution")]
        # For each node that the kernel replaces: the output, and for a moment its place along the depth axis.
        self._results: dict[Node, tuple[Output, int | None]] = {}

        for member in draft.stored:
            self._results[member] = self._dense_output(member, member), None
        reductions = {node: read_pool(node) or read_reduction(node) for node in draft.reduced}
        with_variance = {self._step_of(r.source) for r in reductions.values() if r and r.kind == "Variance"}
        for node, source in draft.reduced.items():
            self._results[node] = self._reduced_output(node, source, self._step_of(source) in with_variance)
        outputs = tuple(dict.fromkeys(output for output, _ in self._results.values()))
        self.region = Region(feed.convolution, tuple(self._steps), outputs, feed.prologue)

    def _add(self, step: Step) -> int:
        if step.operation in ("operand", "constant") or step not in self._steps:
            self._steps.append(step)
            return len(self._steps) - 1
        return self._steps.index(step)

    def _rounded(self, step: int, node: Node) -> int:
        rounding = ROUNDINGS.get(value(node).dtype)
        return self._add(Step(rounding, (step,))) if rounding else step

    def _step_of(self, argument: Any) -> int:
        if (constant := read_constant(argument)) is not None:
            step = self._add(Step("constant", constant=constant))
            return self._rounded(step, argument) if isinstance(argument, Node) else step
        if argument not in self.steps_of:
            computed = argument in self.draft.members or argument in self.draft.borrowed
            self.steps_of[argument] = self._compute(argument) if computed else self._read(argument)
        # Whatever follows a stored value must see it as the rest of the graph does.
        step = self.steps_of[argument]
        return self._rounded(step, argument) if argument in self.draft.stored else step

    def _read(self, operand: Node, axes_after: int = 0) -> int:
        self._operands.append((operand, axes_after))
        return self._add(Step("operand"))

    def _compute(self, member: Node) -> int:
        anchor = self.draft.anchor
        if member is anchor.node:
            return 0 if anchor.bias is None else self._add(Step("Add", (0, self._read(anchor.bias, axes_after=3))))
        if reduction := read_reduction(member):
            return self._add(Step("channels", (self._step_of(reduction.source),), reduction=reduction.kind))
        if member in self.draft.borrowed and is_copy(member):
            return self._step_of(member.args[0])
        call = read_pointwise(member)
        assert call
        inputs = tuple(map(self._step_of, call.arguments))
        if call.operation != "Cast":
            return self._add(Step(call.operation, inputs))
        return self._rounded(inputs[0], member) if is_float(call.arguments[0]) else inputs[0]

    def _dense_output(self, node: Node, source: Node) -> Output:
        step = self._step_of(source)
        if node is source and self._steps[step].operation == ROUNDINGS.get(value(node).dtype):
            step = self._steps[step].inputs[0]  # the store rounds
        return Output(step, hint(shape(node)[1]), DTYPE_NAMES[value(node).dtype], order_of(node))

    def _reduced_output(self, node: Node, source: Node, has_moments: bool) -> tuple[Output, int | None]:
        output, reduction = self._dense_output(node, source), read_reduction(node)
        if pool := read_pool(node):
            return changed(output, reduction=pool.kind, window=pool.window), None
        assert reduction
        if reduction.axes == DEPTH:
            return changed(output, reduction=reduction.kind, window=WHOLE_DEPTH), None
        if window := IN_PLANE.get(reduction.axes):
            kind = "Sum" if reduction.kind == "Mean" else reduction.kind
            return changed(output, order=CHANNELS_LAST, reduction=kind, window=window, ragged=True), None
        if has_moments and reduction.kind in ("Mean", "Variance"):
            return Output(output.step, output.channels, "float32", reduction="Moments"), int(reduction.kind != "Mean")
        return Output(output.step, output.channels, "float32", reduction=reduction.kind), None

    def problem(self, settings: Settings) -> RegionProblem:
        operands = tuple(layout_hint(operand, axes_after) for operand, axes_after in self._operands)
        return self.draft.anchor.problem(self.region, self.feed.layout, operands, settings)

    def install(self) -> None:
        """The new nodes may come before their operands. The caller sorts the graph."""
        anchor, build = self.draft.anchor, Builder(self.draft.anchor.node)
        operands = [build.reshape(node, padded_shape(node, 5 - after) + (1,) * after) for node, after in self._operands]
        size = list(shape(anchor.node)[2:])
        call = build(ops.run_region, as_text(self.region), self.feed.arguments(build), anchor.weight, operands, size)
        outputs = {output: build(operator.getitem, call, i) for i, output in enumerate(self.region.outputs)}
        for node, (output, moment) in self._results.items():
            result = _finished(build, node, outputs[output], output.reduction) if output.ragged else outputs[output]
            node.replace_all_uses_with(
                result if moment is None else build(aten.slice.Tensor, result, 2, moment, moment + 1)
            )
        for node in self._results:
            erase_if_dead(node)
