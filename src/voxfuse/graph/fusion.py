"""Decides what becomes of one convolution: the largest region that fits, a second run of it, or PyTorch."""

from dataclasses import replace
from math import prod

from torch.fx import Node

from voxfuse.graph.anchors import Anchor, Settings, read_anchor
from voxfuse.graph.choice import cheapest_feed
from voxfuse.graph.declined import prepare_for_cudnn
from voxfuse.graph.draft import NEEDS_STATISTIC, Draft, draft_region
from voxfuse.graph.feed import Feed, feeds
from voxfuse.graph.lowering import Lowering
from voxfuse.graph.memory import is_copy
from voxfuse.graph.movement import is_movement
from voxfuse.graph.nodes import title
from voxfuse.graph.report import Decision
from voxfuse.graph.vocabulary import read_pointwise
from voxfuse.planner.gpu import LAUNCH_SECONDS
from voxfuse.planner.search import can_fuse, plan_region


def _largest_that_fits(anchor: Anchor, feed: Feed, settings: Settings) -> Lowering:
    banned: list[Node] = []
    while True:
        lowering = Lowering(draft_region(anchor, banned), feed)
        costly = lowering.draft.costly()
        if not costly or can_fuse(lowering.problem(settings), settings.gpu(anchor.node)):
            return lowering
        banned.append(costly[-1])


def _leads_to_convolution(node: Node) -> bool:
    found = {node}
    while (node := node.next).op != "output":
        if not found.isdisjoint(node.all_input_nodes):
            if read_anchor(node):
                return True
            if read_pointwise(node) or is_movement(node) or is_copy(node):
                found.add(node)
    return False


def _should_recompute(lowering: Lowering, settings: Settings) -> bool:
    """Whether the stores only wait for a statistic, and cost more than a second run of the convolution."""
    draft = lowering.draft
    users = [user for node in draft.stored for user in draft.outside_users(node)]
    waiting = all(draft.refusals.get(user) == NEEDS_STATISTIC for user in users)
    if not (draft.reduced and users and waiting and all(map(draft.outside_users, draft.stored))):
        return False
    if any(map(_leads_to_convolution, users)):  # its prologue saves the same pass
        return False
    gpu, storing = settings.gpu(draft.anchor.node), lowering.problem(settings)
    first_run = Lowering(replace(draft, stored=[]), lowering.feed).problem(settings)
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
    gpu, plain = settings.gpu(anchor.node), Feed.plain(anchor.input, anchor.convolution)
    choices = list(feeds(anchor.input, anchor.convolution, anchor.node))
    draft = _largest_that_fits(anchor, choices[0], settings).draft
    feed = cheapest_feed(
        choices,
        plain,
        lambda feed: Lowering(draft, feed).problem(settings),
        plan_region,
        anchor.node,
        gpu,
        forced=anchor.forced or settings.forces(anchor.node),
    )
    if isinstance(feed, str):
        prepare_for_cudnn(anchor)
        return Decision(name, declined=feed, rules=tuple(dict.fromkeys(rules)))

    lowering = Lowering(draft, feed)
    if _should_recompute(lowering, settings):
        _recompute(lowering.draft)
        lowering, rules = _largest_that_fits(anchor, lowering.feed, settings), [*rules, "recompute the convolution"]
    problem = lowering.problem(settings)
    draft = lowering.draft
    fused = sorted(
        node for node in (*draft.members.keys() & lowering.steps_of, *draft.reduced) if node is not anchor.node
    )
    decision = Decision(
        name,
        plan=plan_region(problem, gpu),
        problem=problem,
        read_through=lowering.feed.titles,
        fused=tuple(dict.fromkeys(["bias"] * (anchor.bias is not None) + [title(node) for node in fused])),
        rules=tuple(dict.fromkeys(rules + ["skip unread outputs"] * (prod(problem.size) < prod(problem.full_size)))),
        stops=tuple(dict.fromkeys(f"{title(node)}: {reason}" for node, reason in draft.refusals.items())),
    )
    lowering.install()
    return decision
