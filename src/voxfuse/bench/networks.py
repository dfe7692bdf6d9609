"""Builds whole networks from their own packages, with random weights. They need the `networks` extra."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Network:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]
    mode: str = "train"  # "train" and "predict" run under float16 autocast, and "infer" in bfloat16.


class Decoder(nn.Module):
    def __init__(self, autoencoder: nn.Module) -> None:
        super().__init__()
        self.autoencoder = autoencoder.eval().requires_grad_(False)

    def forward(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents).sample  # type: ignore[operator, no-any-return]


def _nnunet(residual: bool) -> nn.Module:
    """Builds nnU-Net's network without its initialisation, which zeroes each residual block and so hides its errors."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet

    architecture, blocks, decoder_blocks = (
        (ResidualEncoderUNet, (1, 3, 4, 6, 6, 6), 1) if residual else (PlainConvUNet, 2, 2)
    )
    stages = (1, 6, (32, 64, 128, 256, 320, 320), nn.Conv3d, 3, (1, 2, 2, 2, 2, 2), blocks, 3, decoder_blocks)
    norm = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    return architecture(*stages, conv_bias=True, **norm, nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True})  # type: ignore[no-any-return]


def _mednext(kernel: int) -> nn.Module:
    from monai.networks.nets.mednext import create_mednext

    return create_mednext("S", in_channels=1, out_channels=3, kernel_size=kernel)  # type: ignore[no-any-return]


def _hunyuan() -> nn.Module:
    from diffusers import AutoencoderKLHunyuanVideo

    autoencoder = AutoencoderKLHunyuanVideo()
    autoencoder.use_framewise_decoding = False  # The input is a single tile already.
    return Decoder(autoencoder)


def _nnunet_2d() -> nn.Module:
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    stages = (1, 8, (32, 64, 128, 256, *[512] * 4), nn.Conv2d, 3, (1, *[2] * 7), 2, 3, 2)
    norm = {"norm_op": nn.InstanceNorm2d, "norm_op_kwargs": {"affine": True}}
    return PlainConvUNet(*stages, conv_bias=True, **norm, nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True})  # type: ignore[no-any-return]


def _from_monai(name: str, **options: Any) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(**options)  # type: ignore[no-any-return]


def _from_diffusers(name: str, **options: Any) -> nn.Module:
    import diffusers

    return Decoder(getattr(diffusers, name)(**options))


def _r3d() -> nn.Module:
    from torchvision.models.video import r3d_18

    return r3d_18()  # type: ignore[no-any-return]


_segresnet = partial(_from_monai, "SegResNet", init_filters=16, in_channels=4, out_channels=3)
_swin_unetr = partial(_from_monai, "SwinUNETR", in_channels=1, out_channels=14, feature_size=48)
_wan = partial(_from_diffusers, "AutoencoderKLWan")
_wan22 = partial(
    _wan,
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    is_residual=True,
    in_channels=12,
    out_channels=12,
    patch_size=2,
    latents_mean=[0.0] * 48,
    latents_std=[1.0] * 48,
)
_qwen_image = partial(_from_diffusers, "AutoencoderKLQwenImage")
_sd_vae = partial(
    _from_diffusers,
    "AutoencoderKL",
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
)

_PATCH, _SMALL_PATCH = (2, 1, 128, 128, 128), (1, 1, 32, 32, 64)
NETWORKS = {
    "nnunet_plain": Network(partial(_nnunet, False), _PATCH, _SMALL_PATCH),
    "nnunet_resenc": Network(partial(_nnunet, True), _PATCH, _SMALL_PATCH),
    "segresnet": Network(_segresnet, (1, 4, 224, 224, 144), (1, 4, 16, 16, 16)),
    "mednext_s_k3": Network(partial(_mednext, 3), _PATCH, (1, 1, 16, 16, 32)),
    "mednext_s_k5": Network(partial(_mednext, 5), _PATCH, (1, 1, 16, 16, 32)),
    "wan_vae_decode": Network(_wan, (1, 16, 3, 60, 104), (1, 16, 3, 2, 2), "infer"),
    "hunyuan_vae_decode": Network(_hunyuan, (1, 16, 5, 32, 32), (1, 16, 2, 2, 2), "infer"),
    "r3d_18": Network(_r3d, (16, 3, 16, 112, 112), (2, 3, 8, 32, 32)),
}
# These are measured by name, and are not in the group `networks`.
FURTHER_NETWORKS = {
    "nnunet_predict": Network(lambda: _nnunet(False).eval(), (1, *_PATCH[1:]), _SMALL_PATCH, "predict"),
    "basic_unet": Network(partial(_from_monai, "BasicUNet"), (4, 1, 96, 96, 96), (1, 1, 16, 16, 32)),
    "swin_unetr": Network(_swin_unetr, (2, 1, 96, 96, 96), _SMALL_PATCH),
    "wan22_vae_decode": Network(_wan22, (1, 48, 3, 44, 80), (1, 48, 2, 1, 1), "infer"),
    "qwen_image_decode": Network(_qwen_image, (1, 16, 1, 166, 166), (1, 16, 1, 2, 2), "infer"),
    "nnunet_2d": Network(_nnunet_2d, (12, 1, 512, 512), (1, 1, 128, 256)),
    "sd_vae_decode": Network(_sd_vae, (1, 4, 128, 128), (1, 4, 2, 2), "infer"),
}
