"""Finds the convolutions that PyTorch would refuse. Tracing misses them, since fake tensors check few arguments."""

import torch
from torch import Tensor
from torch.fx import Graph, map_arg

from voxfuse._compat.eager import on_real_tensors
from voxfuse.graph.match.nodes import aten, hint, named_arguments, value
from voxfuse.ops.arguments import read_call

_PER_AXIS = ("stride", "padding", "dilation", "output_padding")


class RefusedByPyTorch(Exception):
    """Ends a compilation, and carries the error that PyTorch raises for the graph."""

    def __init__(self, error: Exception) -> None:
        self.error = error.with_traceback(None)


def _stand_in(fake: Tensor) -> Tensor:
    """Returns a real tensor of this shape that takes one element of memory, since its values do not matter."""
    return torch.empty((), dtype=fake.dtype, device=fake.device).expand([hint(size) for size in fake.shape])


def check_convolutions(graph: Graph) -> None:
    """Asks PyTorch itself about each call that looks wrong, so that the error has its type and its message."""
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
        with on_real_tensors(), torch.autocast(kinds[0][1].type, enabled=False):
            tensors = {"bias": None} | {name: _stand_in(fake) for name, fake in fakes.items()}
            try:
                aten.convolution.default(**tensors, **per_axis, transposed=transposed, groups=groups)
            except (RuntimeError, TypeError, ValueError) as error:
                raise RefusedByPyTorch(error) from error
