"""Turns a problem whose depth is 1, so that its rows or its samples take the depth's place in the kernel.

The kernel reuses each input plane for all the taps along the depth, and spreads a work tile's fixed costs over many
planes. An image has one plane, and gets neither. Kernels take any strides, so turning moves no data.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Problem, RegionProblem, WgradProblem
from voxfuse.ir.region import Convolution, Order, Output, Prologue, triple

AnyProblem = TypeVar("AnyProblem", RegionProblem, WgradProblem)

UPRIGHT, ROWS_AS_DEPTH, SAMPLES_AS_ROWS, SAMPLES_AS_DEPTH = range(4)
# For each orientation, these are the tensor's own axes that the kernel takes for N, C, D, H and W.
_AXES: tuple[Order, ...] = ((0, 1, 2, 3, 4), (0, 1, 3, 2, 4), (2, 1, 3, 0, 4), (2, 1, 0, 3, 4))


def _has_one_plane(problem: Problem) -> bool:
    convolution, prologue = problem.convolution, problem.input.prologue
    output = problem.full_size if isinstance(problem, RegionProblem) else problem.gradient.size
    is_trivial = (problem.input.size[0], output[0], convolution.kernel[0], convolution.padding[0]) == (1, 1, 1, 0)
    return is_trivial and prologue.axis == 1


def _can_mix_samples(problem: Problem) -> bool:
    """A statistic belongs to one sample, and a work tile reads the operands of a prologue or a pool's tail once."""
    read = [problem.input, problem.gradient] if isinstance(problem, WgradProblem) else [problem.input]
    operands = [t for each in read for i, t in enumerate(each.tensors) if i not in each.prologue.volume_indices]
    if isinstance(problem, RegionProblem):
        if problem.has_free_batch or any(output.is_statistic for output in problem.region.outputs):
            return False
        operands += problem.operands_after_pools
    return problem.samples > 1 and all(operand.shape[0] == 1 for operand in operands)


def orientations(problem: Problem) -> list[int]:
    """Returns the orientations in which a kernel can run the problem, and which are worth a search."""
    if not _has_one_plane(problem):
        return [UPRIGHT]
    has_rows, mixing = problem.input.size[1] > 1, _can_mix_samples(problem)
    if isinstance(problem, WgradProblem):
        return [UPRIGHT, *[SAMPLES_AS_DEPTH if has_rows else SAMPLES_AS_ROWS] * mixing]
    # A pool can neither span the whole depth here, nor keep a window that the last plane cuts short.
    if any(o.window and (not o.window[0] or (o.ragged and o.window[1] > 1)) for o in problem.region.outputs):
        return [UPRIGHT]
    return [UPRIGHT, *[ROWS_AS_DEPTH] * has_rows, *[SAMPLES_AS_ROWS] * mixing]


def _spatial(values: Sequence[Any], axes: Order, along_samples: Any) -> Any:
    """Reorders what is given for the depth, the rows and the columns. The old depth is as plain as the samples are."""
    return tuple(along_samples if axis in (0, 2) else values[axis - 2] for axis in axes[2:])


def _convolution(c: Convolution, axes: Order) -> Convolution:
    kernel, stride, dilation = (_spatial(values, axes, 1) for values in (c.kernel, c.stride, c.dilation))
    return replace(c, kernel=kernel, stride=stride, dilation=dilation, padding=_spatial(c.padding, axes, 0))


def _prologue(prologue: Prologue, axes: Order) -> Prologue:
    pieces = tuple(replace(piece, upsampling=_spatial(piece.upsampling, axes, 1)) for piece in prologue.pieces)
    return replace(prologue, pieces=pieces, edges=_spatial(prologue.edges, axes, "Zeros"))


def _layout(layout: Layout, axes: Order) -> Layout:
    shape, strides = (tuple(values[axis] for axis in axes) for values in (layout.shape, layout.strides))
    sources = tuple(_layout(source, axes) for source in layout.sources)
    return replace(layout, shape=shape, strides=strides, prologue=_prologue(layout.prologue, axes), sources=sources)


def _output(output: Output, axes: Order) -> Output:
    order = output.order if output.is_statistic else tuple(map(axes.index, output.order))
    return replace(output, order=order, window=output.window and _spatial(output.window, axes, 1))


def turned_weight(weight: Layout, orientation: int) -> Layout:
    if orientation == UPRIGHT:
        return weight
    axes = _AXES[orientation]
    shape, strides = _spatial(weight.shape[2:], axes, 1), _spatial(weight.strides[2:], axes, 0)
    return replace(weight, shape=weight.shape[:2] + shape, strides=weight.strides[:2] + strides)


@lru_cache(maxsize=256)
def _turned(problem: Problem, axes: Order) -> Any:
    convolution, input = _convolution(problem.convolution, axes), _layout(problem.input, axes)
    if isinstance(problem, WgradProblem):
        return replace(problem, convolution=convolution, input=input, gradient=_layout(problem.gradient, axes))
    outputs = tuple(_output(output, axes) for output in problem.region.outputs)
    return replace(
        problem,
        region=replace(problem.region, convolution=convolution, outputs=outputs, prologue=input.prologue),
        input=input,
        operands=tuple(_layout(operand, axes) for operand in problem.operands),
        full_size=triple([(problem.samples, 0, *problem.full_size)[axis] for axis in axes[2:]]),
    )


def turned(problem: AnyProblem, orientation: int) -> AnyProblem:
    """Returns the same problem on the same memory, as a kernel of that orientation sees it."""
    return problem if orientation == UPRIGHT else _turned(problem, _AXES[orientation])
