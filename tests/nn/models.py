"""Tiny transformers models with random weights, one of each family that `convert` must reach."""

import torch
import transformers

COMMON = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = {"intermediate_size": 256, "num_key_value_heads": 2}
FAMILIES = {
    "llama": LLAMA,
    "qwen3_moe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "mixtral": LLAMA | {"num_local_experts": 4},
    "gpt_oss": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    "deepseek_v3": LLAMA
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 0, "q_lora_rank": 128, "kv_lora_rank": 128}
    | {"num_key_value_heads": 4, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
    "llama4_text": LLAMA | {"intermediate_size_mlp": 256, "num_local_experts": 4, "head_dim": 32},
    "gemma3_text": LLAMA | {"head_dim": 32},
    "falcon": {},
    "gpt2": {},
}
IDS = torch.tensor([[1, 5, 9, 30, 17, 3, 22]])


def tiny(family, dtype=torch.float32, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 or name.endswith("bias"):  # large enough for each layer to matter
                parameter.normal_(std=0.08)
    return model.to(device)


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
