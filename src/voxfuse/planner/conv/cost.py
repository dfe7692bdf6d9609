"""Estimates the convolution kernel's time, and deals its work tiles to blocks."""

from functools import lru_cache
from math import lcm, prod

from voxfuse.ir.layout import CHANNEL, ROW, Layout
from voxfuse.ir.problem import RegionProblem, Schedule
from voxfuse.ir.region import triple
from voxfuse.planner import calibration as fit
from voxfuse.planner.arch import LAUNCH_SECONDS, LINE_BYTES, SECTOR_BYTES, WARPGROUP, Gpu
from voxfuse.planner.conv.epilogue import Epilogue, misalignment
from voxfuse.planner.conv.kernel import ConvKernel, Gemm
from voxfuse.planner.cost import FillCost, fill_cost, memory_seconds, overlapped, reading_cycles
from voxfuse.planner.tile import CELL_BYTES, Tile, ceil_div, round_up

_COMBINING_INSTRUCTIONS = 14  # These load two cells, take eight packed products and store one cell.


def _mma_cycles(gpu: Gpu, width: int, tiles: int) -> tuple[float, float]:
    """Returns the cycles that one MMA of one m-tile takes of the tensor cores, and of shared memory."""
    if gpu.main_loop == "wgmma":
        return fit.TENSOR * width / 2, fit.SHARED * (16 + width / 4)
    return width / 2 * gpu.mma_cycles, fit.SHARED * (16 + width / tiles)


def least_seconds(problem: RegionProblem, gpu: Gpu, gemm: Gemm) -> float:
    """Returns a bound that no arrangement of this GEMM is estimated below, so that the search can skip it."""
    positions = problem.samples * prod(problem.size) / gemm.phases / gemm.planes_per_iteration
    mmas = positions / 64 * gemm.n_tiles * gemm.stages_per_iteration * gemm.passes * gemm.mma_count(1)
    sectors = positions * gemm.n_tiles * gemm.tile.merged_channels * problem.input.element_bytes / SECTOR_BYTES
    cycles = overlapped(fit.OVERLAP, mmas * max(_mma_cycles(gpu, gemm.width, 8)), fit.READ_SECTOR * sectors)
    return (fit.START + cycles / gpu.multiprocessors) / gpu.clock + LAUNCH_SECONDS


def _main_loop_work(gpu: Gpu, kernel: ConvKernel) -> tuple[float, float, float, float]:
    """Returns what one consumer's main loop takes in an iteration.

    That is cycles of the tensor cores and of shared memory, instructions that issue MMAs, and instructions that the
    consumer must also wait for.
    """
    gemm, tiles = kernel.gemm, kernel.arrangement.m_tiles
    if gemm.hidden:
        hidden_mmas, shared, instructions = gemm.hidden.work(tiles)
        return hidden_mmas * gpu.mma_cycles, fit.SHARED * shared, 0, instructions
    stages = gemm.stages_per_iteration
    mmas = stages * gemm.passes * kernel.mmas * tiles
    tensor, shared = _mma_cycles(gpu, gemm.width, tiles)
    issuing = mmas * (3 if gpu.main_loop == "wgmma" else 2 + gemm.width / 8 * (1 + 1 / tiles))
    moves = tiles * gemm.phases * gemm.width / 2 * (1 + stages * (kernel.tile.tf32_parts - 1))
    return mmas * tensor, mmas * shared, issuing, moves


def _iteration_cycles(gpu: Gpu, kernel: ConvKernel, epilogue: Epilogue, fill: FillCost) -> float:
    """Returns the time of one iteration through the depth, with all its K tiles and the epilogue of its planes."""
    gemm, groups, traffic = kernel.gemm, kernel.producers.groups, epilogue.traffic
    consumers, planes, stages = kernel.arrangement.consumers, gemm.planes_per_iteration, gemm.stages_per_iteration
    tensor, shared, issuing, moves = _main_loop_work(gpu, kernel)
    streamed = 0 if kernel.resident_weights else kernel.k_tile_weight_bytes

    finishing = planes * epilogue.instructions + moves
    lines = stages * (fill.lines + streamed / LINE_BYTES) + consumers * planes * (
        traffic.global_lines + 2 * epilogue.buffer_bytes / LINE_BYTES
    )
    reading = reading_cycles(fill, gpu, kernel.shared_bytes) + fit.WEIGHT_SECTOR * streamed / SECTOR_BYTES
    writing = (
        fit.WRITTEN_LINE * traffic.global_lines
        + fit.WRITTEN_SECTOR * traffic.sectors
        + fit.PARTIAL_SECTOR * traffic.partial_sectors
    )
    waiting = epilogue.volume_operands * fit.OPERAND_LATENCY + fit.BUFFERED_RUN * epilogue.buffered_runs
    waiting = stages * fit.HANDOVER + planes * waiting
    multiplying = max(consumers * tensor, consumers * shared + fit.LINE * lines)
    instructions = consumers * (finishing + issuing) + stages * fit.PRODUCER_ISSUE * fill.instructions
    tensor_overlap = fit.TENSOR_OVERLAP if gpu.main_loop == "wgmma" else fit.MMA_SYNC_OVERLAP
    return overlapped(
        fit.OVERLAP,
        overlapped(tensor_overlap, multiplying, fit.ISSUE * instructions),
        max(tensor, shared) + fit.CONSUMER_INSTRUCTION * finishing + waiting,
        stages * fill.cycles / groups,
        stages * reading + consumers * planes * writing,
    )


def _combining(fill: FillCost, tile: Tile, threads: int) -> FillCost:
    """Returns the cost of filling two tiles, and of combining them in shared memory for Winograd's sum."""
    instructions = _COMBINING_INSTRUCTIONS * tile.entries_per_thread(threads) * tile.chunks / tile.load_lanes
    return FillCost(
        fill.cycles + fit.PROLOGUE_INSTRUCTION * instructions,
        2 * fill.instructions + instructions * threads / WARPGROUP,
        2 * fill.lines + 3 * tile.bytes / LINE_BYTES,
        2 * fill.requested_bytes,
        2 * fill.requested_lines,
    )


@lru_cache(maxsize=4096)
def _best_runs(
    planes: int, unit: int, per_iteration: int, lead_iterations: int, tiles: int, persistent_blocks: int
) -> int:
    """Returns how many planes a work tile spans. Short runs fill the GPU, but each repeats its halo."""
    lengths = {round_up(ceil_div(planes, runs), unit) for runs in range(1, min(planes, 2 * persistent_blocks) + 1)}
    return min(
        sorted(lengths),
        key=lambda n: (
            ceil_div(tiles * ceil_div(planes, n), persistent_blocks)
            * (ceil_div(n, per_iteration) + lead_iterations + 0.3)
        ),
    )


def _scattering_bytes(output: Layout, down: int, across: int) -> float:
    """Returns what device memory loses, in bytes, because each block writes only short runs of the output."""
    planes = prod(output.shape[:ROW]) / (output.shape[CHANNEL] if output.strides[CHANNEL] == 1 else 1)
    runs = planes * (down if across == 1 else across * output.shape[ROW])
    return runs * fit.RUN_BYTES + misalignment(output) * (runs * fit.TORN_BYTES + planes * down * fit.BAND_BYTES)


def region_schedule(problem: RegionProblem, gpu: Gpu, kernel: ConvKernel, epilogue: Epilogue) -> Schedule:
    gemm, tile, outputs = kernel.gemm, kernel.tile, problem.region.outputs
    planes, rows, columns = problem.size
    down = ceil_div(rows, tile.tile_rows * tile.rows.phases)
    across = ceil_div(columns, tile.tile_columns * tile.columns.phases)
    unit = lcm(1 + gemm.winograd, *(window[0] or planes for window in problem.region.windows))
    lead_iterations = (gemm.rolling_accumulators - 1) * gemm.depth.dilation // gemm.planes_per_iteration
    room, tiles = max(1, gpu.multiprocessors // gemm.n_tiles), problem.samples * down * across
    run_planes = _best_runs(planes, unit, gemm.planes_per_iteration, lead_iterations, tiles, room)
    run_planes = min(run_planes, planes) if gemm.winograd else run_planes
    runs = ceil_div(planes, run_planes)
    work_tiles = tiles * runs
    # Under Winograd's sum, a plane that has no partner takes three products in place of two.
    iterations = (
        ceil_div(run_planes, gemm.planes_per_iteration) + lead_iterations + gemm.winograd * (run_planes % 2) / 2
    )
    if not gemm.depth.im2col and tile.prologue.edges[0] == "Zeros":
        iterations = min(iterations, problem.input.size[0] + 1)  # Iterations on padding multiply nothing.

    fill = fill_cost(tile, kernel.producers.group_threads, problem.input)
    if gemm.winograd:
        fill = _combining(fill, tile, kernel.producers.group_threads)
    weight_sectors = kernel.resident_weights * gemm.k_tiles * kernel.k_tile_weight_bytes / SECTOR_BYTES
    work_tile = (
        fit.WORK_TILE + fit.STATE_MERGE * epilogue.states + iterations * _iteration_cycles(gpu, kernel, epilogue, fill)
    )
    block = fit.START + fit.WEIGHT_SECTOR * weight_sectors + ceil_div(work_tiles, room) * work_tile
    if gemm.hidden:  # Each consumer thread packs two cells of the weights at a time.
        threads = WARPGROUP * kernel.arrangement.consumers
        block += fit.LOAD_LATENCY * ceil_div(kernel.k_tile_weight_bytes, 2 * CELL_BYTES * threads)
    busy = ceil_div(gemm.n_tiles, gpu.multiprocessors) * block / gpu.clock

    layouts = [layout for output, layout in zip(outputs, problem.outputs, strict=True) if not output.is_statistic]
    moved = problem.bytes + sum(_scattering_bytes(layout, down, across) for layout in layouts)
    requested = work_tiles * iterations * gemm.n_tiles * gemm.stages_per_iteration * fill.requested_bytes
    seconds = overlapped(fit.MEMORY_OVERLAP, busy, memory_seconds(gpu, moved, problem.input.bytes, requested))
    seconds *= fit.SECOND_PRODUCER if kernel.producers.warpgroups > 1 else 1
    seconds *= fit.SKIPPING if gemm.skips_taps else 1
    seconds *= fit.SEVERAL_BATCHES if tile.entries_per_thread(kernel.producers.group_threads) > tile.load_batch else 1
    seconds += fit.PACK * kernel.packed_bytes / problem.input.element_bytes / gpu.multiprocessors / gpu.clock
    launches = 2 - kernel.packs_own_weights + (len(layouts) < len(outputs))
    return Schedule(
        triple((runs, down, across)), run_planes, min(room, work_tiles), seconds + launches * LAUNCH_SECONDS
    )
