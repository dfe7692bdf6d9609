"""Lets a tensor that only carries metadata, such as MONAI's MetaTensor, go through a graph as a plain one.

Dynamo would trace the subclass's `__torch_function__` for every operator, and break the graph in it.
"""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from voxfuse._compat.eager import subclass_overrides_enabled, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from voxfuse.ops.call_cache import PLAIN_TYPES

# These handlers give each result the type and the metadata of the arguments, and change no value.
_LABELLING_HANDLERS = ("torch._tensor", "monai.data.meta_tensor")


def subclasses_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if type(value) is Tensor:
            continue
        for each in (
            value if isinstance(value, (list, tuple)) else value.values() if isinstance(value, dict) else (value,)
        ):
            if isinstance(each, Tensor) and type(each) not in PLAIN_TYPES:
                found.append(each)
    return found


def only_labels(kind: type[Tensor]) -> bool:
    has_no_dispatch = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return has_no_dispatch and kind.__torch_function__.__module__ in _LABELLING_HANDLERS


def _names_in(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else (constant,)


def may_read_labels(model: nn.Module, tensor: Tensor) -> bool:
    """Returns whether any `forward` names the subclass or one of its own attributes, and so must be given it."""
    own = {type(tensor).__name__, *dir(tensor)} - set(dir(Tensor))
    for module in model.modules():
        code = getattr(type(module).forward, "__code__", None)
        # A norm's `affine` is the module's attribute, and not the tensor's.
        if code and any(not hasattr(module, name) for name in own.intersection(_names_in(code))):
            return True
    return False


def call_unlabelled(call: Callable[..., Any], labelled: list[Tensor], args: Any, kwargs: Any) -> Any:
    """The subclass sees the whole call as one operator, and labels its results as it would label that operator's."""
    kinds, result = tuple({type(tensor) for tensor in labelled}), None

    def optimised_model(*_: Tensor) -> tuple[Tensor, ...]:
        nonlocal result
        plain = {id(tensor): tensor.as_subclass(Tensor) for tensor in labelled}
        with subclass_overrides_enabled():
            result = call(*tree_map_only(kinds, lambda tensor: plain.get(id(tensor), tensor), (args, kwargs)))
        return tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))

    most_derived = max(kinds, key=lambda kind: len(kind.__mro__))
    tensors = iter(most_derived.__torch_function__(optimised_model, kinds, tuple(labelled), {}))
    leaves, structure = tree_flatten(result)
    return tree_unflatten([next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
