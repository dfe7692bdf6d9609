"""Estimates the wgrad kernel's time, and deals its K tiles to blocks."""

from collections.abc import Sequence
from math import prod

from voxfuse.ir.problem import Schedule, WgradProblem
from voxfuse.ir.region import triple
from voxfuse.planner import calibration as fit
from voxfuse.planner.arch import LAUNCH_SECONDS, Gpu
from voxfuse.planner.cost import FillCost, fill_cost, memory_seconds, overlapped, reading_cycles
from voxfuse.planner.tile import ceil_div, round_up
from voxfuse.planner.wgrad.kernel import WgradKernel, k_blocks, m_tiles, n_blocks


def _k_tile_cycles(gpu: Gpu, kernel: WgradKernel, fills: Sequence[FillCost]) -> float:
    """Returns the time of one K tile. `fills` are the costs of loading the input and the output's gradient."""
    tile, gradient, warps, groups = kernel.input, kernel.gradient, kernel.warps, kernel.producers.groups
    is_wgmma, dealt = warps.main_loop == "wgmma", warps.m_warps * warps.warp_m_tiles
    down = max(min(dealt, round_up(m_tiles(tile), 4 if is_wgmma else 1)), dealt - warps.m_warps)
    across, own_k_blocks = n_blocks(gradient), k_blocks(tile) / warps.split_k_warps
    if is_wgmma:
        multiplying, reads = down * (fit.TENSOR * across + fit.ROWS_FROM_REGISTERS), down * (4 + across / 2)
        instructions = 4 * warps.warp_m_tiles + 12 / warps.k_block_batch
        own = 4 * warps.warp_m_tiles * (across + fit.OWN_ROWS) + fit.WGMMA_WAIT / warps.k_block_batch
    else:
        passes, loads = 1 if tile.tf32_parts == 1 else 3, tile.tf32_parts * (2 * warps.warp_m_tiles + across)
        multiplying = fit.MMA * gpu.mma_cycles * down * across * passes
        reads = tile.tf32_parts * (4 * down + 2 * across * warps.m_warps)
        instructions = 20 + warps.warp_m_tiles * across * passes + loads * (2 if tile.element == "float32" else 1)
        own = fit.CONSUMER_INSTRUCTION * instructions

    lines = sum(fill.lines for fill in fills)
    loading = sum(fill.instructions for fill in fills)
    busiest = max(k_blocks(tile) * multiplying, fit.TRANSPOSED_READ * k_blocks(tile) * reads + fit.LINE * lines)
    return overlapped(
        fit.OVERLAP,
        overlapped(fit.TENSOR_OVERLAP, busiest, fit.ISSUE * (warps.consumers * own_k_blocks * instructions + loading)),
        own_k_blocks * own + fit.K_TILE,
        (sum(fill.cycles for fill in fills) - tile.copied * gradient.copied * fit.COPY_LATENCY) / groups,
        sum(reading_cycles(fill, gpu, kernel.shared_bytes) for fill in fills),
    )


def wgrad_schedule(problem: WgradProblem, gpu: Gpu, kernel: WgradKernel) -> Schedule:
    tile, (planes, rows, columns) = kernel.input, problem.gradient.size
    positions = planes, problem.input.size[1] if kernel.gradient.chunks_in_rows else rows, columns
    k_tile = (tile.tile_planes, tile.tile_rows, tile.tile_columns)
    tiles = triple([ceil_div(n, length) for n, length in zip(positions, k_tile, strict=True)])
    work_tiles = problem.samples * prod(tiles)
    affordable = max(problem.input.bytes, problem.gradient.bytes) // kernel.partial_bytes
    persistent_blocks = max(1, min(gpu.multiprocessors // kernel.weight_tiles, work_tiles, affordable))

    fills = (
        fill_cost(tile, kernel.producers.group_threads, problem.input),
        fill_cost(kernel.gradient, kernel.producers.group_threads, problem.gradient),
    )
    block = fit.START + ceil_div(work_tiles, persistent_blocks) * _k_tile_cycles(gpu, kernel, fills)
    busy = ceil_div(kernel.weight_tiles, gpu.multiprocessors) * block / gpu.clock
    busy *= fit.WGRAD_PROLOGUE if tile.prologue.has_exprs or kernel.gradient.prologue.has_exprs else 1
    requested = sum(fill.requested_bytes for fill in fills)
    seconds = overlapped(
        fit.MEMORY_OVERLAP,
        busy,
        memory_seconds(gpu, problem.bytes, problem.bytes, work_tiles * kernel.weight_tiles * requested),
    )
    seconds *= fit.SECOND_PRODUCER if kernel.producers.warpgroups > 1 else 1
    adding = prod(problem.convolution.weight_shape) * (
        fit.SCATTER + fit.PARTIAL * persistent_blocks * kernel.warps.split_k_warps
    )
    seconds += adding / gpu.multiprocessors / gpu.clock + 2 * LAUNCH_SECONDS
    return Schedule(tiles, tile.tile_planes, persistent_blocks, seconds)
