"""What gemmcore's layers share: holding quantised weights through moves, casts, state dicts and sharding."""

from collections.abc import Iterator
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._spec.spec import GemmSpec
from gemmcore._weights.prepare import Prepared
from gemmcore.nn import _offload, _sharded, _state, _transformers
from gemmcore.nn._mirror import Mirrored
from gemmcore.nn._options import Options, matrix_of
from gemmcore.nn._weight import QuantizedWeight

STATIC_SCALE, SMOOTHING = "input_scale", "pre_quant_scale"
"""Buffers, named as in checkpoints: a static `a_scale`, and a vector that multiplies the input."""

TEMPLATE_TOKENS = 2
"""With one token, a problem would not show how its activations are laid out."""

FROZEN = "a quantised weight requires grad, but gets none; freeze it, or use no_grad"


class Layer(torch.nn.Module):
    """A module whose weights, each [..., N, K], may be quantised."""

    # Of the state dict: each weight and, if it is quantised, `<weight>_<part>`, in the plain layout.
    _version = 1
    _weight_names: tuple[str, ...] = ("weight",)
    _transposed = False
    """Whether state dicts have float weights as [..., K, N], as the module had that this one replaced."""
    _scale_kind: str | None = None
    quantize_a: str | None = None
    batch_invariant = False

    @property
    def format(self) -> str | None:
        """The name of the weight's format, or None if it is dense."""
        matrix = matrix_of(getattr(self, self._weight_names[0]))
        return matrix.format if matrix else None

    @property
    def a_scale(self) -> str | torch.Tensor | None:
        """How `quantize_a` scales the activations. A static scale is the buffer `input_scale`."""
        return self._buffers.get(STATIC_SCALE, self._scale_kind)

    def _use(self, options: Options) -> None:
        """Take the options that concern each call."""
        self.quantize_a, self.batch_invariant = options.quantize_a, options.batch_invariant
        self._scale_with(options.a_scale)
        self._mirror_parameters()

    def _scale_with(self, a_scale: Any) -> None:
        self._buffers.pop(STATIC_SCALE, None)
        self._scale_kind = None if isinstance(a_scale, torch.Tensor) else a_scale
        if isinstance(a_scale, torch.Tensor):
            device = _offload.device_of(self, self._weight_names[0])
            self.register_buffer(STATIC_SCALE, a_scale.detach().to(device, copy=True))

    def _templates(self, dtype: torch.dtype | None) -> Iterator[GemmSpec]:
        """What a call runs on this rank, for `warm_up`. `dtype` is autocast's."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "a_scale":
            return self._scale_with(value)
        if name == _offload.HOOK:
            _offload.teach(value, self._weight_names, self)
        return super().__setattr__(name, value)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """As in torch, but a tool that would shard a quantised weight as floats is refused."""
        if isinstance(own := _sharded.local(param), QuantizedWeight):
            own._is_cut = False  # DTensor cuts a shard's padding off, but keeps no use for the whole
        elif _sharded.is_sharded(param) and matrix_of(self._parameters.get(name)):
            raise SpecError(
                f"the quantised {name} of a {type(self).__name__} would be sharded as floats. FSDP cannot "
                "shard quantised weights: give them to fully_shard as ignored_params"
            )
        super().register_parameter(name, param)
        self._mirror_parameters()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has no mirror."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_parameters": dict(self._parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mirror_parameters()

    def _mirror_parameters(self) -> None:
        own = self._parameters
        if type(own) is not Mirrored and any(isinstance(each, QuantizedWeight) for each in own.values()):
            self._parameters = Mirrored(own)

    def __getattr__(self, name: str) -> Any:
        """torch 2.11's compiler would not look for a parameter in a subclass of dict."""
        own = self.__dict__.get("_parameters", ())
        return own[name] if name in own else super().__getattr__(name)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """torch would cast a static scale, and swap a quantised weight, which fails once it is compiled."""
        weights: dict[str, Any] = {}
        for name in self._weight_names:
            if isinstance(weight := self._parameters.get(name), QuantizedWeight):
                with torch.no_grad():
                    applied = fn(weight)
                if torch._has_compatible_shallow_copy_type(weight, applied):
                    weight.data = applied  # so that ties hold
                    weights[name] = weight
                else:
                    weights[name] = torch.nn.Parameter(applied, requires_grad=False)
        static = self._buffers.get(STATIC_SCALE)
        self._parameters.update(dict.fromkeys(weights))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)
            if static is not None and (cast := self.get_buffer(STATIC_SCALE)).dtype != static.dtype:
                self._buffers[STATIC_SCALE] = static.to(cast.device)

    def _options_repr(self) -> str:
        a_scale = "static" if STATIC_SCALE in self._buffers else self._scale_kind
        options = {"format": self.format, "quantize_a": self.quantize_a, "a_scale": a_scale}
        options |= {"batch_invariant": self.batch_invariant}  # type: ignore[dict-item]
        return "".join(f", {name}={value!r}" for name, value in options.items() if value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._weight_names:
            if (key := prefix + name) not in destination:  # it is pruned or parametrised
                continue
            if matrix_of(weight := self._parameters[name]):
                if _transformers.takes_whole_weights():
                    continue
                destination.update(_state.entries(key, weight))
                # Two formats may store tensors of the same types and shapes.
                getattr(destination, "_metadata", {}).get(prefix[:-1], {})["format"] = self.format
            elif self._transposed:
                destination[key] = destination[key].mT

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *others: Any
    ) -> None:
        """`state_dict` is this layer's own copy, and the last argument takes the errors."""
        key = prefix + self._weight_names[0]
        try:
            if (version := local_metadata.get("version", 1)) > self._version:
                raise SpecError(f"it has version {version} of gemmcore's layout; update gemmcore")
            if self.format and (stored := local_metadata.get("format", self.format)) != self.format:
                raise SpecError(f"it is {stored}, but the layer's is {self.format}")
            for name in self._weight_names:
                if (key := prefix + name) in state_dict and name in self._parameters:
                    state_dict[key] = _state.taken(state_dict, key, self._parameters[name], self._transposed)
            self._check_nothing_is_left(state_dict, prefix)
        except SpecError as error:
            others[-1].append(f"cannot load {key}: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *others)

    def _check_nothing_is_left(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Beside a quantised weight, an unknown tensor may change the meaning, so even strict=False fails."""
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        unknown = [name for name in names if "." not in name and not hasattr(self, name)]
        if unknown and self.format:
            raise SpecError(f"the layer has no use for the tensor {unknown[0]} beside it")


def placeholder(
    like: torch.Tensor | Prepared, columns: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A template's tokens: zeros on another tensor's device, and by default of its type."""
    return torch.zeros(TEMPLATE_TOKENS, columns, dtype=dtype or like.dtype, device=like.device)
