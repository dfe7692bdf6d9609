"""Defines single layers of segmentation networks, video decoders and video classifiers. Each pass is a workload."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn

from voxfuse import functional
from voxfuse.ir.region import Convolution, Triple, lifted, triple
from voxfuse.ops import autograd
from voxfuse.ops.eager import policy_on

PASSES = ("forward", "input-gradient", "weight-gradient")


@dataclass(frozen=True)
class Layer:
    shape: tuple[int, ...]
    out_channels: int
    kernel: tuple[int, ...] = (3,)
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (1,)
    groups: int = 1
    transposed: bool = False
    trains: bool = True

    @property
    def convolution(self) -> Convolution:
        rank = len(self.shape) - 2
        axes = lifted(self.kernel, rank, 1), lifted(self.stride, rank, 1), lifted(self.padding, rank, 0), triple((1,))
        return Convolution(self.shape[1], self.out_channels, self.groups, *axes, self.transposed, rank)

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES if self.trains else PASSES[:1]

    def inputs(self, small: bool) -> list[Tensor]:
        """Returns the layer's input and the gradient of its output."""
        (samples, channels, *size), c = self.shape, self.convolution
        if small:
            samples, size = 1, [min(n, taps + 2) for n, taps in zip(size, c.kernel[-c.rank :], strict=True)]
        output_size = c.output_size(lifted(size, c.rank, 1))[-c.rank :]
        shapes = (samples, channels, *size), (samples, self.out_channels, *output_size)
        return [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]


class LayerPass(nn.Module):
    """The forward pass, dgrad or wgrad of a layer. It is called directly, so that no time includes autograd's own."""

    def __init__(self, convolution: Convolution, which: str) -> None:
        super().__init__()
        self.convolution, self.which, self.on_voxfuse = convolution, which, False
        shape = (*convolution.weight_shape[:2], *convolution.kernel[-convolution.rank :])
        self.weight = nn.Parameter(torch.randn(shape, dtype=torch.bfloat16) * prod(shape[1:]) ** -0.5)

    def forward(self, input: Tensor, gradient: Tensor) -> Tensor:
        c, weight = self.convolution, self.weight
        stride, padding, *_ = geometry = c.own_arguments
        if self.which == "forward":
            library = functional if self.on_voxfuse else nn.functional
            convolve = getattr(library, f"conv{'_transpose' * c.transposed}{c.rank}d")
            return convolve(input, weight, None, stride, padding, groups=c.groups)  # type: ignore[no-any-return]
        if not self.on_voxfuse:
            mask = [self.which == other for other in PASSES[1:]] + [False]
            arguments = *geometry[:4], (0,) * c.rank, c.groups, mask
            results = torch.ops.aten.convolution_backward(gradient, input, weight, None, *arguments)
            return results[mask.index(True)]  # type: ignore[no-any-return]
        policy = policy_on(input.device)
        if self.which == "input-gradient":
            return autograd.input_gradient(gradient, weight, input.shape[2:], policy, *geometry)
        return autograd.weight_gradient(input, gradient, weight, policy, *geometry)


def on_voxfuse(layer_pass: nn.Module) -> nn.Module:
    layer_pass.on_voxfuse = True  # type: ignore[assignment]
    return layer_pass


def _cube(channels: int, edge: int) -> tuple[int, ...]:
    return (2, channels, edge, edge, edge)


def _decoder(channels: int, size: Triple, out_channels: int) -> Layer:
    return Layer((1, channels, *size), out_channels, padding=(0,), trains=False)


LAYERS = {
    "nnunet_stem": Layer(_cube(1, 128), 32),
    "nnunet_32_32": Layer(_cube(32, 128), 32),
    "nnunet_64_32": Layer(_cube(64, 128), 32),
    "nnunet_down": Layer(_cube(32, 128), 64, stride=(2,)),
    "nnunet_64_64": Layer(_cube(64, 64), 64),
    "nnunet_128_64": Layer(_cube(128, 64), 64),
    "nnunet_128_128": Layer(_cube(128, 32), 128),
    "nnunet_256_256": Layer(_cube(256, 16), 256),
    "nnunet_320_320": Layer(_cube(320, 8), 320),
    "nnunet_up": Layer(_cube(64, 64), 32, (2,), (2,), (0,), transposed=True),
    "nnunet_head": Layer(_cube(32, 128), 3, (1,), padding=(0,)),
    "nnunet_thick_slice": Layer((2, 32, 20, 256, 224), 32, (1, 3, 3), padding=(0, 1, 1)),
    "segresnet_16_16": Layer((1, 16, 224, 224, 144), 16),
    "mednext_expand": Layer(_cube(32, 128), 64, (1,), padding=(0,)),
    "mednext_depthwise3": Layer(_cube(32, 128), 32, groups=32),
    "mednext_depthwise5": Layer(_cube(32, 128), 32, (5,), padding=(2,), groups=32),
    "x3d_depthwise": Layer((16, 54, 16, 56, 56), 54, groups=54),
    "r3d_stem": Layer((16, 3, 16, 112, 112), 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)),
    "r3d_64_64": Layer((16, 64, 16, 56, 56), 64),
    "wan_96_96": _decoder(96, (6, 482, 834), 96),
    "wan_192_192": _decoder(192, (6, 242, 418), 192),
    "wan_384_384": _decoder(384, (4, 122, 210), 384),
    "wan_head": _decoder(96, (6, 482, 834), 3),
    "hunyuan_128_128": _decoder(128, (19, 258, 258), 128),
    "hunyuan_256_256": _decoder(256, (19, 258, 258), 256),
    "vlm_patch_embed": Layer((4096, 3, 2, 16, 16), 1152, (2, 16, 16), (2, 16, 16), (0,), trains=False),
}

IMAGE_LAYERS = {
    "nnunet2d_stem": Layer((12, 1, 512, 512), 32),
    "nnunet2d_32_32": Layer((12, 32, 512, 512), 32),
    "nnunet2d_64_32": Layer((12, 64, 512, 512), 32),
    "nnunet2d_64_64": Layer((12, 64, 256, 256), 64),
    "nnunet2d_128_128": Layer((12, 128, 128, 128), 128),
    "resnet_stem": Layer((128, 3, 224, 224), 64, (7,), (2,), (3,)),
    "resnet_64_64": Layer((128, 64, 56, 56), 64),
    "convnext_depthwise7": Layer((128, 96, 56, 56), 96, (7,), padding=(3,), groups=96),
    "mobilenet_depthwise3": Layer((128, 144, 56, 56), 144, groups=144),
    "sd_vae_128_128": Layer((1, 128, 1024, 1024), 128, trains=False),
    "sd_vae_head": Layer((1, 128, 1024, 1024), 3, trains=False),
    "esrgan_96_32": Layer((1, 96, 1024, 1024), 32, trains=False),
    "wan_upsampler": Layer((4, 192, 640, 640), 96, trains=False),
}
