"""Gives an empty tensor to PyTorch's gradient operators that take their input only for its shape and its layout.

The backward pass would otherwise recompute that input, such as the activation before a pool, and write it to memory.
"""

import torch
from torch.fx import Graph, Node

from voxfuse.graph.match.aliasing import base_of
from voxfuse.graph.match.nodes import Builder, aten, erase_if_dead, packet, value

_INPUT = 1
_IGNORE_THEIR_INPUT = (
    aten.max_pool3d_with_indices_backward,
    aten.adaptive_max_pool2d_backward,
    aten.adaptive_max_pool3d_backward,
    aten._adaptive_avg_pool2d_backward,
    aten._adaptive_avg_pool3d_backward,
    aten.replication_pad1d_backward,
    aten.replication_pad2d_backward,
    aten.replication_pad3d_backward,
)


def skip_unread_inputs(graph: Graph) -> None:
    for call in [node for node in graph.nodes if packet(node) in _IGNORE_THEIR_INPUT]:
        input = call.args[_INPUT]
        assert isinstance(input, Node)
        if base_of(input).op != "placeholder":
            call.update_arg(_INPUT, Builder(call).blank(torch.empty_like(value(input))))
            erase_if_dead(input)
