"""A convolution, a GroupNorm and the mean of each sample: the workload L2-23."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs, kernel, groups):
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, kernel)
        self.norm = nn.GroupNorm(groups, outputs)

    def forward(self, x):
        return self.norm(self.conv(x)).mean(dim=(1, 2, 3, 4))


def get_inputs():
    return [torch.rand(128, 3, 24, 32, 32)]


def get_init_inputs():
    return [3, 24, 3, 8]
