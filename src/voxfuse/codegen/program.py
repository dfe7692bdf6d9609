"""What code generation returns, and the pieces of C++ that every kernel's source shares."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields

from voxfuse.codegen.cpp import CPP_TYPES, block
from voxfuse.codegen.prologue import prologue_members
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Schedule
from voxfuse.ir.region import MOST_PIECES, Prologue, Triple
from voxfuse.planner.arch import Registers
from voxfuse.planner.tile import Axis, Tile
from voxfuse.runtime.launch import Launch

FIRST_SCRATCH = 2
TENSOR_WORDS = 6  # an address and five strides

Member = int | str | Axis | Tile | Prologue


@dataclass(frozen=True)
class Program:
    """All launches take the same `Arguments`. Its tensors are the caller's, but for some at `FIRST_SCRATCH`."""

    source: str
    launches: tuple[Launch, ...]
    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # of every tensor
    scratch_offsets: tuple[int, ...]  # in bytes, of the tensors that lie in the workspace
    workspace_bytes: int


def sizes_of(input: Layout, output_size: Triple, schedule: Schedule) -> tuple[int, ...]:
    """The words of `Sizes` in schedule.cuh."""
    seams = (*input.piece_ends, *[0] * MOST_PIECES)[: MOST_PIECES - 1]
    return (input.shape[0], *input.size, *output_size, *seams, *schedule.tiles, schedule.run_planes, schedule.workers)


def ring_members(stages: int, load_teams: int, registers: Registers, shared_bytes: int) -> dict[str, Member]:
    return {
        "stages": stages,
        "load_teams": load_teams,
        "loader_registers": registers.loader,
        "consumer_registers": registers.consumer,
        "shared_bytes": shared_bytes,
    }


def struct(name: str, members: Mapping[str, Member]) -> str:
    lines = []
    for key, value in members.items():
        title = key.title().replace("_", "")
        if isinstance(value, str):
            lines.append(f"using {title} = {CPP_TYPES[value]};")
        elif isinstance(value, int):
            lines.append(f"static constexpr {type(value).__name__} k{title} = {str(value).lower()};")
        elif isinstance(value, Prologue):
            lines += prologue_members(value)
        elif isinstance(value, Axis):
            lines.append(f"using {title}Spec = AxisSpec<{', '.join(map(str, astuple(value))).lower()}>;")
        else:
            lines.append(struct(f"{title}Spec", {field.name: getattr(value, field.name) for field in fields(value)}))
    return block(f"struct {name}", lines, "};")


def entry_point(launch: Launch, call: str) -> str:
    return f"VF_KERNEL({launch.kernel}, {launch.threads}, Tensors) {{ {call}; }}"
