"""A layout says where the elements of a five-dimensional tensor lie, without holding the tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import gcd, prod

from voxfuse.ir.dtypes import ELEMENT_BYTES
from voxfuse.ir.region import CHANNELS_LAST, DEFAULT_ORDER, NO_PROLOGUE, Order, Prologue, Triple, triple

CHANNEL, DEPTH, ROW, COLUMN = 1, 2, 3, 4
VECTOR_BYTES = 16
_LONGEST_AXIS = 2**30  # Kernels hold coordinates in 32 bits, halo included.


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    return tuple(prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def _piece_shapes(prologue: Prologue, sources: Sequence["Layout"]) -> list[list[int]]:
    return [
        [n * factor for n, factor in zip(sources[index].shape, (1, 1, *piece.upsampling), strict=True)]
        for index, piece in zip(prologue.tensor_indices, prologue.pieces, strict=True)
    ]


@dataclass(frozen=True)
class Layout:
    """Strides count elements. The address of the first element is a multiple of `alignment` bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    alignment: int = VECTOR_BYTES
    # These two describe an input that a prologue computes and that is never written out. The strides above then only
    # say how the loads of its pieces behave.
    prologue: Prologue = NO_PROLOGUE
    sources: tuple["Layout", ...] = ()

    @staticmethod
    def strided(shape: Sequence[int], strides: Sequence[int], dtype: str, address: int = 0) -> "Layout":
        """Returns a tensor's layout. An axis of size 1 gets stride 0, so that it broadcasts."""
        if max(shape) > _LONGEST_AXIS:
            raise ValueError(f"voxfuse takes at most {_LONGEST_AXIS} elements along an axis, but got {list(shape)}")
        significant = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return Layout(tuple(shape), significant, dtype, gcd(address, VECTOR_BYTES))

    @staticmethod
    def dense(shape: Sequence[int], order: Order, dtype: str) -> "Layout":
        return Layout.strided(shape, dense_strides(shape, order), dtype)

    @staticmethod
    def joined(prologue: Prologue, sources: Sequence["Layout"]) -> "Layout":
        """Returns the layout of the input that a prologue makes of its tensors, before the padding."""
        if prologue == NO_PROLOGUE:
            return sources[0]
        pieces, shapes = [sources[index] for index in prologue.volume_indices], _piece_shapes(prologue, sources)
        shape = shapes[0].copy()
        shape[prologue.axis] = sum(each[prologue.axis] for each in shapes)
        order = CHANNELS_LAST if all(piece.strides[CHANNEL] == 1 for piece in pieces) else DEFAULT_ORDER
        alignment = gcd(*(piece.vector_length(CHANNEL) * piece.element_bytes for piece in pieces))
        dense = Layout.dense(shape, order, pieces[0].dtype)
        return replace(dense, alignment=alignment, prologue=prologue, sources=tuple(sources))

    @property
    def tensors(self) -> tuple["Layout", ...]:
        """The layouts of the tensors that really lie in memory, which for a joined input are its sources."""
        return self.sources or (self,)

    @property
    def piece_ends(self) -> list[int]:
        """The index at which each piece of the prologue ends, along the joined axis."""
        return list(accumulate(shape[self.prologue.axis] for shape in _piece_shapes(self.prologue, self.tensors)))

    @property
    def is_dense(self) -> bool:
        return all(layout.span == prod(layout.shape) for layout in self.tensors)

    @property
    def skips_channels(self) -> bool:
        """Whether other channels lie between the positions, as in one piece of the gradient of a `cat`."""
        return any(each.strides[CHANNEL] == 1 and each.strides[COLUMN] > each.shape[CHANNEL] for each in self.tensors)

    @property
    def size(self) -> Triple:
        return triple(self.shape[2:])

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @cached_property
    def span(self) -> int:
        """The number of elements from the first one to the last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @cached_property
    def bytes(self) -> int:
        """The bytes that reading every element once moves."""
        return sum(min(layout.span, prod(layout.shape)) * layout.element_bytes for layout in self.tensors)

    @property
    def varies_in_space(self) -> bool:
        return any(self.strides[2:])

    def vector_length(self, axis: int) -> int:
        """Returns how many elements along `axis` one aligned access can move, if it starts at a multiple of that."""
        if self.strides[axis] != 1:
            return 1
        others = self.strides[:axis] + self.strides[axis + 1 :]
        return gcd(self.alignment // self.element_bytes, self.shape[axis], *others)
