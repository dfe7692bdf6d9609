"""Takes off what `torch.compile` and `optimize` put around a module, for a network that another program owns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from voxfuse._compat.eager import CALL_SLOT


def uncompiled(module: nn.Module) -> nn.Module:
    """Returns the module that was given to `torch.compile`, or `module` itself if it is not the result of that."""
    return getattr(module, "_orig_mod", module)


def swap_call_slots(model: nn.Module, slots: Mapping[nn.Module, Any]) -> dict[nn.Module, Any]:
    """Gives the model's modules these call slots and no others, and returns the ones that they had."""
    previous = {module: vars(module).pop(CALL_SLOT) for module in model.modules() if CALL_SLOT in vars(module)}
    for module, slot in slots.items():
        vars(module)[CALL_SLOT] = slot
    return previous
