"""The faults of PyTorch that voxfuse works around, each with the releases that have it.

A workaround acts only while its fault `is_present`. tests/test_compat.py provokes each fault with the workaround off,
and fails if the range here is wrong for the installed release.
"""

import warnings
from dataclasses import dataclass
from functools import cache

import torch

Release = tuple[int, ...]
RELEASE: Release = tuple(int(part) for part in torch.__version__.split(".")[:2])
NEWEST_TESTED: Release = (2, 14)


@dataclass
class Fault:
    """The range runs from `since` up to `fixed_in`, which is the first tested release without the fault."""

    since: Release = (2, 11)
    fixed_in: Release | None = None

    def __post_init__(self) -> None:
        self.is_present = self.since <= RELEASE and (self.fixed_in is None or self.fixed_in > RELEASE)


# ---- Dynamo ----

# It gives up a whole loop at `tensor == "text"`, with which the frame caches of video decoders mark their state.
TENSOR_COMPARED_WITH_STRING = Fault(fixed_in=(2, 13))
# It misses a change to a parameter's dtype, layout or `requires_grad`, and goes on with the old graph.
UNGUARDED_PARAMETERS = Fault(fixed_in=(2, 13))
# It misses a hook that is added after the first call.
UNGUARDED_HOOKS = Fault()
# It imports the module of an inlined function by name, though code from `runpy` or `exec` has no such module.
GLOBALS_IMPORTED_BY_NAME = Fault(fixed_in=(2, 14))
# It breaks the graph at `torch.jit.isinstance`.
JIT_ISINSTANCE = Fault()
# It takes a NumPy truth value for a tensor, and so breaks the graph at a branch on one.
BRANCH_ON_NUMPY_BOOL = Fault()
# It raises at arithmetic on NumPy arrays when it traces through a TorchFunctionMode, such as the eager tier.
NUMPY_UNDER_A_MODE = Fault()
# It unrolls a loop of any length. Thousands of passes take minutes, and then exhaust Inductor's recursion limit.
LONG_LOOPS_UNROLLED = Fault()

# ---- AOTAutograd and Inductor ----

# Once a backward pass is compiled to overwrite its saved tensors, `retain_graph=True` raises.
RETAINED_GRAPH_REFUSED = Fault()
# Once a copy is dropped, a result may be a view of a saved tensor, and the backward pass still overwrites that.
RESULT_OVERWRITTEN = Fault()
# The backward graph builds in the strides that channels-last saved tensors have at the traced sizes.
SAVED_STRIDES_FIXED = Fault()
# Comparing two symbolic strides also tries their remainder, which can crash.
STRIDE_REMAINDER = Fault(since=(2, 13), fixed_in=(2, 14))
# A value that must be stored with the strides of its fake value gets any order of axes, once those are symbolic.
SYMBOLIC_STRIDES_IGNORED = Fault()
# It reshapes a buffer by its strides before those are fixed, and so reads other elements once they change.
VIEW_OF_UNFIXED_LAYOUT = Fault()
# It inlines a run of assignments to slices, such as builds the mask of shifted windows, in exponential time.
SCATTER_CHAINS_INLINED = Fault()
# It raises where the clamped index of a replicate padding is inlined into a `cat` along the same axis.
PADDING_INSIDE_CAT = Fault()
# Triton kernels assume that a parameter keeps the alignment that it had when they were compiled.
PARAMETERS_ASSUMED_ALIGNED = Fault()
# Triton kernels compute every address in 64 bits, once a size is free.
SIZES_IN_64_BITS = Fault()
# It fuses a value into one part of a foreach kernel while another part reads it, and the parts run in any order.
FOREACH_FUSION_RACES = Fault()
# Its search for coalesced accesses raises where two parts of a kernel write one symbolic size in different ways.
COALESCING_OF_FREE_SIZES = Fault(fixed_in=(2, 13))
# Triton code drops the mask of a load that it fuses with the store, so a max pool's index may lie in the padding.
MASK_DROPPED = Fault()
# It drops a rounding to 16 bits that is widened again, so the value that could be stored narrow is stored wide.
ROUNDINGS_DROPPED = Fault(fixed_in=(2, 13))
# It runs a causal model's short first chunk through all layers at once, and keeps a cache for each until the next.
CACHES_MADE_EARLY = Fault()


@cache
def warn_if_untested() -> None:
    if RELEASE > NEWEST_TESTED:
        warnings.warn(
            f"voxfuse is tested up to PyTorch {'.'.join(map(str, NEWEST_TESTED))}, and this is {torch.__version__}. "
            "It relies on parts of PyTorch that change between releases, so compare a result with the plain model's.",
            stacklevel=3,
        )
