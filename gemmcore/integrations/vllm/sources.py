"""How the checkpoint stores each module, under the names that vLLM's model gives them."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.description import CACHE_SCALES, Description, describe, method_of
from gemmcore._weights.checkpoints.files import meta_tensor
from gemmcore._weights.checkpoints.layout import FLOAT_TYPES, Layout, Loaded, Stored
from gemmcore.formats import Quantized, each_tensor
from gemmcore.formats._format import ORDER

Tensors = Mapping[str, torch.Tensor]

_DUMMY_SCALE = 2.0**-10
_DUMMY_E8M0 = 117  # the same
_DUMMY_ROWS = 128
"""For a module whose size does not matter. It fills every layout's words and blocks."""
_CONTRADICTION = "the config leaves it in floats, but its tensors are quantised"
_METHODS_WITH_CACHE_SCALES = ("compressed-tensors", "modelopt", "quark", "fp8")


class Unreadable(SpecError):
    """A module whose tensors contradict the config. vLLM's own method might load it wrongly."""


@dataclass(frozen=True)
class Source:
    """One module of the checkpoint."""

    name: str
    layout: Layout | None = None
    """None if it is in floats."""
    listed: Tensors | None = None
    """Its tensors on the meta device, if the files' headers list them under a name that vLLM knows."""

    @property
    def expected(self) -> frozenset[str] | None:
        """The names of all its tensors, if they are known before they arrive."""
        if self.layout is None:
            return frozenset({"weight"})
        return None if self.listed is None else frozenset(self.listed)

    @property
    def possible(self) -> frozenset[str]:
        """The names of the tensors that may arrive."""
        if self.expected is not None:
            return self.expected
        assert self.layout is not None
        stored = self.layout.tensors
        return frozenset({"weight", *stored, *(alias for each in stored.values() for alias in each.aliases)})

    def output_dim(self, name: str) -> int | None:
        """Which dimension of a tensor runs along N."""
        own = self.layout.name_of(name) if self.layout else None
        if self.layout is None or own is None:
            return 0 if name == "weight" else None
        stored = self.layout.tensors[own]
        along_n = stored.cut("n")
        return along_n[0] + len(stored.dims) if along_n else None

    def read(self, tensors: Tensors, dtype: torch.dtype) -> Loaded:
        """The whole weight. One in floats is a tensor, of the model's type."""
        try:
            if _is_in_floats(tensors):
                weight: Any = tensors["weight"].to(dtype)
                return Loaded(weight)
            if self.layout is None:
                raise SpecError(_CONTRADICTION)
            return self.layout.read(tensors)
        except SpecError as error:
            raise SpecError(f"{self.name}: {error}") from None

    def on_meta(self, k: int, dtype: torch.dtype) -> Loaded:
        """What `read` will give, as far as that is known before the tensors arrive."""
        try:
            return self.read(self.listed or self.dummy(_DUMMY_ROWS, k, dtype, "meta"), dtype)
        except SpecError as error:
            raise Unreadable(str(error)) from None

    def dummy(self, n: int, k: int, dtype: torch.dtype, device: torch.device | str) -> Tensors:
        """Tensors as the checkpoint would have them for a weight [N, K], with values of no meaning."""
        if self.layout is None:
            return {"weight": torch.randn(n, k, dtype=dtype, device=device) * _DUMMY_SCALE}
        types = {self.layout.name_of(name): each.dtype for name, each in (self.listed or {}).items()}
        tensors = {}
        for name, stored in self.layout.tensors.items():
            if not stored.optional or (stored.role == "smoothing" and name in types):
                usual = dtype if stored.dtypes[0] in FLOAT_TYPES else stored.dtypes[0]
                empty = torch.empty(stored.shape(n, k), dtype=types.get(name, usual), device=device)
                tensors[name] = _filled(empty, stored, self.layout.recipe.group_size or k)
        return tensors


def _is_in_floats(tensors: Tensors) -> bool:
    return tensors.keys() == {"weight"} and tensors["weight"].dtype in FLOAT_TYPES


def _filled(tensor: torch.Tensor, stored: Stored, group_size: int) -> torch.Tensor:
    if stored.role == "groups":
        return tensor.copy_(torch.arange(len(tensor), device=tensor.device).flip(0) // group_size)
    if stored.role in ("data", "zero"):
        tensor.view(torch.uint8).random_(0, 127)  # which is no NaN in FP8
    elif stored.role == "scale" and tensor.dtype in (torch.uint8, torch.float8_e8m0fnu):
        tensor.view(torch.uint8).fill_(_DUMMY_E8M0)
    else:
        tensor.fill_(2 * _DUMMY_SCALE if stored.role == "scale" else 1)
    return tensor


def cut(loaded: Loaded, rows: slice = slice(None), columns: slice = slice(None)) -> Loaded:
    """A rank's part, in memory of its own."""
    weight: Any = loaded.weight[..., rows, columns]
    weight = each_tensor(lambda each: each.clone(memory_format=torch.contiguous_format), weight)
    smoothing = None if loaded.smoothing is None else loaded.smoothing[..., columns].clone()
    return loaded._replace(weight=weight, smoothing=smoothing)


def as_stored(loaded: Loaded) -> tuple[Loaded, torch.Tensor | None]:
    """Without its act-order, so that K can be cut; and, if it had one, the input of each column."""
    weight = loaded.weight
    if not isinstance(weight, Quantized) or ORDER not in weight.parts:
        return loaded, None
    parts = weight.parts
    order = parts.pop(ORDER).flatten()
    smoothing = None if loaded.smoothing is None else loaded.smoothing[..., order]
    weight = Quantized(weight.data, format=weight.format, **parts)
    return loaded._replace(weight=weight, smoothing=smoothing), order


def largest(scales: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """One static scale for modules that share a GEMM's activations, as vLLM's own methods choose it."""
    given = [each.reshape(()) for each in scales if each is not None]
    return torch.stack(given).amax() if given else None


class Sources:
    """A checkpoint's modules. `headers` has what the safetensors files say of each tensor."""

    def __init__(self, config: Mapping[str, Any] | None, headers: Mapping[str, Mapping[str, Any]]) -> None:
        self._headers = headers
        self._modules: dict[str, dict[str, str]] = {}
        """The keys of each module's tensors, by vLLM's names of the module and of the tensor."""
        self._add({key: key for key in headers})
        self._description: Description | None = None
        self._refusal: str | None = None
        self.method: str | None = None
        if config is not None:
            self.method = method = str(method_of(config)).removeprefix("gpt_oss_")  # vLLM renames that one
            try:
                self._description = describe({**config, "quant_method": method}, headers)
            except SpecError as error:
                self._refusal = str(error)

    @property
    def may_have_cache_scales(self) -> bool:
        if not self._headers:
            return self.method in _METHODS_WITH_CACHE_SCALES
        return any(key.endswith(CACHE_SCALES) for key in self._headers)

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Know the tensors by the names that a model gives them, too."""
        known = {
            f"{module}.{name}": key for module, own in self._modules.items() for name, key in own.items()
        }
        self._add({new: key for old, key in known.items() if (new := new_name(old))})

    def _add(self, keys: Mapping[str, str]) -> None:
        modules: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for known_as, key in keys.items():
            module, _, name = known_as.rpartition(".")
            if name not in ("bias", *CACHE_SCALES):
                modules[module][name] = key
        self._modules |= modules

    def listed(self, module: str) -> Tensors | None:
        """A module's tensors, on the meta device; None if the files have no such module."""
        keys = self._modules.get(module)
        return {name: meta_tensor(key, self._headers[key]) for name, key in keys.items()} if keys else None

    def is_absent(self, module: str) -> bool:
        return bool(self._headers) and module not in self._modules

    def source(self, module: str, kind: str = "Linear") -> Source:
        """Raises `SpecError` if gemmcore cannot read it."""
        listed = self.listed(module)
        if listed is not None and _is_in_floats(listed):
            return Source(module)
        if self._refusal:
            raise SpecError(self._refusal)
        name = next(iter(self._modules[module].values())).rpartition(".")[0] if listed else module
        if self._description and (layout := self._description.layout(name, kind)):
            return Source(name, layout, listed)
        if listed and not ("weight" in listed and listed["weight"].dtype in FLOAT_TYPES):
            raise Unreadable(f"{name}: {_CONTRADICTION}")
        return Source(name)
