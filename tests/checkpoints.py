"""The tiny checkpoints that real producers wrote, and stock models with their decoded weights."""

import json
import tempfile
from pathlib import Path

import torch

import gemmcore
from gemmcore._weights.checkpoints.layers import Layers

ROOT = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(each.parent.name for each in ROOT.glob("*/decoded.json"))


def folder(name):
    return ROOT / name


def save_decoded(name, out, dtype=torch.float32):
    """Writes the same model as a float checkpoint. A smoothing vector is folded into its weight."""
    from safetensors.torch import save_file

    layers, tensors = Layers(folder(name)), {}
    left = set(layers.keys)
    for layer in layers.quantized:
        loaded = layers.load(layer)
        weight = gemmcore.dequantize(loaded.weight, torch.float32)
        weight = weight if loaded.smoothing is None else weight * loaded.smoothing
        tensors |= {layer: weight.mT} if weight.dim() == 3 else {f"{layer}.weight": weight}  # gpt-oss's
        left -= set(layers.keys_of(layer).values())
    tensors |= {key: layers.tensor(key) for key in left}
    config = json.loads((folder(name) / "config.json").read_text())
    del config["quantization_config"]
    Path(out).mkdir(parents=True, exist_ok=True)
    Path(out, "config.json").write_text(json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}))
    tensors = {_stock_name(key): each.to(dtype).contiguous() for key, each in tensors.items()}
    save_file(tensors, Path(out, "model.safetensors"), {"format": "pt"})
    return Path(out)


def _stock_name(key):
    """llmcompressor renames Mixtral's experts, and transformers would not find them."""
    for theirs, usual in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
        key = key.replace(theirs, usual) if "block_sparse_moe" in key else key
    return key


def decoded_model(name, dtype=torch.float32):
    """A stock transformers model with the decoded weights."""
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        source = save_decoded(name, scratch, dtype)
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()
