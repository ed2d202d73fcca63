"""How a checkpoint stores one quantised layer, as data; and the one way from its tensors to a weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints import words
from gemmcore.formats import Quantized, named

Role = Literal[
    "data",
    "scale",
    "zero",
    "global_scale",
    "groups",  # each column's group: g_idx
    "size",  # N and K
    "a_scale",
    "smoothing",
    "zeros",  # a symmetric layer's zero point, which must be zero
    "unused",  # the recipe gives it no meaning
]

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
WIDEST_GROUP = 128
"""A scale that a multiple of this many values share is repeated for each group of this size."""


class Cut(NamedTuple):
    """A dimension of a stored tensor that runs along N or K."""

    along: Literal["n", "k"]
    step: int = 1
    """How many rows or columns of the weight one index stands for. The last may stand for fewer."""


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True)
class Stored:
    """One tensor of a layer. A stack of experts has more dimensions before these."""

    role: Role
    dims: tuple[Cut | int, ...]
    """For each dimension, how it follows N or K; or its size, if it follows neither."""
    dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES
    """The types that files have, the usual one first. Keep the file's: a cast would change the values."""
    unpack: Callable[[torch.Tensor], torch.Tensor] = _as_it_is
    """Gives it in gemmcore's layout and encoding: N before K, and each row by itself."""
    _: KW_ONLY
    optional: bool = False
    aliases: tuple[str, ...] = ()
    """Other names that files have for it."""

    def shape(self, n: int, k: int) -> tuple[int, ...]:
        """Its shape for a weight [N, K]. Files differ from this in dimensions of size 1."""
        sizes = {"n": n, "k": k}
        return tuple(-(-sizes[dim.along] // dim.step) if isinstance(dim, Cut) else dim for dim in self.dims)

    def cut(self, along: str) -> tuple[int, int] | None:
        """The dimension, counted from the end, that runs along "n" or "k", and its step; or None."""
        for index, dim in enumerate(self.dims, -len(self.dims)):
            if isinstance(dim, Cut) and dim.along == along:
                return index, dim.step
        return None


@dataclass(frozen=True)
class Activations:
    """How a checkpoint quantises a layer's input. The default is not at all: weight-only."""

    quantize_a: str | None = None
    a_scale: Literal["row", "group", "tensor", "static"] | None = None
    """As `GemmSpec`'s, but "static" stands for the tensor in `Loaded.a_scale`."""
    unmet: str | None = None
    """What the checkpoint asks for that this is not, as a clause for a warning. The weight is still exact."""


@dataclass(frozen=True)
class Recipe:
    """What a layer computes, whoever wrote it."""

    format: str
    group_size: int | None = None
    """How many values along K share a scale in the file; None for a whole row."""
    rows: int | None = 1
    """How many rows share a scale in the file; None for all of them."""
    zero_point: bool = False
    act_order: bool = False
    """Whether the groups may be scattered along K. If they are, the weight has an "order" part."""
    activations: Activations = Activations()

    @property
    def quantize_a(self) -> str | None:
        """The format of the activations, or None if they stay as they are."""
        return self.activations.quantize_a

    @property
    def a_scale(self) -> str | None:
        """How the activations are scaled."""
        return self.activations.a_scale

    @property
    def scale_dims(self) -> tuple[Cut | int, ...]:
        """The dimensions of scales that are stored as [N, G]."""
        if self.rows is None:
            return ()
        return Cut("n", self.rows), Cut("k", self.group_size) if self.group_size else 1


class Loaded(NamedTuple):
    """A layer's weight. The layer computes (x · smoothing) @ weight.T."""

    weight: Quantized
    a_scale: torch.Tensor | None = None
    """The static scale of the activations: fp32, one value for each expert, which multiplies their codes."""
    smoothing: torch.Tensor | None = None
    """[..., K], in the order of x's columns. It is applied before the activations are quantised."""
    activations: Activations = Activations()


@dataclass(frozen=True)
class Layout:
    """A recipe, and the tensors in which one producer stores it."""

    recipe: Recipe
    tensors: Mapping[str, Stored]
    """By their names within the module, such as "qweight". The codes come first."""

    def name_of(self, name: str) -> str | None:
        """The key of `tensors` for a name in a file, which may be an alias."""
        return next((own for own, each in self.tensors.items() if name in (own, *each.aliases)), None)

    def read(self, tensors: Mapping[str, torch.Tensor]) -> Loaded:
        """A layer's weight, from all its tensors but the bias. They may be a stack of experts.

        Raises `SpecError` naming a tensor that is unknown, missing, or of another shape or type.
        """
        found = self._by_own_names(tensors)
        shape = self._weight_shape(found)
        parts: dict[str, torch.Tensor] = {}
        for name, tensor in found.items():
            if (stored := self.tensors[name]).role in ("size", "unused"):
                continue
            value = stored.unpack(_shaped(name, tensor, stored, shape))
            if stored.role == "zeros" and not value.is_meta and value.any():
                raise SpecError(f"{name} is not zero, but the layer is symmetric")
            parts[stored.role] = value
        weight = _weight(self.recipe, parts, shape)
        return Loaded(weight, _static(parts), parts.get("smoothing"), self.recipe.activations)

    def _by_own_names(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for name, tensor in tensors.items():
            if (own := self.name_of(name)) is None:
                raise SpecError(f"gemmcore does not know what {name} means in a {self.recipe.format} layer")
            if own in found:
                raise SpecError(f"{name} is a second {own}")
            if tensor.dtype not in (dtypes := self.tensors[own].dtypes):
                raise SpecError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
            found[own] = tensor
        if missing := [name for name, each in self.tensors.items() if not (each.optional or name in found)]:
            raise SpecError(f"the tensor {missing[0]} is missing")
        return found

    def _weight_shape(self, found: Mapping[str, torch.Tensor]) -> tuple[int, ...]:
        """[..., N, K], as the codes tell it. Only a "size" can show that their last word is not full."""
        name, codes = next(iter(self.tensors.items()))
        data = found[name]
        if data.dim() < len(codes.dims):
            raise SpecError(f"{name} has shape {list(data.shape)}; it needs {len(codes.dims)} dimensions")
        (n_dim, n_step), (k_dim, k_step) = [cut for along in "nk" if (cut := codes.cut(along))]
        n, k = data.shape[n_dim] * n_step, data.shape[k_dim] * k_step
        for name, size in found.items():
            if self.tensors[name].role == "size" and size.numel() and not size.is_meta:
                said = size.flatten()[-2:].tolist()
                if said[0] != n or not k - k_step < said[-1] <= k:
                    raise SpecError(f"{name} is {said}, but the codes are those of a weight of {[n, k]}")
                k = said[-1]
        return *data.shape[: data.dim() - len(codes.dims)], n, k


def _shaped(name: str, tensor: torch.Tensor, stored: Stored, weight: Sequence[int]) -> torch.Tensor:
    """The tensor in the shape that `stored` describes. One that a stack of experts shares is repeated."""

    def long_dims(shape: Sequence[int]) -> list[int]:
        return [size for size in shape if size != 1]

    own = stored.shape(*weight[-2:])
    wanted = (*weight[:-2], *own)
    if long_dims(tensor.shape) == long_dims(wanted):
        return tensor.reshape(wanted)
    if stored.cut("n") is None and long_dims(tensor.shape) == long_dims(own):
        return tensor.reshape(own).expand(wanted)
    raise SpecError(
        f"{name} has shape {list(tensor.shape)}; for a weight of {list(weight)} it would need {list(wanted)}"
    )


def _static(parts: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    return parts["a_scale"].float() if "a_scale" in parts else None


def _weight(recipe: Recipe, unpacked: Mapping[str, torch.Tensor], shape: Sequence[int]) -> Quantized:
    """Brings the parts to a grouping that the format has. No value changes."""
    data = unpacked["data"][..., : named(recipe.format).data_shape(shape)[-1]]
    parts = {
        name: _regrouped(unpacked[name], recipe, shape) for name in ("scale", "zero") if name in unpacked
    }
    if parts["scale"].dtype in FLOAT_TYPES and _scales_the_sums(recipe, parts):
        parts["scale"] = parts["scale"].float()
    if "global_scale" in unpacked:
        parts["global_scale"] = _for_each_row(unpacked["global_scale"].float(), shape)
    if "groups" in unpacked and (order := _order(unpacked["groups"], recipe)) is not None:
        data, parts["order"] = _gathered(data, order, named(recipe.format).bits), order.int()
    contiguous: dict[str, Any] = {name: each.contiguous() for name, each in parts.items()}
    return Quantized(data.contiguous(), format=recipe.format, **contiguous)


def _scales_the_sums(recipe: Recipe, parts: Mapping[str, torch.Tensor]) -> bool:
    """FP8 and per-channel int8 have fp32 scales; integers in groups keep the file's type."""
    return recipe.format != "int4" and (recipe.format != "int8" or parts["scale"].shape[-1:] in ((), (1,)))


def _for_each_row(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return values[..., None, None].expand(*shape[:-1], 1)


def _regrouped(part: torch.Tensor, recipe: Recipe, shape: Sequence[int]) -> torch.Tensor:
    """Scales or zero points, repeated where the file's groups are larger than the format's."""
    rows, size = recipe.rows, recipe.group_size
    if rows is None:
        has_scalars = len(shape) == 2 and recipe.format != "int4" and not recipe.zero_point
        return part if has_scalars else _for_each_row(part, shape)
    is_block = recipe.format.startswith("fp8") and rows == size == WIDEST_GROUP
    if not is_block:  # this also drops the padding of zero points that were packed along N
        part = part.repeat_interleave(rows, -2)[..., : shape[-2], :]
    if size and size > WIDEST_GROUP:
        part = part.repeat_interleave(size // WIDEST_GROUP, -1)[..., : -(-shape[-1] // WIDEST_GROUP)]
    return part


def _order(groups: torch.Tensor, recipe: Recipe) -> torch.Tensor | None:
    """[..., 1, K]: the columns, sorted by their groups. None if they already are."""
    if groups.is_meta:
        return groups.unsqueeze(-2) if recipe.act_order else None
    k = groups.shape[-1]
    in_order = (torch.arange(k, device=groups.device) // (recipe.group_size or k)).expand(groups.shape)
    if torch.equal(groups.long(), in_order):
        return None
    sorted_groups, order = groups.long().sort(stable=True)
    if not torch.equal(sorted_groups, in_order):
        raise SpecError(f"g_idx does not give {recipe.group_size or k} columns to each group")
    return order.unsqueeze(-2)


def _gathered(data: torch.Tensor, order: torch.Tensor, bits: int) -> torch.Tensor:
    """The codes, with their columns in that order."""
    if bits == 8:
        return data.take_along_dim(order.long(), -1)
    return words.codes(words.nibbles(data).take_along_dim(order.long(), -1), bits)
