"""Generates a weight gradient's program, which computes split-K partials and then adds them up."""

from math import prod

from voxfuse.codegen.arguments import TensorArgument, index_members, size_arguments, tensor_arguments, tensor_indices
from voxfuse.codegen.cpp import translation_unit
from voxfuse.codegen.program import Program, entry_point, pipeline_members, struct
from voxfuse.ir.layout import Layout
from voxfuse.ir.orientation import turned, turned_weight
from voxfuse.ir.problem import WgradProblem
from voxfuse.planner.arch import WARPGROUP
from voxfuse.planner.plan import Plan
from voxfuse.planner.tile import ceil_div
from voxfuse.planner.wgrad.kernel import WgradKernel
from voxfuse.runtime.launch import Launch


def wgrad_program(problem: WgradProblem, plan: Plan[WgradKernel], weight: Layout) -> Program:
    """Generates the program. `weight` is the layout of the gradient that it writes."""
    problem, weight = turned(problem, plan.config.orientation), turned_weight(weight, plan.config.orientation)
    kernel, schedule, convolution = plan.kernel, plan.schedule, problem.convolution
    warps, weights = kernel.warps, prod(convolution.weight_shape)
    partials = TensorArgument("workspace", (weights, 0, 0, 0, 0), 0)
    tensors = tensor_arguments(problem.input, weight, [partials], problem.gradient.tensors)
    members = {
        "input": kernel.input,
        "gradient": kernel.gradient,
        "groups": convolution.groups,
        "group_inputs": convolution.group_inputs,
        "group_outputs": convolution.group_outputs,
        "merged_groups": kernel.merged_groups,
        "wgmma": warps.main_loop == "wgmma",
        "consumers": warps.consumers,
        "m_warps": warps.m_warps,
        "warp_m_tiles": warps.warp_m_tiles,
        "k_block_batch": warps.k_block_batch,
        **pipeline_members(kernel.stages, kernel.producers, kernel.registers, kernel.shared_bytes),
    }
    threads = (warps.producers + warps.consumers) * WARPGROUP
    multiply = Launch("wgrad_multiply", kernel.weight_tiles * schedule.persistent_blocks, threads, kernel.shared_bytes)
    reduce = Launch("wgrad_reduce", ceil_div(4 * weights, WARPGROUP), WARPGROUP)
    indices = index_members(tensors) | {"gradient_index": tensor_indices(tensors)["operand0"]}
    definitions = [
        struct("Config", members | indices),
        f"using G = WgradGeometry<Config>;\nusing Tensors = Arguments<{len(tensors)}>;",
        entry_point(multiply, "wgrad<G>(arguments)") + "\n" + entry_point(reduce, "reduce_partials<G>(arguments)"),
    ]
    return Program(
        translation_unit("gradient", ["wgrad/kernel", "common/operations"], definitions),
        (multiply, reduce),
        size_arguments(problem.input, problem.gradient.size, schedule),
        tensors,
        schedule.persistent_blocks * kernel.partial_bytes,
    )
