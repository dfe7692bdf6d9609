"""Plans each wgrad with the prologues through which it reads its two tensors, or leaves it to PyTorch."""

from dataclasses import replace as changed

from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse._compat.fx import OUTPUT_STRIDES, is_from_backward
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.backward import WEIGHT, backward_calls, tensors_of
from voxfuse.graph.fusion.choice import cheapest_candidate, timer_of
from voxfuse.graph.fusion.fallback import prepare_gradient_for_cudnn
from voxfuse.graph.fusion.prologue import PrologueCandidate, prologue_candidates
from voxfuse.graph.match.aten_ops import is_cast, unreshaped
from voxfuse.graph.match.convolution import convolution_of, unsupported_reason
from voxfuse.graph.match.nodes import Builder, device_of, replace, results_of, shape, value
from voxfuse.graph.report import Decision, undecided
from voxfuse.ir.layout import dense_strides
from voxfuse.ir.problem import WgradProblem
from voxfuse.ir.region import Convolution, as_text
from voxfuse.ops.timers import MARGIN

_IS_ALONE = "voxfuse lone wgrad"  # This is a key of a node's meta.


def undecided_wgrad(call: Node) -> Decision:
    (gradient, input, _), convolution = tensors_of(call), convolution_of(call)
    assert convolution
    return undecided(f"weight gradient of {convolution}", call, convolution, input, gradient)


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
    gradient, input, weight = tensors_of(call)
    timer, plain = timer_of(settings, device_of(input)), PrologueCandidate.plain(input, convolution)
    of_gradient = PrologueCandidate.plain(gradient, convolution.adjoint())

    def problem_of(candidate: PrologueCandidate, other: PrologueCandidate = of_gradient) -> WgradProblem:
        return WgradProblem.of(candidate.convolution, candidate.layout, other.layout, settings.launch.allow_tf32)

    # The kernel joins and pads only the tensor under its taps, which for a transposed convolution is the gradient.
    choices = prologue_candidates(input, convolution, call, one_piece=convolution.transposed)
    decision, forced = undecided_wgrad(call), settings.forces(device_of(input))
    candidate, decision = cheapest_candidate(decision, choices, plain, problem_of, call, timer, forced)
    _return_with_strides_of(weight, result)
    if candidate is None:
        prepare_gradient_for_cudnn(call, result, input, weight)
        return decision

    of_gradient_choices = prologue_candidates(gradient, convolution.adjoint(), call, one_piece=True)
    if call.meta[_IS_ALONE] and (fused := next(of_gradient_choices)).titles:
        seconds, saved = (
            timer.best_plan(problem_of(candidate, fused)).schedule.seconds,
            fused.saved_seconds(call, timer.gpu),
        )
        if seconds * MARGIN < decision.seconds + saved:
            of_gradient, titles = fused, tuple(dict.fromkeys(decision.read_through + fused.titles))
            decision = changed(
                decision, read_through=titles, seconds=seconds, pytorch_seconds=decision.pytorch_seconds + saved
            )

    problem, build, sides = problem_of(candidate, of_gradient), Builder(result), (candidate, of_gradient)
    plan, prologues = timer.best_plan(problem), (as_text(side.prologue) for side in sides)
    tensors = *(side.arguments(build) for side in sides), weight
    arguments = *prologues, plan.config.as_text(), *tensors, *candidate.convolution.arguments
    replace(result, build(ops.fused_weight_gradient, *arguments))
    return changed(decision, plan=plan, problem=problem)


def _fuse(calls: list[Node], settings: CompileSettings) -> list[Decision]:
    decisions = []
    for call in calls:
        convolution, (_, input, weight) = convolution_of(call), tensors_of(call)
        if convolution and not unsupported_reason(convolution, input, weight, settings):
            results = [user for user in call.users if user.args[1] == WEIGHT]
            decisions += [_wgrad(result, call, convolution, settings) for result in results]
    return decisions


def fuse_weight_gradients(graph: Graph, settings: CompileSettings) -> list[Decision]:
    """Leaves each wgrad that is the only reader of its gradient, as a first layer's is, until the regions are fused."""
    for call in backward_calls(graph):
        call.meta[_IS_ALONE] = len(tensors_of(call)[0].users) == 1
    return _fuse([call for call in backward_calls(graph) if not call.meta[_IS_ALONE]], settings)


def fuse_lone_weight_gradients(graph: Graph, settings: CompileSettings) -> list[Decision]:
    """Such a wgrad may compute its gradient from what a region stores, and so must know what that is."""
    return _fuse([call for call in backward_calls(graph) if call.meta[_IS_ALONE]], settings)
