"""Random whole models, drawn from everything that fuses and everything that ends a region."""

from dataclasses import dataclass
from functools import partial

import chains
import torch
from chains import of_rank
from torch import nn
from torch.nn import functional

import voxfuse


class Network(nn.Module):
    """Each layer takes some of the earlier values. Value 0 is the input."""

    def __init__(self):
        super().__init__()
        self.layers, self.sources, self.results = nn.ModuleList(), [], []

    def forward(self, x):
        values = [x]
        for layer, sources in zip(self.layers, self.sources):  # noqa: B905
            values.append(layer(*[values[index] for index in sources]))
        return [values[index] for index in self.results]

    def extra_repr(self):
        return f"sources={self.sources}, results={self.results}"


class Named(nn.Module):
    def __init__(self, name, function):
        super().__init__()
        self.name, self.function = name, function

    def forward(self, *values):
        return self.function(*values)

    def extra_repr(self):
        return self.name


def one_of(random, functions):
    name = random.choice(list(functions))
    return Named(name, functions[name])


def value_at(mask, values, axes):
    """Unlike the mask, this barely changes when rounding moves an extreme. It is NaN if the mask finds none."""
    return (values * mask).sum(axes, keepdim=True) / mask.sum(axes, keepdim=True)


def extremes(random, shape):
    volume, max_pool = tuple(range(2, len(shape))), of_rank(functional, "max_pool", shape)
    axes = random.choice([volume, volume, (1,), (2,), volume[-2:], (1, *volume)])
    functions = {
        "amax": lambda t: t.amax(axes, keepdim=True),
        "amin": lambda t: t.amin(axes, keepdim=True),
        "equal to its maximum": lambda t: value_at(t == t.amax(axes, keepdim=True), t, axes),
        "at most its minimum": lambda t: value_at(t <= t.amin(axes, keepdim=True), t, axes),
        "largest in size": lambda t: value_at(t.abs() >= t.abs().amax(axes, keepdim=True), t.abs(), axes),
        "local peaks": lambda t: t + value_at(t == max_pool(t, 3, 1, 1), t * 0, volume),
        "below its maximum": lambda t: t + 0 * (t.amax(axes, keepdim=True) - t).detach().sqrt(),
        "over its range": lambda t: (t - t.amin(axes, keepdim=True)) / (1 + t.abs().amax(axes, keepdim=True)),
        "taken at argmax": lambda t: t.gather(1, t.argmax(1, keepdim=True)),
        "infinity norm": lambda t: torch.linalg.vector_norm(t, torch.inf, axes, keepdim=True),
        "where clamped": lambda t: torch.where(t.clamp(max=0.5) == t, t, 0.25 + t * t),
    }
    layer = one_of(random, functions)
    layer.name += f" over {axes}"
    return layer


def movement(random, shape):
    mode = random.choice(["constant", "constant", "replicate", "reflect", "circular"])
    amounts = [random.choice([0, 1, 1, 2, -(mode == "constant")]) for _ in 2 * shape[2:]]
    factors = tuple(random.choice([1, 2, 2, 1.5]) for _ in shape[2:])
    linear = ("linear", "bilinear", "trilinear")[len(shape) - 3]
    return random.choice(
        [
            Named(f"{mode} padding by {amounts}", partial(functional.pad, pad=amounts, mode=mode)),
            Named(f"{mode} padding by {amounts}", partial(functional.pad, pad=amounts, mode=mode)),
            nn.Upsample(scale_factor=factors, mode=random.choice(["nearest", "nearest-exact"])),
            nn.Upsample(scale_factor=factors, mode=linear, align_corners=random.random() < 0.3),
            one_of(
                random,
                {
                    "flip": lambda t: t.flip(-2),
                    "crop": lambda t: t[:, :, 1:][..., :-1],
                    "transpose": lambda t: t.transpose(min(2, t.dim() - 2), -1),
                    "first channels": lambda t: t[:, : max(1, shape[1] // 2)],
                    "plus a whole constant": lambda t: t + torch.full((), 2.7, dtype=torch.int64, device=t.device),
                },
            ),
        ]
    )


def join(random):
    functions = {
        "cat of channels": lambda a, b: torch.cat([a, b], 1),
        "cat of planes": lambda a, b: torch.cat([a, b], 2),
        "add": torch.add,
        "gate": lambda a, b: a * b.sigmoid(),
        "maximum": torch.maximum,
        "where greater": lambda a, b: torch.where(a > b, a, b),
    }
    return one_of(random, functions)


def convolution(random, shape):
    library, inputs = random.choice([nn, nn, nn, voxfuse.nn]), shape[1]
    groups = random.choice([1, 1, 1, 1, inputs])
    outputs = groups if groups > 1 else random.choice([1, 3, 8, 8, 16, inputs])
    common = {"groups": groups, "bias": random.random() < 0.8}
    if random.random() < 0.2:
        kernel, stride = random.choice([(2, 2), (3, 1), (3, 2)])
        padding = random.randint(0, kernel - 2)
        return of_rank(library, "ConvTranspose", shape)(inputs, outputs, kernel, stride, padding, **common)
    kernel = random.choice([1, 2, 3, 3, (1, 3, 3)[: len(shape) - 2], (3, 1, 1)[: len(shape) - 2]])
    stride = random.choice([1, 1, 1, 2])
    padding = random.choice(["same", "same", 0, 1] if stride == 1 else [0, 1])
    mode = random.choice(["zeros", "zeros", "zeros", "replicate", "reflect", "circular"])
    return of_rank(library, "Conv", shape)(inputs, outputs, kernel, stride, padding, padding_mode=mode, **common)


def last_layer(random, shape):
    volume, average = tuple(range(2, len(shape))), of_rank(functional, "adaptive_avg_pool", shape)
    functions = {
        "mean": lambda t: t.mean(volume, keepdim=True),
        "global pool": lambda t: average(t, 1),
        "variance": lambda t: t.var(volume, correction=0, keepdim=True),
        "clone": torch.clone,
        "view": lambda t: t.unsqueeze(1),
        "slice": lambda t: t[:, :1],
    }
    return one_of(random, functions)


def is_well_conditioned(value):
    """A constant, such as the mean of a norm, is all rounding."""
    varies = value.numel() < 4 or value.std(0).mean() > 1e-2 * value.abs().mean() > 1e-4
    return 0 < value.numel() < 40_000 and value.isfinite().all() and varies and value.abs().max() < 100


@torch.no_grad()
def random_network(random, input):
    network, values = Network(), [input]

    def add(layer, *sources):
        try:
            result = layer(*(values[index].clone() for index in sources))
        except (RuntimeError, ValueError):
            return False
        if fits := is_well_conditioned(result):
            network.layers.append(layer), network.sources.append(sources), values.append(result)
        return fits

    for _ in range(random.choice([1, 1, 2, 2, 3])):
        any(add(convolution(random, values[-1].shape), len(values) - 1) for _ in range(20))
        for _ in range(random.randint(1, 4)):
            last, shape = len(values) - 1, tuple(values[-1].shape)
            if random.random() < 0.2:
                any(add(join(random), last, other) for other in random.sample(range(last), last))
                continue
            kinds = [chains.pointwise, chains.pointwise, chains.over_space, extremes, extremes, movement]
            kinds += [chains.over_channels] * (shape[1] > 1) + [chains.norm] * 3 * (min(shape[2:]) > 2)
            add(random.choice(kinds)(random, shape), last)
    network.results.append(len(values) - 1)
    for _ in range(random.choice([0, 0, 1, 2, 3])):
        source = random.choice([network.results[0], random.randrange(1, len(values))])
        is_extended = values[source].dim() == input.dim() and add(last_layer(random, input.shape), source)
        network.results.append(len(values) - 1 if is_extended else source)
    return network


@dataclass
class Case:
    network: Network
    shapes: list
    is_channels_last: bool
    trains: bool
    autocast: torch.dtype | None
    allows_tf32: bool
    strict: bool


def random_case(random):
    torch.manual_seed(random.randrange(2**31))
    rank = chains.random_rank(random)
    size = random.randint(4, 6), random.randint(5, 8), random.randint(6, 11) * (4 - rank)
    shape = (2, random.choice([1, 2, 3, 8, 8, 16]), *size[-rank:])
    network, shapes = random_network(random, torch.randn(shape)), [shape]
    if random.random() < 0.3:
        network.eval()
    other = (3, shape[1], *(n + random.choice([0, 2, 3]) for n in shape[2:]))
    if random.random() < 0.3 and takes(network, other):
        shapes.append(other)
    is_channels_last = random.random() < 0.3
    autocast = random.choice([None, None, None, torch.float16, torch.bfloat16])
    return Case(
        network, shapes, is_channels_last, random.random() < 0.6, autocast, random.random() < 0.2, random.random() < 0.7
    )


@torch.no_grad()
def takes(network, shape):
    try:
        return all(map(is_well_conditioned, network(torch.randn(shape))))
    except (RuntimeError, ValueError):
        return False
