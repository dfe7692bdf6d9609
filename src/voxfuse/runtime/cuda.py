"""Launches kernels through the driver API, on PyTorch's current stream and without synchronising."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch

from voxfuse._compat.eager import current_raw_stream
from voxfuse.runtime.launch import Launch, Launcher
from voxfuse.runtime.nvrtc import checked, cubin_of


@cache
def driver_api() -> Any:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    return driver


@cache
def _primary_context(device: int) -> Any:
    return checked(driver_api().cuDevicePrimaryCtxRetain(checked(driver_api().cuDeviceGet(device))))


@contextmanager
def bound(device: int) -> Iterator[None]:
    """Makes the device's primary context current in this thread, which is the context that PyTorch uses."""
    checked(driver_api().cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        checked(driver_api().cuCtxPopCurrent())


@cache
def _module(source: str, architecture: str, device: int) -> Any:
    return checked(driver_api().cuModuleLoadData(cubin_of(source, architecture)))


def _function(module: Any, launch: Launch) -> Any:
    driver = driver_api()
    function = checked(driver.cuModuleGetFunction(module, launch.kernel.encode()))
    shared_limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, shared_limit, launch.shared_bytes))
    return function


def load(source: str, launches: Sequence[Launch], architecture: str, device: int) -> Launcher:
    """Compiles the source unless it is cached, loads it on the device, and returns a function that launches it."""
    driver, context = driver_api(), int(_primary_context(device))
    with bound(device):
        module = _module(source, architecture, device)
        calls = [(_function(module, x), x.blocks, 1, 1, x.threads, 1, 1, x.shared_bytes) for x in launches]

    launch, stream_at, current_context = driver.cuLaunchKernel, lru_cache(64)(driver.CUstream), driver.cuCtxGetCurrent

    def launcher(words: "array[int]", tensors: Sequence[torch.Tensor]) -> None:
        # A thread that has made no CUDA call yet has no context, and another device may be current.
        if int(checked(current_context())) != context:
            with bound(device):
                return launcher(words, tensors)
        stream, parameters = stream_at(current_raw_stream(device)), array("Q", words.buffer_info()[:1])
        address = parameters.buffer_info()[0]
        for call in calls:
            if (reply := launch(*call, stream, address, 0))[0]:
                checked(reply)
        return None

    return launcher
