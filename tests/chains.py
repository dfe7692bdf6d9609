"""Random chains of the stages that fuse, and of a few that do not."""

import torch
from torch import nn
from torch.nn import functional

from voxfuse.bench.problems import Apply

ACTIVATIONS = {
    "relu": nn.ReLU,
    # On a copy, since the stage before it may have saved its result for backward.
    "leaky relu": lambda: nn.Sequential(Apply(torch.clone), nn.LeakyReLU(0.2, inplace=True)),
    "prelu": nn.PReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "tanh gelu": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "hardtanh": nn.Hardtanh,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "logsigmoid": nn.LogSigmoid,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
}


def of_rank(library, name, shape):
    """Returns the 1D, 2D or 3D form of a module or a function, to suit a tensor of this shape."""
    return getattr(library, f"{name}{len(shape) - 2}d")


def random_rank(random):
    return random.choice([1, 2, 2, 3, 3, 3])


def pointwise(random, shape):
    per_channel = (shape[1], *[1] * len(shape[2:]))
    return random.choice(
        [
            lambda: random.choice(list(ACTIVATIONS.values()))(),
            lambda: random.choice(list(ACTIVATIONS.values()))(),
            lambda: Apply(lambda t: (1.5 - t) / 3),
            lambda: Apply(torch.add, per_channel),
            lambda: Apply(torch.mul, per_channel),
            lambda: Apply(torch.mul, ()),
            lambda: Apply(torch.sub, shape),
            lambda: Apply(torch.maximum, shape[2:]),
            lambda: Apply(torch.minimum, per_channel),
            lambda: Apply(lambda t: t * t.sigmoid() + t),
            lambda: Apply(lambda t: t.clamp(-2, 0.7)),
            lambda: Apply(lambda t, b: torch.add(t, b, alpha=2), per_channel),
        ]
    )()


def over_channels(random, shape):
    return random.choice(
        [
            nn.Softmax(1),
            nn.LogSoftmax(1),
            Apply(lambda t: t.logsumexp(1, keepdim=True)),
            Apply(lambda t: t.sum(1, keepdim=True)),
            Apply(lambda t: t - t.mean(1, keepdim=True)),
            Apply(lambda t: t.min(1, keepdim=True).values),
            Apply(lambda t: t.amax(1, keepdim=True)),
            Apply(lambda t: t * torch.rsqrt(t.square().mean(1, keepdim=True) + 1e-2)),
            Apply(lambda t: functional.normalize(t, dim=1)),
        ]
    )


def over_space(random, shape):
    window, axis = [random.randint(1, min(3, n)) for n in shape[2:]], random.randrange(2, len(shape))
    return random.choice(
        [
            of_rank(nn, "MaxPool", shape)(window),
            of_rank(nn, "MaxPool", shape)(window),
            of_rank(nn, "AvgPool", shape)(window),
            of_rank(nn, "AvgPool", shape)(window),
            of_rank(nn, "MaxPool", shape)(3, 2, 1),
            of_rank(nn, "AdaptiveAvgPool", shape)(1),
            of_rank(nn, "AdaptiveMaxPool", shape)(1),
            of_rank(nn, "AdaptiveAvgPool", shape)([max(1, n // 2) for n in shape[2:]]),
            Apply(lambda t: t.mean(axis, keepdim=True)),
            Apply(lambda t: t.sum(axis, keepdim=True)),
            Apply(lambda t: t.min(axis, keepdim=True).values),
            Apply(lambda t: t.amax((-2, -1), keepdim=True)),
            Apply(lambda t: t.flatten(2).softmax(2).view(t.shape)),
            Apply(lambda t: t.cumsum(axis)),
            nn.LogSoftmax(axis),
        ]
    )


def norm(random, shape):
    channels = shape[1]
    return random.choice(
        [
            nn.GroupNorm(random.choice([n for n in (1, 2, 3, channels) if channels % n == 0]), channels),
            of_rank(nn, "InstanceNorm", shape)(channels, affine=True, track_running_stats=random.random() < 0.5),
            of_rank(nn, "BatchNorm", shape)(channels),
            of_rank(nn, "BatchNorm", shape)(channels).eval(),
            nn.LayerNorm(shape[random.randrange(1, len(shape)) :]),
        ]
    )


def random_chain(random):
    """A model and its input. A stage that would make the result constant or ill-conditioned is left out."""
    inputs, outputs = random.choice([1, 3, 8]), random.choice([2, 6, 8, 12])
    if random.random() < 0.4:
        kind, size, arguments = "ConvTranspose", (3, 4, 6), (random.randint(1, 2), 1)
    else:
        kind, size, arguments = "Conv", (7, 9, 11), (random.choice([1, 1, 2]), random.randint(0, 1))
    input = torch.randn(2, inputs, *size[-random_rank(random) :])
    model = nn.Sequential(first := of_rank(nn, kind, input.shape)(inputs, outputs, 3, *arguments))
    with torch.no_grad():
        value = first(input)
        for _ in range(random.randint(2, 5)):
            kinds = [pointwise, pointwise, over_space] + [over_channels] * (value.shape[1] > 1)
            stage = random.choice(kinds + [norm] * (min(value.shape[2:]) > 2))(random, tuple(value.shape))
            if (result := stage(value.clone())).std(0).mean() > 1e-3 * result.abs().mean():
                model, value = model.append(stage), result
    return model, input
