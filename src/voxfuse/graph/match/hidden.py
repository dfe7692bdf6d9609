"""Finds hidden layers, which are wide values that only pointwise convolutions write and read.

MedNeXt's and ConvNeXt's blocks have one. The backward pass recomputes it, and has its gradient beside it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from voxfuse.graph.match.aten_ops import is_reshape, read_constant, read_pointwise, read_reduction
from voxfuse.graph.match.convolution import ConvNode, convolution_of, read_conv_node
from voxfuse.graph.match.materialization import is_copy
from voxfuse.graph.match.nodes import aten, named_arguments, same_shape, shape
from voxfuse.ir.region import Convolution


@dataclass(frozen=True)
class Product:
    """A sum over all positions of a hidden value times each channel of `narrow`, or of the value alone."""

    node: Node
    hidden: Node
    narrow: Node | None = None
    is_hidden_first: bool = True  # If set, the result's first axis runs along the hidden channels.

    @property
    def result(self) -> Node:
        """With `narrow` the node is a weight gradient, which hands its result on through getitem."""
        return next(iter(self.node.users)) if self.narrow else self.node


@dataclass
class HiddenGroup:
    values: set[Node] = field(default_factory=set)
    expansions: list[ConvNode] = field(default_factory=list)
    projections: list[ConvNode] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)


def _is_pointwise(c: Convolution | None) -> bool:
    return c is not None and {*c.kernel, *c.stride, c.groups} == {1} and not any(c.padding) and not c.hidden


def _read_pointwise_conv(node: Node) -> ConvNode | None:
    conv = read_conv_node(node)
    is_plain = conv and _is_pointwise(conv.convolution) and same_shape(shape(node)[2:], shape(conv.input)[2:])
    return conv if is_plain else None


def _total_of_each_channel(user: Node, hidden: Node) -> Node | None:
    """Finds a bias's gradient. That of a 1D or 2D layer may be summed in the layer's own rank."""
    while is_reshape(user) and len(user.users) == 1:
        user = next(iter(user.users))
    if (total := read_reduction(user)) is None or total.kind != "Sum":
        return None
    sizes = shape(total.source)
    return user if same_shape(sizes[:2], shape(hidden)[:2]) and total.axes == (0, *range(2, len(sizes))) else None


def _read_product(user: Node, hidden: Node) -> Product | None:
    if total := _total_of_each_channel(user, hidden):
        return Product(total, hidden)
    if user.target is not aten.convolution_backward.default or not _is_pointwise(convolution := convolution_of(user)):
        return None
    assert convolution
    arguments = named_arguments(user)
    gradient, input = arguments["grad_output"], arguments["input"]
    is_weight_alone = list(arguments["output_mask"]) == [False, True, False] and len(user.users) == 1
    if not (is_weight_alone and hidden in (gradient, input) and same_shape(shape(gradient)[2:], shape(input)[2:])):
        return None
    narrow = input if hidden is gradient else gradient
    return Product(user, hidden, narrow, (hidden is gradient) != convolution.transposed)


def _computes_in_place(node: Node) -> bool:
    return bool(read_pointwise(node)) or is_copy(node)


def _group_around(first: Node, is_ignored: Callable[[Node], bool]) -> HiddenGroup | None:
    """Returns all that is connected with a value by pointwise operators, or None if any of it must be stored."""
    group, pending = HiddenGroup(), [first]
    while pending:
        if (node := pending.pop()) in group.values:
            continue
        group.values.add(node)
        if conv := _read_pointwise_conv(node):
            group.expansions.append(conv)
        elif _computes_in_place(node):
            pending += [other for other in node.all_input_nodes if read_constant(other) is None]
        else:
            return None
        if not same_shape(shape(node), shape(first)):
            return None
        for user in node.users:
            if is_ignored(user):
                continue
            if (conv := _read_pointwise_conv(user)) and conv.input is node:
                group.projections.append(conv)
            elif product := _read_product(user, node):
                group.products.append(product)
            elif _computes_in_place(user):
                pending.append(user)
            else:
                return None
    return group


def _reads_only_outside(group: HiddenGroup) -> bool:
    """Returns whether the kernels' tensors are no hidden values, and exist before the first product needs them all."""
    tensors = [tensor for conv in group.expansions for tensor in conv.node.all_input_nodes]
    tensors += [product.narrow for product in group.products if product.narrow]
    are_early = all(tensor < product.node for tensor in tensors for product in group.products)
    return are_early and group.values.isdisjoint([*tensors, *(conv.weight for conv in group.projections)])


def find_hidden_groups(graph: Graph, is_ignored: Callable[[Node], bool] = lambda _: False) -> Iterator[HiddenGroup]:
    """Yields the groups in the graph's order. The caller may rewrite each before it takes the next."""
    seen = set[Node]()
    for node in list(graph.nodes):
        is_new = node not in seen and node.users and not is_ignored(node)
        if is_new and _read_pointwise_conv(node) and (group := _group_around(node, is_ignored)):
            seen |= group.values
            # A sum by itself is cheaper in an expansion's epilogue.
            has_readers = any(product.narrow for product in group.products) if group.products else group.projections
            if has_readers and _reads_only_outside(group):
                group.expansions.sort(key=lambda conv: conv.node)
                group.products.sort(key=lambda product: product.node)
                yield group
