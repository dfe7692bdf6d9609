"""Mends some of Inductor's choices of which values to write to memory, and in what layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch.fx import Node

from voxfuse._compat import faults
from voxfuse._compat.fx import REALIZE

_SCATTERS = (torch.ops.aten.slice_scatter.default, torch.ops.aten.select_scatter.default)


def _is_in_scatter_chain(node: Node) -> bool:
    """Each assignment to a slice reads the result of the one before it several times."""
    return node.target in _SCATTERS and len(node.users) > 1 and node.all_input_nodes[0].target in _SCATTERS


def _in_order_of_fake(result: Any, node: Node) -> Any:
    if not (ir.is_storage_and_layout(result) and isinstance(result.get_layout(), ir.FlexibleLayout)):
        return result
    strides = [each.node.hint if isinstance(each, torch.SymInt) else each for each in node.meta["val"].stride()]
    return result if None in strides else ir.ExternKernel.require_stride_order(result, ir.get_stride_order(strides))


def _by_index_if_unfixed(view: Any, source: Any) -> Any:
    """A view that goes by strides is wrong once its source gets other ones. One that goes by indices is not."""
    goes_by_strides = view is not source and isinstance(view, ir.ReinterpretView)
    if not (goes_by_strides and isinstance(view.data.get_layout(), ir.FlexibleLayout)):
        return view
    size = list(view.get_size())
    return ir.View(data=source, size=size, reindex=ir.View.dynamic_reshape_indexer(source.get_size(), size))


@contextmanager
def realizing() -> Iterator[None]:
    run_node, create_view = GraphLowering.run_node, ir.View.create

    def create_safe_view(source: Any, size: Any) -> Any:
        view = create_view(source, size)
        return _by_index_if_unfixed(view, source) if faults.VIEW_OF_UNFIXED_LAYOUT.is_present else view

    def run_and_realize(graph: GraphLowering, node: Node) -> Any:
        result: Any = run_node(graph, node)
        if not isinstance(result, ir.TensorBox):
            return result
        if faults.SCATTER_CHAINS_INLINED.is_present and _is_in_scatter_chain(node):
            result.realize()
        if faults.SYMBOLIC_STRIDES_IGNORED.is_present and node.meta.get(REALIZE):
            return _in_order_of_fake(result, node)
        return result

    with (
        patch.object(GraphLowering, "run_node", run_and_realize),
        patch.object(ir.View, "create", staticmethod(create_safe_view)),
    ):
        yield
