"""The planner's inputs, and the schedule that it returns beside a kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod

from voxfuse.layout import Layout
from voxfuse.region import Convolution, Region, Triple


def _index_type(layouts: Iterable[Layout]) -> str:
    return "int32" if all(tensor.span < 2**31 for layout in layouts for tensor in layout.tensors) else "int64"


@dataclass(frozen=True)
class RegionProblem:
    region: Region
    input: Layout
    operands: tuple[Layout, ...]
    full_size: Triple  # of the convolution's output
    terms: int  # of TF32, that stand for each float32: 1, or 2 for full accuracy

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @cached_property
    def size(self) -> Triple:
        return self.region.used_size(self.full_size)

    @cached_property
    def outputs(self) -> tuple[Layout, ...]:
        return tuple(Layout.dense(o.shape(self.samples, self.full_size), o.order, o.dtype) for o in self.region.outputs)

    @cached_property
    def index(self) -> str:
        return _index_type((self.input, *self.operands, *self.outputs))

    @cached_property
    def bytes(self) -> int:
        weights = prod(self.region.convolution.weight_shape) * self.input.element_bytes
        return weights + sum(layout.bytes for layout in (self.input, *self.operands, *self.outputs))

    @cached_property
    def wide_steps(self) -> tuple[bool, ...]:
        """Whether each step differs from channel to channel."""
        wide: list[bool] = []
        operands = iter(self.operands)
        for step in self.region.steps:
            if step.operation == "operand":
                wide.append(next(operands).shape[1] > 1)
            else:
                inherits = step.operation != "channels" and any(wide[i] for i in step.inputs)
                wide.append(inherits or step.operation == "convolution")
        return tuple(wide)


@dataclass(frozen=True)
class GradientProblem:
    """The weight gradient of a convolution that is not transposed."""

    convolution: Convolution
    input: Layout
    gradient: Layout
    terms: int

    @staticmethod
    def of(convolution: Convolution, input: Layout, gradient: Layout, terms: int) -> "GradientProblem":
        """A transposed convolution has the weight gradient of its adjoint, whose input is its output."""
        if convolution.transposed:
            return GradientProblem(convolution.adjoint(), gradient, input, terms)
        return GradientProblem(convolution, input, gradient, terms)

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @cached_property
    def index(self) -> str:
        return _index_type((self.input, self.gradient))

    @property
    def bytes(self) -> int:
        return self.input.bytes + self.gradient.bytes


@dataclass(frozen=True)
class Schedule:
    """How the work is dealt to blocks. Kernels take it at run time, so it costs no compilation."""

    tiles: Triple  # runs of planes, then tiles down and across, in each sample
    run_planes: int
    workers: int  # blocks that share a part
    seconds: float  # the cost model's estimate
