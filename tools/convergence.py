"""Trains a small U-Net on generated shapes, with and without voxfuse, and writes both Dice curves.

python tools/convergence.py [--json convergence.json] [--plot convergence.png] [--tiny]

Both runs start from the same weights, see the same batches, and use float16 autocast. Every batch is newly generated,
so its Dice is one on unseen data. Plain PyTorch scores both trained networks, so voxfuse does not judge its own work.
"""

import argparse
import contextlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import voxfuse

CLASSES = 3  # These are the background, a ball and a box.
NOISE = 1.5  # A shape differs from the background by 1, so no threshold on single voxels finds it.
TEST_BATCHES = 8


@dataclass(frozen=True)
class Sizes:
    batch: int
    side: int
    channels: int
    steps: int
    steps_in_a_point: int  # Each point of a curve is the mean Dice of this many steps.


FULL = Sizes(batch=4, side=32, channels=16, steps=300, steps_in_a_point=5)
TINY = Sizes(batch=1, side=8, channels=4, steps=6, steps_in_a_point=2)


def block(inputs, outputs, stride=1):
    convolution = nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = nn.ModuleList([block(1, width), block(width, 2 * width, 2), block(2 * width, 4 * width, 2)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in (2 * width, width))
        self.join = nn.ModuleList(block(2 * n, n) for n in (2 * width, width))
        self.head = nn.Conv3d(width, CLASSES, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            x = down(x)
            skips.append(x)
        skips.pop()
        for index, up in enumerate(self.up):
            x = self.join[index](torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def batches(sizes, count, seed, device):
    """Yields noisy images and their labels. Each image has a dark box, and a bright ball that may cover part of it."""
    generator = torch.Generator(device).manual_seed(seed)
    axis = torch.linspace(0, 1, sizes.side, device=device)
    positions = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"))

    def uniform(low, high, values):
        return low + (high - low) * torch.rand(sizes.batch, values, 1, 1, 1, generator=generator, device=device)

    for _ in range(count):
        in_ball = (positions - uniform(0.2, 0.8, 3)).norm(dim=1, keepdim=True) < uniform(0.15, 0.3, 1)
        in_box = ((positions - uniform(0.2, 0.8, 3)).abs() < uniform(0.12, 0.3, 3)).all(1, keepdim=True) & ~in_ball
        noise = NOISE * torch.randn(in_ball.shape, generator=generator, device=device)
        yield in_ball.float() - in_box.float() + noise, (in_ball + 2 * in_box).squeeze(1)


def one_hot(labels):
    return functional.one_hot(labels, CLASSES).movedim(-1, 1).float()


def dice(probabilities, labels):
    """Returns the mean Dice of the ball and the box, each over the whole batch."""
    found, wanted, axes = probabilities[:, 1:], one_hot(labels)[:, 1:], (0, 2, 3, 4)
    return (2 * (found * wanted).sum(axes) / (found + wanted).sum(axes).clamp_min(1)).mean()


def logits_of(network, images):
    with torch.autocast(images.device.type, torch.float16):
        return network(images).float()


def train(network, sizes, device):
    """Returns the Dice of each step's batch."""
    optimizer, scaler = torch.optim.AdamW(network.parameters(), 3e-3), torch.amp.GradScaler(device.type, 2.0**10)
    schedule, scores = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, sizes.steps), []
    for images, labels in batches(sizes, sizes.steps, 1, device):
        logits = logits_of(network, images)
        loss = functional.cross_entropy(logits, labels) - dice(logits.softmax(1), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        scores.append(dice(one_hot(logits.argmax(1)), labels))
    return torch.stack(scores)


@torch.no_grad()
def final_dice(network, sizes, device):
    unseen = batches(sizes, TEST_BATCHES, 2, device)
    scores = [dice(one_hot(logits_of(network, images).argmax(1)), labels) for images, labels in unseen]
    return torch.stack(scores).mean().item()


def run(sizes, device, uses_voxfuse):
    torch.manual_seed(0)
    network, start = UNet(sizes.channels).to(device), time.perf_counter()
    emulation = voxfuse.emulate() if device.type == "cpu" else contextlib.nullcontext()
    # Without strict(), the planner could leave such small layers to cuDNN, and the curve would show nothing.
    with voxfuse.strict(), emulation, voxfuse.watch() as seen:
        scores = train(voxfuse.optimize(network) if uses_voxfuse else network, sizes, device)
    return {
        "dice": scores.view(-1, sizes.steps_in_a_point).mean(1).tolist(),
        "final_dice": final_dice(voxfuse.restore(network), sizes, device),
        "seconds_with_compilation": time.perf_counter() - start,
        "calls": {"fused": seen.fused, "eager": seen.eager, "pytorch": seen.pytorch},
    }


def compare(sizes, device):
    return {
        "machine": torch.cuda.get_device_name(device) if device.type == "cuda" else "the emulator",
        "torch": torch.__version__,
        "sizes": asdict(sizes),
        "steps": list(range(sizes.steps_in_a_point, sizes.steps + 1, sizes.steps_in_a_point)),
        "runs": {name: run(sizes, device, name == "voxfuse") for name in ("PyTorch", "voxfuse")},
    }


def plot(figures, path):
    from matplotlib.figure import Figure  # The test runs this file's training without needing a chart.

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    # The curves should coincide, so the first is drawn wide enough to show beneath the second.
    styles = {"PyTorch": {"color": "0.7", "linewidth": 4}, "voxfuse": {"color": "tab:blue", "linewidth": 1.5}}
    for name, result in figures["runs"].items():
        label = f"{name}: final Dice {result['final_dice']:.3f}"
        axes.plot(figures["steps"], result["dice"], label=label, **styles[name])
    title = f"A 3D U-Net under float16 autocast, on {figures['machine']}"
    axes.set(title=title, xlabel="training step", ylabel="Dice on unseen volumes", xlim=(0, None), ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, default="convergence.json", help="the file for the curves")
    parser.add_argument("--plot", type=Path, default="convergence.png", help="the file for the chart")
    parser.add_argument("--tiny", action="store_true", help="a few steps at a size that the emulator can run")
    arguments, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not arguments.tiny:
        parser.error("there is no GPU, and the emulator is too slow for the full size. Pass --tiny.")
    for path in (arguments.json, arguments.plot):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")
    figures = compare(TINY if arguments.tiny else FULL, device)
    arguments.json.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
    plot(figures, arguments.plot)
    for name, result in figures["runs"].items():
        print(f"{name}: final Dice {result['final_dice']:.4f}, after {result['seconds_with_compilation']:.1f} s")


if __name__ == "__main__":
    main()
