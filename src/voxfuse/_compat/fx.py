"""The private APIs with which our passes read and edit an ATen graph."""

import math
from typing import Any

import torch._inductor.inductor_prims
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._inductor.compile_fx import fake_tensor_prop as fake_tensor_prop
from torch._inductor.decomposition import select_decomp_table as select_decomp_table
from torch._inductor.fx_passes.post_grad import reorder_for_locality as reorder_for_locality
from torch._inductor.fx_passes.post_grad import view_to_reshape as view_to_reshape
from torch._inductor.pattern_matcher import stable_topological_sort as stable_topological_sort
from torch.fx import Graph, Node, Proxy
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

# Dynamo records `functional.pad` as one of these.
PAD_FUNCTIONS = (torch.nn.functional.pad, torch._C._nn.pad)

# ---- Keys of a node's `meta` that steer Inductor. A test shows that each still has its effect. ----

# Inductor writes a node with this key to memory, with the strides of its fake value.
REALIZE = "inductor_realize_to_strides"
# Inductor rounds the 16-bit operands and the result of a node with this key, as eager PyTorch does.
ROUND_AS_EAGER = "low_precision_pointwise_barrier"
# The output node lists here the strides that Inductor gives to the graph's results.
OUTPUT_STRIDES = "original_output_strides"
# The output node lists here the results that the caller sees. The others are saved for the backward pass.
VISIBLE_OUTPUTS = "user_visible_output_idxs"
# The partitioner follows the CheckpointPolicy under this key.
RECOMPUTE = "recompute"
# This key is our own. A foreach operator that has it gets a kernel to itself.
FUSES_WITH_NOTHING = "voxfuse fuses with nothing"


def is_from_backward(node: Node) -> bool:
    """Returns whether autograd made this node, as opposed to the model's forward pass."""
    return node.meta.get("partitioner_tag") == "is_backward"


def is_erased(node: Node) -> bool:
    return node._erased


def schema_arguments(node: Node) -> list[Any]:
    return node.target._schema.arguments  # type: ignore[union-attr, no-any-return]


class _SizeOperators(PythonReferenceAnalysis):
    """PyTorch's own class cannot trace the truncation that a fractional scale factor puts into a size."""

    @staticmethod
    def trunc_to_int(size: Any, dtype: torch.dtype) -> Any:
        return size.tracer.create_proxy("call_function", math.trunc, (size,), {})


def emit_size(expression: Any, symbols: dict[Any, Proxy]) -> Node:
    """Appends the nodes that compute a symbolic size from its symbols, and returns the last one."""
    return sympy_interp(_SizeOperators, symbols, expression).node  # type: ignore[no-any-return]


def visible_results(graph: Graph) -> list[Node]:
    """Returns the results that the caller sees. A joint graph does not tell, and neither does an exported one."""
    output: Any = graph.output_node()
    results = output.args[0]
    return [results[i] for i in output.meta.get(VISIBLE_OUTPUTS, ()) if isinstance(results[i], Node)]
