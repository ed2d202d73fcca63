"""From a `quantization_config` to the layers of a checkpoint: what every loader shares.

    description = describe(config["quantization_config"], keys)   # or description_in(folder)
    layout = description.layout("model.layers.0.mlp.down_proj", "Linear")

`layout` is None for a module that stays in floats. Otherwise:

    layout.recipe           the format, its groups, and how the activations are quantised
    layout.tensors          {"qweight": Stored, ...}: each has `shape(n, k)`, `dtypes` and `aliases`
    layout.read(tensors)    {"qweight": tensor, ...} to Loaded(weight, a_scale, smoothing, activations)

Give `read` every tensor of the module but its bias, as the file has it, and it refuses those that it does not
know. It works on any device, and on the meta device tells the weight's parts. To shard a layer, read all of
it and cut the `Quantized`.

Modules have the names that the files have. So ask for each expert, as "...experts.3.up_proj", or for a stack
that is stored as one, as "...experts.gate_up_proj".

Whatever cannot be honoured is a `SpecError` that names it: from `describe` if it concerns the whole
checkpoint, and from `layout` or `read` if it concerns one layer.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.files import json_in, until_changed
from gemmcore._weights.checkpoints.layout import Layout
from gemmcore._weights.checkpoints.producers import READERS, UNSUPPORTED, Reader

CACHE_SCALES = (
    *("k_scale", "v_scale", "q_scale", "prob_scale", "kv_scale", "output_scale"),
    *("k_zero_point", "v_zero_point", "output_zero_point"),
)
"""The last words of tensors that belong to a quantised KV cache. They do not bear on any weight."""


@dataclass(frozen=True)
class Description:
    """A quantised checkpoint."""

    method: str
    """Its `quant_method`, such as "gptq"."""
    reader: Reader
    keys: Collection[str] = ()

    def layout(self, name: str, classes: str | Iterable[str] = "Linear") -> Layout | None:
        """How a module is stored, or None if it is in floats. `classes` names its class, and any bases."""
        if self._is_stored_in_floats(name):
            return None
        try:
            return self.reader.layout(name, (classes,) if isinstance(classes, str) else tuple(classes))
        except SpecError as error:
            raise SpecError(f"{name} ({self.method}): {error}") from None

    def _is_stored_in_floats(self, name: str) -> bool:
        """Some producers leave routers and other layers out without a word in the config."""
        scales = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight", "qweight", "weight_packed")
        return f"{name}.weight" in self.keys and not any(f"{name}.{each}" in self.keys for each in scales)


def method_of(config: Mapping[str, Any]) -> str | None:
    """The `quant_method` of a config. The files that producers write beside `config.json` may lack one."""
    if "quantization" in config or "quant_algo" in config:
        return "modelopt"
    if (method := config.get("quant_method")) is not None:
        return str(getattr(method, "value", method)).lower()
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "awq" if "w_bit" in config else "gptq" if "desc_act" in config else None


def describe(config: Mapping[str, Any], keys: Collection[str] = ()) -> Description:
    """The checkpoint that a `quantization_config` describes.

    Give the `keys` of its tensors, as a set, if you can: GPTQ and AWQ do not list all that is in floats.
    """
    if not isinstance(config, Mapping):
        raise SpecError(f"quantization_config is a {type(config).__name__}; it must be a mapping")
    if (method := method_of(config)) not in READERS:
        what = f"{method!r:.60}" + (f" ({UNSUPPORTED[method]})" if method in UNSUPPORTED else "")
        raise SpecError(f"gemmcore does not read the quant_method {what}; it reads {', '.join(READERS)}")
    try:
        return Description(method, READERS[method](config), keys)
    except SpecError as error:
        raise SpecError(f"quantization_config ({method}): {error}") from None


CONFIG_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""Where a folder may have its config: transformers' file, and then ModelOpt's, GPTQ's and AWQ's."""


def config_in(folder: Path) -> Mapping[str, Any] | None:
    """The `quantization_config` of a folder, from whichever file has it."""
    return _config_among(*_config_files(folder))


def description_in(folder: Path, keys: Collection[str] = ()) -> Description | None:
    """The checkpoint in a folder, or None if no file there says that it is quantised."""
    found = _described(*_config_files(folder))
    return found and replace(found, keys=keys)


def _config_files(folder: Path) -> list[Path]:
    return [folder / name for name in CONFIG_FILES if (folder / name).is_file()]


@until_changed
def _described(*files: Path) -> Description | None:
    return None if (config := _config_among(*files)) is None else describe(config)


def _config_among(*files: Path) -> Mapping[str, Any] | None:
    for file in files:
        found = json_in(file)
        if file.name != CONFIG_FILES[0]:
            return found
        for place in (found, found.get("text_config")):
            if isinstance(place, dict) and (
                config := place.get("quantization_config") or place.get("compression_config")
            ):
                return config  # type: ignore[no-any-return]
    return None
