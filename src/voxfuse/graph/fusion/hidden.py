"""Keeps hidden layers in registers, where that is faster than a kernel for each of their convolutions.

The forward pass then saves nothing of such a layer. The backward pass computes it twice more, once for the input
gradient and once for the weight gradients.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace as changed
from functools import cache, partial
from itertools import pairwise

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from voxfuse import ops
from voxfuse._compat.fx import RECOMPUTE, is_from_backward
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.backward import undecided_conv
from voxfuse.graph.fusion.choice import cheapest_candidate, timer_of
from voxfuse.graph.fusion.hidden_kernel import HiddenKernel, channels_of, with_hidden_first
from voxfuse.graph.fusion.prologue import PrologueCandidate, prologue_candidates
from voxfuse.graph.fusion.weight_gradients import undecided_wgrad
from voxfuse.graph.match.comparisons import find_ties
from voxfuse.graph.match.convolution import WITH_HIDDEN_LAYER, ConvNode, note_rule, unsupported_reason
from voxfuse.graph.match.hidden import HiddenGroup, find_hidden_groups
from voxfuse.graph.match.nodes import Builder, aten, device_of, erase_if_dead, layout_hint, replace, shape, value
from voxfuse.graph.report import Decision
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, Region, as_text, first_columns
from voxfuse.ops.timers import CostModel
from voxfuse.planner.conv.hidden import BLOCK_WIDTH, CHUNK_CHANNELS, MOST_CHANNELS
from voxfuse.planner.plan import can_fuse

_RULE = "keep the hidden layer in registers"
# A folded layer cannot fall back, so its kernel must still fit with a bias, and with the tile of another layout.
_SPARE_BYTES = 8192


def _alone(conv: ConvNode, settings: CompileSettings) -> RegionProblem:
    input = layout_hint(conv.input)
    return conv.problem(Region.plain(conv.convolution, input.dtype, CHANNELS_LAST), input, (), settings)


def _has_a_loop(kernel: HiddenKernel) -> bool:
    """Only in 16 bits are the sums of one MMA laid out as the operand of the next."""
    tensors = kernel.inputs + ([kernel.projection.input] if kernel.projection else [])
    dtypes = {value(tensor).dtype for tensor in tensors}
    channels = list(map(channels_of, kernel.inputs))
    fills_cells = kernel.layer.width % BLOCK_WIDTH == 0 and all(count % CHUNK_CHANNELS == 0 for count in channels)
    return dtypes in ({torch.float16}, {torch.bfloat16}) and fills_cells and sum(channels) <= MOST_CHANNELS


def _kernels(group: HiddenGroup, settings: CompileSettings, assume_channels_last: bool) -> list[HiddenKernel]:
    """Returns the kernels that take the place of a group, or none if it is better off without them."""
    convs = group.expansions + group.projections
    if any(unsupported_reason(conv.convolution, conv.input, conv.weight, settings) for conv in convs):
        return []
    kernels = [HiddenKernel(group) for _ in group.products[:1]]
    kernels += [HiddenKernel(group, conv) for conv in group.projections]
    if not all(map(_has_a_loop, kernels)):
        return []
    model = CostModel(settings.gpu(device_of(convs[0].node)))
    problems = [kernel.problem(kernel.input_layout(assume_channels_last)) for kernel in kernels]
    smaller_gpu = changed(model.gpu, shared_bytes=model.gpu.shared_bytes - _SPARE_BYTES)
    if not all(can_fuse(problem, smaller_gpu) for problem in problems):
        return []
    # A weight gradient moves about as much as an expansion does.
    apart = convs + group.expansions[:1] * sum(product.narrow is not None for product in group.products)
    floor = sum(model.floor_seconds(_alone(conv, settings)) for conv in apart)
    is_faster = sum(model.best_plan(problem).schedule.seconds for problem in problems) < floor
    return kernels if is_faster else []


def _without_compared_values(groups: Iterator[HiddenGroup], graph: Graph) -> Iterator[HiddenGroup]:
    """A hidden layer is computed several times, and a compared value must be computed once."""
    ties = cache(partial(find_ties, graph))
    return (group for group in groups if group.values.isdisjoint(ties()[1]))


def recompute_hidden_layers(joint_graph: Graph, settings: CompileSettings) -> None:
    """Has the backward pass recompute each hidden layer that the forward pass can keep in registers."""
    projections = set[Node]()  # In a chain of pointwise layers, one of these cannot also begin the next hidden layer.
    for group in _without_compared_values(find_hidden_groups(joint_graph, is_from_backward), joint_graph):
        if projections.isdisjoint(group.values) and _kernels(group, settings, assume_channels_last=True):
            projections.update(conv.node for conv in group.projections)
            for node in group.values:
                node.meta.setdefault(RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _replace_products(kernel: HiddenKernel, build: Builder, flat: Node) -> None:
    columns = first_columns(kernel.layer.products)
    matrix = build.reshape(flat, (kernel.layer.width, columns[-1], 1, 1, 1))
    replacements = {}  # The builder inserts before one of the old nodes, so they must all stay until it is done.
    for product, (start, end) in zip(kernel.products, pairwise(columns), strict=True):
        result = product.result
        own = with_hidden_first(build, build(aten.slice.Tensor, matrix, 1, start, end), product.is_hidden_first)
        dense = build(aten.clone.default, build.cast(own, value(result).dtype), memory_format=torch.contiguous_format)
        replacements[result] = build.reshape(dense, shape(result))
    for result, replacement in replacements.items():
        replace(result, replacement)


def _install_products(kernel: HiddenKernel, settings: CompileSettings) -> list[Decision]:
    decision, *others = (undecided_wgrad(product.node) for product in kernel.products if product.narrow)
    first, reader = kernel.products[0], kernel.expansions[0].node
    build, timer = Builder(first.result, before=first.node), timer_of(settings, device_of(reader))
    input = kernel.joined_input(build)
    choices = prologue_candidates(input, kernel.convolution, reader)
    plain = PrologueCandidate.plain(input, kernel.convolution)
    candidate, decision = cheapest_candidate(
        decision, choices, plain, lambda each: kernel.problem(each.layout), reader, timer, forced=True
    )
    assert candidate
    problem = kernel.problem(candidate.layout)
    plan, tensors = timer.best_plan(problem), (candidate.arguments(build), kernel.weight(build))
    call = build(ops.run_region, as_text(problem.region), *tensors, [], list(shape(input)[2:]), plan.config.as_text())
    _replace_products(kernel, build, build(operator.getitem, call, 0))
    erase_if_dead(input)
    return [changed(each, rules=(_RULE,)) for each in (changed(decision, plan=plan, problem=problem), *others)]


def _fold_into_projection(kernel: HiddenKernel, projection: Node) -> None:
    """ATen could no longer run the node, but `fuse_regions` always replaces such a one."""
    build, earlier = Builder(projection), projection.all_input_nodes
    projection.args = (kernel.joined_input(build), kernel.weight(build), *projection.args[2:])
    projection.meta[WITH_HIDDEN_LAYER] = kernel.convolution
    note_rule(projection, _RULE)
    for node in earlier:
        erase_if_dead(node)


def fuse_hidden_layers(graph: Graph, settings: CompileSettings) -> list[Decision]:
    """Installs the kernels for products, and leaves each projection to be planned with its prologue and epilogue."""
    decisions = []
    for group in _without_compared_values(find_hidden_groups(graph), graph):
        if not (kernels := _kernels(group, settings, assume_channels_last=False)):
            continue
        model = CostModel(settings.gpu(device_of(group.expansions[0].node)))
        for conv in group.expansions:
            theirs = model.pytorch_seconds(_alone(conv, settings))
            decisions.append(changed(undecided_conv(conv), rules=(_RULE,), pytorch_seconds=theirs))
        for kernel in kernels:
            if kernel.projection:
                _fold_into_projection(kernel, kernel.projection.node)
            else:
                decisions += _install_products(kernel, settings)
    return decisions
