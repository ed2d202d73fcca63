"""Layers whose weight is a DTensor, as torch's tensor parallelism leaves them.

DTensor is imported only once one is met, as that takes longer than importing gemmcore.
"""

from collections.abc import Callable
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore.formats._names import SCALE_EXTENTS, values_per_element
from gemmcore.formats._quantized import Quantized, scale_shape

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


def saved(matrix: Quantized, weight: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's data and scales, as DTensors if the weight is one."""
    data, scale = matrix.data.contiguous(), matrix.scale.contiguous()
    if not is_sharded(weight):
        return data, scale
    from torch.distributed.tensor import Replicate

    mesh, (n, k) = weight.device_mesh, weight.shape
    of_scale = [
        each if each.is_shard() and SCALE_EXTENTS[matrix.scaling][each.dim] else Replicate()
        for each in weight.placements
    ]
    return (
        _assembled(data, mesh, weight.placements, (n, k // values_per_element(matrix.format))),
        _assembled(scale, mesh, of_scale, scale_shape((n, k), matrix.scaling)),
    )
