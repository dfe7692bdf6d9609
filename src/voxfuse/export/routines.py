"""Writes the C++ of routines. A routine is a host function `run` and the kernels that it launches, in order.

An exported forward pass is a sequence of routines and calls to PyTorch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod

from torch.fx import Node

from voxfuse.codegen.conv import region_program
from voxfuse.codegen.cpp import CPP_TYPES, block, translation_unit
from voxfuse.codegen.program import Program, entry_point
from voxfuse.config import DTYPE_NAMES
from voxfuse.export.loops import Loop
from voxfuse.export.sizes import size_text
from voxfuse.graph.match.nodes import product, shape, value
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ops.plans import best_plan
from voxfuse.planner.arch import H100, WARPGROUP, describe_gpu
from voxfuse.planner.conv.kernel import ConvKernel
from voxfuse.planner.plan import Plan
from voxfuse.runtime.launch import Launch

# All GPUs but Hopper share one plan. It is made for sm_89, which has the least shared memory of them.
_PORTABLE = describe_gpu(89, 128)
_RUN = "void run(long long batch, char* const* data, Queue& queue)"


@dataclass(frozen=True)
class RegionRoutine:
    source: str
    workspace_bytes: tuple[int, int]  # These are a fixed size and a size for each sample.


def _braced(words: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, words))}}}"


def _linear(at_zero: int, at_one: int) -> str:
    return " + ".join(
        [str(at_zero)] * (at_zero > 0 or at_one == 0) + [f"{at_one - at_zero} * samples"] * (at_one > at_zero)
    )


def _host_function(program: Program, empty: Program, single: Program, plan: Plan[ConvKernel], samples: str) -> str:
    """Writes `run`, whose `data` starts with the workspace.

    Offsets and block counts are linear in the batch size, so the programs for 0 and 1 samples give their formulas.
    """
    given = (f"data[{index}]" for index in count(1))
    tensors = []
    for tensor, for_none, for_one in zip(program.tensors, empty.tensors, single.tensors, strict=True):
        offsets = for_none.workspace_offset or 0, for_one.workspace_offset or 0
        address = next(given) if tensor.workspace_offset is None else f"data[0] + {_linear(*offsets)}"
        tensors.append(_braced((address, *tensor.strides)) + ",")
    sizes = {name: _braced(words) if len(words) > 1 else words[0] for name, words in program.sizes.items()}
    sizes.update(samples="samples", persistent_blocks="persistent_blocks")
    n_tiles, work_tiles = plan.kernel.gemm.n_tiles, prod(plan.schedule.tiles)
    lines = [
        f"const long long samples = {samples};",
        f"const long long room = larger(1, queue.multiprocessors() / {n_tiles});",
        f"const long long persistent_blocks = smaller(room, {work_tiles} * samples);",
        f"const Sizes sizes = {_braced(list(sizes.values()))};",
        block("const Tensors arguments = {sizes,", tensors, "}};"),
    ]
    for launch, at_zero, at_one in zip(program.launches, empty.launches, single.launches, strict=True):
        blocks = f"{n_tiles} * persistent_blocks" if launch.shared_bytes else _linear(at_zero.blocks, at_one.blocks)
        lines.append(f"queue.launch({launch.kernel}, {blocks}, {launch.threads}, {launch.shared_bytes}, arguments);")
    return block(_RUN, lines)


def region_routine(name: str, problem: RegionProblem, weight: Layout, samples: str) -> RegionRoutine:
    sources, workspaces = [], []
    for gpu in (H100, _PORTABLE):
        plan = best_plan(problem, gpu)
        resized = [replace(problem, input=replace(problem.input, shape=(n, *problem.input.shape[1:]))) for n in (0, 1)]
        program, empty, single = (region_program(each, plan, weight, name) for each in (problem, *resized))
        host = translation_unit(name, ["export/launch"], [_host_function(program, empty, single, plan, samples)])
        sources.append(f"// {plan.kernel}\n{program.source}{host}")
        workspaces.append((empty.workspace_bytes, single.workspace_bytes - empty.workspace_bytes))
    fixed, growing = map(max, *workspaces)
    return RegionRoutine("#ifdef VF_HOPPER\n{}#else\n{}#endif\n".format(*sources), (fixed, growing))


def loop_routine(name: str, root: Node, loop: Loop, is_large: bool) -> str:
    """Writes the routine of one loop. Its `data` holds the tensors that the loop reads, and then its result."""
    tensors, elements = len(loop.tensors) + 1, size_text(product(shape(root)))
    launch = Launch(f"{name}_loop", 0, WARPGROUP)
    element = CPP_TYPES[DTYPE_NAMES[value(root).dtype]]
    fill = f"fill<{element}, {loop.lanes}>(data[{tensors - 1}], Index({elements}), [&](Index at)"
    definitions = [
        f"using Index = unsigned{' long long' * is_large};\nusing Tensors = LoopArguments<{tensors}>;",
        block("VF_DEVICE void compute(Index batch, char* const* data)", [block(fill, loop.body, "});")]),
        entry_point(launch, "compute(arguments.batch, arguments.data)"),
        block(
            _RUN,
            [
                f"const Tensors arguments = {{batch, {_braced([f'data[{i}]' for i in range(tensors)])}}};",
                f"queue.launch({launch.kernel}, loop_blocks({elements}, {loop.lanes}), {WARPGROUP}, 0, arguments);",
            ],
        ),
    ]
    return translation_unit(name, ["export/loops", "export/launch"], definitions)


def dispatcher(names: Sequence[str]) -> str:
    cases = [f"if (routine == {index}) voxfuse::{name}::run(batch, data, queue);" for index, name in enumerate(names)]
    return block(
        'extern "C" const char* run_routine(int routine, long long batch, char* const* data, void* stream)',
        ["voxfuse::Queue queue{stream};", *cases, "return queue.failure;"],
    )
