"""Makes one weight of several, with no rounding: a fused QKV, or a layer's experts."""

from collections.abc import Callable, Iterable, Sequence

import torch

from gemmcore._base.errors import SpecError
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import Prepared
from gemmcore.formats._format import Part
from gemmcore.formats._quantized import Quantized, assembled, plain
from gemmcore.formats._registry import named
from gemmcore.formats._regrouping import refines, regrouped


def join(weights: Iterable[Quantized | Prepared]) -> Quantized:
    """The rows of these weights, one after another, as in a fused QKV. Every real value stays as it is.

    A scale for a whole tensor becomes one for each row, and so do blocks that a boundary would cut.
    Weights with act-order must have the same order. The result is not prepared.
    """
    matrices = _alike(weights, "but for N", lambda shape: (*shape[:-2], shape[-1]))

    def fits(part: Part) -> bool:
        return not part.is_scalar and not any(each.shape[-2] % (part.rows or 1) for each in matrices[:-1])

    def joined(part: Part | None, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        if part is None or part.rows:
            return torch.cat(list(tensors), -2)
        if not all(torch.equal(each, tensors[0]) for each in tensors):
            raise SpecError(f"the weights differ in their {part.name}, which all rows share; keep them apart")
        return tensors[0].clone()

    return _combined(matrices, fits, joined)


def stack(weights: Iterable[Quantized | Prepared]) -> Quantized:
    """[E, N, K] from E weights [N, K], for `moe` or `offsets=`. Each keeps its own scales and its values."""
    matrices = _alike(weights, "", tuple)
    return _combined(matrices, lambda part: not part.is_scalar, lambda _, tensors: torch.stack(list(tensors)))


def _alike(
    weights: Iterable[Quantized | Prepared], exception: str, sizes: Callable[[torch.Size], object]
) -> list[Quantized]:
    if isinstance(weights, Quantized | Prepared | torch.Tensor):
        raise SpecError(f"weights is one {type(weights).__name__}; it must be a list of weights")
    matrices = []
    for index, weight in enumerate(weights):
        if not isinstance(matrix := plain(unwrap(weight)), Quantized) or len(matrix.shape) < 2:
            raise SpecError(f"weight {index} is not a Quantized [..., N, K]; for tensors, use torch's own")
        matrices.append(matrix)
        first = matrices[0]
        if (matrix.format, matrix.device, sizes(matrix.shape)) != (
            first.format,
            first.device,
            sizes(first.shape),
        ):
            raise SpecError(
                f"weight {index} is {matrix} but weight 0 is {first}; "
                f"they need one format, device and shape {exception}".strip()
            )
    if not matrices:
        raise SpecError("weights is empty")
    return matrices


def _combined(
    matrices: list[Quantized],
    fits: Callable[[Part], bool],
    combine: Callable[[Part | None, Sequence[torch.Tensor]], torch.Tensor],
) -> Quantized:
    """In the nearest scaling that can express them all, and whose every part fits."""
    own, given = named(matrices[0].format), list(dict.fromkeys(each.scaling for each in matrices))
    for scaling in (*given, *map(own.for_single_rows, given), *own.scalings):
        if all(refines(own, scaling, each) for each in given) and all(map(fits, own.parts(scaling))):
            break
    else:
        raise SpecError(f"the weights have the scalings {given}, and {own.name} has none that holds them all")
    scale, *others = (
        combine(part, [regrouped(*each._described_parts()[place], part, each.shape) for each in matrices])
        for place, part in enumerate(own.parts(scaling))
    )
    return assembled(combine(None, [each.data for each in matrices]), scale, own.name, scaling, *others)
