"""Small versions of real networks, from their own packages."""

from copy import deepcopy

import pytest
import torch
from pytest import importorskip
from support import assert_matches_float64, graphs_traced, relative_error, slow
from torch import nn

import voxfuse
from voxfuse.bench.networks import Decoder
from voxfuse.testing.accuracy import randomise


def residual_unet():
    unet = importorskip("dynamic_network_architectures.architectures.unet")
    norm = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    return unet.ResidualEncoderUNet(1, 2, (8, 16), nn.Conv3d, 3, (1, 2), 1, 3, 1, **norm, nonlin=nn.LeakyReLU)


def segresnet():
    return importorskip("monai.networks.nets").SegResNet(3, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,))


def mednext():
    blocks = {"blocks_down": (1,), "blocks_bottleneck": 1, "blocks_up": (1,)}
    return importorskip("monai.networks.nets").MedNeXt(3, 8, 1, 2, 2, 2, 2, 3, use_residual_connection=True, **blocks)


def wan():
    autoencoder = importorskip("diffusers").AutoencoderKLWan
    return autoencoder(base_dim=8, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True])


def hunyuan():
    autoencoder = importorskip("diffusers").AutoencoderKLHunyuanVideo
    return autoencoder(latent_channels=4, block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=4)


@pytest.mark.parametrize("network", [residual_unet, slow(segresnet), mednext])
def test_training(device, launches, full_float32, network):
    assert_matches_float64(randomise(network()).to(device), [torch.randn(2, 1, 6, 8, 8, device=device)], tolerance=1e-4)
    assert launches


@pytest.mark.parametrize("autoencoder", [slow(wan), hunyuan])
def test_decoding(device, launches, full_float32, autoencoder):
    model, latents = randomise(Decoder(autoencoder())).to(device), torch.randn(1, 4, 3, 2, 2, device=device)
    assert_matches_float64(model, [latents], tolerance=1e-4, backward=False)
    assert launches


@torch.no_grad()
def test_sliding_windows_share_one_graph(device, launches, full_float32):
    model = randomise(segresnet()).to(device).eval()
    infer = importorskip("monai.inferers").SlidingWindowInferer(roi_size=(8, 8, 8))
    scan = importorskip("monai.data").MetaTensor(torch.randn(1, 1, 8, 12, 12, device=device))
    exact, before = infer(scan.double(), deepcopy(model).double()), graphs_traced()
    ours = infer(scan, voxfuse.optimize(model))
    assert type(ours) is type(exact)
    assert relative_error(ours.as_tensor(), exact.as_tensor()) < 1e-5
    assert graphs_traced() - before == 1
    assert launches


@pytest.mark.slow
@torch.no_grad()
def test_tiles_share_graphs(device, launches, full_float32):
    model = randomise(wan()).to(device).eval()
    model.spatial_compression_ratio = 2
    model.enable_tiling(8, 8, 6, 6)
    latents = torch.randn(1, 4, 2, 3, 29, device=device)
    exact, before = deepcopy(model).double().decode(latents.double()).sample, graphs_traced()
    assert relative_error(voxfuse.optimize(model).decode(latents).sample, exact) < 1e-4
    assert graphs_traced() - before <= 7, "ten tiles of two frames, through two modules"
    assert launches
