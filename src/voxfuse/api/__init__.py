"""The functions that take a whole model."""

from typing import Any, TypeVar

from torch import nn

from voxfuse._compat.faults import warn_if_untested
from voxfuse.api import entry

Model = TypeVar("Model", bound=nn.Module)


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"voxfuse takes a torch.nn.Module, not {type(model).__name__}")


def optimize(model: Model, *, compile: bool = True, dynamic: bool | None = None) -> Model:
    """Runs the model's 3D convolutions, and what surrounds them, on fused kernels. Changes it in place and returns it.

    Compilation happens at the first call. Parameters and `state_dict` are untouched. A copy or a pickle of the model
    is a plain model again.

    With `compile=False` nothing is traced or fused, and each convolution runs as a drop-in does. With `dynamic=True`
    the first graph already serves every size, and with `dynamic=False` each size gets its own.
    """
    _require_module(model)
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, not {compile!r}")
    if not (dynamic is None or isinstance(dynamic, bool)):
        raise TypeError(f"dynamic must be True, False or None, not {dynamic!r}")
    warn_if_untested()
    if compile:
        from voxfuse.api.compilers import fusing_compiler  # This takes seconds to load.
    entry.install(model, fusing_compiler(dynamic) if compile else entry.Compiler(None))
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize` in place, and returns the model."""
    _require_module(model)
    entry.uninstall(model)
    return model
