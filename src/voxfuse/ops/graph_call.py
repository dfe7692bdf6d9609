"""Wraps the code of each compiled graph. Inductor's cache holds the line that calls `wrap`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from voxfuse._compat.eager import backward_retains_graph
from voxfuse.ops import watching
from voxfuse.ops.dispatch import ModelCalls
from voxfuse.runtime.launch import elements_spanned

Call = Callable[[list[Any]], Sequence[Any]]


def _copy(tensor: Tensor) -> Tensor:
    """Unlike `clone`, this keeps any gaps between the elements, which the code expects."""
    return tensor.as_strided((elements_spanned(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def wrap(call: Call, outcomes: Sequence[watching.Outcome], overwritten: Sequence[int]) -> Call:
    """`overwritten` lists the saved tensors whose memory a backward pass uses again, unless its graph is retained."""

    def wrapped(inputs: list[Any]) -> Sequence[Any]:
        ModelCalls.count += 1
        if watching.watches:
            watching.count(*outcomes)
        if overwritten and backward_retains_graph():
            for index in overwritten:
                inputs[index] = _copy(inputs[index]) if isinstance(inputs[index], Tensor) else inputs[index]
        return call(inputs)

    return wrapped
