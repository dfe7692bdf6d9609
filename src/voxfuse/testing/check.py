"""Judges a ModelNew file, ours or anyone's, against the model that it stands for."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from voxfuse._compat.eager import tree_map_only
from voxfuse.config import allows_tf32
from voxfuse.testing import timing
from voxfuse.testing.accuracy import (
    Accuracy,
    gradients,
    randomise,
    relative_error,
    tensors_in,
    tolerance,
    varied,
    widened,
    without_dropout,
    without_overflow,
)
from voxfuse.testing.emulated_export import Tf32Rounding, dtype_of
from voxfuse.testing.inputs import cast_to, moved_to
from voxfuse.testing.model_file import ModelFile, UsageError

_TRIALS = 3
TITLES = ("parameters", "shapes", "values", "inputs left unchanged", "gradients")


@dataclass(frozen=True)
class Finding:
    """The result of one check. `passed` is None if the check could not be made, and `detail` then says why."""

    title: str
    passed: bool | None
    detail: str = ""
    error: UsageError | None = None  # It is set if the check failed because a file raised an exception.

    def __str__(self) -> str:
        if self.passed is None:
            return f"{'':7}{self.title}: not checked{', ' * bool(self.detail)}{self.detail}"
        return f"{'ok' if self.passed else 'FAILED':7}{self.title}{': ' * bool(self.detail)}{self.detail}"


def _described(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{list(tensor.shape)} {tensor.dtype}" for tensor in tensors) or "no tensor"


def _copied(inputs: list[Any], requires_grad: bool = False) -> list[Any]:
    def clone(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(requires_grad and tensor.is_floating_point())

    return tree_map_only(Tensor, clone, inputs)  # type: ignore[no-any-return]


class Check:
    """The checks of one candidate. If it was exported for fp16 or bf16, both models and the inputs are cast to that.

    For the emulator, `inputs` may be replaced to draw a smaller batch, and `rounds_to_tf32` makes Model round its
    operands as it would on a GPU.
    """

    def __init__(self, reference: ModelFile, candidate: ModelFile, device: torch.device) -> None:
        self._reference, self._candidate, self._device = reference, candidate, device
        self.inputs, self.rounds_to_tf32 = reference.inputs, False
        candidate.defined("ModelNew")
        arguments, self._dtype = reference.init_inputs(), dtype_of(candidate)
        torch.manual_seed(0)
        self._model = reference.model("Model", arguments).to(device, self._dtype)
        torch.manual_seed(0)
        self._new = candidate.model("ModelNew", arguments).to(device, self._dtype)

    def _fresh_inputs(self) -> list[Any]:
        """Returns new inputs, and gives both models the same new parameters."""
        self._new.load_state_dict(randomise(self._model).state_dict())
        without_dropout(self._new)
        return cast_to(self._dtype, varied(moved_to(self._device, self.inputs())))

    def _blamed(self, model: nn.Module) -> AbstractContextManager[None]:
        return (self._candidate if model is self._new else self._reference).blamed()

    def _outputs(self, model: nn.Module, inputs: list[Any]) -> list[Tensor]:
        with self._blamed(model), torch.no_grad():
            return tensors_in(model(*inputs))

    def _gradients(self, model: nn.Module, inputs: list[Any], loss_scale: float) -> list[Tensor]:
        leaves = _copied(inputs, requires_grad=True)
        with self._blamed(model), torch.enable_grad():
            # The model gets copies, since it may change an input in place and autograd forbids that on a leaf.
            outputs = tensors_in(model(*tree_map_only(Tensor, torch.clone, leaves)))
            by_name = dict(model.named_parameters())
            parameters = [by_name[name] for name, _ in self._model.named_parameters()]
            return gradients([*tensors_in(leaves), *parameters], outputs, loss_scale)

    @staticmethod
    def _accuracy(found: list[Tensor], theirs: list[Tensor], exact: list[Tensor]) -> Accuracy:
        allowed = tolerance(theirs[0].dtype)
        # Each tensor is also judged alone, or a large one would hide the rest. That leaves out any that PyTorch itself
        # gets wrong, such as the gradient of a bias before a norm, which is nothing but rounding errors.
        each = [
            Accuracy(relative_error([ours], [wanted]), relative_error([pytorch], [wanted]), allowed)
            for ours, pytorch, wanted in zip(found, theirs, exact, strict=False)
        ]
        together = Accuracy(relative_error(found, exact), relative_error(theirs, exact), allowed)
        return Accuracy.worst([together, *(accuracy for accuracy in each if accuracy.pytorch < 0.1)])

    def _forward(self) -> Iterator[Finding]:
        accuracies, is_unchanged = [], True
        for trial in range(_TRIALS):
            inputs = self._fresh_inputs()
            given, changed_by_model, twin = _copied(inputs), _copied(inputs), copy.deepcopy(self._model)
            found = self._outputs(self._new, given)
            with Tf32Rounding() if self.rounds_to_tf32 and allows_tf32() else nullcontext():
                theirs = self._outputs(twin, changed_by_model)
            if _described(found) != _described(theirs):
                yield Finding("shapes", False, f"{_described(found)}, where Model gives {_described(theirs)}")
                return
            if trial == 0:
                yield Finding("shapes", True, _described(found))
            accuracies.append(self._accuracy(found, theirs, self._outputs(*widened(self._model, _copied(inputs)))))
            is_unchanged &= all(map(torch.equal, tensors_in(given), tensors_in(changed_by_model)))
        worst = Accuracy.worst(accuracies)
        note = "" if any(tensor.any() for tensor in theirs) else "; Model's output is all zeros, so this shows little"
        yield Finding("values", worst.passed, f"{worst} over {_TRIALS} trials{note}")
        yield Finding("inputs left unchanged", is_unchanged)

    def _backward(self) -> Iterator[Finding]:
        inputs = self._fresh_inputs()
        theirs, loss_scale = without_overflow(lambda scale: self._gradients(copy.deepcopy(self._model), inputs, scale))
        found = self._gradients(self._new, inputs, loss_scale)
        accuracy = self._accuracy(found, theirs, self._gradients(*widened(self._model, inputs), loss_scale))
        yield Finding("gradients", accuracy.passed, str(accuracy))

    def parameters(self) -> Finding:
        ours, theirs = ({(k, v.shape) for k, v in m.state_dict().items()} for m in (self._new, self._model))
        if differing := sorted({name for name, _ in ours ^ theirs}):
            return Finding("parameters", False, f"names or shapes differ: {', '.join(differing)}")
        states = self._new.state_dict(), self._model.state_dict()
        if differing := [name for name, tensor in states[1].items() if not torch.equal(states[0][name], tensor)]:
            return Finding("parameters", False, f"the same seed gives other values: {', '.join(differing)}")
        return Finding("parameters", True)

    def results(self) -> Iterator[Finding]:
        """Makes the checks that run the models. They need both models to have the same parameters."""
        for title, part in (("values", self._forward), ("gradients", self._backward)):
            try:
                yield from part()
            except UsageError as error:
                yield Finding(title, False, str(error), error)

    def findings(self) -> Iterator[Finding]:
        yield (parameters := self.parameters())
        if parameters.passed:
            yield from self.results()

    @torch.no_grad()
    def timed(self) -> str:
        inputs = cast_to(self._dtype, moved_to(self._device, self._reference.inputs()))
        with self._reference.blamed():
            eager = timing.cost_of(partial(self._model.train(), *inputs)).milliseconds
        with self._candidate.blamed():
            ours = timing.cost_of(partial(self._new.train(), *inputs)).milliseconds
        return f"{ours:.3g} ms against eager's {eager:.3g} ms: {eager / ours:.2f}x"
