"""Lists the convolution kernels that can run a problem, and picks the one with the lowest estimate."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from itertools import product as combinations
from math import inf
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
# What a kernel that is already compiled may lose, and still be taken over a new one.
_REUSE_ALLOWANCE = 2.0


class _Shapes(NamedTuple):
    """Down and across."""

    tiles: tuple[tuple[int, int], ...]
    consumers: tuple[tuple[int, int], ...]


_ALL_SHAPES = _Shapes(
    ((1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (4, 1), (1, 4), (2, 4)),
    ((1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (4, 1)),
)
_TRIAL_SHAPES = _Shapes(((1, 1), (1, 2), (2, 2)), ((1, 1), (2, 1), (3, 1)))


@dataclass(frozen=True)
class ConvPlan:
    kernel: ConvKernel
    schedule: Schedule


def seconds_with_reuse(compiled: Collection[object], plan: Any) -> float:
    return float(plan.schedule.seconds * (_REUSE_ALLOWANCE if compiled and plan.kernel not in compiled else 1))


def _depth_choices(axis: Axis) -> list[bool]:
    """Whether depth taps are gathered. Streaming needs every step to finish the same slots."""
    slot_gap = axis.dilation if axis.kernel > 1 else 1
    if (axis.transposed or axis.stride == 1) and axis.stride % slot_gap == 0:
        return [False] if axis.kernel == 1 else [False, True]
    return [True]


def _products(problem: RegionProblem, last_resort: bool) -> Iterator[Product]:
    convolution, one_part = problem.region.convolution, problem.region.reduces_channels
    depths = _depth_choices(axes_of(convolution, (False, False, False))[0])
    gatherings = [(depth, *rest) for depth in depths for rest in gather_choices(convolution)]
    for gathered, bundled in combinations(
        [(True, True, True)] if last_resort else gatherings,
        [convolution.groups] if one_part else bundle_choices(convolution, BUNDLE_WIDTHS),
    ):
        depth, rows, columns = axes_of(convolution, gathered)
        inputs, outputs = bundled * convolution.group_inputs, bundled * convolution.group_outputs
        taps = depth.gathered_taps * rows.gathered_taps * columns.gathered_taps
        cells = ceil_div(taps * inputs * problem.input.element_bytes, CELL_BYTES)
        blocks = [round_up(outputs, 8)] if one_part else even_shares(outputs, (8, 16, 32, 48, 64, 96, 128, 256), 8)
        for chunks, block_channels in combinations(even_shares(cells, (1, 2, 4, 8)), blocks):
            axes = (depth if depth.gathered else Axis(), rows, columns)
            tile = tile_over(problem.input, axes, inputs, chunks, problem.terms, problem.index)
            product = Product(depth, tile, convolution.groups, convolution.group_outputs, bundled, block_channels)
            if product.width <= _WIDEST_PRODUCT:
                yield product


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


def _groups(
    problem: RegionProblem, product: Product, may_wrap: bool, shapes: _Shapes
) -> Iterator[tuple[Arrangement, bool]]:
    """The m-tiles of one warpgroup, and whether it stages its stores."""
    outputs = zip(problem.region.outputs, problem.outputs, strict=True)
    stagings = [False, True] if any(o.is_store and layout.strides[COLUMN] == 1 for o, layout in outputs) else [False]
    rows, columns = product.tile.rows, product.tile.columns
    sites_across = ceil_div(problem.size[2], columns.phases)
    for flat, shape, staged in combinations([False, True][: 1 + (sites_across > 32)], shapes.tiles, stagings):
        yield Arrangement(flat, *shape), staged
    if may_wrap and rows.entries_per_site == columns.entries_per_site == 1 and sites_across % 16:
        for tiles, width in combinations(
            sorted({down for down, _ in shapes.tiles}), even_shares(sites_across, (20, 40, 80))
        ):
            yield Arrangement(True, tiles, 1, pitch=width + columns.halo), False


def _blocks(problem: RegionProblem, product: Product, group: Arrangement, shapes: _Shapes) -> Iterator[Arrangement]:
    """Several such warpgroups side by side, none of them idle."""
    fragment, (_, rows, columns) = group.fragment(product), problem.size
    for down, across in shapes.consumers:
        if group.pitch:
            fits = across == 1 and 64 * group.tiles * down >= group.pitch
        else:
            fits = (down - 1) * fragment.group_rows < rows and (across - 1) * fragment.group_columns < columns
        if fits:
            yield replace(group, consumers_down=down, consumers_across=across)


def _plans(
    problem: RegionProblem,
    gpu: Gpu,
    product: Product,
    may_spill: bool = False,
    may_wrap: bool = True,
    shapes: _Shapes = _ALL_SHAPES,
) -> Iterator[ConvPlan]:
    per_product = product.passes * (1 if gpu.main_loop == "wgmma" else product.width // 8)
    for group, staged in _groups(problem, product, may_wrap, shapes):
        if group.tiles * product.phases * product.width // 2 > 256:
            continue
        fragment = group.fragment(product)
        instructions = product.count(group.tiles_across) * group.tiles * per_product
        if instructions > _MOST_INSTRUCTIONS[gpu.main_loop] or not all(map(fragment.holds, problem.region.windows)):
            continue
        epilogue = Epilogue(problem, fragment, product.bundle_outputs, staged)
        needed = 0 if may_spill else _consumer_registers(gpu, product, group.tiles, epilogue)
        for arrangement in islice(_blocks(problem, product, group, shapes), 1 if may_spill else None):
            splits = gpu.register_splits(arrangement.consumers)
            registers = next((split for split in splits if split.consumer >= needed), None)
            if registers and (kernel := _kernel(gpu, product, arrangement, epilogue, registers)):
                yield ConvPlan(kernel, cost.region_schedule(problem, gpu, kernel, epilogue))


def candidates(problem: RegionProblem, gpu: Gpu) -> Iterator[ConvPlan]:
    """Every plan that should fit in registers."""
    for product in _products(problem, last_resort=False):
        yield from _plans(problem, gpu, product)


def can_fuse(problem: RegionProblem, gpu: Gpu) -> bool:
    return any(candidates(problem, gpu))


def _promising_products(problem: RegionProblem, gpu: Gpu) -> list[Product]:
    """By a trial of each on a few arrangements, which takes a fraction of the time that all of them do."""
    trials, lowest = [], inf
    bounded = [(cost.least_seconds(problem, gpu, each), each) for each in _products(problem, last_resort=False)]
    for bound, product in sorted(bounded, key=itemgetter(0)):
        if bound >= lowest:
            break
        plans = _plans(problem, gpu, product, shapes=_TRIAL_SHAPES)
        trials.append((min((plan.schedule.seconds for plan in plans), default=inf), product))
        lowest = min(lowest, trials[-1][0])
    trials.sort(key=itemgetter(0))
    return [product for _, product in (trials[:_PRODUCTS_SEARCHED] if lowest < inf else trials)]


def plan_region(problem: RegionProblem, gpu: Gpu, compiled: frozenset[ConvKernel] = frozenset()) -> ConvPlan:
    """Favours the kernels in `compiled`. The cache lies behind the default, or it would tell that from an empty set."""
    return _search(problem, gpu, compiled)


@lru_cache(maxsize=1024)
def _search(problem: RegionProblem, gpu: Gpu, compiled: frozenset[ConvKernel]) -> ConvPlan:
    """Gathering every tap is the last resort, and fits any convolution."""

    def best(products: Iterable[Product], **options: Any) -> ConvPlan | None:
        plans = (plan for product in products for plan in _plans(problem, gpu, product, **options))
        return min(plans, key=partial(seconds_with_reuse, compiled), default=None)

    known = {kernel.product for kernel in compiled}
    familiar = [product for product in _products(problem, last_resort=False) if product in known] if known else []
    # A wrapping kernel suits one width, so it is no use where sizes keep changing.
    plan = best([*_promising_products(problem, gpu), *familiar], may_wrap=not compiled)
    plan = plan or best(_products(problem, last_resort=True), may_spill=True, may_wrap=False)
    if plan is None:
        raise RuntimeError(f"voxfuse has no kernel for this epilogue of {problem.region.convolution}")
    return plan
