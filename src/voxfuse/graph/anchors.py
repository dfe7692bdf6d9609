"""The 3D convolutions of a graph, and the settings under which they are judged."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node, map_arg

from voxfuse import modes, ops
from voxfuse.graph.nodes import aten, hint, named_arguments, shape, value
from voxfuse.layout import Layout
from voxfuse.planner.gpu import Gpu
from voxfuse.planner.problems import RegionProblem
from voxfuse.region import Convolution, Region, triple


class Settings(NamedTuple):
    """The switches as they stood when a graph was traced. Its backward graph is compiled later, on another thread."""

    strict: bool
    emulate: bool
    float32_terms: int
    main_loop: str | None
    assumed_gpu: Gpu | None = None  # to plan for, wherever the tensors are

    @staticmethod
    def current() -> "Settings":
        switches = modes.switches
        return Settings(switches.strict, switches.emulate, modes.float32_terms(), modes.main_loop_override())

    def gpu(self, node: Node) -> Gpu:
        return self.assumed_gpu or modes.gpu_of(value(node).device)

    def terms(self, node: Node) -> int:
        return self.float32_terms if value(node).dtype == torch.float32 else 1

    def forces(self, node: Node) -> bool:
        return self.strict or (self.emulate and value(node).device.type == "cpu")

    def obstacle(self, input: Node, weight: Node) -> str | None:
        """Why our kernels cannot take this convolution. Raises under strict()."""
        if any(hint(size) == 0 for size in shape(input)[1:] + shape(weight)):
            return "it has nothing to multiply"
        reason = modes.obstacle(value(input).device, value(input).dtype, self.emulate or bool(self.assumed_gpu))
        if reason and self.strict:
            raise modes.strict_error(reason)
        return reason


@dataclass(frozen=True)
class Anchor:
    node: Node
    convolution: Convolution
    input: Node
    weight: Node
    bias: Node | None
    forced: bool

    def problem(self, region: Region, input: Layout, operands: tuple[Layout, ...], settings: Settings) -> RegionProblem:
        size = triple([hint(n) for n in shape(self.node)[2:]])
        return RegionProblem(region, input, operands, size, settings.terms(self.node))


def convolution_of(call: Node) -> Convolution | None:
    """Of a call that names a convolution's arguments as ATen does. None unless it has three dimensions."""
    arguments = map_arg(named_arguments(call), value)
    if arguments["weight"].dim() != 5:
        return None
    stride, padding, dilation = ([int(n) for n in arguments[name]] for name in ("stride", "padding", "dilation"))
    transposed, groups = arguments["transposed"], int(arguments["groups"])
    return Convolution.of_weight(arguments["weight"].shape, stride, padding, dilation, transposed, groups)


def read_anchor(node: Node) -> Anchor | None:
    if node.target not in (aten.convolution.default, ops.convolve) or not (convolution := convolution_of(node)):
        return None
    arguments = named_arguments(node)
    tensors = arguments["input"], arguments["weight"], arguments["bias"]
    return Anchor(node, convolution, *tensors, arguments.get("forced", False))
