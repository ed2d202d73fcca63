"""Weights in safetensors files, as each producer lays them out."""

import contextlib
import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from gemmcore._base.devices import resolve_device
from gemmcore._base.errors import SpecError, summarise
from gemmcore._base.files import WriteError, replacing
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import Prepared
from gemmcore.formats._names import DTYPES, FLOATS, FORMATS, QUANTIZED
from gemmcore.formats._plain import check_tensor
from gemmcore.formats._quantized import Matrix, Quantized, plain, scale_shape

VERSION_KEY, VERSION = "gemmcore_weights_version", "1"

# What follows a layer's name: the data's suffix, and those that its scale may have.
LAYOUTS = {
    ".weight_packed": (".weight_scale",),  # compressed-tensors
    ".weight": (".weight_scale", ".weight_scale_inv"),  # Quark and FP8; DeepSeek
    "_blocks": ("_scales",),  # gpt-oss
    ".blocks": (".scales",),  # its original release
    "": ("_scale", "_scale_inv"),  # a tensor with a name of its own
}
# With one of these beside it, a weight does not mean stored value × scale.
FOREIGN = ("_zero_point", "_scale_2", "_global_scale", "_g_idx")

_FORMAT_OF = {DTYPES[name]: name for name in QUANTIZED} | {torch.float4_e2m1fn_x2: "mxfp4"}


def load_weight(path: str | os.PathLike[str], name: str, device: torch.device | str = "cpu") -> Any:
    """One weight from a safetensors file, or a folder of them: a `Quantized`, or a tensor if it has no scale.

    `name` is the layer's, as in "model.layers.0.mlp.down_proj", or its weight tensor's.
    """
    where = resolve_device(device)
    if not isinstance(name, str):
        raise SpecError(f"name is {name!r}; it must be a string")
    with opened(path) as homes:
        key, scale_keys = _find(homes, name, path)

        def read(key: str) -> torch.Tensor:
            tensor: torch.Tensor = homes[key].get_tensor(key)
            return tensor.to(where, copy=True)  # a file's tensors lie at any offset in its mapping

        try:
            return _weight(key, read(key), {each: read(each) for each in scale_keys})
        except SpecError as error:
            raise SpecError(f"{' and '.join([key, *scale_keys])} in {path}: {error}") from None


def save_weights(path: str | os.PathLike[str], weights: Mapping[str, Matrix | Prepared]) -> None:
    """Write a safetensors file that `load_weight` reads by the same names. It holds the plain layout."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if not (isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights)):
        raise SpecError(f"weights is a {type(weights).__name__}; it must map names to weights")
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in weights.items():
        matrix = plain(unwrap(weight))
        if isinstance(matrix, Quantized):
            key = name if name.rpartition(".")[2] == "weight" else f"{name}.weight"
            parts = {key: matrix.data, f"{key}_scale": matrix.scale}
        else:
            check_tensor(name, matrix)
            parts = {name: matrix}
        if taken := parts.keys() & tensors.keys():
            raise SpecError(f"two weights would be saved as {taken.pop()}; rename one")
        for key, part in parts.items():
            tensors[key] = part.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    try:
        with replacing(Path(path).expanduser()) as partial:
            save_file(tensors, partial, {"format": "pt", VERSION_KEY: VERSION})
    except WriteError as error:
        raise SpecError(str(error)) from None
    except SafetensorError as error:
        raise SpecError(f"cannot write {path}: {summarise(error)}") from None


@contextlib.contextmanager
def opened(*paths: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Each tensor's name, with the open file that holds it. A folder stands for its safetensors files."""
    from safetensors import SafetensorError, safe_open

    homes: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for path in (Path(each).expanduser() for each in paths):
            files = sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]
            if not files or not path.exists():
                raise SpecError(f"there is no {'.safetensors file in' if path.exists() else 'file'} {path}")
            for file in files:
                try:
                    handle = stack.enter_context(safe_open(file, "pt"))
                except (OSError, SafetensorError) as error:
                    raise SpecError(f"{file} is not a whole safetensors file: {error}") from None
                if (version := (handle.metadata() or {}).get(VERSION_KEY, VERSION)) != VERSION:
                    raise SpecError(f"{file} has version {version!r} of gemmcore's layout; update gemmcore")
                if repeated := homes.keys() & handle.keys():
                    raise SpecError(f"{min(repeated)} is in {file.name} and in another file; name one file")
                homes |= dict.fromkeys(handle.keys(), handle)
        yield homes


def _find(homes: Mapping[str, object], name: str, path: object) -> tuple[str, list[str]]:
    """The keys of the data and of its scales."""
    dotted = {f".{key}": key for key in homes}  # so that a bare "weight" belongs to the layer ""
    given = f".{name}".rstrip(".")
    stems = [given, *(given.removesuffix(suffix) for suffix in LAYOUTS)]
    candidates = [(stem, suffix) for stem in stems for suffix in LAYOUTS if stem + suffix in dotted]
    if not candidates:
        near = difflib.get_close_matches(name, list(homes), cutoff=0)
        raise SpecError(f"{path} has no weight {name!r}; the nearest names are {near}")
    exact = [each for each in candidates if "".join(each) == given]
    stem, suffix = max(exact or candidates, key=lambda each: len(each[1]))
    for each in FOREIGN:
        if foreign := dotted.get(stem + suffix.removesuffix("_packed") + each):
            raise SpecError(f"{path} has {foreign}, so {name} is in a format that gemmcore does not have")
    return dotted[stem + suffix], [dotted[stem + each] for each in LAYOUTS[suffix] if stem + each in dotted]


def _weight(key: str, data: torch.Tensor, scales: dict[str, torch.Tensor]) -> Matrix:
    if not scales and data.dtype in FORMATS and not key.endswith("_packed"):
        return data
    if len(scales) != 1:
        raise SpecError(f"{data.dtype} data needs one tensor of scales, such as weight_scale")
    if data.dtype not in _FORMAT_OF:
        raise SpecError(f"data is {data.dtype}; with a scale it must be {' or '.join(map(str, _FORMAT_OF))}")
    ((scale_key, scale),), name = scales.items(), _FORMAT_OF[data.dtype]
    if key.endswith("blocks") and data.dim() == scale.dim() + 1 and data.shape[-1] == 16:
        data = data.flatten(-2)
    if name != "mxfp4" and FORMATS.get(scale.dtype) in FLOATS:
        scale = scale.float()
    if scale_key.endswith("_inv") and scale.shape != (wanted := scale_shape(data.shape, "block")):
        raise SpecError(f"scale has shape {list(scale.shape)}; blocks of 128 × 128 need {list(wanted)}")
    return Quantized(data, scale, name)  # type: ignore[arg-type]
