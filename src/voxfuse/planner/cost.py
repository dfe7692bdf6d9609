"""Estimates a kernel's time from the busiest unit of a multiprocessor, and deals its work to blocks."""

from functools import cache
from math import lcm, prod

from voxfuse.ir.layout import CHANNEL, ROW, Layout
from voxfuse.ir.problem import RegionProblem, Schedule, WgradProblem
from voxfuse.ir.region import triple
from voxfuse.planner import calibration as fit
from voxfuse.planner.arch import LAUNCH_SECONDS, LINE_BYTES, SECTOR_BYTES, Gpu
from voxfuse.planner.conv.epilogue import Epilogue, misalignment
from voxfuse.planner.conv.kernel import ConvKernel, Product
from voxfuse.planner.tile import Tile, ceil_div, round_up
from voxfuse.planner.wgrad.kernel import WgradKernel, column_tiles, m_tiles, steps

_SMALL_L1_BYTES = 32 * 1024


def overlapped(exponent: float, *times: float) -> float:
    """Units work side by side, but never perfectly. The exponent is 1 for no overlap at all."""
    return float(sum(time**exponent for time in times) ** (1 / exponent))


def _fill_cycles(tile: Tile, teams: int) -> float:
    """From a team's first load to its last store."""
    batches = ceil_div(tile.entries_per_thread(teams), tile.load_batch)
    loads = batches * tile.load_batch * tile.chunks // tile.load_lanes * tile.loads_per_cell
    waiting = (
        fit.COPY_LATENCY if tile.copied else fit.LOAD_LATENCY + (batches - 1) * fit.BATCH_LATENCY + fit.LOAD * loads
    )
    return waiting + fit.PROLOGUE_INSTRUCTION * tile.step_instructions(teams)


def _loading_instructions(tile: Tile, teams: int) -> float:
    """That one scheduler issues for each tile."""
    return (tile.fill_instructions(teams) + tile.step_instructions(teams)) / teams


def _reading_cycles(tile: Tile, layout: Layout, gpu: Gpu, shared_bytes: int) -> float:
    """Each line in flight takes room in L1, which gets what shared memory leaves."""
    cramped = 1 / (1 + (gpu.shared_bytes - shared_bytes) // _SMALL_L1_BYTES)
    per_line = fit.READ_LINE + fit.CRAMPED_LINE * cramped
    return fit.READ_SECTOR * tile.requested_bytes(layout) / SECTOR_BYTES + tile.requested_lines(layout) * per_line


def _memory_seconds(gpu: Gpu, least_bytes: float, inputs_bytes: float, requested_bytes: float) -> float:
    return fit.MEMORY * (least_bytes + fit.REREAD * max(0, requested_bytes - inputs_bytes)) / gpu.bandwidth


def floor_seconds(problem: RegionProblem | WgradProblem, gpu: Gpu) -> float:
    """About the least that any kernel is estimated at."""
    if isinstance(problem, RegionProblem):
        convolution, size, launches, per_weight = problem.region.convolution, problem.size, 1, fit.PACK
    else:
        convolution, size, launches, per_weight = problem.convolution, problem.gradient.size, 2, fit.SCATTER
    products = convolution.flops(problem.samples, problem.input.size, size) * problem.input.element_bytes / 8192
    busy = (fit.START + fit.TENSOR * products / gpu.multiprocessors) / gpu.clock
    weights = per_weight * prod(convolution.weight_shape) / gpu.multiprocessors / gpu.clock
    return (
        overlapped(fit.MEMORY_OVERLAP, busy, fit.MEMORY * problem.bytes / gpu.bandwidth)
        + weights
        + launches * LAUNCH_SECONDS
    )


# ---- The convolution ----


def _product_cycles(gpu: Gpu, width: int, tiles: int) -> tuple[float, float]:
    """What one m-tile's product takes of the tensor cores, and of shared memory."""
    if gpu.main_loop == "wgmma":
        return fit.TENSOR * width / 2, fit.SHARED * (16 + width / 4)
    return width / 2 * gpu.mma_cycles, fit.SHARED * (16 + width / tiles)


def least_seconds(problem: RegionProblem, gpu: Gpu, product: Product) -> float:
    """No arrangement of this product is estimated below this."""
    sites = problem.samples * prod(problem.size) / product.phases / product.planes_per_step
    products = sites / 64 * product.parts * product.tile.slices * product.passes * product.count(1)
    sectors = sites * product.parts * product.tile.bundle_channels * problem.input.element_bytes / SECTOR_BYTES
    cycles = overlapped(fit.OVERLAP, products * max(_product_cycles(gpu, product.width, 8)), fit.READ_SECTOR * sectors)
    return (fit.START + cycles / gpu.multiprocessors) / gpu.clock + LAUNCH_SECONDS


def _step_cycles(problem: RegionProblem, gpu: Gpu, kernel: ConvKernel, epilogue: Epilogue) -> float:
    product, tile, teams, traffic = kernel.product, kernel.tile, kernel.load_teams, epilogue.traffic
    consumers, tiles, planes = kernel.arrangement.consumers, kernel.arrangement.tiles, product.planes_per_step
    products = tile.slices * product.passes * kernel.products * tiles
    tensor, shared = _product_cycles(gpu, product.width, tiles)
    streamed = 0 if kernel.resident_weights else kernel.slice_weight_bytes

    moves = tiles * product.phases * product.width / 2 * (1 + tile.slices * (tile.terms - 1))
    finishing = planes * epilogue.instructions + moves
    issuing = products * (3 if gpu.main_loop == "wgmma" else 2 + product.width / 8 * (1 + 1 / tiles))
    lines = tile.slices * (tile.fill_lines(problem.input) + streamed / LINE_BYTES) + consumers * planes * (
        traffic.global_lines + 2 * epilogue.scratch_bytes / LINE_BYTES
    )
    reading = (
        _reading_cycles(tile, problem.input, gpu, kernel.shared_bytes) + fit.WEIGHT_SECTOR * streamed / SECTOR_BYTES
    )
    writing = (
        fit.WRITTEN_LINE * traffic.global_lines
        + fit.WRITTEN_SECTOR * traffic.sectors
        + fit.PARTIAL_SECTOR * traffic.partial_sectors
    )
    waiting = epilogue.volume_operands * fit.OPERAND_LATENCY + fit.STAGED_RUN * epilogue.staged_runs
    waiting = tile.slices * fit.HANDOVER + planes * waiting
    multiplying = max(consumers * products * tensor, consumers * products * shared + fit.LINE * lines)
    instructions = consumers * (finishing + issuing) + tile.slices * _loading_instructions(tile, teams)
    return overlapped(
        fit.OVERLAP,
        overlapped(fit.TENSOR_OVERLAP, multiplying, fit.ISSUE * instructions),
        products * max(tensor, shared) + fit.CONSUMER_INSTRUCTION * finishing + waiting,
        tile.slices * _fill_cycles(tile, teams) / teams,
        tile.slices * reading + consumers * planes * writing,
    )


@cache
def _best_runs(planes: int, unit: int, per_step: int, lead_steps: int, tiles: int, workers: int) -> int:
    """The planes in a run. Short runs fill the GPU but repeat their lead."""
    lengths = {round_up(ceil_div(planes, runs), unit) for runs in range(1, min(planes, 2 * workers) + 1)}
    return min(
        sorted(lengths),
        key=lambda n: ceil_div(tiles * ceil_div(planes, n), workers) * (ceil_div(n, per_step) + lead_steps + 0.3),
    )


def _scattering_bytes(output: Layout, down: int, across: int) -> float:
    """What device memory loses because each block writes only short runs of the output."""
    planes = prod(output.shape[:ROW]) / (output.shape[CHANNEL] if output.strides[CHANNEL] == 1 else 1)
    runs = planes * (down if across == 1 else across * output.shape[ROW])
    return runs * fit.RUN_BYTES + misalignment(output) * (runs * fit.TORN_BYTES + planes * down * fit.BAND_BYTES)


def region_schedule(problem: RegionProblem, gpu: Gpu, kernel: ConvKernel, epilogue: Epilogue) -> Schedule:
    product, tile, outputs = kernel.product, kernel.tile, problem.region.outputs
    planes, rows, columns = problem.size
    down = ceil_div(rows, tile.site_rows * tile.rows.phases)
    across = ceil_div(columns, tile.site_columns * tile.columns.phases)
    unit = lcm(*(window[0] or planes for window in problem.region.windows))
    lead_steps = (product.slots - 1) * product.depth.dilation // product.planes_per_step
    room, tiles = max(1, gpu.multiprocessors // product.parts), problem.samples * down * across
    run_planes = _best_runs(planes, unit, product.planes_per_step, lead_steps, tiles, room)
    runs = ceil_div(planes, run_planes)
    items, item_steps = tiles * runs, ceil_div(run_planes, product.planes_per_step) + lead_steps
    if not product.depth.gathered and tile.prologue.edges[0] == "Zeros":
        item_steps = min(item_steps, problem.input.size[0] + 1)  # steps on padding multiply nothing

    weight_sectors = kernel.resident_weights * tile.slices * kernel.slice_weight_bytes / SECTOR_BYTES
    item = fit.ITEM + fit.SUMMARY * epilogue.summaries + item_steps * _step_cycles(problem, gpu, kernel, epilogue)
    block = fit.START + fit.WEIGHT_SECTOR * weight_sectors + ceil_div(items, room) * item
    busy = ceil_div(product.parts, gpu.multiprocessors) * block / gpu.clock

    layouts = [layout for output, layout in zip(outputs, problem.outputs, strict=True) if not output.is_statistic]
    moved = problem.bytes + sum(_scattering_bytes(layout, down, across) for layout in layouts)
    requested = items * item_steps * product.parts * tile.slices * tile.requested_bytes(problem.input)
    seconds = overlapped(fit.MEMORY_OVERLAP, busy, _memory_seconds(gpu, moved, problem.input.bytes, requested))
    seconds += fit.PACK * kernel.packed_bytes / problem.input.element_bytes / gpu.multiprocessors / gpu.clock
    launches = 2 - kernel.packs_own_weights + (len(layouts) < len(outputs))
    return Schedule(triple((runs, down, across)), run_planes, min(room, items), seconds + launches * LAUNCH_SECONDS)


# ---- The weight gradient ----


def _brick_cycles(problem: WgradProblem, gpu: Gpu, kernel: WgradKernel) -> float:
    tile, gradient, sharing, teams = kernel.input, kernel.gradient, kernel.sharing, kernel.load_teams
    is_wgmma, dealt = sharing.main_loop == "wgmma", sharing.unit_warps * sharing.warp_tiles
    down = max(min(dealt, round_up(m_tiles(tile), 4 if is_wgmma else 1)), dealt - sharing.unit_warps)
    across, own_steps = column_tiles(gradient), steps(tile) / sharing.site_warps
    if is_wgmma:
        multiplying, reads = down * (fit.TENSOR * across + fit.ROWS_FROM_REGISTERS), down * (4 + across / 2)
        instructions = 4 * sharing.warp_tiles + 12 / sharing.step_batch
        own = 4 * sharing.warp_tiles * (across + fit.OWN_ROWS) + fit.WGMMA_WAIT / sharing.step_batch
    else:
        passes, loads = 1 if tile.terms == 1 else 3, tile.terms * (2 * sharing.warp_tiles + across)
        multiplying = fit.MMA * gpu.mma_cycles * down * across * passes
        reads = tile.terms * (4 * down + 2 * across * sharing.unit_warps)
        instructions = 20 + sharing.warp_tiles * across * passes + loads * (2 if tile.element == "float32" else 1)
        own = fit.CONSUMER_INSTRUCTION * instructions

    sides = (tile, problem.input), (gradient, problem.gradient)
    lines = sum(side.fill_lines(layout) for side, layout in sides)
    loading = sum(_loading_instructions(side, teams) for side, _ in sides)
    busiest = max(steps(tile) * multiplying, fit.TRANSPOSED_READ * steps(tile) * reads + fit.LINE * lines)
    return overlapped(
        fit.OVERLAP,
        overlapped(fit.TENSOR_OVERLAP, busiest, fit.ISSUE * (sharing.consumers * own_steps * instructions + loading)),
        own_steps * own + fit.BRICK,
        (sum(_fill_cycles(side, teams) for side, _ in sides) - tile.copied * gradient.copied * fit.COPY_LATENCY)
        / teams,
        sum(_reading_cycles(side, layout, gpu, kernel.shared_bytes) for side, layout in sides),
    )


def wgrad_schedule(problem: WgradProblem, gpu: Gpu, kernel: WgradKernel) -> Schedule:
    tile, (planes, rows, columns) = kernel.input, problem.gradient.size
    sites = planes, problem.input.size[1] if kernel.gradient.chunks_in_rows else rows, columns
    brick = (tile.site_planes, tile.site_rows, tile.site_columns)
    tiles = triple([ceil_div(n, length) for n, length in zip(sites, brick, strict=True)])
    items = problem.samples * prod(tiles)
    affordable = max(problem.input.bytes, problem.gradient.bytes) // kernel.worker_bytes
    workers = max(1, min(gpu.multiprocessors // kernel.parts, items, affordable))

    block = fit.START + ceil_div(items, workers) * _brick_cycles(problem, gpu, kernel)
    busy = ceil_div(kernel.parts, gpu.multiprocessors) * block / gpu.clock
    requested = tile.requested_bytes(problem.input) + kernel.gradient.requested_bytes(problem.gradient)
    seconds = overlapped(
        fit.MEMORY_OVERLAP, busy, _memory_seconds(gpu, problem.bytes, problem.bytes, items * kernel.parts * requested)
    )
    adding = prod(problem.convolution.weight_shape) * (fit.SCATTER + fit.SHARE * workers * kernel.sharing.site_warps)
    seconds += adding / gpu.multiprocessors / gpu.clock + 2 * LAUNCH_SECONDS
    return Schedule(tiles, tile.site_planes, workers, seconds)
