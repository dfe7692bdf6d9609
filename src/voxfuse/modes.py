"""The switches that decide where a convolution runs, and at what precision."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache

import torch

from voxfuse.planner.gpu import H100, OLDEST_CAPABILITY, Gpu, describe_gpu
from voxfuse.region import ELEMENT_BYTES

# Few multiprocessors, so that blocks loop over several items even at the sizes that a CPU can emulate.
EMULATED_GPU = replace(H100, multiprocessors=4)
DTYPE_NAMES = {getattr(torch, name): name for name in ELEMENT_BYTES}
_MAIN_LOOP_KEY = os.environ.encodekey("VOXFUSE_MAIN_LOOP")


class _Switches(threading.local):
    def __init__(self) -> None:
        # Not class attributes, which Dynamo in PyTorch 2.11 would read in place of the thread's own.
        self.strict = self.emulate = False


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
    """Within this block a 3D convolution that voxfuse sees runs on its kernels, or raises `RuntimeError`.

    It holds for the current thread, and for the backward pass of whatever runs in the block.
    """
    return _switched_on("strict")


def emulate() -> AbstractContextManager[None]:
    """Within this block CPU tensors run the real kernel source on an emulated GPU. It is slow: keep sizes small.

    It holds for the current thread, and for the backward pass of whatever runs in the block.
    """
    return _switched_on("emulate")


def obstacle(device: torch.device, dtype: torch.dtype, emulating: bool) -> str | None:
    """Why our kernels cannot take such a tensor."""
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
    properties = torch.cuda.get_device_properties(device)
    return describe_gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def main_loop_override() -> str | None:
    # Every call asks, and `os.environ.get` takes a microsecond to raise and catch a KeyError.
    return os.environ["VOXFUSE_MAIN_LOOP"] if _MAIN_LOOP_KEY in os.environ._data else None  # type: ignore[attr-defined]


def with_main_loop_override(gpu: Gpu) -> Gpu:
    main_loop = main_loop_override() or gpu.main_loop
    if main_loop not in (gpu.main_loop, "mma.sync"):
        choices = " or ".join(sorted({gpu.main_loop, "mma.sync"}))
        raise ValueError(f"VOXFUSE_MAIN_LOOP is {main_loop!r}, but {gpu.architecture} runs {choices}")
    return replace(gpu, main_loop=main_loop)


def gpu_of(device: torch.device) -> Gpu:
    return with_main_loop_override(_detected_gpu(device))


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def float32_terms() -> int:
    """How many TF32 numbers stand for a float32: two give its accuracy, unless PyTorch's switch allows one."""
    # The getter behind torch.backends.cudnn.conv.fp32_precision, which follows "none" up to its parents.
    return 1 if torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32" else 2
