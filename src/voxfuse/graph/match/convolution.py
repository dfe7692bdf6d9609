"""Reads the convolutions of a graph, once they all have five dimensions."""

from dataclasses import dataclass, replace

from torch.fx import Node, map_arg

from voxfuse import config, ops
from voxfuse.config import CompileSettings
from voxfuse.graph.match.nodes import aten, device_of, hint, named_arguments, shape, value
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import Convolution, Region, triple
from voxfuse.ops.dispatch import FORCED

CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default, ops.convolve, ops.weight_gradient)
# These arguments have a value for each spatial axis. An axis that lifting adds gets the one given here.
SPATIAL_ARGUMENTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "size": 1}
# These are keys of a node's meta. RANK holds the number of spatial axes that a lifted convolution had.
RANK, _RULES = "voxfuse rank", "voxfuse rules"
# A node with this key takes a hidden layer's input and weight matrix, and the key holds its `Convolution`.
WITH_HIDDEN_LAYER = "voxfuse with hidden layer"


@dataclass(frozen=True)
class ConvNode:
    node: Node
    convolution: Convolution
    input: Node
    weight: Node
    bias: Node | None
    forced: bool

    def problem(
        self, region: Region, input: Layout, operands: tuple[Layout, ...], settings: CompileSettings
    ) -> RegionProblem:
        size = triple([hint(n) for n in shape(self.node)[2:]])
        return RegionProblem(region, input, operands, size, settings.launch.allow_tf32)


def unsupported_reason(convolution: Convolution, input: Node, weight: Node, settings: CompileSettings) -> str | None:
    """Returns why our kernels cannot take this convolution, if they cannot. Under strict() a 3D one raises."""
    if any(hint(size) == 0 for size in shape(input)[1:] + shape(weight)):
        return "it has nothing to multiply"
    emulating = settings.emulate or bool(settings.assumed_gpu)
    reason = config.unsupported_reason(device_of(input), value(input).dtype, emulating)
    if device_of(weight) != device_of(input):
        reason = f"the input is on {device_of(input)} and the weight on {device_of(weight)}"
    if reason and settings.strict and convolution.rank == 3:
        raise config.strict_error(reason)
    return reason


def convolution_of(call: Node) -> Convolution | None:
    """Reads a call that names a convolution's arguments as ATen does. Returns None unless it has five dimensions."""
    if WITH_HIDDEN_LAYER in call.meta:
        return call.meta[WITH_HIDDEN_LAYER]  # type: ignore[no-any-return]
    arguments = map_arg(named_arguments(call), value)
    if arguments["weight"].dim() != 5:
        return None
    stride, padding, dilation = ([int(n) for n in arguments[name]] for name in ("stride", "padding", "dilation"))
    transposed, groups = arguments["transposed"], int(arguments["groups"])
    convolution = Convolution.of_weight(arguments["weight"].shape, stride, padding, dilation, transposed, groups)
    return replace(convolution, rank=call.meta.get(RANK, 3))


def read_conv_node(node: Node) -> ConvNode | None:
    if node.target not in (aten.convolution.default, ops.convolve) or not (convolution := convolution_of(node)):
        return None
    arguments = named_arguments(node)
    tensors = arguments["input"], arguments["weight"], arguments["bias"]
    return ConvNode(node, convolution, *tensors, bool(arguments.get("policy", 0) & FORCED or convolution.hidden))


def note_rule(convolution: Node, rule: str) -> None:
    """Remembers for `explain` that a rewrite applied. Tracing carries `custom` from Dynamo's graph to ATen's."""
    convolution.meta["custom"] = {**convolution.meta.get("custom", {}), _RULES: (*rules_of(convolution), rule)}


def rules_of(convolution: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(convolution.meta.get("custom", {}).get(_RULES, ())))
