"""Quantises a real model with llmcompressor, into the folder that is given: see README.md."""

import sys

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
scheme.weights.group_size = 64  # its K is 576
model = AutoModelForCausalLM.from_pretrained(MODEL)
oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]))
model.save_pretrained(sys.argv[1], save_compressed=True)
AutoTokenizer.from_pretrained(MODEL).save_pretrained(sys.argv[1])
