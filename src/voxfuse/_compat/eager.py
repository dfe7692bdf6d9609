"""The private APIs that a call outside any graph needs. Importing this loads neither Dynamo nor Inductor."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, _prims_common
from torch._C._dynamo import guards as _guards
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# PyTorch's stubs list only some of what these modules hold.
_C: Any = torch._C
_GUARDS: Any = _guards
_ENVIRONMENT: Any = os.environ
_FRAMES: Any = _C._dynamo.eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])

# ---- Every launch calls these, and their public counterparts would double its time on the host. ----

cudnn_conv_precision = partial(_C._get_fp32_precision_getter, "cuda", "conv")
is_cudnn_enabled = _C._get_cudnn_enabled
is_cudnn_deterministic: Callable[[], bool] = _C._get_cudnn_deterministic
are_algorithms_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
set_cudnn_benchmark = _C._set_cudnn_benchmark
is_any_autocast_enabled = _C._is_any_autocast_enabled
empty_strided_cuda = _GUARDS._empty_strided_cuda
reinterpret_tensor = _GUARDS._reinterpret_tensor
# A CPU build of PyTorch lacks these two, and never calls them.
current_cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def variable_reader(name: str) -> Callable[[], str | None]:
    """Returns a function that reads an environment variable. `os.environ.get` raises and catches if it is not set."""
    key, variables = _ENVIRONMENT.encodekey(name), _ENVIRONMENT._data
    return lambda: os.environ[name] if key in variables else None


def layout_guards(*tensors: Tensor) -> Any:
    """Returns an object whose `check(*others)` tells whether they have these shapes, strides, dtypes and devices."""
    return _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


# ---- These have no public counterpart. ----

on_real_tensors = _disable_current_modes
function_modes_disabled = _C.DisableTorchFunction
foreach_copy = torch._foreach_copy_
storage_at_address = _C._construct_storage_from_data_pointer
subclass_overrides_disabled = _C.DisableTorchFunctionSubclass
subclass_overrides_enabled = _C._EnableTorchFunction


def suggest_memory_format(tensor: Tensor) -> torch.memory_format:
    """Only a fake tensor goes to PyTorch's function of this name, which loads SymPy and so takes a second or more."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return _prims_common.suggest_memory_format(tensor)
    candidate = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return candidate if torch.ops.aten.is_strides_like_format(tensor, candidate) else torch.contiguous_format


def is_transformed() -> bool:
    """Returns whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Returns whether a mode, a transform or the JIT tracer wants to see each operator that is called."""
    has_mode = _C._len_torch_dispatch_stack() > 0 or _C._is_torch_function_mode_enabled()
    return has_mode or _C._is_tracing() or is_transformed()


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() >= 0)


def backward_retains_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def never_compiled(function: Function) -> Function:
    """Dynamo may still inline the function, but makes no graph of its own for a call of it."""
    return _with_strategy(function, _FRAMES._FrameAction.DEFAULT)


def outside_dynamo(function: Function) -> Function:
    """Like `never_compiled`, and the same holds for all that the function calls."""
    return _with_strategy(function, _FRAMES._FrameAction.SKIP)


def _with_strategy(function: Function, for_callees: Any) -> Function:
    _FRAMES.set_code_exec_strategy(
        function.__code__, _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, for_callees)
    )
    return function


@outside_dynamo
def is_traced() -> bool:
    """Returns whether a tracer or an exporter is recording the call: the JIT's, ONNX's, FX's or `torch.export`."""
    return bool(_C._is_tracing() or is_fx_symbolic_tracing() or torch.compiler.is_compiling() or _has_tracing_mode())


def _has_tracing_mode() -> bool:
    keys = _C._TorchDispatchModeKey
    return has_dispatch_mode() and any(map(_C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)))


def graphs_traced() -> int:
    """Returns how many graphs Dynamo has made in this process. Asking loads it."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


class ModeOutsideGraphs(torch.overrides.TorchFunctionMode):
    """A mode that changes nothing in a graph, so that Dynamo need not trace through it."""


def top_function_mode() -> Any:
    depth = _C._len_torch_function_stack()
    return _C._get_function_stack_at(depth - 1) if depth else None


function_mode_popped = torch.overrides._pop_mode_temporarily


# ---- Modules ----

# `Module.__call__` calls this attribute, if it is set, in place of the module's hooks and `forward`.
CALL_SLOT = "_compiled_call_impl"


# This is the base of all of PyTorch's convolution modules, and of the drop-ins.
ConvolutionModule = torch.nn.modules.conv._ConvNd


class ModuleCall:
    """The base of what `optimize` puts into a module's CALL_SLOT."""


def calling_module() -> Any:
    """Returns the module whose `__call__` called the function that asks. The slot is not told of it."""
    return sys._getframe(2).f_locals.get("self")


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """`Module.__getattr__` takes a microsecond for each. A parametrisation moves its tensor out of the dictionary."""
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return module.weight, module.bias


@outside_dynamo
def is_replica(module: Any) -> bool:
    """Returns whether `DataParallel` made this module as a copy of another."""
    return bool(getattr(module, "_is_replica", False))


def has_forward_hooks(module: Any) -> bool:
    """Libraries that offload or cast weights do not register a hook, but replace `forward` on the instance."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


@never_compiled
def call_plain(module: Any, args: Any, kwargs: Any) -> Any:
    """Runs a module's hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)
