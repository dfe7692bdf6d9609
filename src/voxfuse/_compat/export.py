"""The private APIs that export and the loading of model files need. Importing this does not load Inductor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule
from torch.utils._device import DeviceContext


def is_composite(operator: Any) -> bool:
    """Returns whether PyTorch defines this operator in terms of others, with no kernel of its own."""
    return bool(operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def is_decided(shape_environment: Any, guard: Any) -> bool:
    """Returns whether the known ranges of the sizes settle this condition on them."""
    return shape_environment._maybe_evaluate_static(guard) is not None


def view_to_reshape(module: GraphModule) -> None:
    """Turns each view into a reshape, which stays valid when a later pass changes its input's strides."""
    from torch._inductor.fx_passes import post_grad

    post_grad.view_to_reshape(module)


def device_blocks_mapped(replacement: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Within this block, `with torch.device(d)` makes `replacement(d)` the default device.

    A `TorchFunctionMode` cannot do that, because PyTorch fills in the default device after every mode has run.
    """
    initialise = DeviceContext.__init__
    return mock.patch.object(DeviceContext, "__init__", lambda self, device: initialise(self, replacement(device)))
