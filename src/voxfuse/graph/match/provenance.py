"""Tracks which values of a graph still have one element for each output position of a convolution."""

from collections.abc import Collection

from torch.fx import Node

from voxfuse.config import CompileSettings
from voxfuse.graph.match.aten_ops import CHANNELS, ROW, read_constant, read_pointwise, read_pool, read_reduction
from voxfuse.graph.match.convolution import ConvNode, read_conv_node, unsupported_reason
from voxfuse.graph.match.nodes import is_tensor, is_volume, same, same_shape, shape

_LONGEST_ROW = 96  # Any filter has a kernel that spans this many columns, on any GPU.


def lies_on(node: Node, conv: ConvNode) -> bool:
    """Returns whether a value has the convolution's shape, with all its channels or with one."""
    ours, theirs = shape(node), shape(conv.node)
    positions = len(ours) == 5 and same_shape(ours[:1] + ours[2:], theirs[:1] + theirs[2:])
    return positions and (same(ours[1], theirs[1]) or same(ours[1], 1))


def reduces_channels(node: Node) -> bool:
    reduction = read_reduction(node)
    if reduction is None or reduction.kind == "Variance" or reduction.axes != CHANNELS:
        return False
    return not same(shape(reduction.source)[1], 1)


def has_short_rows(node: Node) -> bool:
    """The length must be fixed, since a kernel that holds whole rows takes no longer ones."""
    return len(shape(node)) == 5 and type(length := shape(node)[4]) is int and 1 < length <= _LONGEST_ROW


def _is_spread_over_row(node: Node) -> bool:
    return any(not same(shape(user)[-1], 1) or _is_spread_over_row(user) for user in node.users if read_pointwise(user))


def normalises_row(node: Node) -> bool:
    """Returns whether this reduces short rows and is applied to them again, as in a LayerNorm or a softmax."""
    reduction = read_reduction(node)
    if reduction is None or reduction.kind == "Variance" or reduction.axes != ROW:
        return False
    return has_short_rows(reduction.source) and len(shape(node)) == 5 and _is_spread_over_row(node)


def follows_by_position(node: Node, values: Collection[Node]) -> bool:
    """Returns whether the node computes each position from that position alone, in some of these values.

    Its other operands must be constant over a volume, and may not make it larger than the values are.
    """
    sources = [other for other in node.all_input_nodes if other in values]
    if not sources or not (read_pointwise(node) or reduces_channels(node)) or len(shape(node)) != 5:
        return False
    if any(is_volume(other) and other not in values and read_constant(other) is None for other in node.all_input_nodes):
        return False
    return reduces_channels(node) or any(same_shape(shape(source), shape(node)) for source in sources)


class Provenance:
    """Maps each value to the convolution that it derives from. Call `learn` on the nodes in the graph's order."""

    def __init__(self, settings: CompileSettings) -> None:
        self.settings = settings
        self.convs: dict[Node, ConvNode] = {}  # This holds the nearest convolution before each value.
        self.late: set[Node] = set()  # These values need a statistic of their own convolution's output.
        self.pooled: set[Node] = set()  # These are the pools of such values, and what follows them by position.
        self._bits: dict[Node, int] = {}  # Each convolution has one bit in the masks of `_ancestry`.
        self._ancestry: dict[Node, int] = {}

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node in self.convs

    def may_fuse(self, node: Node) -> bool:
        """Returns whether an epilogue may hold this value, before a pool or after one."""
        return node in self.convs or node in self.pooled

    def depends_on(self, node: Node, conv: ConvNode) -> bool:
        return bool(self._ancestry.get(node, 0) & self._bits[conv.node])

    def learn(self, node: Node) -> None:
        inputs, ancestry = node.all_input_nodes, 0
        for earlier in inputs:
            ancestry |= self._ancestry.get(earlier, 0)
        conv = read_conv_node(node)
        if conv and not unsupported_reason(conv.convolution, conv.input, conv.weight, self.settings):
            self.convs[node], self._bits[node] = conv, 1 << len(self._bits)
        self._ancestry[node] = ancestry | self._bits.get(node, 0)

        if ((pool := read_pool(node)) and pool.source in self) or follows_by_position(node, self.pooled):
            self.pooled.add(node)
        sources = [self.convs[earlier] for earlier in inputs if earlier in self]
        if sources and is_tensor(node) and (read_pointwise(node) or reduces_channels(node)):
            conv = max(sources, key=lambda source: self._bits[source.node])
            if lies_on(node, conv):
                self.convs[node] = conv
                descendants = [other for other in inputs if self.depends_on(other, conv)]
                if any(other in self.late or other not in self for other in descendants):
                    self.late.add(node)
