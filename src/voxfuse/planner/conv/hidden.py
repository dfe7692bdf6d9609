"""Sizes the main loops that keep a hidden layer in registers. It mirrors kernels/conv/hidden*.cuh."""

from dataclasses import dataclass

from voxfuse.ir.region import HiddenLayer, Span
from voxfuse.planner.arch import WARP, WARPGROUP
from voxfuse.planner.pointwise_cost import instructions_of
from voxfuse.planner.tile import CELL_BYTES, ceil_div, round_up

BLOCK_WIDTH = 16
CHUNK_CHANNELS = 8
# One stage holds all the input's channels. Up to this many, a producer has the registers to load them in any layout.
MOST_CHANNELS = 160
_ONES_BYTES = 128
_WARPS = WARPGROUP // WARP
_MOST_M_WARPS = 16
_EXPR_REGISTERS = 24
_MASK_INSTRUCTIONS = 20


def chunks_of(span: Span) -> int:
    return span.channels // CHUNK_CHANNELS + span.has_ones


def steps_of(span: Span) -> int:
    """An MMA sums over two chunks."""
    return ceil_div(chunks_of(span), 2)


def block_channel_choices(layer: HiddenLayer, out_channels: int) -> list[int]:
    """A projection keeps all its outputs in one block, or each block would compute the hidden layer again."""
    if not layer.products:
        return [round_up(out_channels, CHUNK_CHANNELS)]
    return [BLOCK_WIDTH * warps for warps in range(1, _MOST_M_WARPS + 1) if layer.width % (BLOCK_WIDTH * warps) == 0]


@dataclass(frozen=True)
class HiddenLoop:
    """The main loop of a hidden layer. For products, `block_channels` counts a block's hidden channels."""

    layer: HiddenLayer
    block_channels: int

    @property
    def steps(self) -> int:
        return sum(map(steps_of, self.layer.expansions))

    @property
    def _second_mmas(self) -> int:
        """The MMAs that take the results of 16 hidden channels at 16 positions."""
        return sum(map(chunks_of, self.layer.products)) or self.block_channels // CHUNK_CHANNELS

    @property
    def weight_bytes(self) -> int:
        blocks = 0 if self.layer.products else self.layer.width // BLOCK_WIDTH
        return _ONES_BYTES + blocks * (32 * self.steps + 2 * self.block_channels) * CELL_BYTES

    def split_k_warps(self, consumers: int) -> int:
        """Returns how many warps share the products of each hidden channel, or 0 if they do not divide evenly."""
        splits, idle = divmod(_WARPS * consumers, self.block_channels // BLOCK_WIDTH)
        return 0 if idle else splits

    def registers(self, m_tiles: int) -> int:
        each = 4 * (self.steps + self._second_mmas + len(self.layer.results)) + 8 * len(self.layer.expansions)
        return each * (1 if self.layer.products else m_tiles) + _EXPR_REGISTERS

    def work(self, m_tiles: int) -> tuple[float, float, float]:
        """Returns what a stage takes of a warpgroup: MMAs, cycles of shared memory, and instructions of each warp."""
        layer = self.layer
        blocks = m_tiles * (self.block_channels if layer.products else layer.width) // BLOCK_WIDTH
        # A projection reads its weights once for all its m-tiles.
        reads = blocks if layer.products else blocks / m_tiles
        mmas = blocks * (2 * self.steps + self._second_mmas)
        arithmetic = 8 * sum(map(instructions_of, layer.exprs)) + 4 * len(layer.results)
        arithmetic += (_MASK_INSTRUCTIONS + 4 * len(layer.results)) * bool(layer.products)
        instructions = mmas + reads * (self.steps + self._second_mmas) + blocks * arithmetic
        return _WARPS * mmas, _WARPS * reads * (4 * self.steps + 2 * self._second_mmas), instructions
