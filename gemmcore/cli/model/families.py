"""A model's matrices without transformers, for the families whose structure is Llama's or DeepSeek's."""

from collections.abc import Iterator

from pydantic import BaseModel

from gemmcore import SpecError
from gemmcore._base.validation import validated
from gemmcore.cli.model.config import Config, Count, Size, named
from gemmcore.cli.model.shards import Projection, Role, Structure

GATED = {"", "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "gemma2"}
GATED |= {"gemma", "granite", "olmo2", "deepseek_v2", "deepseek_v3"}
"""A config that names no family is taken for Llama's."""
UNGATED = {"gpt2", "gpt_neox", "opt", "phi", "starcoder2"}
BIASED_QKV = {"qwen2", "qwen2_moe"}


class Family(BaseModel):
    """The keys of a config that give its layers' sizes. Others are ignored."""

    model_type: str = ""
    hidden_size: Size = named("hidden_size", "n_embd", "d_model", default=...)
    heads: Size = named("num_attention_heads", "n_head", "n_heads", default=...)
    kv_heads: Size | None = named("num_key_value_heads")
    head_dim: Size | None = None
    intermediate_size: Size | None = named("intermediate_size", "n_inner", "ffn_dim")
    vocab_size: Size | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None

    experts: Count | None = named("num_local_experts", "num_experts", "n_routed_experts")
    top_k: Size | None = named("num_experts_per_tok")
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Count | None = None
    n_shared_experts: Count | None = None
    first_k_dense_replace: Count | None = None
    mlp_only_layers: list[int] | None = None

    kv_lora_rank: Size | None = None
    """With this, attention is DeepSeek's multi-head latent attention (MLA)."""
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Size | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    def attention(self) -> Iterator[Projection]:
        hidden, bias = self.hidden_size, bool(self.attention_bias)
        queries, keys = self.heads * self.head_size, (self.kv_heads or self.heads) * self.head_size
        biased = bias or self.model_type in BIASED_QKV
        yield Projection("self_attn.q_proj", "q", queries, hidden, biased)
        yield from (Projection(f"self_attn.{each}_proj", "kv", keys, hidden, biased) for each in "kv")
        yield Projection("self_attn.o_proj", "attention output", hidden, queries, bias)

    def latent_attention(self, rank: int) -> Iterator[Projection]:
        hidden, heads, rope = self.hidden_size, self.heads, self.qk_rope_head_dim
        keys, values = self.qk_nope_head_dim, self.v_head_dim or 128
        if self.q_lora_rank:
            yield Projection("self_attn.q_a_proj", "whole", self.q_lora_rank, hidden, label="q down")
        yield Projection(
            "self_attn.q_b_proj", "heads", heads * (keys + rope), self.q_lora_rank or hidden, label="q"
        )
        yield Projection("self_attn.kv_a_proj_with_mqa", "whole", rank + rope, hidden, label="kv down")
        yield Projection("self_attn.kv_b_proj", "heads", heads * (keys + values), rank, label="kv up")
        yield Projection("self_attn.o_proj", "attention output", hidden, heads * values)

    def mlps(self) -> Iterator[Projection]:
        hidden = self.hidden_size
        if self.model_type in GATED and not (self.intermediate_size or self.moe_intermediate_size):
            raise SpecError("it has no intermediate_size")
        dense = self.intermediate_size or 4 * hidden
        if not self.experts or self.first_k_dense_replace or self.mlp_only_layers:
            yield from self._mlp("mlp", "", dense)
        if self.experts:
            width = self.moe_intermediate_size or dense
            yield Projection("mlp.gate", "whole", self.experts, hidden, label="router")
            stacks: dict[str, tuple[Role, int, int]] = {
                "gate_up": ("gate-up", 2 * width, hidden),
                "down": ("down", hidden, width),
            }
            for name, each in stacks.items():
                yield Projection(
                    f"mlp.experts.{name}_proj", *each, False, "expert ", self.experts, self.top_k or 0
                )
            if shared := self.shared_expert_intermediate_size or (self.n_shared_experts or 0) * width:
                yield from self._mlp("mlp.shared_experts", "shared ", shared)

    def _mlp(self, module: str, label: str, width: int) -> Iterator[Projection]:
        hidden, bias = self.hidden_size, bool(self.mlp_bias)
        for name in ("gate", "up") if self.model_type in GATED else ("up",):
            yield Projection(f"{module}.{name}_proj", "up", width, hidden, bias, label)
        yield Projection(f"{module}.down_proj", "down", hidden, width, bias, label)


def projections(config: Config) -> Structure:
    """Those of one layer of each kind, named as the first layer's."""
    if (kind := config.sizes.model_type) not in GATED | UNGATED:
        raise SpecError(
            f"the model_type {kind!r:.60} needs transformers; run `pip install 'gemmcore[models]'`"
        )
    own = validated(Family, config.text, "it is not a language model's config: ")
    attention = own.latent_attention(own.kv_lora_rank) if own.kv_lora_rank else own.attention()
    found = [each._replace(module=f"model.layers.0.{each.module}") for each in (*attention, *own.mlps())]
    if own.vocab_size:
        found.append(Projection("lm_head", "head", own.vocab_size, own.hidden_size))
    return Structure(found, own.heads, own.head_size)
