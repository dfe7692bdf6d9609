"""Measures what one call costs on the GPU, and estimates the least that it could cost."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from voxfuse._compat.eager import TorchDispatchMode

SETTLING_CALLS = 4  # An optimised model is compiled, timed, recorded and replayed in its first four calls.
_FLUSH_BYTES = 256 << 20
_SECONDS_TO_SPEND = 0.1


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
    # An event is created when it is first recorded. In the loop, that would keep the host from staying ahead.
    for event in chain.from_iterable(events):
        event.record()
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return Cost(statistics.median(start.elapsed_time(end) for start, end in events), peak, first_call)


def _waits_for_gpu(call: Callable[[], Any]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def replayed_milliseconds(call: Callable[[], Any]) -> float | None:
    """Times a settled call as one CUDA graph. Returns None if it waits for the GPU, which no graph can hold."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    # This call also lets cuBLAS and autograd set up for the stream, which they cannot do during a capture.
    with torch.cuda.stream(stream):
        can_capture = not _waits_for_gpu(call)
    torch.cuda.synchronize()
    if not can_capture:
        return None
    with torch.cuda.graph(graph, stream=stream):
        call()
    return cost_of(graph.replay).milliseconds


@cache
def _peak_flops(dtype: torch.dtype) -> float:
    """Returns what cuBLAS reaches on this GPU in a large product. For float32 that is in TF32."""
    matrix, precision = torch.randn(8192, 8192, dtype=dtype, device="cuda"), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return 2 * len(matrix) ** 3 / cost_of(lambda: matrix @ matrix.T).milliseconds * 1e3
    finally:
        torch.set_float32_matmul_precision(precision)


@cache
def _bandwidth() -> float:
    source, target = torch.empty(2, 2 * _FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    return 2 * int(source.nbytes) / cost_of(lambda: target.copy_(source)).milliseconds * 1e3


class Floor(TorchDispatchMode):
    """Counts the operations of the convolutions that run in the block, to find the least time that they could take."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = Counter[torch.dtype]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.convolution.default:
            self._add(result, args[0], args[1], transposed=args[6], passes=1)
        elif function is torch.ops.aten.convolution_backward.default:
            self._add(args[0], args[1], args[2], transposed=args[7], passes=sum(args[10][:2]))
        return result

    def _add(self, output: Tensor, input: Tensor, weight: Tensor, transposed: bool, passes: int) -> None:
        positions = (input if transposed else output)[:, 0].numel()
        self.flops[input.dtype] += passes * 2 * positions * weight.numel()

    def milliseconds(self, moved: Sequence[Tensor]) -> float:
        """Returns the larger of the tensor cores' time and that of device memory, at the rates of this GPU."""
        multiplying = sum(flops / _peak_flops(dtype) for dtype, flops in self.flops.items())
        return 1e3 * max(multiplying, sum(tensor.nbytes for tensor in moved) / _bandwidth())
