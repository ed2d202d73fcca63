"""A model's matrices, from the model that transformers builds on the meta device."""

import fnmatch
from collections.abc import Iterator
from typing import Any

import torch

from gemmcore import SpecError
from gemmcore._base.errors import summarise
from gemmcore.cli.model.config import Config
from gemmcore.cli.model.shards import Projection, Role, Structure
from gemmcore.nn._pretrained import model_class
from gemmcore.nn._site import Site
from gemmcore.nn._survey import survey

# By the end of a module's name. Any other is cut as the config's own plan says.
ROLES: dict[Role, tuple[str, ...]] = {
    "q": ("q_proj",),
    "kv": ("k_proj", "v_proj"),
    "qkv": ("qkv_proj", "query_key_value", "c_attn"),
    "attention output": ("o_proj", "dense", "attn.c_proj", "attn.out_proj", "self_attn.out_proj"),
    "up": ("gate_proj", "up_proj", "c_fc", "dense_h_to_4h", "fc1", "w1", "w3"),
    "gate-up": ("gate_up_proj",),
    "down": ("down_proj", "mlp.c_proj", "dense_4h_to_h", "fc2", "w2"),
}
LATENT: dict[str, tuple[Role, str]] = {
    "q_a_proj": ("whole", "q down"),
    "q_b_proj": ("heads", "q"),
    "kv_a_proj_with_mqa": ("whole", "kv down"),
    "kv_b_proj": ("heads", "kv up"),
}
"""Those of DeepSeek's multi-head latent attention (MLA)."""
ROUTERS = ("gate", "router")


def projections(config: Config) -> Structure:
    model = _built(config)
    text = model.config.get_text_config(decoder=True)
    decoder, head = {*model.get_decoder().modules()}, model.get_output_embeddings()
    sites, plan = {each.module: each for each in survey(model).sites}, text.base_model_tp_plan or {}
    found: list[Projection] = []
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if module is head:
            found.append(Projection(name, "head", weight.shape[0], weight.shape[1], module.bias is not None))
        elif module in decoder and name.rpartition(".")[2] in ROUTERS and weight is not None:
            found.append(Projection(name, "whole", weight.shape[0], weight.shape[1], label="router"))
        elif module in decoder and module in sites:
            found += _of_site(name, sites[module], plan)
    heads = getattr(text, "num_attention_heads", 1)
    return Structure(found, heads, getattr(text, "head_dim", None) or text.hidden_size // heads)


def _built(config: Config) -> Any:
    import transformers

    fields = dict(config.whole)
    if (kind := fields.pop("model_type")) not in transformers.CONFIG_MAPPING:
        raise SpecError(
            f"transformers does not know the model_type {kind!r:.60}; give its sizes with --shape"
        )
    try:
        own = transformers.AutoConfig.for_model(kind, **fields)
        builder = model_class(own)
        with torch.device("meta"):
            return builder.from_config(own) if hasattr(builder, "from_config") else builder(own)
    except Exception as error:
        raise SpecError(f"transformers cannot build it: {summarise(error)}") from None


def _of_site(name: str, site: Site, plan: dict[str, str]) -> Iterator[Projection]:
    for own in site.weight_names:
        is_stack = own != "weight"
        module = f"{name}.{own}" if is_stack else name
        has_bias = getattr(site.module, f"{own}_bias" if is_stack else "bias", None) is not None
        role, label = _role(module, plan)
        one = Projection(module, role, *site.sizes(own), has_bias, label)
        if is_stack:
            routing = {"top_k": site.attributes["top_k"] or 0, "activation": site.attributes["activation"]}
            one = one._replace(label="expert ", experts=len(site.weight(own)), **routing)
        yield one


def _role(module: str, plan: dict[str, str]) -> tuple[Role, str]:
    last = module.rpartition(".")[2]
    if last in LATENT:
        return LATENT[last]
    for role, ends in ROLES.items():
        if any(module.endswith(f".{end}") for end in ends):
            return role, "shared " * (".shared_" in module)
    style = next((each for pattern, each in plan.items() if fnmatch.fnmatch(module, f"*{pattern}")), "")
    if "rowwise" in style:
        return "down", f"{last} "
    return "heads" if "colwise" in style else "whole", last
