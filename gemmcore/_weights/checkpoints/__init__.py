"""Weights in safetensors files.

description.py  from a `quantization_config` to each module's layout; start here
layout.py       a layout as data, and the way from its tensors to a weight
producers/      a reader for each producer's config
unlabelled.py   the layouts that tensors show by their names and types, where there is no config
words.py        integers that are packed into int32 words
files.py        opens the files of a checkpoint
own.py          gemmcore's own layout, which names each weight's format in the file's metadata
"""

import os
from typing import Any

import torch

from gemmcore._base.devices import resolve_device
from gemmcore._base.errors import SpecError
from gemmcore._base.text import printable
from gemmcore._weights.checkpoints import own, unlabelled
from gemmcore._weights.checkpoints.files import opened
from gemmcore._weights.checkpoints.own import save_weights

__all__ = ["load_weight", "save_weights"]


def load_weight(path: str | os.PathLike[str], name: str, device: torch.device | str = "cpu") -> Any:
    """Read one weight from a safetensors file, or from a folder of them.

    `name` is the layer's, as in "model.layers.0.mlp.down_proj", or its weight tensor's. The result is a
    `Quantized`, or a tensor if the weight has no scale.
    """
    where = resolve_device(device)
    if not isinstance(name, str):
        raise SpecError(f"name is {name!r}; it must be a string")
    try:
        with opened(path, device=where) as checkpoint:
            saved = own.Contents(checkpoint)
            key = saved.key_of(name) or unlabelled.find(checkpoint, name)
            weight = saved.read(key)
            return unlabelled.read(checkpoint, key) if weight is None else weight
    except SpecError as error:
        raise SpecError(printable(str(error))) from None  # it quotes the file's names
