"""What `--additional-config '{"gemmcore": {...}}'` may say."""

from fnmatch import fnmatchcase
from typing import Any, Self, cast

import torch
from pydantic import BaseModel, ConfigDict, model_validator

from gemmcore._base.validation import validated
from gemmcore._weights.checkpoints.layout import WIDEST_GROUP, Activations, Loaded
from gemmcore._weights.quantize import quantize
from gemmcore.formats._registry import named, quantized_named
from gemmcore.integrations.vllm.sources import cut

NAME = "gemmcore"
"""Of the quantisation method, and of its entry in `additional_config`."""
AS_STORED = "checkpoint"
ROUTERS = ("*.gate", "*.router", "*_gate")
"""They are small, and rounding them changes which experts are chosen."""


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    format: str | None = None
    """Quantises a float checkpoint as it loads. This and the next three are as for `quantize`."""
    scale: str | None = None
    group_size: int | None = None
    zero_point: bool = False
    ignore: list[str] = []
    """Shell patterns of vLLM's modules that `format` leaves in floats."""
    quantize_a: str | None = AS_STORED
    """A format for the activations of quantised weights; or None, to keep them in 16 bits."""

    @classmethod
    def of(cls, additional: Any) -> Self:
        given = additional.get(NAME, {}) if isinstance(additional, dict) else {}
        return validated(cls, given, f'--additional-config "{NAME}": ')

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format is not None:
            self.quantized(torch.empty(1, WIDEST_GROUP, device="meta"))
        elif needless := self.model_fields_set & {"scale", "group_size", "zero_point", "ignore"}:
            raise ValueError(f"{min(needless)} needs a format")
        if self.quantize_a not in (None, AS_STORED):
            quantized_named(self.quantize_a, "quantize_a")
        return self

    def quantizes(self, module: str) -> bool:
        """Whether a module in floats is to be quantised."""
        left = (*ROUTERS, *self.ignore)
        return self.format is not None and not any(fnmatchcase(module, pattern) for pattern in left)

    def quantized(self, weight: torch.Tensor) -> Any:
        assert self.format is not None
        return quantize(
            weight, self.format, scale=self.scale, group_size=self.group_size, zero_point=self.zero_point
        )

    def try_cuts(self, whole: Loaded, k: int, share: int) -> Loaded:
        """A rank's share of the K columns of a module on the meta device. Raises unless each can have one."""
        shares = [self.applied(cut(whole, columns=slice(at, at + share))) for at in range(0, k, share)]
        return shares[0]

    def applied(self, loaded: Loaded) -> Loaded:
        """A rank's part of a module, with the weight and the activations that the user asked for."""
        if self.format is not None:
            loaded = loaded._replace(weight=self.quantized(cast(torch.Tensor, loaded.weight)))
        asked = self.quantize_a
        if asked == AS_STORED or isinstance(loaded.weight, torch.Tensor):
            return loaded
        if asked is not None:
            named(asked).check_k(loaded.weight.shape[-1])
            if (asked := named(asked).name) == loaded.activations.quantize_a:
                return loaded
        return loaded._replace(a_scale=None, activations=Activations(asked))
