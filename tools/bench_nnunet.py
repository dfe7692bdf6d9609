"""Times nnU-Net's own training step and sliding-window prediction, stock against `voxfuse nnunet`.

python tools/bench_nnunet.py [--json figures.json] [--tiny]

The step is `nnUNetTrainer.train_step`, with its loss, clipping and optimizer, on batches of 2x1x128^3 that wait in
pinned memory. The prediction is `nnUNetPredictor.predict_sliding_window_return_logits` of a 256^3 volume, with
mirroring. Its weights come from the stock training, since the labels of an untrained network are mostly ties.

No file of images is read, so SimpleITK, blosc2 and cc3d, which have compiled code, need not be installed.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

import voxfuse

UNUSED_PACKAGES = ("SimpleITK", "blosc2", "cc3d")
ABSENT = [name for name in UNUSED_PACKAGES if not importlib.util.find_spec(name)]
sys.modules.update({name: mock.MagicMock() for name in ABSENT})

from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor  # noqa: E402
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer  # noqa: E402

from voxfuse.integrations.nnunet import optimize_predictor, optimize_trainer  # noqa: E402

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DATASET, CONFIGURATION, CLASSES = "Dataset001_Blobs", "3d_fullres", 3
DESCRIPTION = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "rim": 1, "core": 2}, "file_ending": ".nii.gz"}


@dataclass(frozen=True)
class Sizes:
    patch: int
    volume: int
    channels: tuple[int, ...]
    steps: int
    predictions: int


FULL = Sizes(patch=128, volume=256, channels=(32, 64, 128, 256, 320, 320), steps=200, predictions=3)
TINY = Sizes(patch=8, volume=10, channels=(4, 8, 8), steps=6, predictions=1)


def plans(sizes):
    """At full size, this is the default network for isotropic patches of 128^3."""
    stages = len(sizes.channels)
    network = {
        "n_stages": stages,
        "features_per_stage": list(sizes.channels),
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[3] * 3] * stages,
        "strides": [[1] * 3] + [[2] * 3] * (stages - 1),
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": network,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    configuration = {"data_identifier": "data", "batch_size": 2, "patch_size": [sizes.patch] * 3, "batch_dice": False}
    return {
        "dataset_name": DATASET,
        "plans_name": "nnUNetPlans",
        "continue_training": False,
        "configurations": {CONFIGURATION: configuration | {"architecture": architecture}},
    }


def blobs(samples, size, seed):
    """Returns noisy images and their labels, which are the levels of a smooth random field."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(samples, 1, *[max(2, size // 32)] * 3, generator=generator)
    field = torch.nn.functional.interpolate(coarse, size=size, mode="trilinear")
    labels = torch.bucketize(field, torch.tensor([0.2, 0.7]))
    return labels - 0.5 + 0.3 * torch.randn(labels.shape, generator=generator), labels.short()


def batch(sizes, seed):
    """Returns what nnU-Net's loader yields: the images, and the labels at the size of each of the network's outputs."""
    images, labels = blobs(2, sizes.patch, seed)
    strides = [2**level for level in range(len(sizes.channels) - 1)]
    tensors = [images, *(labels[..., ::stride, ::stride, ::stride].contiguous() for stride in strides)]
    images, *targets = (tensor.pin_memory() if DEVICE.type == "cuda" else tensor for tensor in tensors)
    return {"data": images, "target": targets}


def timed(function, *arguments):
    """Returns the function's result and its seconds, up to the end of its work on the GPU."""
    start, result = time.perf_counter(), function(*arguments)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def figures_of(seconds):
    """The first call compiles, so the median is of the later half."""
    return {"milliseconds": 1e3 * statistics.median(seconds[len(seconds) // 2 :]), "first_call_seconds": seconds[0]}


def train(sizes, batches, is_ours):
    torch.compiler.reset()
    torch.manual_seed(0)
    trainer = nnUNetTrainer(plans(sizes), CONFIGURATION, 0, DESCRIPTION, DEVICE)
    if is_ours:
        optimize_trainer(trainer)
    trainer.initialize()
    trainer.on_train_epoch_start()
    steps = [timed(trainer.train_step, batches[step % len(batches)]) for step in range(sizes.steps)]
    losses = {"first_loss": steps[0][0]["loss"].item(), "last_loss": steps[-1][0]["loss"].item()}
    return trainer, figures_of([seconds for _, seconds in steps]) | losses


def predict(sizes, trainer, weights, volume, variant):
    torch.compiler.reset()
    plan = trainer.plans_manager, trainer.configuration_manager
    network = trainer.build_network_architecture(*plan, 1, CLASSES, enable_deep_supervision=False)
    network.load_state_dict(weights)
    predictor = nnUNetPredictor(device=DEVICE, allow_tqdm=False)
    with mock.patch.dict(os.environ, nnUNet_compile=str(variant == "torch.compile")):
        predictor.manual_initialization(network, *plan, [weights], DESCRIPTION, "nnUNetTrainer", (0, 1, 2))
    if variant == "voxfuse":
        optimize_predictor(predictor)
    seconds = []
    for _ in range(1 + sizes.predictions):
        logits, elapsed = timed(predictor.predict_sliding_window_return_logits, volume)
        seconds.append(elapsed)
    return logits.argmax(0).cpu(), figures_of(seconds)


def measure(sizes):
    """Yields the task, the variant and its figures. Stock nnU-Net comes first in each task."""
    batches = [batch(sizes, seed) for seed in range(4)]
    trainer, figures = train(sizes, batches, is_ours=False)
    yield "training step", "stock", figures
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in trainer.network.state_dict().items()}
    yield "training step", "voxfuse", train(sizes, batches, is_ours=True)[1]

    volume, expected = blobs(1, sizes.volume, seed=9)[0][0], None
    for variant in ("stock", "voxfuse", *["torch.compile"] * (DEVICE.type == "cuda")):
        labels, figures = predict(sizes, trainer, weights, volume, variant)
        expected = labels if expected is None else expected
        shares = [round(voxels / labels.numel(), 3) for voxels in labels.flatten().bincount().tolist()]
        agreement = {"equal_labels": (labels == expected).double().mean().item(), "shares_of_classes": shares}
        yield "prediction", variant, figures | agreement


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="write the figures to this file, after each measurement")
    parser.add_argument("--tiny", action="store_true", help="use sizes that the emulator can run, to test this script")
    options = parser.parse_args()
    if DEVICE.type == "cpu" and not options.tiny:
        parser.error("there is no GPU, and the emulator can run only --tiny")
    # nnU-Net's commands set these two, and each variant keeps its default for compilation.
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    os.environ.pop("nnUNet_compile", None)

    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "the emulator, where times mean nothing"
    results = {"machine": f"{machine}, PyTorch {torch.__version__}", "absent_packages": ABSENT}
    with (
        tempfile.TemporaryDirectory() as folder,
        voxfuse.emulate() if DEVICE.type == "cpu" else contextlib.nullcontext(),
    ):
        os.environ.update(nnUNet_preprocessed=folder, nnUNet_results=folder)
        # The trainer tells the format of its data from the endings of the files, and opens none here.
        Path(folder, DATASET, "data").mkdir(parents=True)
        Path(folder, DATASET, "data", "case.npz").touch()
        for task, variant, figures in measure(TINY if options.tiny else FULL):
            variants = results.setdefault(task, {})
            variants[variant] = figures
            figures["speedup"] = variants["stock"]["milliseconds"] / figures["milliseconds"]
            print(f"{task}, {variant}: {figures}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
