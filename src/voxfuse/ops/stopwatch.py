"""Times kernels on the GPU, on random tensors of their own, so that nothing of the user's is read or changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import function_modes_disabled, on_real_tensors, suggest_memory_format
from voxfuse.ir.dtypes import DTYPES
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Problem, WgradProblem
from voxfuse.ops.loader import LoadedProgram
from voxfuse.planner.plan import Plan

_RUNS = 5
# Writing this much empties L2. It also keeps the GPU busy while the host queues the call, which is then not counted.
_FLUSHED_BYTES = 256 * 2**20


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Timing may happen in the middle of a model's call, or of its compilation on fake tensors."""
    autocast_off = torch.autocast(device.type, enabled=False)
    with on_real_tensors(), function_modes_disabled(), torch.no_grad(), autocast_off, torch.cuda.device(device):
        yield


def _seconds(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    """The calls take turns, so that a change of the GPU's clock falls on all of them."""
    flushed = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device=device)
    runs = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + _RUNS)] for _ in calls]
    for run in range(1 + _RUNS):
        for call, events in zip(calls, runs, strict=True):
            flushed.zero_()
            events[run][0].record()
            call()
            events[run][1].record()
    runs[-1][-1][1].synchronize()
    return [median(start.elapsed_time(end) for start, end in events[1:]) / 1e3 for events in runs]


def _noise(shape: Sequence[int], dtype: str, device: torch.device) -> Tensor:
    """Tensor cores run faster on zeros. The generator is not the user's, whose numbers must stay the same."""
    drawn = torch.float16 if DTYPES[dtype].is_operand_only else getattr(torch, dtype)
    return torch.randn(shape, generator=torch.Generator(device), dtype=drawn, device=device).to(getattr(torch, dtype))


def _random(layout: Layout, device: torch.device) -> Tensor:
    # An axis of length 1 has stride 0 in a layout, and PyTorch would then not recognise channels-last.
    strides, inner = list(layout.strides), 1
    for axis in (1, 4, 3, 2, 0) if layout.strides[1] == 1 else (4, 3, 2, 1, 0):
        strides[axis] = strides[axis] if layout.shape[axis] > 1 else inner
        inner = strides[axis] * layout.shape[axis]
    return _noise((layout.span,), layout.dtype, device).as_strided(layout.shape, strides)


def _weight(problem: Problem, device: torch.device) -> Tensor:
    return _noise(problem.convolution.weight_shape, problem.input.dtype, device)


def time_plans(problem: Problem, plans: Sequence[Plan[Any]], device: torch.device) -> list[float]:
    programs = [LoadedProgram(problem, plan, device) for plan in plans]
    operands, outputs = (
        (problem.gradient.tensors, []) if isinstance(problem, WgradProblem) else (problem.operands, problem.outputs)
    )
    with _undisturbed(device):
        inputs, *others = (
            [_random(each, device) for each in part] for part in (problem.input.tensors, operands, outputs)
        )
        weight = _weight(problem, device)
        return _seconds([partial(program, inputs, weight, *others) for program in programs], device)


def time_pytorch(problem: Problem, device: torch.device) -> float:
    """Times the convolution alone, as PyTorch runs it under the user's settings for cuDNN.

    The weight is given in the input's layout. A conversion can take as long as a small layer, and a user may have none.
    """
    convolution = problem.convolution
    size = problem.gradient.size if isinstance(problem, WgradProblem) else problem.full_size
    rank, (*geometry, groups) = convolution.rank, convolution.own_arguments
    # Where PyTorch would have to pad one end first, it does about as much work without.
    output_padding = (convolution.output_padding(problem.input.size, size) or (0, 0, 0))[-rank:]
    lifted_axes = tuple(range(2, 5 - rank))
    with _undisturbed(device):
        input, weight = _random(problem.input, device), _weight(problem, device)
        weight = weight.contiguous(memory_format=suggest_memory_format(input))
        input, weight = input.squeeze(lifted_axes), weight.squeeze(lifted_axes)
        call = partial(torch.ops.aten.convolution, input, weight, None, *geometry, output_padding, groups)
        if isinstance(problem, WgradProblem):
            is_exact = convolution.output_size(problem.input.size) == size
            gradient = _random(problem.gradient, device).squeeze(lifted_axes) if is_exact else call()
            arguments = gradient, input, weight, None, *geometry, output_padding, groups, (False, True, False)
            call = partial(torch.ops.aten.convolution_backward, *arguments)
        return _seconds([call], device)[0]


def measure_bandwidth(device: torch.device) -> float:
    """Returns the bytes that device memory moves in a second."""
    with _undisturbed(device):
        source, target = torch.empty(2, _FLUSHED_BYTES // 2, dtype=torch.uint8, device=device)
        return _FLUSHED_BYTES / _seconds([partial(target.copy_, source)], device)[0]
