"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gemmcore._problem.problem import MAX_INVARIANT_M
from gemmcore._problem.target import PRESETS
from gemmcore.formats._names import OPERAND_FORMATS

MAX_TOKENS = MAX_INVARIANT_M

Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: the best one present.")]
Target = Annotated[str | None, Option(help=f"{', '.join(PRESETS)}. Default: this machine.")]
Kernels = Annotated[
    list[str] | None, Option("--kernel", help="Only kernels of this name, such as 'cuda.*'. Repeatable.")
]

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
        help=f"Of a and b: {', '.join(OPERAND_FORMATS)}. With --config a quantised one is only b's. "
        "Default: the model's, or bf16.",
    ),
]
BFormat = Annotated[str | None, Option(help="The format of b, where it is not a's.")]
Scale = Annotated[
    str | None,
    Option(help="For FP8 (default: row) and int8: tensor, row, or block, which gives a one per group."),
]
QuantizeA = Annotated[str | None, Option(help="Quantise a to this format in the call.")]
BatchInvariant = Annotated[bool, Option("--batch-invariant", help="A row's bits must not depend on M.")]

Config = Annotated[
    Path | None, Option(help="A Hugging Face config.json, or its folder: take that model's layers.")
]
Ranks = Annotated[
    int | None,
    Option("--tp", "--tensor-parallel-size", min=1, help="The ranks that share the model. Default: 1."),
]
Tokens = Annotated[
    list[int] | None, Option(min=1, max=MAX_TOKENS, help="M for the model's layers. Repeatable.")
]
Unfused = Annotated[bool, Option("--unfused", help="Keep Q, K, V, gate and up apart, as transformers does.")]
