"""Weights in safetensors files.

layers.py       the layers of a checkpoint on disk; start here
description.py  from a `quantization_config` to each layer's layout
layout.py       a layout as data, and the way from its tensors to a weight
producers/      a reader for each producer's config
unlabelled.py   the layouts that tensors show by themselves, where there is no config
words.py        integers that are packed into int32 words
files.py        the files of a checkpoint, and its index
own.py          gemmcore's own layout, which names each weight's format in the file's metadata
"""

import os
from pathlib import Path
from typing import Any

import torch

from gemmcore._base.devices import resolve_device
from gemmcore._base.errors import SpecError
from gemmcore._base.text import printable
from gemmcore._weights.checkpoints import own
from gemmcore._weights.checkpoints.files import safetensors_in
from gemmcore._weights.checkpoints.layers import Layers, layer_of
from gemmcore._weights.checkpoints.own import save_weights
from gemmcore.formats import Matrix

__all__ = ["load_weight", "save_weights"]


def load_weight(path: str | os.PathLike[str], name: str, device: torch.device | str = "cpu") -> Any:
    """Read one weight from a safetensors file, or from a folder of them.

    `name` is the layer's, as in "model.layers.0.mlp.down_proj", or its weight tensor's. The result is a
    `Quantized`, or a tensor if the weight has no scale. The folder's `quantization_config` says what the
    tensors mean. Raises `SpecError` naming any tensor or setting that the result could not honour.
    """
    where = resolve_device(device)
    if not isinstance(name, str):
        raise SpecError(f"name is {name!r}; it must be a string")
    try:
        layers = Layers(path, where)
        if (weight := _weight(layers, name)) is not None:
            return weight
        for file in safetensors_in(layers.folder) if Path(path).expanduser().is_dir() else ():
            is_unlisted = file not in layers.checkpoint.catalogue.files
            if is_unlisted and (weight := _weight(Layers(file, where), name)) is not None:
                return weight
        raise layers.missing(name)
    except SpecError as error:
        raise SpecError(printable(str(error))) from None  # it quotes the file's names


def _weight(layers: Layers, name: str) -> Matrix | None:
    if (key := own.key_of(layers.checkpoint, name) or layers.find(name)) is None:
        return None
    if (saved := own.read(layers.checkpoint, key)) is not None:
        return saved
    if layers.is_plain(key):
        return layers.tensor(key)
    if (loaded := layers.load(layer_of(key))).smoothing is not None:
        raise SpecError(
            f"{key} has a pre_quant_scale, which multiplies the layer's input and is no part of a weight; "
            "gemmcore.nn.from_pretrained applies it"
        )
    return loaded.weight
