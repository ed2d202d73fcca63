"""Fits the constants of the CUDA kernels' estimates to timings on the shapes in gemmcore/bench/models.py.

    python scripts/fit_cuda.py measure times.jsonl   # on a Hopper GPU, in about five minutes
    python scripts/fit_cuda.py fit times.jsonl       # anywhere, with SciPy; prints the constants to paste

Only the half of the models that is never reported is timed, and some narrow matrices.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch
import typer
from cuda_variants import Variant, variants
from pydantic import BaseModel

import gemmcore
from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore._dispatch.precompile import started
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import as_prepared
from gemmcore.backends.cuda.kernels import decode
from gemmcore.backends.cuda.kernels.gemv import choice as gemv
from gemmcore.backends.cuda.kernels.hopper import estimate as hopper
from gemmcore.backends.cuda.kernels.library import estimate as library
from gemmcore.backends.cuda.kernels.tiled_quant import estimate as tiled
from gemmcore.bench import compare, models, timing
from gemmcore.cli.problems import Formats, problem_from_flags, with_experts
from gemmcore.jit import ahead

H100 = Target.preset("h100")
RECIPES = (
    Formats("bf16"),
    *(Formats("bf16", name) for name in ("int4", "mxfp4", "mxfp8", "fp8")),
    Formats("bf16", "fp8", "block"),
    Formats("bf16", "fp8", quantize_a="fp8"),
    Formats("bf16", "fp8", "block", "fp8", "group"),
)
NARROW = ((128, 8192), (256, 8192), (512, 2048), (512, 3584), (512, 4608), (768, 9216), (1024, 4096))
"""N and K, of the size of a projection of keys that is not fused with the queries'."""
TOKENS = (1, 2, 8, 16, 32, 64, 128, 256, 512, 2048)
LAYERS = ((128, 8, 1536, 2048), (32, 4, 5760, 2880))
"""Of experts: E, top k, N and K."""
LAYER_TOKENS = (16, 128, 1024, 4096)
CALLS, ROUNDS = 12, 3
LONG_US, LONG_CALLS = 100, 3
HOPELESS = 1.6  # times the least estimate of its kernel: such a variant is not timed
MAX_DIFFERENCE = 0.02  # between two variants' results, against their largest value

CONTENDER = 1.35  # times the best time of its problem. Slower variants are only kept from looking quick.
SHARED_ERROR = 0.6  # the share that is forgiven of an error that all variants have: it changes no choice
CONSTANTS: dict[str, tuple[ModuleType, str]] = {
    "hopper": (
        hopper,
        """START_US SWAPPED_START_US IDLE_SM_LOSS IDLE_SM_POWER SPLIT_US SPLIT_TENSOR_SLOWDOWN
        RING_INBOX_US SENDER_US REDUCTION_US SCALES_US PROMOTED_LOOP_US PROMOTED_SHARED_SLOWDOWN
        PROMOTED_SPLIT_SLOWDOWN BLOCK_SCALES_US BLOCK_SCALES_START_US DECODE_BYTES_US
        DECODE_PACKED_NIBBLES_US DECODE_PACKED_BYTES_US PROMOTE_US PROMOTE_PER_WIDTH_US DECODED_WGMMA_US
        DECODED_TENSOR_US LATENCY_PER_WIDTH_US DECODING_TILE_US DECODING_START_US GROUPS_START_US
        GROUP_TILE_US GROUP_REREAD_SHARE TRANSPOSE_US
        NARROW_PIECES_SLOWDOWN""",
    ),
    "tiled": (
        tiled,
        """START_US BARRIER_US DECODE_NIBBLES_US DECODE_BYTES_US STORED_US TOKENS_US PROMOTE_US WIDEN_US
        LATENCY_US LATENCY_SLOWDOWN BLOCK_US SUM_US SM_BYTES_PER_US MEMORY_SLOWDOWN
        SPLIT_SHARE GROUPS_START_US GROUP_TILE_US""",
    ),
    "cuda.decode": (
        decode,
        """START_US QUANTIZED_START_US UNOVERLAPPED_START_US CLUSTER_US TOKEN_US TOKEN_SHARE
        SM_BYTES_PER_US DECODE_FEW_US DECODE_MANY_US BLOCK_SCALE_SLOWDOWN""",
    ),
    "cuda.gemv": (
        gemv,
        """START_US QUANTIZED_START_US BUSY_SHARE DECODING_START_US DECODING_ROUND_US
        BLOCKS_START_US ROUND_US VECTORS_PER_US WIDENED_VECTORS_PER_US NIBBLE_VECTORS_PER_US
        BYTE_VECTORS_PER_US NIBBLE_BUSY_SHARE BYTE_BUSY_SHARE""",
    ),
    "torch.": (library, "SLICE_US DECODING_SLOWDOWN RESCALED_BYTES FP8_SPEEDUP"),
}
"""By the start of their variants' names."""

app = typer.Typer(help=__doc__)


class Times(BaseModel):
    """A line of the file: the µs of each variant of one problem."""

    problem: Problem
    us: dict[str, float]


def problems() -> Iterator[Problem]:
    for formats in RECIPES:
        for (n, k), m in itertools.product(models.shapes_of(models.FITTED) + NARROW, TOKENS):
            yield as_prepared(problem_from_flags(m, n, k, formats), H100)
        for (experts, top_k, n, k), m in itertools.product(LAYERS, LAYER_TOKENS):
            yield from as_prepared(
                with_experts(problem_from_flags(m, n, k, formats), experts, top_k), H100
            ).stages


def hopeful(problem: Problem) -> list[Variant]:
    every = [(each, each.name.split()[0], each.estimate_us()) for each in variants(problem, H100)]
    least = {kernel: us for _, kernel, us in sorted(every, key=lambda each: -each[2])}
    return [each for each, kernel, us in every if us <= HOPELESS * least[kernel]]


def compile_all() -> None:
    with ahead.collecting() as jobs:
        for problem in problems():
            for each in hopeful(problem):
                each.build(problem, H100)
    for job in started(jobs):
        job.result()


@app.command()
def measure(file: Path) -> None:
    """Time the variants of every problem, and add the times to the file."""
    compile_all()
    device = torch.device("cuda", 0)
    for _, same_weights in itertools.groupby(
        problems(), lambda each: each if each.groups else each.replace(m=1)
    ):
        own = list(same_weights)
        spec = compare.timed_spec(own[-1], device)
        turns = compare.turns(spec, lambda role, weight: unwrap(gemmcore.prepare(weight)))
        for problem in own:
            specs = [each.replace(a=spec.a[: problem.m]) for each in turns]
            with file.open("a", encoding="utf-8") as lines:
                print(Times(problem=problem, us=_times(problem, specs)).model_dump_json(), file=lines)


def _times(problem: Problem, specs: list[GemmSpec]) -> dict[str, float]:
    """Of those that agree: a wrong variant must not look quick."""
    own = hopeful(problem)
    launches = {each.name: each.build(problem, H100) for each in own}
    results = {name: specs[0].a.new_full((problem.m, problem.out_n), math.nan) for name in launches}
    for name, launch in launches.items():
        launch(specs[0], results[name])
    out = results[own[0].name]
    for name, result in results.items():
        if not (result - out).abs().max() <= MAX_DIFFERENCE * out.abs().max():
            raise AssertionError(f"{name} and {own[0].name} disagree on {problem}")

    def call(launch: Launch, index: int) -> None:
        launch(specs[index], out)

    is_long = min(each.estimate_us() for each in own) > LONG_US
    copies = min(len(specs), LONG_CALLS) if is_long else len(specs)
    calls = {name: (functools.partial(call, launch), copies) for name, launch in launches.items()}
    return timing.times_in_turns(calls, out.device, LONG_CALLS if is_long else CALLS, ROUNDS)


Timed = list[list[tuple[Variant, float]]]
"""For each problem, some variants with their times."""


@app.command()
def fit(file: Path) -> None:
    """Print each kernel's best constants, and how much its choices then lose to the best variants."""
    rows = map(Times.model_validate_json, file.read_text("utf-8").splitlines())
    every = [
        [(each, row.us[each.name]) for each in variants(row.problem, H100) if each.name in row.us]
        for row in rows
    ]
    own = {
        start: [some for row in every if (some := [each for each in row if each[0].name.startswith(start)])]
        for start in CONSTANTS
    }
    # Each kernel must choose well among its own variants, for other GPUs; and so must all together.
    contests = own | {"all": [row for row in every if row]}
    before = {start: _loss(timed) for start, timed in contests.items() if timed}
    constants = [(module, name) for module, names in CONSTANTS.values() for name in names.split()]
    _fit(constants, [row for timed in contests.values() for row in timed])
    for start, lost in before.items():
        print(f"# {start}: choices lose {_loss(contests[start])}, and lost {lost}")
    for module, names in CONSTANTS.values():
        print(f"# {module.__name__}")
        print(*(f"{name} = {getattr(module, name):.3g}" for name in names.split()), sep="\n")


def _fit(constants: list[tuple[ModuleType, str]], timed: Timed) -> None:
    from scipy.optimize import least_squares

    first = [math.log(getattr(module, name)) for module, name in constants]

    def errors(logarithms: list[float]) -> list[float]:
        for (module, name), each in zip(constants, logarithms, strict=True):
            setattr(module, name, math.exp(each))
        # Where the data is silent, a constant stays as it is.
        found = [0.1 * (new - old) for new, old in zip(logarithms, first, strict=True)]
        for row in timed:
            edge = CONTENDER * min(us for _, us in row)
            own = [math.log(each.estimate_us() / us) for each, us in row]
            shared = SHARED_ERROR * statistics.fmean(
                each for each, (_, us) in zip(own, row, strict=True) if us <= edge
            )
            found += [
                each - shared if us <= edge else min(0, each - shared + math.log(us / edge))
                for each, (_, us) in zip(own, row, strict=True)
            ]
        return found

    errors(list(least_squares(errors, first, loss="soft_l1", f_scale=0.05, max_nfev=20).x))


def _loss(timed: Timed) -> str:
    ratios = [min(row, key=lambda each: each[0].estimate_us())[1] / min(us for _, us in row) for row in timed]
    return f"{statistics.geometric_mean(ratios) - 1:.1%} on average and {max(ratios) - 1:.0%} at worst"


if __name__ == "__main__":
    app()
