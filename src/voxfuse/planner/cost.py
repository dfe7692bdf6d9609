"""Estimates a kernel's time from the busiest unit of a multiprocessor, and deals its work to blocks."""

from functools import cache
from math import gcd, lcm, prod

from voxfuse.layout import CHANNEL, ROW
from voxfuse.planner.convolve import ConvolveKernel, Product
from voxfuse.planner.gpu import LAUNCH_SECONDS, SECTOR_BYTES, Gpu
from voxfuse.planner.ports import Epilogue
from voxfuse.planner.problems import RegionProblem, Schedule
from voxfuse.planner.tile import ceil_div, round_up
from voxfuse.region import triple

SHARED_BYTES_PER_CYCLE = 128
L2_BYTES_PER_CYCLE = 28  # for each multiprocessor, while all of them ask
START_CYCLES = 3000
_TORN_SECTOR_BYTES = 350
_HANDOVER_CYCLES = 160  # from a stage's last product to the next one's first, in one warpgroup


def overlapped(*times: float) -> float:
    """Units work side by side, but never perfectly: two that are equally busy cost a quarter more than one."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def product_cycles(gpu: Gpu, width: int, tiles: int) -> tuple[float, float]:
    """What one m-tile's product takes of the tensor cores, and of shared memory."""
    if gpu.main_loop == "wgmma":
        return width / 2, 16 + width / 4
    return width / 2 * gpu.mma_cycles, 16 + width / tiles


def least_seconds(problem: RegionProblem, gpu: Gpu, product: Product) -> float:
    """No arrangement of this product is estimated below this."""
    sites = problem.samples * prod(problem.size) / product.phases / product.planes_per_step
    products = sites / 64 * product.parts * product.tile.slices * product.passes * product.count(1)
    return products * max(product_cycles(gpu, product.width, 8)) / gpu.multiprocessors / gpu.clock


def _step_cycles(problem: RegionProblem, gpu: Gpu, kernel: ConvolveKernel, epilogue: Epilogue) -> float:
    product, tile, teams = kernel.product, kernel.tile, kernel.load_teams
    consumers, tiles = kernel.arrangement.consumers, kernel.arrangement.tiles
    products = tile.slices * product.passes * kernel.products * tiles
    tensor, shared = product_cycles(gpu, product.width, tiles)
    streamed = 0 if kernel.resident_weights else kernel.slice_weight_bytes

    accumulators = tiles * product.phases * product.width / 2
    finishing = product.planes_per_step * epilogue.instructions + accumulators * (1 + tile.slices * (tile.terms - 1))
    issuing = products * (4 if gpu.main_loop == "wgmma" else 2 + product.width / 8 * (1 + 1 / tiles))
    staging = 2 * consumers * product.planes_per_step * epilogue.scratch_bytes
    shared_traffic = (tile.slices * (tile.bytes + streamed) + staging) / SHARED_BYTES_PER_CYCLE
    requests = tile.slices * (tile.requested_bytes(problem.input) + streamed)
    requests += consumers * product.planes_per_step * epilogue.requested_bytes
    return overlapped(
        max(consumers * products * tensor, consumers * products * shared + shared_traffic),
        consumers * (finishing + issuing) + tile.slices * tile.fill_instructions(teams) / teams,
        products * max(tensor, shared) + 2 * finishing + tile.slices * _HANDOVER_CYCLES,
        tile.slices * tile.fill_cycles(teams) / min(teams, kernel.stages - 1),
        requests / L2_BYTES_PER_CYCLE,
    )


@cache
def _best_runs(planes: int, unit: int, per_step: int, lead_steps: int, tiles: int, workers: int) -> tuple[float, int]:
    """The steps of the busiest block, and the planes in a run. Short runs fill the GPU but repeat their lead."""
    lengths = {round_up(ceil_div(planes, runs), unit) for runs in range(1, min(planes, 2 * workers) + 1)}
    return min(
        (ceil_div(tiles * ceil_div(planes, length), workers) * (ceil_div(length, per_step) + lead_steps + 0.3), length)
        for length in lengths
    )


def _torn_sectors(problem: RegionProblem, down: int, across: int) -> float:
    """The sectors that two blocks each write a piece of. Device memory reads and rewrites them."""
    torn = 0.0
    for output, layout in zip(problem.region.outputs, problem.outputs, strict=True):
        if output.is_store:
            misaligned = 1 - gcd(layout.strides[ROW] * layout.element_bytes, SECTOR_BYTES) / SECTOR_BYTES
            planes = prod(layout.shape[:ROW]) / (layout.shape[CHANNEL] if layout.strides[CHANNEL] == 1 else 1)
            torn += misaligned * planes * (down if across == 1 else across * layout.shape[ROW])
    return torn


def schedule(problem: RegionProblem, gpu: Gpu, kernel: ConvolveKernel, epilogue: Epilogue) -> Schedule:
    product, tile = kernel.product, kernel.tile
    planes, rows, columns = problem.size
    down = ceil_div(rows, tile.site_rows * tile.rows.phases)
    across = ceil_div(columns, tile.site_columns * tile.columns.phases)
    unit = lcm(*(window[0] or planes for window in problem.region.windows))
    lead_steps = (product.slots - 1) * product.depth.dilation // product.planes_per_step
    workers = max(1, gpu.multiprocessors // product.parts)
    tiles = problem.samples * down * across
    steps, run_planes = _best_runs(planes, unit, product.planes_per_step, lead_steps, tiles, workers)
    runs = ceil_div(planes, run_planes)

    loading = kernel.resident_weights * tile.slices * kernel.slice_weight_bytes / L2_BYTES_PER_CYCLE
    block = START_CYCLES + loading + steps * _step_cycles(problem, gpu, kernel, epilogue)
    busy = ceil_div(product.parts, gpu.multiprocessors) * block / gpu.clock
    moved = problem.bytes + _TORN_SECTOR_BYTES * _torn_sectors(problem, down, across)
    launches = 2 + sum(output.is_statistic for output in problem.region.outputs)
    seconds = overlapped(busy, moved / gpu.bandwidth) + 2 * kernel.packed_bytes / gpu.bandwidth
    return Schedule(
        triple((runs, down, across)), run_planes, min(workers, tiles * runs), seconds + launches * LAUNCH_SECONDS
    )
