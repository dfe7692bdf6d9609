"""Splits `convolution_backward` into dgrad, wgrad and the bias's sum, so that each is planned on its own."""

import dataclasses

from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse.config import CompileSettings
from voxfuse.graph.match.convolution import RANK, ConvNode, convolution_of, unsupported_reason
from voxfuse.graph.match.nodes import Builder, aten, named_arguments, replace, shape, value
from voxfuse.graph.report import Decision, undecided
from voxfuse.ir.region import Convolution
from voxfuse.ops.dispatch import TUNING_POLICIES

_IS_DGRAD = "voxfuse dgrad"  # This is a key of a node's meta.
_INPUT, WEIGHT, _BIAS = range(3)


def tensors_of(call: Node) -> list[Node]:
    return [named_arguments(call)[name] for name in ("grad_output", "input", "weight")]


def is_dgrad(node: Node) -> bool:
    return _IS_DGRAD in node.meta


def undecided_conv(conv: ConvNode) -> Decision:
    convolution = dataclasses.replace(conv.convolution, hidden=None)
    name = f"input gradient of {convolution.adjoint()}" if is_dgrad(conv.node) else str(convolution)
    return undecided(name, conv.node, convolution, conv.input, conv.node)


def _dgrad(result: Node, gradient: Node, weight: Node, convolution: Convolution, policy: int) -> Node:
    """Returns the input gradient as a convolution like any other, which is later planned with its epilogue."""
    adjoint, build, size = convolution.adjoint(), Builder(result), shape(result)[2:]
    *geometry, groups = adjoint.arguments
    is_static = all(type(n) is int for n in shape(gradient)[2:] + size)
    if is_static and (output_padding := adjoint.output_padding(shape(gradient)[2:], size)):
        node = build(aten.convolution.default, gradient, weight, None, *geometry, output_padding, groups)
    else:
        node = build(ops.convolve, gradient, weight, None, list(size), policy, *adjoint.arguments)
    node.meta["val"] = value(result)  # The region that replaces it can write any layout.
    node.meta.update({_IS_DGRAD: True, RANK: convolution.rank})
    return node


def _split(call: Node, settings: CompileSettings) -> list[Decision]:
    if not (convolution := convolution_of(call)):
        return []
    gradient, input, weight = tensors_of(call)
    if reason := unsupported_reason(convolution, input, weight, settings):
        return [
            dataclasses.replace(
                undecided(f"gradients of {convolution}", call, convolution, input, gradient), fallback=reason
            )
        ]
    results = {user.args[1]: user for user in call.users}
    call.update_arg(len(call.args) - 1, [False, True, False])
    if result := results.get(_INPUT):
        replace(result, _dgrad(result, gradient, weight, convolution, TUNING_POLICIES[settings.tune]))
    if result := results.get(_BIAS):
        replace(result, Builder(result)(aten.sum.dim_IntList, gradient, [0, 2, 3, 4]))
    return []


def backward_calls(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=aten.convolution_backward.default))


def split_backward(graph: Graph, settings: CompileSettings) -> list[Decision]:
    """Leaves only the weight gradient to each call that our kernels can take, and reports the other calls."""
    return [decision for call in backward_calls(graph) for decision in _split(call, settings)]
