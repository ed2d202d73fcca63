"""A weight that no longer changes, as a value. `gemmcore._weights.prepare` chooses its layout."""

from typing import Any, Self

import torch

from gemmcore._problem.problem import MAX_ALIGNMENT
from gemmcore.formats._plain import PLAIN
from gemmcore.formats._quantized import Matrix, Quantized, stored


class PreparedValue:
    """What a spec needs to know of a `Prepared`."""

    __slots__ = ("_matrix",)
    _matrix: Matrix

    @classmethod
    def _holding(cls, matrix: Matrix) -> Self:
        """Of a matrix that is already complete in memory, contiguous and aligned."""
        prepared = object.__new__(cls)
        prepared._matrix = matrix
        return prepared

    @property
    def shape(self) -> torch.Size:
        """The shape of the real matrix."""
        return self._matrix.shape

    @property
    def dtype(self) -> torch.dtype:
        """The type in which its values, or its codes, are stored."""
        return stored(self._matrix).dtype

    @property
    def format(self) -> str:
        """The name of its format."""
        matrix = self._matrix
        return matrix.format if isinstance(matrix, Quantized) else PLAIN[matrix.dtype]

    @property
    def device(self) -> torch.device:
        """The device that it is on."""
        return self._matrix.device


def unwrap(weight: Any) -> Any:
    return weight._matrix if isinstance(weight, PreparedValue) else weight


def is_contiguous(tensor: torch.Tensor) -> bool:
    """And aligned as well as any kernel asks."""
    return tensor.is_contiguous() and not tensor.data_ptr() % MAX_ALIGNMENT


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor with the same values, contiguous and aligned."""
    return tensor.clone(memory_format=torch.contiguous_format)
