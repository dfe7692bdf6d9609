"""A convolution, a softmax over its channels and two max pools: the workload L2-6."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs, kernel, window):
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, kernel)
        self.pool = nn.MaxPool3d(window)

    def forward(self, x):
        return self.pool(self.pool(self.conv(x).softmax(dim=1)))


def get_inputs():
    return [torch.rand(128, 3, 16, 32, 32)]


def get_init_inputs():
    return [3, 16, 3, 2]
