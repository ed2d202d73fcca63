"""Tokens per second under transformers' own `generate`, stock and on gemmcore, for one sequence.

    python examples/generate_speed.py Qwen/Qwen2.5-7B [--formats bf16 fp8 mxfp4 int4]

It reads only the config, and the weights are random. The format `checkpoint` loads the real ones, with
`gemmcore.nn.from_pretrained`. "Compiled" is `cache_implementation="static"`, with which transformers compiles
each step and replays it from a CUDA graph.
"""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

import gemmcore

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 128, 3
LOOPS: dict[str, dict[str, str]] = {"eager": {}, "compiled": {"cache_implementation": "static"}}
STOCK = "stock"


def built(source: str, format: str, device: str) -> Any:
    if format == "checkpoint":
        return gemmcore.nn.from_pretrained(source, device_map=device)
    config = transformers.AutoConfig.from_pretrained(source)
    vars(config).pop("quantization_config", None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return model if format == STOCK else gemmcore.nn.convert(model, None if format == "bf16" else format)


def tokens_per_second(model: Any, loop: str) -> float:
    """The prompt's time counts too."""
    prompt = torch.arange(PROMPT_TOKENS, device=model.device)[None]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    start = time.perf_counter()
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths, **LOOPS[loop]
    ).cpu()
    return NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8", "mxfp4", "int4"])
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    models = {format: built(options.model, format, device) for format in (STOCK, *options.formats)}

    print("| loop | layers | tokens/s | speed-up |\n|---|---|---|---|")
    for loop in LOOPS:
        rounds = [
            {name: tokens_per_second(each, loop) for name, each in models.items()} for _ in range(1 + ROUNDS)
        ]
        rates = {name: statistics.median(each[name] for each in rounds[1:]) for name in models}
        for name, rate in rates.items():
            print(f"| {loop} | {name} | {rate:.0f} | {rate / rates[STOCK]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
