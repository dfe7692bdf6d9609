"""A 3x5x7 transposed convolution: the workload L1-58."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, inputs, outputs, kernel):
        super().__init__()
        self.conv = nn.ConvTranspose3d(inputs, outputs, kernel, bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(16, 32, 16, 32, 64)]


def get_init_inputs():
    return [32, 16, (3, 5, 7)]
