"""`torch.nn.Linear` on gemmcore, with a dense or a quantised weight."""

from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice
from gemmcore._spec.spec import GemmSpec
from gemmcore._torch.calls import run
from gemmcore._weights.quantize import check_quantizable, quantize
from gemmcore.formats._plain import FLOATS, PLAIN
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import named, quantized_named
from gemmcore.nn import _sharded
from gemmcore.nn._weight import QuantizedWeight, describe


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on gemmcore. It takes torch's arguments, and those below.

    format, scale:   as for `quantize`. The weight is then frozen, and stands for its real values.
    quantize_a, batch_invariant: as in a `GemmSpec`
    """

    # Of the state dict: `weight`, `bias` and, if quantised, `weight_<part>`, in the plain layout.
    _version = 1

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
        quantize_a: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        format, quantize_a = checked_options(format, scale, quantize_a, batch_invariant)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.quantize_a, self.batch_invariant = quantize_a, batch_invariant
        if format is not None:
            self.weight = quantized(self.weight, format, scale)

    @property
    def format(self) -> str | None:
        """The name of the weight's format, or None if it is dense."""
        matrix = matrix_of(self.weight)
        return matrix.format if matrix else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """`input @ weight.T + bias`, under the numerical contract."""
        weight: Any = self.weight
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
            weight = weight if matrix_of(weight) else weight.to(input.dtype)
        if _sharded.is_sharded(weight):
            return _sharded.linear(self._multiply, input, weight, self.bias)
        return self._multiply(input, weight, self.bias, None)

    def _multiply(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype | None
    ) -> torch.Tensor:
        if hasattr(x, "trigger_wait"):  # the result of a collective that may still be on its way
            x = x.clone()
        b: Any = weight  # not prepared if dense: it is a parameter, which may be written at any time
        if isinstance(weight, QuantizedWeight):
            if torch.is_grad_enabled() and weight.requires_grad:
                raise SpecError("a quantised weight requires grad, but gets none; freeze it, or use no_grad")
            b = weight.prepared
        return run(
            GemmSpec(
                x, b, bias, out_dtype=dtype, quantize_a=self.quantize_a, batch_invariant=self.batch_invariant
            )
        )

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """torch would swap a quantised weight with its new self, which fails once it has been compiled."""
        weight: Any = self.weight
        if not isinstance(weight, QuantizedWeight):
            return super()._apply(fn, recurse)
        with torch.no_grad():
            applied = fn(weight)
        if torch._has_compatible_shallow_copy_type(weight, applied):
            weight.data = applied  # so that ties hold
        else:
            weight = torch.nn.Parameter(applied, requires_grad=False)
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight

    def extra_repr(self) -> str:
        """torch's description of the layer, with the options that are set."""
        options = ((name, getattr(self, name)) for name in ("format", "quantize_a", "batch_invariant"))
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value in options if value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if matrix := matrix_of(self.weight):
            saved = _sharded.saved(matrix._plain(), self.weight)
            destination.update({f"{prefix}weight{suffix}": tensor for suffix, tensor in saved.items()})
            # Two formats may store tensors of the same types and shapes.
            getattr(destination, "_metadata", {}).get(prefix[:-1], {})["format"] = matrix.format

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *others: Any
    ) -> None:
        """`state_dict` is this layer's own copy, and the last argument takes the errors."""
        key = f"{prefix}weight"
        try:
            if (version := local_metadata.get("version", 1)) > self._version:
                raise SpecError(f"it has version {version} of gemmcore's layout; update gemmcore")
            if self.format and (stored := local_metadata.get("format", self.format)) != self.format:
                raise SpecError(f"it is {stored}, but the layer's is {self.format}")
            if key in state_dict:
                own = matrix_of(self.weight)
                names = (name for name in (own.parts if own else ["scale"]) if f"{key}_{name}" in state_dict)
                parts = {name: _sharded.local(state_dict.pop(f"{key}_{name}")) for name in names}
                state_dict[key] = self._loaded(state_dict[key], parts)
        except SpecError as error:
            others[-1].append(f"cannot load {key}: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)

    def _loaded(self, data: torch.Tensor, parts: dict[str, torch.Tensor]) -> torch.Tensor:
        own = matrix_of(self.weight)
        if "scale" not in parts:
            if parts or data.itemsize == 1 or (own and not data.is_floating_point()):
                raise SpecError(f"it is {data.dtype}, and has no weight_scale beside it")
            return quantized(data, own.format, own.scaling) if own and not matrix_of(data) else data
        if own is None:
            raise SpecError("it is quantised, but the layer is not; convert the model to that format first")
        matrix = Quantized(_sharded.local(data), format=own.format, **parts)
        wanted = [part.shape(own.shape) for part in named(own.format).parts(own.scaling)]
        if matrix.shape != own.shape or [each.shape for each in matrix.parts.values()] != wanted:
            raise SpecError(f"it is {describe(matrix)}, but the layer's is {describe(own)}")
        matrix._scaling = own.scaling  # a shard's shapes may fit another one too
        return _sharded.placed_like(QuantizedWeight(matrix, self.weight.dtype), self.weight)


def checked_options(
    format: Any, scale: Any, quantize_a: Any, batch_invariant: Any
) -> tuple[str | None, str | None]:
    """The full names of `format` and `quantize_a`."""
    check_choice("batch_invariant", batch_invariant, (False, True))
    if format is None:
        check_choice("scale", scale, (None,), " with no format")
    return (
        None if format is None else quantized_named(format).name,
        None if quantize_a is None else quantized_named(quantize_a, "quantize_a").name,
    )


def check_weight(weight: torch.Tensor, format: str | None, scale: str | None) -> None:
    if not isinstance(weight, torch.nn.Parameter):
        raise SpecError("its weight is no parameter, as after pruning or weight_norm")
    if PLAIN.get(weight.dtype) not in FLOATS:
        raise SpecError(f"its weight is {weight.dtype}; it must be float16, bfloat16 or float32")
    if format is None:
        return
    if (matrix := matrix_of(weight)) is None:
        check_quantizable(torch.empty(weight.shape, device="meta"), format).scaling_for(scale)
    elif matrix.format != format or (
        scale is not None and named(format).scaling_for(scale) != matrix.scaling
    ):
        raise SpecError(f"its weight is already {describe(matrix)}")


def matrix_of(weight: torch.Tensor) -> Quantized | None:
    """This rank's part, if it is quantised."""
    own = _sharded.local(weight)
    return own.matrix if isinstance(own, QuantizedWeight) else None


def quantized(weight: torch.Tensor, format: str, scale: str | None) -> torch.nn.Parameter:
    def of_whole(whole: torch.Tensor) -> torch.Tensor:
        return QuantizedWeight(quantize(whole, format, scale=scale), whole.dtype)

    return torch.nn.Parameter(_sharded.changed_as_a_whole(of_whole, weight.detach()), requires_grad=False)
