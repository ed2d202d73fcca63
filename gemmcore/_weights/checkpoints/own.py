"""gemmcore's own layout of a safetensors file, which holds a weight of any registered format.

A bare tensor lies under its name. The codes of a quantised weight `up` lie under `up.weight`, and each part
under `up.weight_<part>`. From version 2 the metadata has a JSON table of the quantised weights, so that
nothing is inferred from names or types:

    {"up": {"format": "fp8_e4m3", "scaling": "row",
            "data": "up.weight", "parts": {"scale": "up.weight_scale"}}}

Version 1 has no table. Its quantised weights are read as other producers' are.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError

from gemmcore._base.errors import SpecError, summarise
from gemmcore._base.files import WriteError, replacing
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.checkpoints.files import Checkpoint, header_of, until_changed
from gemmcore._weights.prepare import Prepared
from gemmcore.formats import PLAIN, Matrix, Quantized, assembled, named, plain
from gemmcore.formats._plain import check_tensor

VERSION_KEY, VERSION = "gemmcore_weights_version", "2"
TABLE_KEY = "gemmcore_weights"
_RESERVED = "__metadata__"  # safetensors keeps the metadata under this key, beside the tensors'


class Record(BaseModel):
    """A quantised weight: its format, and the keys of its tensors."""

    format: str
    scaling: str | None
    data: str
    parts: dict[str, str]


_TABLE = TypeAdapter(dict[str, Record])


def save_weights(path: str | os.PathLike[str], weights: Mapping[str, Matrix | Prepared]) -> None:
    """Write a safetensors file that `load_weight` reads by the same names.

    A prepared weight is saved in its plain layout. The file is replaced only once the new one is whole.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if not (isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights)):
        raise SpecError(f"weights is a {type(weights).__name__}; it must map names to weights")
    tensors: dict[str, torch.Tensor] = {}
    table: dict[str, Record] = {}
    for name, weight in weights.items():
        if name == _RESERVED or name.encode(errors="replace").decode() != name:
            raise SpecError(f"a safetensors file cannot hold the name {name!r}; rename that weight")
        if isinstance(matrix := plain(unwrap(weight)), Quantized):
            table[name] = record = _record(name, matrix)
            own = dict(zip([record.data, *record.parts.values()], matrix.tensors, strict=True))
        else:
            check_tensor(repr(name), matrix)
            own = {name: matrix}
        if taken := (own.keys() | {name}) & tensors.keys() | own.keys() & (table.keys() - {name}):
            raise SpecError(f"two weights would be saved as {min(taken)!r}; rename one")
        for key, tensor in own.items():
            tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    metadata = {"format": "pt", VERSION_KEY: VERSION, TABLE_KEY: _TABLE.dump_json(table).decode()}
    try:
        with replacing(Path(path).expanduser()) as partial:
            save_file(tensors, partial, metadata)
    except WriteError as error:
        raise SpecError(str(error)) from None
    except SafetensorError as error:
        raise SpecError(f"cannot write {path}: {summarise(error)}") from None


def _record(name: str, matrix: Quantized) -> Record:
    key = _data_key(name)
    parts = {part: f"{key}_{part}" for part in matrix.parts}
    return Record(format=matrix.format, scaling=matrix.scaling, data=key, parts=parts)


def _data_key(name: str) -> str:
    return name if _is_weight(name) else f"{name}.weight"


def _is_weight(key: str) -> bool:
    return key.rpartition(".")[2] == "weight"


def key_of(checkpoint: Checkpoint, name: str) -> str | None:
    """The key of the weight that `save_weights` wrote under exactly this name, if it did."""
    keys = {name} if name in checkpoint.homes and _version(checkpoint, name) else set()
    if (key := _data_key(name)) in checkpoint.homes and key in (table := _table(checkpoint, key)):
        keys |= {key} if table[key][0] == name else set()
    if len(keys) > 1:
        raise SpecError(f"two files in {checkpoint.source} have a weight {name!r}; name one file")
    return keys.pop() if keys else None


def read(checkpoint: Checkpoint, key: str) -> Matrix | None:
    """The weight whose data has this key, or None if it is for the producers' readers."""
    if (version := _version(checkpoint, key)) is None:
        return None
    if key in (table := _table(checkpoint, key)):
        with checkpoint.blaming(key):
            return _quantized(checkpoint, table[key][1])
    dtype = checkpoint.meta(key).dtype
    may_be_codes = version != VERSION and _is_weight(key) and not dtype.is_floating_point
    return checkpoint.read(key) if dtype in PLAIN and not may_be_codes else None


def _version(checkpoint: Checkpoint, key: str) -> str | None:
    return header_of(checkpoint.homes[key]).metadata.get(VERSION_KEY)


def _table(checkpoint: Checkpoint, key: str) -> dict[str, tuple[str, Record]]:
    """The names and records of the file that has this key, by the keys of their data."""
    return _table_of(checkpoint.homes[key]) if _version(checkpoint, key) not in (None, "1") else {}


@until_changed
def _table_of(file: Path) -> dict[str, tuple[str, Record]]:
    metadata = header_of(file).metadata
    if (version := metadata[VERSION_KEY]) != VERSION:
        raise SpecError(f"{file} has version {version!r} of gemmcore's layout; update gemmcore")
    try:
        table = _TABLE.validate_json(metadata.get(TABLE_KEY, ""))
    except ValidationError:
        raise SpecError(
            f"{file} has version {version!r} of gemmcore's layout, but its table of weights is damaged"
        ) from None
    return {record.data: (name, record) for name, record in table.items()}


def _quantized(checkpoint: Checkpoint, record: Record) -> Quantized:
    own = named(record.format)
    described = own.parts(record.scaling)
    if not described or [part.name for part in described] != list(record.parts):
        raise SpecError(
            f"it was saved with the scaling {record.scaling!r} and the parts {list(record.parts)}, "
            f"which {own.name} does not have here; install the plugin's version that saved it"
        )
    if missing := [key for key in record.parts.values() if key not in checkpoint.homes]:
        raise SpecError(f"the tensor {min(missing)} is missing")
    parts = {name: checkpoint.read(key) for name, key in record.parts.items()}
    found = Quantized(checkpoint.read(record.data), format=own.name, **parts)
    # A shape may fit two scalings, which differ once the matrix is a shard of a larger one.
    if all(part.shape(found.shape) == found.parts[part.name].shape for part in described):
        return assembled(found.data, found.scale, own.name, record.scaling, *found.tensors[2:])
    return found
