"""Measures what one call costs on the GPU, and estimates the least that it could cost."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import TorchDispatchMode
from voxfuse.ir.region import Convolution

SETTLING_CALLS = 4  # An optimised model is compiled, timed, recorded and replayed in its first four calls.
_FLUSH_BYTES = 256 << 20
_SECONDS_TO_SPEND = 0.1
_H100_FLOPS_PER_BYTE_OF_ELEMENT = 1.6e15  # An H100 does 400 TFLOP/s in TF32, and 800 in 16 bits.
_H100_BANDWIDTH = 3.0e12


@dataclass(frozen=True)
class Cost:
    milliseconds: float
    peak_bytes: int  # It leaves out what was allocated before the call.
    first_call_seconds: float


def _wall_seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def cost_of(call: Callable[[], Any]) -> Cost:
    first_call, *_ = (_wall_seconds(call) for _ in range(SETTLING_CALLS))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    affordable = int(_SECONDS_TO_SPEND / _wall_seconds(call))
    repeats = min(100, max(7, affordable)) if affordable else 3
    peak = torch.cuda.max_memory_allocated() - before

    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return Cost(statistics.median(start.elapsed_time(end) for start, end in events), peak, first_call)


class Floor(TorchDispatchMode):
    """Adds up the time that an H100's tensor cores need for the 3D convolutions that run in the block."""

    seconds = 0.0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.convolution.default:
            self._add(result, *args[:2], *args[3:7], args[8], passes=1)
        elif function is torch.ops.aten.convolution_backward.default:
            self._add(*args[:3], *args[4:8], args[9], passes=sum(args[10][:2]))
        return result

    def _add(self, output: Tensor, input: Tensor, weight: Tensor, *geometry: Any, passes: int) -> None:
        if weight.dim() == 5:
            flops = Convolution.of_weight(weight.shape, *geometry).flops(len(input), input.shape[2:], output.shape[2:])
            self.seconds += passes * flops * input.element_size() / _H100_FLOPS_PER_BYTE_OF_ELEMENT

    def milliseconds(self, moved: Sequence[Tensor]) -> float:
        return 1e3 * max(self.seconds, sum(tensor.nbytes for tensor in moved) / _H100_BANDWIDTH)
