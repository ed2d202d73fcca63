"""Shapes and strides: how named operands broadcast, fold into plain matrices, and then lie in memory."""

import math
from typing import NamedTuple

import torch

from gemmcore._problem.problem import MAX_ALIGNMENT, Layout
from gemmcore.formats._format import Shape


class View(NamedTuple):
    shape: Shape
    strides: Shape


class _Axis(NamedTuple):
    """A batch dimension or M, with each operand's stride along it."""

    size: int
    strides: dict[str, int]


def role_of(name: str) -> str:
    """The operand that a tensor such as "b.scale" belongs to."""
    return name.partition(".")[0]


def broadcast(given: dict[str, View], result_shape: Shape, n: int, vector: bool) -> dict[str, View]:
    """Every operand as [*batch, rows, columns], with one batch shape. The bias has `n` columns."""
    batch = result_shape[: -1 if vector else -2]
    views = {}
    for name, view in given.items():
        if role_of(name) == "b":
            views[name] = expand(view, batch + view.shape[-2:])
            continue
        own = (*result_shape[:-1], n) if name == "bias" else result_shape
        shape, strides = expand(view, batch + view.shape[-2:] if role_of(name) == "a" else own)
        if vector:
            shape, strides = (*batch, 1, shape[-1]), (*strides[:-1], 0, strides[-1])
        views[name] = View(shape, strides)
    return views


def expand(view: View, shape: Shape) -> View:
    own = tuple(0 if size == 1 else stride for size, stride in zip(*view, strict=True))
    return View(shape, (0,) * (len(shape) - len(own)) + own)


def fold(views: dict[str, View], shared_by_rows: list[str]) -> dict[str, View]:
    """Merge neighbouring batch dimensions, and those into M, wherever every operand's strides allow.

    `shared_by_rows` names the parts of `a` that have fewer rows than it has, such as a block's scales.
    """
    sizes, of_b = views["out"].shape[:-1], [name for name in views if role_of(name) == "b"]
    with_own_rows = of_b + shared_by_rows
    axes: list[_Axis] = []
    for index, size in enumerate(sizes):
        axis = _Axis(size, {name: view.strides[index] for name, view in views.items()})
        if index == len(sizes) - 1:
            axis.strides.update(dict.fromkeys(of_b, 0))  # every row of a meets the same b
            axis.strides.update(dict.fromkeys(shared_by_rows, -1))  # which no batch stride continues
        if size == 1:
            continue
        if axes and all(axes[-1].strides[name] == stride * size for name, stride in axis.strides.items()):
            axis = _Axis(axes.pop().size * size, axis.strides)
        axes.append(axis)
    shares_b = axes and not any(axes[-1].strides[name] for name in of_b)
    rows = axes.pop() if shares_b else _Axis(1, dict.fromkeys(views, 0))

    folded = {}
    for name, (shape, strides) in views.items():
        own = [*axes, _Axis(shape[-2], {name: strides[-2]}) if name in with_own_rows else rows]
        folded[name] = View(
            (*(axis.size for axis in own), shape[-1]), (*(axis.strides[name] for axis in own), strides[-1])
        )
    return folded


def contiguous(shape: Shape) -> View:
    return View(shape, tuple(math.prod(shape[index + 1 :]) for index in range(len(shape))))


def same_elements(left: View, right: View) -> bool:
    """Equal, but for the strides of dimensions of size 1, which no element's address depends on."""
    return left.shape == right.shape and expand(left, left.shape) == expand(right, right.shape)


def layout_of(view: View) -> Layout:
    (rows, columns), (row_stride, column_stride) = view.shape[-2:], view.strides[-2:]
    if 0 in view.shape or same_elements(view, contiguous(view.shape)):
        return "packed"
    if (columns == 1 or column_stride == 1) and (rows == 1 or row_stride >= columns):
        return "row"
    if (rows == 1 or row_stride == 1) and (columns == 1 or column_stride >= rows):
        return "column"
    return "strided"


def is_vector(view: View) -> bool:
    return same_elements(view, View(view.shape, (0,) * (len(view.shape) - 1) + (1,)))


def alignment_of(view: View, layout: Layout, tensor: torch.Tensor | None) -> int:
    if tensor is None:  # a fresh result
        return MAX_ALIGNMENT
    strides = [] if layout in ("packed", "vector") else list(expand(view, view.shape).strides)
    if layout in ("row", "column"):
        del strides[-1 if layout == "row" else -2]
    return math.gcd(MAX_ALIGNMENT, tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides))
