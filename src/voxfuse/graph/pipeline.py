"""The one ordered list of our graph passes. Inductor, the interpreter, `explain` and export all run it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, Flag, auto

from torch.fx import Graph

from voxfuse.config import CompileSettings
from voxfuse.graph.fusion.backward import split_backward
from voxfuse.graph.fusion.cat_gradients import split_gradients_of_cats
from voxfuse.graph.fusion.choice import timer_of
from voxfuse.graph.fusion.fallback import lower_fallbacks
from voxfuse.graph.fusion.fp8 import note_bounds
from voxfuse.graph.fusion.fuse import fuse_regions
from voxfuse.graph.fusion.hidden import fuse_hidden_layers, recompute_hidden_layers
from voxfuse.graph.fusion.weight_gradients import fuse_lone_weight_gradients, fuse_weight_gradients
from voxfuse.graph.match.aliasing import refresh_views
from voxfuse.graph.match.comparisons import mark_compared_values
from voxfuse.graph.match.convolution import CONVOLUTIONS
from voxfuse.graph.match.nodes import device_of
from voxfuse.graph.post_grad.attention import multiply_wide_attention
from voxfuse.graph.post_grad.channels_last import prefer_channels_last
from voxfuse.graph.post_grad.crops import read_crops_in_place
from voxfuse.graph.post_grad.foreach import batch_small_values
from voxfuse.graph.post_grad.realize import compute_compared_values_once, mark_stored_values, unroll_pools
from voxfuse.graph.post_grad.unread_inputs import skip_unread_inputs
from voxfuse.graph.pre_grad.frame_caches import fix_cache_lengths, keep_caches_channels_last
from voxfuse.graph.pre_grad.lifting import lift_to_volumes
from voxfuse.graph.pre_grad.norms import rewrite_per_volume_norms, skip_gradients_of_cancelled_biases
from voxfuse.graph.pre_grad.padding import drop_empty_padding
from voxfuse.graph.pre_grad.pool_gradients import gather_pool_gradients
from voxfuse.graph.pre_grad.pools import split_overlapping_pools
from voxfuse.graph.pre_grad.recompute import save_compared_values, save_pieces_of_inputs
from voxfuse.graph.pre_grad.upsampling import replace_upsampling
from voxfuse.graph.pre_grad.validation import check_convolutions, check_devices
from voxfuse.graph.report import Decision
from voxfuse.graph.simplify.driver import simplify
from voxfuse.graph.simplify.patches import multiply_patches_as_matrices
from voxfuse.graph.simplify.taps import save_taps
from voxfuse.ops.tuning import Tuner


class Phase(Enum):
    """Which graph a pass gets."""

    PRE_GRAD = auto()  # This is Dynamo's graph of `torch` calls.
    JOINT = auto()  # This is the ATen graph of both passes before it is partitioned, or that of inference.
    POST_GRAD = auto()  # This is each forward, backward or inference graph.


class Target(Flag):
    """What runs the graph afterwards."""

    TORCH_COMPILE = auto()  # This is Inductor's code, or the interpreter that stands in for it on a CPU.
    EXPORT = auto()


@dataclass(frozen=True)
class Pass:
    phase: Phase
    run: Callable[..., list[Decision] | None]
    targets: Target = Target.TORCH_COMPILE
    takes_settings: bool = field(default=False, kw_only=True)


_BOTH = Target.TORCH_COMPILE | Target.EXPORT

PASSES = (
    Pass(Phase.PRE_GRAD, check_devices),
    Pass(Phase.PRE_GRAD, fix_cache_lengths),
    Pass(Phase.PRE_GRAD, keep_caches_channels_last),
    Pass(Phase.PRE_GRAD, drop_empty_padding),
    Pass(Phase.PRE_GRAD, rewrite_per_volume_norms),
    Pass(Phase.PRE_GRAD, skip_gradients_of_cancelled_biases),
    Pass(Phase.PRE_GRAD, replace_upsampling),
    Pass(Phase.PRE_GRAD, split_overlapping_pools),
    Pass(Phase.JOINT, check_convolutions, _BOTH),
    Pass(Phase.JOINT, lift_to_volumes, _BOTH),
    Pass(Phase.JOINT, gather_pool_gradients),
    Pass(Phase.JOINT, save_pieces_of_inputs),
    Pass(Phase.JOINT, save_compared_values),
    Pass(Phase.JOINT, recompute_hidden_layers, takes_settings=True),
    Pass(Phase.POST_GRAD, multiply_patches_as_matrices, takes_settings=True),
    Pass(Phase.POST_GRAD, save_taps, takes_settings=True),
    Pass(Phase.POST_GRAD, read_crops_in_place),
    Pass(Phase.POST_GRAD, prefer_channels_last),
    Pass(Phase.POST_GRAD, skip_unread_inputs),
    Pass(Phase.POST_GRAD, split_backward, takes_settings=True),
    Pass(Phase.POST_GRAD, fuse_hidden_layers, takes_settings=True),
    Pass(Phase.POST_GRAD, split_gradients_of_cats, takes_settings=True),
    Pass(Phase.POST_GRAD, fuse_weight_gradients, takes_settings=True),
    Pass(Phase.POST_GRAD, simplify, _BOTH, takes_settings=True),
    Pass(Phase.POST_GRAD, mark_compared_values, _BOTH),
    Pass(Phase.POST_GRAD, note_bounds, takes_settings=True),
    Pass(Phase.POST_GRAD, fuse_regions, _BOTH, takes_settings=True),
    Pass(Phase.POST_GRAD, fuse_lone_weight_gradients, takes_settings=True),
    Pass(Phase.POST_GRAD, multiply_wide_attention, takes_settings=True),
    Pass(Phase.POST_GRAD, unroll_pools),
    Pass(Phase.POST_GRAD, mark_stored_values),
    Pass(Phase.POST_GRAD, compute_compared_values_once),
    Pass(Phase.POST_GRAD, lower_fallbacks),
    Pass(Phase.POST_GRAD, batch_small_values),
    Pass(Phase.POST_GRAD, refresh_views),
)


def _will_time(graph: Graph, settings: CompileSettings) -> bool:
    tensors = [node.all_input_nodes[0] for node in graph.nodes if node.target in CONVOLUTIONS]
    return settings.may_launch and any(isinstance(timer_of(settings, device_of(each)), Tuner) for each in tensors[:1])


def run_passes(
    graph: Graph, settings: CompileSettings, *phases: Phase, target: Target = Target.TORCH_COMPILE
) -> list[Decision]:
    """Rewrites the graph in place, and returns what became of each convolution."""
    if Phase.POST_GRAD in phases and not settings.is_rehearsal and _will_time(graph, settings):
        run_passes(copy.deepcopy(graph), settings._replace(is_rehearsal=True), *phases, target=target)
    decisions: list[Decision] = []
    for each in PASSES:
        if each.phase in phases and target in each.targets:
            decisions += (each.run(graph, settings) if each.takes_settings else each.run(graph)) or []
    return decisions
