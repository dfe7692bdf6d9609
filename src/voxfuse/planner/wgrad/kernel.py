"""Describes the wgrad kernel as the planner sees it. It mirrors kernels/wgrad/kernel.cuh."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from voxfuse.ir.region import Convolution
from voxfuse.planner.arch import Registers
from voxfuse.planner.tile import BARRIER_BYTES, Producers, Tile, ceil_div


def m_tiles(input: Tile) -> int:
    """Returns M in tiles of 16 rows, which is what one warp multiplies at a time."""
    shifted_taps = prod(axis.kernel for axis in (input.planes, input.rows, input.columns)) // input.im2col_taps
    return ceil_div(input.chunks * shifted_taps * input.cell_channels, 16)


def n_blocks(gradient: Tile) -> int:
    """Returns N in blocks of eight columns."""
    return gradient.rows.kernel * gradient.chunks * gradient.cell_channels // 8


def k_blocks(input: Tile) -> int:
    """Returns how many k-blocks a K tile has. A k-block is what one MMA sums over."""
    return input.tile_planes * input.tile_rows * input.tile_columns // (2 * input.cell_channels)


@dataclass(frozen=True)
class WarpLayout:
    """This says how a block's MMAs are dealt to its warps. `m_warps` of them share out M, and the rest split K."""

    main_loop: str
    producers: int
    consumers: int
    m_warps: int
    warp_m_tiles: int
    k_block_batch: int
    registers: Registers

    @property
    def split_k_warps(self) -> int:
        return 4 * self.consumers // self.m_warps


@dataclass(frozen=True)
class WgradKernel:
    """Everything about a wgrad kernel that is fixed at compile time."""

    convolution: Convolution
    input: Tile
    gradient: Tile
    merged_groups: int
    warps: WarpLayout
    stages: int
    producers: Producers

    @property
    def registers(self) -> Registers:
        return self.warps.registers

    @cached_property
    def m_splits(self) -> int:
        """The blocks that one channel tile's m-tiles are split among."""
        return ceil_div(m_tiles(self.input), self.warps.m_warps * self.warps.warp_m_tiles)

    @cached_property
    def weight_tiles(self) -> int:
        merged_counts = ceil_div(self.convolution.groups, self.merged_groups)
        return merged_counts * self.gradient.channel_tiles * self.input.channel_tiles * self.m_splits

    @property
    def shared_bytes(self) -> int:
        return BARRIER_BYTES + self.stages * (self.input.bytes + self.gradient.bytes)

    @cached_property
    def partial_bytes(self) -> int:
        """The workspace that each persistent block adds. Each of its splits of K leaves a partial of every weight."""
        return self.warps.split_k_warps * prod(self.convolution.weight_shape) * 4

    def __str__(self) -> str:
        tile, warps = self.input, self.warps
        channels = [str(side.chunks * side.cell_channels) for side in (tile, self.gradient)]
        details = [
            f"{warps.main_loop} {warps.warp_m_tiles} x {8 * n_blocks(self.gradient)} columns",
            f"{self.stages} stages of {tile.tile_planes}x{tile.tile_rows}x{tile.tile_columns} positions",
            f"{' x '.join(channels)} channels a block",
            f"taps on {warps.m_warps} warp{'s' * (warps.m_warps > 1)} and K on {warps.split_k_warps}",
            *["2 producers"] * (warps.producers == 2),
        ]
        return ", ".join(details)
