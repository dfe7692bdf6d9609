"""How an epilogue reaches its tensors, and what that and its arithmetic cost a thread for each output plane."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd

from voxfuse.ir.dtypes import ELEMENT_BYTES
from voxfuse.ir.layout import CHANNEL, COLUMN, ROW, VECTOR_BYTES, Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import Output, Triple
from voxfuse.planner.arch import LINE_BYTES, SECTOR_BYTES, WARPGROUP
from voxfuse.planner.pointwise_cost import instructions_of
from voxfuse.planner.tile import round_up


@dataclass(frozen=True)
class Fragment:
    """What a thread holds of an output plane, as in fragment.cuh."""

    flat: bool
    half_lines: int
    columns: int
    channels: int
    wraps_after: int = 0  # lines, if its sites wrap

    @property
    def positions(self) -> int:
        return 2 * self.half_lines * self.columns

    @property
    def group_rows(self) -> int:
        return self.half_lines * (1 if self.flat else 8)

    @property
    def group_columns(self) -> int:
        return self.columns * (64 if self.flat else 8)

    def values(self, wide: bool) -> int:
        return self.positions * (self.channels if wide else 1)

    def holds(self, window: Triple) -> bool:
        _, rows, columns = window
        if self.wraps_after:
            return self.wraps_after % rows == 0 and self.columns % columns == 0
        in_lines = self.half_lines * (1 if self.flat else 2) % rows == 0
        return in_lines and (self.columns % columns == 0 or columns in (self.columns * quads for quads in (2, 4, 8)))


@dataclass(frozen=True)
class Port:
    kind: str  # the class in the kernel's source
    dtype: str
    wide: bool
    run_columns: int = 1
    run_channels: int = 1
    whole_rows: bool = False


@dataclass(frozen=True)
class Traffic:
    """What a warpgroup's accesses to global memory touch."""

    global_lines: float
    sectors: float
    partial_sectors: float


def misalignment(layout: Layout, axis: int = ROW) -> float:
    """The share of steps along an axis that land inside a sector."""
    return 1 - gcd(layout.strides[axis] * layout.element_bytes, SECTOR_BYTES) / SECTOR_BYTES


@dataclass(frozen=True)
class Epilogue:
    problem: RegionProblem
    fragment: Fragment
    bundle_outputs: int
    staged: bool

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """For the operands, then for the outputs."""
        problem = self.problem
        operands = [
            self._direct("VolumeOperand", layout, layout.shape[CHANNEL] > 1)
            if layout.varies_in_space
            else Port("ChannelOperand", layout.dtype, layout.shape[CHANNEL] > 1)
            for layout in problem.operands
        ]
        return (*operands, *map(self._output_port, problem.region.outputs, problem.outputs))

    @property
    def _channel_run(self) -> int:
        return gcd(self.fragment.channels, VECTOR_BYTES // self.problem.input.element_bytes)

    def _direct(self, kind: str, layout: Layout, wide: bool) -> Port:
        run_channels = gcd(layout.vector_length(CHANNEL), self._channel_run, self.bundle_outputs)
        run_columns = gcd(layout.vector_length(COLUMN), self.fragment.columns) if run_channels == 1 else 1
        return Port(kind, layout.dtype, wide, run_columns, run_channels)

    def _output_port(self, output: Output, layout: Layout) -> Port:
        wide = self.problem.varies_by_channel[output.expr]
        if not output.is_store:
            return Port("Pool" if output.window else "Summarise", output.dtype, wide)
        if self.staged and wide and layout.strides[COLUMN] == 1:
            whole_rows = layout.strides[ROW] == layout.shape[COLUMN] <= self.fragment.group_columns
            return Port("StagedStore", output.dtype, wide, whole_rows=whole_rows)
        return self._direct("Store", layout, wide)

    @cached_property
    def scratch_bytes(self) -> int:
        if all(port.kind != "StagedStore" for port in self.ports):
            return 0
        fragment = self.fragment
        return 16 * (fragment.channels * round_up(fragment.group_rows * fragment.group_columns, 32) + 32) + 384

    @cached_property
    def registers(self) -> int:
        """What the ports keep through the main loop, and what the arithmetic needs beside the accumulators."""
        problem, fragment = self.problem, self.fragment
        total = fragment.values(True) * (2 if problem.region.reduces_channels else 1) // 2
        total += 4 * fragment.half_lines * bool(fragment.wraps_after)
        for port, output in zip(self.ports, [None] * len(problem.operands) + [*problem.region.outputs], strict=True):
            channels = fragment.channels if port.wide else 1
            if output and output.window:
                total += fragment.values(port.wide) // output.window[1] // min(output.window[2], fragment.columns) + 6
            elif port.kind == "VolumeOperand":
                total += (
                    fragment.values(port.wide)
                    * max(ELEMENT_BYTES[port.dtype], 4 // (port.run_columns * port.run_channels))
                    // 4
                    + 4
                )
            elif port.kind in ("Store", "StagedStore"):
                total += 12
            else:
                total += channels * (3 if output and output.reduction == "Moments" else 1)
        return total

    @cached_property
    def instructions(self) -> float:
        problem, fragment = self.problem, self.fragment
        total = 11.0 * self.staged_runs
        for step, wide in zip(problem.region.exprs, problem.varies_by_channel, strict=True):
            total += instructions_of(step) * fragment.values(wide or step.operation == "channels")
        for port in self.ports:
            per_access = {"ChannelOperand": 0, "Pool": 1, "Summarise": 3}.get(port.kind, 4)
            total += per_access * fragment.values(port.wide) / (port.run_columns * port.run_channels)
        for output in problem.region.outputs:
            if output.window:
                planes, rows, columns = output.window
                windows = (
                    fragment.values(problem.varies_by_channel[output.expr]) / rows / min(columns, fragment.columns)
                )
                total += 8 * windows / (planes or problem.size[0])
        return total

    @cached_property
    def staged_runs(self) -> int:
        """That each warp copies out."""
        staged = [port for port in self.ports if port.kind == "StagedStore"]
        return self.fragment.channels * sum(1 if port.whole_rows else self.fragment.group_rows for port in staged)

    @cached_property
    def summaries(self) -> int:
        """That a thread merges with other lanes' after each item."""
        return sum(self.fragment.channels if port.wide else 1 for port in self.ports if port.kind == "Summarise")

    @cached_property
    def volume_operands(self) -> int:
        return sum(port.kind == "VolumeOperand" for port in self.ports)

    @cached_property
    def traffic(self) -> Traffic:
        problem, lines, sectors, partial = self.problem, 0.0, 0.0, 0.0
        windows = [None] * len(problem.operands) + [output.window for output in problem.region.outputs]
        for port, layout, window in zip(self.ports, problem.operands + problem.outputs, windows, strict=True):
            if port.kind in ("ChannelOperand", "Summarise"):
                continue
            planes, rows, columns = window or (1, 1, 1)
            values = WARPGROUP * self.fragment.values(port.wide) / ((planes or problem.size[0]) * rows * columns)
            values *= min(1, layout.shape[CHANNEL] / (4 * self.fragment.channels)) if port.wide else 1
            useful, span, misaligned = self._run(port, layout, columns)
            runs, touched = values * layout.element_bytes / useful, ceil(span / SECTOR_BYTES) + misaligned
            lines, sectors = lines + runs * max(1, span / LINE_BYTES), sectors + runs * touched
            if port.kind != "VolumeOperand":
                partial += runs * (touched if useful < span or span < SECTOR_BYTES else 2 * misaligned)
        return Traffic(lines, sectors, partial)

    def _run(self, port: Port, layout: Layout, window_columns: int) -> tuple[float, float, float]:
        """Of the lanes that lie together in one access: their bytes, their span, and how often it is misaligned."""
        element, fragment = layout.element_bytes, self.fragment
        if layout.strides[CHANNEL] == 1:
            # With a few channels, neighbouring positions share sectors.
            if 0 < layout.strides[COLUMN] * element < SECTOR_BYTES:
                span = 8 * fragment.columns * layout.strides[COLUMN] * element
                return span / fragment.columns / min(fragment.channels, 2), span, misalignment(layout)
            span = min(4 * self._channel_run, layout.shape[CHANNEL]) * element
            return span * port.run_channels / self._channel_run, span, misalignment(layout, COLUMN)
        misaligned = max(misalignment(layout), 0.75 * bool(fragment.wraps_after))
        if port.kind == "StagedStore":
            rows = fragment.group_rows if port.whole_rows else 1
            span = min(layout.shape[COLUMN], fragment.group_columns) * element * rows
            return span, span, misaligned
        lane_columns = fragment.columns / window_columns
        return 8 * element * min(port.run_columns, lane_columns), 8 * element * lane_columns, misaligned
