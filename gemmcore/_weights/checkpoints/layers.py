"""The layers of a checkpoint on disk: which tensors belong to each, and what they mean."""

import difflib
import functools
import os
from collections.abc import Collection
from pathlib import Path

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints import unlabelled
from gemmcore._weights.checkpoints.description import CACHE_SCALES, Description, description_in
from gemmcore._weights.checkpoints.files import checkpoint_at
from gemmcore._weights.checkpoints.layout import Loaded
from gemmcore.formats import PLAIN

_CODES = (".weight_packed", ".qweight", ".weight", "_blocks", ".blocks")
"""What follows a layer's name in the key of its codes. A stack of experts may have none of them."""
_BESIDE_A_STACK = (
    "_scale",
    "_scale_inv",
    "_scale_2",
    "_zero_point",
    "_global_scale",
    "_g_idx",
    "_zero",
    "_order",
)
_CHANGE_ANY_WEIGHT = ("pre_quant_scale", "input_rotation", "_input.weight", "SCB", "absmax")
"""The endings of tensors that change the meaning even of a weight in floats."""
_OF_AN_UNNAMED_LAYER = ("weight", "qweight", "qzeros", "scales", "g_idx", "blocks", "input_")


class Layers:
    """A safetensors file or a folder of them, with the config beside it. Layers have the files' names."""

    def __init__(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        self.checkpoint = checkpoint_at(path, device)
        place = Path(path).expanduser()
        self.folder = place if place.is_dir() else place.parent

    @property
    def keys(self) -> Collection[str]:
        """Those of all the tensors."""
        return self.checkpoint.homes.keys()

    @functools.cached_property
    def description(self) -> Description | None:
        """What the folder's `quantization_config` says, if it has one."""
        return description_in(self.folder, self.keys)

    @functools.cached_property
    def quantized(self) -> list[str]:
        """The layers, and stacks of experts, that are stored quantised."""
        return [layer_of(key) for key in self.keys if self._holds_codes(key)]

    def tensor(self, key: str) -> torch.Tensor:
        """One tensor, as it is stored."""
        return self.checkpoint.read(key)

    def find(self, name: str) -> str | None:
        """The key of a weight's data, from that key or the name of its layer."""
        stem = layer_of(name.rstrip("."))
        keys = (name, *(_joined(stem, ending) for ending in _CODES), stem)
        return next((key for key in keys if key in self.keys), None)

    def keys_of(self, layer: str) -> dict[str, str]:
        """The keys of a layer's tensors, by their names within it. Its bias and a KV cache's are left out."""
        if layer in self.keys:
            beside = [(f"weight{ending}", layer + ending) for ending in ("", *_BESIDE_A_STACK)]
            beside += [
                (name, f"{layer}_{name}") for name in ("weight_scale", "weight_scale_2", "input_scale")
            ]
            return {name: key for name, key in beside if key in self.keys}
        if f"{layer}_blocks" in self.keys:
            return {name: key for name in ("blocks", "scales") if (key := f"{layer}_{name}") in self.keys}
        prefix = _joined(layer, ".")
        found = {key.removeprefix(prefix): key for key in self.checkpoint.catalogue.starting(prefix)}
        return {
            name: key
            for name, key in found.items()
            if name not in ("bias", *CACHE_SCALES)
            and (layer or name.startswith((*_OF_AN_UNNAMED_LAYER, *_CHANGE_ANY_WEIGHT)))
        }

    def is_plain(self, key: str) -> bool:
        """Whether a tensor means just what it holds."""
        if (dtype := self.checkpoint.meta(key).dtype) not in PLAIN or key.endswith(("_packed", "qweight")):
            return False
        beside = self.keys_of(layer_of(key)).keys() - {"weight"}
        return not any(map(_changes_floats, beside)) if dtype.is_floating_point else not beside

    def load(self, layer: str) -> Loaded:
        """A quantised layer. Raises `SpecError` naming any tensor or setting that cannot be honoured."""
        keys = self.keys_of(layer)
        layout = self.description.layout(layer) if self.description else None
        tensors = {name: self.tensor(key) for name, key in keys.items()}
        with self.checkpoint.blaming(*keys.values() or [layer]):
            return layout.read(tensors) if layout else unlabelled.read(tensors)

    def missing(self, name: str) -> SpecError:
        """The error for a name that no weight has."""
        near = ", ".join(difflib.get_close_matches(name, list(self.keys), cutoff=0))
        return SpecError(
            f"{self.checkpoint.source} has no weight {name!r}; the nearest names are {near or 'none'}"
        )

    def _holds_codes(self, key: str) -> bool:
        if f".{key}".endswith(_CODES):
            return not self.is_plain(key)
        meta = self.checkpoint.meta(key)
        return meta.itemsize == 1 and meta.dim() > 1 and len(self.keys_of(key)) > 1 and "scale" not in key


def layer_of(key: str) -> str:
    """The layer whose codes have this key. A bare "weight" belongs to the layer with no name."""
    dotted = f".{key}"
    return next((dotted.removesuffix(each) for each in _CODES if dotted.endswith(each)), dotted)[1:]


def _joined(layer: str, ending: str) -> str:
    return layer + ending if layer else ending.removeprefix(".")


def _changes_floats(name: str) -> bool:
    if name.removeprefix("weight") in _BESIDE_A_STACK:
        return True
    is_a_childs = name.count(".") > name.count("weight")
    return name.endswith(_CHANGE_ANY_WEIGHT) and not is_a_childs
