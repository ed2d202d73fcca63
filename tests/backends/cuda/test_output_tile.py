"""The shared-memory output tile, over all that its template covers, and not only what the kernels choose."""

import dataclasses
import itertools
import math
import struct

import pytest
import torch
from helpers import ROOT

from gemmcore import CompileError, GemmSpec
from gemmcore._problem.problem import plain_problem
from gemmcore._selection.registry import target_of
from gemmcore.backends.cuda.kernels import epilogue, tiled, tiled_launch
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.runtime.compiler import Program, compile_cubin
from gemmcore.backends.cuda.runtime.launch import launcher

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


@dataclasses.dataclass(frozen=True)
class Harness(Program):
    """The tiled kernel's source, then a file of tests/data."""

    extra: str = ""
    edit: tuple[str, str] = ("", "")

    def source(self):
        text = (ROOT / "tests/data" / self.extra).read_text()
        return super().source().replace(*self.edit).replace("using Kernel =", text + "using Kernel =")


def check_banks(conditions, **options):
    name = f"Checked<{' && '.join(conditions)}>"
    return compile_cubin(
        Harness("tiled/tiled.cu", name, 32, struct.Struct("i"), extra="bank_conflicts.cu", **options), "sm_80"
    )[0]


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
    layout, store = (
        ("PPPqf 0P", "InterleavedInt8") if result == torch.int8 else (f"PP {epilogue.layout(False)}", "Bias")
    )
    policies = f"MmaMath<{name}, {sums}, 0>, WarpLayout<{str(warps)[1:-1]}>, {store}Epilogue"
    kernel = f"OutputHarness<{policies}, {32 * warps[0]}, {columns}, {ROOM_BYTES}>"
    return Harness(
        "tiled/tiled.cu", kernel, 32 * math.prod(warps), struct.Struct(layout), extra="output_tile.cu"
    )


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
        store, expected = (out.data_ptr(), m * 32, 2.5), (expected * 2.5).round().clamp(-128, 127)
    else:
        out = torch.zeros(m, n, dtype=result, device="cuda")
        store = *epilogue.matrix(out), *epilogue.matrix(None)
    shared_bytes = max(ROOM_BYTES, math.prod(warps) * 8 * n * 4)
    launcher(program, target_of(a.device), (1, 1), shared_bytes)(
        program.arguments.pack(a.data_ptr(), b.data_ptr(), *store)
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
    config = tiled_launch.Config(Scheme("e4m3", "e4m3"), tiled.SMALL, fp16_sums=fp16_sums)
    tiled_launch.build(config, 1, like, target_of(a.device))(GemmSpec(a, b), out)
    assert torch.equal(out.double(), a.double() @ b.double().T)
