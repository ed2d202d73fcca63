"""What a user would call without gemmcore."""

import copy
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemmcore import GemmSpec, Problem, Quantized, dequantize
from gemmcore.formats import fp8, mxfp4, named


class Peer(NamedTuple):
    """Another library's call for the same GEMM."""

    name: str
    call: Callable[[int], torch.Tensor]
    """Takes the index of a copy of b."""


def peer_for(spec: GemmSpec, weights: Sequence[Any]) -> Peer:
    """The call that does a spec's GEMM without gemmcore. `weights` are copies of b."""
    a, bias, problem = spec.a, spec.bias, spec.problem
    if problem.is_quantized:
        return _quantized_peer(spec, problem, weights)
    if a.dtype == torch.int8:
        return Peer("torch._int_mm", lambda index: torch._int_mm(a, weights[index].mT))
    if spec.b.dim() > 2:
        return Peer("torch.bmm", lambda index: torch.bmm(a, weights[index].mT))
    return Peer("F.linear", lambda index: F.linear(a, weights[index], bias))


def _quantized_peer(spec: GemmSpec, problem: Problem, weights: Sequence[Quantized]) -> Peer:
    a, b, bias, result = spec.a, spec.b, spec.bias, named(problem.out.format).dtype
    if a.device.type == "cuda" and not problem.batch:
        scales = {problem.a.scale, problem.b.scale}
        if named(problem.a.format) is named(b.format) is fp8.E4M3 and scales in ({"tensor"}, {"row"}):

            def scaled_mm(index: int) -> torch.Tensor:
                w = weights[index]
                return torch._scaled_mm(a.data, w.data.t(), a.scale, w.scale.t(), bias, out_dtype=result)

            return Peer("torch._scaled_mm", scaled_mm)
        humming_takes_it = (
            named(b.format) is mxfp4.MXFP4 and named(problem.a.format).bits == 16 and bias is None
        )
        if humming_takes_it and importlib.util.find_spec("humming"):
            return _humming(a, b, len(weights))
    dtype = result if isinstance(a, Quantized) else a.dtype
    x = dequantize(a, dtype) if isinstance(a, Quantized) else a
    dense, bias = [dequantize(w, dtype) for w in weights], None if bias is None else bias.to(dtype)
    if b.data.dim() > 2:
        return Peer("torch.bmm, dequantised", lambda index: torch.bmm(x, dense[index].mT))
    return Peer("F.linear, dequantised", lambda index: F.linear(x, dense[index], bias))


def _humming(a: torch.Tensor, b: Quantized, copies: int) -> Peer:
    """Humming's W4A16 kernel, which never quantises the activations."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(
        *b.shape,
        weight_config={"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
        torch_dtype=a.dtype,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    ).to(a.device)
    layer.load_from_unquantized(dequantize(b, a.dtype))
    layer.transform()
    layers = [copy.deepcopy(layer) for _ in range(copies)]
    # Its own choice for this M. Left to itself it would first compile its choices for every M.
    tuning = json.dumps(get_heuristics_config(layer.humming_config, a.shape[:-1].numel()))
    return Peer("Humming", lambda index: layers[index](a, tuning_config=tuning))
