"""What a route depends on, as a tuple that is quick to make and to hash."""

from collections.abc import Hashable
from typing import Any

import torch

from gemmcore._base.caches import Cache
from gemmcore._functions.elementwise import Bound
from gemmcore._problem.problem import MAX_ALIGNMENT
from gemmcore._spec.prepared import PreparedValue
from gemmcore._spec.ready import as_ready
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._repacked import Repacked

LOW_ADDRESS = 2**40
"""A tensor whose storage was freed has its offset for an address. Real device memory lies above this."""

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_tokens: Cache[Hashable, Hashable] = Cache()


def signature(operand: Any) -> tuple[object, ...]:
    """Everything about an operand that a route depends on."""
    kind = type(operand)
    if kind is not _Tensor and kind is not _Parameter:
        if isinstance(operand, PreparedValue):
            return kind, signature(operand._matrix)
        if isinstance(operand, Quantized):
            return _of_quantized(operand)
        if isinstance(operand, Bound):
            return operand.function, *map(signature, operand.tensors)
    address = operand.data_ptr()
    return (
        kind,
        operand.shape,
        operand.stride(),
        operand.dtype,
        operand.device,
        address % MAX_ALIGNMENT if address >= LOW_ADDRESS else _low_alignment(operand),
        operand.is_neg(),
    )


def _of_quantized(matrix: Quantized) -> tuple[object, ...]:
    scale = matrix._scale
    address = scale.data_ptr()
    return (
        signature(matrix._data),
        scale.shape,
        scale.stride(),
        address % MAX_ALIGNMENT if address >= LOW_ADDRESS else _low_alignment(scale),
        matrix._text if type(matrix) is Repacked else matrix._format,
        matrix._scaling,
        matrix._others and tuple(map(signature, matrix._others)),
    )


def _low_alignment(tensor: torch.Tensor) -> int | None:
    """None, which no route has, if the storage is gone."""
    is_freed = tensor.numel() and not tensor.untyped_storage().nbytes()
    return None if is_freed else tensor.data_ptr() % MAX_ALIGNMENT


def bound_key(spec: GemmSpec) -> tuple[object, ...]:
    """The part of the key that a plan fixes."""
    return (
        signature(spec.b),
        spec.bias is not None and signature(spec.bias),
        spec.out_dtype,
        spec.acc_dtype,
        spec.quantize_a,
        spec.rounding,
        signature(spec.a_scale) if isinstance(spec.a_scale, _Tensor) else spec.a_scale,
        spec.split_k,
        spec.batch_invariant,
        spec.kernel,
        type(spec.kernel),
        spec.epilogue is not None and signature(spec.epilogue),
        spec.ready is not None and _of_ready(spec.ready),
        spec.offsets is not None and signature(spec.offsets),
        spec._is_moe and _of_moe(spec),
    )


def _of_moe(spec: Any) -> tuple[object, ...]:
    bias = spec.down_bias is not None and signature(spec.down_bias)
    return signature(spec.down), bias, signature(spec.expert_ids), signature(spec.expert_weights)


def _of_ready(given: object) -> tuple[object, ...]:
    flags, *numbers = as_ready(given)
    return signature(flags), *numbers, *map(type, numbers)


def bound_token(spec: GemmSpec) -> Hashable:
    """Stands for `bound_key`, and is quicker to hash. Plans with equal keys share it, and so their routes."""
    key = bound_key(spec)
    return _tokens.get(key) or _tokens.put(key, object())
