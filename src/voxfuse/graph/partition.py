"""Steers which values the forward pass saves for the backward pass."""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from voxfuse.graph.anchors import read_anchor
from voxfuse.graph.memory import is_copy
from voxfuse.graph.movement import read_cat, read_padding, read_upsampling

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
    for anchor in filter(None, map(read_anchor, joint_graph.nodes)):
        _recompute(anchor.input)
