"""Works around Inductor's wrong indices for a max pool over a single element."""

import operator

import torch
from torch.fx import Graph

from voxfuse._compat import faults
from voxfuse.graph.match.nodes import Builder, all_ones, aten, replace, shape, value


def fix_pool_indices(graph: Graph) -> None:
    """Over a single element, Inductor's Triton code drops a max pool's padding mask, and its index lies outside."""
    if not faults.POOL_INDEX_OVER_ONE_ELEMENT.is_present:
        return
    for pool in graph.find_nodes(op="call_function", target=aten.max_pool3d_with_indices.default):
        if all_ones(shape(pool.all_input_nodes[0])[-3:]):
            for indices in [user for user in pool.users if user.target is operator.getitem and user.args[1] == 1]:
                sizes, device = list(shape(indices)), value(indices).device
                replace(indices, Builder(indices)(aten.full.default, sizes, 0, dtype=torch.int64, device=device))
