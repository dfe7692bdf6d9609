"""The ComfyUI node, on a stand-in that treats its network as ComfyUI does. ComfyUI itself is not installed."""

import logging.handlers
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import graphs_traced, relative_error
from torch import nn
from torch._subclasses import FakeTensorMode

import voxfuse
from voxfuse.integrations.comfyui import OptimizeVae


class CastingConv3d(nn.Conv3d):
    """It casts its stored weights at every call, and gives a lone frame only the filter's last plane."""

    def forward(self, x):
        weight, bias = self.weight.to(x), self.bias.to(x)
        if x.shape[2] == 1:
            return self._conv_forward(x, weight[:, :, -1:], bias)
        return self._conv_forward(nn.functional.pad(x, (0, 0, 0, 0, self.kernel_size[0] - 1, 0)), weight, bias)


class Network(nn.Module):
    """It has no `forward`, so only inner modules are ever called."""

    def __init__(self):
        super().__init__()
        self.encoder = CastingConv3d(4, 4, (2, 1, 1))
        self.decoder = nn.Sequential(CastingConv3d(4, 4, (2, 1, 1)), nn.SiLU())
        self.is_out_of_memory = False

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z):
        if self.is_out_of_memory:
            raise torch.OutOfMemoryError
        return self.decoder(z)


class Vae:
    """It is no module. Before each use its manager replaces the parameters of the network that was loaded."""

    def __init__(self, network):
        self.first_stage_model = self.managed = network

    def _load(self):
        for module in self.managed.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.clone(), requires_grad=False))

    def clone(self):
        return Vae(self.first_stage_model)

    def encode(self, x):
        self._load()
        return self.first_stage_model.encode(x)

    def decode(self, z):
        self._load()
        return self.first_stage_model.decode(z)

    def encode_tiled(self, x, tile):
        self._load()
        return torch.cat([self.first_stage_model.encode(part) for part in x.split(tile, -1)], -1)

    def decode_tiled(self, z, tile):
        self._load()
        return torch.cat([self.first_stage_model.decode(part) for part in z.split(tile, -1)], -1)


@pytest.fixture
def vae(device, full_float32):
    """The weights are stored in 16 bits on the CPU, as those of an offloaded VAE are."""
    with torch.inference_mode():
        return Vae(Network().to(torch.bfloat16).eval())


@pytest.fixture
def latent(device):
    return torch.randn(1, 4, 2, 3, 6, device=device)


def on_worker(method, *arguments):
    """Runs a method as ComfyUI runs a node. Returns its result and the numbers of fused, eager and other calls."""

    def run():
        with torch.inference_mode(), voxfuse.strict(), voxfuse.emulate(), voxfuse.watch() as seen:
            return method(*arguments), (seen.fused, seen.eager, seen.pytorch)

    # Without a GPU, a CUDA build of PyTorch 2.11 crashes later if the first thread to use fake tensors has ended.
    with FakeTensorMode():
        pass
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(run).result()


def assert_runs(ours, vae, method, arguments, counts):
    found, our_counts = on_worker(getattr(ours, method), *arguments)
    expected, stock_counts = on_worker(getattr(vae, method), *arguments)
    assert (our_counts, stock_counts) == (counts, (0, 0, 0))
    assert relative_error(found, expected.double()) < 1e-5


def test_the_installed_line_registers_a_node_that_compiles_nothing(vae, latent):
    page = (Path(__file__).parents[1] / "docs/comfyui.md").read_text()
    exec(re.search(r'echo "(.*)"', page)[1], names := {})
    ((key, node),) = names["NODE_CLASS_MAPPINGS"].items()
    assert names["NODE_DISPLAY_NAME_MAPPINGS"][key] in page
    inputs = node.INPUT_TYPES()
    assert (inputs["required"], node.RETURN_TYPES) == ({"vae": ("VAE",)}, ("VAE",))
    (ours,) = getattr(node(), node.FUNCTION)(vae=vae, compile=inputs["optional"]["compile"][1]["default"])

    assert isinstance(ours, Vae)
    assert_runs(ours, vae, "decode", [latent], (0, 1, 0))
    assert_runs(ours, vae, "decode", [latent[:, :, :1]], (0, 1, 0))
    assert_runs(ours, vae, "encode", [latent], (0, 1, 0))
    assert_runs(ours, vae, "decode_tiled", [latent, 3], (0, 2, 0))
    assert_runs(ours, vae, "encode_tiled", [latent, 3], (0, 2, 0))
    assert_runs(ours.clone(), vae, "decode", [latent], (0, 1, 0))
    assert graphs_traced() == 0


def test_the_log_says_where_the_convolutions_ran(vae, latent):
    logger, handler = logging.getLogger("voxfuse"), logging.handlers.BufferingHandler(10)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        on_worker(OptimizeVae().optimize(vae)[0].decode_tiled, latent, 3)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert [record.getMessage() for record in handler.buffer] == [
        "voxfuse: convolutions in the VAE's decode_tiled: 0 fused, 2 eager, 0 in PyTorch"
    ]


def test_graphs_are_kept_and_weights_are_followed(vae, latent):
    (eager,) = OptimizeVae().optimize(vae)
    (fused,) = OptimizeVae().optimize(eager, compile=True)
    assert_runs(fused, vae, "decode", [latent], (1, 0, 0))
    assert_runs(eager, vae, "decode", [latent], (0, 1, 0))
    with torch.inference_mode():
        vae.first_stage_model.decoder[0].weight.neg_()
    assert_runs(fused, vae, "decode", [latent], (1, 0, 0))
    assert graphs_traced() == 1


def test_the_shared_vae_is_unchanged_even_by_an_error(vae, latent):
    def attributes():
        return [type(vae), set(vars(vae)), *(set(vars(module)) for module in vae.first_stage_model.modules())]

    vae.first_stage_model.is_out_of_memory, before = True, attributes()
    (ours,) = OptimizeVae().optimize(vae)
    with pytest.raises(torch.OutOfMemoryError):
        on_worker(ours.decode, latent)
    assert attributes() == before


def test_a_checkpoint_without_a_vae_is_refused():
    with pytest.raises(TypeError, match="may hold no VAE"):
        OptimizeVae().optimize(Vae(None))
