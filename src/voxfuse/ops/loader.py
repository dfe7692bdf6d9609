"""Runs a problem on tensors. What depends only on their layouts is done once, and each call fills in addresses."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import current_cuda_device, empty_strided_cuda
from voxfuse.codegen.arguments import call_order
from voxfuse.codegen.conv import region_program
from voxfuse.codegen.program import Program
from voxfuse.codegen.wgrad import wgrad_program
from voxfuse.config import gpu_of
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Problem, WgradProblem
from voxfuse.ir.region import DEFAULT_ORDER
from voxfuse.planner.plan import Plan
from voxfuse.runtime import cuda, emulator
from voxfuse.runtime.launch import Launch, Launcher


def program_of(problem: Problem, plan: Plan[Any], weight: Layout | None = None) -> Program:
    """Generates the program. The weight is dense unless it is given, and the source is the same for any."""
    weight = weight or Layout.dense(problem.convolution.weight_shape, DEFAULT_ORDER, problem.input.dtype)
    if isinstance(problem, WgradProblem):
        return wgrad_program(problem, plan, weight)
    return region_program(problem, plan, weight)


def load_on(device: torch.device, source: str, launches: Sequence[Launch]) -> Launcher:
    """On a CPU the emulator runs the kernels."""
    if device.type == "cpu":
        return emulator.load(source, launches)
    return cuda.load(source, launches, gpu_of(device).architecture, device.index)


class LoadedProgram:
    """A plan's kernels, compiled and loaded on a device. Calling it with the problem's tensors launches them."""

    def __init__(self, problem: Problem, plan: Plan[Any], device: torch.device, weight: Layout | None = None) -> None:
        self.problem, self.plan = problem, plan
        self.program = program = program_of(problem, plan, weight)
        self._device, self._index = device, device.index if device.type == "cuda" else None
        self._workspace = (program.workspace_bytes,), (1,), torch.uint8
        self._launcher = load_on(device, program.source, program.launches)
        # A call copies these words, and fills in only the addresses.
        self._words = array("q", chain.from_iterable(program.sizes.values()))
        self._address_words: list[tuple[int, int]] = []
        self._workspace_words: list[tuple[int, int]] = []
        for tensor in program.tensors:
            if tensor.workspace_offset is None:
                self._address_words.append((len(self._address_words), len(self._words)))
            else:
                self._workspace_words.append((len(self._words), tensor.workspace_offset))
            self._words.extend((0, *tensor.strides))

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._index is not None and self._index == current_cuda_device():
            # This skips the dispatcher, as Inductor's graphs do, because it would take longer than the allocator.
            return empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def __call__(
        self, inputs: Sequence[Tensor], weight: Tensor, operands: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """Launches the kernels. `call_order` says what these four are for wgrad."""
        words, tensors = self._words[:], call_order(inputs, weight, operands, outputs)
        for index, word in self._address_words:
            words[word] = tensors[index].data_ptr()
        if self.program.workspace_bytes:
            tensors.append(self.allocate(*self._workspace))
            start = tensors[-1].data_ptr()
            for word, offset in self._workspace_words:
                words[word] = start + offset
        self._launcher(words, tensors)
