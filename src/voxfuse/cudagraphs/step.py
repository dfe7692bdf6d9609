"""Records and replays a forward pass and its backward pass, which share their memory.

What the forward pass saves for autograd is lent out of that memory. Until autograd drops it, nothing replays over it.
"""

import weakref
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from voxfuse.cudagraphs.memory import Block, PrivateMemory, borrowed
from voxfuse.cudagraphs.recording import Call, Recording

_ALIGNMENT = 32  # cuDNN chooses its kernels by alignments up to this many bytes, and no other library goes further.


def moving_inputs(inputs: Sequence[Any], staying: Container[int]) -> list[int]:
    """Returns the positions of the tensors that a replay copies in, and that may therefore have any address.

    A misaligned tensor is not among them, because its copy would be aligned and so would get other kernels.
    """
    tensors = ((index, each) for index, each in enumerate(inputs) if isinstance(each, Tensor))
    return [index for index, each in tensors if index not in staying and not each.data_ptr() % _ALIGNMENT]


def places_of(inputs: Sequence[Any], moving: Sequence[int]) -> Hashable:
    """Returns the addresses and the numbers that a recording of this call has built in."""
    places = [each.data_ptr() if isinstance(each, Tensor) else each for each in inputs]
    for index in moving:
        places[index] = None
    return tuple(places)


def _address_of_storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass(eq=False)
class Lease:
    """Holds the blocks of the saved tensors for as long as autograd needs them.

    Only one saved tensor's storage refers to the lease. That is enough, since autograd drops them all together.
    """

    step: "RecordedStep"
    claimed: dict[Block, Tensor]


def lease_among(inputs: Sequence[Any]) -> Lease | None:
    storages = (each.untyped_storage() for each in inputs if type(each) is Tensor)
    return next(filter(None, (getattr(storage, "voxfuse_lease", None) for storage in storages)), None)


class RecordedStep:
    """The recording of a forward pass, and in training also that of its backward pass."""

    def __init__(self, device: int, moving: Sequence[int]) -> None:
        self.replays, self._memory = 0, PrivateMemory(device)
        self._forward = Recording(self._memory, moving)
        self._backward: Recording | None = None
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()

    @property
    def is_lent(self) -> bool:
        return bool(self._leases)

    @cached_property
    def _blocks_lent(self) -> set[Block]:
        return self._memory.blocks_under(self._forward.lent)

    @cached_property
    def _blocks_of_gradients(self) -> set[Block]:
        return self._memory.blocks_under(self._backward.copied if self._backward else [])

    def _forward_outputs(self, inputs: list[Any], lent: Sequence[Tensor], lease: Lease) -> list[Any]:
        if lent:
            lent[0].untyped_storage().voxfuse_lease = lease  # type: ignore[attr-defined]
            self._leases.add(lease)
        outputs = self._forward.outputs(inputs, lent)
        inputs.clear()
        return outputs

    def record_forward(self, call: Call, inputs: list[Any], visible: int | None) -> list[Any]:
        """Records and runs the forward pass.

        This time the saved tensors own their memory, so that the recording of the backward pass can free and reuse it.
        """
        memory = self._forward.record(call, inputs, visible, frees_inputs=False)
        staying = (each for index, each in enumerate(inputs) if index not in self._forward.moving)
        self._lent_storages = set(map(_address_of_storage, self._forward.lent))
        self._staying_storages = {_address_of_storage(each) for each in staying if isinstance(each, Tensor)}
        return self._forward_outputs(inputs, memory[len(self._forward.copied) :], Lease(self, {}))

    def replay_forward(self, inputs: list[Any]) -> list[Any] | None:
        """Replays the forward pass, or returns None if this recording can never be used again.

        That is so if its memory was released. It is also so if the backward pass was not recorded, since that pass
        would need memory of its own on top of ours.
        """
        lent = self._forward.lent
        if (lent and not self._backward) or not self._memory.is_intact():
            return None
        if (claimed := self._memory.claim(self._memory.blocks)) is None:
            return None
        self.replays += 1
        self._forward.replay(inputs)
        lease = Lease(self, {block: claimed[block] for block in self._blocks_lent})
        return self._forward_outputs(inputs, [*map(borrowed, lent[:1]), *lent[1:]], lease)

    def can_record_backward(self) -> bool:
        return not self.replays and self._memory.is_intact()

    def record_backward(self, call: Call, inputs: list[Any], mutated: Sequence[int], context: Hashable) -> list[Any]:
        lasting = self._lent_storages | self._staying_storages
        staying = {
            n for n, each in enumerate(inputs) if isinstance(each, Tensor) and _address_of_storage(each) in lasting
        }
        recording = Recording(self._memory, moving_inputs(inputs, staying.union(mutated)))
        self._backward_key = call, context, places_of(inputs, recording.moving)
        memory = recording.record(call, inputs, None, frees_inputs=True)
        outputs, self._backward = recording.outputs([], []), recording
        del memory  # It had to be held until the gradients were copied out of it.
        return outputs

    def replay_backward(self, call: Call, inputs: list[Any], context: Hashable, lease: Lease) -> list[Any] | None:
        """Replays the backward pass, or returns None if the recording does not suit this call.

        The layouts of the inputs need no check, because the forward pass has fixed them.
        """
        if not self._backward or self._backward_key != (call, context, places_of(inputs, self._backward.moving)):
            return None
        if (claimed := self._memory.claim(self._memory.blocks - self._blocks_lent)) is None:
            return None
        self._backward.replay(inputs)
        inputs.clear()
        # Only the gradients' blocks stay claimed, so that their copies do not raise the peak of allocated memory.
        claimed |= lease.claimed
        lease.claimed = {block: claimed[block] for block in self._blocks_of_gradients}
        claimed.clear()
        return self._backward.outputs([], [])

    def run_backward(self, call: Call, inputs: list[Any]) -> list[Any]:
        """Runs the backward pass launch by launch.

        Inductor may write a gradient over a saved tensor. Such a gradient is copied, or a replay would overwrite it.
        """
        outputs = [
            each.clone() if isinstance(each, Tensor) and _address_of_storage(each) in self._lent_storages else each
            for each in call(list(inputs))
        ]
        self._memory.mark_in_use()
        inputs.clear()
        return outputs
