"""From `--config` to the matrices that one rank of a model multiplies by.

config    reads the model's config, from a file or the hub
built     lists the whole model's matrices, from transformers' own model on the meta device
families  does the same without transformers, for the families that it knows
shards    fuses those, and cuts them for one rank
"""

import importlib.util
from pathlib import Path

from gemmcore import SpecError
from gemmcore.cli.model import built, families
from gemmcore.cli.model.config import read_config
from gemmcore.cli.model.shards import Layer, Model

__all__ = ["Layer", "Model", "read_model"]


def read_model(source: Path) -> Model:
    """The model of a config.json, of its folder, or of a name on the Hugging Face hub."""
    config = read_config(source)
    can_build = config.sizes.model_type and importlib.util.find_spec("transformers")
    try:
        return Model(config, built.projections(config) if can_build else families.projections(config))
    except SpecError as error:
        raise SpecError(f"{source}: {error}") from None
