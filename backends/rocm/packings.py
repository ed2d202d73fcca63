"""The layouts to which `prepare` repacks weights for the ROCm kernels. docs/formats.md has their formulas."""

import torch

from gemmcore.formats import Packing

Pair = tuple[torch.Tensor, torch.Tensor]

NAME = "shuffled"
SUMMARY = "AITER's layout: tiles of 16 rows by 16 bytes, which a wave loads straight into MFMA's registers."


def _shuffle_data(data: torch.Tensor) -> torch.Tensor:
    return data.view(len(data) // 16, 16, -1, 16 // data.itemsize).transpose(1, 2).flatten(1)


def _unshuffle_data(data: torch.Tensor) -> torch.Tensor:
    return data.reshape(len(data), -1, 16, 16 // data.itemsize).transpose(1, 2).reshape(16 * len(data), -1)


def _shuffle(data: torch.Tensor, scale: torch.Tensor) -> Pair:
    return _shuffle_data(data), scale.view(len(scale) // 32, 2, 16, -1, 2, 4).permute(
        0, 3, 5, 2, 4, 1
    ).flatten(1)


def _unshuffle(data: torch.Tensor, scale: torch.Tensor) -> Pair:
    scales = scale.unflatten(1, (-1, 4, 16, 2, 2)).permute(0, 5, 3, 1, 4, 2)
    return _unshuffle_data(data), scales.reshape(32 * len(scale), -1)


def _dense(format: str) -> Packing:
    return Packing(
        NAME,
        format,
        {"data": (16, 16)},
        lambda data: [_shuffle_data(data)],
        lambda data: [_unshuffle_data(data)],
        summary=SUMMARY,
    )


PACKINGS = (
    Packing(NAME, "mxfp4", {"data": (16, 32), "scale": (32, 256)}, _shuffle, _unshuffle, summary=SUMMARY),
    *map(_dense, ("fp16", "bf16", "int8")),
)
