"""Gives a matrix smaller groups, by repeating its parts' values. No real value changes."""

import torch

from gemmcore.formats._format import Format, Part, Shape


def refines(own: Format, finer: str | None, scaling: str | None) -> bool:
    """Whether `finer` has the same parts as `scaling`, with each group inside one of that one's."""

    def divides(small: int | None, large: int | None) -> bool:
        return large is None or (small is not None and large % small == 0)

    new, old = own.parts(finer), own.parts(scaling)
    return len(new) == len(old) and all(
        (to.name, to.dtype) == (of.name, of.dtype) and divides(to.rows, of.rows) and divides(to.k, of.k)
        for to, of in zip(new, old, strict=True)
    )


def regrouped(of: Part, tensor: torch.Tensor, to: Part, matrix: Shape) -> torch.Tensor:
    """A part of a matrix of that shape, with the smaller groups of `to`."""
    shape = to.shape(matrix)
    tensor = tensor.reshape(()) if of.is_scalar else tensor
    for dim, small, large in ((-2, to.rows, of.rows), (-1, to.k, of.k)):
        if small and large and large > small and len(shape) >= -dim:
            tensor = tensor.repeat_interleave(large // small, dim).narrow(dim, 0, shape[dim])
    return tensor.expand(shape)
