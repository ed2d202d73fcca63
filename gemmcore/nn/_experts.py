"""A layer of experts on `gemmcore.moe`, with dense or quantised weights."""

from collections.abc import Iterator
from typing import Any

import torch

from gemmcore._base.errors import SpecError, warn_once
from gemmcore._functions.elementwise import SWIGLU, Bound, Elementwise
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._torch.calls import run
from gemmcore.nn import _sharded
from gemmcore.nn._layer import FROZEN, Layer, placeholder
from gemmcore.nn._mirror import operand, parameter
from gemmcore.nn._options import Options, matrix_of
from gemmcore.nn._weight import QuantizedWeight

GATED_NAMES, UNGATED_NAMES = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
"""The weights' names, which are transformers'. A bias has "_bias" after its weight's."""


class Experts(Layer):
    """The experts of a mixture-of-experts (MoE) layer. Its router is not part of it.

    Its weights are `gate_up_proj` [E, 2I, H], or `up_proj` [E, I, H] if the activation has no gate, and
    `down_proj` [E, H, I].

    top_k:      how many experts a token goes to; only `warm_up` needs it
    activation: as for `moe`
    The other keywords are `Linear`'s.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        top_k: int | None = None,
        activation: Bound | Elementwise = SWIGLU,
        format: str | None = None,
        scale: str | None = None,
        group_size: int | None = None,
        zero_point: bool = False,
        quantize_a: str | None = None,
        a_scale: str | torch.Tensor | None = None,
        batch_invariant: bool = False,
    ) -> None:
        options = Options(format, scale, group_size, zero_point, quantize_a, a_scale, batch_invariant)
        if not isinstance(activation, Bound | Elementwise):
            raise SpecError(f"activation is {activation!r:.60}; make it with gemmcore.gated or elementwise")
        super().__init__()
        self.num_experts, self.top_k, self.activation = num_experts, top_k, activation
        is_gated = _gating(activation) is not None
        self._weight_names = GATED_NAMES if is_gated else UNGATED_NAMES
        sizes = ((1 + is_gated) * intermediate_size, hidden_size), (hidden_size, intermediate_size)

        def parameter(k: int, *shape: int) -> torch.nn.Parameter:
            values = torch.empty(num_experts, *shape, device=device, dtype=dtype)
            return torch.nn.Parameter(values.uniform_(-(k**-0.5), k**-0.5))  # as torch.nn.Linear's

        for name, (n, k) in zip(self._weight_names, sizes, strict=True):
            weight = parameter(k, n, k)
            self.register_parameter(name, options.quantized(weight) if format else weight)
            self.register_parameter(f"{name}_bias", parameter(k, n) if bias else None)
        self._use(options)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """[T, H] from tokens [T, H], and their experts' ids and weights [T, k]. Other ids add nothing."""
        kind = hidden_states.device.type
        casts = torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(kind)
        x = hidden_states.to(torch.get_autocast_dtype(kind)) if casts else hidden_states
        weights = [parameter(self, name) for name in self._weight_names]
        for weight in weights:
            if type(weight) is QuantizedWeight and torch.is_grad_enabled() and weight.requires_grad:
                raise SpecError(FROZEN)
        return run(self._spec(x, weights, top_k_index, top_k_weights, casts))

    def _spec(
        self, x: torch.Tensor, weights: list[Any], ids: torch.Tensor, shares: torch.Tensor, casts: bool
    ) -> MoeSpec:
        if casts:
            weights = [each if matrix_of(each) else each.to(x.dtype) for each in weights]
        first, second = [_own(parameter(self, f"{name}_bias", None)) for name in self._weight_names]
        return MoeSpec(
            x,
            operand(weights[0]),
            operand(weights[1]),
            ids,
            shares,
            activation=self.activation,
            gate_up_bias=first,
            down_bias=second,
            quantize_a=self.quantize_a,
            a_scale=self.a_scale,
            batch_invariant=self.batch_invariant,
        )

    def _templates(self, dtype: torch.dtype | None) -> Iterator[GemmSpec]:
        if self.top_k is None:
            warn_once("top_k", "warm_up passes over a layer of experts whose top_k is None; set it")
            return
        weights = [_sharded.local(getattr(self, name)) for name in self._weight_names]
        x = placeholder(weights[0], weights[0].shape[-1], dtype)
        ids = placeholder(x, self.top_k, torch.int64)
        for of_shares in dict.fromkeys((x.dtype, torch.float32)):  # routers give either
            yield self._spec(x, weights, ids, ids.to(of_shares), dtype is not None)

    def extra_repr(self) -> str:
        """The sizes, and the options that are set."""
        experts, hidden, intermediate = self.down_proj.shape
        sizes = f"num_experts={experts}, hidden_size={hidden}, intermediate_size={intermediate}"
        return sizes + self._options_repr()


def _gating(activation: Bound | Elementwise) -> str | None:
    return (activation.function if isinstance(activation, Bound) else activation).expression.gated


def is_interleaved(activation: Bound | Elementwise) -> bool:
    """Whether gate and up take turns in the rows of the first weight."""
    return _gating(activation) == "interleaved"


def _own(bias: torch.Tensor | None) -> torch.Tensor | None:
    return _sharded.local(bias) if _sharded.is_sharded(bias) else bias


class PreroutedExperts(Experts):
    """Llama 4's experts. Each is handed every token times its routing weight, which for most is zero."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """A row of zeros gives zeros, as there are no biases; so it goes to no expert."""
        down: Any = self.down_proj
        rows = hidden_states.reshape(down.shape[0], -1, hidden_states.shape[-1])
        owners = torch.arange(len(rows), device=rows.device).unsqueeze(1)
        ids = torch.where(rows.any(-1), owners, -1).view(-1, 1)
        return super().forward(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=rows.dtype))
