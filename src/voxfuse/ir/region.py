"""A region is what one kernel computes, as plain frozen data: a prologue, a convolution and an epilogue."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, starmap
from math import prod
from typing import Any, NamedTuple

Triple = tuple[int, int, int]
Order = tuple[int, ...]  # An order lists the axes N, C, D, H and W from outermost to innermost in memory.

DEFAULT_ORDER: Order = (0, 1, 2, 3, 4)
CHANNELS_LAST: Order = (0, 2, 3, 4, 1)
WHOLE_DEPTH: Triple = (0, 1, 1)
MOST_PIECES = 4  # Each piece of a prologue has its own copy of the loading code.


def triple(values: Sequence[int]) -> Triple:
    depth, rows, columns = tuple(values) * 3 if len(values) == 1 else values
    return depth, rows, columns


def lifted(values: Sequence[int], rank: int, fill: int) -> Triple:
    """Returns three values for the `rank` axes of a 1D, 2D or 3D operator. One value stands for all of its own axes."""
    return triple([fill] * (3 - rank) + list(values) * (rank if len(values) == 1 else 1))


@dataclass(frozen=True)
class Convolution:
    """The geometry of a convolution, which holds for any size.

    `padding` lies before each axis. What lies after it follows from the output size, which each call gives. A 1D or 2D
    convolution is a 3D one whose first axes have length 1. Its `rank` says how the user called it, and steers nothing.
    """

    in_channels: int
    out_channels: int
    groups: int
    kernel: Triple
    stride: Triple
    padding: Triple
    dilation: Triple
    transposed: bool
    rank: int = field(default=3, compare=False, repr=False)
    hidden: "HiddenLayer | None" = None  # If set, the kernel computes this convolution's input from a narrower one.

    @staticmethod
    def of_weight(
        shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        groups: int,
    ) -> "Convolution":
        first, second, *kernel = (int(size) for size in shape)
        channels = (first, second * groups) if transposed else (second * groups, first)
        rank = len(kernel)
        axes = lifted(kernel, rank, 1), lifted(stride, rank, 1), lifted(padding, rank, 0), lifted(dilation, rank, 1)
        return Convolution(*channels, groups, *axes, transposed, rank)

    @property
    def arguments(self) -> tuple[Triple, Triple, Triple, bool, int]:
        """The arguments that `of_weight` takes after a five-dimensional shape."""
        return self.stride, self.padding, self.dilation, self.transposed, self.groups

    @property
    def own_arguments(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool, int]:
        """The same arguments, for tensors of the rank that the user called it with."""
        rank = self.rank
        return self.stride[-rank:], self.padding[-rank:], self.dilation[-rank:], self.transposed, self.groups

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if layer := self.hidden:
            columns = first_columns(layer.expansions)[-1] + (0 if layer.products else self.out_channels)
            return (layer.width, columns, 1, 1, 1)
        if self.transposed:
            return (self.in_channels, self.group_outputs, *self.kernel)
        return (self.out_channels, self.group_inputs, *self.kernel)

    def adjoint(self) -> "Convolution":
        """Returns the convolution that computes this one's input gradient (dgrad), with the same weights."""
        return replace(
            self, in_channels=self.out_channels, out_channels=self.in_channels, transposed=not self.transposed
        )

    def output_size(self, size: Sequence[int]) -> Triple:
        """Returns PyTorch's output size, before any `output_padding`."""
        axes = zip(size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        if self.transposed:
            return triple([(n - 1) * s - 2 * p + (k - 1) * d + 1 for n, k, s, p, d in axes])
        return triple([(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in axes])

    def output_padding(self, input_size: Sequence[int], output_size: Sequence[int]) -> Triple | None:
        """Returns the `output_padding` with which PyTorch gives this output size, or None if there is none."""
        extra = triple(
            [wanted - given for wanted, given in zip(output_size, self.output_size(input_size), strict=True)]
        )
        limits = [max(pair) if self.transposed else 1 for pair in zip(self.stride, self.dilation, strict=True)]
        return extra if all(0 <= n < limit for n, limit in zip(extra, limits, strict=True)) else None

    def flops(self, samples: int, input_size: Sequence[int], output_size: Sequence[int]) -> int:
        return 2 * samples * prod(input_size if self.transposed else output_size) * prod(self.weight_shape)

    def __str__(self) -> str:
        defaults = {"kernel": 0, "stride": 1, "padding": 0, "dilation": 1}
        parts = [f"Conv{'Transpose' * self.transposed}{self.rank}d {self.in_channels} -> {self.out_channels}"]
        for name, default in defaults.items():
            if set(values := getattr(self, name)[-self.rank :]) != {default}:
                parts.append(f"{name} {'x'.join(map(str, values))}")
        return ", ".join(parts + [f"{self.groups} groups"] * (self.groups > 1))


@dataclass(frozen=True, eq=False)
class Expr:
    """An expression is one value of a prologue or an epilogue, at every position. `inputs` index earlier ones.

    The operation is a row of kernels/common/operations.cuh, or one of:
    - "input" in a prologue and "convolution" in an epilogue, which is always the first expression;
    - "operand", the next tensor that the caller passes;
    - "constant";
    - "channels" or "row", a `reduction` over the channels or over the positions of a row.
    """

    operation: str
    inputs: tuple[int, ...] = ()
    constant: float = 0.0
    reduction: str = ""

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        """Plans are memoised by equality, so constants compare as text: -0.0 differs from 0.0, and NaN equals NaN."""
        return self.operation, self.inputs, repr(float(self.constant)), self.reduction

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


class Span(NamedTuple):
    """Some adjacent channels of a kernel's input. A channel of ones may follow them, which stands for a bias."""

    first: int
    channels: int
    has_ones: bool


def first_columns(spans: Sequence[Span]) -> list[int]:
    """Returns where each span starts in a matrix that has a column for each of their channels, and where it ends."""
    return list(accumulate((span.channels + span.has_ones for span in spans), initial=0))


@dataclass(frozen=True)
class HiddenLayer:
    """A hidden layer lies between pointwise convolutions, and is never written to memory.

    Each expansion multiplies a span of the input to `width` channels. The expressions take the first one's sums as
    their "input", and the others' as operands. The one result is then projected to the output channels. With
    `products`, each result is instead multiplied with its span over all positions, which gives a weight gradient.

    The kernel's weight is one matrix with a row for each hidden channel. The expansions' columns come first, and then
    one for each output channel of a projection. The products make another such matrix.
    """

    width: int
    expansions: tuple[Span, ...]
    exprs: tuple[Expr, ...]
    results: tuple[int, ...]
    products: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Piece:
    """A piece of a prologue is a tensor that is upsampled by repetition and put through pointwise expressions.

    The convolution reads the last expression. Its operands are constant over a volume, unless the piece is `paired`.
    Then the first is its *partner*, a tensor of the piece's own shape and dtype, as the gradient of a norm needs.
    """

    upsampling: Triple = (1, 1, 1)
    exprs: tuple[Expr, ...] = (Expr("input"),)
    operands: tuple[str, ...] = ()  # These are the operands' dtypes.
    paired: bool = False

    @property
    def has_exprs(self) -> bool:
        return len(self.exprs) > 1


@dataclass(frozen=True)
class Prologue:
    """A prologue joins pieces along the channels or the depth, and pads the result.

    Its tensors are the first piece's own, then that piece's operands, and so on for the next piece. Each edge says what
    the convolution's padding holds along an axis: "Zeros", "Replicate" or "Reflect".
    """

    pieces: tuple[Piece, ...] = (Piece(),)
    axis: int = 1
    edges: tuple[str, ...] = ("Zeros",) * 3

    @property
    def tensor_indices(self) -> list[int]:
        """The index of each piece's own tensor among the prologue's tensors."""
        return [0, *accumulate(1 + len(piece.operands) for piece in self.pieces[:-1])]

    @property
    def volume_indices(self) -> list[int]:
        """The indices of the tensors that are loaded into tiles, which are the pieces' own and their partners."""
        pieces = zip(self.tensor_indices, self.pieces, strict=True)
        return [index + side for index, piece in pieces for side in range(1 + piece.paired)]

    @cached_property
    def sides(self) -> int:
        """A tile has a second side for the partners, if there are any."""
        return 1 + any(piece.paired for piece in self.pieces)

    @cached_property
    def has_exprs(self) -> bool:
        return any(piece.has_exprs for piece in self.pieces)


NO_PROLOGUE = Prologue()


@dataclass(frozen=True)
class Output:
    """An output is made from one expression, which is stored whole, pooled over a `window` or reduced by volume.

    Reductions are "Sum", "Mean", "Max" and "Min". Volumes also have "Moments", whose result holds the mean and
    the biased variance along its depth axis, and "Softmax", which holds the maximum and the sum of exp(x - maximum)
    there. "Products" are those of a hidden layer, and have one result for the batch.

    A pool's results go through the expressions `after`, whose operands are constant over a volume. Those are among the
    region's operands, from the number `first_operand` on. With a `statistic`, which is one of the first four
    reductions, the results are then reduced by volume in place of being stored.
    """

    expr: int
    channels: int
    dtype: str
    order: Order = DEFAULT_ORDER
    reduction: str = ""
    window: Triple | None = None
    ragged: bool = False  # If set, the windows that a plane's edge cuts short are kept.
    after: tuple[Expr, ...] = (Expr("input"),)
    first_operand: int = 0
    statistic: str = ""

    @property
    def is_store(self) -> bool:
        return not self.reduction

    @property
    def is_statistic(self) -> bool:
        return bool(self.statistic or (self.reduction and self.window is None))

    @property
    def reduces_channels(self) -> bool:
        return any(expr.operation == "channels" for expr in self.after)

    @property
    def operand_numbers(self) -> range:
        return range(self.first_operand, self.first_operand + sum(expr.operation == "operand" for expr in self.after))

    def shape(self, samples: int, size: Sequence[int]) -> tuple[int, ...]:
        if self.is_statistic:
            size = (2 if self.reduction in ("Moments", "Softmax") else 1, 1, 1)
        elif self.window:
            lengths = zip(size, self.window, strict=True)
            size = [(n + (window - 1) * self.ragged) // window if window else 1 for n, window in lengths]
        return (1 if self.reduction == "Products" else samples, self.channels, *size)


@dataclass(frozen=True)
class Region:
    convolution: Convolution
    exprs: tuple[Expr, ...]
    outputs: tuple[Output, ...]
    prologue: Prologue = NO_PROLOGUE

    @staticmethod
    def plain(convolution: Convolution, dtype: str, order: Order, has_bias: bool = False) -> "Region":
        """Returns the region of a lone convolution, which at most adds a bias."""
        exprs = (Expr("convolution"), *[Expr("operand"), Expr("Add", (0, 1))] * has_bias)
        return Region(convolution, exprs, (Output(len(exprs) - 1, convolution.out_channels, dtype, order),))

    @property
    def reduces_channels(self) -> bool:
        return any(expr.operation == "channels" for expr in self.exprs)

    @property
    def needs_all_channels(self) -> bool:
        """Whether it reduces over the channels anywhere, before a pool or after one."""
        return self.reduces_channels or any(output.reduces_channels for output in self.outputs)

    @property
    def reduces_rows(self) -> bool:
        return any(expr.operation == "row" for expr in self.exprs)

    @property
    def reduces_channels_or_rows(self) -> bool:
        return self.reduces_channels or self.reduces_rows

    @property
    def windows(self) -> list[Triple]:
        return [output.window for output in self.outputs if output.window]

    def used_size(self, size: Sequence[int]) -> Triple:
        """Returns the size of the convolution's output without the edge that no pooling window reaches."""
        windows = [output.window if output.window and not output.ragged else (1, 1, 1) for output in self.outputs]
        windows += [(*windows[0][:2], 1)] * self.reduces_rows
        return triple([max(n - n % (window[axis] or 1) for window in windows) for axis, n in enumerate(size)])


def as_text(data: Region | Prologue) -> str:
    """Returns a text for a graph to hold, so that a cached graph needs nothing from the process that compiled it."""
    return json.dumps(astuple(data), separators=(",", ":"))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _exprs(exprs: Any) -> tuple[Expr, ...]:
    return tuple(Expr(*expr) for expr in exprs)


def _prologue(pieces: Any, axis: int, edges: tuple[str, ...]) -> Prologue:
    return Prologue(tuple(Piece(factors, _exprs(exprs), *rest) for factors, exprs, *rest in pieces), axis, edges)


def _output(*fields: Any) -> Output:
    output = Output(*fields)
    return replace(output, after=_exprs(output.after))


def _hidden_layer(width: int, expansions: Any, exprs: Any, results: tuple[int, ...], products: Any) -> HiddenLayer:
    return HiddenLayer(
        width, tuple(map(Span._make, expansions)), _exprs(exprs), results, tuple(map(Span._make, products))
    )


def _convolution(*fields: Any) -> Convolution:
    return replace(Convolution(*fields), hidden=fields[-1] and _hidden_layer(*fields[-1]))


@cache
def read_prologue(text: str) -> Prologue:
    return _prologue(*_tuples(json.loads(text)))


@cache
def read_region(text: str) -> Region:
    convolution, exprs, outputs, prologue = _tuples(json.loads(text))
    return Region(_convolution(*convolution), _exprs(exprs), tuple(starmap(_output, outputs)), _prologue(*prologue))
