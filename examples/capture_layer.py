"""Saves one decoder layer's weights, with the activations that a prompt gives them.

python examples/capture_layer.py layer.safetensors
gemmcore demo --model layer.safetensors --layer 11
"""

import argparse
import functools
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "Explain, in a few sentences, why generating a token is limited by memory bandwidth."


def capture(model_name: str, layer: int) -> dict[str, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    tensors: dict[str, torch.Tensor] = {}

    def record(name: str, linear: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        tensors[f"{name}.input"] = inputs[0][0].clone()
        tensors.update(linear.state_dict(prefix=f"{name}."))

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and f".{layer}." in name:
            module.register_forward_pre_hook(functools.partial(record, name))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(model_name)(PROMPT, return_tensors="pt"))
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, default=11)
    arguments = parser.parse_args()
    if arguments.file.exists():
        parser.error(f"{arguments.file} exists")
    tensors = capture(arguments.model, arguments.layer)
    if not tensors:
        parser.error(f"{arguments.model} has no linear module in layer {arguments.layer}")
    save_file(tensors, arguments.file)


if __name__ == "__main__":
    main()
