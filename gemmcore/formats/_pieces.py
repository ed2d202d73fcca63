"""Cuts the work on a large matrix into pieces, so that its temporaries stay small."""

from collections.abc import Iterator
from typing import Any

import torch

PIECE_VALUES = 2**22


def pieces(shape: torch.Size, row_multiple: int = 1) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a matrix, each some whole rows of one member of its batch."""
    if len(shape) < 2 or shape.numel() <= PIECE_VALUES:
        yield ()
    elif len(shape) > 2:
        yield from ((member, *rest) for member in range(shape[0]) for rest in pieces(shape[1:], row_multiple))
    else:
        rows = max(1, PIECE_VALUES // shape[1] // row_multiple) * row_multiple
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
