"""The weight gradient's kernel as the planner sees it. Mirrors weight_gradient.cuh, which explains the words."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from voxfuse.ir.region import Convolution
from voxfuse.planner.arch import Registers
from voxfuse.planner.tile import BARRIER_BYTES, Tile, ceil_div


def m_tiles(input: Tile) -> int:
    shifted_taps = prod(axis.kernel for axis in (input.planes, input.rows, input.columns)) // input.gathered_taps
    return ceil_div(input.chunks * shifted_taps * input.cell_channels, 16)


def column_tiles(gradient: Tile) -> int:
    return gradient.rows.kernel * gradient.chunks * gradient.cell_channels // 8


def steps(input: Tile) -> int:
    return input.site_planes * input.site_rows * input.site_columns // (2 * input.cell_channels)


@dataclass(frozen=True)
class Sharing:
    """How a block's products are dealt to its warps."""

    main_loop: str
    consumers: int
    unit_warps: int
    warp_tiles: int
    step_batch: int
    registers: Registers

    @property
    def site_warps(self) -> int:
        return 4 * self.consumers // self.unit_warps


@dataclass(frozen=True)
class WgradKernel:
    """Everything that is fixed at compile time."""

    convolution: Convolution
    input: Tile
    gradient: Tile
    bundled_groups: int
    sharing: Sharing
    stages: int
    load_teams: int

    @property
    def registers(self) -> Registers:
        return self.sharing.registers

    @cached_property
    def unit_parts(self) -> int:
        return ceil_div(m_tiles(self.input), self.sharing.unit_warps * self.sharing.warp_tiles)

    @cached_property
    def parts(self) -> int:
        bundles = ceil_div(self.convolution.groups, self.bundled_groups)
        return bundles * self.gradient.slices * self.input.slices * self.unit_parts

    @property
    def shared_bytes(self) -> int:
        return BARRIER_BYTES + self.stages * (self.input.bytes + self.gradient.bytes)

    @cached_property
    def worker_bytes(self) -> int:
        """Of workspace: each warp that has sites of its own leaves a share of every weight."""
        return self.sharing.site_warps * prod(self.convolution.weight_shape) * 4

    def __str__(self) -> str:
        tile, sharing = self.input, self.sharing
        channels = [str(side.chunks * side.cell_channels) for side in (tile, self.gradient)]
        details = [
            f"{sharing.main_loop} {sharing.warp_tiles} x {8 * column_tiles(self.gradient)} columns",
            f"{self.stages} stages of {tile.site_planes}x{tile.site_rows}x{tile.site_columns} sites",
            f"{' x '.join(channels)} channels a block",
            f"taps on {sharing.unit_warps} warps and sites on {sharing.site_warps}",
        ]
        return ", ".join(details)
