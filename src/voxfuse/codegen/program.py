"""A program is what code generation returns. This module also writes the C++ that every kernel's source shares."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields

from voxfuse.codegen.arguments import TensorArgument
from voxfuse.codegen.cpp import CPP_TYPES, block
from voxfuse.codegen.hidden import hidden_struct
from voxfuse.codegen.prologue import prologue_members
from voxfuse.ir.region import HiddenLayer, Prologue
from voxfuse.planner.arch import Registers
from voxfuse.planner.tile import Axis, Producers, Tile
from voxfuse.runtime.launch import Launch

Member = int | str | Axis | Tile | Prologue | HiddenLayer


@dataclass(frozen=True)
class Program:
    """The source of some kernels and the launches that run them in order. All launches take the same arguments."""

    source: str
    launches: tuple[Launch, ...]
    sizes: Mapping[str, tuple[int, ...]]
    tensors: tuple[TensorArgument, ...]
    workspace_bytes: int


def pipeline_members(stages: int, producers: Producers, registers: Registers, shared_bytes: int) -> dict[str, Member]:
    return {
        "stages": stages,
        "producers": producers.warpgroups,
        "producer_groups": producers.groups,
        "producer_registers": registers.producer,
        "consumer_registers": registers.consumer,
        "shared_bytes": shared_bytes,
    }


def struct(name: str, members: Mapping[str, Member]) -> str:
    """Returns a C++ struct with a constant or a type for each member. `m_warps` becomes `kMWarps`, for example."""
    lines = []
    for key, value in members.items():
        title = key.title().replace("_", "")
        if isinstance(value, str):
            lines.append(f"using {title} = {CPP_TYPES[value]};")
        elif isinstance(value, int):
            lines.append(f"static constexpr {type(value).__name__} k{title} = {str(value).lower()};")
        elif isinstance(value, Prologue):
            lines += prologue_members(value)
        elif isinstance(value, HiddenLayer):
            lines.append(hidden_struct(value))
        elif isinstance(value, Axis):
            lines.append(f"using {title}Spec = AxisSpec<{', '.join(map(str, astuple(value))).lower()}>;")
        else:
            lines.append(struct(f"{title}Spec", {field.name: getattr(value, field.name) for field in fields(value)}))
    return block(f"struct {name}", lines, "};")


def entry_point(launch: Launch, call: str) -> str:
    return f"VF_KERNEL({launch.kernel}, {launch.threads}, Tensors) {{ {call}; }}"
