"""Weights that no longer change."""

import torch

from gemmcore._devices import is_capturing, made_current, synchronize
from gemmcore._errors import SpecError
from gemmcore._formats import FORMATS, OPERAND_FORMATS
from gemmcore._problem import MAX_ALIGNMENT
from gemmcore._validate import check_tensor


class Prepared:
    """What `prepare` returns. It goes wherever `b` does."""

    __slots__ = ("_tensor",)

    def __init__(self, weight: torch.Tensor) -> None:
        check_tensor("weight", weight)
        if weight.dim() < 2:
            raise SpecError(f"weight has shape {list(weight.shape)}; it must be [N, K] or [..., N, K]")
        if FORMATS[weight.dtype] not in OPERAND_FORMATS:
            raise SpecError(f"weight is {weight.dtype}; it must be {' or '.join(OPERAND_FORMATS)}")
        if is_capturing(weight.device):
            raise SpecError(
                "prepare was called during graph capture; call it once, when the weight is loaded"
            )
        with made_current(weight.device):
            if not weight.is_contiguous() or weight.data_ptr() % MAX_ALIGNMENT:
                weight = weight.clone(memory_format=torch.contiguous_format)
            # Kernels may start to read a prepared weight before earlier work on the stream has finished.
            synchronize(weight.device)
        self._tensor = weight

    @property
    def shape(self) -> torch.Size:
        return self._tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    @property
    def device(self) -> torch.device:
        return self._tensor.device

    def to(self, device: torch.device | str | int) -> "Prepared":
        """The same weight, prepared on another device."""
        return Prepared(self._tensor.to(device=device))

    def __reduce__(self) -> tuple[object, ...]:
        return prepare, (self._tensor,)

    def __repr__(self) -> str:
        return f"Prepared(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def prepare(weight: torch.Tensor | Prepared) -> Prepared:
    """Promise that a weight no longer changes, which lets kernels read it sooner.

    The result shares the weight's memory if that is contiguous and aligned, and otherwise holds a copy that
    is. Waits for the current stream, so call it at load time.
    """
    return weight if isinstance(weight, Prepared) else Prepared(weight)


def unwrap(weight: torch.Tensor | Prepared) -> torch.Tensor:
    return weight._tensor if isinstance(weight, Prepared) else weight


def alias(weight: torch.Tensor | Prepared) -> torch.Tensor | Prepared:
    """Another handle on the same memory, outside autograd."""
    if not isinstance(weight, Prepared):
        return weight.detach()
    other = object.__new__(Prepared)
    other._tensor = weight._tensor.detach()
    return other
