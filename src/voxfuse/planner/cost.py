"""This module holds what the cost models of both kernels share.

Each estimates a kernel's time from the busiest units of a multiprocessor, and from device memory.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from voxfuse.ir.layout import CHANNEL, COLUMN, Layout
from voxfuse.ir.problem import Problem, RegionProblem
from voxfuse.planner import calibration as fit
from voxfuse.planner.arch import LAUNCH_SECONDS, SECTOR_BYTES, WARPGROUP, Gpu
from voxfuse.planner.tile import CACHED_TILES, Tile, ceil_div

_SMALL_L1_BYTES = 32 * 1024


def overlapped(exponent: float, *times: float) -> float:
    """Adds up the times of units that work side by side, but never perfectly. An exponent of 1 means no overlap."""
    return float(sum([time**exponent for time in times]) ** (1 / exponent))


class FillCost(NamedTuple):
    """What it costs to fill one tile."""

    cycles: float  # A producer group takes this long from its first load to its last store.
    instructions: float  # Each warp scheduler issues this many.
    lines: float  # The loads and stores touch this many lines of L1 and shared memory.
    requested_bytes: float  # The loads ask L2 for this much, in whole sectors.
    requested_lines: float  # The loads bring this many lines into L1.


def fill_cost(tile: Tile, threads: int, layout: Layout) -> FillCost:
    """Returns the cost of filling the tile from `layout`, for a producer group of so many threads."""
    batches, loads, expr_instructions, *rest = _fill_work(
        tile, threads, layout.strides[CHANNEL] == 1, layout.strides[COLUMN]
    )
    waiting = (
        fit.COPY_LATENCY if tile.copied else fit.LOAD_LATENCY + (batches - 1) * fit.BATCH_LATENCY + fit.LOAD * loads
    )
    return FillCost(waiting + fit.PROLOGUE_INSTRUCTION * expr_instructions, *rest)


@lru_cache(maxsize=CACHED_TILES)
def _fill_work(tile: Tile, threads: int, channels_last: bool, column_stride: int) -> tuple[float, ...]:
    """Counts what a fill does. Many kernels share a tile, and no calibrated constant takes part, so this is cached."""
    sides = tile.prologue.sides
    batches = sides * ceil_div(tile.entries_per_thread(threads), tile.load_batch)
    loads = batches * tile.load_batch * tile.chunks // tile.load_lanes * tile.loads_per_cell
    expr_instructions = tile.expr_instructions(threads)
    return (
        batches,
        loads,
        expr_instructions,
        (sides * tile.fill_instructions(threads) + expr_instructions) * threads / WARPGROUP,
        tile.fill_lines(column_stride),
        sides * tile.requested_bytes(channels_last, column_stride),
        sides * tile.requested_lines(channels_last, column_stride),
    )


def reading_cycles(fill: FillCost, gpu: Gpu, shared_bytes: int) -> float:
    """Returns L2's time for a fill. Each line in flight takes room in L1, which gets what shared memory leaves."""
    cramped = 1 / (1 + (gpu.shared_bytes - shared_bytes) // _SMALL_L1_BYTES)
    per_line = fit.READ_LINE + fit.CRAMPED_LINE * cramped
    return fit.READ_SECTOR * fill.requested_bytes / SECTOR_BYTES + fill.requested_lines * per_line


def memory_seconds(gpu: Gpu, least_bytes: float, inputs_bytes: float, requested_bytes: float) -> float:
    """Returns device memory's time. Of what is requested beyond the inputs' own size, L2 answers the most."""
    return fit.MEMORY * (least_bytes + fit.REREAD * max(0, requested_bytes - inputs_bytes)) / gpu.bandwidth


def floor_seconds(problem: Problem, gpu: Gpu) -> float:
    """Returns about the least time that any kernel could be estimated at, without planning one."""
    if isinstance(problem, RegionProblem):
        convolution, size, launches, per_weight = problem.region.convolution, problem.size, 1, fit.PACK
    else:
        convolution, size, launches, per_weight = problem.convolution, problem.gradient.size, 2, fit.SCATTER
    mmas = convolution.flops(problem.samples, problem.input.size, size) * problem.input.element_bytes / 8192
    busy = (fit.START + fit.TENSOR * mmas / gpu.multiprocessors) / gpu.clock
    weights = per_weight * prod(convolution.weight_shape) / gpu.multiprocessors / gpu.clock
    return (
        overlapped(fit.MEMORY_OVERLAP, busy, fit.MEMORY * problem.bytes / gpu.bandwidth)
        + weights
        + launches * LAUNCH_SECONDS
    )
