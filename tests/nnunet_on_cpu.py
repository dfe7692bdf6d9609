"""Makes nnU-Net's commands short enough for the emulator, and lets them take the paths that they take on GPUs.

As a script it is the `voxfuse` command with these changes. The processes that `-num_gpus` spawns import the script
again, so they get the changes too.
"""

import multiprocessing
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from nnunetv2.run import run_training
from nnunetv2.training.logging.nnunet_logger import MetaLogger
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as trainers

import voxfuse
from voxfuse.cli import app

Trainer = trainers.nnUNetTrainer


@contextmanager
def shortened(epochs=1, compiled=True):
    """An epoch has one step. nnU-Net never compiles on a CPU, so `compiled` replaces its decision."""
    initialize, forking = Trainer.initialize, multiprocessing.get_context("fork")

    def initialize_short(trainer):
        trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = epochs, 1, 1
        initialize(trainer)

    with (
        patch.multiple(Trainer, initialize=initialize_short, _do_i_compile=lambda _: compiled),
        patch.object(MetaLogger, "plot_progress_png"),
        # Inductor would need many seconds for the loss, and a spawned helper process several to import PyTorch.
        patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")),
        patch.object(multiprocessing, "get_context", lambda _=None: forking),
        patch.object(torch, "set_num_threads"),
    ):
        yield


def start_gloo(rank, size):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=size)


def in_small_buckets(network, device_ids):
    """A network of real size fills several buckets, and Dynamo cuts its graph between them."""
    return torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.005)


@contextmanager
def processes_on_cpus():
    """nnU-Net allows several processes on GPUs only, with NCCL. Each process records what it ran, in its log folder."""
    validate = Trainer.perform_actual_validation

    def validate_and_record(trainer, *arguments):
        validate(trainer, *arguments)
        results = (seen.fused, seen.eager, seen.pytorch), trainer.network.module.state_dict()
        torch.save(results, Path(trainer.output_folder, f"rank_{trainer.local_rank}.pt"))

    with (
        patch.object(run_training, "setup_ddp", start_gloo),
        patch.object(torch.cuda, "set_device"),
        patch.object(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1024),
        patch.object(trainers, "DDP", in_small_buckets),
        patch.object(Trainer, "device", property(lambda _: torch.device("cpu"), lambda *_: None), create=True),
        patch.object(Trainer, "perform_actual_validation", validate_and_record),
        voxfuse.watch() as seen,
    ):
        yield


if __name__ == "__main__":
    app()
elif __name__ == "__mp_main__":
    changes = ExitStack()
    for change in (shortened(epochs=2), processes_on_cpus(), voxfuse.emulate()):
        changes.enter_context(change)
