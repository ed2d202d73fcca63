"""A model's config.json, with its `quantization_config`."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from gemmcore import SpecError
from gemmcore._base.errors import summarise
from gemmcore._base.files import read_json
from gemmcore._base.validation import validated
from gemmcore._weights.checkpoints.description import Description, config_in, describe
from gemmcore.nn._pretrained import HUB_NAME

Size = Annotated[int, Field(ge=1, le=2**24)]
Count = Annotated[int, Field(ge=0, le=2**24)]
MAX_LAYERS = 1024
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def named(*names: str, default: Any = None) -> Any:
    """A field that configs spell in several ways."""
    return Field(default, validation_alias=AliasChoices(*names))


class Sizes(BaseModel):
    """What is checked before a model is built. Other keys are ignored."""

    model_type: str = ""
    dtype: str | None = named("dtype", "torch_dtype")
    hidden_size: Size | None = named("hidden_size", "n_embd", "d_model")
    layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)] = named("num_hidden_layers", "n_layer", default=1)
    vocab_size: Size | None = None


class Config(NamedTuple):
    whole: dict[str, Any]
    """All of it but the quantisation."""
    text: dict[str, Any]
    """The language model's part."""
    sizes: Sizes
    quantization: Description | None


def read_config(source: Path) -> Config:
    path = _located(source)
    with path.open("rb") as file:
        whole = read_json(file)
    text = whole
    if isinstance(whole, dict) and isinstance(own := whole.get("text_config"), dict):  # a multimodal model
        text = {name: whole[name] for name in ("dtype", "torch_dtype", "vocab_size") if name in whole} | own
    sizes = validated(Sizes, text, f"{path} is not a language model's config: ")
    if text.get("is_encoder_decoder"):
        raise SpecError(f"{path} is an encoder-decoder model's; give its sizes with --shape")
    found = [each.pop(key, None) for each in (whole, text) for key in _QUANTIZATION_KEYS]
    stored = next(filter(None, found), None) or (
        config_in(path.parent) if path.name == "config.json" else None
    )
    try:
        return Config(
            whole if "model_type" in whole else text, text, sizes, describe(stored) if stored else None
        )
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None


def _located(source: Path) -> Path:
    path = source.expanduser()
    path = path / "config.json" if path.is_dir() else path
    if path.exists():
        return path
    if path.suffix == ".json" or not HUB_NAME.fullmatch(source.as_posix()):
        raise SpecError(f"there is no file {path}")
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(source.as_posix(), "config.json"))
    except Exception as error:
        raise SpecError(
            f"there is no file {path}, and the hub does not give it: {summarise(error)}"
        ) from None
