"""Plans the weight gradient. Mirrors weight_gradient.cuh, which explains the words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product as combinations
from math import gcd, prod

from voxfuse.planner.cost import L2_BYTES_PER_CYCLE, SHARED_BYTES_PER_CYCLE, START_CYCLES, overlapped
from voxfuse.planner.gpu import LAUNCH_SECONDS, Gpu, Registers
from voxfuse.planner.problems import GradientProblem, Schedule
from voxfuse.planner.search import REUSE_ALLOWANCE
from voxfuse.planner.tile import (
    BARRIER_BYTES,
    CELL_BYTES,
    Axis,
    Tile,
    axes_of,
    bundle_choices,
    ceil_div,
    even_shares,
    gather_choices,
    tile_over,
)
from voxfuse.region import Convolution, Triple, triple

CONSUMERS = 2
_WARPS = 4 * CONSUMERS
_MOST_STAGES = 5
_CONSUMER_BASE_REGISTERS = 40
_BRICKS: tuple[Triple, ...] = (
    (1, 2, 8), (1, 8, 8), (2, 4, 8), (2, 8, 8), (1, 8, 16), (4, 8, 8), (2, 8, 16), (1, 8, 32), (4, 8, 16), (4, 8, 32),
)  # fmt: skip


@dataclass(frozen=True)
class CorrelateKernel:
    """Everything that is fixed at compile time."""

    convolution: Convolution
    input: Tile
    gradient: Tile
    bundled_groups: int
    unit_warps: int
    warp_tiles: int
    stages: int
    load_teams: int
    registers: Registers

    @property
    def site_warps(self) -> int:
        return _WARPS // self.unit_warps

    @property
    def parts(self) -> int:
        unit_parts = ceil_div(_m_tiles(self.input), self.unit_warps * self.warp_tiles)
        bundles = ceil_div(self.convolution.groups, self.bundled_groups)
        return bundles * self.gradient.slices * self.input.slices * unit_parts

    @property
    def shared_bytes(self) -> int:
        return BARRIER_BYTES + self.stages * (self.input.bytes + self.gradient.bytes)

    @property
    def worker_bytes(self) -> int:
        """Of workspace: each warp that has sites of its own leaves a share of every weight."""
        return self.site_warps * prod(self.convolution.weight_shape) * 4

    def __str__(self) -> str:
        tile = self.input
        channels = [str(side.chunks * side.cell_channels) for side in (tile, self.gradient)]
        return (
            f"mma.sync, {self.stages} stages of {tile.site_planes}x{tile.site_rows}x{tile.site_columns} sites, "
            f"{' x '.join(channels)} channels a block, taps on {self.unit_warps} warps and sites on {self.site_warps}"
        )


@dataclass(frozen=True)
class CorrelatePlan:
    kernel: CorrelateKernel
    schedule: Schedule


def _m_tiles(tile: Tile) -> int:
    shifted_taps = prod(axis.kernel for axis in (tile.planes, tile.rows, tile.columns)) // tile.gathered_taps
    return ceil_div(tile.chunks * shifted_taps * tile.cell_channels, 16)


def _column_tiles(gradient: Tile) -> int:
    return gradient.chunks * gradient.cell_channels // 8


def _steps(tile: Tile) -> int:
    return tile.site_planes * tile.site_rows * tile.site_columns // (2 * tile.cell_channels)


def _for_transposed_reads(tile: Tile) -> Tile:
    """Lanes read float32 channels from two chunks at once, which must lie on different banks."""
    return replace(tile, load_lanes=gcd(tile.load_lanes, 2), skew=4) if tile.element == "float32" else tile


def _tile_pairs(problem: GradientProblem, last_resort: bool) -> Iterator[tuple[int, Tile, Tile]]:
    convolution, element = problem.convolution, problem.input.element_bytes
    gatherings = [(rows and columns, rows, columns) for rows, columns in gather_choices(convolution)]
    for gathered, bundled in combinations([(True,) * 3] if last_resort else gatherings, bundle_choices(convolution)):
        axes = axes_of(convolution, gathered)
        inputs, outputs = bundled * convolution.group_inputs, bundled * convolution.group_outputs
        cells = ceil_div(prod(axis.gathered_taps for axis in axes) * inputs * element, CELL_BYTES)
        for chunks, channels in combinations(even_shares(cells, (2, 4, 8)), even_shares(outputs, (16, 32, 64), 8)):
            tile = tile_over(problem.input, axes, inputs, chunks, problem.terms, problem.index)
            gradient_chunks = channels * element // CELL_BYTES
            gradient = tile_over(
                problem.gradient, (Axis(),) * 3, outputs, gradient_chunks, problem.terms, problem.index
            )
            yield bundled, _for_transposed_reads(tile), _for_transposed_reads(gradient)


def _warp_tiles(tile: Tile, gradient: Tile, unit_warps: int, registers: Registers) -> int:
    column_tiles = _column_tiles(gradient)
    per_tile = 4 * column_tiles + (2 if tile.element == "float32" else 1)
    free = registers.consumer - _CONSUMER_BASE_REGISTERS - tile.terms * (2 * column_tiles + 12)
    return even_shares(ceil_div(_m_tiles(tile), unit_warps), (max(1, free // per_tile),))[0]


def _schedule(problem: GradientProblem, gpu: Gpu, kernel: CorrelateKernel) -> Schedule:
    tile, gradient, teams = kernel.input, kernel.gradient, kernel.load_teams
    brick = (tile.site_planes, tile.site_rows, tile.site_columns)
    tiles = triple([ceil_div(n, sites) for n, sites in zip(problem.gradient.size, brick, strict=True)])
    items = problem.samples * prod(tiles)
    affordable = max(problem.input.bytes, problem.gradient.bytes) // kernel.worker_bytes
    workers = max(1, min(gpu.multiprocessors // kernel.parts, items, affordable))

    warp_steps, column_tiles = _steps(tile) * kernel.unit_warps, _column_tiles(gradient)
    products = warp_steps * kernel.warp_tiles * column_tiles * (1 if tile.terms == 1 else 3)
    reads = warp_steps * tile.terms * (4 * kernel.warp_tiles + 2 * column_tiles)
    loading = (tile.fill_instructions(teams) + gradient.fill_instructions(teams)) / teams
    item = overlapped(
        products * gpu.mma_cycles,
        reads + (tile.bytes + gradient.bytes) / SHARED_BYTES_PER_CYCLE,
        (products + reads / (1 if tile.element == "float32" else 2) + 20 * warp_steps) / 4 + loading,
        (tile.fill_cycles(teams) + gradient.fill_cycles(teams)) / teams,
        (tile.requested_bytes(problem.input) + gradient.requested_bytes(problem.gradient)) / L2_BYTES_PER_CYCLE,
    )
    block = 2 * START_CYCLES + ceil_div(items, workers) * item
    busy = ceil_div(kernel.parts, gpu.multiprocessors) * block / gpu.clock
    seconds = overlapped(busy, problem.bytes / gpu.bandwidth) + 2 * workers * kernel.worker_bytes / gpu.bandwidth
    return Schedule(tiles, tile.site_planes, workers, seconds + 2 * LAUNCH_SECONDS)


def candidates(problem: GradientProblem, gpu: Gpu, last_resort: bool = False) -> Iterator[CorrelatePlan]:
    for (bundled, *unsized), (planes, rows, columns) in combinations(_tile_pairs(problem, last_resort), _BRICKS):
        tile, gradient = (replace(side, site_planes=planes, site_rows=rows, site_columns=columns) for side in unsized)
        stages = min(_MOST_STAGES, (gpu.shared_bytes - BARRIER_BYTES) // (tile.bytes + gradient.bytes))
        for registers in gpu.register_splits(CONSUMERS)[:2]:
            batch = min(tile.largest_batch(registers.loader), gradient.largest_batch(registers.loader))
            if stages < 2 or batch < 1:
                continue
            teams = next((n for n in (4, 2) if n < stages and tile.entries_per_thread(n) <= batch), 1)
            sides = tile.batched(teams, registers.loader), gradient.batched(teams, registers.loader)
            for unit_warps in (1, 2, 4, 8):
                if _steps(tile) % (_WARPS // unit_warps) == 0:
                    warp_tiles = _warp_tiles(tile, gradient, unit_warps, registers)
                    kernel = CorrelateKernel(
                        problem.convolution, *sides, bundled, unit_warps, warp_tiles, stages, teams, registers
                    )
                    yield CorrelatePlan(kernel, _schedule(problem, gpu, kernel))


@lru_cache(maxsize=1024)
def plan_gradient(
    problem: GradientProblem, gpu: Gpu, compiled: frozenset[CorrelateKernel] = frozenset()
) -> CorrelatePlan:
    """Favours the kernels in `compiled`. Gathering every tap is the last resort, and fits any convolution."""
    plans = list(candidates(problem, gpu)) or list(candidates(problem, gpu, last_resort=True))
    return min(plans, key=lambda plan: plan.schedule.seconds * (1 if plan.kernel in compiled else REUSE_ALLOWANCE))
