"""Runs a problem on tensors. What depends only on their layouts is done once, and a later call fills in addresses."""

from array import array
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch

from voxfuse._compat.eager import current_cuda_device, empty_strided_cuda
from voxfuse.codegen.conv import region_program
from voxfuse.codegen.program import FIRST_SCRATCH, TENSOR_WORDS, Program
from voxfuse.codegen.wgrad import wgrad_program
from voxfuse.config import gpu_of, is_deterministic
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Problem, RegionProblem, WgradProblem
from voxfuse.ir.region import DEFAULT_ORDER
from voxfuse.ops.plans import LayerPlans
from voxfuse.planner.cudnn_model import fallback_reason
from voxfuse.planner.plan import Plan, read_config
from voxfuse.runtime import cuda, emulator


def program_of(problem: Problem, plan: Plan[Any], weight: Layout | None = None) -> Program:
    """Generates the program. The weight is dense unless it is given, and the source is the same for any."""
    weight = weight or Layout.dense(problem.convolution.weight_shape, DEFAULT_ORDER, problem.input.dtype)
    if isinstance(problem, WgradProblem):
        return wgrad_program(problem, plan, weight)
    return region_program(problem, plan, weight)


class LoadedProgram:
    """A plan's kernels, compiled and loaded on a device. Calling it with the problem's tensors launches them."""

    def __init__(self, problem: Problem, plan: Plan[Any], device: torch.device, weight: Layout | None = None) -> None:
        self.problem, self.plan = problem, plan
        self.program = program = program_of(problem, plan, weight)
        self._device, self._index = device, device.index if device.type == "cuda" else None
        self._workspace = (program.workspace_bytes,), (1,), torch.uint8
        if device.type == "cpu":
            self._launcher = emulator.load(program.source, program.launches)
        else:
            self._launcher = cuda.load(program.source, program.launches, gpu_of(device).architecture, device.index)
        self._words = array("q", program.sizes)
        for strides in program.strides:
            self._words.extend((0, *strides))
        addresses = range(len(program.sizes), len(self._words), TENSOR_WORDS)
        self._scratch = list(zip(addresses[FIRST_SCRATCH:], program.scratch_offsets, strict=False))
        self._addresses = list(
            enumerate([*addresses[:FIRST_SCRATCH], *addresses[FIRST_SCRATCH + len(self._scratch) :]])
        )

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._index is not None and self._index == current_cuda_device():
            # As Inductor's graphs do. The dispatcher would take longer than the allocator.
            return empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def __call__(self, *tensors: torch.Tensor) -> None:
        words = self._words[:]
        for index, word in self._addresses:
            words[word] = tensors[index].data_ptr()
        if self.program.workspace_bytes:
            workspace = self.allocate(*self._workspace)
            tensors += (workspace,)
            start = workspace.data_ptr()
            for word, offset in self._scratch:
                words[word] = start + offset
        self._launcher(words, tensors)


@lru_cache(maxsize=4096)
def _layer_plans(layer: Hashable, plan_text: str) -> LayerPlans:
    return LayerPlans(read_config(plan_text))


def _load(
    problem: Problem, layer: Hashable, weight: Layout, device: torch.device, forced: bool, plan_text: str
) -> LoadedProgram | None:
    gpu = gpu_of(device)
    plans = _layer_plans((layer, problem.input.dtype, problem.terms, gpu), plan_text)
    plan = plans.choose(problem, gpu, is_deterministic())
    if not forced and fallback_reason(problem, plan.schedule.seconds, gpu):
        return None
    return LoadedProgram(problem, plan, device, weight)


def load_region(
    problem: RegionProblem, weight: Layout, device: torch.device, forced: bool, plan_text: str = ""
) -> LoadedProgram | None:
    """Returns None if PyTorch should be faster. `plan_text` is the config of a plan that was chosen ahead of time.

    Call the result with the input, the weight, the operands, the outputs and the rest of the prologue's tensors.
    """
    return _load(problem, problem.region, weight, device, forced, plan_text)


def load_wgrad(
    problem: WgradProblem, weight: Layout, device: torch.device, forced: bool, plan_text: str = ""
) -> LoadedProgram | None:
    """Returns None if PyTorch should be faster. `plan_text` is the config of a plan that was chosen ahead of time.

    Call the result with the input, the weight's gradient, the output's gradient and the rest of the prologue's tensors.
    """
    return _load(problem, (problem.convolution, problem.input.prologue), weight, device, forced, plan_text)
