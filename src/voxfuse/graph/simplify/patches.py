"""Gives cuBLAS a patch embedding whose input is one patch for each sample, since that is a matrix product.

A convolution's tiles lie within a sample, and here a sample has a single output position, so they would be empty.
"""

from dataclasses import replace
from math import prod

from torch.fx import Graph, Node

from voxfuse.config import CompileSettings
from voxfuse.graph.match import nodes
from voxfuse.graph.match.convolution import convolution_of, unsupported_reason
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    device_of,
    is_channels_last,
    named_arguments,
    reads_strides,
    same_shape,
    shape,
    value,
)
from voxfuse.graph.report import Decision, undecided
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, Convolution, Order
from voxfuse.ops.arguments import MATRIX_PRODUCT, suits_matrix_product

_RULE = "multiply patches as matrices"


def _rows(build: Builder, node: Node, order: Order) -> Node:
    return build.reshape(build(aten.permute.default, node, list(order)), (shape(node)[0], prod(shape(node)[1:])))


def _patches(build: Builder, rows: Node, like: Node, order: Order) -> Node:
    ordered = build.reshape(rows, [shape(like)[axis] for axis in order])
    return build(aten.permute.default, ordered, [order.index(axis) for axis in range(5)])


def _transposed(build: Builder, matrix: Node) -> Node:
    return build(aten.permute.default, matrix, [1, 0])


def _rewrite(call: Node, convolution: Convolution) -> list[Decision]:
    """The weight is put in the order of the input, which is the larger of the two."""
    arguments = named_arguments(call)
    input, weight, output = arguments["input"], arguments["weight"], arguments.get("grad_output", call)
    build, order = Builder(output, before=call), CHANNELS_LAST if is_channels_last(input) else DEFAULT_ORDER
    decision = replace(undecided("", call, convolution, input, output), fallback=MATRIX_PRODUCT, rules=(_RULE,))
    if output is call:
        factors, bias = (_rows(build, input, order), _transposed(build, _rows(build, weight, order))), arguments["bias"]
        product = build(aten.mm.default, *factors) if bias is None else build(aten.addmm.default, bias, *factors)
        nodes.replace(call, build.reshape(product, shape(call)))
        return [replace(decision, title=str(convolution))]
    gradient, titles = _rows(build, output, DEFAULT_ORDER), []
    for result in list(call.users):
        if result.args[1] == 0:
            new = _patches(build, build(aten.mm.default, gradient, _rows(build, weight, order)), input, order)
            titles.append(f"input gradient of {convolution}")
        elif result.args[1] == 1:
            rows = build(aten.mm.default, _transposed(build, gradient), _rows(build, input, order))
            new = _patches(build, rows, weight, order)
            titles.append(f"weight gradient of {convolution}")
        else:
            new = build(aten.sum.dim_IntList, gradient, [0])
        nodes.replace(result, new)
    return [replace(decision, title=title) for title in titles]


def multiply_patches_as_matrices(graph: Graph, settings: CompileSettings) -> list[Decision]:
    decisions = []
    for call in [
        node for node in graph.nodes if node.target in (aten.convolution.default, aten.convolution_backward.default)
    ]:
        input, weight = (named_arguments(call)[name] for name in ("input", "weight"))
        if not (convolution := convolution_of(call)) or not same_shape(shape(input)[2:], convolution.kernel):
            continue
        if settings.forces(device_of(input)) or unsupported_reason(convolution, input, weight, settings):
            continue
        if suits_matrix_product(convolution, value(input).dtype, settings.launch.allow_tf32) and not reads_strides(
            graph
        ):
            decisions += _rewrite(call, convolution)
    return decisions
