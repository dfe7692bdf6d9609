"""Takes from `convolution_backward` the gradients that our kernels should be faster at."""

from torch.fx import Node

from voxfuse import ops
from voxfuse.graph.anchors import Settings, convolution_of
from voxfuse.graph.nodes import Builder, aten, layout_hint, named_arguments, order_of, replace, shape, value
from voxfuse.graph.report import Decision
from voxfuse.planner.gradient_search import plan_gradient
from voxfuse.planner.problems import GradientProblem, RegionProblem
from voxfuse.planner.rival import reason_to_decline
from voxfuse.planner.search import plan_region
from voxfuse.region import Region

_INPUT, _WEIGHT, _BIAS = range(3)


def split_backward(call: Node, settings: Settings) -> list[Decision]:
    """An input gradient that we take becomes a convolution like any other, and is reported when it is fused."""
    if not (convolution := convolution_of(call)):
        return []
    arguments = named_arguments(call)
    gradient, input, weight = arguments["grad_output"], arguments["input"], arguments["weight"]
    if obstacle := settings.obstacle(input, weight):
        return [Decision(f"gradients of {convolution}", declined=obstacle)]
    gpu, terms, forced = settings.gpu(input), settings.terms(input), settings.forces(input)
    results, decisions = {user.args[1]: user for user in call.users}, []
    layouts, taken = (layout_hint(input), layout_hint(gradient)), {}

    if result := results.get(_INPUT):
        adjoint = convolution.adjoint()
        region = Region.plain(adjoint, layouts[0].dtype, order_of(result))
        problem = RegionProblem(region, layouts[1], (), layouts[0].size, terms)
        if not forced and (reason := reason_to_decline(problem, plan_region(problem, gpu).schedule, gpu)):
            decisions.append(Decision(f"input gradient of {convolution}", declined=reason))
        else:
            size = list(shape(input)[2:])
            taken[_INPUT] = Builder(result)(ops.convolve, gradient, weight, None, size, True, *adjoint.arguments)
            taken[_INPUT].meta["val"] = value(result)  # the region that replaces it can write any layout
    if result := results.get(_WEIGHT):
        weight_problem = GradientProblem.of(convolution, *layouts, terms)
        plan = plan_gradient(weight_problem, gpu)
        reason = None if forced else reason_to_decline(weight_problem, plan.schedule, gpu)
        decisions.append(
            Decision(f"weight gradient of {convolution}", reason, None if reason else plan, weight_problem)
        )
        if not reason:
            taken[_WEIGHT] = Builder(result)(ops.weight_gradient, input, gradient, weight, True, *convolution.arguments)
    if taken and (result := results.get(_BIAS)):
        # Inductor fuses this sum into whatever computes the gradient.
        taken[_BIAS] = Builder(result)(aten.sum.dim_IntList, gradient, [0, 2, 3, 4])

    call.update_arg(len(call.args) - 1, [index in results and index not in taken for index in range(3)])
    for index, replacement in taken.items():
        replace(results[index], replacement)
    return decisions
