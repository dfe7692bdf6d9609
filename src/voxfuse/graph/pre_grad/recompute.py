"""Steers which values the forward pass saves for the backward pass."""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from voxfuse._compat.fx import RECOMPUTE, is_from_backward
from voxfuse.graph.match.aliasing import is_view
from voxfuse.graph.match.comparisons import find_ties
from voxfuse.graph.match.convolution import read_conv_node
from voxfuse.graph.match.data_movement import read_cat, read_padding, read_upsampling
from voxfuse.graph.match.materialization import is_copy

# This lets the partitioner recompute a convolution's input, where that is cheap and saves memory.
PARTITIONING = {"ban_recompute_materialized_backward": False}


def _recompute(node: Node) -> None:
    cat = read_cat(node)
    if cat or read_padding(node) or read_upsampling(node):
        node.meta.setdefault(RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    elif not is_copy(node):
        return
    for earlier in cat[1] if cat else node.all_input_nodes[:1]:
        _recompute(earlier)


def save_pieces_of_inputs(joint_graph: Graph) -> None:
    """Saves a convolution's input for the backward pass as it was before any `cat`, padding or upsampling.

    PyTorch would save their result, which a prologue never needs to materialise.
    """
    for conv in filter(None, map(read_conv_node, joint_graph.nodes)):
        _recompute(conv.input)


def save_compared_values(joint_graph: Graph) -> None:
    """Saves each value in which the backward pass looks for a tie, as the gradient of a maximum does.

    A recomputed value could round differently, and the tie would be lost.
    """
    meetings, compared = find_ties(joint_graph)

    def save(node: Node) -> None:
        if is_from_backward(node) or is_view(node):
            for earlier in compared.intersection(node.all_input_nodes):
                save(earlier)
        elif node.op == "call_function":
            node.meta[RECOMPUTE] = CheckpointPolicy.MUST_SAVE

    for meeting in meetings:
        for operand in compared.intersection(meeting.all_input_nodes):
            save(operand)
