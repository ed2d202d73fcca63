"""`prepare`, and its choice of a weight's layout."""

import itertools

import torch
from torch._compile import _disable_dynamo

from gemmcore._base.devices import is_capturing, made_current, synchronize
from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_memory
from gemmcore._problem.problem import LAYOUTS, MAX_ALIGNMENT, Layout, Operand, Problem, repackings
from gemmcore._problem.rules import MAX_GROUPS
from gemmcore._problem.target import Target
from gemmcore._selection import registry, trust
from gemmcore._selection.choice import winner
from gemmcore._spec.operands import tensors_of
from gemmcore._spec.prepared import PreparedValue, contiguous_copy, is_contiguous
from gemmcore.formats._packing import packings_for
from gemmcore.formats._plain import BF16, DENSE, PLAIN, check_tensor
from gemmcore.formats._quantized import Matrix, Quantized, each_tensor, plain
from gemmcore.formats._registry import default_result, named
from gemmcore.formats._repacked import Repacked

MANY_TOKENS = 1024


class Prepared(PreparedValue):
    """A weight that no longer changes, as `prepare` returns it. It goes wherever `b` does."""

    __slots__ = ()

    def __init__(self, weight: Matrix, many_tokens: bool = False) -> None:
        if not isinstance(weight, Quantized):
            check_tensor("weight", weight)
            if PLAIN[weight.dtype] not in DENSE:
                raise SpecError(f"weight is {weight.dtype}; it must be {' or '.join(DENSE)}")
        for name, tensor in tensors_of("weight", weight).items():
            check_memory(name, tensor)
        if len(weight.shape) < 2:
            raise SpecError(f"weight has shape {list(weight.shape)}; it must be [N, K] or [..., N, K]")
        if is_capturing(weight.device):
            raise SpecError(
                "prepare was called during graph capture; call it once, when the weight is loaded"
            )
        with made_current(weight.device):
            self._matrix = _laid_out(weight, _best_layout(weight, many_tokens))

    def to(self, device: torch.device | str | int) -> "Prepared":
        """The same weight, prepared on another device."""
        matrix = self._matrix
        is_dense = isinstance(matrix, Repacked) and not named(matrix.format).is_quantized(matrix.scaling)
        return Prepared((plain(matrix) if is_dense else matrix).to(device=device), is_dense)

    def __getitem__(self, expert: int | slice) -> "Prepared":
        """One expert of [E, N, K], or some. It shares this one's memory, unless that is not aligned."""
        if len(self.shape) < 3 or not isinstance(expert, int | slice):
            raise SpecError(
                f"index is {expert!r}, for a prepared weight of shape {list(self.shape)}; "
                "only the E of [E, N, K] can be indexed, by an integer or a slice"
            )
        matrix = self._matrix[expert]
        if all(map(is_contiguous, tensors_of("weight", matrix).values())):
            return Prepared._holding(matrix)
        return prepare_as(matrix, matrix.layout if isinstance(matrix, Repacked) else "packed")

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
    """In that layout, whatever the kernels prefer."""
    return Prepared._holding(_laid_out(weight, layout))


def as_prepared(problem: Problem, target: Target) -> Problem:
    """What a problem becomes on that hardware once its weight has come through `prepare`."""

    def weight_of(stage: Problem) -> Operand:
        b = stage.b.replace(layout="packed", alignment=MAX_ALIGNMENT)
        if not b.is_quantized:
            return b
        return b.replace(layout=_wanted_layout(stage.groups, stage.n, stage.k, b, target, here=False))

    b, *down = map(weight_of, problem.stages)
    return problem.replace(
        prepared=True, b=b, moe=problem.moe and problem.moe.replace(prepared=True, down=down[0])
    )


def _laid_out(weight: Matrix, layout: Layout) -> Matrix:
    if getattr(weight, "layout", None) != layout:
        weight = plain(weight)
        weight = Repacked.of(weight, layout) if layout not in LAYOUTS else weight
    weight = each_tensor(lambda each: each if is_contiguous(each) else contiguous_copy(each), weight)
    # Kernels may start to read a prepared weight before earlier work on the stream has finished.
    synchronize(weight.device)
    return weight


def _best_layout(weight: Matrix, many_tokens: bool) -> Layout:
    if isinstance(weight, Quantized):
        b = Operand(format=weight.format, scale=weight.scaling)
        may_repack = b.is_quantized or many_tokens
    else:
        b = Operand(format=PLAIN[weight.dtype])
        may_repack = many_tokens and not weight.requires_grad  # a copy would get no gradient
    if not (may_repack and weight.shape.numel()):
        return "packed"
    *batch, n, k = weight.shape
    groups = batch[0] if len(batch) == 1 and batch[0] <= MAX_GROUPS else None
    return _wanted_layout(groups, n, k, b, registry.target_of(weight.device), here=True)


def _wanted_layout(groups: int | None, n: int, k: int, b: Operand, target: Target, *, here: bool) -> Layout:
    """A packing, if the kernel that would take this weight with many tokens asks for one.

    Where only the torch backend takes many tokens, the kernel for one token has the say. A weight that
    could be a layer's experts goes by the kernels for grouped GEMMs, if any takes it.
    """
    suitable = [name for name, each in packings_for(b.format, b.scale).items() if each.suits(n, k, b.scale)]
    a = Operand(format=BF16.name if b.is_quantized else b.format)
    out = Operand(format=default_result(a.format, quantized=False))
    for count, m in itertools.product(dict.fromkeys((groups, None)), (MANY_TOKENS, 1)) if suitable else ():
        problems = (
            Problem(m=m, n=n, k=k, a=a, b=b.replace(layout=layout), out=out, prepared=True, groups=count)
            for layout in ("packed", *suitable)
        )
        names = (winner(problem, target, here=here) for problem in problems)
        if chosen := [registry.kernel_named(name) for name in names if name and name != trust.REFERENCE]:
            wanted = repackings(b, max(chosen, key=lambda kernel: kernel.priority).support.b.layouts)
            return next((layout for layout in wanted if layout in suitable), "packed")
    return "packed"
