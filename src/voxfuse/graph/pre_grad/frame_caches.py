"""These passes handle the frame caches of causal video models, which decode a few frames in each call.

Each layer keeps its last input frames in a list. The next call joins them to its own, and pads by what is missing.
"""

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from voxfuse._compat import dynamo
from voxfuse._compat.fx import PAD_FUNCTIONS
from voxfuse.graph.match.nodes import aten, example, hint
from voxfuse.graph.pre_grad.padding import pad_amounts

_MOST_CACHED_FRAMES = 4
_JOINS = (torch.cat, torch.concat)
_KEEPS_AXES = ("to", "unsqueeze", "clone", "detach", operator.getitem)


def fix_cache_lengths(graph: Graph) -> None:
    """Fixes a small size that Dynamo freed, if a padding depends on it. A prologue needs to know its padding.

    A cache grows from one frame to two, which Dynamo takes for a sign that it may have any length.
    """
    pads = [node for node in graph.nodes if node.target in PAD_FUNCTIONS]
    symbols = {symbol for node in pads for amount in pad_amounts(node) for symbol in free_symbols(amount)}
    for size in map(example, graph.find_nodes(op="placeholder")):
        if isinstance(size, torch.SymInt) and size.node.expr in symbols and hint(size) <= _MOST_CACHED_FRAMES:
            int(size)  # Asking for the number makes Dynamo check it on later calls.


def _users(node: Node) -> list[Node]:
    """Returns the users that need more of a tensor than its size. Comparing it with a string leaves a dead node."""
    needed = [user for user in node.users if user.users or user.op == "output"]
    return [user for user in needed if user.target not in ("size", aten.sym_size.int)]


def _is_only_joined(node: Node) -> bool:
    """Returns whether the graph does nothing with a tensor that depends on its strides, or shows them."""
    return all(user.target in _JOINS or (user.target in _KEEPS_AXES and _is_only_joined(user)) for user in _users(node))


def keep_caches_channels_last(graph: Graph) -> None:
    """Stores the frames of a cache channels-last.

    In PyTorch's strides, each cached frame would be transposed when it is stored, and again when it is read.
    A list counts as a cache only if the graph reads volumes from it, only joins them to others, and stores new copies.
    """
    if not dynamo.is_whole_trace(graph):
        return
    output, changed = graph.output_node(), dynamo.changed_objects()
    for cache in changed:
        frames = [node for node in cache.read if isinstance(example(node), torch.Tensor) and node.users]
        if not (frames and all(example(node).dim() == 5 and _is_only_joined(node) for node in frames)):
            continue
        elsewhere = dynamo.nodes_left_to_python().union(*(other.stored for other in changed if other is not cache))
        for node in [node for node in output.all_input_nodes if node in cache.stored and node not in elsewhere]:
            is_copy = node.target in (*_JOINS, "clone") and _users(node) == [output]
            if is_copy and example(node).dim() == 5 and not example(node).requires_grad:
                with graph.inserting_before(output):
                    copy = graph.call_function(aten.clone.default, (node,), {"memory_format": torch.channels_last_3d})
                copy.meta["example_value"] = example(node)
                output.replace_input_with(node, copy)
