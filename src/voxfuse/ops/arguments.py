"""Tells whether the arguments of a convolution are ones that PyTorch accepts, and reads them."""

from collections.abc import Sequence

import torch

from voxfuse.ir.region import Convolution, Triple, triple

# One number for all axes, a number for each, or a word such as "same".
PerAxis = Sequence[int] | str


def _axes(values: PerAxis, least: int) -> Triple | None:
    return None if isinstance(values, str) or len(values) not in (1, 3) or min(values) < least else triple(values)


def read_call(
    shapes: Sequence[Sequence[int]],
    kinds: Sequence[tuple[torch.dtype, torch.device]],
    transposed: bool,
    groups: int,
    *per_axis: PerAxis,
) -> tuple[Convolution, Triple] | None:
    """Returns the convolution and its output size, or None if PyTorch refuses the call or it has nothing to multiply.

    `shapes` and `kinds` describe the input, the weight and any bias. `per_axis` holds the stride, the padding, the
    dilation and the output padding.
    """
    (shape, weight_shape, *bias_shapes), (strides, pads, dilations, output_pads) = shapes, per_axis
    same = pads == "same" and not transposed
    pads = (0,) if same or (pads == "valid" and not transposed) else pads
    stride, dilation = _axes(strides, least=1), _axes(dilations, least=1)
    padding, output_padding = _axes(pads, least=0), _axes(output_pads, least=0)
    if not (stride and padding and dilation and output_padding and groups > 0):
        return None
    if len(shape) not in (4, 5) or len(weight_shape) != 5 or weight_shape[0] % groups or (same and stride != (1, 1, 1)):
        return None
    if same:
        padding = triple([(taps - 1) * gap // 2 for taps, gap in zip(weight_shape[2:], dilation, strict=True)])
    convolution = Convolution.of_weight(weight_shape, stride, padding, dilation, transposed, groups)
    if any(kind != kinds[0] for kind in kinds) or any(tuple(n) != (convolution.out_channels,) for n in bias_shapes):
        return None
    sizes = zip(convolution.output_size(shape[-3:]), output_padding, strict=True)
    size = triple(shape[-3:] if same else [n + extra for n, extra in sizes])
    fits = all(extra < max(limits) for extra, *limits in zip(output_padding, stride, dilation, strict=True))
    positive = all(n > 0 for n in (*shape[-4:], *weight_shape, *size))
    return (convolution, size) if fits and positive and shape[-4] == convolution.in_channels else None
