"""Tokens per second and memory of a Llama-3-8B-shaped model with random weights, on stock torch and gemmcore.

    python examples/llama_decode.py [--batch 1 16] [--context 1024]

Only the linear layers differ. Each step is compiled, and replayed from a CUDA graph. It needs about 60 GB.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import gemmcore

LAYERS, HIDDEN, INTERMEDIATE, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD = 32, 8, 128
STEPS, ROUNDS = 64, 7

FORMATS: dict[str, Any] = {"gemmcore bf16": None, "gemmcore FP8": "fp8_e4m3", "gemmcore MXFP4": "mxfp4"}
Pair = tuple[torch.Tensor, torch.Tensor]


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
        x: torch.Tensor,
        residual: torch.Tensor,
        cache: Pair,
        position: torch.Tensor,
        angles: torch.Tensor,
    ) -> Pair:
        residual, (keys, values) = residual + x, cache
        heads = self.qkv(self.attention_norm(residual)).unflatten(-1, (-1, HEAD))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        keys[:, :, position], values[:, :, position] = rotated(k, angles)[:, :, None], v[:, :, None]
        scores = rotated(q, angles).unflatten(1, (KV_HEADS, -1)) @ keys.mT * HEAD**-0.5
        later = torch.arange(keys.shape[2], device=x.device) > position
        residual = residual + self.output(
            (scores.masked_fill(later, -torch.inf).softmax(-1) @ values).flatten(1)
        )
        gate, up = self.gate_up(self.mlp_norm(residual)).chunk(2, -1)
        return self.down(F.silu(gate) * up), residual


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

    def finish(self, x: torch.Tensor, residual: torch.Tensor) -> Pair:
        logits = self.head(self.norm(residual + x))
        return logits, logits.argmax(-1)


def captured(model: Llama, batch: int, context: int) -> tuple[Callable[[], float], torch.Tensor]:
    """A function that decodes the context's last tokens and gives their rate; and the first step's logits."""
    torch.manual_seed(1)
    with torch.device("cuda"):
        caches = [tuple(torch.randn(batch, KV_HEADS, context, HEAD) for _ in "kv") for _ in model.blocks]
        tokens, position = torch.randint(VOCABULARY, (batch,)), torch.tensor([context - STEPS])
    # One compilation serves all the blocks.
    parts: list[Any] = [Llama.start, Block.forward, Llama.finish]
    start, block, finish = (torch.compile(each, fullgraph=True, dynamic=False) for each in parts)

    def step() -> torch.Tensor:
        x, residual, angles = start(model, tokens, position)
        for layer, cache in zip(model.blocks, caches, strict=True):
            x, residual = block(layer, x, residual, cache, position, angles)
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
        return batch * STEPS / float(begin.elapsed_time(end)) * 1e3

    return decode, logits.float()


def with_memory(make: Callable[..., Any], *arguments: object) -> tuple[Any, float]:
    """Its result, and the GB that that holds."""
    before = torch.cuda.memory_allocated()
    return make(*arguments), (torch.cuda.memory_allocated() - before) / 1e9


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
        models = {"stock torch": with_memory(Llama)}
    stock = models["stock torch"][0]
    for name, format in FORMATS.items():
        models[name] = with_memory(lambda format: gemmcore.nn.convert(copy.deepcopy(stock), format), format)

    print(torch.cuda.get_device_name(), f"torch {torch.__version__}, context {options.context}\n")
    print("| batch | linear layers | tokens/s | speed-up | weights, GB | with KV cache, GB | logits' error |")
    print("|---" * 7 + "|")
    for batch in options.batch:
        runs = {
            name: with_memory(captured, model, batch, options.context) for name, (model, _) in models.items()
        }
        rounds = [{name: run[0][0]() for name, run in runs.items()} for _ in range(ROUNDS)]
        rates = {name: statistics.median(each[name] for each in rounds) for name in runs}
        exact = runs["stock torch"][0][1]
        for name, ((_, logits), more) in runs.items():
            speed_up, weights = rates[name] / rates["stock torch"], models[name][1]
            figures = f"{rates[name]:.0f} | {speed_up:.3f}× | {weights:.1f} | {weights + more:.1f}"
            print(
                f"| {batch} | {name} | {figures} | {(logits - exact).norm() / exact.norm():.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
