"""The standard sets of problems."""

from typing import Any

from gemmcore._problem.problem import Operand, Problem, plain_problem

# (N, K) of a decoder layer: query, key and value; attention output; gate and up; down.
LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
QWEN_2_5_7B = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
LLAMA_2_13B = ((15360, 5120), (5120, 5120), (27648, 5120), (5120, 13824))
LLAMA_3_2_1B = ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192))
SMOLLM2_135M = ((960, 576), (576, 576), (3072, 576), (576, 1536))

_LARGE = (
    (512, 4096, 4096),
    (1024, 6144, 4096),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (2048, 28672, 4096),
    (2048, 4096, 14336),
)

# On both sides of every size at which tiles change.
_SWEEP_TOKENS = (
    1,
    2,
    4,
    8,
    9,
    16,
    17,
    32,
    33,
    48,
    64,
    65,
    96,
    128,
    129,
    192,
    256,
    257,
    320,
    384,
    385,
    512,
    513,
    640,
    768,
    769,
    896,
    1024,
)


# The benchmark and the tests of GPU MODE's task amd-mxfp4-mm, as (M, N, K).
GPU_MODE = (
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
)
GPU_MODE_TESTS = ((8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512))

_MXFP4 = ("bf16", "mxfp4", "bf16")
_FP8 = ("fp8_e4m3", "fp8_e4m3", "bf16")


def _layers(weights: tuple[tuple[int, int], ...], tokens: tuple[int, ...], *kind: Any) -> list[Problem]:
    return [plain_problem(m, n, k, *kind) for n, k in weights for m in tokens]


SUITES: dict[str, list[Problem]] = {
    "decode": _layers(LLAMA_3_8B, (1, 4, 16)),
    "models": _layers(QWEN_2_5_7B + LLAMA_2_13B + LLAMA_3_2_1B + SMOLLM2_135M, (1, 16)),
    "narrow": _layers(((128, 2880), (256, 7168), (640, 2880)), (1, 16, 64, 128)),
    "batch": _layers(LLAMA_3_8B, (32, 64, 128, 256)),
    "large": [plain_problem(*sizes) for sizes in _LARGE],
    "large-int8": [plain_problem(*sizes, ("int8", "int8", "int32")) for sizes in _LARGE],
    "sweep": _layers(LLAMA_3_8B[:1], _SWEEP_TOKENS),
    "attention": [
        Problem(m=m, n=n, k=k, batch=(batch,), b=Operand(layout="column"))
        for batch in (32, 256)
        for m in (16, 64)
        for n in (64, 128)
        for k in (1024, 8192)
    ],
    "mxfp4": _layers(LLAMA_3_8B, (1, 16, 64), _MXFP4),
    "gpumode": [plain_problem(*sizes, _MXFP4).replace(quantize_a="mxfp4") for sizes in GPU_MODE],
    "large-mxfp4": [plain_problem(2048, 4096, 4096, _MXFP4)],
    "fp8-row": _layers(LLAMA_3_8B, (1, 4, 16), _FP8, "row"),
    "fp8-tensor": _layers(LLAMA_3_8B, (1, 4, 16), _FP8, "tensor"),
    "large-fp8": [plain_problem(*sizes, _FP8, "row") for sizes in _LARGE],
}
