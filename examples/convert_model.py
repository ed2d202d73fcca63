"""Converts a Hugging Face model to each format, lets it answer, and measures its perplexity on a text.

    python examples/convert_model.py TEXT_FILE [--model NAME] [--windows 16]

It needs transformers, and uses a GPU if there is one.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemmcore

WINDOW = 1024  # tokens
QUESTION = "What is the capital of France?"
CONVERSIONS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "FP8 (W8A16)": {"format": "fp8_e4m3"},
    "FP8 (W8A8)": {"format": "fp8_e4m3", "quantize_a": "fp8_e4m3"},
    "int8 (W8A16)": {"format": "int8"},
    "MXFP8 (W8A16)": {"format": "mxfp8"},
    "MXFP4 (W4A16)": {"format": "mxfp4"},
    "NVFP4 (W4A16)": {"format": "nvfp4"},
    "int4 in groups of 32": {"format": "int4", "group_size": 32},
    "the same, with zero points": {"format": "int4", "group_size": 32, "zero_point": True},
}


def report(name: str, model: Any, tokenizer: Any, windows: torch.Tensor) -> None:
    losses = torch.stack([model(window, labels=window).loss for window in windows.split(1)])
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = model.generate(**prompt.to(model.device), max_new_tokens=16, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    print(f"{name}: perplexity {losses.mean().exp():.2f}; {answer!r}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, from the text's start")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(
        tokenizer(options.text.read_text("utf-8-sig"), verbose=False).input_ids, device=device
    )
    if not 0 < options.windows * WINDOW <= len(tokens):
        parser.error(f"{options.text} has {len(tokens)} tokens, which do not make {options.windows} windows")
    windows = tokens[: options.windows * WINDOW].view(-1, WINDOW)

    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    report("original", original, tokenizer, windows)
    for name, arguments in CONVERSIONS.items():
        report(name, gemmcore.nn.convert(copy.deepcopy(original), **arguments), tokenizer, windows)


if __name__ == "__main__":
    main()
