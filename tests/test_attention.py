"""Attention over wide heads, as matrix products around our softmax."""

import re

import pytest
import torch
from support import TOLERANCES, assert_matches_float64, relative_error, through_inductor
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from voxfuse import ops
from voxfuse._compat.inductor import GeneratedGraph
from voxfuse.cudagraphs.wrapping import replay_lines
from voxfuse.graph.post_grad import attention as rule
from voxfuse.ops import attention
from voxfuse.runtime.nvrtc import compile_with_report


@pytest.fixture
def kernel_runs(monkeypatch):
    runs, launcher = [], attention._launcher
    monkeypatch.setattr(attention, "_launcher", lambda *arguments: runs.append(arguments) or launcher(*arguments))
    return runs


@pytest.fixture
def short_is_enough(monkeypatch):
    monkeypatch.setattr(rule, "_FEWEST_PRODUCTS", 8)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("keys", [1, 24, 8197])
def test_it_matches_float64(device, kernel_runs, monkeypatch, dtype, keys):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 3)
    query, key, value = (
        torch.randn(2, n, 2, 48).to(device, getattr(torch, dtype)).transpose(1, 2) for n in (5, keys, keys)
    )
    query, key, value = query[..., :32], key[..., 16:], value[..., :24]
    exact = scaled_dot_product_attention(query.double(), key.double(), value.double(), scale=0.4)
    assert relative_error(ops.attend(query, key, value, 0.4), exact) < TOLERANCES[dtype] / 2
    assert len(kernel_runs) == 8


def test_large_scores_keep_their_differences_and_a_nan_its_row(device, kernel_runs):
    """Every score is far below zero, so the padding would win if it took part."""
    query, key, value = torch.randn(3, 1, 1, 13, 16, device=device).half()
    query[..., 0], key[..., 0], query[:, :, 5, 3] = -300, 300, torch.nan
    ours, exact = (
        ops.attend(query, key, value, 0.25),
        scaled_dot_product_attention(query.double(), key.double(), value.double()),
    )
    assert ours[0, 0].isnan().all(1).tolist() == [row == 5 for row in range(13)]
    assert relative_error(ours[:, :, 6:], exact[:, :, 6:]) < 5e-3
    assert kernel_runs


def test_the_users_switches_for_narrow_sums_do_not_apply(device, kernel_runs, request):
    # The switch is no real attribute, so monkeypatch could not restore it.
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    tensors = 4 * torch.randn(3, 1, 1, 16, 64, device=device).half()
    with torch.autocast(device.type, torch.bfloat16):
        ours = ops.attend(*tensors, 0.125)
    assert relative_error(ours, scaled_dot_product_attention(*tensors.double())) < TOLERANCES["float16"] / 2
    assert kernel_runs and torch.backends.cuda.matmul.allow_fp16_accumulation


def test_the_operator_keeps_its_promises(device):
    torch.library.opcheck(ops.attend, (*torch.randn(3, 2, 2, 3, 8, device=device).half(), 0.5))


def test_a_graph_that_holds_it_is_not_replayed():
    def is_replayed(*operators):
        names = [operator.name() for operator in operators]
        return bool(replay_lines(GeneratedGraph(False, None, 0, [], [], 100, names, has_own_cuda_graphs=False)))

    assert is_replayed(ops.run_region)
    assert not is_replayed(ops.run_region, ops.attend)


class Middle(nn.Module):
    def __init__(self, width, **options):
        super().__init__()
        self.project, self.options = nn.Conv2d(8, 3 * width, 1), options

    def forward(self, images):
        tokens = self.project(images).flatten(2).transpose(1, 2).contiguous()[:, None]
        return scaled_dot_product_attention(*tokens.chunk(3, -1), **self.options)


@pytest.mark.parametrize("options", [{}, {"scale": 0.2}], ids=str)
def test_a_model_at_several_sizes(device, kernel_runs, short_is_enough, options):
    model = Middle(264, **options).to(device, torch.bfloat16)
    plain, fast = Middle(264, **options).to(device, torch.float64), through_inductor(model, dynamic=True)
    plain.load_state_dict(model.state_dict())
    for size in (3, 5), (4, 6):
        images = torch.randn(2, 8, *size, device=device).bfloat16()
        with torch.no_grad():
            assert relative_error(fast(images), plain(images.double())) < TOLERANCES["bfloat16"]
    assert [rows for _, rows, _ in kernel_runs] == [15, 15, 24, 24]


@pytest.mark.parametrize(
    ("width", "options", "trains"),
    [(64, {}, False), (264, {"is_causal": True}, False), (264, {}, True)],
    ids=str,
)
def test_other_calls_stay_with_pytorch(device, kernel_runs, short_is_enough, width, options, trains):
    model, images = Middle(width, **options).to(device, torch.bfloat16), torch.randn(1, 8, 3, 4, device=device)
    assert_matches_float64(model, [images.bfloat16()], tolerance=2e-2, backward=trains)
    assert not kernel_runs


@pytest.mark.parametrize(("samples", "tokens", "is_taken"), [(1, 6240, True), (16, 2048, False)])
def test_each_head_must_outlast_its_launches(samples, tokens, is_taken):
    node = torch.fx.Graph().placeholder("tokens")
    node.meta["val"] = torch.empty(samples, 1, tokens, 384, device="meta")
    assert rule._is_wide_and_long(node, node) == is_taken


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_it_compiles(architecture):
    _, report = compile_with_report(attention.weights_source(torch.float16), architecture)
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
