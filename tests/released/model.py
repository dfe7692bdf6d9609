import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv3d(3, 8, 3), nn.GroupNorm(2, 8)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


def get_inputs():
    return [torch.rand(3, 3, 4, 5, 6)]


def get_init_inputs():
    return []
