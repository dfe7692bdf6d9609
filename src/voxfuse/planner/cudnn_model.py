"""Estimates PyTorch's time for the same work, so that layers where cuDNN is already near the floor stay with it.

The shape of the estimate comes from cuDNN 9.19 on an H100. It fetches the input again for every tap, so its rate
grows with the output channels that share a fetch, up to about 128.
"""

from math import prod

from voxfuse.ir.layout import CHANNEL, VECTOR_BYTES, Layout
from voxfuse.ir.problem import Problem, RegionProblem, WgradProblem
from voxfuse.ir.region import Convolution, Region
from voxfuse.planner.arch import LAUNCH_SECONDS, Gpu
from voxfuse.planner.cost import overlapped
from voxfuse.planner.tile import round_up

_BEST_EFFICIENCY = 0.79
_CHANNELS_FOR_FULL_RATE = 135
_SHARE_OF_BANDWIDTH = 0.95
_CONVERSION_SHARE_OF_BANDWIDTH = 0.6
_START_SECONDS = 8e-6
_UPSAMPLING_SLOWDOWN = 1.5
# In a cycle, a multiprocessor takes this many taps of PyTorch's own depthwise kernel, and of cuDNN's for images.
_NATIVE_DEPTHWISE_TAPS, _CUDNN_DEPTHWISE_TAPS = 7, 32
_DEPTHWISE_SHARE_OF_BANDWIDTH = 0.65


def _kernel_seconds(convolution: Convolution, multiplying: float, moved_bytes: int, gpu: Gpu) -> float:
    """Returns the time of cuDNN's own kernels, which may run the groups one after another."""
    return convolution.groups * _START_SECONDS + overlapped(
        3, multiplying, moved_bytes / gpu.bandwidth / _SHARE_OF_BANDWIDTH
    )


def _multiplying_seconds(flops: float, sharing_channels: float, layout: Layout, tf32_parts: int, gpu: Gpu) -> float:
    peak = gpu.multiprocessors * gpu.clock * 8192 / layout.element_bytes / gpu.peak_mma_cycles
    best = _BEST_EFFICIENCY if tf32_parts == 1 else min(_BEST_EFFICIENCY, 1 / gpu.float32_slowdown)
    return flops / peak / min(best, sharing_channels / _CHANNELS_FOR_FULL_RATE)


def _depthwise_seconds(convolution: Convolution, layout: Layout, flops: float, moved_bytes: int, gpu: Gpu) -> float:
    """Returns the time of a kernel that is made for depthwise layers, or 0 if PyTorch has none for this one."""
    is_channels_last = layout.strides[CHANNEL] == 1
    if convolution.groups == 1 or convolution.group_inputs > 1 or (is_channels_last and layout.size[0] > 1):
        return 0
    taps = _CUDNN_DEPTHWISE_TAPS if is_channels_last else _NATIVE_DEPTHWISE_TAPS
    multiplying = flops / 2 / (taps * gpu.multiprocessors * gpu.clock)
    return _START_SECONDS + overlapped(3, multiplying, moved_bytes / gpu.bandwidth / _DEPTHWISE_SHARE_OF_BANDWIDTH)


def _padded_flops(problem: RegionProblem) -> float:
    """Returns the operations that cuDNN performs, including those on the zeros that it pads with."""
    convolution, layout = problem.region.convolution, problem.input
    flops: float = convolution.flops(problem.samples, layout.size, problem.full_size)
    if convolution.transposed:  # Every output takes every tap, even where it has no input.
        flops *= max(1, prod(problem.full_size) / prod(layout.size) / prod(convolution.stride))
    summed = convolution.group_inputs * layout.element_bytes
    # Grouped layers have kernels of their own. The others pad the summed channels to 64 bytes, or to lines of 128.
    padding = (64 if summed <= 64 else round_up(summed, 128)) / summed
    return flops * (min(4, padding) if convolution.groups > 1 else padding)


def _transposing_seconds(gpu: Gpu, *layouts: Layout) -> float:
    """Returns the time of conversions, since cuDNN's tensor-core kernels read only dense channels-last."""
    moved = sum(2 * layout.bytes for layout in layouts if layout.strides[CHANNEL] > 1 or not layout.is_dense)
    return moved / gpu.bandwidth / _CONVERSION_SHARE_OF_BANDWIDTH


def _passes(convolution: Convolution, layout: Layout) -> int:
    """Returns cuDNN's passes over the tensors. Channels that do not fill whole vectors cost it about one more."""
    channels = (convolution.in_channels, convolution.out_channels)
    return 1 + any(count * layout.element_bytes % VECTOR_BYTES for count in channels)


def _stored_bytes(problem: RegionProblem) -> int:
    """Returns the size of the convolution's own output, which PyTorch always writes."""
    return problem.samples * problem.convolution.out_channels * prod(problem.full_size) * problem.input.element_bytes


def _forward_seconds(problem: RegionProblem, gpu: Gpu) -> float:
    convolution, layout, stored = problem.convolution, problem.input, _stored_bytes(problem)
    moved = layout.bytes + prod(convolution.weight_shape) * layout.element_bytes + stored
    flops = convolution.flops(problem.samples, layout.size, problem.full_size)
    if seconds := _depthwise_seconds(convolution, layout, flops, moved, gpu):
        return seconds
    sharing_channels = convolution.group_outputs
    multiplying = _multiplying_seconds(_padded_flops(problem), sharing_channels, layout, problem.tf32_parts, gpu)
    seconds = _kernel_seconds(convolution, multiplying, _passes(convolution, layout) * moved, gpu)
    if convolution.transposed and max(convolution.stride) > 1:
        seconds *= _UPSAMPLING_SLOWDOWN
    if prod(convolution.kernel) == prod(convolution.stride) == 1:
        return seconds  # This is a plain GEMM, which needs no conversion in either layout.
    return seconds + _transposing_seconds(gpu, layout) * (1 + stored / layout.bytes)


def _wgrad_seconds(problem: WgradProblem, gpu: Gpu) -> float:
    convolution, layout = problem.convolution, problem.input
    flops = convolution.flops(problem.samples, layout.size, problem.gradient.size)
    if seconds := _depthwise_seconds(convolution, layout, flops, problem.bytes, gpu):
        return seconds
    sharing_channels = min(convolution.group_inputs, 1.5 * convolution.group_outputs)
    multiplying = _multiplying_seconds(flops, sharing_channels, layout, problem.tf32_parts, gpu)
    seconds = _kernel_seconds(convolution, multiplying, _passes(convolution, layout) * problem.bytes, gpu)
    return seconds + _transposing_seconds(gpu, layout, problem.gradient)


def convolution_seconds(problem: Problem, gpu: Gpu) -> float:
    """Returns PyTorch's time for the convolution or the weight gradient alone."""
    return _forward_seconds(problem, gpu) if isinstance(problem, RegionProblem) else _wgrad_seconds(problem, gpu)


def _changes_layout(problem: RegionProblem) -> bool:
    """cuDNN writes its output in the layout of its input, whichever the next kernel wants."""
    steps = [each.strides[CHANNEL] for each in (problem.input, problem.outputs[0])]
    return min(steps) == 1 < max(steps)


def reads_of_pass(region: Region) -> int:
    """Inductor's pass over channels or rows takes about as long as if it read its input twice."""
    return 2 if region.reduces_channels_or_rows else 1


def epilogue_seconds(problem: Problem, gpu: Gpu) -> float:
    """Returns the time of the one pass through memory in which PyTorch would at best do the rest of a region."""
    if isinstance(problem, WgradProblem):
        return 0
    if len(problem.region.exprs) == 1 and problem.region.outputs[0].is_store and not _changes_layout(problem):
        return 0
    read = _stored_bytes(problem) * reads_of_pass(problem.region)
    moved = read + sum(layout.bytes for layout in (*problem.operands, *problem.outputs))
    return moved / gpu.bandwidth + LAUNCH_SECONDS
