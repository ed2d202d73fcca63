"""The mma.sync kernel for quantised weights. csrc_cuda/tiled_quant/tiled_quant.cu says how it works."""

import math

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import activations, recipes, second_pass, tiled
from gemmcore.backends.cuda.kernels.epilogue import expert_stride
from gemmcore.backends.cuda.kernels.family import Family, verified_from_ampere
from gemmcore.backends.cuda.kernels.scheduler import Extent, Tiling
from gemmcore.backends.cuda.kernels.scheme import gain
from gemmcore.backends.cuda.kernels.tiled_quant.choice import plan
from gemmcore.backends.cuda.kernels.tiled_quant.config import LINE_K, Config
from gemmcore.backends.cuda.runtime import launcher
from gemmcore.formats import stored
from gemmcore.jit import PLAIN
from gemmcore.plugin import folding_tokens


def config(problem: Problem, target: Target) -> Config:
    return plan(problem, target).config


def estimate_us(problem: Problem, target: Target) -> float:
    return plan(problem, target).time_us


def build(problem: Problem, target: Target) -> Launch:
    chosen = plan(problem, target)
    return build_config(chosen.config, chosen.splits, problem, target)


def build_config(config: Config, splits: int, problem: Problem, target: Target) -> Launch:
    if config.expands:
        expand = activations.decoder(problem, config.scheme.a, target, architecture(target).pdl)
        rest = build_config(config._replace(expands=False), splits, problem, target)
        return lambda spec, out: rest(spec.replace(a=expand(spec.a)), out)
    if splits == 1:
        return _multiply(config, splits, problem, target)
    multiply, factor = (
        _multiply(config._replace(functions=PLAIN), splits, problem, target),
        gain(problem, config.scheme.a),
    )
    return second_pass.after_splits(
        multiply, splits, config.sum_type, config.epilogue, factor, problem, target
    )


def build_for_unusual_scales(problem: Problem, target: Target) -> Launch:
    """A launch that writes nothing where a packed weight's scales allow its decoder's shortcut."""
    return _multiply(config(problem.replace(split_k=1), target), 1, problem, target, skips_usual=True)


def _multiply(
    config: Config, splits: int, problem: Problem, target: Target, skips_usual: bool = False
) -> Launch:
    program, has_experts = config.program(), config.grouped
    tiling = Tiling.of(
        problem, Extent(config.tile.rows, config.tile.tokens), config.epilogue.sides, swapped=True
    )
    start = launcher(
        program, target, (tiling.tiles, splits), config.shared_bytes, pdl=architecture(target).pdl
    )
    pack = program.arguments.packer(
        operands={"k": problem.k, "prepared": problem.prepared},
        split_stride=second_pass.split_stride(problem) if splits > 1 else 0,
        split_lines=math.ceil(problem.k / LINE_K / splits),
        skips_usual=skips_usual,
    )
    pack_epilogue = config.epilogue.packer(problem, gain=gain(problem, config.scheme.a), partial=splits > 1)
    pack_tiles = tiling.packer(problem)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = stored(spec.a), stored(spec.b)
        start(
            pack(
                operands__a=a.data_ptr(),
                operands__b=b.data_ptr(),
                operands__a_stride=(a.stride(0) if a.dim() == 2 else a.shape[-1]) * a.itemsize,
                operands__b_stride=b.stride(-2),
                epilogue=pack_epilogue(spec, out),
                b_expert_stride=has_experts and expert_stride(b),
                bias_expert_stride=has_experts and expert_stride(spec.bias),
                tiles=pack_tiles(spec),
            )
        )

    return folding_tokens(launch)


FAMILY = Family(config, estimate_us, build)
SUPPORT = recipes.quantized(
    tiled.SUPPORT,
    recipes.formats(recipes.WEIGHTS, recipes.BOTH),
    allowances=("fp8_accumulation", "rounded_weights"),
)
KERNEL = FAMILY.kernel(
    "cuda.tiled_quant",
    SUPPORT,
    30,
    "Quantised weights on Ampere and later: loaded by cp.async, and decoded into mma.sync's registers.",
    verified_from_ampere(),
)
