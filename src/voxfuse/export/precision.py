"""Chooses between TF32 and float32 accuracy. KernelBench's check passes only the one that cuDNN happens to use."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from voxfuse.export.writer import Export, export_text
from voxfuse.ir.problem import RegionProblem
from voxfuse.testing import timing
from voxfuse.testing.accuracy import tensors_in, without_dropout
from voxfuse.testing.inputs import moved_to
from voxfuse.testing.model_file import ModelFile

_AGREEMENT = 1e-4
# Up to this many input channels in a group, cuDNN tends to compute in float32 and not on the tensor cores.
_THIN = 8


def guess_export(file: ModelFile) -> tuple[Export, str]:
    """Returns the export whose precision cuDNN is likely to use, and the reason for the choice."""
    export = export_text(file, "tf32")
    problems = [decision.problem for decision in export.decisions if isinstance(decision.problem, RegionProblem)]
    # The other convolutions have float32 accuracy at either precision, so they have no say.
    rounded = [problem.region.convolution for problem in problems if problem.tf32_parts == 1]
    if not rounded:
        return export_text(file, "fp32"), "fp32, which each of these convolutions has at either precision"
    if all(convolution.group_inputs > _THIN for convolution in rounded):
        return export, f"tf32, which cuDNN tends to use above {_THIN} input channels"
    return export_text(file, "fp32"), f"fp32, which cuDNN tends to use up to {_THIN} input channels"


@torch.no_grad()
def measured_export(file: ModelFile, device: torch.device) -> tuple[Export, str]:
    """Runs both exports. Returns the faster one that agrees with the eager model, or else the closer one, and why."""
    model, inputs = without_dropout(file.model().to(device)), moved_to(device, file.inputs())
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with file.blamed():
        expected, trials = tensors_in(model(*inputs)), []
    for precision in ("tf32", "fp32"):
        export = export_text(file, precision)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{precision}.py"
            path.write_text(export.text, encoding="utf-8")
            exported = ModelFile(path, file.siblings.folders)
        ours = without_dropout(exported.model("ModelNew").to(device))
        ours.load_state_dict(state)
        with exported.blamed():
            pairs = zip(tensors_in(ours(*inputs)), expected, strict=True)
            milliseconds = timing.cost_of(partial(ours, *inputs)).milliseconds
        gap = max(((a - b).abs() / (1 + b.abs())).nan_to_num(torch.inf).max().item() for a, b in pairs)
        trials.append((max(gap, _AGREEMENT), milliseconds, precision, export))
    gap, milliseconds, precision, export = min(trials)
    if gap > _AGREEMENT:
        return export, f"{precision}, the closer to eager at {gap:.1e}, though neither is within {_AGREEMENT:g}"
    return export, f"{precision}, the fastest within {_AGREEMENT:g} of eager, at {milliseconds:.3g} ms"
