"""The functions that take a whole model."""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from voxfuse._compat.faults import warn_if_untested
from voxfuse.api import entry

Model = TypeVar("Model", bound=nn.Module)


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"voxfuse takes a torch.nn.Module, not {type(model).__name__}")


@cache
def _lacks_triton() -> bool:
    """Inductor needs Triton on a GPU, and PyTorch's wheels for Windows do not bring it."""
    if is_missing := torch.cuda.is_available() and not find_spec("triton"):
        message = "voxfuse needs Triton to fuse layers, and did not find it. It will run each convolution by itself."
        warnings.warn(f"{message} Install Triton, or pass compile=False.", stacklevel=3)
    return is_missing


def optimize(
    model: Model,
    *,
    compile: bool = True,
    dynamic: bool | None = None,
    tune: bool | None = None,
    precision: Literal["fp8"] | None = None,
) -> Model:
    """Runs the model's convolutions, and what surrounds them, on fused kernels. Changes it in place and returns it.

    Compilation happens at the first call. Parameters and `state_dict` are untouched. A copy or a pickle of the model
    is a plain model again.

    With `compile=False` nothing is traced or fused, and each convolution runs as a drop-in does. With `dynamic=True`
    the first graph already serves every size, and with `dynamic=False` each size gets its own. With `tune=True`
    kernels are chosen by timing them, which is the default on a GPU that the cost model was not fitted to. With
    `precision="fp8"` the wide layers multiply in FP8, which is for inference and needs a GPU from sm_89 on.
    """
    _require_module(model)
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, not {compile!r}")
    for name, given in (("dynamic", dynamic), ("tune", tune)):
        if not (given is None or isinstance(given, bool)):
            raise TypeError(f"{name} must be True, False or None, not {given!r}")
    if precision not in (None, "fp8"):
        raise ValueError(f'precision must be "fp8" or None, not {precision!r}')
    if precision and (not compile or _lacks_triton()):
        raise ValueError('precision="fp8" rounds its operands in compiled graphs, so it needs compile=True and Triton')
    warn_if_untested()
    if compile and not _lacks_triton():
        from voxfuse.api.compilers import fusing_compiler  # This takes seconds to load.

        entry.install(model, fusing_compiler(dynamic, tune, precision))
    else:
        entry.install(model, entry.Compiler(None, tune=tune))
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize` in place, and returns the model."""
    _require_module(model)
    entry.uninstall(model)
    return model
