"""Finds which tensor a graph's result aliases. The caller can observe that, through strides or an in-place write."""

from torch.fx import Node

from voxfuse.graph.match.aten_ops import is_cast, is_reshape
from voxfuse.graph.match.nodes import is_tensor, value


def is_view(node: Node) -> bool:
    """Returns whether the node is a tensor that shares the storage of its first input."""
    return bool(getattr(node.target, "is_view", False)) and is_tensor(node)


def base_of(node: Node) -> Node:
    """Returns the node whose storage this one may share. That includes copies, since Inductor drops needless ones."""
    is_copy = is_reshape(node) or (is_cast(node) and value(node).dtype == value(node.all_input_nodes[0]).dtype)
    return base_of(node.all_input_nodes[0]) if is_copy or is_view(node) else node
