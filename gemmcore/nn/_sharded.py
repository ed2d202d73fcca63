"""Layers whose weight is a DTensor, as torch's tensor parallelism leaves them.

DTensor is imported only once one is met, as that takes longer than importing gemmcore.
"""

from collections.abc import Callable
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import named

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.dtype | None], torch.Tensor]
"""Takes x, the weight, the bias and the result's type."""


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> torch.Tensor:
    """Outside autograd."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def linear(multiply: Multiply, x: Any, weight: Any, bias: Any) -> torch.Tensor:
    """Where ranks share K their sums meet in fp32, so that the result is still rounded once."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if not is_sharded(x):
        raise SpecError(
            "the weight is a DTensor, but the input is not; shard the layer with parallelize_module"
        )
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
    if any(each.is_shard(1) for each in weight.placements):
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


def changed_as_a_whole(change: Callable[[torch.Tensor], torch.Tensor], weight: Any) -> torch.Tensor:
    """So that scales come out as they would on one rank."""
    if not is_sharded(weight):
        return change(weight)
    from torch.distributed.tensor import distribute_tensor

    whole = change(weight.full_tensor().clone())
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


def saved(matrix: Quantized, weight: Any) -> dict[str, torch.Tensor]:
    """This rank's codes and parts, by what follows "weight" in their keys; DTensors if the weight is."""
    tensors = {"": matrix.data} | {f"_{name}": each for name, each in matrix.parts.items()}
    tensors = {suffix: each.contiguous() for suffix, each in tensors.items()}
    if not is_sharded(weight):
        return tensors
    from torch.distributed.tensor import Replicate

    own, mesh = named(matrix.format), weight.device_mesh
    tensors[""] = _assembled(tensors[""], mesh, weight.placements, own.data_shape(weight.shape))
    for part in own.parts(matrix.scaling):
        suffix, extents = f"_{part.name}", (part.rows, part.k)
        placements = [
            each if each.is_shard() and extents[each.dim] else Replicate() for each in weight.placements
        ]
        tensors[suffix] = _assembled(tensors[suffix], mesh, placements, part.shape(weight.shape))
    return tensors
