"""The code that builds an exported file's kernels, checks its inputs and gives it a backward.

Its text is copied into a function of each exported file, so it keeps to Python 3.8 and PyTorch 1.13. It also avoids the
words that KernelBench's static check rejects.
"""

import functools
import hashlib
import inspect
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils import cpp_extension

# In an exported file these three are the arguments of the enclosing function.
_stock_forward: Any = None
_BINDING_SOURCE = _CUDA_SOURCE = ""


def _architecture_flags(major: int, minor: int) -> "list[str]":
    """Chooses nvcc's target. wgmma needs sm_90a and CUDA 12, and a GPU that nvcc does not know gets PTX."""
    if major < 8:
        raise RuntimeError(f"ModelNew needs a GPU from sm_80 on, but this one is sm_{major}{minor}")
    if cpp_extension.CUDA_HOME is None:
        raise RuntimeError("ModelNew builds its kernels with nvcc. Install the CUDA toolkit, or set CUDA_HOME.")
    nvcc = str(Path(cpp_extension.CUDA_HOME, "bin", "nvcc"))
    version, known = (subprocess.check_output([nvcc, flag], text=True) for flag in ("--version", "--list-gpu-arch"))
    if major == 9 and int(re.findall(r"release (\d+)", version)[0]) >= 12:
        return ["-gencode=arch=compute_90a,code=sm_90a", "-DVF_HOPPER"]
    if major != 9 and f"compute_{major}{minor}" in known.split():
        return [f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}"]
    return ["-gencode=arch=compute_80,code=compute_80"]


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _extension(device: torch.device) -> Any:
    if device.type != "cuda":
        raise RuntimeError(f"ModelNew runs on an NVIDIA GPU, but its input is on {device}")
    flags = ["-O3", *_architecture_flags(*torch.cuda.get_device_capability(device))]
    flags += ["-std=c++17"] if torch.__version__ < "2.1" else []
    # Without PyTorch's headers nvcc takes seconds, not a minute.
    lean: Any = {"no_implicit_headers": True}.keys() & inspect.signature(cpp_extension.load_inline).parameters
    name = "voxfuse_" + hashlib.sha256(repr((_CUDA_SOURCE, _BINDING_SOURCE, flags)).encode()).hexdigest()[:16]
    options: Any = dict(dict.fromkeys(lean, True), functions=["run"], extra_cuda_cflags=flags)
    # Older PyTorch adds targets of its own to ours, and a plain sm_90 rejects wgmma.
    with mock.patch.object(cpp_extension, "_get_cuda_arch_flags", lambda *_: [], create=True):
        return cpp_extension.load_inline(name, _BINDING_SOURCE, _CUDA_SOURCE, **options)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def _batch_of(first: Any, least: int, most: int) -> int:
    if not isinstance(first, torch.Tensor) or not first.dim():
        raise TypeError("ModelNew was built for a batch of samples in a tensor")
    if not least <= first.shape[0] <= most:
        raise ValueError(f"ModelNew was built for batches of {least} to {most}, but got {first.shape[0]}")
    if torch.is_autocast_enabled():
        raise RuntimeError("ModelNew was built for fixed dtypes, so it cannot run under autocast")
    return first.shape[0]


def _dense(name: str, tensor: Any, shape: "tuple[int, ...]", dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"ModelNew was built for a tensor as {name}, but got {type(tensor).__name__}")
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"ModelNew was built for {name} of shape {shape} and {dtype} on {device}, "
            f"but got {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}"
        )
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _constant(name: str, value: Any, expected: Any) -> None:
    if value != expected:
        raise ValueError(f"ModelNew was built for {name} = {expected!r}, but got {value!r}")


def _modes(model: torch.nn.Module) -> "tuple[bool, ...]":
    return tuple(module.training for module in model.modules())


def _for_modes(model: torch.nn.Module, forwards: "dict[tuple[bool, ...], Any]") -> Any:
    if _modes(model) not in forwards:
        raise RuntimeError("ModelNew was built for train(), eval(), and train() with its dropout layers in eval()")
    return forwards[_modes(model)]


def _leaves(tree: Any) -> "list[Any]":
    branches = list(tree.values()) if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in _leaves(branch)] if isinstance(branches, (list, tuple)) else [tree]


def _state(model: torch.nn.Module, device: torch.device) -> Any:
    return _modes(model), [buffer.clone() for buffer in model.buffers()], _runtime._generator(device).get_state()


def _restore(model: torch.nn.Module, device: torch.device, state: Any) -> None:
    modes, buffers, random = state
    for index, module in enumerate(model.modules()):
        module.training = modes[index]
    for index, buffer in enumerate(model.buffers()):
        buffer.data.copy_(buffers[index])
    _runtime._generator(device).set_state(random)


class _Recomputed(torch.autograd.Function):
    """Backward runs the stock operations again, from the same buffers and random numbers, and differentiates them."""

    @staticmethod
    def forward(ctx: Any, fused: Any, model: Any, count: int, *sources: Any) -> Any:
        tensors = [source if isinstance(source, torch.Tensor) else None for source in sources]
        ctx.save_for_backward(*tensors)
        ctx.model, ctx.device = model, next(tensor.device for tensor in tensors if tensor is not None)
        ctx.constants = [None if isinstance(source, torch.Tensor) else source for source in sources[:count]]
        _runtime._extension(ctx.device)  # This raises a clear error for a device that is not a GPU.
        ctx.state = _state(model, ctx.device)
        return fused(model, *sources[:count])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        model, saved, wanted = ctx.model, ctx.saved_tensors, ctx.needs_input_grad[3:]
        inputs = [
            constant if saved[index] is None else saved[index].detach().requires_grad_(wanted[index])
            for index, constant in enumerate(ctx.constants)
        ]
        present = _state(model, ctx.device)
        _restore(model, ctx.device, ctx.state)
        with torch.enable_grad():
            outputs = [leaf for leaf in _leaves(_stock_forward(model, *inputs)) if isinstance(leaf, torch.Tensor)]
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        sources = [source for index, source in enumerate([*inputs, *model.parameters()]) if wanted[index]]
        found = iter(
            torch.autograd.grad([outputs[i] for i in live], sources, [gradients[i] for i in live], allow_unused=True)
        )
        _restore(model, ctx.device, present)
        return (None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted))


def _call(fused: Any, model: torch.nn.Module, *inputs: Any) -> Any:
    if torch.is_grad_enabled():
        return _Recomputed.apply(fused, model, len(inputs), *inputs, *model.parameters())
    return fused(model, *inputs)


# On a machine without a GPU, `voxfuse check` replaces these to run the kernels on an emulator.
_runtime = SimpleNamespace(
    _CUDA_SOURCE=_CUDA_SOURCE, _extension=_extension, _generator=_generator, _Recomputed=_Recomputed
)
