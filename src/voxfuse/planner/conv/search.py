"""Lists the convolution kernels that can run a problem, and picks the one with the lowest estimate."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import compress
from itertools import product as combinations
from math import gcd, inf, prod
from operator import itemgetter
from typing import NamedTuple

from voxfuse.ir.layout import CHANNEL, COLUMN
from voxfuse.ir.problem import RegionProblem, Schedule
from voxfuse.ir.region import Region
from voxfuse.planner.arch import Gpu, Registers
from voxfuse.planner.conv import cost
from voxfuse.planner.conv.epilogue import Epilogue
from voxfuse.planner.conv.hidden import CHUNK_CHANNELS, HiddenLoop, block_channel_choices
from voxfuse.planner.conv.kernel import Arrangement, ConvKernel, Gemm, k_tile_weight_bytes
from voxfuse.planner.tile import (
    BARRIER_BYTES,
    CELL_BYTES,
    MERGED_WIDTHS,
    Axis,
    Tile,
    axes_of,
    batched,
    ceil_div,
    even_sizes,
    im2col_choices,
    merge_choices,
    producer_choices,
    round_up,
    split_producers,
    stage_count,
    tile_over,
)

_LARGEST_N = 256
_CONSUMER_BASE_REGISTERS = 18
# The main loop is unrolled, and compile time grows with it.
_MOST_INSTRUCTIONS = {"wgmma": 320, "mma.sync": 1200}
_GEMMS_SEARCHED = 5
_SLACK_BYTES = 1024  # kernels/conv/kernel.cuh says why a tile of one chunk needs these.
_WRAPPED_WIDTHS = (20, 40, 80)
_WINOGRAD_CHANNELS = 96
_SPILLED_REGISTERS = 2


class _Shapes(NamedTuple):
    """The counts, down and across, of m-tiles in a warpgroup and of consumers in a block."""

    tiles: tuple[tuple[int, int], ...]
    consumers: tuple[tuple[int, int], ...]


_ALL_SHAPES = _Shapes(
    ((1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (4, 1), (1, 4), (2, 4)),
    ((1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (4, 1)),
)
_TRIAL_SHAPES = _Shapes(((1, 1), (1, 2), (2, 2)), ((1, 1), (2, 1), (1, 2), (3, 1)))


class Candidate(NamedTuple):
    kernel: ConvKernel
    schedule: Schedule


class Choices(NamedTuple):
    """What the search decides about a convolution kernel. Flags are 0 or 1, so that all of it is whole numbers."""

    im2col_depth: int
    im2col_rows: int
    im2col_columns: int
    merged_groups: int
    chunks: int
    block_channels: int
    winograd: int
    flat_tiles: int
    m_tiles_down: int
    m_tiles_across: int
    consumers_down: int
    consumers_across: int
    pitch: int
    buffered: int
    producers: int


def _depth_choices(axis: Axis) -> list[bool]:
    """Returns the choices of im2col along the depth. Without it, each iteration must finish the same accumulators."""
    accumulator_gap = axis.dilation if axis.kernel > 1 else 1
    if (axis.transposed or axis.stride == 1) and axis.stride % accumulator_gap == 0:
        return [False] if axis.kernel == 1 else [False, True]
    return [True]


def suits_winograd(problem: RegionProblem) -> bool:
    """It rounds its operands once more, so only 16-bit layers that are bound by multiplication may use it."""
    convolution, input = problem.convolution, problem.input
    has_three_taps = (convolution.kernel[0], convolution.stride[0], convolution.dilation[0]) == (3, 1, 1)
    is_wide = min(convolution.group_inputs, convolution.group_outputs) >= _WINOGRAD_CHANNELS
    is_copied = input.element_bytes == 2 and gcd(input.vector_length(CHANNEL), convolution.group_inputs) > 1
    return has_three_taps and is_wide and is_copied and problem.size[0] > 1


_GemmChoice = tuple[tuple[bool, bool, bool], int, int, int, bool]  # These are the first seven fields of `Choices`.


def _gemm_choices(problem: RegionProblem, last_resort: bool) -> Iterator[_GemmChoice]:
    convolution, one_n_tile = problem.region.convolution, problem.region.needs_all_channels
    if convolution.hidden:
        chunks = problem.input.shape[CHANNEL] // CHUNK_CHANNELS
        for block_channels in block_channel_choices(convolution.hidden, convolution.out_channels):
            yield (False, False, False), 1, chunks, block_channels, False
        return
    depths = _depth_choices(axes_of(convolution, (False, False, False))[0])
    im2cols = [(depth, *rest) for depth in depths for rest in im2col_choices(convolution)]
    for im2col, merged in combinations(
        [(True, True, True)] if last_resort else im2cols,
        [convolution.groups] if one_n_tile else merge_choices(convolution, MERGED_WIDTHS),
    ):
        inputs, outputs = merged * convolution.group_inputs, merged * convolution.group_outputs
        taps = prod(compress(convolution.kernel, im2col))
        cells = ceil_div(taps * inputs * problem.input.element_bytes, CELL_BYTES)
        blocks = [round_up(outputs, 8)] if one_n_tile else even_sizes(outputs, (8, 16, 32, 48, 64, 96, 128, 256), 8)
        for chunks, block_channels in combinations(even_sizes(cells, (1, 2, 4, 8)), blocks):
            if block_channels * (1 if im2col[0] else convolution.kernel[0]) <= _LARGEST_N:
                yield im2col, merged, chunks, block_channels, False
        if im2col == (True, False, False) and suits_winograd(problem):
            cells = ceil_div(inputs * problem.input.element_bytes, CELL_BYTES)
            widths = blocks if one_n_tile else even_sizes(outputs, (64, 96, 128, 160, 192), 16)
            for chunks, block_channels in combinations(even_sizes(cells, (2, 4, 8)), widths):
                if block_channels <= _LARGEST_N:
                    yield im2col, merged, chunks, block_channels, True


def _gemm(problem: RegionProblem, choice: _GemmChoice) -> Gemm:
    convolution, (im2col, merged, chunks, block_channels, winograd) = problem.region.convolution, choice
    depth, rows, columns = axes_of(convolution, im2col)
    axes = (depth if depth.im2col and not winograd else Axis(), rows, columns)
    channels = merged * problem.input.shape[CHANNEL] // convolution.groups
    tile = tile_over(problem.input, axes, channels, chunks, problem.tf32_parts, problem.index)
    hidden = HiddenLoop(convolution.hidden, block_channels) if convolution.hidden else None
    return Gemm(depth, tile, convolution.groups, convolution.group_outputs, merged, block_channels, winograd, hidden)


def _gemms(problem: RegionProblem, last_resort: bool) -> Iterator[Gemm]:
    return (_gemm(problem, choice) for choice in _gemm_choices(problem, last_resort))


def _only_stores(region: Region) -> bool:
    """Returns whether the epilogue computes nothing, apart from adding a bias."""
    operations = {expr.operation for expr in region.exprs}
    return operations <= {"convolution", "operand", "Add"} and all(output.is_store for output in region.outputs)


def _consumer_registers(gpu: Gpu, gemm: Gemm, tiles: int, epilogue: Epilogue) -> int:
    base = _CONSUMER_BASE_REGISTERS + gpu.spare_registers
    if gemm.hidden:
        return base + gemm.hidden.registers(tiles) + (0 if gemm.hidden.layer.products else epilogue.visitor_registers)
    accumulators = tiles * gemm.phases * gemm.width // 2 * (1 + gemm.winograd)
    # wgmma needs a spare m-tile to roll the accumulators through, or ptxas serialises it. mma.sync holds its operands.
    spare = gemm.width // 2 * (gemm.rolling_accumulators > 1) if gpu.main_loop == "wgmma" else gemm.width // 2 + 32
    arithmetic, region = epilogue.arithmetic_registers, epilogue.problem.region
    if gemm.winograd and gpu.main_loop == "wgmma":
        # Its sums are dead once they are finished, so pointwise arithmetic works in their place. A few values may
        # spill between its long main loops, which costs far less than a smaller tile would.
        arithmetic = arithmetic // 2 if region.reduces_channels_or_rows else -_SPILLED_REGISTERS
    elif gemm.skips_taps and gpu.main_loop == "wgmma":
        arithmetic //= 4  # No sums roll on to the next plane, so most of the arithmetic works in their place.
    elif gpu.main_loop == "mma.sync" and _only_stores(region):
        arithmetic = 0  # The registers of the main loop's operands are free by then, and suffice.
    return base + accumulators * gemm.tile.tf32_parts + spare // 2 + arithmetic + epilogue.visitor_registers


def _pipeline(gpu: Gpu, gemm: Gemm, tile: Tile, scratch: int) -> tuple[bool, int, int]:
    """Returns whether the weights are resident, the number of stages, and the bytes of shared memory in all."""
    weights = k_tile_weight_bytes(gemm, gemm.mma_count(tile.strands))
    scratch += _SLACK_BYTES * (tile.chunks == 1)
    room = gpu.shared_bytes - BARRIER_BYTES - scratch
    inputs = gemm.input_tiles * tile.bytes
    resident = gemm.k_tiles * weights + min(3, gemm.k_tiles + 1) * inputs <= room
    fixed, stage = (gemm.k_tiles * weights, inputs) if resident else (0, inputs + weights)
    stages = stage_count(room - fixed, stage)
    return resident, stages, BARRIER_BYTES + scratch + fixed + stages * stage


def _suits_hidden_loop(loop: HiddenLoop, block: Arrangement) -> bool:
    """The warps of a kernel for products all walk the tile's cells in order, so those must be its positions."""
    is_in_order = block.m_tiles_across == 1 and not block.pitch
    return not loop.layer.products or (is_in_order and loop.split_k_warps(block.consumers) > 0)


def _kernel(
    gpu: Gpu, gemm: Gemm, arrangement: Arrangement, epilogue: Epilogue, warpgroups: int, registers: Registers
) -> ConvKernel | None:
    tile = arrangement.sized(gemm.tile)
    scratch = epilogue.scratch_bytes + epilogue.row_exchange_bytes * (arrangement.consumers_across > 1)
    resident, stages, shared_bytes = _pipeline(gpu, gemm, tile, arrangement.consumers * scratch)
    batch = tile.largest_batch(registers.producer)
    if stages < 2 or batch < 1 or (gemm.hidden and not (resident and _suits_hidden_loop(gemm.hidden, arrangement))):
        return None
    producers = split_producers(warpgroups, tile, stages, batch)
    region, tile = epilogue.problem.region, batched(tile, producers.group_threads, registers.producer)
    return ConvKernel(
        region,
        "mma.sync" if gemm.hidden else gpu.main_loop,
        gemm,
        arrangement,
        tile,
        epilogue.visitors,
        resident,
        stages,
        producers,
        registers,
        shared_bytes,
    )


def _can_wrap(gemm: Gemm) -> bool:
    return gemm.tile.rows.entry_stride == gemm.tile.columns.entry_stride == 1


def _warpgroups(
    problem: RegionProblem, gemm: Gemm, may_wrap: bool, shapes: _Shapes
) -> Iterator[tuple[Arrangement, bool]]:
    """Yields each way to lay out one warpgroup's m-tiles, and whether its stores go through shared memory."""
    outputs = zip(problem.region.outputs, problem.outputs, strict=True)
    bufferings = [False, True] if any(o.is_store and layout.strides[COLUMN] == 1 for o, layout in outputs) else [False]
    columns = gemm.tile.columns
    positions_across = ceil_div(problem.size[2], columns.phases)
    for flat, shape, buffered in combinations([False, True][: 1 + (positions_across > 32)], shapes.tiles, bufferings):
        yield Arrangement(flat, *shape), buffered
    if may_wrap and _can_wrap(gemm) and positions_across % 16:
        for tiles, width in combinations(
            sorted({down for down, _ in shapes.tiles}), even_sizes(positions_across, _WRAPPED_WIDTHS)
        ):
            yield Arrangement(True, tiles, 1, pitch=width + columns.halo), False


def _holds_a_row(warpgroup: Arrangement, down: int, across: int) -> bool:
    """Returns whether wrapping warpgroups lie one below the other, and cover at least one whole row together."""
    return across == 1 and 64 * warpgroup.m_tiles * down >= warpgroup.pitch


def _blocks(problem: RegionProblem, gemm: Gemm, warpgroup: Arrangement, shapes: _Shapes) -> Iterator[Arrangement]:
    """Yields the ways to put several such warpgroups side by side, so that none of them is idle."""
    fragment, (_, rows, columns) = warpgroup.fragment(gemm), problem.size
    for down, across in shapes.consumers:
        if warpgroup.pitch:
            fits = _holds_a_row(warpgroup, down, across)
        else:
            fits = (down - 1) * fragment.group_rows < rows and (across - 1) * fragment.group_columns < columns
        if fits:
            yield Arrangement(
                warpgroup.flat_tiles, warpgroup.m_tiles_down, warpgroup.m_tiles_across, down, across, warpgroup.pitch
            )


def _fitting(
    problem: RegionProblem,
    gpu: Gpu,
    gemm: Gemm,
    warpgroup: Arrangement,
    buffered: bool,
    blocks: Iterable[Arrangement],
    may_spill: bool,
) -> Iterator[Candidate]:
    """Yields a kernel for each of the blocks that fits. They are all made of warpgroups like this one."""
    if warpgroup.m_tiles * gemm.phases * gemm.width // 2 > 256:
        return
    # With more than 128 sums in several m-tiles, ptxas spills Winograd's two sets and serialises wgmma.
    if gemm.winograd and warpgroup.m_tiles * gemm.phases > 1 and warpgroup.m_tiles * gemm.phases * gemm.width > 128:
        return
    per_mma = gemm.passes * (1 if gpu.main_loop == "wgmma" else gemm.width // 8)
    instructions, fragment = (
        gemm.mma_count(warpgroup.m_tiles_across) * warpgroup.m_tiles * per_mma,
        warpgroup.fragment(gemm),
    )
    if instructions > _MOST_INSTRUCTIONS[gpu.main_loop] or not all(map(fragment.holds, problem.region.windows)):
        return
    epilogue = Epilogue(problem, fragment, gemm.merged_outputs, buffered)
    needed = 0 if may_spill else _consumer_registers(gpu, gemm, warpgroup.m_tiles, epilogue)
    for arrangement, producers in combinations(blocks, (1,) if may_spill else producer_choices(gemm.tile)):
        spans_rows = not fragment.flat and arrangement.consumers_across * fragment.group_columns >= problem.size[2]
        if problem.region.reduces_rows and not spans_rows:
            continue
        splits = gpu.register_splits(producers, arrangement.consumers)
        # A producer that only copies needs few registers, and Winograd's consumers can use all the others.
        splits = splits[::-1] if gemm.winograd and not gemm.tile.prologue.has_exprs else splits
        registers = next((split for split in splits if split.consumer >= needed), None)
        if registers and (kernel := _kernel(gpu, gemm, arrangement, epilogue, producers, registers)):
            yield Candidate(kernel, cost.region_schedule(problem, gpu, kernel, epilogue))


def _may_be_last_resort(problem: RegionProblem, block: Arrangement) -> bool:
    """It has one consumer, unless it takes several to span a row that is reduced."""
    return block.consumers == 1 or (block.consumers_down == 1 and problem.region.reduces_rows)


def _tilings(
    problem: RegionProblem, gpu: Gpu, gemm: Gemm, shapes: _Shapes = _ALL_SHAPES, last_resort: bool = False
) -> Iterator[Candidate]:
    """Yields the kernels of one GEMM. The last resort may spill registers."""
    for warpgroup, buffered in _warpgroups(problem, gemm, not last_resort, shapes):
        blocks = _blocks(problem, gemm, warpgroup, shapes)
        blocks = (block for block in blocks if not last_resort or _may_be_last_resort(problem, block))
        yield from _fitting(problem, gpu, gemm, warpgroup, buffered, blocks, may_spill=last_resort)


def candidates(problem: RegionProblem, gpu: Gpu) -> Iterator[Candidate]:
    """Yields every kernel that should fit in registers and shared memory."""
    for gemm in _gemms(problem, last_resort=False):
        yield from _tilings(problem, gpu, gemm)


def _promising_gemms(problem: RegionProblem, gpu: Gpu) -> list[Gemm]:
    """Returns the GEMMs that do best on a few arrangements, which takes a fraction of the time that all of them do."""
    trials, lowest = [], inf
    bounded = [(cost.least_seconds(problem, gpu, each), each) for each in _gemms(problem, last_resort=False)]
    for bound, gemm in sorted(bounded, key=itemgetter(0)):
        if bound >= lowest:
            break
        found = [] if problem.region.reduces_rows else list(_tilings(problem, gpu, gemm, _TRIAL_SHAPES))
        # A reduced row or a pooling window may fit only arrangements that the trial leaves out.
        if not found and (problem.region.reduces_rows or problem.region.windows):
            found = list(_tilings(problem, gpu, gemm))
        trials.append((min((each.schedule.seconds for each in found), default=inf), gemm))
        lowest = min(lowest, trials[-1][0])
    trials.sort(key=itemgetter(0))
    return [gemm for _, gemm in (trials[:_GEMMS_SEARCHED] if lowest < inf else trials)]


def shortlist(problem: RegionProblem, gpu: Gpu, last_resort: bool) -> list[Candidate]:
    """Returns the best kernel of each promising GEMM. The last resort is im2col on all axes, which fits any filter."""
    gemms = _gemms(problem, last_resort) if last_resort else _promising_gemms(problem, gpu)
    tilings = [list(_tilings(problem, gpu, gemm, last_resort=last_resort)) for gemm in gemms]
    return [min(each, key=lambda candidate: candidate.schedule.seconds) for each in tilings if each]


def choices_of(kernel: ConvKernel) -> Choices:
    gemm, tile = kernel.gemm, kernel.tile
    im2col = gemm.depth.im2col, tile.rows.im2col, tile.columns.im2col
    buffered = any(visitor.kind == "BufferedStore" for visitor in kernel.visitors)
    return Choices._make(
        (
            *im2col,
            gemm.merged_groups,
            tile.chunks,
            gemm.block_channels,
            gemm.winograd,
            *astuple(kernel.arrangement),
            buffered,
            kernel.producers.warpgroups,
        )
    )


def _is_offered(gemm: Gemm, block: Arrangement, buffered: bool) -> bool:
    """Returns whether the search would try this arrangement on a volume of some size."""
    consumers = block.consumers_down, block.consumers_across
    if (block.m_tiles_down, block.m_tiles_across) not in _ALL_SHAPES.tiles or consumers not in _ALL_SHAPES.consumers:
        return False
    if not block.pitch:
        return True
    has_width = 0 < block.pitch - gemm.tile.columns.halo <= max(_WRAPPED_WIDTHS)
    is_plain = block.flat_tiles and block.m_tiles_across == 1 and not buffered
    return has_width and is_plain and _can_wrap(gemm) and _holds_a_row(block, *consumers)


def rebuild(problem: RegionProblem, gpu: Gpu, choices: Choices) -> Candidate | None:
    """Returns the kernel that these choices give, after all the checks that the search makes of a kernel."""
    depth, rows, columns, merged, chunks, block_channels, winograd, flat, *shape, buffered, producers = choices
    choice = (bool(depth), bool(rows), bool(columns)), merged, chunks, block_channels, bool(winograd)
    block = Arrangement(bool(flat), *shape)
    for last_resort in (False, True) if _may_be_last_resort(problem, block) and not block.pitch else (False,):
        if choice in _gemm_choices(problem, last_resort):
            gemm = _gemm(problem, choice)
            if not _is_offered(gemm, block, bool(buffered)):
                return None
            for found in _fitting(problem, gpu, gemm, block, bool(buffered), [block], may_spill=last_resort):
                if found.kernel.producers.warpgroups == producers:
                    return found
    return None
