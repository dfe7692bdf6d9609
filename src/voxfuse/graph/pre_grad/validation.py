"""Finds the convolutions that PyTorch would refuse. Tracing misses them, since fake tensors check few arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from voxfuse._compat.eager import on_real_tensors, tree_map_only
from voxfuse.graph.match.nodes import aten, example, hint, named_arguments, value
from voxfuse.ops.arguments import FUNCTIONS, read_call

_PER_AXIS = ("stride", "padding", "dilation", "output_padding")


class RefusedByPyTorch(Exception):
    """Ends a compilation, and carries the error that PyTorch raises for the graph."""

    def __init__(self, error: Exception) -> None:
        self.error = error.with_traceback(None)


def _stand_in(fake: Tensor) -> Tensor:
    """Returns a real tensor of this shape that takes one element of memory, since its values do not matter."""
    return torch.empty((), dtype=fake.dtype, device=fake.device).expand([hint(size) for size in fake.shape])


def _ask_pytorch(function: Any, args: Any, kwargs: Any) -> None:
    """Makes the call itself, so that the error has PyTorch's type and its message."""
    with on_real_tensors():
        args, kwargs = tree_map_only(torch.SymInt, hint, tree_map_only(Tensor, _stand_in, (args, kwargs)))
        try:
            function(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            raise RefusedByPyTorch(error) from error


def check_devices(graph: Graph) -> None:
    """Raises PyTorch's error for a convolution whose tensors are on different devices.

    This pass comes first, since autograd fails an assertion of its own when it traces such a call.
    """
    for node in graph.nodes:
        if node.target in FUNCTIONS:
            args, kwargs = tree_map_only(Node, example, (tuple(node.args), dict(node.kwargs)))
            if len({each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}) > 1:
                _ask_pytorch(node.target, args, kwargs)


def check_convolutions(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        arguments = map_arg(named_arguments(node), value)
        fakes = {name: fake for name in ("input", "weight", "bias") if (fake := arguments[name]) is not None}
        per_axis = {name: [hint(n) for n in arguments[name]] for name in _PER_AXIS}
        shapes = [[hint(size) for size in fake.shape] for fake in fakes.values()]
        kinds = [(fake.dtype, fake.device) for fake in fakes.values()]
        transposed, groups = arguments["transposed"], hint(arguments["groups"])
        if not 1 <= (rank := len(shapes[1]) - 2) <= 3 or read_call(
            shapes, kinds, rank, transposed, groups, *per_axis.values()
        ):
            continue
        with torch.autocast(kinds[0][1].type, enabled=False):
            _ask_pytorch(aten.convolution.default, (), arguments)
