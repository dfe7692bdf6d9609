"""Lists the kernels that can compute a weight gradient, and picks the one with the lowest estimate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from itertools import product as combinations
from math import gcd, inf, prod
from typing import NamedTuple

from voxfuse.ir.problem import Schedule, WgradProblem
from voxfuse.ir.region import Triple
from voxfuse.planner.arch import Gpu
from voxfuse.planner.tile import (
    BARRIER_BYTES,
    CELL_BYTES,
    MERGED_WIDTHS,
    Axis,
    Producers,
    Tile,
    axes_of,
    batched,
    ceil_div,
    even_sizes,
    im2col_choices,
    merge_choices,
    producer_choices,
    sized,
    split_producers,
    stage_count,
    tile_over,
)
from voxfuse.planner.wgrad import cost
from voxfuse.planner.wgrad.kernel import WarpLayout, WgradKernel, k_blocks, m_tiles, n_blocks

_MOST_N_BLOCKS = 32
_CONSUMER_BASE_REGISTERS = 48
# A K tile is a box of positions, given as planes, rows and columns.
_K_TILES: tuple[Triple, ...] = (
    (1, 2, 8), (1, 8, 8), (2, 4, 8), (2, 8, 8), (1, 8, 16), (4, 8, 8), (2, 8, 16), (1, 8, 32), (4, 8, 16), (4, 16, 8),
    (4, 8, 32), (4, 16, 16),
)  # fmt: skip
_TRIAL_K_TILES: tuple[Triple, ...] = ((1, 2, 8), (2, 8, 8), (4, 8, 16))
# These are for a problem with one plane, where most of a K tile above would be padding.
_FLAT_K_TILES: tuple[Triple, ...] = (
    (1, 16, 16),
    (1, 16, 32),
    (1, 32, 16),
    (1, 8, 64),
    (1, 4, 128),
    (1, 2, 64),
    (1, 2, 256),
)
_TRIAL_FLAT_K_TILES: tuple[Triple, ...] = ((1, 16, 16), (1, 2, 64))
_PAIRS_SEARCHED = 4

TilePair = tuple[int, Tile, Tile]  # These are the merged groups, and the tiles of the input and of the gradient.


class Candidate(NamedTuple):
    kernel: WgradKernel
    schedule: Schedule


class Choices(NamedTuple):
    """What the search decides about a wgrad kernel. Flags are 0 or 1, so that all of it is whole numbers."""

    im2col_depth: int
    im2col_rows: int
    im2col_columns: int
    merged_groups: int
    shifts_gradient: int
    input_chunks: int
    gradient_chunks: int
    tile_planes: int
    tile_rows: int
    tile_columns: int
    wgmma: int
    producers: int
    consumers: int
    m_warps: int
    producer_registers: int


def _k_tiles(
    problem: WgradProblem, usual: Sequence[Triple] = _K_TILES, flat: Sequence[Triple] = _FLAT_K_TILES
) -> list[Triple]:
    return [*usual, *(flat if problem.gradient.size[0] == 1 else ())]


def _for_transposed_reads(tile: Tile) -> Tile:
    """Skews a float32 tile, because lanes read two of its chunks at once, which must lie on different banks."""
    return replace(tile, load_lanes=gcd(tile.load_lanes, 2), skew=4) if tile.element == "float32" else tile


_PairChoice = tuple[tuple[bool, bool, bool], int, bool, int, int]  # These are the first seven fields of `Choices`.


def _pair_choices(problem: WgradProblem, last_resort: bool) -> Iterator[_PairChoice]:
    c, element = problem.convolution, problem.input.element_bytes
    im2cols = [(rows and columns, rows, columns) for rows, columns in im2col_choices(c)]
    # Row taps can shift the gradient in place of the input, which makes N wider.
    can_shift = c.kernel[1] > 1 and c.stride[1] == c.dilation[1] == 1 and problem.input.prologue.edges[1] == "Zeros"
    for im2col, merged in combinations(
        [(True, True, True)] if last_resort else im2cols, merge_choices(c, MERGED_WIDTHS[:2])
    ):
        cells = ceil_div(prod(compress(c.kernel, im2col)) * merged * c.group_inputs * element, CELL_BYTES)
        for shifts_gradient, chunks, channels in combinations(
            [False, True] if can_shift and not im2col[1] else [False],
            even_sizes(cells, (2, 4, 8)),
            even_sizes(merged * c.group_outputs, (16, 32, 64, 128), 8),
        ):
            if channels * (c.kernel[1] if shifts_gradient else 1) <= 8 * _MOST_N_BLOCKS:
                yield im2col, merged, shifts_gradient, chunks, channels * element // CELL_BYTES


def _tile_pair(problem: WgradProblem, choice: _PairChoice) -> TilePair:
    c, common = problem.convolution, (problem.tf32_parts, problem.index)
    im2col, merged, shifts_gradient, chunks, gradient_chunks = choice
    planes, rows, columns = axes_of(c, im2col)
    input_rows, gradient_rows = (Axis(), replace(rows, transposed=True)) if shifts_gradient else (rows, Axis())
    tile = tile_over(problem.input, (planes, input_rows, columns), merged * c.group_inputs, chunks, *common)
    axes = Axis(), gradient_rows, Axis()
    gradient = tile_over(problem.gradient, axes, merged * c.group_outputs, gradient_chunks, *common)
    return (
        merged,
        _for_transposed_reads(tile),
        _for_transposed_reads(replace(gradient, chunks_in_rows=shifts_gradient)),
    )


def _tile_pairs(problem: WgradProblem, last_resort: bool) -> list[TilePair]:
    return [_tile_pair(problem, choice) for choice in _pair_choices(problem, last_resort)]


def _warp_layouts(tile: Tile, gradient: Tile, gpu: Gpu) -> Iterator[WarpLayout]:
    """Yields the warp layouts that fit in registers. wgmma is offered only for 16 bits, which it can transpose."""
    columns, is_float32 = n_blocks(gradient), tile.element == "float32"
    loops = {"mma.sync": [(2, 1), (2, 2), (2, 4), (2, 8)]}
    if gpu.main_loop == "wgmma" and not is_float32:
        loops["wgmma"] = [(2, 4), (2, 8), (3, 12)]
    for main_loop, shapes in loops.items():
        for (consumers, m_warps), producers in combinations(shapes, producer_choices(tile, gradient)):
            splits = gpu.register_splits(producers, consumers)
            copied = [side for side in (tile, gradient) if side.copied]
            splits = tuple(split for split in splits if all(side.largest_batch(split.producer) for side in copied))
            for registers in splits[-1:] if tile.copied and gradient.copied else splits[: 1 + (consumers < 3)]:
                free = registers.consumer - _CONSUMER_BASE_REGISTERS
                if main_loop == "wgmma":
                    most = free // (4 * columns + 9)
                else:
                    most = (free - tile.tf32_parts * (2 * columns + 12)) // (4 * columns + 1 + is_float32)
                if most > 0 or columns <= 2:
                    (warp_m_tiles,) = even_sizes(ceil_div(m_tiles(tile), m_warps), (max(1, most),))
                    batch = 1 if main_loop == "mma.sync" else 4 if warp_m_tiles * (4 * columns + 17) <= free else 2
                    yield WarpLayout(main_loop, producers, consumers, m_warps, warp_m_tiles, batch, registers)


def _loading(
    tile: Tile, gradient: Tile, stages: int, warpgroups: int, registers: int
) -> tuple[Producers, Tile, Tile] | None:
    """Returns the producers and both tiles with their batches, or None if registers are too few."""
    batch = min(tile.largest_batch(registers), gradient.largest_batch(registers))
    if batch < 1:
        return None
    producers = split_producers(warpgroups, tile, stages, batch)
    threads = producers.group_threads
    return producers, batched(tile, threads, registers), batched(gradient, threads, registers)


def _fitting(
    problem: WgradProblem, gpu: Gpu, pair: TilePair, warp_layouts: Sequence[WarpLayout], k_tiles: Sequence[Triple]
) -> Iterator[Candidate]:
    merged, *unsized = pair
    for planes, rows, columns in k_tiles if warp_layouts else ():
        tile, gradient = (sized(each, planes, rows, columns) for each in unsized)
        stages = stage_count(gpu.shared_bytes - BARRIER_BYTES, tile.bytes + gradient.bytes)
        if stages < 2:
            continue
        roles = {(warps.producers, warps.registers.producer) for warps in warp_layouts}
        loadings = {role: _loading(tile, gradient, stages, *role) for role in roles}
        for warps in warp_layouts:
            loading = loadings[warps.producers, warps.registers.producer]
            if loading and k_blocks(tile) % (warps.split_k_warps * warps.k_block_batch) == 0:
                producers, *sides = loading
                kernel = WgradKernel(problem.convolution, sides[0], sides[1], merged, warps, stages, producers)
                yield Candidate(kernel, cost.wgrad_schedule(problem, gpu, kernel))


def _tilings(
    problem: WgradProblem, gpu: Gpu, pairs: Iterable[TilePair], k_tiles: Sequence[Triple]
) -> Iterator[Candidate]:
    for pair in pairs:
        yield from _fitting(problem, gpu, pair, list(_warp_layouts(pair[1], pair[2], gpu)), k_tiles)


def candidates(problem: WgradProblem, gpu: Gpu) -> Iterator[Candidate]:
    """Yields every kernel that should fit in registers and shared memory."""
    return _tilings(problem, gpu, _tile_pairs(problem, last_resort=False), _k_tiles(problem))


def shortlist(problem: WgradProblem, gpu: Gpu, last_resort: bool) -> list[Candidate]:
    """Returns the best kernel of each promising pair. The last resort is im2col on all axes, which fits any filter."""

    def trial(pair: TilePair) -> float:
        k_tiles = _k_tiles(problem, _TRIAL_K_TILES, _TRIAL_FLAT_K_TILES)
        return min((each.schedule.seconds for each in _tilings(problem, gpu, [pair], k_tiles)), default=inf)

    pairs = _tile_pairs(problem, last_resort)
    promising = pairs if last_resort else sorted(pairs, key=trial)[:_PAIRS_SEARCHED]
    tilings = [list(_tilings(problem, gpu, [pair], _k_tiles(problem))) for pair in promising]
    return [min(each, key=lambda candidate: candidate.schedule.seconds) for each in tilings if each]


def _warps_choice(warps: WarpLayout) -> tuple[int, ...]:
    return warps.main_loop == "wgmma", warps.producers, warps.consumers, warps.m_warps, warps.registers.producer


def choices_of(kernel: WgradKernel) -> Choices:
    tile, gradient = kernel.input, kernel.gradient
    im2col = tile.planes.im2col, tile.rows.im2col, tile.columns.im2col
    pair = *im2col, kernel.merged_groups, gradient.chunks_in_rows, tile.chunks, gradient.chunks
    k_tile = tile.tile_planes, tile.tile_rows, tile.tile_columns
    return Choices._make((*pair, *k_tile, *_warps_choice(kernel.warps)))


def rebuild(problem: WgradProblem, gpu: Gpu, choices: Choices) -> Candidate | None:
    """Returns the kernel that these choices give, after all the checks that the search makes of a kernel."""
    depth, rows, columns, merged, shifts_gradient, chunks, gradient_chunks, *rest = choices
    choice = (bool(depth), bool(rows), bool(columns)), merged, bool(shifts_gradient), chunks, gradient_chunks
    if not any(choice in _pair_choices(problem, last_resort) for last_resort in (False, True)):
        return None
    pair, k_tiles = _tile_pair(problem, choice), [k_tile for k_tile in _k_tiles(problem) if list(k_tile) == rest[:3]]
    warp_layouts = [each for each in _warp_layouts(pair[1], pair[2], gpu) if list(_warps_choice(each)) == rest[3:]]
    return next(_fitting(problem, gpu, pair, warp_layouts, k_tiles), None)
