"""Turns a fusion group into a region, and puts the operator that runs it into the graph."""

import operator
from dataclasses import replace as changed
from typing import Any

from torch.fx import Node

from voxfuse import ops
from voxfuse._compat.fx import visible_results
from voxfuse.config import DTYPE_NAMES, CompileSettings
from voxfuse.graph.fusion.epilogue import FusionGroup
from voxfuse.graph.fusion.pool_tail import PoolTail
from voxfuse.graph.fusion.prologue import PrologueCandidate
from voxfuse.graph.fusion.unrounded import unrounded_exprs
from voxfuse.graph.match.aliasing import base_of
from voxfuse.graph.match.aten_ops import (
    DEPTH,
    IN_PLANE,
    ROUNDINGS,
    ROW,
    emit_reduction,
    is_float,
    read_constant,
    read_pointwise,
    read_pool,
    read_reduction,
)
from voxfuse.graph.match.comparisons import is_compared
from voxfuse.graph.match.materialization import is_copy
from voxfuse.graph.match.nodes import (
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
from voxfuse.ir.idioms import with_idioms
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, WHOLE_DEPTH, Expr, Output, Region, as_text
from voxfuse.planner.plan import Plan


def _finished(build: Builder, node: Node, windows: Node, kind: str) -> Node:
    """Finishes a reduction within a plane from the partial results that the epilogue wrote for each window."""
    reduction = read_reduction(node)
    assert reduction
    result = emit_reduction(build, kind, windows, reduction.axes)
    if reduction.kind == "Mean":
        result = build(aten.div.Tensor, result, product(shape(reduction.source)[axis] for axis in reduction.axes))
    result.meta["val"] = value(node)
    return result


class Lowering:
    def __init__(self, group: FusionGroup, candidate: PrologueCandidate) -> None:
        self.group, self.candidate = group, candidate
        self._operands: list[tuple[Node, int]] = []  # Each comes with the number of axes to append to it.
        self.index_of: dict[Node, int] = {}
        self._exprs = [Expr("convolution")]
        self._sums = self._add(Expr("Multiply", (0, self._add(Expr("operand"))))) if candidate.scale_layout else 0
        # This holds the output for each node that the kernel replaces. Two statistics may share one output, as a mean
        # and a variance do, so each also has its index along that output's depth axis.
        self._results: dict[Node, tuple[Output, int | None]] = {}

        for member in group.stored:
            self._results[member] = self._dense_output(member, member), None
        reductions = {node: read_pool(node) or read_reduction(node) for node in group.reduced}
        with_variance = {self._index_of(r.source) for r in reductions.values() if r and r.kind == "Variance"}
        for node, source in group.reduced.items():
            if tail := group.tails.get(node):
                self._results[tail.result] = self._pooled_output(tail, source), None
            else:
                self._results[node] = self._reduced_output(node, source, self._index_of(source) in with_variance)
        exprs, numbers = with_idioms(self._exprs, [output.expr for output, _ in self._results.values()])
        for number, (node, (output, moment)) in zip(numbers, list(self._results.items()), strict=True):
            self._results[node] = changed(output, expr=number), moment
        outputs = tuple(dict.fromkeys(output for output, _ in self._results.values()))
        self.region = Region(candidate.convolution, exprs, outputs, candidate.prologue)

    def _add(self, expr: Expr) -> int:
        if expr.operation in ("operand", "constant") or expr not in self._exprs:
            self._exprs.append(expr)
            return len(self._exprs) - 1
        return self._exprs.index(expr)

    def _rounded(self, expr: int, node: Node) -> int:
        rounding = ROUNDINGS.get(value(node).dtype)
        return self._add(Expr(rounding, (expr,))) if rounding and self._exprs[expr].operation != rounding else expr

    def _index_of(self, argument: Any) -> int:
        if (constant := read_constant(argument)) is not None:
            expr = self._add(Expr("constant", constant=constant))
            return self._rounded(expr, argument) if isinstance(argument, Node) else expr
        if argument not in self.index_of:
            computed = argument in self.group.members or argument in self.group.borrowed
            self.index_of[argument] = self._compute(argument) if computed else self._read(argument)
        # Whatever follows a stored or compared value must see it as the rest of the graph does.
        expr = self.index_of[argument]
        return self._rounded(expr, argument) if argument in self.group.stored or is_compared(argument) else expr

    def _read(self, operand: Node, axes_after: int = 0) -> int:
        self._operands.append((operand, axes_after))
        return self._add(Expr("operand"))

    def _compute(self, member: Node) -> int:
        conv = self.group.conv
        if member is conv.node:
            if conv.bias is None:
                return self._sums
            return self._add(Expr("Add", (self._sums, self._read(conv.bias, axes_after=3))))
        if reduction := read_reduction(member):
            operation = "row" if reduction.axes == ROW else "channels"
            return self._add(Expr(operation, (self._index_of(reduction.source),), reduction=reduction.kind))
        if member in self.group.borrowed and is_copy(member):
            return self._index_of(member.args[0])
        call = read_pointwise(member)
        assert call
        inputs = tuple(map(self._index_of, call.arguments))
        if call.operation != "Cast":
            return self._add(Expr(call.operation, inputs))
        return self._rounded(inputs[0], member) if is_float(call.arguments[0]) else inputs[0]

    def _dense_output(self, node: Node, source: Node) -> Output:
        expr = self._index_of(source)
        if node is source and self._exprs[expr].operation == ROUNDINGS.get(value(node).dtype):
            expr = self._exprs[expr].inputs[0]  # The store itself rounds.
        return Output(expr, hint(shape(node)[1]), DTYPE_NAMES[value(node).dtype], order_of(node))

    def _pooled_output(self, tail: PoolTail, source: Node) -> Output:
        pool, statistic = read_pool(tail.values[0]), tail.statistic and read_reduction(tail.statistic)
        assert pool
        after, _, operands = unrounded_exprs(tail.values[:1], tail.values[1:], tail.values[-1:])
        output = changed(self._dense_output(tail.result, source), reduction=pool.kind, window=pool.window, after=after)
        if operands:
            output = changed(output, first_operand=len(self._operands) + bool(self.candidate.scale_layout))
        for operand in operands:
            self._read(operand)
        return changed(output, order=DEFAULT_ORDER, statistic=statistic.kind) if statistic else output

    def _reduced_output(self, node: Node, source: Node, has_moments: bool) -> tuple[Output, int | None]:
        output, reduction = self._dense_output(node, source), read_reduction(node)
        assert reduction
        if reduction.axes == DEPTH:
            return changed(output, reduction=reduction.kind, window=WHOLE_DEPTH), None
        if window := IN_PLANE.get(reduction.axes):
            kind = "Sum" if reduction.kind == "Mean" else reduction.kind
            return changed(output, order=CHANNELS_LAST, reduction=kind, window=window, ragged=True), None
        if node in (*self.group.softmax_sums, *self.group.softmax_sums.values()):
            return Output(output.expr, output.channels, "float32", reduction="Softmax"), int(reduction.kind == "Sum")
        if has_moments and reduction.kind in ("Mean", "Variance"):
            return Output(output.expr, output.channels, "float32", reduction="Moments"), int(reduction.kind != "Mean")
        return Output(output.expr, output.channels, "float32", reduction=reduction.kind), None

    @property
    def operands(self) -> list[Node]:
        return [node for node, _ in self._operands]

    def problem(self, settings: CompileSettings) -> RegionProblem:
        operands = self.candidate.scale_layout, *(layout_hint(operand, after) for operand, after in self._operands)
        return self.group.conv.problem(self.region, self.candidate.layout, tuple(filter(None, operands)), settings)

    def bytes_written(self, settings: CompileSettings) -> dict[Node, int]:
        """Returns the size of the tensor that the kernel writes for each node that it replaces."""
        layouts = dict(zip(self.region.outputs, self.problem(settings).outputs, strict=True))
        return {node: layouts[output].bytes for node, (output, _) in self._results.items()}

    def install(self, plan: Plan[Any]) -> Node:
        """Replaces the group's nodes with a call of `run_region`, and returns that.

        The new nodes may come before their operands, so the caller must sort the graph.
        """
        conv, build = self.group.conv, Builder(self.group.conv.node)
        operands = [build.reshape(node, padded_shape(node, 5 - after) + (1,) * after) for node, after in self._operands]
        size = list(shape(conv.node)[2:])
        inputs, weight, scales = self.candidate.region_arguments(build, conv)
        arguments = as_text(self.region), inputs, weight, scales + operands, size, plan.config.as_text()
        call = build(ops.run_region, *arguments)
        outputs = {output: build(operator.getitem, call, i) for i, output in enumerate(self.region.outputs)}
        for node, (output, moment) in self._results.items():
            result = _finished(build, node, outputs[output], output.reduction) if output.ragged else outputs[output]
            if moment is not None:
                result = build(aten.slice.Tensor, result, 2, moment, moment + 1)
                if node in map(base_of, visible_results(node.graph)):
                    # The caller would see the gaps in which the other statistic lies.
                    result = build(aten.mul.Tensor, result, 1)
            node.replace_all_uses_with(result)
        for node in self._results:
            erase_if_dead(node)
        return call
