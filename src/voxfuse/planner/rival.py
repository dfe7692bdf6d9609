"""Estimates PyTorch's time for the same work, so that layers where cuDNN is already near the floor stay with it.

The shape of the estimate comes from cuDNN 9.19 on an H100. It fetches the input again for every tap, so its rate
grows with the output channels that share a fetch, up to about 128.
"""

from math import prod

from voxfuse.layout import CHANNEL, VECTOR_BYTES, Layout
from voxfuse.planner.gpu import LAUNCH_SECONDS, Gpu
from voxfuse.planner.problems import GradientProblem, RegionProblem, Schedule
from voxfuse.planner.tile import round_up
from voxfuse.region import Convolution

_BEST_EFFICIENCY = 0.92
_CHANNELS_FOR_FULL_RATE = 118
_UPSAMPLING_SLOWDOWN = 1.5
_FLOAT32_SLOWDOWN = 8  # without tensor cores, against TF32


def _multiplying_seconds(convolution: Convolution, flops: int, layout: Layout, terms: int, gpu: Gpu) -> float:
    cycles_per_mma = 1.0 if gpu.architecture == "sm_90a" else gpu.mma_cycles
    peak = gpu.multiprocessors * gpu.clock * 8192 / layout.element_bytes / cycles_per_mma
    efficiency = min(_BEST_EFFICIENCY, convolution.group_outputs / _CHANNELS_FOR_FULL_RATE)
    summed = convolution.group_inputs * layout.element_bytes
    # Grouped layers have kernels of their own. The others pad the summed channels to 64 bytes, or to lines of 128.
    efficiency *= max(0.25 * (convolution.groups > 1), summed / (64 if summed <= 64 else round_up(summed, 128)))
    return flops / peak / (efficiency if terms == 1 else min(efficiency, 1 / _FLOAT32_SLOWDOWN))


def _transposing_bytes(*layouts: Layout) -> int:
    """cuDNN's tensor-core kernels read channels-last only."""
    return sum(2 * layout.bytes for layout in layouts if layout.strides[CHANNEL] > 1)


def _passes(convolution: Convolution, layout: Layout) -> int:
    """Channels that do not fill whole vectors cost cuDNN about one more pass over the tensors."""
    channels = (convolution.in_channels, convolution.out_channels)
    return 1 + any(count * layout.element_bytes % VECTOR_BYTES for count in channels)


def _region_seconds(problem: RegionProblem, gpu: Gpu) -> float:
    convolution, layout = problem.region.convolution, problem.input
    flops = convolution.flops(problem.samples, layout.size, problem.full_size)
    stored = problem.samples * convolution.out_channels * prod(problem.full_size) * layout.element_bytes
    weights = prod(convolution.weight_shape) * layout.element_bytes
    moving = _passes(convolution, layout) * (layout.bytes + weights + stored) / gpu.bandwidth
    seconds = max(_multiplying_seconds(convolution, flops, layout, problem.terms, gpu), moving) + 2 * LAUNCH_SECONDS
    if convolution.transposed and max(convolution.stride) > 1:
        seconds *= _UPSAMPLING_SLOWDOWN
    if len(problem.region.steps) > 1 or not problem.region.outputs[0].is_store:
        seconds += (stored + problem.bytes - layout.bytes - weights) / gpu.bandwidth + LAUNCH_SECONDS
    return seconds + _transposing_bytes(layout) * (1 + stored / layout.bytes) / gpu.bandwidth


def _gradient_seconds(problem: GradientProblem, gpu: Gpu) -> float:
    flops = problem.convolution.flops(problem.samples, problem.input.size, problem.gradient.size)
    multiplying = _multiplying_seconds(problem.convolution, flops, problem.input, problem.terms, gpu)
    transposing = _transposing_bytes(problem.input, problem.gradient) / gpu.bandwidth
    moving = _passes(problem.convolution, problem.input) * problem.bytes / gpu.bandwidth
    return max(multiplying, moving) + transposing + 3 * LAUNCH_SECONDS


def reason_to_decline(problem: RegionProblem | GradientProblem, schedule: Schedule, gpu: Gpu) -> str | None:
    theirs = _region_seconds(problem, gpu) if isinstance(problem, RegionProblem) else _gradient_seconds(problem, gpu)
    if schedule.seconds * gpu.margin < theirs:
        return None
    return f"no clear gain on cuDNN (estimates: ours {schedule.seconds * 1e3:.3g} ms, PyTorch {theirs * 1e3:.3g} ms)"
