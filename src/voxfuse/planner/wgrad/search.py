"""Lists the kernels that can compute a weight gradient, and picks the one with the lowest estimate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product as combinations
from math import gcd, inf, prod

from voxfuse.ir.problem import Schedule, WgradProblem
from voxfuse.ir.region import Triple
from voxfuse.planner import cost
from voxfuse.planner.arch import Gpu
from voxfuse.planner.conv.search import seconds_with_reuse
from voxfuse.planner.tile import (
    BARRIER_BYTES,
    BUNDLE_WIDTHS,
    CELL_BYTES,
    Axis,
    Tile,
    axes_of,
    bundle_choices,
    ceil_div,
    even_shares,
    gather_choices,
    stage_count,
    team_count,
    tile_over,
)
from voxfuse.planner.wgrad.kernel import Sharing, WgradKernel, column_tiles, m_tiles, steps

_MOST_COLUMN_TILES = 32
_CONSUMER_BASE_REGISTERS = 48
_BRICKS: tuple[Triple, ...] = (
    (1, 2, 8), (1, 8, 8), (2, 4, 8), (2, 8, 8), (1, 8, 16), (4, 8, 8), (2, 8, 16), (1, 8, 32), (4, 8, 16), (4, 16, 8),
    (4, 8, 32), (4, 16, 16),
)  # fmt: skip
_TRIAL_BRICKS: tuple[Triple, ...] = ((1, 2, 8), (2, 8, 8), (4, 8, 16))
_PAIRS_SEARCHED = 4

TilePair = tuple[int, Tile, Tile]  # the bundled groups, and the tiles of the input and the gradient


@dataclass(frozen=True)
class WgradPlan:
    kernel: WgradKernel
    schedule: Schedule


def _for_transposed_reads(tile: Tile) -> Tile:
    """Lanes read float32 channels from two chunks at once, which must lie on different banks."""
    return replace(tile, load_lanes=gcd(tile.load_lanes, 2), skew=4) if tile.element == "float32" else tile


def _row_choices(rows: Axis, edge: str) -> Iterator[tuple[Axis, Axis]]:
    """For the input and for the gradient. Row taps shift one or the other."""
    yield rows, Axis()
    if rows.kernel > 1 and rows.stride == rows.dilation == 1 and not rows.gathered and edge == "Zeros":
        yield Axis(), replace(rows, transposed=True)


def _tile_pairs(problem: WgradProblem, last_resort: bool) -> Iterator[TilePair]:
    convolution, element, common = problem.convolution, problem.input.element_bytes, (problem.terms, problem.index)
    gatherings = [(rows and columns, rows, columns) for rows, columns in gather_choices(convolution)]
    for gathered, bundled in combinations(
        [(True,) * 3] if last_resort else gatherings, bundle_choices(convolution, BUNDLE_WIDTHS[:2])
    ):
        planes, rows, columns = axes_of(convolution, gathered)
        inputs, outputs = bundled * convolution.group_inputs, bundled * convolution.group_outputs
        cells = ceil_div(prod(axis.gathered_taps for axis in (planes, rows, columns)) * inputs * element, CELL_BYTES)
        for (input_rows, gradient_rows), chunks, channels in combinations(
            _row_choices(rows, problem.input.prologue.edges[1]),
            even_shares(cells, (2, 4, 8)),
            even_shares(outputs, (16, 32, 64, 128), 8),
        ):
            tile = tile_over(problem.input, (planes, input_rows, columns), inputs, chunks, *common)
            gradient = tile_over(
                problem.gradient, (Axis(), gradient_rows, Axis()), outputs, channels * element // CELL_BYTES, *common
            )
            if column_tiles(gradient) <= _MOST_COLUMN_TILES:
                gradient = replace(gradient, chunks_in_rows=gradient_rows.kernel > 1)
                yield bundled, _for_transposed_reads(tile), _for_transposed_reads(gradient)


def _sharings(tile: Tile, gradient: Tile, gpu: Gpu) -> Iterator[Sharing]:
    """wgmma reads only 16-bit operands transposed."""
    columns, is_float32 = column_tiles(gradient), tile.element == "float32"
    loops = {"mma.sync": [(2, 1), (2, 2), (2, 4), (2, 8)]}
    if gpu.main_loop == "wgmma" and not is_float32:
        loops["wgmma"] = [(2, 4), (2, 8), (3, 12)]
    for main_loop, shapes in loops.items():
        for consumers, unit_warps in shapes:
            splits = gpu.register_splits(consumers)
            splits = tuple(split for split in splits if tile.largest_batch(split.loader) > 0 or not tile.copied)
            for registers in splits[-1:] if tile.copied and gradient.copied else splits[: 1 + (consumers < 3)]:
                free = registers.consumer - _CONSUMER_BASE_REGISTERS
                if main_loop == "wgmma":
                    most = free // (4 * columns + 9)
                else:
                    most = (free - tile.terms * (2 * columns + 12)) // (4 * columns + 1 + is_float32)
                if most > 0 or columns <= 2:
                    (warp_tiles,) = even_shares(ceil_div(m_tiles(tile), unit_warps), (max(1, most),))
                    batch = 1 if main_loop == "mma.sync" else 4 if warp_tiles * (4 * columns + 17) <= free else 2
                    yield Sharing(main_loop, consumers, unit_warps, warp_tiles, batch, registers)


def _loading(tile: Tile, gradient: Tile, stages: int, registers: int) -> tuple[int, Tile, Tile] | None:
    """The teams, and the two tiles with their batches."""
    batch = min(tile.largest_batch(registers), gradient.largest_batch(registers))
    if batch < 1:
        return None
    teams = team_count(tile, stages, batch)
    return teams, tile.batched(teams, registers), gradient.batched(teams, registers)


def _plans(problem: WgradProblem, gpu: Gpu, pairs: Iterable[TilePair], bricks: Sequence[Triple]) -> Iterator[WgradPlan]:
    for bundled, *unsized in pairs:
        sharings = list(_sharings(unsized[0], unsized[1], gpu))
        for planes, rows, columns in bricks:
            tile, gradient = (replace(t, site_planes=planes, site_rows=rows, site_columns=columns) for t in unsized)
            stages = stage_count(gpu.shared_bytes - BARRIER_BYTES, tile.bytes + gradient.bytes)
            if stages < 2:
                continue
            loadings = {
                loader: _loading(tile, gradient, stages, loader) for loader in {s.registers.loader for s in sharings}
            }
            for sharing in sharings:
                loading = loadings[sharing.registers.loader]
                if loading and steps(tile) % (sharing.site_warps * sharing.step_batch) == 0:
                    teams, *sides = loading
                    kernel = WgradKernel(problem.convolution, sides[0], sides[1], bundled, sharing, stages, teams)
                    yield WgradPlan(kernel, cost.wgrad_schedule(problem, gpu, kernel))


def candidates(problem: WgradProblem, gpu: Gpu) -> Iterator[WgradPlan]:
    return _plans(problem, gpu, _tile_pairs(problem, last_resort=False), _BRICKS)


def plan_wgrad(problem: WgradProblem, gpu: Gpu, compiled: frozenset[WgradKernel] = frozenset()) -> WgradPlan:
    """As `plan_region` does."""
    return _search(problem, gpu, compiled)


@lru_cache(maxsize=1024)
def _search(problem: WgradProblem, gpu: Gpu, compiled: frozenset[WgradKernel]) -> WgradPlan:
    """Gathering every tap is the last resort, and fits any convolution."""
    seconds = partial(seconds_with_reuse, compiled)

    def trial(pair: TilePair) -> float:
        return min(map(seconds, _plans(problem, gpu, [pair], _TRIAL_BRICKS)), default=inf)

    pairs = list(_tile_pairs(problem, last_resort=False))
    promising = pairs if compiled else sorted(pairs, key=trial)[:_PAIRS_SEARCHED]
    best = min(_plans(problem, gpu, promising, _BRICKS), key=seconds, default=None)
    return best or min(_plans(problem, gpu, _tile_pairs(problem, last_resort=True), _BRICKS), key=seconds)
