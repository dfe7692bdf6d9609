"""Runs code that asks for a CUDA device on the CPU, so that a model file written for a GPU loads without one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxfuse._compat.export import device_blocks_mapped


def _is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    return isinstance(device, torch.device) and device.type == "cuda"


def _on_cpu(device: Any) -> Any:
    """Where PyTorch expects a device, a bare number is the index of a GPU."""
    return "cpu" if _is_cuda(device) or type(device) is int else device


class _Redirection(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if function is Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if function is Tensor.type and len(args) > 1 and (isinstance(args[1], str) or hasattr(args[1], "is_cuda")):
            args = (args[0], args[1].replace(".cuda", "") if isinstance(args[1], str) else args[1].dtype, *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


class _CpuGenerator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, _on_cpu(device))  # type: ignore[call-arg]


@contextmanager
def tensors_on_cpu() -> Iterator[None]:
    """Within this block, a tensor that is made on a GPU or moved to one is on the CPU."""
    with _Redirection(), device_blocks_mapped(_on_cpu):
        yield


@contextmanager
def setup_on_cpu() -> Iterator[None]:
    """Does what `tensors_on_cpu` does, and also covers the calls with which a program prepares its GPU."""
    set_default_device, load = torch.set_default_device, torch.load
    in_torch: dict[str, Any] = {
        "set_default_device": lambda device: set_default_device(None if _on_cpu(device) == "cpu" else device),
        "load": lambda file, map_location=None, *args, **kwargs: load(file, "cpu", *args, **kwargs),
        "Generator": _CpuGenerator,
    }
    in_cuda: dict[str, Any] = {
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: None,
        **{name: getattr(torch, name) for name in ("FloatTensor", "HalfTensor", "BFloat16Tensor", "LongTensor")},
    }
    with tensors_on_cpu(), mock.patch.multiple(torch, **in_torch), mock.patch.multiple(torch.cuda, **in_cuda):
        yield
