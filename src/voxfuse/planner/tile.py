"""A tile in shared memory and the loads that fill it. Mirrors tile.cuh, which explains the words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import gcd

from voxfuse.ir.dtypes import ELEMENT_BYTES
from voxfuse.ir.layout import CHANNEL, COLUMN, Layout
from voxfuse.ir.region import NO_PROLOGUE, Convolution, Prologue
from voxfuse.planner.arch import LINE_BYTES, SECTOR_BYTES, WARP, WARPGROUP
from voxfuse.planner.pointwise_cost import instructions_of

CELL_BYTES = 16
BARRIER_BYTES = 256
BUNDLE_WIDTHS = (8, 16, 32)
MOST_OPERANDS = 4  # of a piece, which the loader holds in registers
_LOADER_BASE_REGISTERS = 40
_STEP_REGISTERS = 16
_MOST_STAGES = 6
_LEFT_TO_L1 = 64 * 1024


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def even_shares(total: int, limits: tuple[int, ...], unit: int = 1) -> list[int]:
    """For each limit, the size of a piece when `total` is cut into as few even pieces as stay within it."""
    return sorted({round_up(ceil_div(total, ceil_div(total, limit)), unit) for limit in limits})


@dataclass(frozen=True)
class Axis:
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    transposed: bool = False
    gathered: bool = False

    @cached_property
    def phases(self) -> int:
        return self.stride if self.transposed and not self.gathered else 1

    @cached_property
    def entries_per_site(self) -> int:
        return 1 if self.transposed or self.gathered else self.stride

    @cached_property
    def gathered_taps(self) -> int:
        return self.kernel if self.gathered else 1

    @cached_property
    def taps_by_phase(self) -> list[int]:
        phases = [
            (tap * self.dilation - self.padding) % self.phases for tap in range(self.kernel // self.gathered_taps)
        ]
        return [phases.count(phase) for phase in range(self.phases)]

    @cached_property
    def halo(self) -> int:
        reach = 0 if self.gathered else (self.kernel - 1) * self.dilation
        if self.transposed and not self.gathered:
            return (reach - self.padding) // self.stride - (-self.padding // self.stride)
        return reach

    def entries(self, sites: int) -> int:
        return (sites - 1) * self.entries_per_site + self.halo + 1


def axes_of(convolution: Convolution, gathered: tuple[bool, bool, bool]) -> tuple[Axis, Axis, Axis]:
    c = convolution
    depth, rows, columns = (
        Axis(c.kernel[i], c.stride[i], c.dilation[i], c.padding[i], c.transposed, gathered[i]) for i in range(3)
    )
    return depth, rows, columns


@dataclass(frozen=True)
class Tile:
    """Each field is a member of the kernel's tile spec."""

    element: str
    index: str
    planes: Axis
    rows: Axis
    columns: Axis
    channels: int
    bundle_channels: int
    chunks: int
    terms: int
    load_channels: int
    load_lanes: int
    skew: int
    copied: bool
    prologue: Prologue = NO_PROLOGUE
    chunks_in_rows: bool = False
    site_planes: int = 1
    site_rows: int = 1
    site_columns: int = 8
    interleave: int = 1
    load_batch: int = 1

    @property
    def cell_channels(self) -> int:
        return CELL_BYTES // ELEMENT_BYTES[self.element]

    @property
    def gathered_taps(self) -> int:
        return self.planes.gathered_taps * self.rows.gathered_taps * self.columns.gathered_taps

    @cached_property
    def slices(self) -> int:
        return ceil_div(self.gathered_taps * self.bundle_channels, self.chunks * self.cell_channels)

    @property
    def strands(self) -> int:
        return self.columns.entries_per_site * self.interleave

    @cached_property
    def row_cells(self) -> int:
        return round_up(self.columns.entries(self.site_columns), self.strands)

    @cached_property
    def entries(self) -> int:
        return self.planes.entries(self.site_planes) * self.rows.entries(self.site_rows) * self.row_cells

    @cached_property
    def bytes(self) -> int:
        run = self.row_cells if self.chunks_in_rows else self.entries
        return round_up(self.terms * self.entries // run * self.chunks * (round_up(run, 8) + self.skew), 8) * CELL_BYTES

    @property
    def loads_per_cell(self) -> int:
        return self.cell_channels // self.load_channels

    @property
    def registers_per_entry(self) -> int:
        """Each load in flight holds its data. Loads that are not neighbours also hold an address for a while."""
        per_cell = max(4, self.loads_per_cell) + (self.loads_per_cell if self.gathered_taps > 1 else 1)
        return self.chunks // self.load_lanes * per_cell

    def entries_per_thread(self, teams: int) -> int:
        return ceil_div(self.entries * self.load_lanes * teams, WARPGROUP)

    def largest_batch(self, registers: int) -> int:
        """Of entries that a thread has in flight. Copies take no registers."""
        if self.prologue.has_exprs:
            operands = max(len(piece.operands) for piece in self.prologue.pieces)
            if registers < _LOADER_BASE_REGISTERS + _STEP_REGISTERS + operands * self.cell_channels:
                return 0
        return (
            WARPGROUP * self.entries
            if self.copied
            else (registers - _LOADER_BASE_REGISTERS) // self.registers_per_entry
        )

    def batched(self, teams: int, registers: int) -> "Tile":
        (batch,) = even_shares(self.entries_per_thread(teams), (self.largest_batch(registers),))
        return replace(self, load_batch=batch)

    def fill_instructions(self, teams: int) -> float:
        """That each thread of a team issues to fill the tile."""
        per_load = 9 if self.gathered_taps > 1 else 2.5
        if self.copied:
            return 80 + self.load_batch * (5 + self.chunks // self.load_lanes * self.loads_per_cell * per_load)
        rounding = (4, 13)[self.terms - 1] if self.element == "float32" else self.loads_per_cell // 8 * 4
        # With a single batch, the compiler works out each entry's place once for all planes.
        per_entry: float = 8 if self.entries_per_thread(teams) <= self.load_batch else 24
        per_entry += self.chunks // self.load_lanes * (self.loads_per_cell * per_load + rounding + 2)
        return 40 + round_up(self.entries_per_thread(teams), self.load_batch) * per_entry

    def step_instructions(self, teams: int) -> float:
        """That each thread of a team issues for the prologue's steps."""
        if not self.prologue.has_exprs:
            return 0
        pieces = [piece for piece in self.prologue.pieces if piece.has_exprs]
        per_value = max(sum(map(instructions_of, piece.exprs)) for piece in pieces) + 1.5 * self.terms**2
        share = len(pieces) / len(self.prologue.pieces)
        setting_up = 40 + 3 * self.cell_channels * max(len(piece.operands) for piece in pieces)
        cells = self.entries_per_thread(teams) * (16 + self.cell_channels * per_value)
        return share * self.chunks / self.load_lanes * (setting_up + cells)

    def fill_lines(self, layout: Layout) -> float:
        """Of L1 and shared memory, that one fill touches."""
        load_bytes = CELL_BYTES // self.loads_per_cell
        spacing = max(load_bytes, layout.strides[COLUMN] * layout.element_bytes)
        spacing *= self.columns.stride if self.columns.gathered and not self.columns.transposed else 1
        entries = WARP / self.load_lanes  # in one load of a warp
        spanned = max(entries, min(self.row_cells, entries * self.strands))
        per_load = min(entries, entries / self.row_cells + spanned * spacing / LINE_BYTES) + 0.5
        warp_cells = self.entries * self.chunks / WARP
        return warp_cells * (
            self.loads_per_cell * per_load + 4 * self.terms * (not self.copied) + 8 * self.prologue.has_exprs
        )

    def requested_lines(self, layout: Layout) -> float:
        """That one fill brings into L1."""
        planes = self.chunks * self.cell_channels / self.columns.gathered_taps if layout.strides[CHANNEL] != 1 else 1
        spacing = min(LINE_BYTES, max(1, layout.strides[COLUMN]) * layout.element_bytes)
        return (
            min(planes, self.bundle_channels * self.gathered_taps)
            * self.entries
            * (1 / self.row_cells + spacing / LINE_BYTES)
        )

    def requested_bytes(self, layout: Layout) -> float:
        """What one fill asks of the L2 cache, which answers in whole sectors."""
        element = ELEMENT_BYTES[self.element]
        channels = self.gathered_taps * self.bundle_channels / self.slices
        if layout.strides[CHANNEL] == 1 and self.bundle_channels < layout.strides[COLUMN]:
            run = min(self.bundle_channels, self.chunks * self.cell_channels) * element
            return self.entries * channels * element * round_up(run, SECTOR_BYTES) / run
        run = self.columns.entries(self.site_columns) * element * max(1, layout.strides[COLUMN])
        # Gathered taps read the same lines again, and find them in L1.
        repeats = max(1.0, self.columns.gathered_taps / self.columns.stride)
        return self.entries * channels * element * (1 + SECTOR_BYTES / run) / repeats


@cache
def tile_over(
    layout: Layout, axes: tuple[Axis, Axis, Axis], bundle_channels: int, chunks: int, terms: int, index: str
) -> Tile:
    """A tile that reads `layout` with the widest loads it allows. Its sites and batches are still to be set."""
    cell_channels = CELL_BYTES // layout.element_bytes
    load_channels = gcd(layout.vector_length(CHANNEL), bundle_channels)
    lanes = gcd(chunks, 8) if layout.strides[CHANNEL] == 1 and bundle_channels > cell_channels else 1
    channels, skew, copied = layout.shape[CHANNEL], 8 // lanes % 8, layout.element_bytes == 2 and load_channels > 1
    counts = channels, bundle_channels, chunks, terms, load_channels, lanes, skew
    return Tile(layout.dtype, index, *axes, *counts, copied=copied, prologue=layout.prologue)


def stage_count(room: int, stage_bytes: int) -> int:
    """Loads in flight are held in L1, which gets what shared memory leaves. Only three stages are worth more."""
    return max(min(3, room // stage_bytes), min(_MOST_STAGES, (room - _LEFT_TO_L1) // stage_bytes))


def team_count(tile: Tile, stages: int, batch: int) -> int:
    """As many teams as can each have a whole tile in flight."""
    return next((n for n in (4, 2) if n < stages and tile.entries_per_thread(n) <= batch), 1)


def bundle_choices(convolution: Convolution, widths: tuple[int, ...]) -> list[int]:
    """Narrow groups are bundled until they fill the matrix units, at the price of zeros off the diagonal."""
    narrowest = min(convolution.group_inputs, convolution.group_outputs)
    return sorted({max(1, min(convolution.groups, width // narrowest)) for width in widths})


def fills_cells(convolution: Convolution, dtype: str, piece_channels: Sequence[int] = ()) -> bool:
    """Whether, under any plan, all of a cell comes from one position of one piece."""
    bundles = [groups * convolution.group_inputs for groups in bundle_choices(convolution, BUNDLE_WIDTHS)]
    counts = (convolution.in_channels, *bundles, *piece_channels)
    return all(channels * ELEMENT_BYTES[dtype] % CELL_BYTES == 0 for channels in counts)


def gather_choices(convolution: Convolution) -> list[tuple[bool, bool]]:
    """Of rows and columns. Gathering pays where channels do not fill a cell, or where windows do not overlap."""
    c = convolution
    thin = c.in_channels <= 4 and not (c.transposed and max(c.stride) > 1)
    rows, columns = (c.kernel[i] > 1 and (thin or (not c.transposed and c.kernel[i] <= c.stride[i])) for i in (1, 2))
    return sorted({(False, False), (False, columns), (rows, columns)})
