"""This module describes launches in the form that the GPU and the emulator both take."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int = 0


# A launcher runs some launches in order. All take the words as their one argument, and may touch only these tensors.
Launcher = Callable[["array[int]", Sequence[torch.Tensor]], None]


def elements_spanned(tensor: torch.Tensor) -> int:
    """Returns the number of elements from a tensor's first one to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0
