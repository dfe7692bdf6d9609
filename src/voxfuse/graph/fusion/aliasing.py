"""Keeps a graph's results from aliasing each other where they do not in PyTorch.

A region writes equal values only once, so two results that had their own storage could end up sharing one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse.graph.match.aliasing import base_of, refresh_views
from voxfuse.graph.match.nodes import Builder, aten, is_tensor, results_of, value


def _is_written_by_a_region(node: Node) -> bool:
    return any(source.target is ops.run_region for source in node.all_input_nodes)


@contextmanager
def outputs_kept_apart(graph: Graph) -> Iterator[None]:
    refresh_views(graph)  # An earlier pass may have replaced the base of a returned view.
    storages = [value(result).untyped_storage() if is_tensor(result) else None for result in results_of(graph)]
    yield
    output, results, owners = graph.output_node(), results_of(graph), dict[Node, Any]()
    copies = dict[tuple[Node, Any], Node]()
    for index, (result, storage) in enumerate(zip(results_of(graph), storages, strict=True)):
        if storage is None or not _is_written_by_a_region(base := base_of(result)):
            continue
        if owners.setdefault(base, storage) is not storage:
            if (result, storage) not in copies:
                # Unlike a clone, a product is never dropped.
                copies[result, storage] = Builder(result, output)(aten.mul.Tensor, result, 1)
            results[index] = copies[result, storage]
    output.args = (tuple(results),)
