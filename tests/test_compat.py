"""Holds what `voxfuse._compat` assumes of PyTorch against the installed release."""

import ast
import re
from itertools import permutations, product
from pathlib import Path
from unittest.mock import patch

import numpy
import pytest
import sympy
import torch
from support import graphs_traced, through_inductor
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import ir, memory, metrics, test_operators
from torch._inductor.compile_fx import get_input_idxs_to_check
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity
from torch.utils.checkpoint import CheckpointPolicy

import voxfuse
from voxfuse._compat import faults, fx
from voxfuse._compat.eager import suggest_memory_format
from voxfuse._compat.inductor import comparable_offsets
from voxfuse._compat.peak_memory import ordering_on_demand
from voxfuse._compat.realizing import realizing
from voxfuse._compat.speed import quick_compilation
from voxfuse.api.eager_tier import EagerTier
from voxfuse.bench.problems import Apply

aten = torch.ops.aten


def traced(function, **options):
    return torch.compile(function, backend="eager", **options)


def raises(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        print(error)
        return True
    return False


# ---- Each of these returns whether the fault of its name shows. ----


def tensor_compared_with_string():
    return raises(traced(lambda x: x + 1 if x == "text" else x * 2, fullgraph=True), torch.ones(2))


def unguarded_parameters():
    model = nn.Sequential(nn.Linear(2, 2)).requires_grad_(False)
    compiled = traced(lambda model, x: model(x))
    for wanted in (False, False, True):
        compiled(model.requires_grad_(wanted), torch.ones(2))
    return graphs_traced() == 1


def unguarded_hooks():
    model = nn.Sequential(nn.ReLU())
    compiled = traced(lambda x: model(x))
    compiled(torch.ones(1))
    model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    return compiled(torch.ones(1)) == 1


def globals_imported_by_name():
    exec("SCALE = 2\ndef scaled(x):\n    return x * SCALE", scope := {"__name__": "was_never_imported"})
    scaled = scope["scaled"]
    return raises(traced(lambda x: scaled(x), fullgraph=True), torch.ones(1))


def jit_isinstance():
    return raises(traced(lambda x: x + torch.jit.isinstance(x, torch.Tensor), fullgraph=True), torch.ones(1))


def branch_on_numpy_bool():
    return raises(traced(lambda x, flag: x + 1 if flag else x, fullgraph=True), torch.ones(1), numpy.True_)


def numpy_under_a_mode():
    with EagerTier("a test"):
        return raises(traced(lambda x: x * torch.from_numpy(numpy.array(x.shape) % numpy.power(2, 5))), torch.ones(1))


def long_loops_unrolled():
    def count(x):
        for _ in range(300):
            x = x + 1
        return x

    sizes = []
    torch.compile(count, backend=lambda module, _: sizes.append(len(module.graph.nodes)) or module)(torch.ones(1))
    return max(sizes, default=0) > 300


def retained_graph_refused():
    compiled = torch.compile(lambda x: x.exp().softmax(0).square(), backend="aot_eager")
    x = torch.ones(2, requires_grad=True)
    with torch._functorch.config.patch(donated_buffer=True):
        compiled(x).sum().backward()
        return raises(lambda: compiled(x).sum().backward(retain_graph=True))


def result_overwritten():
    class Model(nn.Module):
        def forward(self, x):
            square = x @ x
            return square.clone().unsqueeze(0), square.sin()

    x = torch.rand(4, 4, requires_grad=True)
    with torch._inductor.config.patch(force_disable_caches=True), voxfuse.emulate():
        copy, sine = through_inductor(Model())(x)
        (copy.sum() + sine.sum()).backward()
    return not torch.allclose(copy[0], x @ x)


def fails_or_traces_again_at_later_sizes():
    model = nn.Sequential(nn.Conv3d(2, 8, 2, 2), nn.Conv3d(8, 8, 2), nn.SiLU(), nn.Conv3d(8, 2, 1))
    compiled = through_inductor(model)
    with voxfuse.emulate(), torch._inductor.config.patch(force_disable_caches=True):
        inputs = [torch.randn(2, 2, 6, *size, requires_grad=True) for size in [(6, 8), (8, 10), (10, 14)]]
        return any(raises(lambda x: compiled(x).square().sum().backward(), x) for x in inputs) or graphs_traced() > 2


def symbolic_strides_ignored():
    def ask_for_columns_first(graph):
        (node,) = graph.find_nodes(op="call_function", target=aten.exp.default)
        node.meta |= {fx.REALIZE: True, "val": node.meta["val"].t().contiguous().t()}

    class Model(nn.Module):
        def forward(self, x):
            return x.exp().sum(0)

    with torch._inductor.config.patch(post_grad_custom_pre_pass=ask_for_columns_first, force_disable_caches=True):
        _, (code,) = run_and_get_code(voxfuse.emulate()(through_inductor(Model(), dynamic=True)), torch.ones(5, 3))
    return not re.search(r"\(\(s\d+, s\d+\), \(1, s\d+\)", code)


def view_of_unfixed_layout():
    """Which graphs lead Inductor there differs between releases, so this makes the view itself."""
    with V.set_graph_handler(GraphLowering(torch.fx.symbolic_trace(nn.Identity()))), realizing():
        layout = ir.FlexibleLayout(torch.device("cpu"), torch.float32, [2, 3, 4], [0, 2, 1])
        view = ir.View.create(ir.TensorBox(ir.StorageBox(buffer := ir.Buffer(name="b", layout=layout))), [2, 3, 1, 4])
    return isinstance(view, ir.ReinterpretView) and isinstance(buffer.layout, ir.FlexibleLayout)


def scatter_chains_inlined():
    class Model(nn.Module):
        def forward(self, x):
            mask = torch.zeros(6, 6)
            for index in range(5):
                mask[index : index + 2, 1:] = index
            return x + mask

    metrics.reset()
    with torch._inductor.config.patch({"force_disable_caches": True, "cpp.simdlen": 0}), voxfuse.emulate():
        through_inductor(Model())(torch.ones(6, 6))
    return metrics.ir_nodes_pre_fusion < 3


def padding_inside_cat():
    sympy.core.cache.clear_cache()
    with comparable_offsets():
        return raises(sympy.Max, 0, Identity(sympy.Integer(-2)) - 2)


def parameters_assumed_aligned():
    """Running such code would end the CUDA context, so this asks which inputs each call would check."""
    return get_input_idxs_to_check([torch.empty(4, device="cuda")], static_input_idxs=[0]) == []


def sizes_in_64_bits():
    compiled = voxfuse.optimize(nn.Upsample(scale_factor=2, mode="trilinear"), dynamic=True)
    with torch._inductor.config.patch(force_disable_caches=True):
        _, (code,) = run_and_get_code(compiled, torch.ones(2, 3, 4, 5, 6, device="cuda"))
    return "'ks0': 'i64'" in code


def foreach_fusion_races(device="cuda"):
    """The race itself may go unnoticed, so this asks whether the value that all parts read is made in their kernel."""

    class Model(nn.Module):
        def forward(self, x):
            shared = test_operators.realize(x.exp())
            return [shared + n for n in range(1, 5)]

    with torch._inductor.config.patch(force_disable_caches=True), voxfuse.emulate():
        _, (code,) = run_and_get_code(through_inductor(Model()), torch.ones(2, 3, device=device))
    return code.count("@triton.jit") == 1


def coalescing_of_free_sizes(device="cuda"):
    class Model(nn.Conv3d):
        def forward(self, x):
            y = super().forward(x)
            mask = y <= y.amin(2, keepdim=True)
            return (y * mask).sum(2) / mask.sum(2)

    model = through_inductor(Model(3, 3, 3, 2, 1, groups=3, device=device).requires_grad_(False))
    with torch._inductor.config.patch(force_disable_caches=True), voxfuse.emulate():
        return any(raises(model, torch.randn(shape, device=device)) for shape in [(2, 3, 4, 7, 6), (3, 3, 7, 10, 9)])


def pool_index_over_one_element():
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.MaxPool3d(3, 2, 1, return_indices=True)).cuda()
    return torch.compile(model)(torch.randn(2, 2, 3, 3, 3, device="cuda"))[1].any()


def roundings_dropped():
    casts = []
    record = lambda graph: casts.extend(node.args[1] for node in graph.nodes if "convert" in node.name)  # noqa: E731
    with torch._inductor.config.patch(force_disable_caches=True, post_grad_custom_pre_pass=record):
        through_inductor(Apply(lambda x: x.exp().half().float().sin()))(torch.ones(2))
    return torch.float16 not in casts


def caches_made_early():
    def decode(weight, first, *later):
        caches = [first := first @ weight for _ in range(8)]
        for x in later:
            for layer, cache in enumerate(caches):
                x = caches[layer] = (x @ weight) @ cache[-4:]
        return x

    with (
        patch.object(faults.CACHES_MADE_EARLY, "is_present", True),
        ordering_on_demand(),
        patch.object(memory, "signpost_event") as report,
        torch._inductor.config.patch(fx_graph_cache=False, reorder_for_locality=False),
    ):
        torch.compile(decode)(torch.ones(4, 4), *(torch.ones(frames, 4) for frames in (4, 16, 16)))
    *their_peaks, our_peak = report.call_args.kwargs["parameters"]["orm"].values()
    print(their_peaks, our_peak)
    return our_peak < min(their_peaks)


PROVOCATIONS = {
    "TENSOR_COMPARED_WITH_STRING": tensor_compared_with_string,
    "UNGUARDED_PARAMETERS": unguarded_parameters,
    "UNGUARDED_HOOKS": unguarded_hooks,
    "GLOBALS_IMPORTED_BY_NAME": globals_imported_by_name,
    "JIT_ISINSTANCE": jit_isinstance,
    "BRANCH_ON_NUMPY_BOOL": branch_on_numpy_bool,
    "NUMPY_UNDER_A_MODE": numpy_under_a_mode,
    "LONG_LOOPS_UNROLLED": long_loops_unrolled,
    "RETAINED_GRAPH_REFUSED": retained_graph_refused,
    "RESULT_OVERWRITTEN": result_overwritten,
    "SAVED_STRIDES_FIXED": fails_or_traces_again_at_later_sizes,
    "STRIDE_REMAINDER": fails_or_traces_again_at_later_sizes,
    "SYMBOLIC_STRIDES_IGNORED": symbolic_strides_ignored,
    "VIEW_OF_UNFIXED_LAYOUT": view_of_unfixed_layout,
    "SCATTER_CHAINS_INLINED": scatter_chains_inlined,
    "PADDING_INSIDE_CAT": padding_inside_cat,
    "ROUNDINGS_DROPPED": roundings_dropped,
    "CACHES_MADE_EARLY": caches_made_early,
}
IN_TRITON_CODE = {
    "PARAMETERS_ASSUMED_ALIGNED": parameters_assumed_aligned,
    "SIZES_IN_64_BITS": sizes_in_64_bits,
    "FOREACH_FUSION_RACES": foreach_fusion_races,
    "COALESCING_OF_FREE_SIZES": coalescing_of_free_sizes,
    "MASK_DROPPED": pool_index_over_one_element,
}
FAULTS = [name for name, each in vars(faults).items() if isinstance(each, faults.Fault)]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.gpu] * (n in IN_TRITON_CODE)) for n in FAULTS])
def test_a_workaround_acts_on_exactly_the_releases_that_need_it(name, monkeypatch):
    fault = getattr(faults, name)
    is_worked_around = fault.is_present
    monkeypatch.setattr(fault, "is_present", False)
    shows = bool((PROVOCATIONS | IN_TRITON_CODE)[name]())
    assert shows == is_worked_around, "correct the range of releases in _compat/faults.py"


@pytest.mark.gpu
def test_a_product_of_free_sizes_does_not_overflow_in_a_kernel_with_narrow_addresses():
    class Model(nn.Module):
        def forward(self, x):
            return x.transpose(0, 1).flatten() * (x.shape[0] * x.shape[1] * x.shape[0] * x.shape[1])

    x = torch.rand(300, 500, device="cuda")
    torch.testing.assert_close(voxfuse.optimize(Model(), dynamic=True)(x), Model()(x.double()).float())


@pytest.mark.parametrize("compile", [True, False])
def test_a_newer_pytorch_gets_one_warning(monkeypatch, compile):
    monkeypatch.setattr(faults, "RELEASE", (faults.NEWEST_TESTED[0], faults.NEWEST_TESTED[1] + 1))
    faults.warn_if_untested.cache_clear()
    with pytest.warns(UserWarning, match="tested up to PyTorch") as warnings:
        for _ in range(2):
            voxfuse.optimize(nn.Conv3d(1, 1, 1), compile=compile)(torch.ones(1, 1, 1, 1, 1))
    assert len(warnings) == 1


def test_only_compat_names_private_apis():
    """Ruff bans the private modules that it is told of, and this finds any other."""
    package = Path(voxfuse.__file__).parent
    for file in package.rglob("*.py"):
        if file.parent.name != "_compat" and file.name != "standalone.py":
            for node in ast.walk(ast.parse(file.read_text())):
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                for root, *parts in (name.split(".") for name in names):
                    is_private = any(part.startswith("_") and not part.endswith("__") for part in parts)
                    assert not (root == "torch" and is_private), f"{file}:{node.lineno}"


# ---- The keys of a node's meta ----


def compiled_with(edit, function, *inputs):
    """Returns the results and the code that Inductor gives, when `edit` gets the graph as our passes do."""
    with torch._inductor.config.patch(post_grad_custom_pre_pass=edit, force_disable_caches=True):
        results, codes = run_and_get_code(torch.compile(function), *inputs)
    torch.compiler.reset()
    return results, "".join(codes)


def marking(target, key, value=True):
    def edit(graph):
        (node,) = graph.find_nodes(op="call_function", target=target)
        node.meta[key] = value

    return edit


def test_a_marked_value_is_written_to_memory():
    def function(x):
        return x.exp().sum(0)

    for is_marked in (False, True):
        _, code = compiled_with(marking(aten.exp.default, fx.REALIZE, is_marked), function, torch.ones(5, 3))
        assert ("empty_strided_cpu((5, 3)" in code) == is_marked


def test_a_marked_value_is_rounded_as_in_eager(device):
    if device.type == "cpu" and faults.RELEASE < (2, 13):
        pytest.skip("Inductor's C++ code drops the two casts, and users run its Triton code")

    def function(x):
        return (x + 1) * 3 - 3

    x = torch.full((4,), 2**-9, dtype=torch.bfloat16, device=device)
    for is_marked in (False, True):
        result, _ = compiled_with(marking(aten.add.Tensor, fx.ROUND_AS_EAGER, is_marked), function, x)
        assert torch.equal(result, function(x)) == is_marked


def test_the_output_node_lists_the_strides_of_the_visible_results():
    def transpose_the_result(graph):
        meta = graph.output_node().meta
        assert (meta[fx.VISIBLE_OUTPUTS], meta[fx.OUTPUT_STRIDES]) == ([0], [(3, 1)])
        meta[fx.OUTPUT_STRIDES][0] = (1, 5)

    assert compiled_with(transpose_the_result, torch.exp, torch.ones(5, 3))[0].stride() == (1, 5)


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_the_partitioner_follows_a_marked_policy(policy):
    def partition(joint, *arguments, **keywords):
        # Left alone, it would save the product and recompute the sine.
        target = aten.sin.default if policy is CheckpointPolicy.MUST_SAVE else aten.mm.default
        marked = next(node for node in joint.graph.nodes if node.target is target)
        marked.meta[fx.RECOMPUTE] = policy
        forward, backward = min_cut_rematerialization_partition(joint, *arguments, **keywords)
        is_recomputed.append(marked.name in [node.name for node in backward.graph.nodes if node.target is target])
        return forward, backward

    is_recomputed, x = [], torch.ones(4, 4, requires_grad=True)
    torch.compile(lambda x: (x @ x).sin().cos(), backend=aot_autograd(fw_compiler=nop, partition_fn=partition))(x)
    assert is_recomputed == [policy is CheckpointPolicy.PREFER_RECOMPUTE]


def test_quick_compilation_finds_the_same_integers_and_leaves_sympy_as_it_was():
    offset, before = 3 * Identity(7) - Identity(2), sympy.Expr.__int__
    with quick_compilation():
        assert (int(offset), int(sympy.sqrt(10))) == (19, 3)
    assert sympy.Expr.__int__ is before


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_memory_formats_are_suggested_as_in_pytorch(rank):
    for shape, order in product(product((1, 3), repeat=rank), permutations(range(rank))):
        dense = torch.empty_permuted(shape, order)
        for tensor in dense, dense[..., ::2], dense[:, :1].expand(shape):
            assert suggest_memory_format(tensor) == torch._prims_common.suggest_memory_format(tensor)
