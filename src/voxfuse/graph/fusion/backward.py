"""Splits `convolution_backward` into dgrad, wgrad and the bias's sum, so that each is planned on its own."""

import dataclasses

from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse._compat.fx import OUTPUT_STRIDES, is_from_backward
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.choice import cheapest_candidate, timer_of
from voxfuse.graph.fusion.fallback import prepare_gradient_for_cudnn
from voxfuse.graph.fusion.prologue import PrologueCandidate, prologue_candidates
from voxfuse.graph.match.aten_ops import is_cast, unreshaped
from voxfuse.graph.match.convolution import RANK, ConvNode, convolution_of, unsupported_reason
from voxfuse.graph.match.nodes import (
    Builder,
    aten,
    device_of,
    layout_hint,
    named_arguments,
    replace,
    results_of,
    shape,
    value,
)
from voxfuse.graph.report import Decision, undecided
from voxfuse.ir.layout import dense_strides
from voxfuse.ir.problem import WgradProblem
from voxfuse.ir.region import Convolution, as_text
from voxfuse.ops.dispatch import TUNING_POLICIES

_IS_DGRAD = "voxfuse dgrad"  # This is a key of a node's meta.
_INPUT, _WEIGHT, _BIAS = range(3)


def _tensors(call: Node) -> list[Node]:
    return [named_arguments(call)[name] for name in ("grad_output", "input", "weight")]


def undecided_conv(conv: ConvNode) -> Decision:
    convolution = dataclasses.replace(conv.convolution, hidden=None)
    name = f"input gradient of {convolution.adjoint()}" if conv.node.meta.get(_IS_DGRAD) else str(convolution)
    return undecided(name, conv.node, convolution, conv.input, conv.node)


def undecided_wgrad(call: Node) -> Decision:
    (gradient, input, _), convolution = _tensors(call), convolution_of(call)
    assert convolution
    return undecided(f"weight gradient of {convolution}", call, convolution, input, gradient)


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


def _return_with_strides_of(weight: Node, result: Node) -> None:
    """Makes the backward graph return a contiguous weight's gradient contiguous too.

    Inductor would give the gradient the layout of the convolution's input, and autograd would copy it back.
    """
    promised = result.graph.output_node().meta.get(OUTPUT_STRIDES)
    if promised and is_from_backward(result) and value(weight).is_contiguous():
        for index, returned in enumerate(results_of(result.graph)):
            source = returned and unreshaped(returned)
            if source is result or (source in result.users and is_cast(source)):
                promised[index] = dense_strides(shape(returned), tuple(range(len(shape(returned)))))


def _wgrad(result: Node, call: Node, convolution: Convolution, settings: CompileSettings) -> Decision:
    gradient, input, weight = _tensors(call)
    timer, plain = timer_of(settings, device_of(input)), PrologueCandidate.plain(input, convolution)

    def problem_of(candidate: PrologueCandidate) -> WgradProblem:
        return WgradProblem.of(
            candidate.convolution, candidate.layout, layout_hint(gradient), settings.launch.allow_tf32
        )

    choices = [plain] if convolution.transposed else prologue_candidates(input, convolution, call)
    decision, forced = undecided_wgrad(call), settings.forces(device_of(input))
    candidate, decision = cheapest_candidate(decision, choices, plain, problem_of, call, timer, forced)
    _return_with_strides_of(weight, result)
    if candidate is None:
        prepare_gradient_for_cudnn(call, result, input, weight)
        return decision
    problem, build = problem_of(candidate), Builder(result)
    plan = timer.best_plan(problem)
    arguments = (
        as_text(candidate.prologue),
        plan.config.as_text(),
        candidate.arguments(build),
        gradient,
        weight,
        *candidate.convolution.arguments,
    )
    replace(result, build(ops.fused_weight_gradient, *arguments))
    return dataclasses.replace(decision, plan=plan, problem=problem)


def _split(call: Node, settings: CompileSettings) -> list[Decision]:
    if not (convolution := convolution_of(call)):
        return []
    gradient, input, weight = _tensors(call)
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


def _calls(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=aten.convolution_backward.default))


def split_backward(graph: Graph, settings: CompileSettings) -> list[Decision]:
    """Leaves only the weight gradient to each call that our kernels can take, and reports the other calls."""
    return [decision for call in _calls(graph) for decision in _split(call, settings)]


def fuse_weight_gradients(graph: Graph, settings: CompileSettings) -> list[Decision]:
    decisions = []
    for call in _calls(graph):
        convolution, (_, input, weight) = convolution_of(call), _tensors(call)
        if convolution and not unsupported_reason(convolution, input, weight, settings):
            results = [user for user in call.users if user.args[1] == _WEIGHT]
            decisions += [_wgrad(result, call, convolution, settings) for result in results]
    return decisions
