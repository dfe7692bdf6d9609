"""Builds the outputs of a call again on other memory. Outputs that were aliases of each other stay aliases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage, dtype

from voxfuse._compat.eager import reinterpret_tensor


def _by_storage(values: Sequence[Any]) -> dict[UntypedStorage, int]:
    return {each.untyped_storage(): index for index, each in enumerate(values) if isinstance(each, Tensor)}


def own_memory(outputs: Sequence[Any], others: Sequence[Any]) -> list[Tensor]:
    """Returns a flat tensor over each storage that belongs to one of the outputs and to none of the others."""
    taken, storages = _by_storage(others), _by_storage(outputs)
    return [outputs[index].new_empty(0).set_(storage) for storage, index in storages.items() if storage not in taken]


@dataclass(frozen=True)
class _View:
    """The place of a tensor within another, which is given by its position in a list of bases."""

    base: int
    offset: int  # It counts from the first element of the base.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: dtype

    def built(self, bases: Sequence[Tensor]) -> Any:
        base = bases[self.base]
        if base.dtype != self.dtype:
            start = base.storage_offset() * base.itemsize // self.dtype.itemsize
            base = base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, (0,), (1,))
        return reinterpret_tensor(base, self.shape, self.strides, self.offset)


class Outputs:
    """Remembers where each output lies within the `bases`, without keeping any of them alive.

    A tensor that was returned twice is rebuilt as one tensor, since autograd detects a write to a saved tensor by that
    tensor's version.
    """

    def __init__(self, outputs: Sequence[Any], bases: Sequence[Any]) -> None:
        base_in, known = _by_storage(bases), {id(each) for each in bases}

        def view(output: Tensor) -> _View:
            base = base_in[output.untyped_storage()]
            offset = output.storage_offset() - bases[base].storage_offset() * bases[base].itemsize // output.itemsize
            return _View(base, int(offset), tuple(output.shape), output.stride(), output.dtype)

        new = {id(each): each for each in outputs if id(each) not in known}.values()
        places = {id(each): place for place, each in enumerate([*bases, *new])}
        self._new = [view(each) if isinstance(each, Tensor) else each for each in new]
        self._places = [places[id(each)] for each in outputs]

    def rebuilt(self, bases: Sequence[Any]) -> list[Any]:
        values = [*bases, *(each.built(bases) if type(each) is _View else each for each in self._new)]
        return [values[place] for place in self._places]
