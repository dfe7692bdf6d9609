"""How an epilogue reaches its tensors, and what that and its arithmetic cost a thread for each output plane."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from voxfuse.layout import CHANNEL, COLUMN, ROW, Layout
from voxfuse.planner.gpu import SECTOR_BYTES, WARPGROUP
from voxfuse.planner.problems import RegionProblem
from voxfuse.planner.tile import round_up
from voxfuse.region import Output, Triple

# Instructions for one value. Operations that are not listed take one.
_INSTRUCTIONS = {
    "convolution": 0, "operand": 0, "constant": 0, "Negate": 0, "Abs": 0, "channels": 2.5,
    "Divide": 2, "Reciprocal": 6, "Sqrt": 8, "Rsqrt": 4, "Exp": 2, "Sigmoid": 5,
    "Expm1": 22, "Log": 22, "Log1p": 28, "Erf": 24, "Tanh": 16, "Power": 60, "Remainder": 60,
}  # fmt: skip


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

    def _direct(self, kind: str, layout: Layout, wide: bool) -> Port:
        run_channels = gcd(layout.vector_length(CHANNEL), self.fragment.channels, self.bundle_outputs)
        run_columns = gcd(layout.vector_length(COLUMN), self.fragment.columns) if run_channels == 1 else 1
        return Port(kind, layout.dtype, wide, run_columns, run_channels)

    def _output_port(self, output: Output, layout: Layout) -> Port:
        wide = self.problem.wide_steps[output.step]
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
        return 16 * (fragment.channels * round_up(fragment.group_rows * fragment.group_columns, 32) + 32)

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
                total += fragment.values(port.wide)
            elif port.kind in ("Store", "StagedStore"):
                total += 12
            else:
                total += channels * (3 if output and output.reduction == "Moments" else 1)
        return total

    @cached_property
    def instructions(self) -> float:
        problem, fragment = self.problem, self.fragment
        total = 20.0
        for step, wide in zip(problem.region.steps, problem.wide_steps, strict=True):
            total += _INSTRUCTIONS.get(step.operation, 1) * fragment.values(wide or step.operation == "channels")
        for port in self.ports:
            per_access = {"ChannelOperand": 0, "Pool": 2, "Summarise": 3, "StagedStore": 6}.get(port.kind, 4)
            total += per_access * fragment.values(port.wide) / (port.run_columns * port.run_channels)
        return total

    @cached_property
    def requested_bytes(self) -> float:
        """What a warpgroup asks of the L2 cache. A sector that is touched in part counts whole."""
        total = 0.0
        for port, layout in zip(self.ports, self.problem.operands + self.problem.outputs, strict=True):
            if port.kind in ("VolumeOperand", "Store", "StagedStore"):
                useful = WARPGROUP * self.fragment.values(port.wide) * layout.element_bytes
                total += useful * self._sector_waste(port, layout)
        return total

    def _sector_waste(self, port: Port, layout: Layout) -> float:
        element, fragment = layout.element_bytes, self.fragment
        if layout.strides[CHANNEL] == 1:
            run, extent = 4 * port.run_channels * element, 4 * fragment.channels * element
            return min(4 * SECTOR_BYTES, round_up(extent, SECTOR_BYTES)) / run
        if port.kind == "StagedStore":
            columns = min(layout.shape[COLUMN], fragment.group_columns)
            run = extent = prod((columns, element, fragment.group_rows if port.whole_rows else 1))
        else:
            run, extent = 8 * port.run_columns * element, 8 * fragment.columns * element
        misaligned = bool(fragment.wraps_after or layout.strides[ROW] * element % SECTOR_BYTES)
        return (round_up(extent, SECTOR_BYTES) + SECTOR_BYTES * misaligned) / run
