"""Has a kernel write its result in FP8 for the next layer, which saves the pass that would round it.

This edits regions that are already in the graph, since only then is it known which layers take FP8, and whether
anything else still needs the result in 16 bits.
"""

import operator
from dataclasses import replace as changed

from torch.fx import Graph, Node

from voxfuse._compat.fx import stable_topological_sort
from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.choice import timer_of
from voxfuse.graph.fusion.fp8 import Rounding, early_roundings
from voxfuse.graph.match.nodes import Builder, device_of, layout_hint, named_arguments, refresh, replace, value
from voxfuse.graph.report import Decision
from voxfuse.ir.dtypes import FP8
from voxfuse.ir.problem import RegionProblem
from voxfuse.ir.region import CHANNELS_LAST, Expr, as_text
from voxfuse.planner.arch import LAUNCH_SECONDS
from voxfuse.planner.plan import can_fuse


def _with_fp8_output(problem: RegionProblem, index: int, factor: Node, kept: list[int]) -> RegionProblem:
    """Returns the problem with the outputs that are `kept`, and after them the one at `index` in FP8."""
    region, count = problem.region, len(problem.region.exprs)
    exprs = *region.exprs, Expr("operand"), Expr("Multiply", (region.outputs[index].expr, count))
    rounded = changed(region.outputs[index], expr=count + 1, dtype=FP8, order=CHANNELS_LAST)
    region = changed(region, exprs=exprs, outputs=(*(region.outputs[each] for each in kept), rounded))
    return changed(problem, region=region, operands=(*problem.operands, layout_hint(factor)))


def _store(rounding: Rounding, call: Node, decision: Decision, settings: CompileSettings) -> Decision:
    old, index = decision.problem, rounding.tensor.args[1]
    assert isinstance(old, RegionProblem)
    assert isinstance(index, int)
    # A thread of a grouped layer may hold single channels, and FP8 is stored in pairs.
    if not old.region.outputs[index].is_store or old.convolution.groups > 1:
        return decision
    is_needed = len(rounding.tensor.users) > 1
    kept = [each for each in range(len(old.outputs)) if each != index or is_needed]
    new, timer = _with_fp8_output(old, index, rounding.factor, kept), timer_of(settings, device_of(rounding.result))
    if not can_fuse(new, timer.gpu):
        return decision
    plan = timer.best_plan(new)
    added = plan.schedule.seconds - timer.best_plan(old).schedule.seconds
    if added > LAUNCH_SECONDS + (old.outputs[index].bytes + new.outputs[-1].bytes) / timer.gpu.bandwidth:
        return decision

    changes = {
        "region": as_text(new.region),
        "operands": [*named_arguments(call)["operands"], rounding.factor],
        "plan": plan.config.as_text(),
    }
    call.args = tuple((named_arguments(call) | changes).values())
    refresh(call, value(rounding.result).fake_mode)
    results = {user.args[1]: user for user in call.users}
    for place, each in enumerate(kept):
        if each in results:
            results[each].update_arg(1, place)
    replace(rounding.result, Builder(rounding.tensor)(operator.getitem, call, len(kept)))
    return changed(decision, problem=new, plan=plan, seconds=decision.seconds + added)


def store_in_fp8(graph: Graph, decisions: dict[Node, Decision], settings: CompileSettings) -> None:
    """`decisions` holds that of each region's call, and is kept up to date."""
    if not (roundings := early_roundings(graph)):
        return
    for rounding in roundings:
        if rounding.tensor.target is operator.getitem and (call := rounding.tensor.all_input_nodes[0]) in decisions:
            decisions[call] = _store(rounding, call, decisions[call], settings)
    stable_topological_sort(graph)
