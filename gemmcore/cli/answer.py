"""`gemmcore demo --prompt`: a whole model on gemmcore's layers."""

import time

import torch

from gemmcore import SpecError, nn
from gemmcore._base.devices import device_name
from gemmcore._base.errors import summarise
from gemmcore.cli.terminal import say

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48


def answer(name: str, format: str | None, prompt: str, device: torch.device) -> None:
    """Load the model, and print what it generates."""
    model = nn.from_pretrained(name, format, device_map=device)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read the tokenizer of {name!r}: {summarise(error)}") from None
    is_chat = bool(tokenizer.chat_template)
    if is_chat:
        chat = [{"role": "user", "content": prompt}]
        prompt = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
    given = tokenizer(prompt, add_special_tokens=not is_chat, return_tensors="pt").to(device)
    if not (length := given.input_ids.shape[1]):
        raise SpecError(f"the tokenizer of {name!r} makes no tokens of the prompt")
    start = time.perf_counter()
    tokens = model.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False)[0, length:].cpu()
    seconds = time.perf_counter() - start
    say(str(tokenizer.decode(tokens, skip_special_tokens=True)))
    say(f"\n{len(tokens)} tokens in {seconds:.1f} s on {device_name(device)}, with any compiling.")
