"""Loads a checkpoint as a worker of `vllm serve` does, and compares its blocks with a transformers model's.

The wheel has no CPU kernels for attention, so the blocks are called one by one.
"""

import contextlib
import json

import checkpoints
import torch
import transformers
import vllm.v1.worker.cpu.shm  # noqa: F401  (how vLLM's CPU worker adapts torch)
from safetensors.torch import save_file
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model

from gemmcore._weights.checkpoints.layers import Layers

EXACT = {"quantize_a": None}
TOKENS = 5


def config_of(folder, options=EXACT, **arguments):
    _import_model_class(folder)
    defaults = {"quantization": "gemmcore", "dtype": "float32", "enforce_eager": True}
    return EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        max_num_batched_tokens=64,
        max_model_len=64,
        max_num_seqs=8,
        additional_config={"gemmcore": options},
        compilation_config={"custom_ops": ["none"]},
        **defaults | arguments,
    ).create_engine_config()


def _import_model_class(folder):
    """vLLM would inspect a class that it has not imported in a new process, which takes many seconds."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@contextlib.contextmanager
def ranks(rank, count, store):
    with_experts = checkpoints.folder("llmcompressor-moe-fp8")
    with set_current_vllm_config(config_of(with_experts, tensor_parallel_size=count)):
        distributed.init_distributed_environment(count, rank, f"file://{store}", rank, "gloo")
        distributed.ensure_model_parallel_initialized(count, 1)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


class Served:
    def __init__(self, folder, options=EXACT, **arguments):
        self.config = config_of(folder, options, **arguments)
        with set_current_vllm_config(self.config):
            self.model = get_model(vllm_config=self.config)
        layer = self.model.model.layers[0]
        self.attention = getattr(layer, "self_attn", None) or layer.attn
        self.mlp = getattr(layer, "mlp", None) or layer.block_sparse_moe

    @contextlib.contextmanager
    def running(self):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config), torch.no_grad():
            yield

    def blocks(self, x):
        """This rank's q, k and v; then the whole results of the output projection and of the MLP."""
        mlp = self.mlp(x[None] if "Transformers" in type(self.model).__name__ else x.clone())
        found = self.attention.qkv_proj(x), self.attention.o_proj(own(x)), mlp
        return [_first(each).reshape(len(x), -1) for each in found]

    def __call__(self, x):
        with self.running():
            return self.blocks(x)


def _first(result):
    return result[0] if isinstance(result, tuple) else result


def own(values):
    """This rank's heads."""
    count = distributed.get_tensor_model_parallel_world_size()
    return values.chunk(count, -1)[distributed.get_tensor_model_parallel_rank()].contiguous()


def inputs(dtype=torch.float32, tokens=TOKENS):
    return torch.randn(tokens, 128, generator=torch.Generator().manual_seed(tokens)).to(dtype)


@torch.no_grad()
def expected(stock, x):
    layer, x = stock.model.layers[0], x.float()
    attention, mlp = layer.self_attn, layer.mlp(x[None])
    if hasattr(attention, "qkv_proj"):
        qkv = attention.qkv_proj(x).split([128, 64, 64], -1)
    else:
        qkv = [each(x) for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    return torch.cat([own(each) for each in qkv], -1), attention.o_proj(x), _first(mlp).view(x.shape)


def assert_near(found, wanted, tolerance=1e-5):
    """Relative to each block's largest result."""
    for name, one, other in zip(("qkv_proj", "o_proj", "mlp"), found, wanted, strict=True):
        error = (one.float() - other).abs().max() / other.abs().max()
        assert one.shape == other.shape and error <= tolerance, f"{name} is {error:.2g} off"


def methods(model):
    """The names of the methods of the linear layers and experts that vLLM lets a config choose."""
    layers = (each for each in model.modules() if isinstance(each, LinearBase | RoutedExperts))
    return {type(each.quant_method).__name__ for each in layers if each.quant_config}


def stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def rewritten(folder, out, change=lambda key, tensor: tensor, **settings):
    """A copy of a checkpoint with other tensors, or another quantization_config. None drops a tensor."""
    out.mkdir(exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    (out / "config.json").write_text(json.dumps(config))
    layers = Layers(folder)
    tensors = {key: change(key, layers.tensor(key)) for key in layers.keys}
    save_file({key: each for key, each in tensors.items() if each is not None}, out / "model.safetensors")
    return out
