"""The private APIs that a call outside any graph needs. Importing this loads neither Dynamo nor Inductor."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards as _guards
from torch._ops import OpOverload as OpOverload
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# PyTorch's stubs list only some of what these two modules hold.
_C: Any = torch._C
_GUARDS: Any = _guards

# ---- Every launch calls these, and their public counterparts would double its time on the host. ----

cudnn_conv_precision = partial(_C._get_fp32_precision_getter, "cuda", "conv")
is_cudnn_enabled = _C._get_cudnn_enabled
is_cudnn_deterministic = _C._get_cudnn_deterministic
is_any_autocast_enabled = _C._is_any_autocast_enabled
empty_strided_cuda = _GUARDS._empty_strided_cuda
reinterpret_tensor = _GUARDS._reinterpret_tensor
# A CPU build of PyTorch lacks these two, and never calls them.
current_cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def layout_guards(*tensors: Tensor) -> Any:
    """Returns an object whose `check(*others)` tells whether they have these shapes, strides, dtypes and devices."""
    return _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


# ---- These have no public counterpart. ----

foreach_copy = torch._foreach_copy_
storage_at_address = _C._construct_storage_from_data_pointer
subclass_overrides_disabled = _C.DisableTorchFunctionSubclass


def is_transformed() -> bool:
    """Returns whether a `torch.func` transform or forward-mode differentiation is active."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_intercepted() -> bool:
    """Returns whether a mode, a transform or the JIT tracer wants to see each operator that is called."""
    return bool(
        _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or _C._is_tracing() or is_transformed()
    )


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() >= 0)


def backward_retains_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))
