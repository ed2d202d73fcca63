"""A Hugging Face `config.json`, and the matrices that one rank of such a model multiplies by."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from gemmcore import Bound, SpecError
from gemmcore._base.files import read_json
from gemmcore._base.validation import validated
from gemmcore._functions.elementwise import SWIGLU

Size = Annotated[int, Field(ge=1, le=2**24)]
Count = Annotated[int, Field(ge=0, le=2**24)]

# Their MLP has no gate. A config does not say so.
UNGATED = {
    *("bert", "roberta", "xlm-roberta", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "bloom", "falcon"),
    *("mpt", "phi", "starcoder2", "nemotron", "apertus", "arcee", "persimmon"),
}
BIASED_QKV = {"qwen2", "qwen2_moe", "qwen2_vl_text", "qwen2_5_vl_text"}


def _named(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    bias: bool = False
    shares_k: bool = False
    """Whether the ranks' results are added."""
    experts: int = 0
    """If it is a whole MoE layer, whose gate_up is [experts, n, k]."""
    top_k: int = 0
    activation: Bound = SWIGLU


class Model(BaseModel):
    """The keys of a config that give its layers' sizes. Others are ignored."""

    model_type: str = ""
    dtype: str | None = _named("dtype", "torch_dtype")
    hidden_size: Size = _named("hidden_size", "n_embd", "d_model", default=...)
    heads: Size = _named("num_attention_heads", "n_head", "n_heads", default=...)
    kv_heads: Size | None = _named("num_key_value_heads")
    multi_query: bool = False
    new_decoder_architecture: bool = False
    num_kv_heads: Size | None = None
    """These three are Falcon's."""
    head_dim: Size | None = None
    intermediate_size: Size | None = _named("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
    vocab_size: Size | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None

    experts: Count | None = _named("num_local_experts", "num_experts", "n_routed_experts")
    top_k: Size | None = _named("num_experts_per_tok", "experts_per_token")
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

    def layers(self, ranks: int, fused: bool) -> list[Layer]:
        """One rank's layers. Ranks divide the heads and the MLP's width; too few KV heads are repeated."""
        head = (
            [Layer("head", math.ceil(self.vocab_size / ranks), self.hidden_size)] if self.vocab_size else []
        )
        attention = self._latent_attention(ranks) if self.kv_lora_rank else self._attention(ranks, fused)
        return [*attention, *self._mlps(ranks, fused), *head]

    def _attention(self, ranks: int, fused: bool) -> Iterator[Layer]:
        hidden, bias = self.hidden_size, bool(self.attention_bias)
        width = self.head_dim or _share("hidden_size", hidden, self.heads, "heads")
        kv_heads = self.kv_heads or (1 if self.multi_query else self.heads)
        kv_heads = self.num_kv_heads or kv_heads if self.new_decoder_architecture else kv_heads
        q = _share("num_attention_heads", self.heads, ranks) * width
        kv = width if ranks % kv_heads == 0 else _share("num_key_value_heads", kv_heads, ranks) * width
        for name, n in {"qkv": q + 2 * kv}.items() if fused else {"q": q, "k, v": kv}.items():
            yield Layer(name, n, hidden, bias or self.model_type in BIASED_QKV)
        yield Layer("attention output", hidden, q, bias, ranks > 1)

    def _latent_attention(self, ranks: int) -> Iterator[Layer]:
        assert self.kv_lora_rank
        hidden, heads = self.hidden_size, _share("num_attention_heads", self.heads, ranks)
        keys, values = self.qk_nope_head_dim, self.v_head_dim or 128
        if self.q_lora_rank:
            yield Layer("q down", self.q_lora_rank, hidden)
        yield Layer("q", heads * (keys + self.qk_rope_head_dim), self.q_lora_rank or hidden)
        yield Layer("kv down", self.kv_lora_rank + self.qk_rope_head_dim, hidden)
        yield Layer("kv up", heads * (keys + values), self.kv_lora_rank)
        yield Layer("attention output", hidden, heads * values, False, ranks > 1)

    def _mlps(self, ranks: int, fused: bool) -> Iterator[Layer]:
        hidden, gated = self.hidden_size, self.model_type not in UNGATED
        if gated and not (self.intermediate_size or self.moe_intermediate_size):
            raise SpecError("it has no intermediate_size")
        dense = self.intermediate_size or 4 * hidden
        widths: dict[str, int | None] = {"": dense}
        if self.experts:
            yield Layer("router", self.experts, hidden)
            each = self.moe_intermediate_size or dense
            widths = {
                "": dense if self.first_k_dense_replace or self.mlp_only_layers else None,
                "expert ": each,
                "shared ": self.shared_expert_intermediate_size or (self.n_shared_experts or 0) * each,
            }
        for prefix, width in widths.items():
            if width:
                own, bias = _share(f"the {prefix}MLP's width", width, ranks), bool(self.mlp_bias)
                name = "up" if not gated else "gate-up" if fused else "gate, up"
                yield Layer(prefix + name, own * (2 if gated and fused else 1), hidden, bias)
                yield Layer(f"{prefix}down", hidden, own, bias, ranks > 1)
                if prefix == "expert " and self.experts and self.top_k and gated:
                    yield Layer("experts", 2 * own, hidden, bias, experts=self.experts, top_k=self.top_k)


def read_model(path: Path) -> Model:
    """Read a config.json, given the file or its folder."""
    path = path.expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.exists():
        raise SpecError(f"there is no file {path}")
    with path.open("rb") as file:
        fields = read_json(file)
    if isinstance(fields, dict) and isinstance(text := fields.get("text_config"), dict):  # a multimodal model
        fields = {
            name: fields[name] for name in ("dtype", "torch_dtype", "vocab_size") if name in fields
        } | text
    if isinstance(fields, dict) and fields.get("is_encoder_decoder"):
        raise SpecError(f"{path} is an encoder-decoder model's; give its sizes with --shape")
    return validated(Model, fields, f"{path} is not a language model's config: ")


def _share(name: str, total: int, parts: int, of: str = "ranks") -> int:
    if total % parts:
        raise SpecError(f"{name} is {total}, which {parts} {of} cannot share evenly")
    return total // parts
