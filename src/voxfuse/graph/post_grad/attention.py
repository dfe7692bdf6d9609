"""Takes attention over wide heads from PyTorch's kernel, which is slow on them."""

import operator

import torch
from torch.fx import Graph, Node

from voxfuse import ops
from voxfuse.config import CompileSettings, unsupported_reason
from voxfuse.graph.match.nodes import Builder, aten, device_of, hint, named_arguments, same_shape, shape, value

# The second is what a CPU calls, under the emulator.
_KERNELS = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_WIDEST_FAST_HEAD = 256
# With fewer in a head, the host takes longer to queue that head's four launches than PyTorch's kernel takes for it.
_FEWEST_PRODUCTS = 8e9


def _is_wide_and_long(query: Node, key: Node) -> bool:
    width, scores = shape(query)[3], hint(shape(query)[2]) * hint(shape(key)[2])
    return type(width) is int and width > _WIDEST_FAST_HEAD and scores * width >= _FEWEST_PRODUCTS


def _gains(query: Node, key: Node, settings: CompileSettings) -> bool:
    """Writing the scores out takes bandwidth, and only a calibrated GPU is known to have enough."""
    device, dtype, emulating = device_of(query), value(query).dtype, settings.emulate or bool(settings.assumed_gpu)
    if dtype not in (torch.float16, torch.bfloat16) or unsupported_reason(device, dtype, emulating):
        return False
    return _is_wide_and_long(query, key) and settings.gpu(device).is_calibrated


def _only_output(call: Node) -> Node | None:
    """A call that is to be differentiated has more results in use."""
    used = [user for user in call.users if user.users]
    return used[0] if len(used) == 1 and (used[0].target, used[0].args[1]) == (operator.getitem, 0) else None


def multiply_wide_attention(graph: Graph, settings: CompileSettings) -> None:
    for call in [node for node in graph.nodes if node.target in _KERNELS]:
        given, output = named_arguments(call), _only_output(call)
        query, key, values = given["query"], given["key"], given["value"]
        is_masked = given.get("attn_bias") or given.get("attn_mask") or given["is_causal"] or given["dropout_p"]
        if not output or is_masked or not _gains(query, key, settings):
            continue
        scale = shape(query)[3] ** -0.5 if given["scale"] is None else given["scale"]
        shares_no_head = all(same_shape(shape(query)[:2], shape(each)[:2]) for each in (key, values))
        if type(scale) is float and scale > 0 and shares_no_head and value(output).transpose(1, 2).is_contiguous():
            output.replace_all_uses_with(Builder(output, before=call)(ops.attend, query, key, values, scale))
            # FX would keep the call, since with dropout it could draw random numbers.
            for node in [*call.users, call]:
                graph.erase_node(node)
