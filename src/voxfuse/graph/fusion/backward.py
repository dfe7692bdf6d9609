"""Takes `convolution_backward` apart, so that each gradient is judged on its own."""

from torch.fx import Node

from voxfuse import ops
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.choice import cheapest_candidate
from voxfuse.graph.fusion.fallback import prepare_gradient_for_cudnn
from voxfuse.graph.fusion.prologue import PrologueCandidate, prologue_candidates
from voxfuse.graph.match.aten_ops import is_cast
from voxfuse.graph.match.convolution import convolution_of, unsupported_reason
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
from voxfuse.graph.report import Decision
from voxfuse.ir.problem import WgradProblem
from voxfuse.ir.region import Convolution, as_text
from voxfuse.planner.wgrad.search import plan_wgrad

_INPUT, _WEIGHT, _BIAS = range(3)


def _tensors(call: Node) -> list[Node]:
    return [named_arguments(call)[name] for name in ("grad_output", "input", "weight")]


def _input_gradient(result: Node, gradient: Node, weight: Node, convolution: Convolution) -> Node:
    """A convolution like any other, which is judged with its epilogue."""
    adjoint, build, size = convolution.adjoint(), Builder(result), shape(result)[2:]
    *geometry, groups = adjoint.arguments
    is_static = all(type(n) is int for n in shape(gradient)[2:] + size)
    if is_static and (output_padding := adjoint.output_padding(shape(gradient)[2:], size)):
        node = build(aten.convolution.default, gradient, weight, None, *geometry, output_padding, groups)
    else:
        node = build(ops.convolve, gradient, weight, None, list(size), False, *adjoint.arguments)
    node.meta["val"] = value(result)  # the region that replaces it can write any layout
    return node


def _return_with_strides_of(weight: Node, result: Node) -> None:
    """Inductor would give the gradient the layout of the convolution's input, and autograd would copy it back."""
    promised = result.graph.output_node().meta.get("original_output_strides")
    if promised and result.meta.get("partitioner_tag") == "is_backward" and value(weight).is_contiguous():
        for index, returned in enumerate(results_of(result.graph)):
            if returned is result or (returned in result.users and is_cast(returned)):
                promised[index] = value(weight).stride()


def _weight_gradient(result: Node, call: Node, convolution: Convolution, settings: CompileSettings) -> Decision:
    gradient, input, weight = _tensors(call)
    gpu, plain = settings.gpu(device_of(input)), PrologueCandidate.plain(input, convolution)

    def problem_of(candidate: PrologueCandidate) -> WgradProblem:
        return WgradProblem.of(
            candidate.convolution, candidate.layout, layout_hint(gradient), settings.launch.allow_tf32
        )

    choices = [plain] if convolution.transposed else prologue_candidates(input, convolution, call)
    candidate = cheapest_candidate(choices, plain, problem_of, plan_wgrad, call, gpu, settings.forces(device_of(input)))
    name = f"weight gradient of {convolution}"
    _return_with_strides_of(weight, result)
    if isinstance(candidate, str):
        prepare_gradient_for_cudnn(call, result, input, weight)
        return Decision(name, fallback=candidate)
    problem, build = problem_of(candidate), Builder(result)
    arguments = (
        as_text(candidate.prologue),
        candidate.arguments(build),
        gradient,
        weight,
        *candidate.convolution.arguments,
    )
    replace(result, build(ops.fused_weight_gradient, *arguments))
    return Decision(name, plan=plan_wgrad(problem, gpu), problem=problem, read_through=candidate.titles)


def split_backward(call: Node, settings: CompileSettings) -> list[Decision]:
    if not (convolution := convolution_of(call)):
        return []
    gradient, input, weight = _tensors(call)
    if reason := unsupported_reason(input, weight, settings):
        return [Decision(f"gradients of {convolution}", fallback=reason)]
    results = {user.args[1]: user for user in call.users}
    call.update_arg(len(call.args) - 1, [False, True, False])
    if result := results.get(_INPUT):
        replace(result, _input_gradient(result, gradient, weight, convolution))
    if result := results.get(_BIAS):
        replace(result, Builder(result)(aten.sum.dim_IntList, gradient, [0, 2, 3, 4]))
    return [_weight_gradient(results[_WEIGHT], call, convolution, settings)] if _WEIGHT in results else []
