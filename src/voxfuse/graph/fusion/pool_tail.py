"""Finds what follows a pool and can run on each window as it is finished, so that no pass reads the pool's result."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.fx import Node

from voxfuse.graph.match.aten_ops import is_float, read_constant
from voxfuse.graph.match.comparisons import is_compared
from voxfuse.graph.match.nodes import same, shape, value
from voxfuse.graph.match.provenance import follows_by_position, reduces_channels
from voxfuse.graph.simplify.canonicalize import is_over_volume


@dataclass(frozen=True)
class PoolTail:
    """Nothing outside needs any of its values but the last."""

    values: tuple[Node, ...]  # These are the pool's result and the nodes after it, in the graph's order.
    statistic: Node | None = None  # This reduces the last value over each volume.

    @property
    def result(self) -> Node:
        return self.statistic or self.values[-1]

    def reductions(self) -> list[Node]:
        return [*filter(reduces_channels, self.values), *filter(None, [self.statistic])]

    def with_operands(self) -> list[Node]:
        return [node for node in self.values[1:] if not set(self.values).issuperset(node.all_input_nodes)]


def _statistic_of(node: Node, banned: Collection[Node]) -> Node | None:
    user, *others = node.users
    is_fused = not others and user not in banned and not is_compared(user)
    return user if is_fused and is_over_volume(user, "Sum", "Mean", "Max", "Min") else None


def _is_no_larger(node: Node, pool: Node) -> bool:
    return value(node).itemsize <= value(pool).itemsize or not same(shape(node)[1], shape(pool)[1])


def tail_of(pool: Node, banned: Collection[Node], can_read: Callable[[Node], bool]) -> PoolTail:
    """Returns the longest tail that ends in a statistic, or in a value that takes no more memory than the pool's."""
    tail, values = PoolTail((pool,)), [pool]
    while not is_compared(last := values[-1]) and last.users:
        waiting = {user for each in values[:-1] for user in each.users if user not in values}
        if is_float(last) and not waiting:
            if statistic := _statistic_of(last, banned):
                return PoolTail(tuple(values), statistic)
            if _is_no_larger(last, pool):
                tail = PoolTail(tuple(values))
        following = min({*waiting, *last.users})
        operands = (
            other for other in following.all_input_nodes if other not in values and read_constant(other) is None
        )
        if following in banned or not follows_by_position(following, values) or not all(map(can_read, operands)):
            break
        values.append(following)
    return tail
