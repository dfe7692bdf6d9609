"""Lists the kernels that can compute a weight gradient, and picks the one with the lowest estimate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from itertools import product as combinations
from math import gcd, inf, prod
from typing import Any, NamedTuple

from voxfuse.ir.problem import Schedule, WgradProblem
from voxfuse.ir.region import Triple
from voxfuse.planner import cost
from voxfuse.planner.arch import Gpu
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
    consumers: int
    m_warps: int
    producer_registers: int


def _for_transposed_reads(tile: Tile) -> Tile:
    """Lanes read float32 channels from two chunks at once, which must lie on different banks."""
    return replace(tile, load_lanes=gcd(tile.load_lanes, 2), skew=4) if tile.element == "float32" else tile


_PairChoice = tuple[tuple[bool, bool, bool], int, bool, int, int]  # These are the first seven fields of `Choices`.


def _pair_choices(problem: WgradProblem, last_resort: bool) -> Iterator[_PairChoice]:
    c, element = problem.convolution, problem.input.element_bytes
    gatherings = [(rows and columns, rows, columns) for rows, columns in gather_choices(c)]
    # Row taps can shift the gradient in place of the input, which makes N wider.
    can_shift = c.kernel[1] > 1 and c.stride[1] == c.dilation[1] == 1 and problem.input.prologue.edges[1] == "Zeros"
    for gathered, bundled in combinations(
        [(True, True, True)] if last_resort else gatherings, bundle_choices(c, BUNDLE_WIDTHS[:2])
    ):
        cells = ceil_div(prod(compress(c.kernel, gathered)) * bundled * c.group_inputs * element, CELL_BYTES)
        for shifts_gradient, chunks, channels in combinations(
            [False, True] if can_shift and not gathered[1] else [False],
            even_shares(cells, (2, 4, 8)),
            even_shares(bundled * c.group_outputs, (16, 32, 64, 128), 8),
        ):
            if channels * (c.kernel[1] if shifts_gradient else 1) <= 8 * _MOST_COLUMN_TILES:
                yield gathered, bundled, shifts_gradient, chunks, channels * element // CELL_BYTES


def _tile_pair(problem: WgradProblem, choice: _PairChoice) -> TilePair:
    c, common = problem.convolution, (problem.terms, problem.index)
    gathered, bundled, shifts_gradient, chunks, gradient_chunks = choice
    planes, rows, columns = axes_of(c, gathered)
    input_rows, gradient_rows = (Axis(), replace(rows, transposed=True)) if shifts_gradient else (rows, Axis())
    tile = tile_over(problem.input, (planes, input_rows, columns), bundled * c.group_inputs, chunks, *common)
    axes = Axis(), gradient_rows, Axis()
    gradient = tile_over(problem.gradient, axes, bundled * c.group_outputs, gradient_chunks, *common)
    return (
        bundled,
        _for_transposed_reads(tile),
        _for_transposed_reads(replace(gradient, chunks_in_rows=shifts_gradient)),
    )


def _tile_pairs(problem: WgradProblem, last_resort: bool) -> list[TilePair]:
    return [_tile_pair(problem, choice) for choice in _pair_choices(problem, last_resort)]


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


def _fitting(
    problem: WgradProblem, gpu: Gpu, pair: TilePair, sharings: Sequence[Sharing], bricks: Sequence[Triple]
) -> Iterator[Candidate]:
    bundled, *unsized = pair
    for planes, rows, columns in bricks if sharings else ():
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
                yield Candidate(kernel, cost.wgrad_schedule(problem, gpu, kernel))


def _tilings(
    problem: WgradProblem, gpu: Gpu, pairs: Iterable[TilePair], bricks: Sequence[Triple]
) -> Iterator[Candidate]:
    for pair in pairs:
        yield from _fitting(problem, gpu, pair, list(_sharings(pair[1], pair[2], gpu)), bricks)


def candidates(problem: WgradProblem, gpu: Gpu) -> Iterator[Candidate]:
    """Yields every kernel that should fit in registers and shared memory."""
    return _tilings(problem, gpu, _tile_pairs(problem, last_resort=False), _BRICKS)


def best(problem: WgradProblem, gpu: Gpu) -> Candidate:
    """Returns the kernel with the lowest estimate. The last resort is im2col on every axis, which fits any filter."""

    def trial(pair: TilePair) -> float:
        return min((each.schedule.seconds for each in _tilings(problem, gpu, [pair], _TRIAL_BRICKS)), default=inf)

    promising = sorted(_tile_pairs(problem, last_resort=False), key=trial)[:_PAIRS_SEARCHED]
    found = list(_tilings(problem, gpu, promising, _BRICKS))
    found = found or list(_tilings(problem, gpu, _tile_pairs(problem, last_resort=True), _BRICKS))
    return min(found, key=lambda each: each.schedule.seconds)


def _sharing_choice(sharing: Sharing) -> tuple[int, ...]:
    return sharing.main_loop == "wgmma", sharing.consumers, sharing.unit_warps, sharing.registers.loader


def choices_of(kernel: WgradKernel) -> Choices:
    tile, gradient = kernel.input, kernel.gradient
    gathered = tile.planes.gathered, tile.rows.gathered, tile.columns.gathered
    pair = *gathered, kernel.bundled_groups, gradient.chunks_in_rows, tile.chunks, gradient.chunks
    brick = tile.site_planes, tile.site_rows, tile.site_columns
    return Choices._make((*pair, *brick, *_sharing_choice(kernel.sharing)))


def rebuild(problem: WgradProblem, gpu: Gpu, choices: Choices) -> Candidate | None:
    """Returns the kernel that these choices give, after all the checks that the search makes of a kernel."""
    depth, rows, columns, bundled, shifts_gradient, chunks, gradient_chunks, *rest = choices
    choice = (bool(depth), bool(rows), bool(columns)), bundled, bool(shifts_gradient), chunks, gradient_chunks
    if not any(choice in _pair_choices(problem, last_resort) for last_resort in (False, True)):
        return None
    pair, bricks = _tile_pair(problem, choice), [brick for brick in _BRICKS if list(brick) == rest[:3]]
    sharings = [each for each in _sharings(pair[1], pair[2], gpu) if list(_sharing_choice(each)) == rest[3:]]
    return next(_fitting(problem, gpu, pair, sharings, bricks), None)


def plan_wgrad(problem: WgradProblem, gpu: Gpu) -> Any:
    """This is the former name of `voxfuse.ops.plans.best_plan`, which the graph's passes still call."""
    from voxfuse.ops.plans import best_plan

    return best_plan(problem, gpu)
