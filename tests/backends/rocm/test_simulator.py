"""The simulator catches broken kernels, and its instructions do what the hardware's are documented to."""

import dataclasses
import re
import time

import pytest
import torch
from helpers import EXHAUSTIVE, ROOT, integers

import gemmcore
from gemmcore import GemmSpec, LaunchError, SpecError
from gemmcore._problem.problem import Operand, plain_problem
from gemmcore._selection.trust import Unchecked
from gemmcore.backends.rocm import Program, launcher
from gemmcore.backends.rocm.kernels import common
from gemmcore.backends.rocm.runtime.program import SOURCES
from gemmcore.jit import inline_headers
from gemmcore.testing import ConformanceError, check_result, make_spec, simulate

LAYOUTS = ROOT / "tests/data/mfma_layouts"


def break_programs(monkeypatch, old, new):
    make = common.program

    def broken(*arguments, **constants):
        program = make(*arguments, **constants)
        source = inline_headers(program.source, "gemmcore", SOURCES)
        assert source.count(old) == 1 or program.entry == "finish"
        return dataclasses.replace(program, source=source.replace(old, new))

    monkeypatch.setattr(common, "program", broken)


@pytest.mark.parametrize(
    ("name", "old", "new", "finding"),
    [
        pytest.param("gemv", "  __syncthreads();\n", "", "race: .* LDS byte", id="no barrier"),
        pytest.param(
            "skinny",
            "__syncthreads();  // the previous",
            "//",
            "race|before the wait",
            id="no barrier before refilling",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "skinny",
            "wait_for_loads();\n    __syncthreads();",
            "wait_for_loads();",
            "race|before the wait",
            id="no barrier after landing",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "split_k",
            "first_column) {\n  __syncthreads();",
            "first_column) {",
            "race",
            id="no barrier between tiles",
            marks=EXHAUSTIVE,
        ),
        pytest.param("skinny", "    wait_for_loads();\n", "", "before the wait", id="no wait"),
        pytest.param(
            "skinny",
            "s_waitcnt(0x0f70)",
            "s_waitcnt(0x0f71)",
            "before the wait",
            id="too short a wait",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "split_k",
            "lane_index() / kTileSize * kSums",
            "(lane_index() / kTileSize ^ 1) * kSums",
            "wrong result",
            id="swapped lanes of D",
        ),
        pytest.param(
            "split_k",
            "row = tile * kTileSize + Matrices::row();",
            "row = tile * kTileSize + lane_index() / 4;",
            "wrong result",
            id="swapped lanes of A",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "gemv",
            "sums[lane_index() % 4]",
            "sums[0]",
            "wrong result",
            id="off the diagonal",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "gemv",
            "first_row + r < n",
            "true",
            "out of bounds: it reads 16 bytes .* of b.data",
            id="read past the last row",
        ),
        pytest.param(
            "gemv",
            "at), at < k);",
            "at), at <= k);",
            "out of bounds: it reads 16 bytes .* of a.data",
            id="read past a",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "split_k",
            "Config::kLength : args.k,",
            "Config::kLength : args.k + 8,",
            "out of bounds",
            id="read between rows",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "split_k",
            "min(range.end, range.first + kTileSize)",
            "range.first + kTileSize",
            "out of bounds: it writes",
            id="write past the end",
        ),
        pytest.param(
            "skinny",
            "at), at < length);\n    } else",
            "at), true);\n    } else",
            "is nan",
            id="unwritten LDS",
        ),
        pytest.param(
            "gemv",
            "const float sum = dots[r].total();",
            "const float sum = lane_index() ? 0 : dots[r].total();",
            "divergence",
            id="divergent DPP",
        ),
    ],
)
def test_a_broken_copy_of_our_kernel_is_caught(monkeypatch, name, old, new, finding):
    m, n, k = {
        "gemv": (1, 5, 520),
        "skinny": (4, 5, 520 if finding == "is nan" else 17000),
        "split_k": (50, 21, 1032),
    }[name]
    problem = plain_problem(m, n, k).replace(a=Operand(layout="row"), b=Operand(layout="row"))
    spec = make_spec(problem, data="integers").replace(kernel=Unchecked(f"rocm.{name}"))
    with simulate("gfx942"):
        check_result(gemmcore.run(spec), spec, exact=True)
    break_programs(monkeypatch, old, new)
    with simulate("gfx942"), pytest.raises((LaunchError, ConformanceError), match=finding):
        check_result(gemmcore.run(spec), spec, exact=True)


@pytest.mark.parametrize(("name", "m"), [("rocm.split_k_wmma", 5), ("rocm.tiled_wmma", 40)])
def test_on_rdna3_the_first_use_check_passes_and_still_catches_a_dropped_product(
    monkeypatch, tmp_path, name, m
):
    spec = GemmSpec(integers(m, 4096), integers(24, 4096), kernel=name)
    with simulate("gfx1100"):
        check_result(gemmcore.run(spec), spec, exact=True)
    monkeypatch.setenv("GEMMCORE_CACHE_DIR", str(tmp_path))  # which has no verdict yet
    # One product in each of a wave's first steps.
    break_programs(
        monkeypatch,
        "return rdna3::wmma(Operand{}, rows.vectors,",
        "Fragment less = rows; if (!ballot(sums[0])) less.vectors[0].x &= 0xffff;"
        "return rdna3::wmma(Operand{}, less.vectors,",
    )
    with simulate("gfx1100"), pytest.raises(gemmcore.GemmError, match="failed its first-use check"):
        gemmcore.run(spec)


def run(body, *tensors, arch="gfx942", threads=64, grid=(1,), seed=0, banks=False):
    """The body sees its tensors as int* x, y and so on, and its thread as i."""
    parameters = ", ".join(f"int* {name}" for name in "xyzw"[: len(tensors)])
    source = f"""
template <class T, int n> using Vec = T __attribute__((ext_vector_type(n)));
extern "C" __global__ void kernel({parameters}) {{ const int i = threadIdx.x; {body} }}"""
    with simulate(arch, seed=seed) as simulation:
        simulation.counts_banks = banks
        launcher(Program(source, "kernel", threads, "P" * len(tensors)), simulation.target, grid)(*tensors)
    return simulation.launches[0]


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def places(instruction, operand):
    """For each lane and element, its block, row and column."""
    rows = (LAYOUTS / f"{instruction}_{operand}.csv").read_text().splitlines()[3:]
    cells = [re.findall(r"\[(\d+)\]\[(\d+)\](?:\.B(\d+))?", row) for row in rows if row]
    found = torch.tensor([[(int(block or 0), int(i), int(j)) for i, j, block in row] for row in cells])
    return found.repeat(64 // len(found), 1, 1).unbind(-1)  # two waves of 32 do the same


def multiply(builtin, a, b, c, arch):
    """c += a @ b, where each tensor has a row for each lane."""
    floats = {torch.float16: "_Float16", torch.bfloat16: "short", torch.float32: "float"}
    element, count = (floats[a.dtype], a.shape[1]) if a.dtype in floats else ("int", a.shape[1] // 4)
    operand = f"Vec<{element}, {count}>" if count > 1 else element
    if "mfma" in builtin and operand == "Vec<int, 2>":
        operand = "long"
    x, y = (f"(({operand}*){name})[i]" for name in "xy")
    arguments = f"true, {x}, true, {y}, *d, false" if "iu8" in builtin else f"{x}, {y}, *d"
    arguments += ", 0, 0, 0" * ("mfma" in builtin)
    sums = f"Vec<{floats.get(c.dtype, 'int')}, {c.shape[1]}>"
    run(f"auto* d = ({sums}*)z + i; *d = __builtin_amdgcn_{builtin}({arguments});", a, b, c, arch=arch)
    return c


@pytest.mark.parametrize("instruction", sorted(path.name[:-6] for path in LAYOUTS.glob("*_D.csv")))
def test_a_matrix_instruction_has_amds_layout(instruction):
    family, builtin = instruction.split("_v_")
    arch = {"cdna2": "gfx90a", "cdna3": "gfx942", "rdna3": "gfx1100", "rdna4": "gfx1201"}[family]
    if family == "cdna3":  # whose builtins keep CDNA2's names
        builtin = builtin.replace("_16b", "").replace("_bf16", "bf16_1k").replace("_f16", "f16")
    builtin += {"rdna3": "_w32", "rdna4": "_w32_gfx12"}.get(family, "")
    fp8 = torch.float8_e4m3fnuz if family == "cdna3" else torch.float8_e4m3fn
    types = {"fp8": fp8, "bf16": torch.bfloat16, "f16": torch.float16, "i32": torch.int8, "": torch.float32}
    dtype = next(each for mark, each in types.items() if mark in instruction)
    m, n, k = map(int, re.search(r"(\d+)x(\d+)x(\d+)", instruction).groups())
    torch.manual_seed(0)
    least = 0 if family == "rdna3" and dtype != torch.int8 else -8  # RDNA3 is exact only with one sign
    a, b, c = (torch.randint(least, 9, (16, *sizes)).float() for sizes in ((m, k), (k, n), (m, n)))
    operands = a[places(instruction, "A")].to(dtype), b[places(instruction, "B")].to(dtype)
    sums = c[places(instruction, "D")].to(torch.int32 if dtype == torch.int8 else torch.float32)
    assert torch.equal(
        multiply(builtin, *operands, sums, arch).float(), (a @ b + c)[places(instruction, "D")]
    )


@pytest.mark.parametrize(
    ("dtype", "c", "a", "b", "bits"),
    [
        # Measured on gfx1151, in issue 12056 of ROCm/rocm-systems.
        (torch.float16, 1, (3, 8), (8, 4), 0x42640000),
        (torch.float16, -1, (3, 8), (8, 4), 0x425C0001),
        (torch.bfloat16, -1, (3, 8), (8, 4), 0x425C0001),
        (torch.bfloat16, 0, (2.0**-133, 0), (2.0**20, 0), 0),
        (torch.bfloat16, 0, (2.0**-113, 0), (1, 0), 0x07000000),
        # fp16 subnormals are kept.
        (torch.float16, 0, (2.0**-24, 0), (1, 0), 0x33800000),
    ],
)
def test_wmma_has_rdna3s_arithmetic(dtype, c, a, b, bits):
    x, y = (torch.tensor([*pair, *[0] * 14], dtype=dtype).repeat(64, 1) for pair in (a, b))
    builtin = f"wmma_f32_16x16x16_{'f16' if dtype == torch.float16 else 'bf16'}_w32"
    sums = multiply(builtin, x, y, torch.full((64, 8), float(c)), "gfx1151")
    assert sums.view(torch.int32).unique().tolist() == [bits]


def test_rdna3s_wmma_wants_both_halves_of_the_wave_alike():
    a = torch.arange(64.0)[:, None].repeat(1, 16).half()
    with pytest.raises(LaunchError, match="different operands"):
        multiply("wmma_f32_16x16x16_f16_w32", a, a, torch.zeros(64, 8), "gfx1100")


@pytest.mark.parametrize(("stride", "lost"), [(0, 0), (1, 0), (2, 2), (32, 62), (33, 0)])
def test_bank_conflicts_are_counted(stride, lost):
    body = f"__shared__ volatile int s[4096]; x[i] = s[i * {stride}];"
    assert run(body, zeros(64), banks=True).bank_conflicts == lost


def test_subnormals_are_flushed_where_the_hardware_flushes_them():
    tiny, ones = torch.full((64, 4), 2.0**-24).half(), torch.ones(64, 4).half()
    for arch, kept in (("gfx90a", 0), ("gfx942", 2.0**-20)):
        assert multiply("mfma_f32_16x16x16f16", tiny, ones, torch.zeros(64, 4), arch)[0, 0] == kept
    body = "using H = Vec<_Float16, 2>; ((float*)z)[i] = __builtin_amdgcn_fdot2(*(H*)x, *(H*)y, 0, false);"
    for arch, kept in (("gfx942", 0), ("gfx950", 2.0**-23)):
        run(body, tiny, ones, out := torch.ones(64), arch=arch)
        assert out[0] == kept


@pytest.mark.parametrize(("arch", "hz"), [("gfx90a", 25 * 10**6), ("gfx942", 10**8)])
def test_the_steady_counter_has_the_architectures_rate(arch, hz):
    ticks, before = torch.zeros(1, dtype=torch.int64), time.monotonic()
    run("if (!i) *(long*)x = __builtin_readsteadycounter();", ticks, arch=arch)
    assert before <= int(ticks) / hz <= time.monotonic()


def test_cross_lane_instructions():
    def dpp(pattern, rows=15, banks=15, zero="false"):
        return f"__builtin_amdgcn_update_dpp(-1, i, {pattern}, {rows}, {banks}, {zero})"

    lanes = range(64)
    expected = {
        dpp(0b00011011): [i // 4 * 4 + 3 - i % 4 for i in lanes],
        dpp(0x102): [i + 2 if i % 16 < 14 else -1 for i in lanes],
        dpp(0x113, zero="true"): [i - 3 if i % 16 >= 3 else 0 for i in lanes],
        dpp(0x121, banks=1): [(i + 15 if i % 16 == 0 else i - 1) if i % 16 < 4 else -1 for i in lanes],
        dpp(0x140): [i // 16 * 16 + 15 - i % 16 for i in lanes],
        dpp(0x142, rows=0b1010): [-1] * 16 + [15] * 16 + [-1] * 16 + [47] * 16,
        dpp(0x143, rows=0b1100): [-1] * 32 + [31] * 32,
        dpp(0x142): [*range(16), *[15] * 16, *[31] * 16, *[47] * 16],
        dpp(0x143): [*range(32), *[31] * 32],
        "__builtin_amdgcn_ds_bpermute(4 * (i + 5), i)": [(i + 5) % 64 for i in lanes],
        "__builtin_amdgcn_readlane(i, 37)": [37] * 64,
        "__builtin_amdgcn_ballot_w64(i % 3 == 0) >> 56": [0b10010010] * 64,
    }
    out = zeros(len(expected), 64)
    run("".join(f"x[{64 * row} + i] = {code};" for row, code in enumerate(expected)), out)
    assert out.tolist() == list(expected.values())


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("if (i < 9) return; x[i] = __builtin_amdgcn_readfirstlane(i);", "divergence: .* lane 0 has ended"),
        ("if (i % 2) { x[i] = 1; __syncthreads(); } else { __syncthreads(); x[i] = 2; }", "divergence"),
        ("x[i] = __builtin_amdgcn_readlane(i, i);", "different lanes"),
        ("__shared__ int s[64]; s[i + x[0] + 1] = i; __syncthreads(); x[i] = s[0];", "out of bounds: .* LDS"),
        ("x[i] = *(int*)((char*)x + 2);", "misaligned"),
        ("x[i] = i / x[0];", "division by zero"),
        ("if (i == 70) __builtin_trap();", r"wave 1, lane 6: it trapped"),
        ("while (!__builtin_amdgcn_readfirstlane(x[0])) {}", "spin"),
        ("while (!*(volatile int*)x) {}", "spin"),
        ("x[i] = __builtin_amdgcn_update_dpp(0, i, 0x130, 15, 15, false);", "not modelled"),
    ],
)
def test_a_fault_says_what_and_where(body, finding):
    with pytest.raises(LaunchError, match=finding):
        run(body, zeros(128), threads=128)


def test_lds_is_poisoned_for_each_workgroup():
    out = zeros(3)
    run("__shared__ volatile int s; if (!i) x[blockIdx.x] = s, s = 5;", out, grid=(3,))
    assert out.tolist() == [-1] * 3


def test_the_seed_shuffles_workgroups_and_waves():
    def order(seed):
        log = zeros(25)
        place = "x[1 + __atomic_fetch_add(x, 1, __ATOMIC_RELAXED)]"
        body = f"if (i % 64 == 0) {place} = ((blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + i) / 64;"
        run(body, log, threads=256, grid=(3, 2), seed=seed)
        return log[1:].view(6, 4)

    first, again, other = order(1), order(1), order(2)
    assert sorted(first.flatten().tolist()) == list(range(24)) and torch.equal(first, again)
    assert not torch.equal(first // 4, other // 4) and not torch.equal(first % 4, other % 4)


def test_traffic_is_counted_for_each_tensor():
    source, out = zeros(8, 16)[:, :4], zeros(64)
    read, written = run("y[i] = x[i / 8 * 16 + i % 4];", source, out).traffic
    assert (read.read, read.read_again, read.written, written.written) == (256, 128, 0, 256)


def test_simulate_lasts_as_long_as_its_block():
    spec = GemmSpec(integers(2, 64), gemmcore.prepare(integers(8, 64)))
    with simulate("gfx950") as outer:
        step = gemmcore.plan(spec)
        with simulate("gfx90a"):
            assert gemmcore.explain(spec).target.arch == "gfx90a"
        assert re.search(
            "simulated gfx950(?s:.*)rocm.skinny +chosen: simulated, not yet", str(gemmcore.explain(spec))
        )
        check_result(step(spec.a), spec, exact=True)
    launches = len(outer.launches)
    check_result(step(spec.a), spec, exact=True)
    assert (len(outer.launches), gemmcore.explain(spec).kernel) == (launches, "torch.matmul")
    with (
        pytest.raises(SpecError, match="cannot simulate 'sm_90'; the simulator has gfx90a"),
        simulate("sm_90"),
    ):
        pass
