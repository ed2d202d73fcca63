"""`torch.nn.Linear` on gemmcore, with a dense or a quantised weight."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from gemmcore._base.errors import SpecError
from gemmcore._dispatch.keys import bound_token, signature
from gemmcore._dispatch.routes import execute
from gemmcore._spec.spec import GemmSpec
from gemmcore._torch.calls import run
from gemmcore._torch.tracked import is_tracked
from gemmcore.nn import _sharded
from gemmcore.nn._layer import FROZEN, SMOOTHING, STATIC_SCALE, Layer, placeholder
from gemmcore.nn._mirror import Flat, operand, parameter
from gemmcore.nn._options import Options, matrix_of
from gemmcore.nn._weight import QuantizedWeight

_Tensor = torch.Tensor
_UNSHARDED = (QuantizedWeight, Flat, torch.nn.Parameter)


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` on gemmcore. It takes torch's arguments, and those below.

    format, scale, group_size, zero_point: as for `quantize`. The weight is then frozen, and stands for its
        real values.
    quantize_a, a_scale, batch_invariant: as in a `GemmSpec`
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str | None = None,
        scale: str | None = None,
        group_size: int | None = None,
        zero_point: bool = False,
        quantize_a: str | None = None,
        a_scale: str | torch.Tensor | None = None,
        batch_invariant: bool = False,
    ) -> None:
        options = Options(format, scale, group_size, zero_point, quantize_a, a_scale, batch_invariant)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._use(options)
        if format is not None:
            self.weight = options.quantized(self.weight)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """`input @ weight.T + bias`, under the numerical contract."""
        weight: Any
        if not is_dynamo_compiling() and "weight" in (own := self._parameters) and "bias" in own:
            weight, bias = own["weight"], own["bias"]  # in a fifth of the time of `self.weight`
        else:
            weight, bias = parameter(self, "weight"), parameter(self, "bias")
        if _is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
            weight = weight if matrix_of(weight) else weight.to(input.dtype)
        if type(input) is not _Tensor and _sharded.is_sharded(weight) and _sharded.is_sharded(input):
            return _sharded.linear(functools.partial(_multiply, self), input, weight, bias)
        return _multiply(self, input, weight, bias, None)

    def _templates(self, dtype: torch.dtype | None) -> Iterator[GemmSpec]:
        weight, bias = _sharded.local(self.weight), _sharded.local(self.bias)
        x = placeholder(weight, weight.shape[1], dtype)
        if dtype is not None and not matrix_of(weight):
            weight = weight.to(dtype)
        if _sharded.shares_k(self.weight):
            yield from (_spec(self, x, weight, None, each) for each in (None, torch.float32))
        else:
            yield _spec(self, x, weight, bias, None)

    def extra_repr(self) -> str:
        """torch's description of the layer, with the options that are set."""
        return super().extra_repr() + self._options_repr()


# These are not methods, as torch.compile would guard each one on each layer.


def _multiply(
    layer: Linear, x: torch.Tensor, weight: Any, bias: torch.Tensor | None, dtype: torch.dtype | None
) -> torch.Tensor:
    if type(x) is not _Tensor and hasattr(x, "trigger_wait"):
        x = x.clone()  # the result of a collective that may still be on its way
    spec, is_quantized = _spec(layer, x, weight, bias, dtype), type(weight) is QuantizedWeight
    if not is_tracked(spec.a, weight, bias, None, None):
        return execute(spec, _key(weight, spec) if is_quantized else None)
    if is_quantized and torch.is_grad_enabled() and weight.requires_grad:
        raise SpecError(FROZEN)
    return run(spec)


def _spec(
    layer: Linear, x: torch.Tensor, weight: Any, bias: torch.Tensor | None, dtype: torch.dtype | None
) -> GemmSpec:
    if type(weight) not in _UNSHARDED and _sharded.is_sharded(weight):
        raise SpecError(
            "the weight is a DTensor, but the input is not; shard the layer with parallelize_module"
        )
    spec = GemmSpec(x, operand(weight), bias)
    spec.out_dtype, spec.batch_invariant = dtype, layer.batch_invariant
    if layer.quantize_a is not None:
        spec.quantize_a, spec.a_scale = layer.quantize_a, layer._buffers.get(STATIC_SCALE, layer._scale_kind)
    if SMOOTHING in layer._buffers:
        spec.a = (x * layer._buffers[SMOOTHING]).to(x.dtype)  # type: ignore[operator]
    return spec


def _key(weight: QuantizedWeight, spec: GemmSpec) -> tuple[object, ...]:
    """It decides `bound_key`, which would look at each of the weight's tensors at every call."""
    address, token = weight._keyed
    if address != weight.codes.data_ptr():
        weight._keyed = _, token = weight.codes.data_ptr(), bound_token(GemmSpec(spec.a, spec.b))
    bias, a_scale = spec.bias, spec.a_scale
    return (
        token,
        bias is not None and signature(bias),
        spec.out_dtype,
        spec.quantize_a,
        signature(a_scale) if a_scale is not None and isinstance(a_scale, _Tensor) else a_scale,
        spec.batch_invariant,
    )
