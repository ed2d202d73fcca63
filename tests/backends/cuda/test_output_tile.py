"""The shared-memory output tile, over all that its template covers, and not only what the kernels choose."""

import itertools
import math

import pytest
import torch
from helpers import ROOT

from gemmcore import CompileError, GemmSpec, Operand
from gemmcore._problem.problem import plain_problem
from gemmcore._selection.registry import target_of
from gemmcore.backends.cuda.kernels import epilogue
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.kernels.tiled import candidates, launch
from gemmcore.backends.cuda.kernels.tiled.config import Config
from gemmcore.backends.cuda.runtime import include
from gemmcore.backends.cuda.runtime.compiler import compile_cubin
from gemmcore.backends.cuda.runtime.launch import launcher
from gemmcore.backends.cuda.runtime.program import Program
from gemmcore.jit import F32, I32, I64, POINTER, Struct, inline_headers

WARP_LAYOUTS = ((2, 1, 2), (1, 1, 4), (1, 1, 8), (4, 1, 1), (4, 1, 2))
COLUMNS = (16, 32, 64, 128, 256, 512)
# The format, its operands, its sums and the result. An int8 result is interleaved.
TYPES = (
    ("Fp16", torch.float16, "Accumulator<float>", torch.float16),
    ("Fp16", torch.float16, "HalfAccumulator", torch.float16),
    ("Bf16", torch.bfloat16, "Accumulator<float>", torch.bfloat16),
    ("Int8", torch.int8, "Accumulator<int>", torch.int32),
    ("E4m3", torch.float8_e4m3fn, "Accumulator<float>", torch.float32),
    ("E4m3", torch.float8_e4m3fn, "HalfAccumulator", torch.float16),
    ("Int8", torch.int8, "Accumulator<int>", torch.int8),
)
CASES = list(zip(itertools.product(WARP_LAYOUTS, COLUMNS), itertools.cycle(TYPES), strict=False))
ROOM_BYTES = 32 * 1024


def with_tiled_kernel(name):
    """The tiled kernel's source, then a file of tests/data."""
    own = inline_headers(include("tiled/tiled.cu"), "gemmcore", "gemmcore.csrc_cuda")
    return own + (ROOT / "tests/data" / name).read_text()


def check_banks(conditions, edit=("", "")):
    source = with_tiled_kernel("bank_conflicts.cu").replace(*edit)
    source += f"using Proof = Checked<{' && '.join(conditions)}>;"
    return compile_cubin(Program(source, "Proof", 32, Struct(unused=I32)), "sm_80")[0]


def test_no_write_or_read_has_a_bank_conflict():
    outputs = (f"output_tile_is_conflict_free<{n}, {transposed}>()" for n in COLUMNS for transposed in (0, 1))
    assert check_banks(
        [*outputs, *(f"operand_tile_is_conflict_free<{size}>()" for size in (32, 64, 128, 256, 512))]
    )


@pytest.mark.parametrize("part", [" ^ (vector / 8 % 2)", " ^ (kRowStep == 4 ? rows & 2 : rows * 2)"])
def test_the_enumeration_finds_the_conflicts_of_half_a_swizzle(part):
    with pytest.raises(CompileError, match="bank conflict"):
        check_banks(["output_tile_is_conflict_free<64, 0>()"], edit=(part, ""))


def harness(warps, columns, name, sums, result):
    """Each warp has 32 rows, so the wider tiles take several passes."""
    interleaved = Struct(out=POINTER, slice_stride=I64, scale=F32), "InterleavedInt8"
    layout, store = interleaved if result == torch.int8 else (epilogue.Epilogue().struct, "Bias")
    policies = f"MmaMath<{name}, {sums}, 0>, WarpLayout<{str(warps)[1:-1]}>, {store}Epilogue"
    kernel = f"OutputHarness<{policies}, {32 * warps[0]}, {columns}, {ROOM_BYTES}>"
    arguments = Struct(a=POINTER, b=POINTER, epilogue=layout)
    return Program(with_tiled_kernel("output_tile.cu"), kernel, 32 * math.prod(warps), arguments)


def small_integers(rows, k, dtype):
    """Whose sums even fp16 holds exactly."""
    return torch.randint(-2, 3, (rows, k), device="cuda").float().to(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "types"), CASES, ids=str)
def test_every_warp_layout_and_width(shape, types):
    (warps, n), (name, dtype, sums, result) = shape, types
    if name == "E4m3" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8, so it proves nothing here")
    torch.manual_seed(0)
    m, program = 32 * warps[0], harness(warps, n, name, sums, result)
    a, b = (small_integers(rows, 256 // dtype.itemsize, dtype) for rows in (m, n))
    expected = a.double() @ b.double().T
    if result == torch.int8:
        out = torch.zeros(math.ceil(n / 32), m, 32, dtype=result, device="cuda")
        store, expected = (
            {"out": out.data_ptr(), "slice_stride": m * 32, "scale": 2.5},
            (expected * 2.5).round().clamp(-128, 127),
        )
    else:
        out = torch.zeros(m, n, dtype=result, device="cuda")
        store = {"all": [], "out": epilogue.matrix_bytes(out), "bias": epilogue.matrix_bytes(None)}
    shared_bytes = max(ROOM_BYTES, math.prod(warps) * 8 * n * 4)
    launcher(program, target_of(a.device), (1, 1), shared_bytes)(
        program.arguments.pack(a=a.data_ptr(), b=b.data_ptr(), epilogue=store)
    )
    found = out.transpose(0, 1).flatten(1)[:, :n] if result == torch.int8 else out
    assert torch.equal(found, expected.to(result))


@pytest.mark.gpu
@pytest.mark.parametrize("fp16_sums", [False, True])
def test_the_tiled_kernel_takes_e4m3(fp16_sums):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8, so it proves nothing here")
    torch.manual_seed(0)
    a, b = (small_integers(rows, 400, torch.float8_e4m3fn) for rows in (70, 100))
    out, like = torch.zeros(70, 100, device="cuda"), plain_problem(70, 100, 400, ("int8", "int8", "int32"))
    chosen = Config(Scheme("fp8_e4m3", "fp8_e4m3"), candidates.SMALL, fp16_sums=fp16_sums)
    launch.build(chosen, 1, like.model_copy(update={"out": Operand(format="fp32")}), target_of(a.device))(
        GemmSpec(a, b), out
    )
    assert torch.equal(out.double(), a.double() @ b.double().T)
