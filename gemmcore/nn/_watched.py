"""A copy that stands for some of a quantised weight, and so must not be written behind the weight's back.

A view of the real values refuses writes. The plain codes of a repacked weight, as a state dict has them, pass
theirs on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmcore._base.errors import SpecError
from gemmcore._base.tracers import is_traced, uncompiled

VIEW_REFUSAL = (
    "cannot write to a view of a quantised weight; write to the weight itself, "
    "as in weight[rows] = values or weight.copy_(values)"
)


class Watched(torch.Tensor):
    """A tensor with ordinary memory, whose views are watched too. Every other result is a plain tensor."""

    _values: torch.Tensor  # type: ignore[assignment]
    _written: Callable[[], object] | None
    """It is called after each write. With None, writes are refused."""

    def __new__(cls, values: torch.Tensor, written: Callable[[], object] | None = None) -> Watched:
        if is_traced():  # a tracer's tensor has no memory to share
            layout = values.shape, values.stride(), values.storage_offset()
            watched = torch.Tensor._make_wrapper_subclass(
                cls, *layout, dtype=values.dtype, device=values.device
            )
        else:
            watched = torch.Tensor._make_subclass(cls, values)
        watched._values, watched._written = values, written
        return watched

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, as numpy's writes cannot be seen."""
        array = self._values.numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._values.tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._values.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_values"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *_: object) -> Watched:
        """A compiler's copy refuses every write."""
        return Watched(inner["_values"])

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # inference mode leaves composite operations whole
        calls = [each._written for each in written_by(func, args, kwargs) if isinstance(each, cls)]
        if None in calls:
            raise SpecError(f"{func} {VIEW_REFUSAL}")
        plain_args, plain_kwargs = tree_map_only(cls, unwatched, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if calls and func.namespace == "c10d":
            wait_for(tree_leaves(result)[-1])
        for written in filter(None, calls):
            written()
        if func.is_view:
            return tree_map_only(torch.Tensor, lambda view: Watched(view, args[0]._written), result)
        return args[0] if args and result is plain_args[0] else result


def unwatched(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values if isinstance(tensor, Watched) else tensor


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that an operator writes to. A collective's schema does not say that it fills its first."""
    if func.namespace == "c10d":
        return [] if func.name() == "c10d::send" else tree_leaves(args[0])
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    )


def wait_for(work: Any) -> None:
    """Wait for the collective whose operator returned this."""
    if (pending := torch.distributed.Work.unbox(work)) is not None:
        pending.wait()
