"""Fills in the `Arguments` of kernels/common/arguments.cuh, for the loader and for exported files alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import Schedule
from voxfuse.ir.region import MOST_PIECES, Triple
from voxfuse.runtime.headers import with_headers

T = TypeVar("T")


@dataclass(frozen=True)
class TensorArgument:
    """One of a kernel's tensors. Unless it lies in the workspace, its address is that of the caller's next tensor."""

    name: str
    strides: tuple[int, ...]
    workspace_offset: int | None = None  # This counts bytes.


def call_order(inputs: Sequence[T], weight: T, operands: Sequence[T], outputs: Sequence[T]) -> list[T]:
    """Returns the tensors in the order of `Arguments::tensors`. `inputs` are the tensors of the prologue.

    wgrad writes its result to `weight`, takes the tensors of the output's gradient as `operands`, and has no `outputs`.
    """
    return [inputs[0], weight, *operands, *outputs, *inputs[1:]]


def tensor_arguments(
    input: Layout,
    weight: Layout,
    in_workspace: Sequence[TensorArgument],
    operands: Sequence[Layout],
    outputs: Sequence[Layout] = (),
) -> tuple[TensorArgument, ...]:
    """Returns all of a kernel's tensors. The caller's are named input0, weight, operand0, output0 and so on."""

    def named(role: str, layouts: Sequence[Layout]) -> list[TensorArgument]:
        return [TensorArgument(f"{role}{index}", layout.strides) for index, layout in enumerate(layouts)]

    inputs, rest = named("input", input.tensors), [*in_workspace, *named("operand", operands)]
    return tuple(call_order(inputs, TensorArgument("weight", weight.strides), rest, named("output", outputs)))


def tensor_indices(tensors: Sequence[TensorArgument]) -> dict[str, int]:
    return {tensor.name: index for index, tensor in enumerate(tensors)}


def index_members(tensors: Sequence[TensorArgument]) -> dict[str, int]:
    """Returns the members of a generated `Config` by which the templates find the tensors that every kernel has."""
    indices = tensor_indices(tensors)
    return {
        "input_index": indices["input0"],
        "weight_index": indices["weight"],
        "workspace_index": indices["workspace"],
        "further_index": indices.get("input1", len(tensors)),
    }


@cache
def _size_fields() -> list[str]:
    """Reads the names of the fields of `Sizes` from the header, in their order."""
    (body,) = re.findall(r"struct Sizes \{(.*?)\};", with_headers('#include "common/arguments.cuh"\n'), re.DOTALL)
    return re.findall(r"^[\w ]+ (\w+)(?:\[\d+\])?;", body, re.MULTILINE)


def size_arguments(input: Layout, output_size: Triple, schedule: Schedule) -> dict[str, tuple[int, ...]]:
    """Returns the 64-bit words of each field of `Sizes`, in the header's order."""
    words = {
        "samples": input.shape[:1],
        "input": input.size,
        "output": output_size,
        "piece_ends": (*input.piece_ends, *[0] * MOST_PIECES)[: MOST_PIECES - 1],
        "tiles": schedule.tiles,
        "run_planes": (schedule.run_planes,),
        "persistent_blocks": (schedule.persistent_blocks,),
    }
    return {name: words[name] for name in _size_fields()}
