"""The safetensors files of a checkpoint, as one collection of tensors."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gemmcore._base.errors import SpecError


@dataclass(frozen=True)
class Checkpoint:
    """Open safetensors files."""

    source: str
    """The paths that the user gave, for messages."""
    device: torch.device
    files: dict[Path, Any]
    """safetensors' handle of each file."""
    homes: dict[str, Path]
    """The file that holds each tensor, by the tensor's key."""

    def read(self, key: str) -> torch.Tensor:
        """A copy of a tensor on the device: in the file's mapping it may lie at any offset."""
        tensor: torch.Tensor = self.files[self.homes[key]].get_tensor(key)
        return tensor.to(self.device, copy=True)

    @contextlib.contextmanager
    def blaming(self, *keys: str) -> Iterator[None]:
        """Put these tensors' keys before the message of a `SpecError`."""
        try:
            yield
        except SpecError as error:
            raise SpecError(f"{' and '.join(keys)} in {self.source}: {error}") from None


@contextlib.contextmanager
def opened(*paths: str | os.PathLike[str], device: torch.device | str = "cpu") -> Iterator[Checkpoint]:
    """Open some files. A folder stands for the safetensors files in it."""
    from safetensors import SafetensorError, safe_open

    checkpoint = Checkpoint(", ".join(map(str, paths)), torch.device(device), {}, {})
    with contextlib.ExitStack() as stack:
        for file in (file for path in paths for file in _files(Path(path).expanduser())):
            try:
                checkpoint.files[file] = handle = stack.enter_context(safe_open(file, "pt"))
            except (OSError, SafetensorError) as error:
                raise SpecError(f"{file} is not a whole safetensors file: {error}") from None
            if repeated := checkpoint.homes.keys() & handle.keys():
                raise SpecError(f"{min(repeated)} is in {file.name} and in another file; name one file")
            checkpoint.homes.update(dict.fromkeys(handle.keys(), file))
        yield checkpoint


def _files(path: Path) -> list[Path]:
    files = sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]
    if not files or not path.exists():
        raise SpecError(f"there is no {'.safetensors file in' if path.exists() else 'file'} {path}")
    return files
