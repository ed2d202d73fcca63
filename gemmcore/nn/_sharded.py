"""Layers whose weight is a DTensor, as torch's tensor parallelism leaves them.

DTensor is imported only once one is met, as that takes longer than importing gemmcore.
"""

from collections.abc import Callable
from typing import Any

import torch

from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import named
from gemmcore.nn._cuts import as_bytes, extents

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.dtype | None], torch.Tensor]
"""Takes x, the weight, the bias and the result's type."""


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def shares_k(weight: Any) -> bool:
    """Whether ranks hold parts of K of a linear layer's weight, so that their results are added."""
    return any(getattr(each, "dim", 0) % 2 for each in getattr(weight, "placements", ()))


def local(tensor: Any) -> torch.Tensor:
    """Outside autograd."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def linear(multiply: Multiply, x: Any, weight: Any, bias: Any) -> torch.Tensor:
    """Where ranks share K their sums meet in fp32, so that the result is still rounded once."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh, last = weight.device_mesh, x.dim() - 1

    def placed(by_columns: Any, by_rows: Any) -> list[Any]:
        return [
            by_columns if each.is_shard(0) else by_rows if each.is_shard(1) else Replicate()
            for each in weight.placements
        ]

    x = _moved(x, placed(Replicate(), Shard(last)))
    own_x = x.to_local(grad_placements=placed(Partial(), Shard(last)))
    own_weight = weight.to_local() if weight.requires_grad else local(weight)
    own_bias = None if bias is None else _moved(bias, placed(Shard(0), Replicate())).to_local()
    shape, finished = (*x.shape[:-1], weight.shape[0]), placed(Shard(last), Replicate())
    if shares_k(weight):
        partial = _assembled(
            multiply(own_x, own_weight, None, torch.float32), mesh, placed(Shard(last), Partial()), shape
        )
        sums = _moved(partial, finished).to_local()
        result = (sums if own_bias is None else sums + own_bias).to(x.dtype)
    else:
        result = multiply(own_x, own_weight, own_bias, None)
    return _assembled(result, mesh, finished, shape)


def _moved(tensor: Any, placements: list[Any]) -> Any:
    """In inference mode, torch 2.11 cannot redistribute a parameter even to where it is."""
    return tensor if list(tensor.placements) == placements else tensor.redistribute(placements=placements)


def _assembled(part: torch.Tensor, mesh: Any, placements: Any, shape: tuple[int, ...]) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)


def placed_like(part: torch.Tensor, weight: Any) -> torch.Tensor:
    if not is_sharded(weight):
        return part
    return _assembled(part, weight.device_mesh, weight.placements, weight.shape)


def whole(weight: Any) -> torch.Tensor:
    """So that scales come out as they would on one rank."""
    return weight.full_tensor().clone() if is_sharded(weight) else weight  # type: ignore[no-any-return]


def sharded_like(tensor: torch.Tensor, weight: Any, transposed: bool = False) -> torch.Tensor:
    """This rank's share of a tensor that every rank has, if the weight, or its transpose, is a DTensor."""
    if not is_sharded(weight):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    placements = [_swapped(each, weight.dim()) if transposed else each for each in weight.placements]
    return distribute_tensor(tensor, weight.device_mesh, placements, src_data_rank=None)


def transposed(weight: Any) -> torch.Tensor:
    """A contiguous copy with the last two dimensions exchanged."""
    own = local(weight).mT.contiguous()
    if not is_sharded(weight):
        return own
    placements, (*batch, rows, columns) = [_swapped(p, weight.dim()) for p in weight.placements], weight.shape
    return _assembled(own, weight.device_mesh, placements, (*batch, columns, rows))


def _swapped(placement: Any, dims: int) -> Any:
    """The placement once the last two dimensions have changed places."""
    if not hasattr(placement, "dim") or placement.dim % dims < dims - 2:
        return placement
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(2 * dims - 3 - placement.dim % dims, **strided)


def saved(matrix: Quantized, tensors: list[torch.Tensor], weight: Any) -> list[torch.Tensor]:
    """This rank's plain codes and parts, as DTensors if the weight is one."""
    if not is_sharded(weight):
        return tensors
    from torch.distributed.tensor import Replicate

    def placements(index: int) -> list[Any]:
        return [
            each if hasattr(each, "dim") and extents(matrix, each.dim)[index] else Replicate()
            for each in weight.placements
        ]

    own = named(matrix.format)
    shapes = own.data_shape(weight.shape), *(part.shape(weight.shape) for part in own.parts(matrix.scaling))
    return [
        _assembled(tensor, weight.device_mesh, placements(index), shapes[index])
        for index, tensor in enumerate(tensors)
    ]


def gathered(weight: Any) -> Quantized:
    """All of a quantised weight, in the plain layout. If it is a DTensor, every rank must call this."""
    matrix: Quantized = local(weight).matrix._plain()  # type: ignore[attr-defined]
    pieces = saved(matrix, [as_bytes(each) for each in matrix.tensors], weight)  # gloo sends no FP8
    pairs = zip(pieces, matrix.tensors, strict=True)
    return matrix._rebuilt(*[whole(piece).view(own.dtype) for piece, own in pairs])
