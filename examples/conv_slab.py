"""A 3x5x7 convolution of a flat volume: the workload L1-66."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs, kernel):
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, kernel, bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(8, 3, 16, 128, 128)]


def get_init_inputs():
    return [3, 64, (3, 5, 7)]
