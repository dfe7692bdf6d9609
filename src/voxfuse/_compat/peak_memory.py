"""Offers Inductor one more order for a graph's kernels. It takes the order whose estimated peak memory is the lowest.

Its own orders start what is cheap first. In a causal decoder that is the short first chunk, and each layer's frame
cache then waits in memory for the next chunk.
"""

from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any
from unittest.mock import patch

from torch._inductor import ir, memory

from voxfuse._compat import faults

_reorder = memory.reorder_for_peak_memory


def _on_demand(nodes: list[Any]) -> list[Any]:
    """Works back from the results, and computes first that input of a kernel which has the longest chain behind it.

    An early value, such as a cache, is therefore not made until the kernel that reads it has all else that it needs.
    """
    depths: dict[Any, int] = {}
    for node in nodes:
        depths[node] = 1 + max((depths[each] for each in node.mpi_node.pred_nodes), default=0)
    ordered: dict[Any, None] = {}
    pending = sorted(nodes, key=depths.__getitem__)
    while pending:
        if missing := [each for each in pending[-1].mpi_node.pred_nodes if each not in ordered]:
            pending += sorted(missing, key=lambda each: (depths[each], each.mpi_node.index))
        else:
            ordered.setdefault(pending.pop())
    return list(ordered)


def _unpacked_at_once(nodes: list[Any]) -> list[Any]:
    """Takes each result out of its operator's list at once. Inductor's estimate overlooks that the list holds all."""
    places: dict[Any, int] = {}
    for place, node in enumerate(nodes):
        unpacks = isinstance(node.node, ir.MultiOutput)
        places[node] = max((places[each] for each in node.mpi_node.pred_nodes), default=place) if unpacks else place
    return sorted(nodes, key=places.__getitem__)


def ordering_on_demand() -> AbstractContextManager[Any]:
    def reorder(*arguments: Any) -> list[Any]:
        methods = [*signature(_reorder).parameters["methods"].default, _on_demand]
        return _unpacked_at_once(_reorder(*arguments, methods=methods))  # type: ignore[misc]

    is_needed = faults.CACHES_MADE_EARLY.is_present
    return patch.object(memory, "reorder_for_peak_memory", reorder) if is_needed else nullcontext()
