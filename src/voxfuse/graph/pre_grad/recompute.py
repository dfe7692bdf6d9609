"""Steers which values the forward pass saves for the backward pass."""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from voxfuse.graph.match.convolution import read_conv_node
from voxfuse.graph.match.data_movement import read_cat, read_padding, read_upsampling
from voxfuse.graph.match.materialization import is_copy

# A convolution's input is recomputed, where that is cheap and saves memory.
PARTITIONING = {"ban_recompute_materialized_backward": False}


def _recompute(node: Node) -> None:
    cat = read_cat(node)
    if cat or read_padding(node) or read_upsampling(node):
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    elif not is_copy(node):
        return
    for earlier in cat[1] if cat else node.all_input_nodes[:1]:
        _recompute(earlier)


def save_pieces_of_inputs(joint_graph: Graph) -> None:
    """PyTorch would save a convolution's input after any `cat` or padding, which a prologue need never write."""
    for conv in filter(None, map(read_conv_node, joint_graph.nodes)):
        _recompute(conv.input)
