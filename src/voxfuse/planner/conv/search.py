"""Lists the convolution kernels that can run a problem, and picks the one with the lowest estimate."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import compress
from itertools import product as combinations
from math import inf, prod
from operator import itemgetter
from typing import Any, NamedTuple

from voxfuse.ir.layout import COLUMN
from voxfuse.ir.problem import RegionProblem, Schedule
from voxfuse.planner import cost
from voxfuse.planner.arch import Gpu, Registers
from voxfuse.planner.conv.epilogue import Epilogue
from voxfuse.planner.conv.kernel import Arrangement, ConvKernel, Product, slice_weight_bytes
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
    round_up,
    stage_count,
    team_count,
    tile_over,
)

_WIDEST_PRODUCT = 256
_CONSUMER_BASE_REGISTERS = 18
# The main loop is unrolled, and compile time grows with it.
_MOST_INSTRUCTIONS = {"wgmma": 320, "mma.sync": 1200}
_PRODUCTS_SEARCHED = 4
_SLACK_BYTES = 1024  # see convolve.cuh
_WRAPPED_WIDTHS = (20, 40, 80)


class _Shapes(NamedTuple):
    """Down and across."""

    tiles: tuple[tuple[int, int], ...]
    consumers: tuple[tuple[int, int], ...]


_ALL_SHAPES = _Shapes(
    ((1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (4, 1), (1, 4), (2, 4)),
    ((1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (4, 1)),
)
_TRIAL_SHAPES = _Shapes(((1, 1), (1, 2), (2, 2)), ((1, 1), (2, 1), (3, 1)))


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
    flat_tiles: int
    tiles_down: int
    tiles_across: int
    consumers_down: int
    consumers_across: int
    pitch: int
    staged: int


def _depth_choices(axis: Axis) -> list[bool]:
    """Whether depth taps are gathered. Streaming needs every step to finish the same slots."""
    slot_gap = axis.dilation if axis.kernel > 1 else 1
    if (axis.transposed or axis.stride == 1) and axis.stride % slot_gap == 0:
        return [False] if axis.kernel == 1 else [False, True]
    return [True]


_GemmChoice = tuple[tuple[bool, bool, bool], int, int, int]  # These are the first six fields of `Choices`.


def _gemm_choices(problem: RegionProblem, last_resort: bool) -> Iterator[_GemmChoice]:
    convolution, one_part = problem.region.convolution, problem.region.reduces_channels
    depths = _depth_choices(axes_of(convolution, (False, False, False))[0])
    gatherings = [(depth, *rest) for depth in depths for rest in gather_choices(convolution)]
    for gathered, bundled in combinations(
        [(True, True, True)] if last_resort else gatherings,
        [convolution.groups] if one_part else bundle_choices(convolution, BUNDLE_WIDTHS),
    ):
        inputs, outputs = bundled * convolution.group_inputs, bundled * convolution.group_outputs
        taps = prod(compress(convolution.kernel, gathered))
        cells = ceil_div(taps * inputs * problem.input.element_bytes, CELL_BYTES)
        blocks = [round_up(outputs, 8)] if one_part else even_shares(outputs, (8, 16, 32, 48, 64, 96, 128, 256), 8)
        for chunks, block_channels in combinations(even_shares(cells, (1, 2, 4, 8)), blocks):
            if block_channels * (1 if gathered[0] else convolution.kernel[0]) <= _WIDEST_PRODUCT:
                yield gathered, bundled, chunks, block_channels


def _product(problem: RegionProblem, choice: _GemmChoice) -> Product:
    convolution, (gathered, bundled, chunks, block_channels) = problem.region.convolution, choice
    depth, rows, columns = axes_of(convolution, gathered)
    axes = (depth if depth.gathered else Axis(), rows, columns)
    tile = tile_over(problem.input, axes, bundled * convolution.group_inputs, chunks, problem.terms, problem.index)
    return Product(depth, tile, convolution.groups, convolution.group_outputs, bundled, block_channels)


def _products(problem: RegionProblem, last_resort: bool) -> Iterator[Product]:
    return (_product(problem, choice) for choice in _gemm_choices(problem, last_resort))


def _consumer_registers(gpu: Gpu, product: Product, tiles: int, epilogue: Epilogue) -> int:
    accumulators = tiles * product.phases * product.width // 2
    # wgmma needs a spare m-tile to shift the slots through, or ptxas serialises it. mma.sync holds its operands.
    spare = product.width // 2 * (product.slots > 1) if gpu.main_loop == "wgmma" else product.width // 2 + 32
    return _CONSUMER_BASE_REGISTERS + accumulators * product.tile.terms + spare // 2 + epilogue.registers


def _ring(gpu: Gpu, product: Product, tile: Tile, scratch: int) -> tuple[bool, int, int]:
    """Whether the weights are resident, the stages, and the bytes of shared memory in all."""
    weights = slice_weight_bytes(product, product.count(tile.strands))
    scratch += _SLACK_BYTES * (tile.chunks == 1)
    room = gpu.shared_bytes - BARRIER_BYTES - scratch
    resident = tile.slices * weights + min(3, tile.slices + 1) * tile.bytes <= room
    fixed, stage = (tile.slices * weights, tile.bytes) if resident else (0, tile.bytes + weights)
    stages = stage_count(room - fixed, stage)
    return resident, stages, BARRIER_BYTES + scratch + fixed + stages * stage


def _kernel(
    gpu: Gpu, product: Product, arrangement: Arrangement, epilogue: Epilogue, registers: Registers
) -> ConvKernel | None:
    tile = arrangement.sized(product.tile)
    resident, stages, shared_bytes = _ring(gpu, product, tile, arrangement.consumers * epilogue.scratch_bytes)
    batch = tile.largest_batch(registers.loader)
    if stages < 2 or batch < 1:
        return None
    teams = team_count(tile, stages, batch)
    region, tile = epilogue.problem.region, tile.batched(teams, registers.loader)
    return ConvKernel(
        region,
        gpu.main_loop,
        product,
        arrangement,
        tile,
        epilogue.ports,
        resident,
        stages,
        teams,
        registers,
        shared_bytes,
    )


def _can_wrap(product: Product) -> bool:
    return product.tile.rows.entries_per_site == product.tile.columns.entries_per_site == 1


def _groups(
    problem: RegionProblem, product: Product, may_wrap: bool, shapes: _Shapes
) -> Iterator[tuple[Arrangement, bool]]:
    """The m-tiles of one warpgroup, and whether it stages its stores."""
    outputs = zip(problem.region.outputs, problem.outputs, strict=True)
    stagings = [False, True] if any(o.is_store and layout.strides[COLUMN] == 1 for o, layout in outputs) else [False]
    columns = product.tile.columns
    sites_across = ceil_div(problem.size[2], columns.phases)
    for flat, shape, staged in combinations([False, True][: 1 + (sites_across > 32)], shapes.tiles, stagings):
        yield Arrangement(flat, *shape), staged
    if may_wrap and _can_wrap(product) and sites_across % 16:
        for tiles, width in combinations(
            sorted({down for down, _ in shapes.tiles}), even_shares(sites_across, _WRAPPED_WIDTHS)
        ):
            yield Arrangement(True, tiles, 1, pitch=width + columns.halo), False


def _holds_a_row(group: Arrangement, down: int, across: int) -> bool:
    """Returns whether wrapping warpgroups lie one below the other, and cover at least one whole row together."""
    return across == 1 and 64 * group.tiles * down >= group.pitch


def _blocks(problem: RegionProblem, product: Product, group: Arrangement, shapes: _Shapes) -> Iterator[Arrangement]:
    """Several such warpgroups side by side, none of them idle."""
    fragment, (_, rows, columns) = group.fragment(product), problem.size
    for down, across in shapes.consumers:
        if group.pitch:
            fits = _holds_a_row(group, down, across)
        else:
            fits = (down - 1) * fragment.group_rows < rows and (across - 1) * fragment.group_columns < columns
        if fits:
            yield Arrangement(group.flat_tiles, group.tiles_down, group.tiles_across, down, across, group.pitch)


def _fitting(
    problem: RegionProblem,
    gpu: Gpu,
    product: Product,
    group: Arrangement,
    staged: bool,
    blocks: Iterable[Arrangement],
    may_spill: bool,
) -> Iterator[Candidate]:
    """Yields a kernel for each of the blocks that fits. They are all made of warpgroups like `group`."""
    if group.tiles * product.phases * product.width // 2 > 256:
        return
    per_product = product.passes * (1 if gpu.main_loop == "wgmma" else product.width // 8)
    instructions, fragment = product.count(group.tiles_across) * group.tiles * per_product, group.fragment(product)
    if instructions > _MOST_INSTRUCTIONS[gpu.main_loop] or not all(map(fragment.holds, problem.region.windows)):
        return
    epilogue = Epilogue(problem, fragment, product.bundle_outputs, staged)
    needed = 0 if may_spill else _consumer_registers(gpu, product, group.tiles, epilogue)
    for arrangement in blocks:
        splits = gpu.register_splits(arrangement.consumers)
        registers = next((split for split in splits if split.consumer >= needed), None)
        if registers and (kernel := _kernel(gpu, product, arrangement, epilogue, registers)):
            yield Candidate(kernel, cost.region_schedule(problem, gpu, kernel, epilogue))


def _tilings(
    problem: RegionProblem, gpu: Gpu, product: Product, shapes: _Shapes = _ALL_SHAPES, last_resort: bool = False
) -> Iterator[Candidate]:
    """Yields the kernels of one product. The last resort has one consumer, which may spill registers."""
    for group, staged in _groups(problem, product, not last_resort, shapes):
        blocks = [group] if last_resort else _blocks(problem, product, group, shapes)
        yield from _fitting(problem, gpu, product, group, staged, blocks, may_spill=last_resort)


def candidates(problem: RegionProblem, gpu: Gpu) -> Iterator[Candidate]:
    """Yields every kernel that should fit in registers and shared memory."""
    for product in _products(problem, last_resort=False):
        yield from _tilings(problem, gpu, product)


def can_fuse(problem: RegionProblem, gpu: Gpu) -> bool:
    return any(candidates(problem, gpu))


def _promising_products(problem: RegionProblem, gpu: Gpu) -> list[Product]:
    """By a trial of each on a few arrangements, which takes a fraction of the time that all of them do."""
    trials, lowest = [], inf
    bounded = [(cost.least_seconds(problem, gpu, each), each) for each in _products(problem, last_resort=False)]
    for bound, product in sorted(bounded, key=itemgetter(0)):
        if bound >= lowest:
            break
        found = _tilings(problem, gpu, product, _TRIAL_SHAPES)
        trials.append((min((each.schedule.seconds for each in found), default=inf), product))
        lowest = min(lowest, trials[-1][0])
    trials.sort(key=itemgetter(0))
    return [product for _, product in (trials[:_PRODUCTS_SEARCHED] if lowest < inf else trials)]


def best(problem: RegionProblem, gpu: Gpu) -> Candidate:
    """Returns the kernel with the lowest estimate. The last resort is im2col on every axis, which fits any filter."""
    for last_resort in (False, True):
        products = _products(problem, last_resort) if last_resort else _promising_products(problem, gpu)
        found = [each for product in products for each in _tilings(problem, gpu, product, last_resort=last_resort)]
        if found:
            return min(found, key=lambda each: each.schedule.seconds)
    raise RuntimeError(f"voxfuse has no kernel for this epilogue of {problem.region.convolution}")


def choices_of(kernel: ConvKernel) -> Choices:
    product, tile = kernel.product, kernel.tile
    gathered = product.depth.gathered, tile.rows.gathered, tile.columns.gathered
    staged = any(port.kind == "StagedStore" for port in kernel.ports)
    return Choices._make(
        (*gathered, product.bundled_groups, tile.chunks, product.block_channels, *astuple(kernel.arrangement), staged)
    )


def _is_offered(product: Product, block: Arrangement, staged: bool) -> bool:
    """Returns whether the search would try this arrangement on a volume of some size."""
    consumers = block.consumers_down, block.consumers_across
    if (block.tiles_down, block.tiles_across) not in _ALL_SHAPES.tiles or consumers not in _ALL_SHAPES.consumers:
        return False
    if not block.pitch:
        return True
    has_width = 0 < block.pitch - product.tile.columns.halo <= max(_WRAPPED_WIDTHS)
    is_plain = block.flat_tiles and block.tiles_across == 1 and not staged
    return has_width and is_plain and _can_wrap(product) and _holds_a_row(block, *consumers)


def rebuild(problem: RegionProblem, gpu: Gpu, choices: Choices) -> Candidate | None:
    """Returns the kernel that these choices give, after all the checks that the search makes of a kernel."""
    depth, rows, columns, bundled, chunks, block_channels, flat, *shape, staged = choices
    choice = (bool(depth), bool(rows), bool(columns)), bundled, chunks, block_channels
    block = Arrangement(bool(flat), *shape)
    for last_resort in (False, True) if block.consumers == 1 and not block.pitch else (False,):
        if choice in _gemm_choices(problem, last_resort):
            product = _product(problem, choice)
            if not _is_offered(product, block, bool(staged)):
                return None
            for found in _fitting(problem, gpu, product, block, bool(staged), [block], may_spill=last_resort):
                return found
    return None


def plan_region(problem: RegionProblem, gpu: Gpu) -> Any:
    """This is the former name of `voxfuse.ops.plans.best_plan`, which the graph's passes still call."""
    from voxfuse.ops.plans import best_plan

    return best_plan(problem, gpu)
