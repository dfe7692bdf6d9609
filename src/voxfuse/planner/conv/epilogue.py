"""Chooses an epilogue's visitors, and estimates what they and its arithmetic cost a thread for each output plane."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd

from voxfuse.ir.dtypes import ELEMENT_BYTES
from voxfuse.ir.layout import CHANNEL, COLUMN, DEPTH, ROW, VECTOR_BYTES, Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import Output, Triple
from voxfuse.planner.arch import LINE_BYTES, SECTOR_BYTES, WARPGROUP
from voxfuse.planner.pointwise_cost import instructions_of
from voxfuse.planner.tile import round_up

_INPUTS_OF_A_LONG_SUM = 96
_STATE_REGISTERS = {"Moments": 3, "Softmax": 2}
_SOFTMAX_INSTRUCTIONS = 5  # An online softmax takes this many more for each value than another statistic.
_INSTRUCTIONS_PER_ROW = 9  # These take a thread's total across the quads and the warpgroups.
_INSTRUCTIONS_PER_ACCESS = {
    "ChannelOperand": 0,
    "RowOperand": 0,
    "SharedOperand": 0.25,
    "Pool": 1,
    "VolumeReduction": 3,
}


@dataclass(frozen=True)
class Fragment:
    """The block of an output plane that one thread holds, as in kernels/epilogue/fragment.cuh."""

    flat: bool
    half_lines: int
    columns: int
    channels: int
    wraps_after: int = 0  # If the m-tiles wrap, only this many lines are adjacent.

    @property
    def positions(self) -> int:
        return 2 * self.half_lines * self.columns

    @property
    def group_rows(self) -> int:
        return self.half_lines * (1 if self.flat else 8)

    @property
    def group_columns(self) -> int:
        return self.columns * (64 if self.flat else 8)

    @property
    def buffer_bytes(self) -> int:
        """The size of a warpgroup's buffer in kernels/epilogue/buffered_store.cuh."""
        return 16 * (self.channels * round_up(self.group_rows * self.group_columns, 32) + 32) + 384

    @property
    def shared_operand_bytes(self) -> int:
        """Each of a warpgroup's four warps keeps a float for each channel of the four lanes of a quad."""
        return 4 * 4 * self.channels * 4

    def values(self, per_channel: bool) -> int:
        return self.positions * (self.channels if per_channel else 1)

    def holds(self, window: Triple) -> bool:
        """Returns whether a pooling window's rows lie within a thread, and its columns within a warp."""
        _, rows, columns = window
        if self.wraps_after:
            return self.wraps_after % rows == 0 and self.columns % columns == 0
        in_lines = self.half_lines * (1 if self.flat else 2) % rows == 0
        return in_lines and (self.columns % columns == 0 or columns in (self.columns * quads for quads in (2, 4, 8)))


@dataclass(frozen=True)
class Visitor:
    """An epilogue visitor reads or writes one tensor, in vectors of `run_columns` x `run_channels` elements."""

    kind: str  # This is the name of its class in the kernel's source.
    dtype: str
    per_channel: bool
    run_columns: int = 1
    run_channels: int = 1
    whole_rows: bool = False
    whole_lines: bool = True  # If set, a load that misses L2 fetches its whole line.


@dataclass(frozen=True)
class Traffic:
    """The lines and sectors of global memory that a warpgroup touches for each output plane."""

    global_lines: float
    sectors: float
    partial_sectors: float


def misalignment(layout: Layout, axis: int = ROW) -> float:
    """Returns the share of the positions along an axis, in any plane or channel, that start inside a sector."""
    steps = [stride for stride in (layout.strides[each] for each in (CHANNEL, DEPTH, axis)) if stride != 1]
    return 1 - gcd(gcd(*steps) * layout.element_bytes, SECTOR_BYTES) / SECTOR_BYTES


@dataclass(frozen=True)
class Epilogue:
    """A region's epilogue on one fragment. If `buffered`, its default-layout stores go through shared memory."""

    problem: RegionProblem
    fragment: Fragment
    merged_outputs: int
    buffered: bool

    @cached_property
    def visitors(self) -> tuple[Visitor, ...]:
        """The visitors of the operands, followed by those of the outputs."""
        problem = self.problem
        operands = map(self._operand_visitor, problem.operands)
        return (*operands, *map(self._output_visitor, problem.region.outputs, problem.outputs))

    def _operand_visitor(self, layout: Layout) -> Visitor:
        per_channel = layout.shape[CHANNEL] > 1
        if not layout.varies_in_space:
            return Visitor(self._constant_kind(layout), layout.dtype, per_channel)
        if self.fragment.flat or layout.strides[DEPTH] or layout.strides[ROW]:
            return self._direct("VolumeOperand", layout, per_channel)
        return Visitor("RowOperand", layout.dtype, per_channel)

    def _constant_kind(self, operand: Layout) -> str:
        """After a long sum, reading an operand from shared memory again costs little beside the registers it frees."""
        is_long = self.problem.convolution.group_inputs >= _INPUTS_OF_A_LONG_SUM
        is_large = operand.shape[CHANNEL] > 1 and self.fragment.channels >= 16 and self.fragment.channels % 4 == 0
        return "SharedOperand" if is_long and is_large else "ChannelOperand"

    @property
    def _channel_run(self) -> int:
        return gcd(self.fragment.channels, VECTOR_BYTES // max(2, self.problem.input.element_bytes))

    def _direct(self, kind: str, layout: Layout, per_channel: bool) -> Visitor:
        run_channels = gcd(layout.vector_length(CHANNEL), self._channel_run, self.merged_outputs)
        run_columns = gcd(layout.vector_length(COLUMN), self.fragment.columns) if run_channels == 1 else 1
        return Visitor(
            kind, layout.dtype, per_channel, run_columns, run_channels, whole_lines=not layout.skips_channels
        )

    def _output_visitor(self, output: Output, layout: Layout) -> Visitor:
        per_channel = self.problem.varies_by_channel[output.expr] and output.reduction != "Products"
        if not output.is_store:
            return Visitor("Pool" if output.window else "VolumeReduction", output.dtype, per_channel)
        if self.buffered and per_channel and layout.strides[COLUMN] == 1:
            whole_rows = layout.strides[ROW] == layout.shape[COLUMN] <= self.fragment.group_columns
            return Visitor("BufferedStore", output.dtype, per_channel, whole_rows=whole_rows)
        return self._direct("Store", layout, per_channel)

    @cached_property
    def scratch_bytes(self) -> int:
        """The shared memory that each warpgroup needs."""
        shared_operands = sum(visitor.kind == "SharedOperand" for visitor in self.visitors)
        return self.buffer_bytes + shared_operands * self.fragment.shared_operand_bytes

    @cached_property
    def row_exchange_bytes(self) -> int:
        """What a warpgroup needs beyond that if it shares its rows with others, as in kernels/epilogue/rows.cuh."""
        return 16 * 2 * self.fragment.half_lines * self.fragment.channels * 4 * self.problem.region.reduces_rows

    @cached_property
    def buffer_bytes(self) -> int:
        return self.fragment.buffer_bytes * any(visitor.kind == "BufferedStore" for visitor in self.visitors)

    @cached_property
    def arithmetic_registers(self) -> int:
        return self.fragment.values(True) * (2 if self.problem.region.reduces_channels_or_rows else 1) // 2

    @cached_property
    def visitor_registers(self) -> int:
        """The registers that the visitors keep through the main loop."""
        problem, fragment = self.problem, self.fragment
        total = 4 * fragment.half_lines * bool(fragment.wraps_after)
        for visitor, output in zip(
            self.visitors, [None] * len(problem.operands) + [*problem.region.outputs], strict=True
        ):
            channels = fragment.channels if visitor.per_channel else 1
            if output and output.window:
                total += (
                    fragment.values(visitor.per_channel) // output.window[1] // min(output.window[2], fragment.columns)
                    + 6
                    + (channels + 1) * output.is_statistic
                )
            elif visitor.kind == "VolumeOperand":
                total += (
                    fragment.values(visitor.per_channel)
                    * max(ELEMENT_BYTES[visitor.dtype], 4 // (visitor.run_columns * visitor.run_channels))
                    // 4
                    + 4
                )
            elif visitor.kind in ("Store", "BufferedStore"):
                total += 12
            elif visitor.kind == "RowOperand":
                total += channels * fragment.columns
            elif visitor.kind != "SharedOperand":
                total += channels * _STATE_REGISTERS.get(output.reduction if output else "", 1)
        return total

    @cached_property
    def instructions(self) -> float:
        problem, fragment = self.problem, self.fragment
        total = 11.0 * self.buffered_runs
        of_rows: set[int] = set()  # These values are the same all along a row.
        for index, (expr, per_channel) in enumerate(zip(problem.region.exprs, problem.varies_by_channel, strict=True)):
            values = fragment.values(per_channel or expr.operation == "channels")
            is_shared = bool(expr.inputs) and of_rows.issuperset(expr.inputs) and problem.region.reduces_rows
            total += instructions_of(expr) * values / (fragment.columns if is_shared else 1)
            total += _INSTRUCTIONS_PER_ROW * values / fragment.columns * (expr.operation == "row")
            of_rows.update([index] * (is_shared or expr.operation in ("row", "constant")))
        for visitor in self.visitors:
            per_access = _INSTRUCTIONS_PER_ACCESS.get(visitor.kind, 4)
            total += per_access * fragment.values(visitor.per_channel) / (visitor.run_columns * visitor.run_channels)
        for output in problem.region.outputs:
            if output.reduction == "Softmax":
                total += _SOFTMAX_INSTRUCTIONS * fragment.values(problem.varies_by_channel[output.expr])
            if output.window:
                planes, rows, columns = output.window
                windows = (
                    fragment.values(problem.varies_by_channel[output.expr]) / rows / min(columns, fragment.columns)
                )
                finishing = 8 + sum(map(instructions_of, output.after))
                total += finishing * windows / (planes or problem.size[0])
        return total

    @cached_property
    def buffered_runs(self) -> int:
        """The runs that each warp copies out of shared memory."""
        buffered = [visitor for visitor in self.visitors if visitor.kind == "BufferedStore"]
        return self.fragment.channels * sum(
            1 if visitor.whole_rows else self.fragment.group_rows for visitor in buffered
        )

    @cached_property
    def states(self) -> int:
        """The states of statistics that a thread merges with other lanes' after each work tile."""
        outputs = zip(self.visitors[len(self.problem.operands) :], self.problem.region.outputs, strict=True)
        return sum(self.fragment.channels if visitor.per_channel else 1 for visitor, o in outputs if o.is_statistic)

    @cached_property
    def volume_operands(self) -> int:
        return sum(visitor.kind == "VolumeOperand" for visitor in self.visitors)

    @cached_property
    def traffic(self) -> Traffic:
        problem, lines, sectors, partial = self.problem, 0.0, 0.0, 0.0
        outputs = [None] * len(problem.operands) + [*problem.region.outputs]
        for visitor, layout, output in zip(self.visitors, problem.operands + problem.outputs, outputs, strict=True):
            if visitor.kind in ("ChannelOperand", "RowOperand", "SharedOperand") or (output and output.is_statistic):
                continue
            planes, rows, columns = (output and output.window) or (1, 1, 1)
            values = (
                WARPGROUP * self.fragment.values(visitor.per_channel) / ((planes or problem.size[0]) * rows * columns)
            )
            values *= min(1, layout.shape[CHANNEL] / (4 * self.fragment.channels)) if visitor.per_channel else 1
            useful, span, misaligned = self._run(visitor, layout, columns)
            runs, touched = values * layout.element_bytes / useful, ceil(span / SECTOR_BYTES) + misaligned
            lines, sectors = lines + runs * max(1, span / LINE_BYTES), sectors + runs * touched
            if visitor.kind != "VolumeOperand":
                partial += runs * (touched if useful < span or span < SECTOR_BYTES else 2 * misaligned)
        return Traffic(lines, sectors, partial)

    def _run(self, visitor: Visitor, layout: Layout, window_columns: int) -> tuple[float, float, float]:
        """Returns the bytes and the span of the adjacent lanes in one access, and how often it is misaligned."""
        element, fragment = layout.element_bytes, self.fragment
        if layout.strides[CHANNEL] == 1:
            # With a few channels, neighbouring positions share sectors.
            if 0 < layout.strides[COLUMN] * element < SECTOR_BYTES:
                span = 8 * fragment.columns * layout.strides[COLUMN] * element
                return span / fragment.columns / min(fragment.channels, 2), span, misalignment(layout)
            span = min(4 * self._channel_run, layout.shape[CHANNEL]) * element
            return span * visitor.run_channels / self._channel_run, span, misalignment(layout, COLUMN)
        misaligned = max(misalignment(layout), 0.75 * bool(fragment.wraps_after))
        if visitor.kind == "BufferedStore":
            rows = fragment.group_rows if visitor.whole_rows else 1
            span = min(layout.shape[COLUMN], fragment.group_columns) * element * rows
            return span, span, misaligned
        lane_columns = fragment.columns / window_columns
        return 8 * element * min(visitor.run_columns, lane_columns), 8 * element * lane_columns, misaligned
