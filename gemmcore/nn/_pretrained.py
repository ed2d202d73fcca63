"""From a checkpoint to a transformers model on gemmcore's layers."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gemmcore._base.errors import BackendUnavailableError, SpecError
from gemmcore._weights.checkpoints.description import CONFIG_FILES, describe
from gemmcore._weights.checkpoints.files import json_in
from gemmcore.nn._convert import Filter
from gemmcore.nn._options import Options

CHECKPOINT = "checkpoint"
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    quantize_a: str | None = CHECKPOINT,
    filter: Filter | None = None,
    scale: str | None = None,
    group_size: int | None = None,
    zero_point: bool = False,
    a_scale: str | torch.Tensor | None = None,
    batch_invariant: bool = False,
    **options: Any,
) -> Any:
    """Load a transformers model onto gemmcore's layers, from the Hugging Face hub or a folder.

    The checkpoint may be quantised by any producer that `load_weight` reads, and keeps its formats.

    format:     quantises a float checkpoint as it loads, one layer at a time
    quantize_a: by default activations are quantised as the checkpoint says. None keeps them in 16 bits
    options:    go to transformers' `from_pretrained`: `device_map`, `dtype`, `revision` and so on
    The other keywords are `convert`'s.
    """
    follows = quantize_a == CHECKPOINT
    own = Options(
        format, scale, group_size, zero_point, None if follows else quantize_a, a_scale, batch_invariant
    )
    if not isinstance(name_or_folder, str | os.PathLike):
        raise SpecError(f"name_or_folder is {name_or_folder!r:.60}; to change a loaded model, use convert")
    if unwanted := {"quantization_config", "gguf_file"} & options.keys():
        raise SpecError(f"from_pretrained takes no {min(unwanted)}; format= says how to quantise")
    try:
        from gemmcore.nn._transformers import loading
    except ImportError as error:
        message = f"from_pretrained needs transformers 5.17 or later ({error})"
        raise BackendUnavailableError(f"{message}. Run `pip install 'gemmcore[models]'`.") from None

    source, wants_details = located(name_or_folder), options.pop("output_loading_info", False)
    config, stored, options = configured(source, options)
    if stored is not None:
        describe(stored)  # to refuse before the download
    request = loading.Config(loading.Request(own, follows, filter, stored))
    model, details = model_class(config).from_pretrained(
        source, config=config, quantization_config=request, output_loading_info=True, **options
    )
    model.hf_quantizer.finish(set(details["missing_keys"]))
    return (model, details) if wants_details else model


def located(name_or_folder: str | os.PathLike[str]) -> str:
    """A folder's path, or a name on the hub. Raises `SpecError` for what can be neither."""
    path, name = Path(name_or_folder).expanduser(), os.fspath(name_or_folder)
    if path.is_dir():
        return str(path)
    if path.exists():
        raise SpecError(f"{path} is a file; give the checkpoint's folder")
    if not HUB_NAME.fullmatch(name):
        raise SpecError(f"there is no folder {path}")
    return name


def configured(source: str, options: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The model's config, its `quantization_config` apart from that, and the options that are left."""
    import transformers

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    left = dict(options)
    kept = {name: left.pop(name) for name in ("dtype", "torch_dtype", "trust_remote_code") if name in left}
    config = copy.deepcopy(left.pop("config", source))
    if not isinstance(config, transformers.PreTrainedConfig):
        trust = kept.get("trust_remote_code")
        config, left = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust, **left
        )
        left.pop("name_or_path", None)

    places = config, config.get_text_config(decoder=True)
    found = [
        vars(each).pop(name, None)
        for each in places
        for name in ("quantization_config", "compression_config")
    ]
    stored: Any = next(filter(None, found), None)
    for name in CONFIG_FILES[1:] if stored is None else ():
        absent = {f"_raise_exceptions_for_{each}": False for each in ("missing_entries", "connection_errors")}
        if file := transformers.utils.cached_file(source, name, **hub, **absent):
            stored = json_in(Path(file))
            break
    return config, stored.to_dict() if hasattr(stored, "to_dict") else stored, left | hub | kept


def model_class(config: Any) -> Any:
    """The class that saved the checkpoint, if transformers has it; or else the one that generates text."""
    import transformers

    classes = (getattr(transformers, name, None) for name in config.architectures or ())
    fitting = (each for each in classes if getattr(each, "config_class", None) is type(config))
    return next(fitting, transformers.AutoModelForCausalLM)
