"""Describes the convolution kernel as the planner sees it. It mirrors kernels/conv/geometry.cuh."""

from dataclasses import dataclass
from functools import cache, cached_property

from voxfuse.ir.region import Region
from voxfuse.planner.arch import Registers
from voxfuse.planner.conv.epilogue import Fragment, Visitor
from voxfuse.planner.conv.hidden import HiddenLoop
from voxfuse.planner.tile import CELL_BYTES, Axis, Producers, Tile, ceil_div, round_up, sized

_MOST_WEIGHTS_PACKED_BY_A_BLOCK = 8192  # More would take longer than a launch that packs them once.


@dataclass(frozen=True)
class Gemm:
    """This says how channels and taps make up N and K. An `Arrangement` adds M."""

    depth: Axis
    tile: Tile  # Its extent is still to be set.
    groups: int
    group_outputs: int
    merged_groups: int
    block_channels: int
    winograd: bool = False  # If set, the depth is summed by Winograd's F(2,3), as in kernels/conv/winograd.cuh.
    hidden: HiddenLoop | None = None  # If set, this loop takes the place of the GPU's own main loop.

    @property
    def k_tiles(self) -> int:
        """The K tiles that the packed weights have. Winograd's sum has its own for each of its four products."""
        return self.tile.channel_tiles * (4 if self.winograd else 1)

    @property
    def skips_taps(self) -> bool:
        """Whether the K tiles of depth taps that meet no input plane are left out, as in kernels/conv/direct.cuh."""
        tile = self.tile
        has_single_taps = tile.merged_channels % (tile.chunks * tile.cell_channels) == 0
        return tile.planes.transposed and tile.planes.stride > 1 and has_single_taps

    @property
    def stages_per_iteration(self) -> float:
        """This is an average. Under Winograd's sum an iteration is half of a pair of planes."""
        return self.tile.channel_tiles * self.input_tiles / (self.depth.stride if self.skips_taps else 1)

    @property
    def input_tiles(self) -> int:
        """The tiles of the input that each stage holds."""
        return 2 if self.winograd else 1

    @property
    def rolling_accumulators(self) -> int:
        return 1 if self.depth.im2col else self.depth.kernel

    @property
    def planes_per_iteration(self) -> int:
        return 1 if self.depth.im2col else self.depth.stride

    @cached_property
    def width(self) -> int:
        """The N of one MMA."""
        return self.rolling_accumulators * self.block_channels

    @cached_property
    def phases(self) -> int:
        return self.tile.rows.phases * self.tile.columns.phases

    @property
    def merged_outputs(self) -> int:
        return self.merged_groups * self.group_outputs

    @cached_property
    def n_tiles(self) -> int:
        return ceil_div(self.groups, self.merged_groups) * ceil_div(self.merged_outputs, self.block_channels)

    @property
    def passes(self) -> int:
        """3xTF32 splits each operand in two, and takes three products."""
        return 1 if self.tile.tf32_parts == 1 else 3

    def mma_count(self, strands: int) -> int:
        """Returns the MMAs of one m-tile, in one pass over one K tile."""
        return _mma_count(self.tile.chunks, self.tile.rows.taps_by_phase, self.tile.columns.taps_by_phase, strands > 1)


@cache
def _mma_count(chunks: int, row_taps: tuple[int, ...], column_taps: tuple[int, ...], has_strands: bool) -> int:
    """An MMA takes two units, unless both would lie in one row that is dealt into strands."""
    return sum(
        across if chunks * down == 1 and has_strands else ceil_div(chunks * down * across, 2)
        for down in row_taps
        for across in column_taps
    )


@dataclass(frozen=True)
class Arrangement:
    """This says how a block's GEMM rows are dealt to its consumer warpgroups, and theirs to m-tiles.

    An m-tile is 8 x 8 positions, or 1 x 64 with `flat_tiles`.
    """

    flat_tiles: bool
    m_tiles_down: int
    m_tiles_across: int
    consumers_down: int = 1
    consumers_across: int = 1
    pitch: int = 0  # If flat m-tiles wrap from row to row, a row has this many cells.

    @property
    def m_tiles(self) -> int:
        return self.m_tiles_down * self.m_tiles_across

    @property
    def consumers(self) -> int:
        return self.consumers_down * self.consumers_across

    def sized(self, tile: Tile) -> Tile:
        """Returns the tile with the extent that these m-tiles cover."""
        down, across = self.consumers_down * self.m_tiles_down, self.consumers_across * self.m_tiles_across
        if not self.pitch:
            rows, columns = (down, 64 * across) if self.flat_tiles else (8 * down, 8 * across)
            return sized(tile, 1, rows, columns, self.m_tiles_across)
        # The GEMM rows past the last whole row of the tile are multiplied too, so the cells that they read must exist.
        rows, spare = divmod(64 * down + tile.columns.halo, self.pitch)
        columns = self.pitch - tile.columns.halo
        return sized(tile, 1, rows, columns, spare_cells=round_up(spare, 8))

    def fragment(self, gemm: Gemm) -> Fragment:
        down, across, channels = gemm.tile.rows.phases, gemm.tile.columns.phases, gemm.block_channels // 4
        return Fragment(
            self.flat_tiles, self.m_tiles_down * down, self.m_tiles_across * across, channels, down * bool(self.pitch)
        )


@dataclass(frozen=True)
class ConvKernel:
    """Everything about a convolution kernel that is fixed at compile time."""

    region: Region
    main_loop: str
    gemm: Gemm
    arrangement: Arrangement
    tile: Tile
    visitors: tuple[Visitor, ...]
    resident_weights: bool
    stages: int
    producers: Producers
    registers: Registers
    shared_bytes: int

    @property
    def mmas(self) -> int:
        return self.gemm.mma_count(self.tile.strands)

    @property
    def scratch_offsets(self) -> list[int]:
        """Where each visitor's shared operand would start. They follow the buffer that all stores share."""
        fragment, kinds = self.arrangement.fragment(self.gemm), [visitor.kind for visitor in self.visitors]
        start = fragment.buffer_bytes * ("BufferedStore" in kinds)
        before = [kinds[:index].count("SharedOperand") for index in range(len(kinds))]
        return [self.arrangement.consumers * (start + count * fragment.shared_operand_bytes) for count in before]

    @property
    def k_tile_weight_bytes(self) -> int:
        return k_tile_weight_bytes(self.gemm, self.mmas)

    @property
    def packs_own_weights(self) -> bool:
        """Whether each block packs its weights itself, which saves a launch and the workspace."""
        elements = self.gemm.k_tiles * self.mmas * 2 * self.gemm.width * self.tile.cell_channels
        # PyTorch needs no workspace for thin inputs, so there a few microseconds buy the same peak memory.
        allowance = 4 if self.tile.channels <= 4 and self.tile.element == "float32" else 1
        are_few = elements <= allowance * _MOST_WEIGHTS_PACKED_BY_A_BLOCK
        return self.resident_weights and (are_few or self.gemm.hidden is not None)

    @property
    def packed_bytes(self) -> int:
        """The bytes of workspace that the packed weights take."""
        return 0 if self.packs_own_weights else self.gemm.n_tiles * self.gemm.k_tiles * self.k_tile_weight_bytes

    def __str__(self) -> str:
        tile, gemm = self.tile, self.gemm
        axes = {"planes": tile.planes, "rows": tile.rows, "columns": tile.columns}
        im2col = [name for name, axis in axes.items() if axis.im2col]
        positions, consumers = (
            "wrapped positions" if self.arrangement.pitch else "positions",
            self.arrangement.consumers,
        )
        details = [
            f"{self.main_loop} 64x{gemm.width}",
            f"{tile.tile_rows}x{tile.tile_columns} {positions} on {consumers} warpgroup{'s' * (consumers > 1)}",
            f"{gemm.block_channels} channels a block",
            f"{self.stages} stages of {tile.chunks * tile.cell_channels} channels",
            "weights resident" if self.resident_weights else "weights streamed",
            *["2 producers"] * (self.producers.warpgroups == 2),
            *[f"{gemm.merged_groups} groups merged"] * (gemm.merged_groups > 1),
            *["Winograd F(2,3)"] * gemm.winograd,
            *["hidden layer in registers"] * bool(gemm.hidden),
            *[f"im2col along {' and '.join(im2col)}"] * bool(im2col),
            *["stores through shared memory"] * any(visitor.kind == "BufferedStore" for visitor in self.visitors),
        ]
        return ", ".join(details)


def k_tile_weight_bytes(gemm: Gemm, mmas: int) -> int:
    if gemm.hidden:
        return gemm.hidden.weight_bytes
    return gemm.tile.tf32_parts * mmas * 2 * gemm.width * CELL_BYTES
