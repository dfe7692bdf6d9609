"""Moves a model's inputs between devices, and tries them on the model without computing anything."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from voxfuse._compat.eager import tree_map_only


def moved_to(device: torch.device, inputs: Sequence[Any]) -> list[Any]:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), list(inputs))  # type: ignore[no-any-return]


def accepts(model: nn.Module, inputs: list[Any]) -> bool:
    try:
        copy.deepcopy(model).to("meta")(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), inputs))
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True
