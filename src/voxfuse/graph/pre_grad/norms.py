"""Rewrites the norms that take each channel by itself, such as InstanceNorm, and the bias that they cancel.

This runs on Dynamo's graph, where a norm is still one call, and so it shapes the backward graph too.
"""

import operator
from inspect import signature
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from voxfuse import ops
from voxfuse.graph.match.convolution import note_rule
from voxfuse.graph.match.nodes import example
from voxfuse.ops.arguments import FUNCTIONS

_CONVOLUTIONS = (*FUNCTIONS, ops.convolve)


def _cast(graph: Graph, node: Node, dtype: torch.dtype, layout: torch.memory_format | None = None) -> Node:
    """Casts with an ATen operator. AOTAutograd does not cache a graph that calls a method on a node that we made."""
    return graph.call_function(torch.ops.aten.to.dtype, (node, dtype), {"memory_format": layout})


def _per_volume_arguments(node: Node) -> dict[str, Any] | None:
    """Returns the arguments of a norm that takes each volume by itself, and keeps no statistics."""
    if node.op != "call_function" or node.target not in (functional.instance_norm, functional.group_norm):
        return None
    call, result = signature(node.target).bind(*node.args, **node.kwargs), example(node)
    call.apply_defaults()
    arguments = call.arguments
    if (
        not 3 <= result.dim() <= 5
        or type(result.shape[1]) is not int
        or (arguments["bias"] and not arguments["weight"])
    ):
        return None
    if node.target is functional.group_norm:
        return arguments if arguments["num_groups"] == result.shape[1] else None
    keeps_statistics = arguments["running_mean"] or arguments["running_var"] or arguments["use_input_stats"] is not True
    return None if keeps_statistics else arguments


def _cancelled_bias(convolution: Node) -> Node | None:
    """Returns the bias of the convolution before a norm that subtracts each channel's mean."""
    is_alone = convolution.target in _CONVOLUTIONS and len(convolution.users) == 1
    if not is_alone or len(convolution.args) < 3 or not isinstance(bias := convolution.args[2], Node):
        return None
    ours, filters = example(bias), example(convolution.args[1])
    if example(convolution).dim() != filters.dim():
        return None  # Without a batch, the norm takes the channels for samples.
    if (ours.shape, ours.dtype, ours.device) != (example(convolution).shape[1:2], filters.dtype, filters.device):
        return None  # PyTorch may refuse this bias, so it must stay in the call.
    return bias


def _with_zero_gradient(graph: Graph, weight: Node | None, bias: Node) -> Node:
    """Returns the norm's weight plus 0 * bias, so that the bias still gets a gradient and a NaN in it still spreads."""
    like = example(weight or bias)
    zeros = _cast(graph, graph.call_function(operator.mul, (bias, 0.0)), like.dtype)
    weight = graph.call_function(operator.add, (zeros, weight or 1))
    weight.meta["example_value"] = like
    return weight


def rewrite_per_volume_norms(graph: Graph) -> None:
    """Turns each such norm into a group norm with one channel in a group, whose decomposition keeps the layout."""
    for node in list(graph.nodes):
        if not (arguments := _per_volume_arguments(node)):
            continue
        input, weight, result = arguments["input"], arguments["weight"], example(node)
        with graph.inserting_before(node):
            if bias := _cancelled_bias(input):
                input.update_arg(2, None)
                note_rule(input, "cancel the bias")
                weight = _with_zero_gradient(graph, weight, bias)
            if weight:
                input = _cast(graph, input, example(weight).dtype)
            normalised = graph.call_function(
                functional.group_norm, (input, result.shape[1], weight, arguments["bias"], arguments["eps"])
            )
            # Autocast widens a group norm's result, but not an instance norm's.
            layout = torch.contiguous_format if node.target is functional.instance_norm else torch.preserve_format
            narrowed = _cast(graph, normalised, result.dtype, layout)
        node.replace_all_uses_with(narrowed, propagate_meta=True)
        graph.erase_node(node)


def skip_gradients_of_cancelled_biases(graph: Graph) -> None:
    """Gives a bias before a training BatchNorm its gradient of zero, which would otherwise take a pass to add up.

    The bias stays in the convolution, since the running mean includes it.
    """
    for node in graph.find_nodes(op="call_function", target=functional.batch_norm):
        call = signature(functional.batch_norm).bind(*node.args, **node.kwargs)
        input, weight = call.arguments["input"], call.arguments.get("weight")
        bias = _cancelled_bias(input) if call.arguments.get("training") is True and weight else None
        if bias and example(bias).requires_grad and example(input).requires_grad:
            with graph.inserting_before(input):
                input.update_arg(2, graph.call_function(torch.ops.aten.detach.default, (bias,)))
            note_rule(input, "cancel the bias")
            with graph.inserting_before(node):
                call.arguments["weight"] = _with_zero_gradient(graph, weight, bias)
            node.args, node.kwargs = call.args, call.kwargs
