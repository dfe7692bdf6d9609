"""Finds which tensor a graph's result aliases. The caller can observe that, through strides or an in-place write."""

import operator

from torch.fx import Graph, Node

from voxfuse.graph.match.aten_ops import is_cast, is_reshape
from voxfuse.graph.match.nodes import is_tensor, refresh, value


def is_view(node: Node) -> bool:
    """Returns whether the node is a tensor that shares the storage of its first input."""
    return bool(getattr(node.target, "is_view", False)) and is_tensor(node)


def base_of(node: Node) -> Node:
    """Returns the node whose storage this one may share. That includes copies, since Inductor drops needless ones."""
    is_copy = is_reshape(node) or (is_cast(node) and value(node).dtype == value(node.all_input_nodes[0]).dtype)
    return base_of(node.all_input_nodes[0]) if is_copy or is_view(node) else node


def refresh_views(graph: Graph) -> None:
    """Makes the fake value of each view share the storage of its base again, after a pass has replaced that base.

    PyTorch goes by these storages when it drops a copy, and when it lets the backward pass overwrite a saved tensor.
    With a stale one, that tensor may also be a result which the caller holds.
    """
    refreshed = set[Node]()
    for node in graph.nodes:
        if node.target is operator.getitem:
            is_stale = node.args[0] in refreshed
        elif getattr(node.target, "is_view", False) and is_tensor(node.args[0]):
            views, base = value(node) if is_tensor(node) else value(node)[0], value(node.args[0])
            is_stale = views.untyped_storage() is not base.untyped_storage()
        else:
            continue
        if is_stale:
            source = value(node.args[0])
            refresh(node, (source if is_tensor(node.args[0]) else source[0]).fake_mode)
            refreshed.add(node)
