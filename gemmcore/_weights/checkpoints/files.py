"""The safetensors files of a checkpoint, as one collection of tensors.

What an index or a file's header says is remembered until that file changes, so reading a model weight by
weight takes linear time. No file stays open or mapped.
"""

import bisect
import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from gemmcore._base.errors import SpecError

T = TypeVar("T")

INDEX = "model.safetensors.index.json"
REMEMBERED_FILES = 256
SETTLED_NS = 50_000_000
"""A file younger than this could be written again within one tick of the file system's clock."""

_LENGTH_BYTES = 8  # a file starts with the length of its header
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
"""By safetensors' names."""


def until_changed(parse: Callable[..., T]) -> Callable[..., T]:
    """Remembers what a function makes of some files, while they stay as they are."""
    remembered = functools.lru_cache(REMEMBERED_FILES)(lambda files, versions: parse(*files))

    def parsed(*files: Path) -> T:
        try:
            states = [file.stat() for file in files]
        except OSError as error:
            raise SpecError(f"cannot read {error.filename}: {error.strerror}") from None
        if any(0 <= time.time_ns() - each.st_ctime_ns < SETTLED_NS for each in states):
            return parse(*files)
        return remembered(files, tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states))

    return parsed


def json_in(file: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"cannot read {file}: {error}") from None
    if not isinstance(found, dict):
        raise SpecError(f"{file} must hold a JSON object")
    return found


class Header(NamedTuple):
    """What a safetensors file says about itself."""

    metadata: Mapping[str, str]
    tensors: Mapping[str, Mapping[str, Any]]
    """The "dtype", "shape" and "data_offsets" of each."""
    size: int


@until_changed
def header_of(file: Path) -> Header:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt"), file.open("rb") as stream:  # the first checks that the header is sound
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            tensors = json.loads(stream.read(length))
    except (OSError, SafetensorError) as error:
        raise SpecError(f"{file} is not a whole safetensors file: {error}") from None
    return Header(tensors.pop("__metadata__", None) or {}, tensors, _LENGTH_BYTES + length)


def meta_tensor(key: str, entry: Mapping[str, Any]) -> torch.Tensor:
    """What an entry of a header describes, on the meta device."""
    if (dtype := DTYPES.get(entry["dtype"])) is None:
        raise SpecError(f"{key} has the type {entry['dtype']}, which torch does not have")
    shape = entry["shape"]
    if dtype == torch.float4_e2m1fn_x2:  # the file counts codes, and torch pairs of them
        shape = [*shape[:-1], shape[-1] // 2]
    return torch.empty(shape, dtype=dtype, device="meta")


class Catalogue:
    """Which file holds each tensor."""

    def __init__(self, homes: Mapping[str, Path]) -> None:
        self.homes, self.files, self._sorted = homes, set(homes.values()), sorted(homes)

    def starting(self, prefix: str) -> list[str]:
        """The keys that start with a prefix."""
        first = bisect.bisect_left(self._sorted, prefix)
        end = bisect.bisect_right(self._sorted, prefix, first, key=lambda key: key[: len(prefix)])
        return self._sorted[first:end]


@until_changed
def _catalogue_of_files(*files: Path) -> Catalogue:
    homes: dict[str, Path] = {}
    for file in files:
        keys = header_of(file).tensors.keys()
        if repeated := homes.keys() & keys:
            raise SpecError(f"{min(repeated)} is in {file.name} and in another file; name one file")
        homes.update(dict.fromkeys(keys, file))
    return Catalogue(homes)


@until_changed
def _catalogue_of_index(index: Path) -> Catalogue:
    names = json_in(index).get("weight_map")
    if not (isinstance(names, dict) and all(isinstance(each, str) for each in names.values())):
        raise SpecError(f"{index} needs a weight_map from keys to the names of files")
    files = {name: index.parent / name for name in set(names.values())}
    if outside := [name for name in files if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise SpecError(f"{index} names {min(outside)}, which is outside its folder")
    return Catalogue({key: files[name] for key, name in names.items()})


@dataclass(frozen=True)
class Checkpoint:
    """Some safetensors files."""

    source: str
    """The paths that the user gave, for messages."""
    device: torch.device
    catalogue: Catalogue

    @property
    def homes(self) -> Mapping[str, Path]:
        """The file that holds each tensor, by the tensor's key."""
        return self.catalogue.homes

    def meta(self, key: str) -> torch.Tensor:
        """A tensor's shape and type, on the meta device."""
        if (entry := header_of(self.homes[key]).tensors.get(key)) is None:
            raise SpecError(f"the index puts {key} in {self.homes[key]}, which does not have it")
        return meta_tensor(key, entry)

    def read(self, key: str) -> torch.Tensor:
        """A tensor, in memory of its own on the device."""
        like, header = self.meta(key), header_of(self.homes[key])
        data = torch.empty(like.nbytes, dtype=torch.uint8, device="cpu")
        with self.homes[key].open("rb") as stream:
            stream.seek(header.size + header.tensors[key]["data_offsets"][0])
            if stream.readinto(data.numpy().data) != like.nbytes:
                raise SpecError(f"{self.homes[key]} was cut short while {key} was read")
        if not like.nbytes:
            return torch.empty_like(like, device=self.device)
        return data.to(self.device).view(like.dtype).view(like.shape)

    @contextlib.contextmanager
    def blaming(self, *keys: str) -> Iterator[None]:
        """Put these tensors' keys before the message of a `SpecError`."""
        try:
            yield
        except SpecError as error:
            raise SpecError(f"{' and '.join(keys)} in {self.source}: {error}") from None


def checkpoint_of(*files: Path, device: torch.device | str = "cpu") -> Checkpoint:
    """Exactly these files."""
    return Checkpoint(", ".join(map(str, files)), torch.device(device), _catalogue_of_files(*files))


def checkpoint_at(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Checkpoint:
    """A file, or a folder: by its index if it has one. A shard stands for all that its index lists."""
    place = Path(path).expanduser()
    if not place.exists():
        raise SpecError(f"there is no file {place}")
    index = (place if place.is_dir() else place.parent) / INDEX
    catalogue = _catalogue_of_index(index) if index.is_file() else None
    if catalogue is None or not (
        any(file.exists() for file in catalogue.files) if place.is_dir() else place in catalogue.files
    ):
        catalogue = _catalogue_of_files(*_files(place))
    return Checkpoint(str(path), torch.device(device), catalogue)


def safetensors_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.safetensors"))


def _files(path: Path) -> list[Path]:
    files = safetensors_in(path) if path.is_dir() else [path]
    if path.suffix == ".gguf" or (not files and any(path.glob("*.gguf"))):
        raise SpecError(f"{path} is in llama.cpp's GGUF format; gemmcore reads safetensors")
    if not files:
        raise SpecError(f"there is no .safetensors file in {path}")
    return files
