"""Runs a problem on tensors. What depends only on their layouts is done once, and a later call fills in addresses."""

from array import array
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from voxfuse.codegen.conv import region_program
from voxfuse.codegen.program import FIRST_SCRATCH, TENSOR_WORDS, Program
from voxfuse.codegen.wgrad import wgrad_program
from voxfuse.config import gpu_of, is_deterministic
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import DEFAULT_ORDER
from voxfuse.planner.conv.search import plan_region
from voxfuse.planner.cudnn_model import fallback_reason
from voxfuse.planner.wgrad.search import plan_wgrad
from voxfuse.runtime import cuda, emulator

# Each new size of a layer gets its own best kernel up to this many. Then sizes share the ones that are compiled.
_KERNELS_BEFORE_REUSE = 3
_compiled: defaultdict[tuple[Hashable, torch.device], set[Any]] = defaultdict(set)


class LoadedProgram:
    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self._device, self._index = program, device, device.index if device.type == "cuda" else None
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
        if self._index is not None and self._index == torch._C._cuda_getDevice():
            # As Inductor's graphs do. The dispatcher would take longer than the allocator.
            return _empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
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


def program_of(problem: RegionProblem | WgradProblem, plan: Any) -> Program:
    """For a dense weight. The source is the same for any."""
    if isinstance(problem, WgradProblem):
        convolution, program = problem.convolution, partial(wgrad_program, problem)
    else:
        convolution, program = problem.region.convolution, partial(region_program, problem)
    return program(plan, Layout.dense(convolution.weight_shape, DEFAULT_ORDER, problem.input.dtype))


def _reusable(kernels: set[Any]) -> frozenset[Any]:
    # Reuse makes the order of a sum depend on the calls that came before.
    return frozenset(() if is_deterministic() or len(kernels) < _KERNELS_BEFORE_REUSE else kernels)


def load_region(problem: RegionProblem, weight: Layout, device: torch.device, forced: bool) -> LoadedProgram | None:
    """None if PyTorch should be faster. Call the result with the tensors of `region_program`."""
    kernels, target = _compiled[problem.region, device], gpu_of(device)
    plan = plan_region(problem, target, _reusable(kernels))
    if not forced and fallback_reason(problem, plan.schedule.seconds, target):
        return None
    kernels.add(plan.kernel)
    return LoadedProgram(region_program(problem, plan, weight), device)


def load_wgrad(problem: WgradProblem, weight: Layout, device: torch.device, forced: bool) -> LoadedProgram | None:
    """None if PyTorch should be faster. Call the result with the tensors of `gradient_program`."""
    kernels, target = _compiled[(problem.convolution, problem.input.prologue), device], gpu_of(device)
    plan = plan_wgrad(problem, target, _reusable(kernels))
    if not forced and fallback_reason(problem, plan.schedule.seconds, target):
        return None
    kernels.add(plan.kernel)
    return LoadedProgram(wgrad_program(problem, plan, weight), device)
