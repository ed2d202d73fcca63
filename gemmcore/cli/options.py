"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gemmcore._problem.problem import MAX_INVARIANT_M

MAX_TOKENS = MAX_INVARIANT_M

Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the best one present.")]
Target = Annotated[
    str | None,
    Option(help="A GPU or its architecture, such as h100, sm_90, mi300x or gfx942. Default: this one."),
]
Kernels = Annotated[
    list[str] | None, Option("--kernel", help="Only kernels of this name, such as 'cuda.*'. Repeatable.")
]

Cases = Annotated[list[str] | None, Option(help="Only cases with this in their name. Repeatable.")]
Large = Annotated[bool, Option("--large", help="Also the cases that need gigabytes.")]
Simulate = Annotated[str | None, Option(help="Use a simulated GPU, such as mi300x.")]

AllKernels = Annotated[bool, Option("--all", help="Also list the kernels for other architectures.")]
ALL_KERNELS_HINT = "--all lists them."

Shapes = Annotated[
    list[str] | None, Option("--shape", help="Your own MxNxK, such as 16x4096x4096. Repeatable.")
]
Format = Annotated[
    str | None,
    Option(
        "--format",
        "--dtype",
        help="The format of a and b, such as bf16, fp16, fp8, int8, int4, mxfp4, nvfp4, mxfp8 or a plugin's. "
        "With --config a quantised one is weight-only. Default: the model's, or bf16.",
    ),
]
BFormat = Annotated[str | None, Option(help="The format of b, where it is not a's, as in W4A16.")]
Scale = Annotated[
    str | None,
    Option(
        help="What shares a scale in FP8 (default: row) or int8: tensor; "
        "row, which is per-channel and per-token; "
        "or block, 128x128 in b and 1x128 in a. "
        "For int4 and int8 in groups, a name such as group128_bf16 or group32_fp16_zero."
    ),
]
QuantizeA = Annotated[
    str | None, Option(help="Quantise the activations to this format in the call, as in W8A8.")
]
AScale = Annotated[
    str | None, Option(help="How --quantize-a scales: row (the default), group (1x128), tensor or static.")
]
BatchInvariant = Annotated[bool, Option("--batch-invariant", help="A row's bits must not depend on M.")]

Config = Annotated[
    Path | None, Option(help="A model's config.json, its folder, or its name on the Hugging Face hub.")
]
Ranks = Annotated[
    int | None,
    Option("--tp", "--tensor-parallel-size", min=1, help="The tensor-parallel size. Default: 1."),
]
Tokens = Annotated[
    list[int] | None, Option(min=1, max=MAX_TOKENS, help="M for the model's layers. Repeatable.")
]
Unfused = Annotated[bool, Option("--unfused", help="Keep Q, K, V, gate and up apart, as transformers does.")]
