"""One decoder layer's matrices, from safetensors files or the Hugging Face hub."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from gemmcore import BackendUnavailableError, GemmError, SpecError
from gemmcore._base.errors import summarise
from gemmcore._weights.checkpoints.files import INDEX, checkpoint_of
from gemmcore.formats import FLOATS, PLAIN


@dataclass(frozen=True)
class Matrix:
    """A linear layer's tensors."""

    name: str
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    inputs: torch.Tensor | None = None
    """Recorded activations, [tokens, K]."""


def load_layer(model: str, layer: int) -> list[Matrix]:
    """Read a layer of a file, a folder or a model on the hub, fetching only the files that hold it."""
    try:
        tensors = _read(_files(model, layer), layer)
    except ImportError as error:
        raise BackendUnavailableError(f"{error}. Run `pip install huggingface-hub`.") from None
    except GemmError:
        raise
    except Exception as error:
        raise SpecError(f"cannot read the model {model!r}: {summarise(error)}") from None

    matrices = []
    for name, weight in sorted(tensors.items()):
        if weight.dim() == 2 and weight.numel() and not name.endswith(".input"):
            if PLAIN.get(weight.dtype) not in FLOATS:
                raise SpecError(f"{name} in {model} is {weight.dtype}; the demo takes {', '.join(FLOATS)}")
            stem = name.removesuffix(".weight")
            matrices.append(Matrix(stem, weight, tensors.get(f"{stem}.bias"), tensors.get(f"{stem}.input")))
    if not matrices:
        raise SpecError(f"{model} has no matrix in layer {layer}")
    return matrices


def _files(model: str, layer: int) -> list[Path]:
    path = Path(model).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return sorted(path.glob("*.safetensors"))
    if path.suffix == ".safetensors" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise SpecError(f"there is no file or folder {model}")
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(model, name))

    try:
        return [fetch("model.safetensors")]
    except errors.EntryNotFoundError:
        shards = json.loads(fetch(INDEX).read_bytes())["weight_map"]
        return [fetch(shard) for shard in sorted({shards[name] for name in _in_layer(shards, layer)})]


def _read(files: list[Path], layer: int) -> dict[str, torch.Tensor]:
    checkpoint = checkpoint_of(*files)
    return {name: checkpoint.read(name) for name in _in_layer(checkpoint.homes, layer)}


def _in_layer(names: Iterable[str], layer: int) -> list[str]:
    """The names whose first number is the layer's; all of them, if none has a number."""
    numbers = {
        name: next((int(part) for part in name.split(".") if part.isdecimal()), None) for name in names
    }
    unnumbered = set(numbers.values()) == {None}
    return [name for name, number in numbers.items() if unnumbered or number == layer]
