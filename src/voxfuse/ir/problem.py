"""A problem is what the planner is given. A schedule is what it returns beside the kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod

from voxfuse.ir.layout import Layout
from voxfuse.ir.region import Convolution, Region, Triple


def _tf32_parts(convolution: Convolution, input: Layout, allow_tf32: bool) -> int:
    """Returns how many parts each operand is split into: two under 3xTF32, which gives float32 accuracy, or else one.

    PyTorch computes a filter with one input channel in a group in full float32 even where TF32 is allowed, and code
    such as a local variance relies on that. The dgrad of such a filter has one output channel, so that counts too.
    """
    is_single_channel = min(convolution.group_inputs, convolution.group_outputs) == 1
    return 2 if input.dtype == "float32" and (is_single_channel or not allow_tf32) else 1


def _index_type(layouts: Iterable[Layout]) -> str:
    return "int32" if all(tensor.span < 2**31 for layout in layouts for tensor in layout.tensors) else "int64"


@dataclass(frozen=True)
class RegionProblem:
    """A region, with the layouts of the tensors that it runs on."""

    region: Region
    input: Layout
    operands: tuple[Layout, ...]
    full_size: Triple  # This is the size of the convolution's whole output.
    allow_tf32: bool
    has_free_batch: bool = False  # If set, the program must also run on any other number of samples.

    @property
    def convolution(self) -> Convolution:
        return self.region.convolution

    @property
    def tf32_parts(self) -> int:
        return _tf32_parts(self.convolution, self.input, self.allow_tf32)

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @property
    def operands_after_pools(self) -> list[Layout]:
        return [self.operands[index] for output in self.region.outputs for index in output.operand_numbers]

    @cached_property
    def size(self) -> Triple:
        """The part of the convolution's output that the kernel computes, which is what some output needs."""
        return self.region.used_size(self.full_size)

    @cached_property
    def outputs(self) -> tuple[Layout, ...]:
        return tuple(Layout.dense(o.shape(self.samples, self.full_size), o.order, o.dtype) for o in self.region.outputs)

    @cached_property
    def index(self) -> str:
        """The integer type that holds the offset of any element."""
        return _index_type((self.input, *self.operands, *self.outputs))

    @cached_property
    def bytes(self) -> int:
        """The bytes that touching every tensor once moves."""
        weights = prod(self.region.convolution.weight_shape) * self.input.element_bytes
        return weights + sum(layout.bytes for layout in (self.input, *self.operands, *self.outputs))

    @cached_property
    def varies_by_channel(self) -> tuple[bool, ...]:
        """For each expression, whether its value differs from channel to channel."""
        per_channel: list[bool] = []
        operands = iter(self.operands)
        for expr in self.region.exprs:
            if expr.operation == "operand":
                per_channel.append(next(operands).shape[1] > 1)
            else:
                inherits = expr.operation != "channels" and any(per_channel[i] for i in expr.inputs)
                per_channel.append(inherits or expr.operation == "convolution")
        return tuple(per_channel)


@dataclass(frozen=True)
class WgradProblem:
    """The weight gradient of a convolution that is not transposed, with the layouts of the two tensors it reads."""

    convolution: Convolution
    input: Layout
    gradient: Layout
    allow_tf32: bool

    @property
    def tf32_parts(self) -> int:
        return _tf32_parts(self.convolution, self.input, self.allow_tf32)

    @staticmethod
    def of(convolution: Convolution, input: Layout, gradient: Layout, allow_tf32: bool) -> "WgradProblem":
        """Takes any convolution. A transposed one has the wgrad of its adjoint, whose input is its output."""
        if convolution.transposed:
            return WgradProblem(convolution.adjoint(), gradient, input, allow_tf32)
        return WgradProblem(convolution, input, gradient, allow_tf32)

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @cached_property
    def index(self) -> str:
        return _index_type((self.input, self.gradient))

    @property
    def bytes(self) -> int:
        return self.input.bytes + self.gradient.bytes


Problem = RegionProblem | WgradProblem


@dataclass(frozen=True)
class Schedule:
    """A schedule deals the work tiles to blocks. Kernels take it at run time, so it costs no compilation."""

    tiles: Triple  # Each sample has this many work tiles in depth, down and across.
    run_planes: int  # A work tile spans this many output planes.
    persistent_blocks: int  # This many blocks share each tile of the weights.
    seconds: float  # This is the cost model's estimate.
