"""Every recipe on every architecture: its kernel, its launches, its traffic and its machine code."""

import itertools

import pytest
import torch
from helpers import sampled
from intended_code import check_machine_code, inspecting
from rocm_runs import DISTINCT_ARCHS
from torch.utils._python_dispatch import TorchDispatchMode

import gemmcore
from gemmcore import GemmSpec, Operand, Problem, Target
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import as_prepared
from gemmcore.backends.rocm.archs import ARCHITECTURES
from gemmcore.backends.rocm.kernels import library, tiled
from gemmcore.backends.rocm.runtime import hipblaslt, launch, simulator
from gemmcore.cli.problems import with_experts
from gemmcore.formats import assembled, named, stored
from gemmcore.testing import check_result, make_spec, simulate

FP8 = "fp8_e4m3"
# The weight's format and scaling, `quantize_a` and `a_scale`.
RECIPES = {
    "bf16": ("bf16",),
    "FP8": (FP8, "row"),
    "block FP8": (FP8, "block"),
    "int8": ("int8", "row"),
    "int4": ("int4", "group128_bf16"),
    "NVFP4": ("nvfp4", "tensor"),
    "MXFP4": ("mxfp4",),
    "MXFP8": ("mxfp8",),
    "FP8 W8A8": (FP8, "row", FP8),
    "block FP8 W8A8": (FP8, "block", FP8, "group"),
    "int8 W8A8": ("int8", "row", "int8"),
    "MXFP4 W4A4": ("mxfp4", None, "mxfp4"),
}
OTHER_SCALES = {
    "FP8 per tensor": (FP8, "tensor"),
    "FP8 in groups": (FP8, "group"),
    "int8 with zero points": ("int8", "group64_fp16_zero"),
    "int4 in act-order": ("int4", "group32_fp16_zero_ordered"),
    "int4 per channel": ("int4", "row_fp32"),
    "NVFP4 per channel": ("nvfp4", "row"),
    **{
        f"{name} W8A8 {kind}": (name, "tensor", name, kind)
        for name in (FP8, "int8")
        for kind in ("tensor", "static")
    },
    "block int8 W8A8": ("int8", "block", "int8", "group"),
}
EVERY_RECIPE = RECIPES | OTHER_SCALES
LAYER = 14336, 4096
PREFILL = 4096
# Where the main loop misses the target of 4 vector instructions for each product, as docs/amd.md says.
OVER_FOUR_FOR_A_WMMA = {
    ("rdna3", "int4 in act-order"): 4.1,
    ("rdna3", "MXFP8"): 4.5,
    **{("rdna3", name): 4.5 for name in ("FP8 W8A8", f"{FP8} W8A8 tensor", f"{FP8} W8A8 static")},
    ("rdna3", "block FP8 W8A8"): 6.7,
    ("rdna3", "MXFP4 W4A4"): 8.5,
    ("rdna4", "MXFP4 W4A4"): 8.9,
}


def problem_of(recipe, m, n, k):
    def made(format, scale=None, quantize_a=None, a_scale="row"):
        return Problem(
            m=m, n=n, k=k, b=Operand(format=format, scale=scale), quantize_a=quantize_a, a_scale=a_scale
        )

    return made(*EVERY_RECIPE[recipe])


def checked_launches(simulation, spec):
    """Without those of the first-use check, which must pass."""
    gemmcore.run(spec)
    simulation.launches.clear()
    check_result(gemmcore.run(spec), spec)
    assert gemmcore.explain(spec).kernel.startswith("rocm.")
    return list(simulation.launches)


def reads_of(weight, launches):
    address = stored(unwrap(weight)).data_ptr()
    traffic = (each for launch in launches for each in launch.traffic)
    return [(each.read, each.read_again) for each in traffic if each.address == address and each.read]


@pytest.mark.parametrize("arch", sampled(ARCHITECTURES, "gfx942", "gfx1100"))
def test_up_to_16_tokens_get_a_kernel_that_streams_the_weights(arch):
    for recipe, m in itertools.product(EVERY_RECIPE, range(1, 17)):
        name = gemmcore.explain(as_prepared(problem_of(recipe, m, *LAYER), Target.preset(arch)), arch).kernel
        assert name.startswith("rocm.") and "tiled" not in name, (recipe, m)


@pytest.mark.parametrize(
    ("arch", "recipe"),
    sampled(
        itertools.product(ARCHITECTURES, EVERY_RECIPE),
        *(("gfx942", "block FP8 W8A8"), ("gfx1100", "int4 in act-order"), ("gfx1201", "NVFP4")),
    ),
)
def test_few_tokens_read_each_weight_byte_once_in_at_most_two_launches(arch, recipe):
    with simulate(arch) as simulation, inspecting(arch):
        for m in (1, 16):
            spec = make_spec(problem_of(recipe, m, 48, 1280))
            spec = spec.replace(b=gemmcore.prepare(spec.b))
            launches = checked_launches(simulation, spec)
            assert len(launches) <= 2 and reads_of(spec.b, launches) == [(stored(unwrap(spec.b)).nbytes, 0)]


@pytest.mark.parametrize(
    ("arch", "recipe"),
    sampled(
        [
            *itertools.product(DISTINCT_ARCHS, ("bf16", "MXFP4")),
            *zip(DISTINCT_ARCHS, ("int4", "block FP8 W8A8", "FP8 W8A8", "int8 W8A8", "NVFP4"), strict=True),
        ],
        ("gfx942", "MXFP4"),
    ),
)
def test_few_tokens_read_each_touched_expert_once(arch, recipe):
    experts = 12
    with simulate(arch) as simulation, inspecting(arch):
        for tokens in (1, 16):
            spec = make_spec(with_experts(problem_of(recipe, tokens, 256, 256), experts, 3))
            spec.expert_ids.copy_(torch.arange(3 * tokens).view(tokens, 3) % 7)
            spec = spec.replace(b=gemmcore.prepare(spec.b), down=gemmcore.prepare(spec.down))
            launches, touched = checked_launches(simulation, spec), len(spec.expert_ids.unique())
            assert len(launches) == (6 if spec.quantize_a else 4)
            for weight in (spec.b, spec.down):
                assert reads_of(weight, launches) == [(stored(unwrap(weight)).nbytes // experts * touched, 0)]


class Work(TorchDispatchMode):
    """Notes each launch, torch's own too, and the size of each fp32 tensor that is made."""

    def __init__(self):
        super().__init__()
        self.launches, self.fp32_sizes = [], []

    def stand_in(self, name):
        return lambda *arguments: self.launches.append(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and isinstance(result, torch.Tensor):
            self.launches += [str(func)] * ("empty" not in str(func))
            self.fp32_sizes += [result.numel()] * (result.dtype in (torch.float32, torch.float64))
        return result


def unwritten(operand, *shape):
    own = named(operand.format)
    if not operand.is_quantized:
        return torch.empty(shape, dtype=own.dtype)
    scale, *others = (torch.empty(each.shape(shape), dtype=each.dtype) for each in own.parts(operand.scale))
    codes = torch.empty(own.data_shape(shape), dtype=own.dtype)
    return assembled(codes, scale, operand.format, operand.scale, *others)


@pytest.mark.parametrize("arch", sampled(ARCHITECTURES, "gfx942", "gfx1201"))
def test_prefill_makes_no_fp32_copy_and_at_most_16_launches(monkeypatch, arch):
    """The launches are counted and not made."""
    (n, k), work = LAYER, Work()
    monkeypatch.setattr(launch, "_code_object", lambda *_: b"")
    monkeypatch.setattr(simulator, "launcher", lambda program, *_: work.stand_in(program.entry))
    monkeypatch.setattr(hipblaslt, "multiplier", lambda target: work.stand_in("hipBLASLt"))
    monkeypatch.setattr(tiled, "waves_per_simd", lambda *_: 2)
    for recipe in EVERY_RECIPE:
        problem = problem_of(recipe, PREFILL, n, k)
        a_scale = torch.ones(()) if problem.a_scale == "static" else problem.a_scale
        options = {"quantize_a": problem.quantize_a, "a_scale": a_scale} if problem.quantize_a else {}
        spec = GemmSpec(unwritten(problem.a, PREFILL, k), unwritten(problem.b, n, k), **options)
        with simulate(arch):
            found, out = gemmcore.explain(spec), unwritten(problem.out, PREFILL, n)
            multiply = gemmcore.kernels()[found.kernel].build(found.problem, found.target)
            work.launches.clear(), work.fp32_sizes.clear()
            with work:
                multiply(spec, out)
        assert {"hipBLASLt", "tiled"} & set(work.launches) and len(work.launches) <= 16, recipe
        # The library's sums, or scales.
        assert all(size == PREFILL * n or size <= PREFILL * k // 128 for size in work.fp32_sizes), recipe


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_prefill_goes_to_the_library_wherever_that_has_the_instructions(arch):
    through_it = [each for each in gemmcore.kernels().values() if each.build is library.build]
    taken = set()
    for recipe in EVERY_RECIPE:
        problem = as_prepared(problem_of(recipe, PREFILL, *LAYER), target := Target.preset(arch))
        able = [each.name for each in through_it if not each.support.refusals(problem, target)]
        has_fp4_kernel = recipe == "MXFP4 W4A4" and ARCHITECTURES[arch].fp4  # the library would get bf16
        name = gemmcore.explain(problem, arch).kernel
        assert name in able if able and not has_fp4_kernel else "tiled" in name, recipe
        taken |= {recipe} if able else set()
    usual = {"bf16", "FP8", "int8", "int4", "NVFP4", "MXFP4"} if arch != "gfx90a" else set()
    assert {"FP8 W8A8", "int8 W8A8", *usual} <= taken


@pytest.mark.parametrize(
    ("arch", "recipe"),
    sampled(
        itertools.product(DISTINCT_ARCHS, EVERY_RECIPE), ("gfx942", "FP8 W8A8"), ("gfx950", "MXFP4 W4A4")
    ),
)
def test_the_machine_code_for_prefill(arch, recipe):
    target = Target.preset(arch)
    program = tiled.choose_config(as_prepared(problem_of(recipe, PREFILL, *LAYER), target), target).program()
    code = check_machine_code(program, arch)
    assert tiled.waves_per_simd(program, target) >= 2 and min(code.store_bytes) >= 8
    assert code.outside_the_main_loops <= 1500
    ratio = code.vector_instructions_per_product
    if listed := OVER_FOUR_FOR_A_WMMA.get((ARCHITECTURES[arch].matrix, recipe)):
        assert 4 < ratio <= listed
    else:
        assert ratio <= (8 if recipe == "MXFP4 W4A4" and ARCHITECTURES[arch].fp4 else 4)
