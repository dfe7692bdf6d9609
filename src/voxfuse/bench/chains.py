"""Defines float32 chains of one 1D or 2D convolution and what often follows it, on 0.1 to 4 GB of tensors."""

from torch import nn
from torch.nn import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d

from voxfuse.bench.problems import Apply, Problem

_IMAGE, _SIGNAL = (13, 20), (150,)

# fmt: off
CHAINS = {
    "plain_relu": Problem((64, 16, 256, 256), lambda: [
        Conv2d(16, 64, 3), nn.ReLU(), Apply(lambda t, b: t + b, (64, 1, 1))], _IMAGE),
    "plain_norm_pool": Problem((96, 32, 128, 128), lambda: [
        Conv2d(32, 96, 3, padding=1), nn.GroupNorm(8, 96), nn.Tanh(), nn.MaxPool2d(2)], _IMAGE),
    "plain_channel_softmax": Problem((96, 8, 192, 192), lambda: [
        Conv2d(8, 48, 5, padding=2), nn.Softmax(1), Apply(lambda t: t.amax(1, keepdim=True))], _IMAGE),
    "strided_batch_norm": Problem((128, 3, 320, 320), lambda: [
        Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.Hardswish()], _IMAGE),
    "dilated_mean": Problem((24, 32, 384, 384), lambda: [
        Conv2d(32, 64, (3, 5), dilation=(2, 3)), nn.GELU(), Apply(lambda t: t.mean((2, 3)))], _IMAGE),
    "depthwise_silu": Problem((24, 96, 384, 320), lambda: [Conv2d(96, 96, 3, padding=1, groups=96), nn.SiLU()], _IMAGE),
    "pointwise_pool": Problem((16, 48, 640, 640), lambda: [Conv2d(48, 96, 1), nn.Mish(), nn.AvgPool2d(2)], _IMAGE),
    "transposed_clamp": Problem((48, 64, 112, 112), lambda: [
        ConvTranspose2d(64, 48, 4, 2, 1), Apply(lambda t: (0.5 * t).clamp(-1, 1))], (5, 9)),
    "signal_dilated": Problem((24, 48, 200_000), lambda: [Conv1d(48, 96, 3, dilation=64), nn.LeakyReLU()], _SIGNAL),
    "signal_strided_pool": Problem((48, 32, 240_000), lambda: [
        Conv1d(32, 64, 7, 3, 3), nn.ELU(), nn.MaxPool1d(4)], _SIGNAL),
    "signal_transposed": Problem((24, 64, 60_000), lambda: [ConvTranspose1d(64, 32, 8, 4, 2), nn.Tanh()], (40,)),
}
# fmt: on
