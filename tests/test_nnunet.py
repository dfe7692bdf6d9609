"""`voxfuse nnunet` against the real nnU-Net, on a generated data set, from planning to predicted files."""

import json
import os
import re
import sys
from unittest.mock import ANY, patch

import numpy as np
import pytest
import torch
from support import graphs_traced, run_python
from typer.testing import CliRunner

import voxfuse
from voxfuse.cli import app

# nnU-Net reads these as it is imported.
os.environ.update(nnUNet_n_proc_DA="0", nnUNet_def_n_proc="1")
pytest.importorskip("nnunetv2")

import nibabel
import nnunet_on_cpu
from nnunet_on_cpu import Trainer, shortened
from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor
from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import plan_and_preprocess_entry
from nnunetv2.inference.predict_from_raw_data import predict_entry_point
from nnunetv2.run.run_training import run_training_entry

Fingerprint = fingerprint_extractor.DatasetFingerprintExtractor
DATASET, SIZE = "Dataset001_Boxes", (8, 8, 8)
# A prediction runs three stages down, two up with a transposed convolution each, and one head.
CONVOLUTIONS = 8


def stock(entry_point, *arguments):
    with patch.object(sys, "argv", ["nnUNetv2", *map(str, arguments)]):
        entry_point()


def ours(*arguments):
    """Returns what the command printed, and where its convolutions ran."""
    with voxfuse.emulate(), voxfuse.watch() as seen:
        result = CliRunner().invoke(app, ["nnunet", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output, seen


def write_case(image_path, label_path, seed):
    random, labels = np.random.default_rng(seed), np.zeros(SIZE, np.uint8)
    labels[tuple(slice(start, start + 4) for start in random.integers(0, 5, 3))] = 1
    image = (3 + 2 * labels + random.normal(0, 0.3, SIZE)).astype(np.float32)
    for path, volume in ((image_path, image), (label_path, labels)):
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), path)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    root = tmp_path_factory.mktemp("nnunet")
    raw = root / "raw" / DATASET
    for case in range(5):
        write_case(raw / f"imagesTr/box{case}_0000.nii.gz", raw / f"labelsTr/box{case}.nii.gz", case)
    write_case(root / "images/new_0000.nii.gz", root / "labels/new.nii.gz", 5)
    description = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "box": 1}, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": 5}))
    with patch.dict(os.environ, nnUNet_raw=str(root / "raw"), nnUNet_preprocessed=str(root / "preprocessed")):
        # The fingerprint would draw a hundred million intensities.
        few = property(lambda _: 1000, lambda *_: None)
        with shortened(), patch.object(Fingerprint, "num_foreground_voxels_for_intensitystats", few, create=True):
            stock(plan_and_preprocess_entry, "-d", 1, "-c", "2d", "3d_fullres", "-npfp", 1, "-np", 1, 1)
        # The planned networks are 32 and 64 channels wide, which would take the emulator minutes.
        plans = json.loads((path := root / "preprocessed" / DATASET / "nnUNetPlans.json").read_text())
        for configuration in plans["configurations"].values():
            narrow = {"features_per_stage": [4, 8], "n_conv_per_stage": [1, 1], "n_conv_per_stage_decoder": [1]}
            configuration["architecture"]["arch_kwargs"].update(narrow)
            configuration["batch_size"] = 2
            add_stage(configuration["architecture"]["arch_kwargs"])
        path.write_text(json.dumps(plans))
        yield root


def add_stage(architecture):
    """With three stages the network has two outputs, and the loss leaves out the coarser, as in real plans."""
    for name, values in architecture.items():
        if name in ("features_per_stage", "kernel_sizes", "strides") or name.startswith("n_conv"):
            values.append(values[-1])
    architecture["n_stages"] += 1


@pytest.fixture
def results(planned, tmp_path, monkeypatch, full_float32):
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    # With this, nnU-Net also puts torch.compile around the network of each predictor.
    monkeypatch.setenv("nnUNet_compile", "true")
    return lambda configuration: tmp_path / "results" / DATASET / f"nnUNetTrainer__nnUNetPlans__{configuration}"


def checkpoint(fold):
    return torch.load(fold / "checkpoint_final.pth", weights_only=False)


def assert_predictions_agree(planned, folder, configuration, *options):
    """Predicts through voxfuse and with stock nnU-Net. Returns where voxfuse ran the convolutions."""
    arguments = ["-i", planned / "images", "-d", 1, "-c", configuration, "-device", "cpu", "--save_probabilities"]
    arguments += ["-npp", 1, "-nps", 1, *options]
    with shortened():
        output, seen = ours("predict", *arguments, "-o", folder / "ours")
        with patch.dict(os.environ, nnUNet_compile="false"), voxfuse.watch() as stock_seen:
            stock(predict_entry_point, *arguments, "-o", folder / "stock")
    assert "voxfuse, in the first image" in output
    assert (stock_seen.fused, stock_seen.eager, stock_seen.pytorch) == (0, 0, 0)
    found, expected = (np.load(folder / name / "new.npz")["probabilities"] for name in ("ours", "stock"))
    assert expected.std(axis=(1, 2, 3)).min() > 0.01
    np.testing.assert_allclose(found, expected, atol=2e-3)  # nnU-Net adds up its windows in float16.
    assert nibabel.load(folder / "ours/new.nii.gz").shape == SIZE
    return seen


def test_training_and_prediction_in_3d(planned, results, tmp_path):
    trainers, finish = [], Trainer.on_train_end
    with shortened(), patch.object(Trainer, "on_train_end", lambda self: (trainers.append(self), finish(self))):
        output, seen = ours("train", 1, "3d_fullres", 0, "-device", "cpu")
    assert seen.fused
    assert (seen.eager, seen.pytorch) == (0, 0)
    # With mirroring, the network runs eight times on the one validation image.
    assert re.search(f"in the first validation image: .*: {8 * CONVOLUTIONS} fused", output)
    assert trainers[0].loss._compiled_call_impl

    with shortened(compiled=False), patch.dict(os.environ, nnUNet_compile="false"):
        stock(run_training_entry, 1, "3d_fullres", 1, "-device", "cpu")
    first, second = (results("3d_fullres") / f"fold_{fold}" for fold in (0, 1))
    assert "voxfuse, in the first training step" in next(first.glob("training_log*")).read_text()
    assert (first / "validation/summary.json").exists()
    assert b"voxfuse" not in (first / "checkpoint_final.pth").read_bytes()
    assert checkpoint(first)["trainer_name"] == "nnUNetTrainer"
    assert checkpoint(first)["network_weights"].keys() == checkpoint(second)["network_weights"].keys()

    # One fold is ours and one is stock, so each side opens a checkpoint of the other.
    graphs = graphs_traced()
    seen = assert_predictions_agree(planned, tmp_path, "3d_fullres", "-f", 0, 1)
    assert graphs_traced() == graphs + 1
    assert (seen.fused, seen.eager, seen.pytorch) == (2 * 8 * CONVOLUTIONS, 0, 0)


def test_resuming_gives_the_weights_that_stock_gives(results, monkeypatch):
    """This runs the eager tier, which `nnUNet_compile=false` asks for."""
    monkeypatch.setenv("nnUNet_compile", "false")
    arguments, fold = (1, "3d_fullres", 0, "-device", "cpu"), results("3d_fullres") / "fold_0"
    with shortened(compiled=False):
        stock(run_training_entry, *arguments)
    start, saved = checkpoint(fold)["network_weights"], (fold / "checkpoint_final.pth").read_bytes()

    def resumed(run):
        (fold / "checkpoint_final.pth").write_bytes(saved)
        np.random.seed(0)
        torch.manual_seed(0)
        with shortened(epochs=2, compiled=False):
            result = run(*arguments, "--c")
        assert checkpoint(fold)["current_epoch"] == 2
        return result, torch.cat(
            [(x - start[name]).flatten() for name, x in checkpoint(fold)["network_weights"].items()]
        )

    (_, seen), step = resumed(lambda *arguments: ours("train", *arguments))
    _, expected = resumed(lambda *arguments: stock(run_training_entry, *arguments))
    assert seen.eager
    assert (seen.fused, seen.pytorch) == (0, 0)
    assert (step - expected).norm() < 1e-3 * expected.norm()


def test_training_and_prediction_in_2d(planned, results, tmp_path):
    with shortened(), patch("voxfuse.integrations.nnunet.optimize", wraps=voxfuse.optimize) as optimize:
        _, seen = ours("train", 1, "2d", 0, "-device", "cpu")
    assert seen.fused
    assert (seen.eager, seen.pytorch) == (0, 0)
    optimize.assert_called_once_with(ANY, compile=True)
    assert (results("2d") / "fold_0/validation/summary.json").exists()
    seen = assert_predictions_agree(planned, tmp_path, "2d", "-f", 0, "--disable_tta")
    assert seen.fused
    assert (seen.eager, seen.pytorch) == (0, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its processes stand in for GPUs")
def test_every_process_of_num_gpus_is_optimised(results):
    process = run_python(nnunet_on_cpu.__file__, "nnunet", "train", 1, "3d_fullres", 0, "-num_gpus", 2)
    assert process.returncode == 0, process.stderr
    fold = results("3d_fullres") / "fold_0"
    for rank in range(2):
        (fused, eager, pytorch), weights = torch.load(fold / f"rank_{rank}.pt")
        assert fused
        assert (eager, pytorch) == (0, 0)
        torch.testing.assert_close(weights, checkpoint(fold)["network_weights"], rtol=0, atol=0)


@pytest.mark.parametrize(("command", "option"), [("train", "-num_gpus"), ("predict", "--disable_tta")])
def test_help_is_nnunets_own(command, option):
    assert option in ours(command, "--help")[0]
