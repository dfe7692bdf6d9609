"""Small networks with the structure of a segmentation U-Net and of a causal video decoder."""

import torch
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    def __init__(self, width=8, rank=3):
        super().__init__()
        plain, transposed, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "InstanceNorm"))

        def block(inputs, outputs, stride=1):
            return nn.Sequential(
                plain(inputs, outputs, 3, stride, 1), norm(outputs, affine=True), nn.LeakyReLU(0.01, True)
            )

        self.top, self.bottom = block(1, width), block(width, 2 * width, stride=2)
        self.up, self.joined = transposed(2 * width, width, 2, 2), block(2 * width, width)
        self.head, self.low_head = plain(width, 3, 1), plain(2 * width, 3, 1)
        self.deep_supervision = False

    def forward(self, x):
        skip = self.top(x)
        low = self.bottom(skip)
        logits = self.head(self.joined(torch.cat([self.up(low), skip], 1)))
        return [logits, self.low_head(low)] if self.deep_supervision else logits


class CausalConv3d(nn.Conv3d):
    def forward(self, x, cache=None):
        x = x if cache is None else torch.cat([cache, x], 2)
        return super().forward(functional.pad(x, (1, 1, 1, 1, 2 if cache is None else 2 - cache.shape[2], 0)))


class Decoder(nn.Module):
    """Has no `forward`."""

    def __init__(self, width=8):
        super().__init__()
        self.first = CausalConv3d(4, width, 3)
        self.rest = nn.Sequential(
            nn.GroupNorm(2, width),
            nn.SiLU(),
            nn.Upsample(scale_factor=(1, 2, 2)),
            nn.Conv3d(width, 3, 3, padding=1, padding_mode="replicate"),
        )

    def decode(self, latents):
        early, late = latents[:, :, :2], latents[:, :, 2:]
        return torch.cat([self.rest(self.first(early)), self.rest(self.first(late, early))], 2).clamp(-1, 1)
