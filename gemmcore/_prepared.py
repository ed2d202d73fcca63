"""Weights that no longer change."""

import torch

from gemmcore._devices import is_capturing, made_current, synchronize
from gemmcore._errors import SpecError
from gemmcore._formats import DENSE, FORMATS
from gemmcore._problem import MAX_ALIGNMENT, REPACKED, Layout, plain_problem
from gemmcore._quantized import Matrix, Quantized, each_tensor, plain, stored
from gemmcore._repacked import PACKINGS, Repacked
from gemmcore._validate import check_tensor

MANY_TOKENS = 1024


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
            self._hold(weight, _best_layout(weight))

    def _hold(self, weight: Matrix, layout: Layout) -> None:
        if getattr(weight, "layout", None) != layout:
            weight = plain(weight)
            weight = (
                Repacked.of(weight, layout)
                if isinstance(weight, Quantized) and layout in REPACKED
                else weight
            )
        self._matrix = each_tensor(_packed, weight)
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
        return prepare, (plain(self._matrix),)

    def __repr__(self) -> str:
        if isinstance(self._matrix, Quantized):
            return f"Prepared({self._matrix})"
        return f"Prepared(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def prepare(weight: Matrix | Prepared) -> Prepared:
    """Promise that a weight no longer changes, which lets kernels read it sooner.

    The result shares the weight's memory if that is contiguous and aligned, and no kernel wants it repacked.
    Otherwise it holds a copy. Waits for the current stream, so call it at load time.
    """
    return weight if isinstance(weight, Prepared) else Prepared(weight)


def prepare_as(weight: Matrix, layout: Layout) -> Prepared:
    """Whatever the kernels prefer."""
    prepared = object.__new__(Prepared)
    prepared._hold(weight, layout)
    return prepared


def _best_layout(weight: Matrix) -> Layout:
    """A repacked one, if the kernel that would take this weight with many tokens asks for it."""
    from gemmcore import _guard, _registry, _select  # which all know specs, and so this module

    if not (isinstance(weight, Quantized) and weight.format == "mxfp4" and weight.shape.numel()):
        return "packed"
    (n, k), target = weight.shape[-2:], _registry.target_of(weight.device)
    problem = plain_problem(MANY_TOKENS, n, k, ("bf16", "mxfp4", "bf16")).replace(prepared=True)
    name = _select.select(problem, target, None, here=True).kernel
    layouts = () if name in (None, _guard.REFERENCE) else _registry.kernels()[str(name)].support.b.layouts
    return next((each for each in layouts if each in REPACKED and PACKINGS[each].suits(n, k)), "packed")


def unwrap(weight: Matrix | Prepared) -> Matrix:
    return weight._matrix if isinstance(weight, Prepared) else weight


def alias(weight: Matrix | Prepared) -> Matrix | Prepared:
    """Another handle on the same memory, outside autograd."""
    if not isinstance(weight, Prepared):
        return each_tensor(torch.Tensor.detach, weight)
    other = object.__new__(Prepared)
    other._matrix = each_tensor(torch.Tensor.detach, weight._matrix)
    return other


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % MAX_ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
