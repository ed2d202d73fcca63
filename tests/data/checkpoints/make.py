"""Writes the tiny checkpoints in this folder with the real producers. README.md has their environments.

    python make.py PRODUCER [NAME ...]

Each checkpoint is a whole model of one layer. Its `decoded.json` is from the producer's own decoder: for each
quantised weight W, the type that it decoded to and the product W @ probe(K), which a wrong value changes.
"""

import base64
import copy
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
KEPT = ("config.json", "*.safetensors", "*.index.json", "hf_quant_config.json", "quantize_config.json")
VOCABULARY = 32
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": ("llama", {}),
    "wide": ("qwen2", {"intermediate_size": 256}),  # it has biases too
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "wide_moe": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 2, "moe_intermediate_size": 128, "num_key_value_heads": 4},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}),
}
TOKENS = torch.randint(3, VOCABULARY, (8, 64), generator=torch.Generator().manual_seed(0))
ROUTERS = ["re:.*\\.gate$", "re:.*shared_expert_gate$"]


def model_of(family, dtype=torch.bfloat16):
    """Rows and columns differ in size. Some rows have one sign, so zero points reach their limits."""
    kind, sizes = FAMILIES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    )
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape)
        if "norm" in name:
            values = 1 + values / 4
        elif "bias" in name or "sinks" in name:
            values = values / 4
        elif "embed" not in name:
            values *= (0.5 + torch.rand(*weight.shape[:-1], 1)) * (0.5 + torch.rand(weight.shape[-1]))
            values[..., 5::16, :].abs_()
            values *= weight.shape[-1] ** -0.5 * (0.5 + torch.rand(()))
        weight.data.copy_(values)
    model.config.architectures = [type(model).__name__]
    model.config.dtype = dtype
    return model.to(dtype).eval()


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def saved(family, folder, dtype=torch.bfloat16):
    model_of(family, dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def layers_in(folder, *marks):
    """The tensors of each module that has one of these."""
    layers = defaultdict(dict)
    for file in sorted(folder.glob("*.safetensors")):
        for key, tensor in load_file(file).items():
            module, _, name = key.rpartition(".")
            layers[module][name] = tensor
    return {module: tensors for module, tensors in layers.items() if tensors.keys() & marks}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def llmcompressor(family, scheme, out, ignore=(), **saving):
    """`scheme` is a preset, or a preset and changes to its weights for each pattern."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.utils.match import match_name
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {}
    for target, (preset, changes) in (
        {"Linear": (scheme, {})} if isinstance(scheme, str) else scheme
    ).items():
        groups[f"group_{len(groups)}"] = group = preset_name_to_scheme(preset, [target])
        group.weights = QuantizationArgs(**group.weights.model_dump(exclude={"zp_dtype"}) | changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(family, out.with_name("float")))
    batches = torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS])
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", *ROUTERS, *ignore])
    oneshot(model=model, processor=tokenizer(), recipe=recipe, dataset=batches)
    model.save_pretrained(out, save_compressed=True, **saving)
    config = config_in(out)
    schemes = [QuantizationScheme(**each) for each in config["config_groups"].values()]
    for module, tensors in layers_in(out, "weight_scale").items():
        own = next(
            each for each in schemes if each.targets == ["Linear"] or match_name(module, each.targets[0])
        )
        decoder = BaseCompressor.get_value_from_registry(own.format or config["format"])
        yield module, decoder.decompress(tensors, own)["weight"]


def auto_round(family, layout, out, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    source = saved(family, out.with_name("float"), torch.float16)
    rounder = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(out.with_name("rounded")), format=layout)
    shutil.copytree(next(out.with_name("rounded").rglob("config.json")).parent, out)
    config = config_in(out)
    for module, tensors in layers_in(out, "qweight").items():
        groups, n = tensors["scales"].shape
        bits = 32 * tensors["qzeros"].shape[1] // n
        if "awq" in layout:
            own = tensors["qweight"], tensors["qzeros"], tensors["scales"]
            yield module, dequantize_gemm(*own, bits, config["group_size"]).T
            continue
        k = len(tensors["qweight"]) * 32 // bits
        kind = qlinear_torch if config.get("packing_format") == "auto_round" else qlinear_torch_zp
        layer = kind.QuantLinear(bits, k // groups, k, n, False)
        layer.load_state_dict({name: tensors[name] for name in layer.state_dict()})
        yield module, layer(torch.eye(k, dtype=torch.float16)).T


def gptqmodel(family, out, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    source = saved(family, out.with_name("float"), torch.float16)
    model = GPTQModel.load(source, QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    model.quantize([{"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]} for row in TOKENS])
    model.save(str(out))
    loaded = GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    for module, layer in loaded.model.named_modules():
        if hasattr(layer, "qweight"):
            yield module, layer.dequantize_weight().T


def modelopt(family, presets, out):
    """`presets` is one of ModelOpt's configs, or one for each layer's name."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(saved(family, out.with_name("float")))
    if isinstance(presets, str):
        config = copy.deepcopy(getattr(mtq, f"{presets}_CFG"))
    else:
        config = {"algorithm": "max", "quant_cfg": [{"quantizer_name": "*", "enable": False}]}
        for layer, preset in presets.items():
            for entry in getattr(mtq, f"{preset}_CFG")["quant_cfg"]:
                if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                    name = f"*{layer}.{entry['quantizer_name'][1:]}"
                    config["quant_cfg"].append(copy.deepcopy(entry) | {"quantizer_name": name})
    mtq.quantize(model, config, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=out)
    config = json.loads((out / "hf_quant_config.json").read_text())["quantization"]
    for module, tensors in layers_in(out, "weight_scale").items():
        algorithm = config.get("quantized_layers", {}).get(module, config)["quant_algo"]
        yield module, _modelopt_weight(algorithm, tensors)


def _modelopt_weight(algorithm, tensors):
    from modelopt.torch.quantization import qtensor

    data, scale = tensors["weight"], tensors["weight_scale"]
    n, k = data.shape
    options = {"scale": scale, "block_sizes": None}
    if "NVFP4" in algorithm:
        kind, k = qtensor.NVFP4QTensor, 2 * k
        options |= {"double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
    elif "MXFP4" in algorithm:
        kind, k = qtensor.MXFP4QTensor, 2 * k
        options |= {"scale": scale.reshape(-1, 1), "block_sizes": {-1: 32}}
    elif algorithm == "MXFP8":
        kind = qtensor.MXFP8QTensor
    elif algorithm == "FP8_PB_WO":
        kind, options = (
            qtensor.FP8QTensor,
            {"scale": scale.reshape(n // 128, k // 128), "block_sizes": {-1: 128, -2: 128}},
        )
    else:
        kind = qtensor.INT8QTensor if data.dtype == torch.int8 else qtensor.FP8QTensor
        options["scale"] = scale.reshape(-1, 1)
    return kind(torch.Size([n, k]), torch.float32, data).dequantize(torch.float32, **options)


def quark(family, scheme, out, layers=None, **exporting):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors

    source = saved(family, out.with_name("float"))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = LLMTemplate.get(model.config.model_type).get_config(scheme, layer_config=layers)
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(list(TOKENS)))
    export_safetensors(quantizer.freeze(model), out, **exporting)
    loaded = import_model_from_safetensors(
        transformers.AutoModelForCausalLM.from_pretrained(source), str(out)
    )
    for module, layer in loaded.named_modules():
        if getattr(layer, "weight_quantizer", None) is not None:
            yield module, layer._get_qweight(layer.weight)


def transformers_fp8(family, out, **settings):
    """Its quantiser refuses a CPU, so this calls the two operations that it would."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", "gate"], **settings)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = _float_files(family, out, config)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({key: [tensors[key]]})
        own = tensors[key], tensors[f"{key}_scale_inv"]
        yield key.removesuffix(".weight"), Fp8Dequantize(quantizer)._dequantize_one(*own, torch.float32)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


def transformers_mxfp4(out):
    """Its encoder needs a GPU, so the codes are torchao's, under the names that gpt-oss has."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    tensors = _float_files("gpt_oss", out, transformers.Mxfp4Config(left))
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        scales, codes = to_mx(tensors.pop(key).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        own = codes.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8)
        tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = own
        yield key, convert_moe_packed_tensors(*own).mT
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


def _float_files(family, out, quantization):
    saved(family, out)
    config = json.loads((out / "config.json").read_text()) | {"quantization_config": quantization.to_dict()}
    (out / "config.json").write_text(json.dumps(config, indent=2))
    return {key: tensor.clone() for key, tensor in load_file(out / "model.safetensors").items()}


G32, G64 = {"group_size": 32}, {"group_size": 64}
CHANNEL = {"strategy": "channel", "group_size": None}
CHECKPOINTS = {
    "llmcompressor": {
        "w4a16": partial(llmcompressor, "wide", "W4A16", max_shard_size="40KB"),
        "w4a16-asym": partial(llmcompressor, "llama", {"Linear": ("W4A16_ASYM", G32)}),
        "fp8": partial(llmcompressor, "llama", "FP8"),
        "nvfp4": partial(llmcompressor, "llama", "NVFP4"),
        "mxfp8": partial(llmcompressor, "llama", "MXFP8"),
        "mixed": partial(
            llmcompressor,
            "llama",
            {
                "re:.*q_proj": ("W8A16", G64 | {"strategy": "group", "symmetric": False}),
                "re:.*k_proj": ("W4A16_ASYM", CHANNEL),
                "re:.*o_proj": ("W8A8", {}),
                "re:.*gate_proj": ("FP8_DYNAMIC", {}),
                "re:.*up_proj": ("MXFP4", {}),
                "re:.*down_proj": ("W8A16", {}),
            },
            ignore=["re:.*v_proj"],
        ),
        "moe-w4a16-asym": partial(llmcompressor, "qwen2_moe", {"Linear": ("W4A16_ASYM", G32)}),
        "moe-nvfp4": partial(llmcompressor, "qwen3_moe", "NVFP4"),
        "moe-fp8": partial(llmcompressor, "mixtral", "FP8"),
    },
    "auto-round": {
        "gptq": partial(auto_round, "llama", "auto_gptq", bits=4, group_size=64, sym=True),
        "awq": partial(auto_round, "wide", "auto_awq", bits=4, group_size=128, sym=False),
        "mixed": partial(
            auto_round,
            "llama",
            "auto_round",
            bits=4,
            group_size=32,
            sym=True,
            layer_config={"o_proj": {"bits": 8}, "k_proj": {"group_size": 128}, "up_proj": {"bits": 16}},
        ),
        "moe-gptq": partial(auto_round, "qwen3_moe", "auto_gptq", bits=4, group_size=32, sym=True),
        "moe-awq": partial(auto_round, "qwen3_moe", "auto_awq", bits=4, group_size=64, sym=False),
    },
    "gptqmodel": {
        "v1-act-order": partial(gptqmodel, "llama", bits=4, group_size=32, sym=False, desc_act=True),
        "v2-dynamic": partial(
            gptqmodel,
            "llama",
            bits=4,
            group_size=64,
            sym=False,
            desc_act=False,
            act_group_aware=False,
            format="gptq_v2",
            dynamic={
                r"+:.*\.o_proj": {"bits": 8},
                r"+:.*\.down_proj": {"group_size": -1},
                r"-:.*\.v_proj": {},
            },
        ),
    },
    "modelopt": {
        "nvfp4": partial(modelopt, "llama", "NVFP4_DEFAULT"),
        "fp8": partial(modelopt, "llama", "FP8_DEFAULT"),
        "int8-smoothquant": partial(modelopt, "llama", "INT8_SMOOTHQUANT"),
        "mixed": partial(
            modelopt,
            "llama",
            {
                "[qkv]_proj": "MXFP8_DEFAULT",
                "o_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
                "mlp.[gu]*_proj": "FP8_PER_CHANNEL_PER_TOKEN",
                "down_proj": "INT8_WEIGHT_ONLY",
            },
        ),
        "moe-nvfp4": partial(modelopt, "qwen3_moe", "NVFP4_DEFAULT"),
    },
    "quark": {
        "mxfp4": partial(quark, "llama", "mxfp4"),
        "mixed": partial(
            quark,
            "llama",
            "int8",
            layers={
                "*q_proj": "int4_wo_32",
                "*k_proj": "uint4_wo_64",
                "*v_proj": "uint4_wo_per_channel",
                "*gate_proj": "fp8",
                "*up_proj": "ptpc_fp8",
                "*down_proj": "nvfp4",
            },
        ),
    },
    "transformers": {
        "moe-fp8-block": partial(transformers_fp8, "wide_moe"),
        "gpt-oss": transformers_mxfp4,
    },
}


def probe(k):
    """As in tests/weights/test_producers.py."""
    return torch.arange(1, k + 1, dtype=torch.float64).square().sin() + 4 * (torch.arange(k) % 2) - 2


def evidence(weight):
    product = (weight.detach().double() @ probe(weight.shape[-1])).float()
    return [str(weight.dtype).removeprefix("torch."), base64.b64encode(product.numpy().tobytes()).decode()]


def main(producer, *names):
    for name in names or CHECKPOINTS[producer]:
        with tempfile.TemporaryDirectory() as scratch:
            out, folder = Path(scratch, "out"), HERE / f"{producer}-{name}"
            decoded = {module: evidence(weight) for module, weight in CHECKPOINTS[producer][name](out=out)}
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for file in (file for pattern in KEPT for file in out.glob(pattern)):
                shutil.copyfile(file, folder / file.name)
            (folder / "decoded.json").write_text(json.dumps(decoded, sort_keys=True) + "\n")
            print(f"wrote {folder.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
