"""Runs nnU-Net's own commands with their network optimised.

A trainer subclass would put its name into the results folder and the checkpoints, and nobody could open those without
it. So this wraps a few of nnU-Net's functions while the command runs, and leaves every class as it is.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run import run_training
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from voxfuse._compat.wrappers import uncompiled
from voxfuse.api import optimize
from voxfuse.ops.watching import watch

# A spawned process imports this module afresh, so there too this is nnU-Net's function and not our wrapper.
_stock_ddp_worker = run_training.run_ddp


def _optimised(network: nn.Module, compile: bool) -> nn.Module:
    """Puts `optimize` in the place of `torch.compile`. That one waits for the first call, so no work is lost."""
    if isinstance(network, DistributedDataParallel):
        network.module = _optimised(network.module, compile)
        return network
    return optimize(uncompiled(network), compile=compile)


def _compile_loss(loss: nn.Module) -> None:
    """nnU-Net compiles only the Dice term. The rest is a hundred small launches, for which the GPU would now wait."""
    if isinstance(loss, DeepSupervisionWrapper):
        # Dynamo takes NumPy's numbers for data, and would break the graph where they are compared with zero.
        loss.weight_factors = tuple(map(float, loss.weight_factors))
    loss.compile()


def _report_first_call(owner: Any, method: str, title: str, show: Callable[[str], None]) -> None:
    """Shows where the convolutions ran in the next call of the method, so that the user sees whether they gain."""
    stock = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        setattr(owner, method, stock)
        with watch() as seen:
            result = stock(*args, **kwargs)
        show(f"voxfuse, in {title}: {seen}")
        return result

    setattr(owner, method, watched)


def optimize_trainer(trainer: Any) -> Any:
    """Makes a trainer optimise its network as soon as it has one, and returns the trainer."""
    initialize = trainer.initialize

    def optimize_network() -> None:
        # nnU-Net's own decision also steers its loss. Under DDP the loss leaves out an output only if the network is
        # compiled, since DDP needs a gradient for every parameter and only a compiled graph then gives one.
        trainer.network = _optimised(trainer.network, compile=trainer._do_i_compile())
        if trainer._do_i_compile() and isinstance(trainer.loss, nn.Module):
            _compile_loss(trainer.loss)

    def initialize_and_optimize(*args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs)
        optimize_network()

    if trainer.was_initialized:
        optimize_network()
    trainer.initialize = initialize_and_optimize
    _report_first_call(trainer, "train_step", "the first training step", trainer.print_to_log_file)
    return trainer


def _share_graph_with_mirrors(predictor: Any) -> None:
    """Copies each window into an inference tensor, as its mirror images are. Dynamo compiles once for each kind."""
    predict_window = predictor._internal_maybe_mirror_and_predict

    @torch.inference_mode()
    def predict_copy(window: Tensor) -> Any:
        return predict_window(window.clone())

    predictor._internal_maybe_mirror_and_predict = predict_copy


def optimize_predictor(predictor: Any) -> None:
    """Optimises the network of a predictor that has one. Each fold's weights are later loaded into that network."""
    default = str(predictor.device.type == "cuda")
    compile = os.environ.get("nnUNet_compile", default).lower() in ("true", "t", "1")  # noqa: SIM112
    predictor.network = _optimised(predictor.network, compile)
    _share_graph_with_mirrors(predictor)
    _report_first_call(predictor, "predict_sliding_window_return_logits", "the first image", print)


def _keep_trainers_network(predictor: Any) -> None:
    """The final validation gets the trainer's optimised network, and may have put `torch.compile` around it."""
    predictor.network = uncompiled(predictor.network)
    _share_graph_with_mirrors(predictor)
    _report_first_call(predictor, "predict_sliding_window_return_logits", "the first validation image", print)


def _after_predictor_method(method: str, action: Callable[[Any], None]) -> AbstractContextManager[Any]:
    stock = getattr(nnUNetPredictor, method)

    def followed_by_action(predictor: Any, *args: Any, **kwargs: Any) -> None:
        stock(predictor, *args, **kwargs)
        action(predictor)

    return mock.patch.object(nnUNetPredictor, method, followed_by_action)


@contextmanager
def _optimised_training() -> Iterator[None]:
    make_trainer = run_training.get_trainer_from_args

    def make_optimised_trainer(*args: Any, **kwargs: Any) -> Any:
        return optimize_trainer(make_trainer(*args, **kwargs))

    with (
        mock.patch.multiple(run_training, get_trainer_from_args=make_optimised_trainer, run_ddp=_ddp_worker),
        _after_predictor_method("manual_initialization", _keep_trainers_network),
    ):
        yield


def _ddp_worker(*args: Any) -> None:
    """With `-num_gpus`, nnU-Net spawns a process for each GPU. It starts here, since it inherits no wrapper."""
    with _optimised_training():
        _stock_ddp_worker(*args)


def _command_line(command: str, arguments: Sequence[str]) -> AbstractContextManager[Any]:
    """nnU-Net's entry points take their arguments from `sys.argv` only."""
    return mock.patch.object(sys, "argv", [f"voxfuse nnunet {command}", *arguments])


def train(arguments: Sequence[str]) -> None:
    """Does what `nnUNetv2_train` does with these arguments."""
    with _command_line("train", arguments), _optimised_training():
        run_training.run_training_entry()


def predict(arguments: Sequence[str]) -> None:
    """Does what `nnUNetv2_predict` does with these arguments."""
    with (
        _command_line("predict", arguments),
        _after_predictor_method("initialize_from_trained_model_folder", optimize_predictor),
    ):
        predict_from_raw_data.predict_entry_point()
