"""Loads a checkpoint as a worker of `vllm serve` does, and compares its blocks with a transformers model's.

Attention needs the whole engine (test_engine.py), so here the blocks are called one by one.
"""

import collections
import contextlib
import datetime
import gc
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
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

import gemmcore
from gemmcore._weights.checkpoints.layers import Layers

MLPS = "mlp", "block_sparse_moe", "feed_forward"
_PROJECTIONS = "_proj.weight", "_proj", "w1.weight", "w2.weight", "w3.weight", "query_key_value.weight"
EXACT = {"quantize_a": None}
PATIENCE = datetime.timedelta(minutes=3)
TOKENS, MAX_TOKENS = 5, 8
IN_BF16 = 2**-6
"""The tolerance for a block in bf16: its weights, its activations twice and its result are rounded."""


def config_of(folder, options=EXACT, **arguments):
    import_model_class(folder)
    defaults = {"quantization": "gemmcore", "dtype": "float32", "enforce_eager": True}
    return EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        max_num_batched_tokens=MAX_TOKENS,
        max_model_len=MAX_TOKENS,
        max_num_seqs=1,
        additional_config={"gemmcore": options},
        compilation_config={"custom_ops": ["none"]},
        **defaults | arguments,
    ).create_engine_config()


def import_model_class(folder):
    """vLLM would inspect a class that it has not imported in a new process, which takes many seconds."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    gc.freeze()  # each load collects twice, which would walk all that has been imported


@contextlib.contextmanager
def ranks(rank, count, store):
    with_experts = checkpoints.folder("llmcompressor-moe-fp8")
    with set_current_vllm_config(config_of(with_experts, tensor_parallel_size=count)):
        distributed.init_distributed_environment(count, rank, f"file://{store}", rank, "gloo", PATIENCE)
        distributed.ensure_model_parallel_initialized(count, 1)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
    gc.unfreeze()


class Served:
    def __init__(self, folder, options=EXACT, **arguments):
        self.config = config_of(folder, options, **arguments)
        with set_current_vllm_config(self.config):
            self.model = get_model(vllm_config=self.config)
        self.attention = _first_named(self.model, "self_attn", "attn", "self_attention")
        self.mlp = _first_named(self.model, *MLPS)
        self._takes_batches = self.config.model_config.using_transformers_backend()

    @contextlib.contextmanager
    def running(self):
        with set_current_vllm_config(self.config), set_forward_context(None, self.config), torch.no_grad():
            yield

    def blocks(self, x):
        """This rank's q, k and v; then the whole results of the output projection and of the MLP."""
        mlp = self.mlp(x[None] if self._takes_batches else x.clone())
        found = self.attention.qkv_proj(x), self.attention.o_proj(own(x)), mlp
        return [_first(each).reshape(len(x), -1) for each in found]

    def __call__(self, x):
        with self.running():
            return self.blocks(x)


def tensors_of(folder):
    layers = Layers(folder)
    return ((key, layers.tensor(key)) for key in sorted(layers.keys))


def reload(served, folder):
    with served.running():
        reload_weights_from_iterator(served.config, served.model, tensors_of(folder), True)


def addresses(served):
    return {name: each.data_ptr() for name, each in served.model.named_parameters()}


def compiled(served, backend="aot_eager"):
    """The blocks as one graph for any number of tokens; and how often each of our operators was traced."""
    operators = collections.Counter()

    def counting(graph, examples):
        names = (str(node.target).split(".") for node in graph.graph.nodes)
        operators.update(words[1] for words in names if words[0] == "gemmcore")
        return torch._dynamo.lookup_backend(backend)(graph, examples)

    torch._dynamo.reset()
    blocks = torch.compile(served.blocks, backend=counting, fullgraph=True, dynamic=False)

    def run(x):
        torch._dynamo.mark_dynamic(x, 0)
        with served.running():
            return blocks(x)

    return run, operators


def _first_named(model, *names):
    return next(each for name, each in model.named_modules() if name.rpartition(".")[2] in names)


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
    x = x.float()
    attention, mlp = _first_named(stock, "self_attn"), _first_named(stock, *MLPS)(x[None])
    if hasattr(attention, "qkv_proj"):
        qkv = attention.qkv_proj(x).split([128, 64, 64], -1)
    else:
        qkv = [each(x) for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    shares = [each if each.shape[-1] == attention.head_dim else own(each) for each in qkv]
    return torch.cat(shares, -1), attention.o_proj(x), _first(mlp).view(x.shape)


def assert_near(found, wanted, tolerance=1e-5):
    """Relative to each block's largest result."""
    for name, one, other in zip(("qkv_proj", "o_proj", "mlp"), found, wanted, strict=True):
        error = (one.float() - other).abs().max() / other.abs().max()
        assert one.shape == other.shape and error <= tolerance, f"{name} is {error:.2g} off"


def methods(model):
    """The names of the methods of the linear layers and experts that vLLM lets a config choose."""
    layers = (each for each in model.modules() if isinstance(each, LinearBase | RoutedExperts))
    return {type(each.quant_method).__name__ for each in layers if each.quant_config}


def decode_and_multiply(spec, out):
    """The launch of a test's own kernel for quantised weights."""
    out.copy_(spec.a.float() @ gemmcore.dequantize(spec.b).T)


def stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def random_model(kind, folder, **settings):
    """A float checkpoint of one layer, in a family of which there is no tiny one."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 32}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def rounded(folder, out, left=(), **options):
    """A stock model with the weights that `quantize` makes of a float checkpoint's."""

    def change(key, tensor):
        if not key.endswith(_PROJECTIONS) or key in left:
            return tensor
        matrix = tensor.mT if tensor.dim() == 3 else tensor
        values = gemmcore.dequantize(gemmcore.quantize(matrix, **options))
        return (values.mT if tensor.dim() == 3 else values).contiguous()

    return stock_model(rewritten(folder, out, change))


def rewritten(folder, out, change=lambda key, tensor: tensor, added=(), **settings):
    """A copy of a checkpoint with other tensors, or another quantization_config. None drops a tensor."""
    out.mkdir(exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    (out / "config.json").write_text(json.dumps(config))
    layers = Layers(folder)
    tensors = {key: change(key, layers.tensor(key)) for key in layers.keys} | dict(added)
    save_file({key: each for key, each in tensors.items() if each is not None}, out / "model.safetensors")
    return out
