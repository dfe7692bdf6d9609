"""The one ordered list of our graph passes. Inductor, the interpreter, `explain` and export all run it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, Flag, auto

from torch.fx import Graph

from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.backward import split_backward
from voxfuse.graph.fusion.fuse import fuse_regions
from voxfuse.graph.match.comparisons import mark_compared_values
from voxfuse.graph.post_grad.channels_last import prefer_channels_last
from voxfuse.graph.post_grad.foreach import batch_small_values
from voxfuse.graph.post_grad.pool_indices import fix_pool_indices
from voxfuse.graph.post_grad.realize import compute_compared_values_once, mark_stored_values, unroll_pools
from voxfuse.graph.pre_grad.norms import rewrite_per_volume_norms
from voxfuse.graph.pre_grad.recompute import save_compared_values, save_pieces_of_inputs
from voxfuse.graph.pre_grad.upsampling import replace_upsampling
from voxfuse.graph.pre_grad.validation import check_convolutions
from voxfuse.graph.report import Decision
from voxfuse.graph.simplify.driver import simplify


class Phase(Enum):
    """Which graph a pass gets."""

    PRE_GRAD = auto()  # Dynamo's graph of `torch` calls
    JOINT = auto()  # the ATen graph of both passes before it is partitioned, or that of inference
    POST_GRAD = auto()  # each forward, backward or inference graph


class Target(Flag):
    """What runs the graph afterwards."""

    TORCH_COMPILE = auto()  # Inductor's code, or the interpreter that stands in for it on a CPU and in `explain`
    EXPORT = auto()


@dataclass(frozen=True)
class Pass:
    phase: Phase
    run: Callable[..., list[Decision] | None]
    targets: Target = Target.TORCH_COMPILE
    takes_settings: bool = field(default=False, kw_only=True)


_BOTH = Target.TORCH_COMPILE | Target.EXPORT

PASSES = (
    Pass(Phase.PRE_GRAD, rewrite_per_volume_norms),
    Pass(Phase.PRE_GRAD, replace_upsampling),
    Pass(Phase.JOINT, check_convolutions, _BOTH),
    Pass(Phase.JOINT, save_pieces_of_inputs),
    Pass(Phase.JOINT, save_compared_values),
    Pass(Phase.POST_GRAD, prefer_channels_last),
    Pass(Phase.POST_GRAD, split_backward, takes_settings=True),
    Pass(Phase.POST_GRAD, simplify, _BOTH, takes_settings=True),
    Pass(Phase.POST_GRAD, mark_compared_values, _BOTH),
    Pass(Phase.POST_GRAD, fuse_regions, _BOTH, takes_settings=True),
    Pass(Phase.POST_GRAD, fix_pool_indices),
    Pass(Phase.POST_GRAD, unroll_pools),
    Pass(Phase.POST_GRAD, mark_stored_values),
    Pass(Phase.POST_GRAD, compute_compared_values_once),
    Pass(Phase.POST_GRAD, batch_small_values),
)


def run_passes(
    graph: Graph, settings: CompileSettings, *phases: Phase, target: Target = Target.TORCH_COMPILE
) -> list[Decision]:
    """Rewrites the graph in place, and returns what became of each convolution."""
    decisions: list[Decision] = []
    for each in PASSES:
        if each.phase in phases and target in each.targets:
            decisions += (each.run(graph, settings) if each.takes_settings else each.run(graph)) or []
    return decisions
