"""The plans that the benchmark's workloads get at full size. Needs no GPU."""

import torch

from voxfuse.api.explain import decide
from voxfuse.bench.layers import LAYERS
from voxfuse.bench.problems import PROBLEMS
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import Region

LAYER_PASSES = [(name, which) for name, layer in LAYERS.items() for which in layer.passes]


def layer_problem(name, which, order):
    layer = LAYERS[name]
    convolution = layer.convolution
    shapes = layer.shape, (layer.shape[0], layer.out_channels, *convolution.output_size(layer.shape[2:]))
    input, output = (Layout.dense(shape, order, "bfloat16") for shape in shapes)
    if which == "weight-gradient":
        return WgradProblem.of(convolution, input, output, True)
    if which == "input-gradient":
        convolution, input, output = convolution.adjoint(), output, input
    return RegionProblem(Region.plain(convolution, "bfloat16", order), input, (), output.size, True)


def problem_decisions(name, gpu):
    with torch.device("meta"):
        shapes = [tensor.shape for tensor in PROBLEMS[name].inputs()]
    with torch.no_grad():
        return decide(PROBLEMS[name].model(), [torch.empty(shape) for shape in shapes], gpu)
