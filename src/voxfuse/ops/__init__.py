"""The `torch.library` operators, their derivatives, and what a call to one caches."""

from voxfuse.ops.library import (
    IMPLEMENTATIONS,
    attend,
    bias_gradient,
    convert_weight,
    convolve,
    fused_weight_gradient,
    run_region,
    weight_gradient,
)

# Code in Inductor's cache names `voxfuse.ops.IMPLEMENTATIONS`, so that name must stay.
__all__ = [
    "IMPLEMENTATIONS",
    "attend",
    "bias_gradient",
    "convert_weight",
    "convolve",
    "fused_weight_gradient",
    "run_region",
    "weight_gradient",
]
