"""Weights that no longer change."""

from collections.abc import Callable

import torch

from gemmcore._devices import is_capturing, made_current, synchronize
from gemmcore._errors import SpecError
from gemmcore._formats import DENSE, FORMATS
from gemmcore._problem import MAX_ALIGNMENT
from gemmcore._quantized import Matrix, Quantized, rebuilt, stored
from gemmcore._validate import check_tensor


class Prepared:
    """What `prepare` returns. It goes wherever `b` does."""

    __slots__ = ("_matrix",)

    def __init__(self, weight: Matrix) -> None:
        if not isinstance(weight, Quantized):
            check_tensor("weight", weight)
            if FORMATS[weight.dtype] not in DENSE:
                raise SpecError(f"weight is {weight.dtype}; it must be {' or '.join(DENSE)}")
        if len(weight.shape) < 2:
            raise SpecError(f"weight has shape {list(weight.shape)}; it must be [N, K] or [..., N, K]")
        if is_capturing(weight.device):
            raise SpecError(
                "prepare was called during graph capture; call it once, when the weight is loaded"
            )
        with made_current(weight.device):
            self._matrix = _each_tensor(_packed, weight)
            # Kernels may start to read a prepared weight before earlier work on the stream has finished.
            synchronize(weight.device)

    @property
    def shape(self) -> torch.Size:
        return self._matrix.shape

    @property
    def dtype(self) -> torch.dtype:
        return stored(self._matrix).dtype

    @property
    def format(self) -> str:
        matrix = self._matrix
        return matrix.format if isinstance(matrix, Quantized) else FORMATS[matrix.dtype]

    @property
    def device(self) -> torch.device:
        return self._matrix.device

    def to(self, device: torch.device | str | int) -> "Prepared":
        """The same weight, prepared on another device."""
        return Prepared(self._matrix.to(device=device))

    def __reduce__(self) -> tuple[object, ...]:
        return prepare, (self._matrix,)

    def __repr__(self) -> str:
        if isinstance(self._matrix, Quantized):
            return f"Prepared({self._matrix})"
        return f"Prepared(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def prepare(weight: Matrix | Prepared) -> Prepared:
    """Promise that a weight no longer changes, which lets kernels read it sooner.

    The result shares the weight's memory if that is contiguous and aligned, and otherwise holds a copy that
    is. Waits for the current stream, so call it at load time.
    """
    return weight if isinstance(weight, Prepared) else Prepared(weight)


def unwrap(weight: Matrix | Prepared) -> Matrix:
    return weight._matrix if isinstance(weight, Prepared) else weight


def alias(weight: Matrix | Prepared) -> Matrix | Prepared:
    """Another handle on the same memory, outside autograd."""
    if not isinstance(weight, Prepared):
        return _each_tensor(torch.Tensor.detach, weight)
    other = object.__new__(Prepared)
    other._matrix = _each_tensor(torch.Tensor.detach, weight._matrix)
    return other


def _each_tensor(change: Callable[[torch.Tensor], torch.Tensor], matrix: Matrix) -> Matrix:
    if isinstance(matrix, Quantized):
        return rebuilt(matrix, change(matrix.data), change(matrix.scale))
    return change(matrix)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % MAX_ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
