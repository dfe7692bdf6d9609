"""Small networks with the structure of a segmentation U-Net and of a causal video decoder."""

import torch
from torch import nn
from torch.nn import functional


def block(inputs, outputs, stride=1):
    norm = nn.InstanceNorm3d(outputs, affine=True)
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), norm, nn.LeakyReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.top, self.bottom = block(1, width), block(width, 2 * width, stride=2)
        self.up, self.joined = nn.ConvTranspose3d(2 * width, width, 2, 2), block(2 * width, width)
        self.head, self.low_head = nn.Conv3d(width, 3, 1), nn.Conv3d(2 * width, 3, 1)
        self.deep_supervision = False

    def forward(self, x):
        skip = self.top(x)
        low = self.bottom(skip)
        logits = self.head(self.joined(torch.cat([self.up(low), skip], 1)))
        return [logits, self.low_head(low)] if self.deep_supervision else logits


class CausalConv3d(nn.Conv3d):
    def forward(self, x, cache=None):
        x = x if cache is None else torch.cat([cache, x], 2)
        return super().forward(functional.pad(x, (1, 1, 1, 1, 2 if cache is None else 0, 0)))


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
