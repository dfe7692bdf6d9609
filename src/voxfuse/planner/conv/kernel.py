"""The convolution kernel as the planner sees it. Mirrors geometry.cuh, which explains the words."""

from dataclasses import dataclass, replace
from functools import cached_property

from voxfuse.ir.region import Region
from voxfuse.planner.arch import Registers
from voxfuse.planner.conv.epilogue import Fragment, Port
from voxfuse.planner.tile import CELL_BYTES, Axis, Tile, ceil_div, round_up

_MOST_WEIGHTS_PACKED_BY_A_BLOCK = 8192  # more would take longer than a launch that packs them once


@dataclass(frozen=True)
class Product:
    """How channels and taps are arranged as matrices."""

    depth: Axis
    tile: Tile  # whose sites are still to be set
    groups: int
    group_outputs: int
    bundled_groups: int
    block_channels: int

    @property
    def slots(self) -> int:
        return 1 if self.depth.gathered else self.depth.kernel

    @property
    def planes_per_step(self) -> int:
        return 1 if self.depth.gathered else self.depth.stride

    @property
    def width(self) -> int:
        return self.slots * self.block_channels

    @property
    def phases(self) -> int:
        return self.tile.rows.phases * self.tile.columns.phases

    @property
    def bundle_outputs(self) -> int:
        return self.bundled_groups * self.group_outputs

    @cached_property
    def parts(self) -> int:
        return ceil_div(self.groups, self.bundled_groups) * ceil_div(self.bundle_outputs, self.block_channels)

    @property
    def passes(self) -> int:
        """Two terms multiply three ways."""
        return 1 if self.tile.terms == 1 else 3

    def count(self, strands: int) -> int:
        """The instructions of one m-tile in one pass over one slice."""
        chunks = self.tile.chunks
        return sum(
            across if chunks * down == 1 and strands > 1 else ceil_div(chunks * down * across, 2)
            for down in self.tile.rows.taps_by_phase
            for across in self.tile.columns.taps_by_phase
        )


@dataclass(frozen=True)
class Arrangement:
    """How a block's sites are dealt to its consumer warpgroups, and theirs to m-tiles."""

    flat_tiles: bool
    tiles_down: int
    tiles_across: int
    consumers_down: int = 1
    consumers_across: int = 1
    pitch: int = 0  # the cells in a row, if flat tiles wrap from row to row

    @property
    def tiles(self) -> int:
        return self.tiles_down * self.tiles_across

    @property
    def consumers(self) -> int:
        return self.consumers_down * self.consumers_across

    def sized(self, tile: Tile) -> Tile:
        down, across = self.consumers_down * self.tiles_down, self.consumers_across * self.tiles_across
        if not self.pitch:
            rows, columns = (down, 64 * across) if self.flat_tiles else (8 * down, 8 * across)
            return replace(tile, site_rows=rows, site_columns=columns, interleave=self.tiles_across)
        # The sites past the last whole row are multiplied too, so the cells that they read must exist.
        rows, spare = divmod(64 * down + tile.columns.halo, self.pitch)
        columns = self.pitch - tile.columns.halo
        return replace(tile, site_rows=rows, site_columns=columns, skew=tile.skew + round_up(spare, 8))

    def fragment(self, product: Product) -> Fragment:
        down, across, channels = product.tile.rows.phases, product.tile.columns.phases, product.block_channels // 4
        return Fragment(
            self.flat_tiles, self.tiles_down * down, self.tiles_across * across, channels, down * bool(self.pitch)
        )


@dataclass(frozen=True)
class ConvKernel:
    """Everything that is fixed at compile time."""

    region: Region
    main_loop: str
    product: Product
    arrangement: Arrangement
    tile: Tile
    ports: tuple[Port, ...]
    resident_weights: bool
    stages: int
    load_teams: int
    registers: Registers
    shared_bytes: int

    @cached_property
    def products(self) -> int:
        return self.product.count(self.tile.strands)

    @property
    def slice_weight_bytes(self) -> int:
        return slice_weight_bytes(self.product, self.products)

    @property
    def packs_own_weights(self) -> bool:
        elements = self.tile.slices * self.products * 2 * self.product.width * self.tile.cell_channels
        # PyTorch needs no workspace for thin inputs, so there a few microseconds buy the same peak memory.
        allowance = 4 if self.tile.channels <= 4 and self.tile.element == "float32" else 1
        return self.resident_weights and elements <= allowance * _MOST_WEIGHTS_PACKED_BY_A_BLOCK

    @property
    def packed_bytes(self) -> int:
        """Of workspace."""
        return 0 if self.packs_own_weights else self.product.parts * self.tile.slices * self.slice_weight_bytes

    def __str__(self) -> str:
        tile, product = self.tile, self.product
        axes = {"planes": product.depth, "rows": tile.rows, "columns": tile.columns}
        gathered = [name for name, axis in axes.items() if axis.gathered]
        sites, consumers = "wrapped sites" if self.arrangement.pitch else "sites", self.arrangement.consumers
        details = [
            f"{self.main_loop} 64x{product.width}",
            f"{tile.site_rows}x{tile.site_columns} {sites} on {consumers} warpgroup{'s' * (consumers > 1)}",
            f"{product.block_channels} channels a block",
            f"{self.stages} stages of {tile.chunks * tile.cell_channels} channels",
            "weights resident" if self.resident_weights else "weights streamed",
            *[f"{product.bundled_groups} groups bundled"] * (product.bundled_groups > 1),
            *[f"taps gathered along {' and '.join(gathered)}"] * bool(gathered),
            *["staged stores"] * any(port.kind == "StagedStore" for port in self.ports),
        ]
        return ", ".join(details)


def slice_weight_bytes(product: Product, products: int) -> int:
    return product.tile.terms * products * 2 * product.width * CELL_BYTES
