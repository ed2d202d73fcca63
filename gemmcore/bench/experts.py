"""Timing grouped GEMMs and MoE layers, which read only the experts that have rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gemmcore import GemmSpec, MoeSpec, Quantized, dequantize
from gemmcore.bench import timing
from gemmcore.bench.peers import Peer
from gemmcore.formats import Matrix, stored
from gemmcore.plugin._moe import layer_sums


def rerouted(spec: Any, copies: list[GemmSpec]) -> list[GemmSpec]:
    """Each copy of the weights again with other experts' rows, until none is cached when its turn comes."""
    count = spec.b.shape[0]
    touched = min(count, spec.problem.stages[0].m)
    wanted = math.ceil(timing.ROTATED_BYTES / (stored(spec.b).nbytes * touched / count * len(copies)))
    shifts = range(0, count, touched)[: min(wanted, max(1, timing.MAX_COPIES // len(copies)))]

    def routing(shift: int) -> dict[str, torch.Tensor]:
        if isinstance(spec, MoeSpec):
            return {"expert_ids": (spec.expert_ids + shift) % count}
        sizes = spec.offsets.diff(prepend=spec.offsets.new_zeros(1))
        return {"offsets": sizes.roll(shift).cumsum(0, dtype=torch.int32)}

    return [each.replace(**routing(shift)) for shift in shifts for each in copies]


def peer_for(specs: Sequence[Any]) -> Peer:
    """torch's grouped GEMM in bf16, the only type that it takes on a GPU, among torch's operations."""
    dense: dict[int, torch.Tensor] = {}

    def in_bf16(matrix: Matrix) -> torch.Tensor:
        if id(matrix) not in dense:
            is_quantized = isinstance(matrix, Quantized)
            dense[id(matrix)] = (
                dequantize(matrix, torch.bfloat16) if is_quantized else stored(matrix).bfloat16()
            )
        return dense[id(matrix)]

    def multiply(spec: GemmSpec) -> torch.Tensor:
        sums = torch._grouped_mm(spec.a, spec.b.mT, spec.offsets)
        if spec.bias is not None:
            rows = torch.arange(len(sums), device=sums.device, dtype=torch.int32)
            sums += spec.bias[
                torch.searchsorted(spec.offsets, rows, right=True).clamp(max=len(spec.bias) - 1)
            ]
        return spec.epilogue.applied(sums).bfloat16() if spec.epilogue else sums

    is_layer = isinstance(specs[0], MoeSpec)
    roles = ("a", "b", "down") if is_layer else ("a", "b")
    own = [each.replace(**{role: in_bf16(getattr(each, role)) for role in roles}) for each in specs]
    name = "torch._grouped_mm" + ", dequantised" * specs[0].problem.is_quantized
    if is_layer:
        return Peer(name, lambda index: layer_sums(own[index], multiply).bfloat16())
    return Peer(name, lambda index: multiply(own[index]))
