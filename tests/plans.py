"""The plans that the benchmark's workloads get at full size. Needs no GPU."""

import torch

from voxfuse.api.explain import decide
from voxfuse.bench.chains import CHAINS
from voxfuse.bench.layers import IMAGE_LAYERS, LAYERS
from voxfuse.bench.problems import PROBLEMS
from voxfuse.ir.layout import Layout
from voxfuse.ir.problem import RegionProblem, WgradProblem
from voxfuse.ir.region import Region, lifted

LAYER_PASSES = [(name, which) for name, layer in LAYERS.items() for which in layer.passes]
IMAGE_PASSES = [(name, which) for name, layer in IMAGE_LAYERS.items() for which in layer.passes]


def layer_problem(name, which, order):
    layer = (LAYERS | IMAGE_LAYERS)[name]
    convolution = layer.convolution
    size = lifted(layer.shape[2:], convolution.rank, 1)
    shapes = (*layer.shape[:2], *size), (layer.shape[0], layer.out_channels, *convolution.output_size(size))
    input, output = (Layout.dense(shape, order, "bfloat16") for shape in shapes)
    if which == "weight-gradient":
        return WgradProblem.of(convolution, input, output, True)
    if which == "input-gradient":
        convolution, input, output = convolution.adjoint(), output, input
    return RegionProblem(Region.plain(convolution, "bfloat16", order), input, (), output.size, True)


def problem_decisions(name, gpu):
    problem = (PROBLEMS | CHAINS)[name]
    with torch.device("meta"):
        shapes = [tensor.shape for tensor in problem.inputs()]
    with torch.no_grad():
        return decide(problem.model(), [torch.empty(shape) for shape in shapes], gpu)
