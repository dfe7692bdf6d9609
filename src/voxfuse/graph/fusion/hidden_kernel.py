"""Describes one kernel that computes a hidden layer, and builds the tensors that it takes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from voxfuse.config import DTYPE_NAMES
from voxfuse.graph.fusion.unrounded import unrounded_exprs
from voxfuse.graph.match.convolution import ConvNode
from voxfuse.graph.match.hidden import HiddenGroup, Product
from voxfuse.graph.match.nodes import Builder, aten, hint, is_channels_last, shape, value
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, Expr, HiddenLayer, Output, Region, Span, first_columns


def channels_of(node: Node) -> int:
    return hint(shape(node)[1])


def with_hidden_first(build: Builder, matrix: Node, is_hidden_first: bool) -> Node:
    """Swaps a pointwise weight's two axes, unless the first already runs along the hidden channels."""
    return matrix if is_hidden_first else build(aten.permute.default, matrix, [1, 0, 2, 3, 4])


def _needed_for(results: Sequence[Node], group: HiddenGroup) -> set[Node]:
    needed = set(results)
    for node in sorted(group.values, reverse=True):
        if node in needed:
            needed |= group.values.intersection(node.all_input_nodes)
    return needed


class HiddenKernel:
    """It runs one of a group's projections or, without one, all of the group's products."""

    def __init__(self, group: HiddenGroup, projection: ConvNode | None = None) -> None:
        self.projection = projection
        self.products: list[Product] = [] if projection else group.products
        results = [projection.input] if projection else [product.hidden for product in self.products]
        needed = _needed_for(results, group)
        self.expansions = [conv for conv in group.expansions if conv.node in needed]
        self.inputs: list[Node] = []  # The kernel reads these, joined along the channels.
        expansions = tuple(self._span(conv.input, conv.bias is not None) for conv in self.expansions)
        products = tuple(self._span(product.narrow, product.narrow is None) for product in self.products)
        sources = [conv.node for conv in self.expansions]
        exprs, numbers, _ = unrounded_exprs(sources, sorted(needed.difference(sources)), results)
        self.layer = HiddenLayer(channels_of(results[0]), expansions, exprs, tuple(numbers), products)
        self.convolution = replace((projection or self.expansions[0]).convolution, hidden=self.layer)

    def _span(self, input: Node | None, has_ones: bool) -> Span:
        if input is None:
            return Span(0, 0, has_ones)
        self.inputs += [input] * (input not in self.inputs)
        return Span(sum(map(channels_of, self.inputs[: self.inputs.index(input)])), channels_of(input), has_ones)

    def problem(self, input: Layout) -> RegionProblem:
        """Returns the problem on this input. A projection has no epilogue yet."""
        if self.projection:
            output = Output(0, self.convolution.out_channels, input.dtype, CHANNELS_LAST)
        else:
            output = Output(
                0, self.layer.width * first_columns(self.layer.products)[-1], "float32", reduction="Products"
            )
        region = Region(self.convolution, (Expr("convolution"),), (output,), input.prologue)
        return RegionProblem(region, input, (), input.size, allow_tf32=True)

    def input_layout(self, assume_channels_last: bool) -> Layout:
        samples, _, *size = (max(1, hint(length)) for length in shape(self.inputs[0]))
        order = CHANNELS_LAST if assume_channels_last or any(map(is_channels_last, self.inputs)) else DEFAULT_ORDER
        dtype: torch.dtype = value(self.inputs[0]).dtype
        return Layout.dense((samples, sum(map(channels_of, self.inputs)), *size), order, DTYPE_NAMES[dtype])

    def joined_input(self, build: Builder) -> Node:
        """A prologue reads through this `cat`. One piece in the default layout would slow the loads of all."""
        if len(self.inputs) == 1:
            return self.inputs[0]
        layout = torch.channels_last_3d if any(map(is_channels_last, self.inputs)) else torch.contiguous_format
        joined = build(aten.cat.default, self.inputs, 1)
        joined.meta["original_aten"] = aten.cat.default  # `explain` would name it after the gradient that it serves.
        return build(aten.clone.default, joined, memory_format=layout)

    def weight(self, build: Builder) -> Node:
        columns = []
        for conv in self.expansions:
            columns.append(with_hidden_first(build, conv.weight, not conv.convolution.transposed))
            columns += [build.reshape(conv.bias, (self.layer.width, 1, 1, 1, 1))] if conv.bias else []
        if self.projection:
            columns.append(with_hidden_first(build, self.projection.weight, self.projection.convolution.transposed))
        return build(aten.cat.default, columns, 1)
