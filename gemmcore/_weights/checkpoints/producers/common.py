"""What the readers share: their base, matching names, and the tensors that several producers store alike."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import validated
from gemmcore._weights.checkpoints.layout import (
    FLOAT_TYPES,
    WIDEST_GROUP,
    Activations,
    Cut,
    Layout,
    Recipe,
    Stored,
)

MX_BLOCK, NVFP4_BLOCK = 32, 16
INTEGER_GROUPS = (32, 64)
"""Besides the multiples of `WIDEST_GROUP`."""

LINEAR_CLASSES = ("Linear", "Conv1D")


class Settings(BaseModel):
    """Part of a config. Producers also record how they calibrated, which does not bear on the meaning."""

    model_config = ConfigDict(frozen=True, extra="ignore", protected_namespaces=())


class Reader(Settings):
    """A producer's config."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """The reader for a config. A `SpecError` names a setting that it cannot honour."""
        return validated(cls, dict(config))

    @abstractmethod
    def layout(self, name: str, classes: Sequence[str]) -> Layout | None:
        """How the module with this name and these classes is stored, or None if it is in floats."""


def refuse(settings: Settings, **meanings: str) -> None:
    """Raise if one of these settings, which would change what the weights mean, is in use."""
    for name, meaning in meanings.items():
        if getattr(settings, name):
            raise ValueError(f"{name} is set, and gemmcore does not apply {meaning}")


def is_linear(classes: Sequence[str]) -> bool:
    return any(each in LINEAR_CLASSES for each in classes)


def is_head(name: str) -> bool:
    return name.rpartition(".")[2] in ("lm_head", "embed_out")


def matches(pattern: str, name: str) -> bool:
    """Whether a regular expression from a config matches the start of a name."""
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise SpecError(f"the pattern {pattern!r:.80} is not a regular expression: {error}") from None


def is_listed(name: str, entries: Iterable[str] | None) -> bool:
    """Whether an entry is some whole words of the name, or a pattern that matches its first words."""
    return any(
        f".{each.strip('.')}." in f".{name}." or matches(rf"(?:{_with_wildcard(each)})(?:\.|$)", name)
        for each in entries or ()
    )


def _with_wildcard(entry: str) -> str:
    return f".{entry}" if entry.startswith("*") else entry


def integer_recipe(bits: int, group_size: int | None, **options: Any) -> Recipe:
    """The recipe for integers in groups, or per channel if the size is None or -1."""
    if bits not in (4, 8):
        raise SpecError(f"gemmcore does not read {bits}-bit integers, only those of 4 and 8 bits")
    size = None if group_size == -1 else group_size
    if size is not None and size not in INTEGER_GROUPS and (size <= 0 or size % WIDEST_GROUP):
        raise SpecError(f"group_size is {size}; gemmcore reads 32, 64, multiples of 128, and whole rows")
    return Recipe(f"int{bits}", size, **options)


def fp8_recipe(rows: int | None, group_size: int | None, activations: Activations) -> Recipe:
    """The recipe for FP8 with float scales."""
    if group_size is not None and (group_size <= 0 or group_size % WIDEST_GROUP):
        raise SpecError(f"{group_size} FP8 values along K share a scale; gemmcore reads multiples of 128")
    return Recipe("fp8_e4m3", group_size, rows, activations=activations)


def unmet(what: str) -> Activations:
    """Activations that stay as they are, in place of a recipe that gemmcore does not run."""
    return Activations(unmet=f"gemmcore does not quantise {what}, so they stay in the model's type")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)


def _e8m0(scale: torch.Tensor) -> torch.Tensor:
    """E8M0 bytes, from those or from floats that are powers of two."""
    if scale.dtype not in FLOAT_TYPES:
        return _as_bytes(scale)
    powers = scale.to(torch.float8_e8m0fnu)
    if not (scale.is_meta or torch.equal(powers.float(), scale.float())):
        raise SpecError("the scales of an MX format must be powers of two")
    return _as_bytes(powers)


def float_scale(scale: torch.Tensor) -> torch.Tensor:
    """Floats, from those or from E8M0 bytes."""
    return scale if scale.dtype in FLOAT_TYPES else scale.view(torch.float8_e8m0fnu).float()


_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP4_PAIRS = Stored(
    "data", (Cut("n"), Cut("k", 2)), (torch.uint8, torch.int8, torch.float4_e2m1fn_x2), _as_bytes
)
_BYTES = {"fp8_e4m3": torch.float8_e4m3fn, "mxfp8": torch.float8_e4m3fn, "int8": torch.int8}
_BYTES["fp8_e4m3fnuz"] = torch.float8_e4m3fnuz
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")
STATIC_NAMES = ("input_scale", "activation_scale", "qscale_act", "input_scale_2")

SMOOTHING = {"pre_quant_scale": Stored("smoothing", (Cut("k"),), optional=True)}


def codes_and_scales(recipe: Recipe, data: str = "weight", scale: str = "weight_scale") -> dict[str, Stored]:
    """Codes [N, K] and scales [N, G], as gemmcore holds them. Every scale multiplies, `scale_inv` too."""
    if recipe.format in ("mxfp4", "mxfp8"):
        scales = Stored("scale", recipe.scale_dims, _E8M0 + FLOAT_TYPES, _e8m0)
    elif recipe.format == "nvfp4":
        scales = Stored("scale", recipe.scale_dims, (torch.float8_e4m3fn,))
    else:
        scales = Stored("scale", recipe.scale_dims, FLOAT_TYPES + _E8M0, float_scale)
    codes = _FP4_PAIRS
    if recipe.format in _BYTES:
        codes = Stored("data", (Cut("n"), Cut("k")), (_BYTES[recipe.format],))
    return {
        data: codes,
        scale: replace(scales, aliases=tuple(each for each in SCALE_NAMES if each != scale)),
    }


def static_scale(recipe: Recipe, name: str = "input_scale") -> dict[str, Stored]:
    """The scale of the activations. Some files have one that their recipe does not use."""
    aliases = tuple(each for each in STATIC_NAMES if each != name)
    if recipe.a_scale == "static":
        return {name: Stored("a_scale", (), aliases=aliases)}
    return {name: Stored("unused", (), optional=True, aliases=aliases)}


def must_be_zero(dims: tuple[Cut | int, ...] = ()) -> Stored:
    """The zero point that some files have for a symmetric scheme."""
    dtypes = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, *FLOAT_TYPES)
    return Stored("zeros", dims, dtypes, torch.Tensor.float, optional=True)


def input_zero_point(recipe: Recipe) -> dict[str, Stored]:
    """That of the activations. It means nothing if they stay as they are."""
    stored = must_be_zero()
    return {"input_zero_point": stored if recipe.quantize_a else replace(stored, role="unused")}


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT
