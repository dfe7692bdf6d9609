"""Sizes a tile in shared memory and the loads that fill it. It mirrors kernels/pipeline/tile.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from math import gcd
from operator import attrgetter
from typing import NamedTuple

from voxfuse.ir.dtypes import ELEMENT_BYTES
from voxfuse.ir.layout import CHANNEL, Layout
from voxfuse.ir.region import NO_PROLOGUE, Convolution, Prologue
from voxfuse.planner.arch import LINE_BYTES, SECTOR_BYTES, WARP, WARPGROUP
from voxfuse.planner.pointwise_cost import instructions_of

CELL_BYTES = 16
# A search meets the same tile under many kernels, and so does the search for the next size or a similar layer.
CACHED_TILES = 16384
BARRIER_BYTES = 256
# Narrow groups are merged until they have about this many channels.
MERGED_WIDTHS = (8, 16, 32)
MOST_OPERANDS = 4  # The producer holds each operand of a piece in registers.
_PRODUCER_BASE_REGISTERS = 40
_EXPR_REGISTERS = 16
_MOST_STAGES = 6
_WIDE_DILATION = 32
_LEFT_TO_L1 = 64 * 1024


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def even_sizes(total: int, limits: tuple[int, ...], unit: int = 1) -> list[int]:
    """For each limit, cuts `total` into the fewest even pieces that stay within it, and returns the pieces' sizes."""
    return sorted({round_up(ceil_div(total, ceil_div(total, limit)), unit) for limit in limits})


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a filter. Its taps are unfolded into channels by im2col, or read as offsets into the tile."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    transposed: bool = False
    im2col: bool = False

    @cached_property
    def phases(self) -> int:
        """The adjacent outputs that one position yields. Only a strided transposed filter has more than one."""
        return self.stride if self.transposed and not self.im2col else 1

    @cached_property
    def entry_stride(self) -> int:
        """The entries of the tile from one position to the next."""
        return 1 if self.transposed or self.im2col else self.stride

    @cached_property
    def im2col_taps(self) -> int:
        return self.kernel if self.im2col else 1

    @cached_property
    def taps_by_phase(self) -> tuple[int, ...]:
        phases = [(tap * self.dilation - self.padding) % self.phases for tap in range(self.kernel // self.im2col_taps)]
        return tuple(phases.count(phase) for phase in range(self.phases))

    @cached_property
    def halo(self) -> int:
        """The entries that the taps read beyond the last position."""
        reach = 0 if self.im2col else (self.kernel - 1) * self.dilation
        if self.transposed and not self.im2col:
            return (reach - self.padding) // self.stride - (-self.padding // self.stride)
        return reach

    def entries(self, positions: int) -> int:
        return (positions - 1) * self.entry_stride + self.halo + 1


def axes_of(convolution: Convolution, im2col: tuple[bool, bool, bool]) -> tuple[Axis, Axis, Axis]:
    c = convolution
    depth, rows, columns = (
        Axis(c.kernel[i], c.stride[i], c.dilation[i], c.padding[i], c.transposed, im2col[i]) for i in range(3)
    )
    return depth, rows, columns


@dataclass(frozen=True)
class Tile:
    """A tile of a tensor in shared memory. Each field becomes a member of the tile's spec in the generated source."""

    element: str
    index: str
    planes: Axis
    rows: Axis
    columns: Axis
    channels: int
    merged_channels: int  # One merged group has this many channels.
    chunks: int  # The tile holds this many cells of channels for each entry.
    tf32_parts: int  # This is 2 under 3xTF32, and else 1.
    load_channels: int  # One load moves this many channels.
    load_lanes: int  # This many neighbouring lanes load chunks of the same entry.
    skew: int  # This many spare cells follow each chunk, so that chunks start on different banks.
    copied: bool  # If set, cp.async fills the tile. Otherwise values go through registers.
    whole_lines: bool  # If set, a load that misses L2 fetches its whole line.
    prologue: Prologue = NO_PROLOGUE
    chunks_in_rows: bool = False
    tile_planes: int = 1
    tile_rows: int = 1
    tile_columns: int = 8
    interleave: int = 1  # This many m-tiles alternate along a row.
    load_batch: int = 1  # Each thread has this many entries in flight.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Tiles are keys of caches in the search's innermost loop, so each is hashed only once."""
        return hash(_TILE_FIELDS(self))

    @cached_property
    def cell_channels(self) -> int:
        return CELL_BYTES // ELEMENT_BYTES[self.element]

    @cached_property
    def im2col_taps(self) -> int:
        return self.planes.im2col_taps * self.rows.im2col_taps * self.columns.im2col_taps

    @cached_property
    def channel_tiles(self) -> int:
        return ceil_div(self.im2col_taps * self.merged_channels, self.chunks * self.cell_channels)

    @property
    def strands(self) -> int:
        return self.columns.entry_stride * self.interleave

    @cached_property
    def row_cells(self) -> int:
        return round_up(self.columns.entries(self.tile_columns), self.strands)

    @cached_property
    def entries(self) -> int:
        return self.planes.entries(self.tile_planes) * self.rows.entries(self.tile_rows) * self.row_cells

    @cached_property
    def bytes(self) -> int:
        run = self.row_cells if self.chunks_in_rows else self.entries
        cells = round_up(self.tf32_parts * self.entries // run * self.chunks * (round_up(run, 8) + self.skew), 8)
        return self.prologue.sides * cells * CELL_BYTES

    @cached_property
    def loads_per_cell(self) -> int:
        return self.cell_channels // self.load_channels

    @cached_property
    def registers_per_entry(self) -> int:
        """Each load in flight holds its data in registers, and under im2col also an address of its own for a while."""
        per_cell = max(4, self.loads_per_cell) + (self.loads_per_cell if self.im2col_taps > 1 else 1)
        return self.chunks // self.load_lanes * per_cell

    def entries_per_thread(self, threads: int) -> int:
        return ceil_div(self.entries * self.load_lanes, threads)

    def largest_batch(self, registers: int) -> int:
        """Returns how many entries a thread can have in flight. Copies by cp.async take no registers."""
        if self.prologue.has_exprs:
            # A partner's two cells in flight take as many registers as an operand's values do.
            operands = max(len(piece.operands) for piece in self.prologue.pieces)
            if registers < _PRODUCER_BASE_REGISTERS + _EXPR_REGISTERS + operands * self.cell_channels:
                return 0
        return (
            WARPGROUP * self.entries
            if self.copied
            else (registers - _PRODUCER_BASE_REGISTERS) // self.registers_per_entry
        )

    def fill_instructions(self, threads: int) -> float:
        """Returns the instructions that each thread of a producer group issues to fill the tile."""
        per_load = 9 if self.im2col_taps > 1 else 2.5
        if self.copied:
            return 80 + self.load_batch * (5 + self.chunks // self.load_lanes * self.loads_per_cell * per_load)
        rounding = (4, 13)[self.tf32_parts - 1] if self.element == "float32" else self.loads_per_cell // 8 * 4
        # With a single batch, the compiler works out each entry's place once for all planes.
        per_entry: float = 8 if self.entries_per_thread(threads) <= self.load_batch else 24
        per_entry += self.chunks // self.load_lanes * (self.loads_per_cell * per_load + rounding + 2)
        return 40 + round_up(self.entries_per_thread(threads), self.load_batch) * per_entry

    def expr_instructions(self, threads: int) -> float:
        """Returns the instructions that each thread of a producer group issues for the prologue's expressions."""
        if not self.prologue.has_exprs:
            return 0
        pieces = [piece for piece in self.prologue.pieces if piece.has_exprs]
        per_value = max(sum(map(instructions_of, piece.exprs)) + piece.paired for piece in pieces)
        per_value += 1.5 * self.tf32_parts**2
        # If the pieces share a tile, the lanes of a piece without expressions wait for those of the others.
        is_shared = self.prologue.axis == CHANNEL and self.channel_tiles == 1 and self.load_lanes == self.chunks
        share = 1 if is_shared else len(pieces) / len(self.prologue.pieces)
        setting_up = 40 + 3 * self.cell_channels * max(len(piece.operands) for piece in pieces)
        cells = self.entries_per_thread(threads) * (16 + self.cell_channels * per_value)
        return share * self.chunks / self.load_lanes * (setting_up + cells)

    def fill_lines(self, column_stride: int) -> float:
        """Returns the lines of L1 and shared memory that one fill touches."""
        load_bytes = CELL_BYTES // self.loads_per_cell
        spacing = max(load_bytes, column_stride * ELEMENT_BYTES[self.element])
        spacing *= self.columns.stride if self.columns.im2col and not self.columns.transposed else 1
        entries = WARP / self.load_lanes  # in one load of a warp
        spanned = max(entries, min(self.row_cells, entries * self.strands))
        per_load = min(entries, entries / self.row_cells + spanned * spacing / LINE_BYTES) + 0.5
        warp_cells = self.entries * self.chunks / WARP
        per_side = self.loads_per_cell * per_load + 4 * self.tf32_parts * (not self.copied)
        return warp_cells * (self.prologue.sides * per_side + 4 * (self.prologue.sides + 1) * self.prologue.has_exprs)

    def requested_lines(self, channels_last: bool, column_stride: int) -> float:
        """Returns the lines that one fill brings into L1."""
        planes = 1 if channels_last else self.chunks * self.cell_channels / self.columns.im2col_taps
        spacing = min(LINE_BYTES, max(1, column_stride) * ELEMENT_BYTES[self.element])
        return (
            min(planes, self.merged_channels * self.im2col_taps)
            * self.entries
            * (1 / self.row_cells + spacing / LINE_BYTES)
        )

    def requested_bytes(self, channels_last: bool, column_stride: int) -> float:
        """Returns the bytes that one fill asks of L2, which answers in whole sectors."""
        element = ELEMENT_BYTES[self.element]
        channels = self.im2col_taps * self.merged_channels / self.channel_tiles
        if channels_last and self.merged_channels < column_stride:
            run = min(self.merged_channels, self.chunks * self.cell_channels) * element
            return self.entries * channels * element * round_up(run, SECTOR_BYTES) / run
        run = self.columns.entries(self.tile_columns) * element * max(1, column_stride)
        # The taps of im2col read the same lines again, and find them in L1.
        repeats = max(1.0, self.columns.im2col_taps / self.columns.stride)
        return self.entries * channels * element * (1 + SECTOR_BYTES / run) / repeats


_TILE_FIELDS = attrgetter(*(field.name for field in fields(Tile)))


@lru_cache(maxsize=CACHED_TILES)
def tile_over(
    layout: Layout, axes: tuple[Axis, Axis, Axis], merged_channels: int, chunks: int, tf32_parts: int, index: str
) -> Tile:
    """Returns a tile that reads `layout` with the widest loads it allows. `sized` and `batched` complete it."""
    cell_channels = CELL_BYTES // layout.element_bytes
    load_channels = gcd(layout.vector_length(CHANNEL), merged_channels)
    lanes = gcd(chunks, 8) if layout.strides[CHANNEL] == 1 and merged_channels > cell_channels else 1
    channels, skew, copied = layout.shape[CHANNEL], 8 // lanes % 8, layout.element_bytes < 4 and load_channels > 1
    counts = channels, merged_channels, chunks, tf32_parts, load_channels, lanes, skew
    return Tile(layout.dtype, index, *axes, *counts, copied, not layout.skips_channels, layout.prologue)


@lru_cache(maxsize=CACHED_TILES)
def sized(tile: Tile, planes: int, rows: int, columns: int, interleave: int = 1, spare_cells: int = 0) -> Tile:
    """Returns the tile with its extent in positions, and with some spare cells behind each chunk."""
    return replace(
        tile,
        tile_planes=planes,
        tile_rows=rows,
        tile_columns=columns,
        interleave=interleave,
        skew=tile.skew + spare_cells,
    )


@lru_cache(maxsize=CACHED_TILES)
def batched(tile: Tile, threads: int, registers: int) -> Tile:
    """Returns the tile with its loads cut into even batches that fit in the producer's registers."""
    (batch,) = even_sizes(tile.entries_per_thread(threads), (tile.largest_batch(registers),))
    return replace(tile, load_batch=batch)


def stage_count(room: int, stage_bytes: int) -> int:
    """Returns the pipeline's stages. Loads in flight need L1, so only the first three may take its share of memory."""
    return max(min(3, room // stage_bytes), min(_MOST_STAGES, (room - _LEFT_TO_L1) // stage_bytes))


class Producers(NamedTuple):
    """The warpgroups that fill the pipeline. They split into groups, each of which fills a different stage."""

    warpgroups: int
    groups: int

    @property
    def group_threads(self) -> int:
        return self.warpgroups * WARPGROUP // self.groups


def producer_choices(*tiles: Tile) -> tuple[int, ...]:
    """A lone warp on a scheduler waits for each of its instructions, so a second warpgroup can halve their time.

    A producer that only starts copies has too few instructions for that to matter.
    """
    return (1, 2) if any(tile.prologue.has_exprs or not tile.copied for tile in tiles) else (1,)


def split_producers(warpgroups: int, tile: Tile, stages: int, batch: int) -> Producers:
    """Returns the split into the most groups such that each has a whole tile in flight."""
    splits = (Producers(warpgroups, groups) for groups in (4, 2) if groups < stages)
    fitting = (split for split in splits if tile.entries_per_thread(split.group_threads) <= batch)
    return next(fitting, Producers(warpgroups, 1))


def merge_choices(convolution: Convolution, widths: tuple[int, ...]) -> list[int]:
    """Returns how many groups to merge into one GEMM. That fills the tensor cores, but adds zeros off the diagonal."""
    narrowest = min(convolution.group_inputs, convolution.group_outputs)
    return sorted({max(1, min(convolution.groups, width // narrowest)) for width in widths})


def fills_cells(convolution: Convolution, dtype: str, piece_channels: Sequence[int] = ()) -> bool:
    """Returns whether, under any plan, all of a cell comes from one position of one piece."""
    merged_counts = [groups * convolution.group_inputs for groups in merge_choices(convolution, MERGED_WIDTHS)]
    counts = (convolution.in_channels, *merged_counts, *piece_channels)
    return all(channels * ELEMENT_BYTES[dtype] % CELL_BYTES == 0 for channels in counts)


def im2col_choices(convolution: Convolution) -> list[tuple[bool, bool]]:
    """Returns the choices of im2col along rows and columns.

    It pays where the channels do not fill a cell, where the windows do not overlap, and where a dilation makes the halo
    longer than a tile.
    """
    c = convolution
    thin = c.in_channels <= 4 and not (c.transposed and max(c.stride) > 1)
    apart = [(not c.transposed and c.kernel[i] <= c.stride[i]) or c.dilation[i] >= _WIDE_DILATION for i in range(3)]
    skips = [c.stride[i] > 1 and not c.transposed for i in range(3)]  # A shifted tile would hold what a stride skips.
    rows, columns = ((c.kernel[i] > 1 or skips[i]) and (thin or apart[i]) for i in (1, 2))
    return sorted({(False, False), (False, columns), (rows, columns)})
