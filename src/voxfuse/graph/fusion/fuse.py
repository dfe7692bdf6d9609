"""Replaces each convolution with the largest region that fits a kernel, or leaves it to PyTorch.

Where a norm follows, the convolution may run twice, once for the statistics and once for the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse._compat.fx import stable_topological_sort
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.aliasing import outputs_kept_apart
from voxfuse.graph.fusion.backward import undecided_conv
from voxfuse.graph.fusion.choice import cheapest_candidate, timer_of
from voxfuse.graph.fusion.epilogue import FusionGroup, grow_group, is_random_mask
from voxfuse.graph.fusion.fallback import prepare_for_cudnn
from voxfuse.graph.fusion.fp8 import Fp8Candidate
from voxfuse.graph.fusion.fp8_stores import store_in_fp8
from voxfuse.graph.fusion.lower import Lowering
from voxfuse.graph.fusion.prologue import PrologueCandidate, prologue_candidates
from voxfuse.graph.match.aten_ops import is_reshape, read_pointwise
from voxfuse.graph.match.comparisons import is_compared
from voxfuse.graph.match.convolution import ConvNode, read_conv_node, rules_of, unsupported_reason
from voxfuse.graph.match.data_movement import is_movement
from voxfuse.graph.match.materialization import cone_of, is_copy
from voxfuse.graph.match.nodes import device_of, is_volume, layout_hint, title
from voxfuse.graph.report import Decision
from voxfuse.graph.simplify.canonicalize import is_over_volume
from voxfuse.ops.timers import MARGIN, CostModel
from voxfuse.planner.arch import LAUNCH_SECONDS
from voxfuse.planner.conv.search import suits_winograd
from voxfuse.planner.cudnn_model import reads_of_pass
from voxfuse.planner.plan import can_fuse


def _largest_that_fits(
    conv: ConvNode, candidate: PrologueCandidate, settings: CompileSettings, slow: Sequence[Node] = ()
) -> Lowering:
    banned = dict.fromkeys(slow, "it would slow the kernel by more than a pass of its own costs")
    while True:
        lowering = Lowering(grow_group(conv, banned), candidate)
        costly = lowering.group.costly()
        if not costly or can_fuse(lowering.problem(settings), settings.gpu(device_of(conv.node))):
            return lowering
        banned[costly[-1]] = "no tiling has the registers for it"


def _pass_seconds(short: Lowering, whole: Lowering, settings: CompileSettings) -> float:
    """Estimates the pass that finishes a shorter group. It reads what that writes, and writes what is still missing."""
    ours, wanted = (each.bytes_written(settings) for each in (short, whole))
    read = reads_of_pass(whole.region) * max(ours.values(), default=0)
    moved = read + sum(size for node, size in wanted.items() if node not in ours)
    return LAUNCH_SECONDS + moved / settings.gpu(device_of(whole.group.conv.node)).bandwidth


def _fastest_group(conv: ConvNode, choices: Sequence[PrologueCandidate], settings: CompileSettings) -> FusionGroup:
    """Returns the largest group, unless some of its reductions slow the kernel by more than a pass would cost.

    Most reductions narrow the choice of tiles. A statistic of each volume mainly takes registers, and Inductor's pass
    for one is slow. So it is weighed only where Winograd's sum needs those registers.
    """
    best = group = _largest_that_fits(conv, choices[0], settings).group
    if not (reductions := group.reductions()):
        return best
    whole, model = Lowering(group, choices[-1]), CostModel(settings.gpu(device_of(conv.node)))
    problem = whole.problem(settings)
    if all(map(is_over_volume, reductions)) and not suits_winograd(problem):
        return best
    lowest = model.best_plan(problem).schedule.seconds / MARGIN
    for slow in filter(None, (group.reductions_after_pools(), group.row_norms(), reductions)):
        short = Lowering(_largest_that_fits(conv, choices[0], settings, slow).group, choices[-1])
        problem, finishing = short.problem(settings), _pass_seconds(short, whole, settings)
        can_win = model.floor_seconds(problem) + finishing < lowest
        if can_win and (seconds := model.best_plan(problem).schedule.seconds + finishing) < lowest:
            best, lowest = short.group, seconds
    return best


def _leads_to_convolution(node: Node) -> bool:
    found = {node}
    while (node := node.next).op != "output":
        if not found.isdisjoint(node.all_input_nodes):
            if read_conv_node(node):
                return True
            if read_pointwise(node) or is_movement(node) or is_copy(node):
                found.add(node)
    return False


def _should_recompute(lowering: Lowering, settings: CompileSettings) -> bool:
    """Returns whether the output is stored only to wait for a statistic, and a second run would cost less."""
    group = lowering.group
    users = [user for member in group.members for user in group.outside_users(member)]
    if not (group.reduced and group.stored and (waiting := group.waiting()).issuperset(users)):
        return False
    operands = {other for node in waiting for other in node.all_input_nodes} - waiting - group.members.keys()
    volumes = list(filter(is_volume, operands))
    if any(map(is_random_mask, volumes)):  # Dropout takes a pass in any case.
        return False
    if any(map(is_compared, group.members)):  # The second run may add up its products in another order.
        return False
    # The next convolution's prologue saves the same pass, unless that has further full-size operands.
    if not volumes and any(map(_leads_to_convolution, users)):
        return False
    timer, storing = timer_of(settings, device_of(group.conv.node)), lowering.problem(settings)
    first_run = Lowering(replace(group, stored=[]), lowering.candidate).problem(settings)
    # The pass that a second run saves has launches too, so launches are left out of the comparison.
    seconds = timer.best_plan(first_run).schedule.seconds - (2 + len(first_run.outputs)) * LAUNCH_SECONDS
    # The pass may read again what the epilogue has read, as that of a norm's gradient does with the norm's input.
    roots = {cone.root for volume in volumes if (cone := cone_of(volume, group.conv.node))}
    read_again = sum(layout_hint(root).bytes for root in roots.intersection(lowering.operands))
    return seconds * MARGIN < (2 * (storing.bytes - first_run.bytes) + read_again) / timer.gpu.bandwidth


def _recompute(group: FusionGroup) -> None:
    """Gives the outside users their own copy of the convolution."""
    graph, copies = group.conv.node.graph, dict[Node, Node]()

    def copy_of(node: Node) -> Node:
        if node in group.members and node not in copies:
            for earlier in node.all_input_nodes:
                copy_of(earlier)
            with graph.inserting_after(node):
                copies[node] = graph.node_copy(node, lambda earlier: copies.get(earlier, earlier))
        return copies.get(node, node)

    for node in group.members:
        for user in group.outside_users(node):
            user.replace_input_with(node, copy_of(node))


def _stops(node: Node, reason: str) -> list[str]:
    """Names the operators that end a region, for `explain`. A view does no work, so its users are named instead."""
    if is_reshape(node):
        return [stop for user in node.users for stop in _stops(user, reason)]
    return [f"{title(node)}: {reason}"] * (node.op != "output")


def _in_fp8(
    conv: ConvNode, moving: PrologueCandidate, decision: Decision, settings: CompileSettings
) -> tuple[Lowering, Decision] | None:
    """Returns the layer with FP8 operands, if that was asked for and beats what `decision` holds."""
    if settings.precision != "fp8" or not (candidate := Fp8Candidate.of(moving, conv)):
        return None
    timer, lowering = timer_of(settings, device_of(conv.node)), _largest_that_fits(conv, candidate, settings)
    problem = lowering.problem(settings)
    seconds = timer.best_plan(problem).schedule.seconds + candidate.rounding_seconds(timer.gpu)
    if seconds >= decision.seconds and not settings.forces(device_of(conv.node)):
        return None
    decision = replace(decision, fallback=None, read_through=candidate.titles)
    return lowering, replace(decision, seconds=seconds, is_measured=timer.is_measured(problem))


def fuse(conv: ConvNode, settings: CompileSettings) -> tuple[Node, Decision]:
    """Returns the node that runs the convolution now, and what was decided."""
    decision, rules = undecided_conv(conv), list(rules_of(conv.node))
    if reason := unsupported_reason(conv.convolution, conv.input, conv.weight, settings):
        return conv.node, replace(decision, fallback=reason)
    timer, plain = timer_of(settings, device_of(conv.node)), PrologueCandidate.plain(conv.input, conv.convolution)
    choices = list(prologue_candidates(conv.input, conv.convolution, conv.node))
    group = _fastest_group(conv, choices, settings)
    candidate, decision = cheapest_candidate(
        decision,
        choices,
        plain,
        lambda candidate: Lowering(group, candidate).problem(settings),
        conv.node,
        timer,
        forced=conv.forced or settings.forces(device_of(conv.node)),
    )
    if quantized := _in_fp8(conv, choices[-1], decision, settings):
        lowering, decision = quantized
    elif candidate:
        lowering = Lowering(group, candidate)
    else:
        prepare_for_cudnn(conv)
        return conv.node, replace(decision, rules=tuple(rules), is_decided_at_run_time=conv.node.target is ops.convolve)

    if _should_recompute(lowering, settings):
        _recompute(lowering.group)
        lowering, rules = _largest_that_fits(conv, lowering.candidate, settings), [*rules, "recompute the convolution"]
        decision = replace(decision, seconds=timer.best_plan(lowering.problem(settings)).schedule.seconds)
    problem = lowering.problem(settings)
    group, plan = lowering.group, timer.best_plan(problem)
    after_pools = [node for tail in group.tails.values() for node in (*tail.values, tail.result)]
    fused = sorted({*group.members.keys() & lowering.index_of, *group.reduced, *after_pools} - {conv.node})
    decision = replace(
        decision,
        plan=plan,
        problem=problem,
        fused=tuple(dict.fromkeys(["bias"] * (conv.bias is not None) + [title(node) for node in fused])),
        rules=tuple(dict.fromkeys(rules + ["skip unread outputs"] * (prod(problem.size) < prod(problem.full_size)))),
        stops=tuple(dict.fromkeys(stop for node, reason in group.refusals.items() for stop in _stops(node, reason))),
    )
    return lowering.install(plan), decision


def fuse_regions(graph: Graph, settings: CompileSettings) -> list[Decision]:
    """Fuses the convolutions in order. It searches again after each, since fusing one may add a second run of it."""
    decisions, seen = dict[Node, Decision](), set()
    with outputs_kept_apart(graph):
        while conv := next(filter(None, (read_conv_node(node) for node in graph.nodes if node not in seen)), None):
            seen.add(conv.node)
            if conv.node.users:
                decisions.update([fuse(conv, settings)])
                stable_topological_sort(graph)
        store_in_fp8(graph, decisions, settings)
    return list(decisions.values())
