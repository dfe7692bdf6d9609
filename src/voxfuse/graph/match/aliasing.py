"""Finds which tensor a graph's result aliases. The caller can observe that, through strides or an in-place write."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from voxfuse._compat.eager import tree_leaves
from voxfuse.graph.match.aten_ops import is_cast, is_reshape
from voxfuse.graph.match.nodes import aten, can_refresh, is_tensor, refresh, value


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
    for node in graph.nodes:
        if not (getattr(node.target, "is_view", False) and can_refresh(node)):
            continue
        view, base = tree_leaves(value(node))[:1], value(node.args[0])
        if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in (*view, base)):
            continue
        if any(each.untyped_storage() is not base.untyped_storage() for each in view):
            # The new base may have strides that allow no view. Inductor makes the same change later.
            node.target = aten.reshape.default if node.target is aten.view.default else node.target
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                refresh(each, base.fake_mode)
