"""What a cached call depends on, and when it may skip the dispatcher."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from voxfuse._compat.eager import is_intercepted, layout_guards
from voxfuse.ir.layout import VECTOR_BYTES, Layout

_CACHED_CALLS = 4096
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# A signature holds a tensor's shape, strides, dtype, device and alignment.
Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]
Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], bool, int]
Prepared = TypeVar("Prepared")


def _signature(tensor: Tensor) -> Signature:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES


def cached_by_layout(prepare: Callable[..., Prepared]) -> Callable[[tuple[Any, ...], Sequence[Tensor]], Prepared]:
    """The result takes arguments and tensors, and calls `prepare(*arguments, *signatures)` once for each such call.

    Dynamo's guards recognise a repeated call in a fraction of the time that it takes to read the signatures.
    """
    by_signatures = lru_cache(_CACHED_CALLS)(prepare)
    recent: dict[tuple[Any, ...], tuple[Any, Prepared]] = {}

    def cached(arguments: tuple[Any, ...], tensors: Sequence[Tensor]) -> Prepared:
        # The guards do not see alignment. The counts only keep layers from taking each other's place.
        alignments = 1
        for tensor in tensors:
            alignments = alignments * VECTOR_BYTES + tensor.data_ptr() % VECTOR_BYTES
        key = arguments, tensors[0].numel(), tensors[1].numel(), alignments
        if (known := recent.get(key)) and known[0].check(*tensors):
            return known[1]
        prepared = by_signatures(*arguments, *map(_signature, tensors))
        if len(recent) >= _CACHED_CALLS:
            recent.clear()
        recent[key] = layout_guards(*tensors), prepared
        return prepared

    return cached


def is_unobserved(tensors: list[Tensor]) -> bool:
    """Returns whether the dispatcher would only call our operator. It takes longer than all the rest of a call."""
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or (recording and tensor.requires_grad):
            return False
    return not (is_intercepted() or tensors[0].is_neg())


def hashable(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], transposed: bool, groups: int
) -> Geometry:
    return tuple(stride), tuple(padding), tuple(dilation), transposed, groups


def layout_of(signature: Signature) -> Layout:
    """Returns a tensor's layout in five dimensions. A bias lies along the channels, and an image has a depth of 1."""
    shape, strides, dtype, _, address = signature
    if len(shape) == 1:
        shape, strides = torch.Size((1, *shape)), (0, *strides)
    missing = 5 - len(shape)
    sizes, steps = (*shape[:2], *[1] * missing, *shape[2:]), (*strides[:2], *[0] * missing, *strides[2:])
    return Layout.strided(sizes, steps, str(dtype).removeprefix("torch."), address)
