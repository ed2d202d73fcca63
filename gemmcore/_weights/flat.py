"""An operand as tensors and a text, which is all that a torch operator can take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmcore._functions.elementwise import Bound, Elementwise
from gemmcore._functions.expression import Expression
from gemmcore._problem.problem import REPACKED
from gemmcore._spec.prepared import Prepared, already_prepared, unwrap
from gemmcore.formats._packing import Repacked
from gemmcore.formats._quantized import Quantized, assembled

PREPARED = "prepared "


def flattened(operand: Any) -> tuple[list[torch.Tensor], str]:
    """torch.compile traces this."""
    matrix, prefix = unwrap(operand), PREPARED if isinstance(operand, Prepared) else ""
    if isinstance(matrix, Bound):
        return list(matrix.tensors), matrix.function._key
    if isinstance(matrix, Quantized):
        return [matrix._data, matrix._scale], prefix + matrix._kind
    return ([], "none") if matrix is None else ([matrix], prefix + "dense")


def restored(tensors: Sequence[torch.Tensor], kind: str) -> Any:
    return _maker(kind)(*tensors)


@functools.lru_cache(1024)
def _maker(kind: str) -> Callable[..., Any]:
    if kind.startswith("{"):
        return Elementwise(Expression.model_validate_json(kind)).bind
    if kind.startswith(PREPARED):
        make = _maker(kind.removeprefix(PREPARED))
        return lambda *tensors: already_prepared(make(*tensors))
    if kind in ("none", "dense"):
        return lambda tensor=None: tensor
    words: list[Any] = kind.split(" ")
    if words[0] in REPACKED:
        layout, n, k, usual = words
        return lambda data, scale: Repacked(data, scale, layout, range(int(n)), int(k), usual == "True")
    return lambda data, scale: assembled(data, scale, words[0], words[1] or None)
