"""Tells whether the arguments of a convolution are ones that PyTorch accepts, and reads them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from voxfuse.ir.region import Convolution, Triple, lifted, triple

FUNCTIONS = (
    torch.conv1d,
    torch.conv2d,
    torch.conv3d,
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
)

MATRIX_PRODUCT = "its filter covers the whole input, which makes it a matrix product"

# This is one number for all axes, a number for each, or a word such as "same".
PerAxis = Sequence[int] | str


def _is_valid(values: PerAxis, rank: int, least: int) -> bool:
    return not isinstance(values, str) and len(values) in (1, rank) and min(values) >= least


def suits_matrix_product(convolution: Convolution, dtype: torch.dtype, allow_tf32: bool) -> bool:
    """Returns whether cuBLAS should take this convolution if its input is as large as its filter.

    Matrix products have their own switch for TF32, so they may not stand in for a convolution that must avoid it.
    """
    c = convolution
    is_plain = not c.transposed and c.groups == 1 and not any(c.padding) and max(c.kernel) > max(c.dilation) == 1
    return is_plain and (allow_tf32 or dtype != torch.float32)


def read_call(
    shapes: Sequence[Sequence[int]],
    kinds: Sequence[tuple[torch.dtype, torch.device]],
    rank: int,
    transposed: bool,
    groups: int,
    *per_axis: Any,
) -> tuple[Convolution, Triple] | None:
    """Returns the convolution and its output size, or None if PyTorch refuses the call or it has nothing to multiply.

    `shapes` and `kinds` describe the input, the weight and any bias. `per_axis` holds the stride, the padding, the
    dilation and the output padding.
    """
    (shape, weight_shape, *bias_shapes), (stride, padding, dilation, output_padding) = shapes, per_axis
    same = padding == "same" and not transposed
    padding = (0,) if same or (padding == "valid" and not transposed) else padding
    if not all(map(_is_valid, (stride, padding, dilation, output_padding), [rank] * 4, (1, 0, 1, 0))) or groups <= 0:
        return None
    if len(shape) - rank not in (1, 2) or len(weight_shape) != rank + 2 or weight_shape[0] % groups:
        return None
    c = Convolution.of_weight(weight_shape, stride, padding, dilation, transposed, groups)
    if same:
        c = replace(c, padding=triple([(taps - 1) * gap // 2 for taps, gap in zip(c.kernel, c.dilation, strict=True)]))
    if any(kind != kinds[0] for kind in kinds) or any(tuple(n) != (c.out_channels,) for n in bias_shapes):
        return None
    input_size, extra = lifted(shape[-rank:], rank, 1), lifted(output_padding, rank, 0)
    size = input_size if same else triple([n + more for n, more in zip(c.output_size(input_size), extra, strict=True)])
    fits = all(more < max(limits) for more, *limits in zip(extra, c.stride, c.dilation, strict=True))
    is_positive = all(n > 0 for n in (*shape[-rank - 1 :], *weight_shape, *size))
    is_valid = fits and is_positive and shape[-rank - 1] == c.in_channels and not (same and max(c.stride) > 1)
    return (c, size) if is_valid else None
