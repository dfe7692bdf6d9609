"""Splits a max pool whose windows overlap into one pool for each axis.

A maximum over a box is a maximum of maxima, and in the order columns, rows, planes the same element wins a tie.
Inductor runs a large window as a reduction, which takes several times as long as these short passes. Their gradients
are cheap to gather too, since few windows cover a position along one axis.
"""

from math import prod
from typing import Any

import torch
from torch.fx import Graph
from torch.nn import functional

from voxfuse.graph.match.nodes import example
from voxfuse.ir.region import Triple, triple

_LARGEST_POINTWISE_WINDOW = 25  # This is Inductor's limit.
_PARAMETERS = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
_DEFAULTS = {"padding": 0, "dilation": 1, "ceil_mode": False}
_IDLE_AXIS = (1, 1, 0, 1)  # This window, stride, padding and dilation leave an axis as it is.


def _constants(argument: Any) -> Triple | None:
    values = argument if isinstance(argument, (tuple, list)) else [argument]
    return triple(values) if all(type(each) is int for each in values) else None


def split_overlapping_pools(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target in (functional.max_pool3d, torch.max_pool3d)]:
        arguments: dict[str, Any] = _DEFAULTS | dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        input, window, stride, padding, dilation, ceil_mode, return_indices = map(arguments.get, _PARAMETERS)
        geometry = [found for each in (window, stride or window, padding, dilation) if (found := _constants(each))]
        if return_indices or len(geometry) < len(_IDLE_AXIS):
            continue
        settings = list(zip(*geometry, strict=True))
        overlaps = sum(length > step for length, step, _, _ in settings)
        if overlaps < 2 or not (example(node).requires_grad or prod(geometry[0]) > _LARGEST_POINTWISE_WINDOW):
            continue
        axes = [axis for axis in (2, 1, 0) if settings[axis] != _IDLE_AXIS]
        for axis in axes:
            alone = zip(*(settings[axis] if other == axis else _IDLE_AXIS for other in range(3)), strict=True)
            call = input, *map(list, alone), ceil_mode
            if axis == axes[-1]:
                node.target, node.args, node.kwargs = torch.max_pool3d, call, {}
            else:
                with graph.inserting_before(node):
                    input = graph.call_function(torch.max_pool3d, call)
