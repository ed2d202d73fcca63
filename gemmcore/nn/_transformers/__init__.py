"""gemmcore's side of transformers' loader and of its `save_pretrained`. Only the submodules import it.

loading.py     the quantiser, which fills a stock model with quantised weights
sources.py     which layers of a checkpoint make each weight of the model
saving.py      what `save_pretrained` asks for: the tensors and the config
compressed.py  the same in compressed-tensors' format
"""

import functools
import inspect
import sys
from contextvars import ContextVar
from types import FrameType

import torch

from gemmcore._base.errors import SpecError
from gemmcore.nn._options import matrix_of

METHOD = "gemmcore"
"""The `quant_method` of the quantiser, and of checkpoints in gemmcore's own format."""

is_saving: ContextVar[bool] = ContextVar("is_saving", default=False)


def teach_to_save(model: torch.nn.Module) -> None:
    """Give each transformers model in this one that has quantised weights a way to save them."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for each in model.modules():
        if isinstance(each, modeling.PreTrainedModel) and any(map(matrix_of, each.parameters())):
            from gemmcore.nn._transformers.saving import Saver

            if (other := getattr(each, "hf_quantizer", None)) is None:
                each.hf_quantizer = Saver()
            elif not isinstance(other, Saver):  # no format has both libraries' layers
                other.is_serializable = functools.partial(bool, False)


def takes_whole_weights() -> bool:
    """Whether a state dict is being made for the `Saver`.

    Raises if it is for a `save_pretrained` that has none, whose files would load without their scales.
    """
    if is_saving.get():
        return True
    frame = inspect.currentframe() if "transformers" in sys.modules else None
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "state_dict" and (caller := frame.f_back):
            place = caller.f_globals.get("__name__"), caller.f_code.co_name
            if place == ("transformers.modeling_utils", "save_pretrained") and not _saves_adapters(caller):
                raise SpecError(
                    "only a part of this model was given to convert, so save_pretrained does not know of "
                    "its quantised layers. Call gemmcore.nn.convert(model, filter=lambda *_: False) first"
                )
    return False


def _saves_adapters(frame: FrameType) -> bool:
    return getattr(frame.f_locals["self"], "_hf_peft_config_loaded", False)
