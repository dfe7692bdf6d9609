"""Moves, casts and shrinks a model's inputs, and tries them on the model without computing anything."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from voxfuse._compat.eager import tree_map_only

# The emulator is given a signal, an image or a volume of this size, by the number of the tensor's dimensions.
_SMALL_SIZES = {3: (96,), 4: (16, 20), 5: (8, 12, 12)}


def moved_to(device: torch.device, inputs: Sequence[Any]) -> list[Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), list(inputs))  # type: ignore[no-any-return]


def cast_to(dtype: torch.dtype | None, inputs: Sequence[Any]) -> list[Any]:
    """Casts the floating-point tensors, as `Module.to` does. With None, they stay as they are."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, list(inputs))  # type: ignore[no-any-return]


def accepts(model: nn.Module, inputs: list[Any]) -> bool:
    try:
        copy.deepcopy(model).to("meta")(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), inputs))
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True


def _cut(model: nn.Module, inputs: list[Any], axis: int, length: int) -> list[Any]:
    """Shortens one axis to `length`. That is doubled until the model takes it, as a dilated filter may need."""
    has_axis = [isinstance(x, Tensor) and x.dim() > max(2, axis) for x in inputs]
    while any(cuts := [has and x.shape[axis] > length for x, has in zip(inputs, has_axis, strict=True)]):
        shorter = [x.narrow(axis, 0, length) if is_cut else x for x, is_cut in zip(inputs, cuts, strict=True)]
        if accepts(model, shorter):
            return [x.clone() if is_cut else x for x, is_cut in zip(shorter, cuts, strict=True)]
        length *= 2
    return inputs


def shrunk(model: nn.Module, inputs: list[Any]) -> list[Any]:
    """Cuts the batch and each spatial axis as short as the model allows, so that the emulator can run it."""
    dimensions = max((x.dim() for x in inputs if isinstance(x, Tensor)), default=0)
    for axis, length in [(0, 2), *enumerate(_SMALL_SIZES.get(min(dimensions, 5), ()), 2)]:
        inputs = _cut(model, inputs, axis, length)
    return inputs
