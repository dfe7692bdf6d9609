"""What the GPU and the emulator both take."""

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


# Runs some launches in order. All take the words as their one argument, and may touch only these tensors.
Launcher = Callable[["array[int]", Sequence[torch.Tensor]], None]
