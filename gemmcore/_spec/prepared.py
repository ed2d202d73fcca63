"""Weights that no longer change."""

import torch
from torch._compile import _disable_dynamo

from gemmcore._base.devices import is_capturing, made_current, synchronize
from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_tensor
from gemmcore._functions.elementwise import Bound
from gemmcore._problem.problem import MAX_ALIGNMENT, REPACKED, Layout, Problem, plain_problem, repackings
from gemmcore._problem.target import Target
from gemmcore.formats._names import DENSE, FORMATS, Format, default_result
from gemmcore.formats._packing import Repacked, packing
from gemmcore.formats._quantized import Matrix, Quantized, each_tensor, plain, stored

MANY_TOKENS = 1024


class Prepared:
    """What `prepare` returns. It goes wherever `b` does."""

    __slots__ = ("_matrix",)

    def __init__(self, weight: Matrix, many_tokens: bool = False) -> None:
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
            self._hold(weight, _best_layout(weight, many_tokens))

    def _hold(self, weight: Matrix, layout: Layout) -> None:
        if getattr(weight, "layout", None) != layout:
            weight = plain(weight)
            weight = Repacked.of(weight, layout) if layout in REPACKED else weight
        self._matrix = each_tensor(packed, weight)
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
        dense = isinstance(self._matrix, Repacked) and self.format != "mxfp4"
        return Prepared((plain(self._matrix) if dense else self._matrix).to(device=device), dense)

    def __reduce__(self) -> tuple[object, ...]:
        return prepare, (plain(self._matrix),)

    def __repr__(self) -> str:
        if isinstance(self._matrix, Quantized):
            return f"Prepared({self._matrix})"
        return f"Prepared(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


def prepare(weight: Matrix | Prepared, *, many_tokens: bool = False) -> Prepared:
    """Promise that a weight no longer changes, which lets kernels read it sooner.

    The result shares the weight's memory if that is contiguous and aligned, and no kernel wants it repacked.
    Otherwise it holds a copy. Waits for the current stream, so call it at load time.

    With `many_tokens` a dense weight may be repacked too, at the cost of the kernels for a few.
    """
    if torch.compiler.is_dynamo_compiling():
        return _untraced_prepare(weight, many_tokens=many_tokens)
    return weight if isinstance(weight, Prepared) else Prepared(weight, many_tokens)


_untraced_prepare = _disable_dynamo(prepare)


def prepare_as(weight: Matrix, layout: Layout) -> Prepared:
    """Whatever the kernels prefer."""
    prepared = object.__new__(Prepared)
    prepared._hold(weight, layout)
    return prepared


def already_prepared(matrix: Matrix) -> Prepared:
    prepared = object.__new__(Prepared)
    prepared._matrix = matrix
    return prepared


def as_prepared(problem: Problem, target: Target) -> Problem:
    """What it becomes on that hardware once its weight has come through `prepare`."""
    repacks = problem.b.format == "mxfp4"
    layout = _wanted_layout(problem.n, problem.k, "mxfp4", target, here=False) if repacks else "packed"
    return problem.replace(prepared=True, b=problem.b.replace(layout=layout, alignment=MAX_ALIGNMENT))


def _best_layout(weight: Matrix, many_tokens: bool) -> Layout:
    from gemmcore._selection.registry import target_of  # which knows specs, and so this module

    name = weight.format if isinstance(weight, Quantized) else FORMATS[weight.dtype]
    # A copy would get no gradient.
    dense_too = many_tokens and isinstance(weight, torch.Tensor) and not weight.requires_grad
    if not weight.shape.numel() or not (name == "mxfp4" or dense_too):
        return "packed"
    return _wanted_layout(weight.shape[-2], weight.shape[-1], name, target_of(weight.device), here=True)


def _wanted_layout(n: int, k: int, name: Format, target: Target, *, here: bool) -> Layout:
    """A repacked one, if the kernel that would take this weight with many tokens asks for it."""
    from gemmcore._selection import choice as _select
    from gemmcore._selection import registry as _registry
    from gemmcore._selection import trust as _guard

    a: Format = "bf16" if name == "mxfp4" else name
    problem = plain_problem(MANY_TOKENS, n, k, (a, name, default_result(a, quantized=False))).replace(
        prepared=True
    )
    chosen = _select.select(problem, target, None, here=here).kernel
    layouts = () if chosen in (None, _guard.REFERENCE) else _registry.kernels()[str(chosen)].support.b.layouts
    wanted = repackings(problem.b, layouts)
    return next((each for each in wanted if packing(each, name).suits(n, k)), "packed")


def unwrap(weight: Matrix | Prepared) -> Matrix:
    return weight._matrix if isinstance(weight, Prepared) else weight


def alias(weight: Matrix | Prepared | Bound) -> Matrix | Prepared | Bound:
    """Another handle on the same memory, outside autograd."""
    if isinstance(weight, Bound):
        return weight._each(torch.Tensor.detach)
    detached = each_tensor(torch.Tensor.detach, unwrap(weight))
    return already_prepared(detached) if isinstance(weight, Prepared) else detached


def is_packed(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % MAX_ALIGNMENT


def packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_packed(tensor) else packed_copy(tensor)


def packed_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
