"""vLLM's linear layers on gemmcore: replicated, column-parallel, row-parallel, and fused."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearMethodBase,
    RowParallelLinear,
    StackedColumnParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter

from gemmcore._base.errors import SpecError
from gemmcore._spec.spec import GemmSpec
from gemmcore._torch.calls import run
from gemmcore._weights.checkpoints.layout import Activations, Loaded
from gemmcore._weights.joining import join
from gemmcore._weights.prepare import prepare
from gemmcore.integrations.vllm.arrivals import UNKNOWN_COUNT, Arrivals, Receiver, add_receivers, counted
from gemmcore.integrations.vllm.held import Held, InPlace
from gemmcore.integrations.vllm.sources import Source, as_stored, cut, largest
from gemmcore.integrations.vllm.startup import Startup
from gemmcore.nn._layer import placeholder


@register_weight_loader_v2_supported_method
class GemmcoreDenseLinear(UnquantizedLinearMethod):  # type: ignore[misc]
    """A weight in floats. vLLM makes and loads it."""

    def __init__(self, startup: Startup) -> None:
        super().__init__()
        self._startup, self._invariant = startup, startup.batch_invariant
        self._weight: InPlace | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._weight is None:
            _check_shards(layer)
            self._weight = InPlace(layer.weight)
        self._startup.loaded(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return run(self.specs(layer, x, bias)[0])

    def specs(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> list[GemmSpec]:
        weight = self._weight.of(layer.weight) if self._weight else layer.weight
        return [GemmSpec(x, weight, bias, batch_invariant=self._invariant)]

    def templates(self, layer: Any) -> list[GemmSpec]:
        return self.specs(layer, placeholder(layer.weight, layer.weight.shape[-1]), _bias_of(layer))


class _Gemm(NamedTuple):
    """Some of a layer's outputs. There are several only if a fused layer's shards cannot be joined."""

    rows: slice
    weight: Any
    quantize_a: str | None
    a_scale: Any
    smoothing: torch.Tensor | None


class GemmcoreLinear(LinearMethodBase):  # type: ignore[misc]
    """A weight that is quantised in the checkpoint, or as it loads. `sources` has each shard's, or one."""

    def __init__(self, layer: Any, sources: Sequence[Source], startup: Startup) -> None:
        """Raises `SpecError` if gemmcore cannot take the layer."""
        self._name, self._sources, self._startup = layer.prefix, sources, startup
        self._invariant, self._dtype = startup.batch_invariant, layer.params_dtype
        self._shard_ids = shard_ids_of(layer)
        self._k = getattr(layer, "input_size_per_partition", layer.input_size)
        if getattr(layer, "padding_size", 0):
            raise SpecError("its outputs are padded")
        recipes = {(each.layout and each.layout.recipe, each.expected) for each in sources}
        if len(recipes) > 1 and len(sources) != len(self._shard_ids):
            raise SpecError("its shards differ in format, and are not one to a module of the checkpoint")
        self._cuts_k = self._k != layer.input_size
        for source in sources:
            whole = source.on_meta(layer.input_size, self._dtype)
            startup.options.try_cuts(
                as_stored(whole)[0] if self._cuts_k else whole, layer.input_size, self._k
            )
        self._pieces: dict[int, Loaded] = {}
        """The rows that have been read since the last load was whole, by the first of each run."""
        self._held = Held()
        self._gemms: list[_Gemm] = []
        self._inputs: torch.Tensor | None = None
        """With act-order a rank has whole groups of the columns, and their inputs lie on all the ranks."""

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        self._edges = [0, *itertools.accumulate(output_partition_sizes)]
        self._device = torch.get_default_device()
        self._arrivals = Arrivals(self._dtype, self._device)
        counts = collections.Counter(name for each in self._sources for name in each.possible)
        is_known = all(each.expected is not None for each in self._sources)
        add_receivers(layer, counts if is_known else dict.fromkeys(counts, UNKNOWN_COUNT), self._dtype, _load)
        for source in self._sources:
            for name in source.possible:
                getattr(layer, name).output_dim = source.output_dim(name)
        layer.input_size_per_partition = input_size_per_partition  # MLA reads it, of any layer

    def receive(self, layer: Any, name: str, tensor: torch.Tensor, shard_id: Any) -> None:
        if whole := self._arrivals.add(shard_id, self._source_of(shard_id), name, tensor):
            self._keep(layer, whole, shard_id)

    def process_weights_after_loading(self, layer: Any) -> None:
        for shard_id, whole in self._arrivals.rest():
            self._keep(layer, whole, shard_id)
        if self._startup.is_dummy and not (self._gemms or self._pieces):
            self._load_dummy(layer)
        if self._pieces or not self._gemms:
            rows, self._pieces = self._rows_read(), {}
            raise SpecError(f"{self._name}: only {rows} of its {self._edges[-1]} rows were loaded")
        self._held.show(layer)
        self._startup.loaded(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self._inputs is not None:
            x = tensor_model_parallel_all_gather(x.contiguous()).index_select(-1, self._inputs)
        results = [run(spec) for spec in self.specs(layer, x, bias)]
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def specs(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> list[GemmSpec]:
        return [
            GemmSpec(
                x if each.smoothing is None else (x * each.smoothing).to(x.dtype),
                each.weight,
                bias if bias is None or len(self._gemms) == 1 else bias[each.rows],
                quantize_a=each.quantize_a,
                a_scale=each.a_scale,
                batch_invariant=self._invariant,
            )
            for each in self._gemms
        ]

    def templates(self, layer: Any) -> list[GemmSpec]:
        x = placeholder(self._gemms[0].weight, self._k, self._dtype)
        return self.specs(layer, x, _bias_of(layer))

    def _source_of(self, shard_id: Any) -> Source:
        has_own = len(self._sources) == len(self._shard_ids) and shard_id in self._shard_ids
        return self._sources[self._shard_ids.index(shard_id) if has_own else 0]

    def _ranks(self, layer: Any) -> int:
        """Among how many the rows are divided."""
        return int(layer.tp_size) if isinstance(layer, ColumnParallelLinear) else 1

    def _load_dummy(self, layer: Any) -> None:
        edges = self._edges if len(self._shard_ids) > 1 else (0, self._edges[-1])
        for shard_id, (start, end) in zip(self._shard_ids, itertools.pairwise(edges), strict=True):
            source = self._source_of(shard_id)
            tensors = source.dummy(
                (end - start) * self._ranks(layer), layer.input_size, self._dtype, self._device
            )
            self._keep(layer, source.read(tensors, self._dtype), shard_id)

    def _keep(self, layer: Any, whole: Loaded, shard_id: Any) -> None:
        """Cuts this rank's part out of a module, and prepares the layer once it has all its rows."""
        if len(whole.weight.shape) != 2 or whole.weight.shape[1] != layer.input_size:
            raise SpecError(
                f"{self._name} has {layer.input_size} inputs, but its weight is {list(whole.weight.shape)}"
            )
        first = layer.tp_rank * self._k if self._cuts_k else 0
        columns = slice(first, first + self._k)
        whole, order = as_stored(whole) if self._cuts_k else (whole, None)
        runs = list(self._runs(layer, n := whole.weight.shape[0], shard_id))
        if n > (most := self._ranks(layer) * sum(rows.stop - rows.start for _, rows in runs)):
            raise SpecError(f"{self._name} has room for {most} rows of a weight that has {n}")
        for start, rows in runs:
            piece = self._startup.finished(cut(whole, rows, columns))
            if getattr(layer, "is_mla_kv_b_proj", False):  # MLA finds the weight by multiplying the identity
                piece = piece._replace(a_scale=None, activations=Activations())
            self._pieces[start] = piece
        if self._rows_read() == self._edges[-1]:
            pieces, self._pieces = self._pieces, {}
            inputs = None if order is None else order[columns].clone()
            self._hold(layer, _joined([pieces[start] for start in sorted(pieces)]), inputs)

    def _runs(self, layer: Any, n: int, shard_id: Any) -> Iterator[tuple[int, slice]]:
        """Where a module's rows go. vLLM's own loader shows it, on a column of their numbers."""
        places = torch.arange(n, device="cpu")[:, None]
        if not self._cuts_k:
            loader = getattr(layer, "weight_loader_v2", layer.weight_loader)
            unset = torch.full((self._edges[-1], 1), -1, device="cpu")
            probe = ModelWeightParameter(data=unset, input_dim=1, output_dim=0, weight_loader=loader)
            probe.tp_rank, probe.tp_size = layer.tp_rank, layer.tp_size
            loader(probe, places, *([] if shard_id is None else [shard_id]))
            places = probe.data
        rows = places.flatten()
        breaks = (rows.diff() != 1) & ((rows[1:] >= 0) | (rows[:-1] >= 0))
        edges = sorted({*self._edges, *(breaks.nonzero().flatten() + 1).tolist()})
        for start, end in itertools.pairwise(edges):
            if (row := int(rows[start])) >= 0:
                yield start, slice(row, row + end - start)

    def _rows_read(self) -> int:
        return sum(each.weight.shape[0] for each in self._pieces.values())

    def _hold(self, layer: Any, parts: Sequence[Loaded], inputs: torch.Tensor | None) -> None:
        values: dict[str, Any] = {"inputs": inputs}
        for index, part in enumerate(parts):
            own = {"weight": prepare(part.weight), "a_scale": part.a_scale, "smoothing": part.smoothing}
            values |= {f"{name}{index}": each for name, each in own.items()}
        self._held.put(layer, self._name, values)
        held, ends = self._held.values, itertools.accumulate(part.weight.shape[0] for part in parts)
        self._inputs = held.get("inputs")
        self._gemms = self._gemms or [
            _Gemm(
                slice(end - part.weight.shape[0], end),
                held[f"weight{index}"],
                part.activations.quantize_a,
                held.get(f"a_scale{index}", part.activations.a_scale),
                held.get(f"smoothing{index}"),
            )
            for index, (part, end) in enumerate(zip(parts, ends, strict=True))
        ]


def shard_ids_of(layer: Any) -> tuple[Any, ...]:
    """What vLLM's loaders call the shards of a fused layer."""
    return getattr(layer, "shard_ids", (None,))


def _check_shards(layer: Any) -> None:
    """vLLM leaves this check out if there is a `--quantization`."""
    if isinstance(layer, StackedColumnParallelLinear) and (missing := layer.pop_missing_shards()):
        raise SpecError(f"{layer.prefix}: the shard {missing[0]} was not loaded")


def _load(layer: Any, param: Receiver, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
    if counted(param):
        layer.quant_method.receive(layer, param.known_as, loaded_weight, loaded_shard_id)


def _bias_of(layer: Any) -> Any:
    """A row-parallel layer adds it on the first rank only."""
    is_left_out = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0)
    return None if is_left_out else layer.bias


def _joined(pieces: Sequence[Loaded]) -> list[Loaded]:
    """The same rows, in as few weights as possible."""
    parts = [pieces[0]]
    for piece in pieces[1:]:
        last = parts[-1]
        if last.activations == piece.activations and _same(last.smoothing, piece.smoothing):
            with contextlib.suppress(SpecError):
                a_scale = largest([last.a_scale, piece.a_scale])
                parts[-1] = last._replace(weight=join([last.weight, piece.weight]), a_scale=a_scale)
                continue
        parts.append(piece)
    return parts


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
