"""Keeps Dynamo from cutting voxfuse's graphs between the gradient buckets of DistributedDataParallel.

Dynamo cuts a graph so that a bucket's all-reduce can start before the backward pass has ended. But a tensor that
crosses a cut is written in PyTorch's layout, nothing fuses over the cut, and each part is too short to be replayed.
A convolutional network has large activations and few weights, so it has much to lose by that and little to overlap.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo import config
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from voxfuse._compat.patches import _before, _is_ours


def keep_graphs_whole(should_stay_whole: Callable[[GraphModule], bool]) -> None:
    """Compiles each of our graphs in one piece if `should_stay_whole` says so, unless the user asked for the cuts."""

    @_before(DDPOptimizer, "compile_fn")
    def _compile_whole(optimizer: Any, module: GraphModule, inputs: Any, **options: Any) -> Any:
        # The default is True, which means the same to PyTorch. So this text can only have come from the user.
        wants_cuts = config.optimize_ddp == "ddp_optimizer"
        if wants_cuts or not (_is_ours(InstructionTranslator.current_tx().output) and should_stay_whole(module)):
            return None
        return optimizer.backend_compile_fn(module, inputs, **options)
