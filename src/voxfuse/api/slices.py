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
    may_have = tensor.layout == torch.strided and tensor.dim() > 3 and not tensor.requires_grad
    return may_have and elements_spanned(tensor) > tensor.numel()


class Slices:
    """Watches the arguments of one module. Those of the first size pass as they are, since their graphs are fixed."""

    def __init__(self) -> None:
        self._first_shapes: dict[int, torch.Size] = {}
        self._may_copy = True

    def _needs_copy(self, position: int, argument: Any) -> bool:
        if type(argument) is not Tensor or argument.is_nested:
            return False
        shape = argument.shape
        is_later_size = self._first_shapes.setdefault(position, shape) != shape
        return is_later_size and self._may_copy and not torch.is_grad_enabled() and _has_gaps(argument)

    def call(self, compiled: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        dense = args
        for position, argument in enumerate(args):
            if self._needs_copy(position, argument):
                dense = (*dense[:position], argument.clone(), *dense[position + 1 :])
        if dense is not args:
            _call.has_copies = True
            try:
                return compiled(module, dense, kwargs)
            except NeedsOriginal:
                self._may_copy = False
            finally:
                _call.has_copies = False
        return compiled(module, args, kwargs)
