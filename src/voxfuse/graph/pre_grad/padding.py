"""Removes a padding by zero, with which U-Nets prepare for odd sizes. Its gradient would be a pass of its own."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from voxfuse._compat.fx import PAD_FUNCTIONS
from voxfuse.graph.match.nodes import aten, example, same


def pad_amounts(node: Node) -> Any:
    """Returns the amounts of a call to `pad` in Dynamo's graph. They may be symbolic."""
    return map_arg(node.kwargs.get("pad") or node.args[1], example)


def drop_empty_padding(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target in PAD_FUNCTIONS and node.args]:
        amounts, padded = pad_amounts(node), example(node)
        # Autocast may widen the result, and then the padding has work to do.
        if all(same(amount, 0) for amount in amounts) and padded.dtype == example(node.args[0]).dtype:
            layout = torch.contiguous_format if padded.is_contiguous() else torch.preserve_format
            node.target, node.args, node.kwargs = aten.clone.default, node.args[:1], {"memory_format": layout}
