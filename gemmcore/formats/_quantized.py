"""A quantised matrix: its codes, and the parts that its format has beside them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_memory
from gemmcore.formats._format import ORDER, Format, Part, Shape
from gemmcore.formats._registry import named, quantized_named
from gemmcore.formats._regrouping import refines, regrouped


class Quantized:
    """A matrix of codes with their scales. It shares the memory of its tensors, which may have any strides.

    format        data                       scale
    mxfp4         uint8 [..., N, K / 2]      uint8 [..., N, K / 32]; or torch's FP4 and E8M0 types
    mxfp8         E4M3 [..., N, K]           the same
    nvfp4         uint8 [..., N, K / 2]      E4M3 [..., N, K / 16]; and an fp32 `global_scale`
    int4          uint8 [..., N, K / 2]      bf16, fp16 or fp32 [..., N, groups]; and maybe `zero` and `order`
    fp8_*, int8   that type, [..., N, K]     fp32, with a shape that says what shares one; see `scaling`

    Further parts are keywords. int8 can have int4's too; docs/formats.md has their meanings.
    """

    __slots__ = ("_data", "_format", "_others", "_scale", "_scaling")

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, format: str, **parts: torch.Tensor) -> None:
        own, parts = quantized_named(format), {"scale": scale} | parts
        for name, tensor in ({"data": data} | parts).items():
            check_memory(name, tensor)
            if tensor.device != data.device:
                raise SpecError(f"{name} is on {tensor.device} but data is on {data.device}")
            if tensor.requires_grad:
                raise SpecError(f"{name} requires grad, and quantised matrices get none; detach it")
        if not data.dim():
            raise SpecError("data has shape []; it must be [..., N, K]")
        self._data, self._format = _typed("data", data, own, own), own.name
        own.check_k(self.shape[-1], f"data has {data.shape[-1] * data.itemsize} bytes to a row, so K =")
        self._scaling, fitted = _fitted(parts, self.shape, own)
        self._scale, self._others = fitted[0], fitted[1:]

    @property
    def data(self) -> torch.Tensor:
        """The codes."""
        return self._data

    @property
    def scale(self) -> torch.Tensor:
        """The first part, which every quantised format has."""
        return self._scale

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The scale and any further parts, by their names."""
        return {part.name: tensor for part, tensor in self._described_parts()}

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The codes, and then the parts."""
        return self._data, self._scale, *self._others

    @property
    def format(self) -> str:
        """The name of the format."""
        return self._format

    @property
    def scaling(self) -> str | None:
        """What shares a scale, as its shape tells. None for a format with no choice, such as MXFP4.

        "tensor"  one value
        "row"     [..., N, 1]: per channel, or per token
        "block"   [..., ⌈N / 128⌉, ⌈K / 128⌉]
        "group"   [..., N, ⌈K / 128⌉]

        Integers in groups have such names as "group128_bf16", "group32_fp16_zero_ordered" and "row_bf16".
        """
        return self._scaling

    @property
    def shape(self) -> torch.Size:
        """The shape of the real matrix."""
        *rows, columns = self._data.shape
        return torch.Size((*rows, columns * named(self._format).values_per_element))

    @property
    def device(self) -> torch.device:
        """The device that its tensors are on."""
        return self._data.device

    def to(self, device: torch.device | str | int) -> Quantized:
        """The same matrix on another device."""
        if isinstance(device, torch.dtype):
            raise SpecError(f"to takes a device, not {device}; for another type use gemmcore.dequantize")
        return self._rebuilt(*[each.to(device=device) for each in self.tensors])

    def __getitem__(self, index: Any) -> Quantized:
        """Some experts or rows, by integers and slices; and a run of K, by a slice. No value changes.

        A cut along K that no scaling can express, such as one through NVFP4's blocks, raises `SpecError`.
        """
        index, dims = index if isinstance(index, tuple) else (index,), self._data.dim()
        if index and index[0] is Ellipsis:
            index = (*[slice(None)] * (dims - len(index) + 1), *index[1:])
        if len(index) == dims and isinstance(index[-1], slice):
            return self[index[:-1]]._columns(range(self.shape[-1])[index[-1]])
        if len(index) >= dims or not all(isinstance(each, int | slice) for each in index):
            raise SpecError(
                f"index is {index!r}; give integers or slices, for dimensions of {list(self.shape)} "
                "before K, and a slice for K"
            )
        data, described = self._data[index], self._described_parts()
        parts = {part.name: _indexed(part, tensor, index, self.shape) for part, tensor in described}
        if len(index) == self._data.dim() - 1 and any((part.rows or 1) > 1 for part, _ in described):
            return Quantized(data, format=self._format, **parts)  # which may have another scaling
        return self._rebuilt(data, *parts.values())

    def _columns(self, columns: range) -> Quantized:
        if columns == range(self.shape[-1]):
            return self
        own = named(self._format)
        scaling, start, size = _scaling_of_cut(self, columns), columns.start, len(columns)

        def cut(tensor: torch.Tensor, k: int | None) -> torch.Tensor:
            return tensor[..., start // k : start // k + -(-size // k)] if k else tensor

        pairs = zip(self._described_parts(), own.parts(scaling), strict=True)
        scale, *others = (cut(regrouped(*old, new, self.shape), new.k) for old, new in pairs)
        return assembled(cut(self._data, own.values_per_element), scale, own.name, scaling, *others)

    def _described_parts(self) -> list[tuple[Part, torch.Tensor]]:
        return list(zip(named(self._format).parts(self._scaling), self.tensors[1:], strict=False))

    @property
    def _kind(self) -> str:
        """All but the tensors, as text."""
        return f"{self._format} {self._scaling or ''}"

    def _rebuilt(self, data: torch.Tensor, scale: torch.Tensor, *others: torch.Tensor) -> Quantized:
        return assembled(data, scale, self._format, self._scaling, *others)

    def _plain(self) -> Any:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # A shape may fit two scalings, which differ once the matrix is a shard of a larger one.
        if self._others:
            return assembled, (self._data, self._scale, self._format, self._scaling, *self._others)
        return Quantized, (self._data, self._scale, self._format), (None, {"_scaling": self._scaling})

    def __repr__(self) -> str:
        scaling = f", scaling={self._scaling!r}" if self._scaling else ""
        return f"Quantized(shape={list(self.shape)}, format={self._format!r}{scaling}, device={self.device})"


Matrix = torch.Tensor | Quantized
"""A bare tensor or a quantised one."""


def assembled(
    data: torch.Tensor, scale: torch.Tensor, format: str, scaling: str | None, *others: torch.Tensor
) -> Quantized:
    """A `Quantized` of tensors that are known to fit. It checks nothing, so a launch can afford it."""
    matrix = object.__new__(Quantized)
    matrix._data, matrix._scale, matrix._others = data, scale, others
    matrix._format, matrix._scaling = format, scaling
    return matrix


def plain(matrix: Matrix) -> Matrix:
    """The matrix in the layout that users know: a repacked weight is unpacked, into new tensors."""
    return matrix._plain() if isinstance(matrix, Quantized) else matrix


def each_tensor(change: Callable[[torch.Tensor], torch.Tensor], matrix: Matrix) -> Matrix:
    """The same kind of matrix, with a function applied to its codes and to each of its parts."""
    return matrix._rebuilt(*map(change, matrix.tensors)) if isinstance(matrix, Quantized) else change(matrix)


def gathered(matrix: Matrix, index: torch.Tensor) -> Matrix:
    """`matrix[index]` for a tensor of indices on its device: copies of members of a batch, or of rows."""

    def taken(tensor: torch.Tensor, index: torch.Tensor = index) -> torch.Tensor:
        """As bytes, since not every device can index FP8."""
        return tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.itemsize == 1 else tensor[index]

    if not isinstance(matrix, Quantized):
        return taken(matrix)
    if len(matrix.shape) > 2:
        return each_tensor(lambda each: taken(each) if each.dim() > 2 else each, matrix)

    def of_rows(part: Part, tensor: torch.Tensor) -> torch.Tensor:
        if part.rows is None:
            return tensor.reshape(()) if part.is_scalar else tensor.expand(*index.shape[:-1], -1, -1)
        return taken(tensor, index // part.rows)

    scale, *others = (of_rows(part, tensor) for part, tensor in matrix._described_parts())
    scaling = named(matrix.format).for_single_rows(matrix.scaling)
    return assembled(taken(matrix.data), scale, matrix.format, scaling, *others)


def stored(matrix: Matrix) -> torch.Tensor:
    """The codes of a `Quantized`, or a bare tensor itself."""
    return matrix._data if isinstance(matrix, Quantized) else matrix


def _indexed(part: Part, tensor: torch.Tensor, index: tuple[Any, ...], shape: Shape) -> torch.Tensor:
    """Rows that do not start at a block's edge get a value each."""
    if part.is_scalar:
        return tensor.reshape(())
    if part.rows == 1 or len(index) < len(shape) - 1:
        return tensor[index]
    tensor, rows = tensor[index[:-1]], range(shape[-2])[index[-1]]
    if part.rows is None:
        return tensor if isinstance(rows, range) else tensor.squeeze(-2)
    if isinstance(rows, range) and rows.step == 1 and rows.start % part.rows == 0:
        return tensor.narrow(-2, rows.start // part.rows, -(-len(rows) // part.rows))
    return tensor[..., torch.arange(shape[-2], device=tensor.device)[index[-1]] // part.rows, :]


def _scaling_of_cut(matrix: Quantized, columns: range) -> str | None:
    """Its own, or one with smaller groups: best one whose groups the cut leaves whole."""
    own, (start, stop) = named(matrix.format), (columns.start, columns.stop)
    what = f"K cannot be cut from {start} to {stop}"
    if ORDER in matrix.parts:
        raise SpecError(
            f"{what} with act-order, as those columns lie scattered among the groups; cut N instead"
        )
    if columns.step != 1 or start % own.k_multiple or len(columns) % own.k_multiple:
        raise SpecError(f"{what}; {own.name} needs a step of 1, and multiples of {own.k_multiple}")
    group = own.parts(matrix.scaling)[0].k
    finer = [each for each in own.scalings if group and refines(own, each, matrix.scaling)]
    sizes = {each: [part.k for part in own.parts(each) if part.k] for each in (matrix.scaling, *finer)}
    whole = (name for name, ks in sizes.items() if not any(start % k or len(columns) % k for k in ks))
    right = (
        name for name, ks in sizes.items() if not any(start % k and start % k + len(columns) > k for k in ks)
    )
    for scaling in itertools.chain(whole, right):
        return scaling
    raise SpecError(f"{what}: that would split a group of {group} values, which share a scale")


def _has_type(tensor: torch.Tensor, wanted: Format | Part) -> bool:
    return tensor.dtype in (wanted.dtype, wanted.dtype_alias)


def _typed(name: str, tensor: torch.Tensor, own: Format, *choices: Format | Part) -> torch.Tensor:
    for wanted in choices:
        if _has_type(tensor, wanted):
            return tensor if tensor.dtype == wanted.dtype else tensor.view(wanted.dtype)
    dtypes = dict.fromkeys(str(t) for each in choices for t in (each.dtype, each.dtype_alias) if t)
    raise SpecError(f"{name} is {tensor.dtype}; {own.name} needs {' or '.join(dtypes)}")


def _fitted(
    given: dict[str, torch.Tensor], shape: Shape, own: Format
) -> tuple[str | None, tuple[torch.Tensor, ...]]:
    """The first scaling whose parts have these names, shapes and types. Where two fit, they mean the same."""
    options = [(key, parts) for key, parts in own.scalings.items() if {p.name for p in parts} == set(given)]
    if not options:
        wanted = dict.fromkeys(str([each.name for each in parts]) for parts in own.scalings.values())
        raise SpecError(f"the parts are {list(given)}; {own.name} needs {' or '.join(wanted)}")
    typed = [each for each in options if all(_has_type(given[part.name], part) for part in each[1])]
    if not typed:
        for place, part in enumerate(options[0][1]):
            _typed(part.name, given[part.name], own, *[parts[place] for _, parts in options])
    whole = [each for each in typed if not shape[-1] % (each[1][0].k or 1)]
    for leniency in range(_MOST_LENIENT + 1):
        for scaling, parts in whole + typed:  # a short last group is the last resort
            tensors = [_shaped(part, given[part.name], shape, leniency) for part in parts]
            fitting = [(part, each) for part, each in zip(parts, tensors, strict=True) if each is not None]
            if len(fitting) == len(parts):
                return scaling, tuple([_typed(part.name, each, own, part) for part, each in fitting])
    found = " and ".join(f"{name} has shape {list(each.shape)}" for name, each in given.items())
    choices = (
        " and ".join(str(list(part.shape(shape))) for part in parts)
        + (f" (per {scaling})" if scaling else "")
        for scaling, parts in typed or options
    )
    raise SpecError(f"{found}; {own.name} of shape {list(shape)} needs {' or '.join(choices)}")


_MOST_LENIENT = 2


def _shaped(part: Part, tensor: torch.Tensor, shape: Shape, leniency: int) -> torch.Tensor | None:
    """The part, if its shape fits: exactly, then as one value of any rank, then as a checkpoint's column."""
    if tensor.shape == part.shape(shape):
        return tensor
    if leniency >= 1 and part.is_scalar and tensor.numel() == 1 and tensor.dim() <= len(shape):
        return tensor
    if leniency >= 1 and (part.rows, part.k) == (None, 1) and len(shape) == 2 and tensor.shape == shape[1:]:
        return tensor.unsqueeze(0)  # one for each column, as an order is
    if leniency >= 2 and (part.rows, part.k) == (1, None):
        if len(shape) == 2 and tensor.shape == shape[:1]:
            return tensor.unsqueeze(-1)
        if tensor.shape == (*shape[:-2], 1, 1):  # one for each member of a batch
            return tensor.expand(part.shape(shape))
    return None
