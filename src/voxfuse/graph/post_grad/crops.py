"""Lets a convolution read a crop as a view. The gradient of a padding is a crop, which PyTorch writes as a copy."""

from torch.fx import Graph

from voxfuse.graph.match.convolution import CONVOLUTIONS
from voxfuse.graph.match.nodes import Builder, aten, erase_if_dead, named_arguments, shape


def read_crops_in_place(graph: Graph) -> None:
    for crop in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        view, amounts = (named_arguments(crop)[name] for name in ("self", "pad"))
        # Other users keep the copy, whose strides they may rely on. Inductor computes it inside most of them.
        readers = [user for user in crop.users if user.target in CONVOLUTIONS]
        if not (readers and len(shape(crop)) == 5 and all(type(amount) is int and amount <= 0 for amount in amounts)):
            continue
        build = Builder(crop)
        for axis, before, after in zip(range(4, -1, -1), amounts[::2], amounts[1::2], strict=False):
            view = build(aten.slice.Tensor, view, axis, -before, shape(view)[axis] + after) if before or after else view
        for reader in readers:
            reader.replace_input_with(crop, view)
        erase_if_dead(crop)
