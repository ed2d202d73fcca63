"""An operand as tensors and a text, which is all that a torch operator can take.

Exported programs store these texts, so each one that a release has written must keep its meaning.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmcore._functions.elementwise import Bound, Elementwise
from gemmcore._functions.expression import Expression
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import Prepared
from gemmcore.formats._plain import PLAIN
from gemmcore.formats._quantized import Quantized, assembled
from gemmcore.formats._repacked import KIND_PREFIX, Repacked
from gemmcore.formats.mxfp4 import MXFP4

PREPARED = "prepared "


def flattened(operand: Any) -> tuple[list[torch.Tensor], str]:
    """torch.compile traces this."""
    matrix, prefix = unwrap(operand), PREPARED if isinstance(operand, Prepared) else ""
    if isinstance(matrix, Bound):
        return list(matrix.tensors), matrix.function._key
    if isinstance(matrix, Quantized):
        return [matrix._data, matrix._scale, *matrix._others], prefix + matrix._kind
    return ([], "none") if matrix is None else ([matrix], prefix + "dense")


def restored(tensors: Sequence[torch.Tensor], kind: str) -> Any:
    return _maker(kind)(*tensors)


@functools.lru_cache(1024)
def _maker(kind: str) -> Callable[..., Any]:
    if kind.startswith("{"):
        return Elementwise(Expression.model_validate_json(kind)).bind
    if kind.startswith(PREPARED):
        make = _maker(kind.removeprefix(PREPARED))
        return lambda *tensors: Prepared._holding(make(*tensors))
    if kind in ("none", "dense"):
        return lambda tensor=None: tensor
    words = kind.split(" ")
    if words[0] == KIND_PREFIX:
        layout, format, scaling, rows, k = (
            words[1],
            words[2],
            words[3] or None,
            range(int(words[4])),
            int(words[5]),
        )
        return lambda *tensors: Repacked(tensors, layout, format, scaling, rows, k)
    if len(words) == 4:
        return functools.partial(_repacked_version_1, words[0], int(words[1]), int(words[2]))
    format, scaling = words[0], words[1] or None
    return lambda data, scale, *others: assembled(data, scale, format, scaling, *others)


def _repacked_version_1(layout: str, n: int, k: int, data: torch.Tensor, scale: torch.Tensor) -> Repacked:
    """Its text names no format: that release repacked only bare tensors and MXFP4."""
    return Repacked((data, scale), layout, PLAIN.get(data.dtype, MXFP4.name), None, range(n), k)
