"""A tiny model and its input, for the tests of what surrounds a call."""

import copy

import torch
from support import relative_error
from torch import nn

import voxfuse
from voxfuse.testing.accuracy import randomise


def block(inputs=2, outputs=4):
    return randomise(nn.Sequential(nn.Conv3d(inputs, outputs, 1), nn.Tanh()))


def volume(device, *shape):
    return torch.randn(shape or (2, 2, 3, 4, 5), device=device)


def assert_follows(model, x, exact=None):
    """Returns where the convolutions of one call ran."""
    wanted = (exact or copy.deepcopy(model).double())(x.double())
    with voxfuse.watch() as seen:
        assert relative_error(model(x), wanted.detach()) < 1e-5
    return seen.fused, seen.eager, seen.pytorch
