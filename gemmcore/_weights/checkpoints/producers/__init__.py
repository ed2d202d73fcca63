"""A reader for each producer: it takes the producer's config, and gives each module's `Layout`."""

from collections.abc import Callable, Mapping
from typing import Any

from gemmcore._weights.checkpoints.producers.auto_round import AutoRound
from gemmcore._weights.checkpoints.producers.awq import Awq
from gemmcore._weights.checkpoints.producers.common import Reader
from gemmcore._weights.checkpoints.producers.compressed_tensors import CompressedTensors
from gemmcore._weights.checkpoints.producers.fp8 import Fp8
from gemmcore._weights.checkpoints.producers.gpt_oss import GptOss
from gemmcore._weights.checkpoints.producers.gptq import Gptq
from gemmcore._weights.checkpoints.producers.modelopt import ModelOpt
from gemmcore._weights.checkpoints.producers.own import Own
from gemmcore._weights.checkpoints.producers.quark import Quark

__all__ = ["READERS", "UNSUPPORTED", "Reader"]

READERS: dict[str, Callable[[Mapping[str, Any]], Reader]] = {
    "auto-round": AutoRound.of,
    "awq": Awq.of,
    "compressed-tensors": CompressedTensors.of,
    "fbgemm_fp8": Fp8.of,
    "fp8": Fp8.of,
    "gemmcore": Own.of,
    "gptq": Gptq.of,
    "modelopt": ModelOpt.of,
    "mxfp4": GptOss.of,
    "mxfp8": Fp8.of,
    "quark": Quark.of,
}
"""By `quant_method`."""

UNSUPPORTED = {
    "aqlm": "codebooks",
    "bitsandbytes": "NF4, FP4 and LLM.int8",
    "exl2": "mixed widths",
    "exl3": "trellis codes",
    "gguf": "llama.cpp's GGUF blocks",
}
"""What some other methods are, for the refusal."""
