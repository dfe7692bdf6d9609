"""The switches that decide where a convolution runs, and at what precision."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from voxfuse._compat import eager
from voxfuse.ir.dtypes import DTYPES
from voxfuse.planner.arch import H100, OLDEST_CAPABILITY, Gpu, describe_gpu, describe_unknown_gpu, is_known

# It has few SMs, so that persistent blocks take several work tiles even at sizes that a CPU can emulate.
EMULATED_GPU = replace(H100, multiprocessors=4)
DTYPE_NAMES = {getattr(torch, name): name for name, dtype in DTYPES.items() if not dtype.is_operand_only}
# NVIDIA's libraries read this once, as they load.
_TF32_IS_OVERRIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


class _Switches(threading.local):
    def __init__(self) -> None:
        # These are not class attributes, which Dynamo in PyTorch 2.11 would read in place of the thread's own.
        self.strict = self.emulate = False
        # The eager tier sets these for each convolution that it runs.
        self.policy, self.cause = 0, ""


switches = _Switches()


@contextmanager
def _switched_on(name: str) -> Iterator[None]:
    before = getattr(switches, name)
    setattr(switches, name, True)
    try:
        yield
    finally:
        setattr(switches, name, before)


def strict() -> AbstractContextManager[None]:
    """Within this block every convolution that voxfuse sees runs on its kernels, even where cuDNN should be faster.

    A 3D convolution that cannot raises `RuntimeError`, and a 1D or 2D one is left to PyTorch.
    It holds for the current thread, and for the backward pass of whatever runs in the block.
    """
    return _switched_on("strict")


def emulate() -> AbstractContextManager[None]:
    """Within this block CPU tensors run the real kernel source on an emulated GPU. It is slow: keep sizes small.

    It holds for the current thread, and for the backward pass of whatever runs in the block.
    """
    return _switched_on("emulate")


def unsupported_reason(device: torch.device, dtype: torch.dtype, emulating: bool) -> str | None:
    """Returns why our kernels cannot take such a tensor, if they cannot."""
    if dtype not in DTYPE_NAMES:
        return f"there are no kernels for {dtype}"
    if device.type == "cpu":
        return None if emulating else "the tensors are on the CPU, and voxfuse.emulate() is off"
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, which is not an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    return None if 10 * major + minor >= OLDEST_CAPABILITY else f"the GPU is sm_{major}{minor}, older than sm_80"


def strict_error(reason: str) -> RuntimeError:
    return RuntimeError(f"voxfuse.strict() forbids leaving this convolution to PyTorch, but {reason}")


@cache
def _detected_gpu(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return EMULATED_GPU
    if (pose := os.environ.get("VOXFUSE_GPU")) not in (None, "", "unknown"):
        raise ValueError(f"VOXFUSE_GPU is {pose!r}, but its only value is 'unknown'")
    properties: Any = torch.cuda.get_device_properties(device)
    capability, multiprocessors = 10 * properties.major + properties.minor, properties.multi_processor_count
    if is_known(capability) and not pose:
        return describe_gpu(capability, multiprocessors)
    # The clock is in kHz and the bus in bits. Memory moves data twice in a cycle, and reaches nine tenths of its peak.
    bandwidth = 0.9 * 2e3 * properties.memory_clock_rate * properties.memory_bus_width / 8
    return describe_unknown_gpu(capability, multiprocessors, properties.shared_memory_per_block_optin, bandwidth)


main_loop_override = eager.variable_reader("VOXFUSE_MAIN_LOOP")


def with_main_loop_override(gpu: Gpu) -> Gpu:
    main_loop = main_loop_override() or gpu.main_loop
    if main_loop not in (gpu.main_loop, "mma.sync"):
        choices = " or ".join(sorted({gpu.main_loop, "mma.sync"}))
        raise ValueError(f"VOXFUSE_MAIN_LOOP is {main_loop!r}, but {gpu.architecture} runs {choices}")
    return replace(gpu, main_loop=main_loop)


def gpu_of(device: torch.device) -> Gpu:
    return with_main_loop_override(_detected_gpu(device))


def is_deterministic() -> bool:
    return eager.are_algorithms_deterministic() or eager.is_cudnn_deterministic()


def allows_tf32() -> bool:
    """Returns whether PyTorch itself may round a float32 convolution's operands to TF32 now."""
    return eager.cudnn_conv_precision() == "tf32" and eager.is_cudnn_enabled() and not _TF32_IS_OVERRIDDEN


class LaunchSettings(NamedTuple):
    """These settings steer the choice of a kernel. Every call reads them, as PyTorch reads its own."""

    allow_tf32: bool
    main_loop: str | None
    deterministic: bool

    @staticmethod
    def current(dtype: torch.dtype = torch.float32) -> "LaunchSettings":
        """The switch for TF32 is the slowest to read, and a call in another dtype does not depend on it."""
        return _launch_settings(dtype is torch.float32 and allows_tf32(), main_loop_override(), is_deterministic())


# Every launch reads the settings, and finding a named tuple takes a fraction of the time of building one.
_launch_settings = cache(LaunchSettings)


class CompileSettings(NamedTuple):
    """Holds the settings as they stood when a graph was traced.

    The backward graph is compiled later, on another thread, which cannot see the switches of the thread that traced.
    """

    strict: bool
    emulate: bool
    launch: LaunchSettings
    assumed_gpu: Gpu | None = None  # The plans are for this GPU, wherever the tensors are.
    tune: bool | None = None  # This is the argument of `optimize`.
    precision: str | None = None  # So is this.
    may_launch: bool = True  # `explain` launches nothing, so it knows only the timings that are cached.
    is_rehearsal: bool = False  # The passes run on a copy of the graph, only to find the kernels that will be timed.

    @staticmethod
    def current(tune: bool | None = None, precision: str | None = None) -> "CompileSettings":
        return CompileSettings(switches.strict, switches.emulate, LaunchSettings.current(), None, tune, precision)

    def gpu(self, device: torch.device) -> Gpu:
        return self.assumed_gpu or gpu_of(device)

    def forces(self, device: torch.device) -> bool:
        """Returns whether our kernels must run even where cuDNN should be faster."""
        return self.strict or (self.emulate and device.type == "cpu" and not self.assumed_gpu)


# `explain` can plan for these GPUs by name. Each has its compute capability and its number of SMs.
_NAMED_GPUS = {
    "A100": (80, 108),
    "RTX 3090": (86, 82),
    "RTX 4090": (89, 128),
    "H100": (90, 132),
    "H200": (90, 132),
    "B200": (100, 148),
    "RTX 5090": (120, 170),
}


def gpu_named(name: str) -> Gpu:
    """Returns the GPU of this name. Case, spaces and the letters RTX do not matter."""

    def key(text: object) -> str:
        return re.sub(r"RTX|[\s_-]", "", str(text).upper())

    for known, description in _NAMED_GPUS.items():
        if key(known) == key(name):
            return describe_gpu(*description)
    raise ValueError(f"voxfuse knows no GPU named {name!r}. It knows {', '.join(_NAMED_GPUS)}.")
