"""Routed experts that are quantised in the checkpoint, or as they load.

vLLM calls the gate, up and down projections w1, w3 and w2. It hands over one expert's projection at a time,
whole; only gpt-oss hands over stacks, which it has cut for this rank and in which gate and up are one weight.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.layout import Layout, Loaded, Recipe
from gemmcore._weights.checkpoints.producers import common
from gemmcore._weights.joining import join, stack
from gemmcore._weights.prepare import prepare
from gemmcore.integrations.vllm.arrivals import UNKNOWN_COUNT, Arrivals, Receiver, add_receivers, counted
from gemmcore.integrations.vllm.experts import Experts
from gemmcore.integrations.vllm.held import Held
from gemmcore.integrations.vllm.sources import Source, Sources, cut, largest
from gemmcore.integrations.vllm.startup import Startup

GATE, UP, DOWN, GATE_UP = "w1", "w3", "w2", "w13"

Key = tuple[str, int | None]
"""A projection, and an expert's number on this rank; or None, for a whole stack."""


class QuantizedExperts(Experts):
    """Collects a layer's modules, and prepares it once it has them all."""

    def __init__(self, layer: Any, startup: Startup, sources: dict[Key, Source]) -> None:
        super().__init__(layer, startup)
        self._sources, self._held = sources, Held()
        self._pieces: dict[Key, Loaded] = {}
        self._biases: dict[Key, torch.Tensor] = {}
        self._operands: dict[str, Any] = {}

    def create_weights(self, layer: Any, **_: Any) -> None:
        self._device = torch.get_default_device()
        self._arrivals = Arrivals(self._dtype, self._device)
        counts = collections.Counter(
            f"{DOWN if projection == DOWN else GATE_UP}_{name}"
            for (projection, _), source in self._sources.items()
            for name in source.possible | ({"bias"} if self.moe.has_bias else set())
        )
        is_known = all(each.expected is not None for each in self._sources.values())
        add_receivers(layer, counts if is_known else dict.fromkeys(counts, UNKNOWN_COUNT), self._dtype, _load)

    def receive(self, layer: Any, key: Key, name: str, tensor: torch.Tensor) -> None:
        if key not in self._sources:
            raise SpecError(f"{self._name}: gemmcore did not expect the tensor {name} as {key}")
        if name == "bias":
            self._biases[key] = self.own_bias(key, tensor).to(self._device, self._dtype, copy=True)
        elif whole := self._arrivals.add(key, self._sources[key], name, tensor):
            self._keep(key, whole)
        self._hold_if_whole(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        for key, whole in self._arrivals.rest():
            self._keep(key, whole)
        if self._startup.is_dummy and not (self._operands or self._pieces):
            self._load_dummy()
        self._hold_if_whole(layer)
        if self._pieces or self._biases or not self._operands:
            lacking = self._sources.keys() - self._pieces.keys() or self._sources.keys() - self._biases.keys()
            self._pieces, self._biases = {}, {}
            raise SpecError(f"{self._sources[min(lacking)].name} was not loaded")
        self._held.show(layer)
        self._startup.loaded(layer)

    def operands(self, layer: Any) -> dict[str, Any]:
        return self._operands

    def own_part(self, key: Key, whole: Loaded) -> Loaded:
        """What this rank keeps of a module that has arrived."""
        raise NotImplementedError

    def own_bias(self, key: Key, bias: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def dummy(self, key: Key) -> tuple[Loaded, torch.Tensor]:
        """A weight and a bias, as they would arrive."""
        raise NotImplementedError

    def _keep(self, key: Key, whole: Loaded) -> None:
        if whole.smoothing is not None:
            raise SpecError(f"{self._sources[key].name}: gemmcore does not apply an expert's pre_quant_scale")
        self._pieces[key] = self._startup.finished(self.own_part(key, whole))

    def _load_dummy(self) -> None:
        for key in self._sources:
            whole, bias = self.dummy(key)
            self._keep(key, whole)
            if self.moe.has_bias:
                self._biases[key] = self.own_bias(key, bias)

    def _hold_if_whole(self, layer: Any) -> None:
        count = len(self._sources)
        if len(self._pieces) < count or (self.moe.has_bias and len(self._biases) < count):
            return
        pieces, biases, self._pieces, self._biases = self._pieces, self._biases, {}, {}
        if len(recipes := {each.activations for each in pieces.values()}) > 1:
            raise SpecError(f"{self._name}: its experts' activations are quantised in different ways")
        values: dict[str, Any] = {}
        scales = []
        for name, projections in (("gate_up", (GATE_UP, GATE, UP)), ("down", (DOWN,))):
            experts: dict[int | None, list[Key]] = collections.defaultdict(list)
            for key in (key for each in projections for key in self._sources if key[0] == each):
                experts[key[1]].append(key)
            weights = [[pieces[key].weight for key in keys] for keys in experts.values()]
            try:
                values[name] = prepare(weights[0][0] if None in experts else stack(map(_joined, weights)))
            except SpecError as error:
                raise SpecError(f"{self._name}: {error}") from None
            if biases:
                rows = [torch.cat([biases[key] for key in keys]) for keys in experts.values()]
                values[f"{name}_bias"] = rows[0] if None in experts else torch.stack(rows)
            scales.append(largest([pieces[key].a_scale for keys in experts.values() for key in keys]))
        if static := [each for each in scales if each is not None]:
            values["a_scale"] = torch.stack(static)
        self._held.put(layer, self._name, values)
        (recipe,) = recipes
        self._operands = {"quantize_a": recipe.quantize_a, "a_scale": recipe.a_scale} | self._held.values


def _joined(weights: Sequence[Any]) -> Any:
    return join(weights) if len(weights) > 1 else weights[0]


class GemmcoreExperts(QuantizedExperts):
    """Each expert's projections are modules of their own."""

    def __init__(self, layer: Any, startup: Startup, sources: dict[Key, Source]) -> None:
        super().__init__(layer, startup, sources)
        parallel = self.moe.moe_parallel_config
        self._inner, self._rank = self.moe.intermediate_size_per_partition, parallel.tp_rank
        self._whole_inner = self._inner * parallel.tp_size
        if self._whole_inner != self.moe.intermediate_size:
            raise SpecError(
                f"its {self.moe.intermediate_size} rows do not divide among {parallel.tp_size} ranks"
            )
        recipes = {(key[0] == DOWN, each.layout and each.layout.recipe) for key, each in sources.items()}
        if len(recipes) > len(dict(recipes)):  # each of the two stacks has one
            raise SpecError("its experts differ in format")
        if any(each.layout is None for each in sources.values()) and startup.options.format is None:
            raise SpecError("only some of its experts' weights are quantised")
        if any("pre_quant_scale" in (each.listed or ()) for each in sources.values()):
            raise SpecError("gemmcore does not apply an expert's pre_quant_scale")
        hidden, try_cuts = self.moe.hidden_dim, startup.options.try_cuts
        gate = try_cuts(sources[GATE, 0].on_meta(hidden, self._dtype), hidden, hidden)
        down = try_cuts(
            sources[DOWN, 0].on_meta(self._whole_inner, self._dtype), self._whole_inner, self._inner
        )
        if gate.activations != down.activations:
            raise SpecError("its two GEMMs quantise their activations in different ways")

    @property
    def _share(self) -> slice:
        return slice(self._rank * self._inner, (self._rank + 1) * self._inner)

    def _whole_shape(self, key: Key) -> tuple[int, int]:
        sizes = self._whole_inner, self.moe.hidden_dim
        return sizes[::-1] if key[0] == DOWN else sizes

    def own_part(self, key: Key, whole: Loaded) -> Loaded:
        if whole.weight.shape != (wanted := self._whole_shape(key)):
            raise SpecError(f"{self._sources[key].name} is {list(whole.weight.shape)}, not {list(wanted)}")
        return cut(whole, columns=self._share) if key[0] == DOWN else cut(whole, rows=self._share)

    def own_bias(self, key: Key, bias: torch.Tensor) -> torch.Tensor:
        if key[0] != DOWN:
            return bias[self._share]
        return torch.zeros_like(bias) if self._rank else bias

    def dummy(self, key: Key) -> tuple[Loaded, torch.Tensor]:
        source, (n, k) = self._sources[key], self._whole_shape(key)
        whole = source.read(source.dummy(n, k, self._dtype, self._device), self._dtype)
        return whole, torch.zeros(n, dtype=self._dtype, device=self._device)


def sources_of(layer: Any, sources: Sources) -> dict[Key, Source]:
    """Of this rank's experts, in their order."""
    names = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
    local = sorted((_local(layer, expert), expert) for expert in range(layer.moe_config.num_experts))
    return {
        (projection, own): sources.source(f"{layer.layer_name}.{expert}.{name}")
        for own, expert in local
        for projection, name in names.items()
        if own >= 0 and name is not None
    }


_MXFP4 = Recipe("mxfp4", common.MX_BLOCK)


class GemmcoreGptOssExperts(QuantizedExperts):
    """gpt-oss's two stacks. In MXFP4 its ranks get whole blocks, so their sizes may differ."""

    def __init__(self, layer: Any, startup: Startup, is_mxfp4: bool) -> None:
        layout = listed = None
        if is_mxfp4:
            layout = Layout(_MXFP4, stored := common.codes_and_scales(_MXFP4))
            listed = {
                name: torch.empty(0, dtype=each.dtypes[0], device="meta") for name, each in stored.items()
            }
        stacks = (GATE_UP, DOWN)
        sources: dict[Key, Source] = {
            (each, None): Source(f"{layer.layer_name}.{each}", layout, listed) for each in stacks
        }
        super().__init__(layer, startup, sources)
        parallel, whole = self.moe.moe_parallel_config, self.moe.intermediate_size
        step = common.MX_BLOCK if is_mxfp4 else 1
        share = -(-whole // (step * parallel.tp_size)) * step
        if share * (parallel.tp_size - 1) >= whole:
            raise SpecError(f"its {whole} rows leave some of {parallel.tp_size} ranks with none")
        self._inner = min(share, whole - share * parallel.tp_rank)
        for k in () if is_mxfp4 else (self._inner, self.moe.hidden_dim):
            startup.options.try_cuts(sources[DOWN, None].on_meta(k, self._dtype), k, k)

    def own_part(self, key: Key, whole: Loaded) -> Loaded:
        return cut(whole)

    def own_bias(self, key: Key, bias: torch.Tensor) -> torch.Tensor:
        return bias

    def dummy(self, key: Key) -> tuple[Loaded, torch.Tensor]:
        source, experts, hidden = self._sources[key], self.moe.num_local_experts, self.moe.hidden_dim
        n, k = (hidden, self._inner) if key[0] == DOWN else (2 * self._inner, hidden)
        rows = source.dummy(experts * n, k, self._dtype, self._device)
        whole = source.read({name: each.view(experts, n, -1) for name, each in rows.items()}, self._dtype)
        return whole, torch.zeros(experts, n, dtype=self._dtype, device=self._device)


def _local(layer: Any, expert: int) -> int:
    """Its number on this rank, or -1."""
    return int(layer.expert_map_manager.map_global_to_local(expert))


def _load(
    layer: Any,
    param: Receiver,
    loaded_weight: torch.Tensor,
    weight_name: str | None = None,
    shard_id: str | None = None,
    expert_id: int | None = None,
    return_success: bool = False,
) -> bool:
    stack_name, _, name = param.known_as.partition("_")
    if shard_id is None or expert_id is None:
        parts: dict[Key, torch.Tensor] = {(stack_name, None): loaded_weight}
    elif name == "weight" and loaded_weight.dim() == 3:  # Llama 4 hands over all of this rank's at once
        parts = {(shard_id, own): each for own, each in enumerate(loaded_weight)}
    else:
        parts = {(shard_id, own): loaded_weight} if (own := _local(layer, expert_id)) >= 0 else {}
    for key, tensor in parts.items():
        if counted(param):
            layer.quant_method.receive(layer, key, name, tensor)
    return bool(parts)


_load.supports_moe_loading = True  # type: ignore[attr-defined]
