"""A layer of experts for a token or two. csrc_cuda/moe/few_tokens.cu says how it works.

Times are in µs, and the constants are fitted on an H100.
"""

import math
from typing import Any, NamedTuple

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import activations, costs
from gemmcore.backends.cuda.kernels.epilogue import expert_stride
from gemmcore.backends.cuda.kernels.gemv.choice import with_block
from gemmcore.backends.cuda.kernels.gemv.config import (
    EARLY_LOADS,
    OPERANDS,
    VECTOR_BYTES,
    WARP_SIZE,
    Block,
    Config,
)
from gemmcore.backends.cuda.kernels.moe.routing import ROUTING, down_spec, routing_packer
from gemmcore.backends.cuda.kernels.scheme import gain, is_blocked
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.formats import stored
from gemmcore.jit import I64, Struct

MAX_TOKENS = 16
# Of a block of the second launch; more where a warp has only one line of packed weights in its registers.
MAX_WARPS, MAX_LINE_WARPS = 16, 24
# Up to this K a warp takes one line at a time, and leaves registers for the second launch's blocks.
MAX_SHORT_K = 2048
QUANTIZING_LOADS = 3  # the lines in flight, for a warp of the second launch that quantises
MIN_WARP_LINES = 2  # that a warp of the second launch takes, where there are so many
PREFETCH_BYTES = 24 * 2**20  # of the second weights, which L2 keeps while the first launch ends

START_US, QUANTIZER_US = 4, 1.6
DECODING_SLOWDOWN = 1.22  # against the memory's rate


class Stage(NamedTuple):
    """One of the two launches."""

    gemv: Config
    top_k: int
    is_down: bool

    def program(self) -> Program:
        gemv, sets = self.gemv, self.top_k if self.is_down else 1
        arguments = Struct(
            operands=OPERANDS,
            early=EARLY_LOADS,
            epilogue=gemv.epilogue.struct,
            routing=ROUTING,
            b_expert_stride=I64,
            bias_expert_stride=I64,
        )
        return Program(
            include("moe/few_tokens.cu"),
            "ExpertsDown<Config>" if self.is_down else "ExpertsUp<Config>",
            WARP_SIZE * sets * gemv.sides * gemv.block.warps,
            arguments,
            config={"kTopK": self.top_k} | gemv.members(sets),
            functions=gemv.functions,
        )


def config(problem: Problem, target: Target) -> tuple[Stage, Stage]:
    assert problem.moe
    (first, second), top_k = problem.stages, problem.moe.top_k
    gate_up, down = (
        with_block(_like(first), top_k * first.n / target.multiprocessors, first.k),
        _like(second),
    )
    if gate_up.takes_lines:  # the two sides have warps of their own, and several experts fill the GPU
        gate_up = gate_up._replace(block=gate_up.block._replace(warps=4, loads=1 + (first.k > MAX_SHORT_K)))
    return Stage(gate_up, top_k, is_down=False), Stage(
        down._replace(block=_down_block(down, second.k, top_k)), top_k, is_down=True
    )


def _like(stage: Problem) -> Config:
    return Config.like(stage)._replace(quantizes=stage.a.format if _fuses_quantizer(stage) else None)


def _fuses_quantizer(problem: Problem) -> bool:
    """A scale for each group along K needs only the values of a few lanes."""
    return is_blocked(problem.multiplied_a)


def _down_block(like: Config, k: int, top_k: int) -> Block:
    """Each slot has this many warps. An expert's rows are short, so that few rounds take all of them."""
    if like.takes_lines:
        shares = math.ceil(k / (MIN_WARP_LINES * packings.LINE_K))
        most, loads = (MAX_WARPS, QUANTIZING_LOADS) if like.quantizes else (MAX_LINE_WARPS, 1)
        warps = 1 << min(shares, most // top_k, 8).bit_length() - 1
        return Block(warps=warps, rows=packings.GROUP_ROWS, loads=loads)
    rows, loads = (8, 1) if like.scheme.scaled else (2, 3)  # more rows share the widening of the activations
    if like.scheme.weights.group:  # whose scales take registers too
        rows = 4
    rounds = math.ceil(k * like.scheme.weights.bytes / VECTOR_BYTES / WARP_SIZE / loads)
    return Block(warps=min(MAX_WARPS // top_k, 1 << rounds.bit_length() - 1), rows=rows, loads=loads)


def estimate_us(problem: Problem, target: Target) -> float:
    """Each pair reads its expert's weights."""
    first = problem.stages[0]
    read = sum(first.m * each.n * each.k * costs.Work.of(each).b_bytes for each in problem.stages)
    return (
        START_US
        + 2 * QUANTIZER_US * bool(problem.quantize_a and not _fuses_quantizer(problem))
        + (DECODING_SLOWDOWN if problem.is_quantized else 1) * read / costs.rates(target).memory
    )


def scratch_bytes(problem: Problem, target: Target) -> int:
    first = problem.stages[0]
    return (2 + 3 * bool(problem.quantize_a)) * (first.m * first.out_n + problem.m * problem.k)


def build(problem: Problem, target: Target) -> Launch:
    return build_config(config(problem, target), problem, target)


def build_config(stages: tuple[Stage, Stage], problem: Problem, target: Target) -> Launch:
    first, second = problem.stages
    gate_up = _build_stage(stages[0], first.model_copy(update={"m": problem.m}), first.m, problem, target)
    down = _build_stage(stages[1], second.model_copy(update={"out": problem.out}), problem.m, problem, target)
    shape = first.m, first.out_n

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        activated = out.new_empty(shape)
        gate_up(spec, activated)
        down(down_spec(spec, activated), out)

    return launch


def _build_stage(stage: Stage, gemm: Problem, results: int, layer: Problem, target: Target) -> Launch:
    """`gemm` has the rows of its `a`, and the grid's y the rows of its result."""
    gemv, program, pdl = stage.gemv, stage.program(), architecture(target).pdl
    if gemv.quantizes:
        gemm = gemm.model_copy(update={"quantize_a": None, "a_scale": "row"})
    convert = activations.converter(gemm, target, pdl)
    start = launcher(program, target, (math.ceil(gemm.n / gemv.rows), results), pdl=pdl)
    line_bytes = gemv.line_bytes(gemm.k)
    early = {"blocks": PREFETCH_BYTES // (gemm.m * gemv.lines * line_bytes), "bytes": line_bytes}
    pack = program.arguments.packer(operands={"n": gemm.n, "k": gemm.k}, early=early)
    pack_epilogue, pack_routing = (
        gemv.epilogue.packer(gemm, gain=gain(gemm, gemv.decoded)),
        routing_packer(layer),
    )

    def launch(spec: Any, out: torch.Tensor) -> None:
        if convert:
            spec = spec.replace(a=convert(spec.a, spec.a_scale))
        a, b = stored(spec.a), stored(spec.b)
        start(
            pack(
                operands__a=a.data_ptr(),
                operands__b=b.data_ptr(),
                operands__a_stride=a.stride(0) * a.itemsize,
                operands__b_stride=b.stride(-2) * b.itemsize,
                epilogue=pack_epilogue(spec, out),
                routing=pack_routing(spec),
                b_expert_stride=expert_stride(b),
                bias_expert_stride=expert_stride(spec.bias),
            )
        )

    return launch
