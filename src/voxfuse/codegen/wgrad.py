"""The program of a weight gradient: correlate, then add up the shares."""

from math import prod

from voxfuse.codegen.cpp import translation_unit
from voxfuse.codegen.program import Program, entry_point, ring_members, sizes_of, struct
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import WgradProblem
from voxfuse.planner.arch import WARPGROUP
from voxfuse.planner.plan import Plan
from voxfuse.planner.tile import ceil_div
from voxfuse.planner.wgrad.kernel import WgradKernel
from voxfuse.runtime.launch import Launch


def wgrad_program(problem: WgradProblem, plan: Plan[WgradKernel], weight: Layout) -> Program:
    """The caller's tensors are the input, the weight's gradient, the output's and the rest of the prologue's."""
    kernel, schedule, convolution = plan.kernel, plan.schedule, problem.convolution
    sharing, weights = kernel.sharing, prod(convolution.weight_shape)
    input, *further = (layout.strides for layout in problem.input.tensors)
    members = {
        "input": kernel.input,
        "gradient": kernel.gradient,
        "groups": convolution.groups,
        "group_inputs": convolution.group_inputs,
        "group_outputs": convolution.group_outputs,
        "bundled_groups": kernel.bundled_groups,
        "wgmma": sharing.main_loop == "wgmma",
        "consumers": sharing.consumers,
        "unit_warps": sharing.unit_warps,
        "warp_tiles": sharing.warp_tiles,
        "step_batch": sharing.step_batch,
        **ring_members(kernel.stages, kernel.load_teams, kernel.registers, kernel.shared_bytes),
    }
    threads = (sharing.consumers + 1) * WARPGROUP
    correlate = Launch("gradient_correlate", kernel.parts * schedule.workers, threads, kernel.shared_bytes)
    add = Launch("gradient_add_shares", ceil_div(4 * weights, WARPGROUP), WARPGROUP)
    definitions = [
        struct("Config", members),
        f"using G = GradientGeometry<Config>;\nusing Tensors = Arguments<{4 + len(further)}>;",
        entry_point(correlate, "correlate<G>(arguments)") + "\n" + entry_point(add, "add_shares<G>(arguments)"),
    ]
    return Program(
        translation_unit("gradient", ["weight_gradient", "operations"], definitions),
        (correlate, add),
        sizes_of(problem.input, problem.gradient.size, schedule),
        (input, weight.strides, (weights, 0, 0, 0, 0), problem.gradient.strides, *further),
        (0,),
        schedule.workers * kernel.worker_bytes,
    )
