"""Decides what becomes of one convolution: the largest region that fits, a second run of it, or PyTorch."""

from dataclasses import replace
from math import prod

from torch.fx import Node

from voxfuse.graph.anchors import Anchor, Settings
from voxfuse.graph.draft import NEEDS_STATISTIC, Draft, draft_region
from voxfuse.graph.lowering import Lowering
from voxfuse.graph.nodes import title
from voxfuse.graph.report import Decision
from voxfuse.planner.gpu import LAUNCH_SECONDS
from voxfuse.planner.problems import RegionProblem
from voxfuse.planner.rival import reason_to_decline
from voxfuse.planner.search import can_fuse, plan_region


def _problem(lowering: Lowering, settings: Settings) -> RegionProblem:
    return lowering.draft.anchor.problem(lowering.region, lowering.operand_layouts(), settings)


def _largest_that_fits(anchor: Anchor, settings: Settings) -> Lowering:
    banned: list[Node] = []
    while True:
        lowering = Lowering(draft_region(anchor, banned))
        costly = lowering.draft.costly()
        if not costly or can_fuse(_problem(lowering, settings), settings.gpu(anchor.node)):
            return lowering
        banned.append(costly[-1])


def _should_recompute(draft: Draft, settings: Settings) -> bool:
    """Whether the stores only wait for a statistic, and cost more than a second run of the convolution."""
    waiting = [
        draft.refusals.get(user) == NEEDS_STATISTIC for node in draft.stored for user in draft.outside_users(node)
    ]
    if not draft.reduced or not waiting or not all(waiting) or not all(map(draft.outside_users, draft.stored)):
        return False
    gpu, storing = settings.gpu(draft.anchor.node), _problem(Lowering(draft), settings)
    first_run = _problem(Lowering(replace(draft, stored=[])), settings)
    # The launches of a second run stand against those of the pass that it saves.
    seconds = plan_region(first_run, gpu).schedule.seconds - (2 + len(first_run.outputs)) * LAUNCH_SECONDS
    return seconds < 2 * (storing.bytes - first_run.bytes) / gpu.bandwidth


def _recompute(draft: Draft) -> None:
    """Gives the outside users their own copy of the convolution."""
    graph, copies = draft.anchor.node.graph, dict[Node, Node]()

    def copy_of(node: Node) -> Node:
        if node in draft.members and node not in copies:
            for earlier in node.all_input_nodes:
                copy_of(earlier)
            with graph.inserting_after(node):
                copies[node] = graph.node_copy(node, lambda earlier: copies.get(earlier, earlier))
        return copies.get(node, node)

    for node in draft.stored:
        for user in draft.outside_users(node):
            user.replace_input_with(node, copy_of(node))


def fuse(anchor: Anchor, settings: Settings, rules: list[str]) -> Decision:
    name = str(anchor.convolution)
    if obstacle := settings.obstacle(anchor.input, anchor.weight):
        return Decision(name, declined=obstacle)
    gpu, lowering = settings.gpu(anchor.node), _largest_that_fits(anchor, settings)
    problem = _problem(lowering, settings)
    plan = plan_region(problem, gpu)
    if not (anchor.forced or settings.forces(anchor.node)) and (
        reason := reason_to_decline(problem, plan.schedule, gpu)
    ):
        return Decision(name, declined=reason, rules=tuple(dict.fromkeys(rules)))

    if _should_recompute(lowering.draft, settings):
        _recompute(lowering.draft)
        lowering, rules = _largest_that_fits(anchor, settings), [*rules, "recompute the convolution"]
        problem = _problem(lowering, settings)
        plan = plan_region(problem, gpu)
    draft = lowering.draft
    fused = sorted(
        node for node in (*draft.members.keys() & lowering.steps_of, *draft.reduced) if node is not anchor.node
    )
    decision = Decision(
        name,
        plan=plan,
        problem=problem,
        fused=tuple(dict.fromkeys(["bias"] * (anchor.bias is not None) + [title(node) for node in fused])),
        rules=tuple(dict.fromkeys(rules + ["skip unread outputs"] * (prod(problem.size) < prod(problem.full_size)))),
        stops=tuple(dict.fromkeys(f"{title(node)}: {reason}" for node, reason in draft.refusals.items())),
    )
    lowering.install()
    return decision
