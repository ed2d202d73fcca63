"""Tokens per second and memory of a Llama-3-8B-shaped model with random weights, on stock torch and gemmcore.

    python examples/llama_decode.py [--batch 1 16] [--context 1024]

Only the linear layers differ. Each step is compiled, and replayed from a CUDA graph. It needs about 75 GB.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import gemmcore

LAYERS, HIDDEN, INTERMEDIATE, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD = 32, 8, 128
STEPS, ROUNDS = 64, 7

FORMATS = {"bf16": None, "FP8": "fp8_e4m3", "MXFP4": "mxfp4", "NVFP4": "nvfp4", "int4": "int4"}
FUSED_FORMATS = ("bf16", "int4")
STOCK = "stock torch"

SWIGLU = gemmcore.gated(lambda gate, up: F.silu(gate) * up)
ADD = gemmcore.elementwise(lambda total, residual: total + residual)
Pair = tuple[Any, torch.Tensor]


class Fusions(NamedTuple):
    """What runs in the epilogue of a GEMM, and not in a kernel after it."""

    gate: bool = False
    residual: bool = False


def fused(layer: nn.Linear, x: torch.Tensor, epilogue: Any) -> torch.Tensor:
    return gemmcore.run(
        gemmcore.GemmSpec(x, getattr(layer.weight, "prepared", layer.weight), epilogue=epilogue)
    )


def added(x: torch.Tensor | None, residual: torch.Tensor) -> torch.Tensor:
    return residual if x is None else residual + x


def rotated(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = x.float().chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


class Block(nn.Module):
    """As servers have it: fused QKV and gate-up, and each residual added where the next norm reads it."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN, 1e-5), nn.RMSNorm(HIDDEN, 1e-5)
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.output = nn.Linear(HEADS * HEAD, HIDDEN, bias=False)
        self.gate_up = nn.Linear(HIDDEN, 2 * INTERMEDIATE, bias=False)
        self.down = nn.Linear(INTERMEDIATE, HIDDEN, bias=False)

    def forward(
        self,
        x: torch.Tensor | None,
        residual: torch.Tensor,
        cache: Pair,
        position: torch.Tensor,
        angles: torch.Tensor,
        fusions: Fusions,
    ) -> Pair:
        residual, (keys, values) = added(x, residual), cache
        heads = self.qkv(self.attention_norm(residual)).unflatten(-1, (-1, HEAD))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        keys[:, :, position], values[:, :, position] = rotated(k, angles)[:, :, None], v[:, :, None]
        scores = rotated(q, angles).unflatten(1, (KV_HEADS, -1)) @ keys.mT * HEAD**-0.5
        later = torch.arange(keys.shape[2], device=keys.device) > position
        attended = (scores.masked_fill(later, -torch.inf).softmax(-1) @ values).flatten(1)
        residual = added(*self.projected(self.output, attended, residual, fusions))
        if fusions.gate:
            hidden = fused(self.gate_up, self.mlp_norm(residual), SWIGLU)
        else:
            gate, up = self.gate_up(self.mlp_norm(residual)).chunk(2, -1)
            hidden = F.silu(gate) * up
        return self.projected(self.down, hidden, residual, fusions)

    @staticmethod
    def projected(layer: nn.Linear, x: torch.Tensor, residual: torch.Tensor, fusions: Fusions) -> Pair:
        """What has yet to be added, and the residual."""
        return (None, fused(layer, x, ADD.bind(residual))) if fusions.residual else (layer(x), residual)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = nn.RMSNorm(HIDDEN, 1e-5), nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def start(self, tokens: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, ...]:
        angles = position * 500000 ** -(torch.arange(HEAD, device=tokens.device) % (HEAD // 2)).float().div(
            HEAD // 2
        )
        x = self.embedding(tokens)
        return x, torch.zeros_like(x), angles

    def finish(self, x: torch.Tensor | None, residual: torch.Tensor) -> Pair:
        logits = self.head(self.norm(added(x, residual)))
        return logits, logits.argmax(-1)


def captured(model: Llama, fusions: Fusions, caches: list[Any]) -> tuple[Callable[[], float], torch.Tensor]:
    """A function that decodes the context's last tokens and gives their rate; and the first step's logits."""
    batch, _, context, _ = caches[0][0].shape
    torch.manual_seed(1)
    with torch.device("cuda"):
        tokens, position = torch.randint(VOCABULARY, (batch,)), torch.tensor([context - STEPS])
    # One compilation serves all the blocks.
    parts: list[Any] = [Llama.start, Block.forward, Llama.finish]
    start, block, finish = (torch.compile(each, fullgraph=True, dynamic=False) for each in parts)

    def step() -> torch.Tensor:
        x, residual, angles = start(model, tokens, position)
        for layer, cache in zip(model.blocks, caches, strict=True):
            x, residual = block(layer, x, residual, cache, position, angles, fusions)
        logits, chosen = finish(model, x, residual)
        tokens.copy_(chosen), position.add_(1)
        return logits  # type: ignore[no-any-return]

    logits, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def decode(keeps_its_tensors: object = step) -> float:
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        position.fill_(context - STEPS)
        begin.record()
        for _ in range(STEPS):
            graph.replay()
        end.record()
        end.synchronize()
        return float(batch * STEPS / begin.elapsed_time(end) * 1e3)

    return decode, logits.float()


def gigabytes(model: Llama) -> float:
    return float(sum(each.nbytes for each in model.state_dict().values())) / 1e9


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=int, default=1024, help=f"{STEPS} or more")
    options = parser.parse_args()
    if not torch.cuda.is_available() or options.context < STEPS or min(options.batch) < 1:
        parser.error(f"it needs a GPU, batches of 1 or more, and a context of {STEPS} or more")
    torch.set_default_dtype(torch.bfloat16)
    torch._dynamo.config.recompile_limit = 64

    with torch.device("cuda"):
        stock = Llama()
    rows = {STOCK: (stock, Fusions())}
    for name, format in FORMATS.items():
        model: Any = gemmcore.nn.convert(copy.deepcopy(stock), format)
        rows[name] = model, Fusions()
        if name in FUSED_FORMATS:
            rows[f"{name}, gated epilogue"] = model, Fusions(gate=True)
            rows[f"{name}, gated and residual epilogues"] = model, Fusions(gate=True, residual=True)

    print(torch.cuda.get_device_name(), f"torch {torch.__version__}, context {options.context}\n")
    print("| batch | linear layers | tokens/s | speed-up | weights, GB | logits' error |")
    print("|---" * 6 + "|")
    for batch in options.batch:
        with torch.device("cuda"):
            caches = [
                tuple(torch.randn(batch, KV_HEADS, options.context, HEAD) for _ in "kv")
                for _ in range(LAYERS)
            ]
        runs = {name: captured(*row, caches) for name, row in rows.items()}
        rounds = [{name: decode() for name, (decode, _) in runs.items()} for _ in range(ROUNDS)]
        rates = {name: statistics.median(each[name] for each in rounds) for name in runs}
        exact = runs[STOCK][1]
        for name, (_, logits) in runs.items():
            figures = (
                f"{rates[name]:.0f} | {rates[name] / rates[STOCK]:.3f}× | {gigabytes(rows[name][0]):.1f}"
            )
            print(
                f"| {batch} | {name} | {figures} | {(logits - exact).norm() / exact.norm():.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
