"""Builds whole networks from their own packages, with random weights. They need the `networks` extra."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn


@dataclass(frozen=True)
class Network:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]
    trains: bool = True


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


def _segresnet() -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16, in_channels=4, out_channels=3)  # type: ignore[no-any-return]


def _mednext(kernel: int) -> nn.Module:
    from monai.networks.nets.mednext import create_mednext

    return create_mednext("S", in_channels=1, out_channels=3, kernel_size=kernel)  # type: ignore[no-any-return]


def _wan() -> nn.Module:
    from diffusers import AutoencoderKLWan

    return Decoder(AutoencoderKLWan())


def _hunyuan() -> nn.Module:
    from diffusers import AutoencoderKLHunyuanVideo

    autoencoder = AutoencoderKLHunyuanVideo()
    autoencoder.use_framewise_decoding = False  # The input is a single tile already.
    return Decoder(autoencoder)


def _r3d() -> nn.Module:
    from torchvision.models.video import r3d_18

    return r3d_18()  # type: ignore[no-any-return]


_PATCH, _SMALL_PATCH = (2, 1, 128, 128, 128), (1, 1, 32, 32, 64)
NETWORKS = {
    "nnunet_plain": Network(partial(_nnunet, False), _PATCH, _SMALL_PATCH),
    "nnunet_resenc": Network(partial(_nnunet, True), _PATCH, _SMALL_PATCH),
    "segresnet": Network(_segresnet, (1, 4, 224, 224, 144), (1, 4, 16, 16, 16)),
    "mednext_s_k3": Network(partial(_mednext, 3), _PATCH, (1, 1, 16, 16, 32)),
    "mednext_s_k5": Network(partial(_mednext, 5), _PATCH, (1, 1, 16, 16, 32)),
    "wan_vae_decode": Network(_wan, (1, 16, 3, 60, 104), (1, 16, 3, 2, 2), trains=False),
    "hunyuan_vae_decode": Network(_hunyuan, (1, 16, 5, 32, 32), (1, 16, 2, 2, 2), trains=False),
    "r3d_18": Network(_r3d, (16, 3, 16, 112, 112), (2, 3, 8, 32, 32)),
}
