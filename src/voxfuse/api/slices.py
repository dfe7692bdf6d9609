"""Gives the graphs whose sizes are free a dense copy of an argument that is a slice.

Dynamo keeps separate graphs for slices and for dense tensors. A decoder gets a slice for each frame of a video, and a
dense tensor for each tile, so it would be compiled twice.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voxfuse.runtime.launch import elements_spanned

_call = threading.local()


class NeedsOriginal(Exception):
    """A graph raises this in place of running on a copy."""


def refusing_copies(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a graph that changes an argument or lets it out, which the caller would miss in a copy."""

    def call(*arguments: Any) -> Any:
        if getattr(_call, "has_copies", False):
            raise NeedsOriginal
        return compiled(*arguments)

    return call


def _has_gaps(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and not tensor.requires_grad and elements_spanned(tensor) > tensor.numel()


class Slices:
    """Watches the arguments of one module. Those of the first size pass as they are, since their graphs are fixed."""

    def __init__(self) -> None:
        self._first_shapes: dict[int, torch.Size] = {}
        self._may_copy = True

    def _dense(self, position: int, argument: Any) -> Any:
        is_plain = type(argument) is Tensor and argument.layout == torch.strided and not argument.is_nested
        if not is_plain or self._first_shapes.setdefault(position, argument.shape) == argument.shape:
            return argument
        return argument.clone() if self._may_copy and not torch.is_grad_enabled() and _has_gaps(argument) else argument

    def call(self, compiled: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        dense = tuple(self._dense(position, argument) for position, argument in enumerate(args))
        if any(ours is not theirs for ours, theirs in zip(dense, args, strict=True)):
            _call.has_copies = True
            try:
                return compiled(dense, kwargs)
            except NeedsOriginal:
                self._may_copy = False
            finally:
                _call.has_copies = False
        return compiled(args, kwargs)
