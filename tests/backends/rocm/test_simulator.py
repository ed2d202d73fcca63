"""The simulator catches broken kernels, and its instructions do what the hardware's are documented to."""

import dataclasses
import re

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
            "if (first > 0) __syncthreads();",
            "",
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
            "split_k", "lane / 16 * 4 + e", "e * 4 + lane / 16", "wrong result", id="swapped lanes of D"
        ),
        pytest.param(
            "split_k",
            "lines[lane % 16][lane / 16]",
            "lines[lane / 4][lane % 4]",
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
            "k_end = min(args.k,",
            "k_end = min(args.k + 8,",
            "out of bounds",
            id="read between rows",
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "split_k",
            "token >= result.m ||",
            "token > result.m ||",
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
    make = common.program

    def broken(entry, *arguments, **constants):
        program = make(entry, *arguments, **constants)
        source = inline_headers(program.source, "gemmcore", SOURCES)
        assert entry != name or source.count(old) == 1
        return dataclasses.replace(program, source=source.replace(old, new))

    m, n, k = {
        "gemv": (1, 5, 520),
        "skinny": (4, 5, 520 if finding == "is nan" else 17000),
        "split_k": (50, 21, 1032),
    }[name]
    problem = plain_problem(m, n, k).replace(a=Operand(layout="row"), b=Operand(layout="row"))
    spec = make_spec(problem, data="integers").replace(kernel=Unchecked(f"rocm.{name}"))
    with simulate("gfx942"):
        check_result(gemmcore.run(spec), spec, exact=True)
    monkeypatch.setattr(common, "program", broken)
    with simulate("gfx942"), pytest.raises((LaunchError, ConformanceError), match=finding):
        check_result(gemmcore.run(spec), spec, exact=True)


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
    rows = (LAYOUTS / f"{instruction}_{operand}.csv").read_text().splitlines()[3:67]
    cells = [re.findall(r"\[(\d+)\]\[(\d+)\](?:\.B(\d+))?", row) for row in rows]
    return torch.tensor([[(int(block or 0), int(i), int(j)) for i, j, block in row] for row in cells]).unbind(
        -1
    )


def multiply(builtin, a, b, c, arch):
    element = {torch.float16: "_Float16", torch.bfloat16: "short"}.get(a.dtype)
    operand = f"Vec<{element}, 4>" if element else "long"
    arguments = f"(({operand}*)x)[i], (({operand}*)y)[i], *d, 0, 0, 0"
    run(
        f"auto* d = (Vec<float, 4>*)z + i; *d = __builtin_amdgcn_mfma_f32_{builtin}({arguments});",
        a,
        b,
        c,
        arch=arch,
    )
    return c


@pytest.mark.parametrize("instruction", sorted(path.name[:-6] for path in LAYOUTS.glob("*_D.csv")))
def test_a_matrix_instruction_has_amds_layout(instruction):
    shape = re.search(r"\d+x\d+x\d+", instruction)[0]
    suffix, dtype = next(
        (suffix, dtype)
        for mark, suffix, dtype in (
            ("fp8", "_fp8_fp8", torch.float8_e4m3fnuz),
            ("bf16", "bf16_1k", torch.bfloat16),
            ("f16", "f16", torch.float16),
        )
        if mark in instruction
    )
    m, n, k = map(int, shape.split("x"))
    torch.manual_seed(0)
    a, b, c = (torch.randint(-8, 9, (256 // (m * n), *sizes)).float() for sizes in ((m, k), (k, n), (m, n)))
    operands = (
        a[places(instruction, "A")].to(dtype),
        b[places(instruction, "B")].to(dtype),
        c[places(instruction, "D")],
    )
    found = multiply(shape + suffix, *operands, "gfx90a" if instruction.startswith("cdna2") else "gfx942")
    assert torch.equal(found, (a @ b + c)[places(instruction, "D")])


def test_wmma_has_amds_layout_and_wants_both_halves_of_the_wave_alike():
    torch.manual_seed(0)
    a, b, c = torch.randint(-8, 9, (3, 16, 16)).float()
    body = """using H = Vec<_Float16, 16>; auto* d = (Vec<float, 8>*)z + i;
        *d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(((H*)x)[i % LANES], ((H*)y)[i % 16], *d);"""
    lane, element = torch.arange(32)[:, None], torch.arange(8)
    place = 2 * element + lane // 16, lane % 16
    tensors = torch.cat([a, -a, a, -a]).half(), b.T.contiguous().half(), c[place].repeat(2, 1)
    run(body.replace("LANES", "16"), *tensors, arch="gfx1100")
    assert torch.equal(tensors[2], (a @ b + c)[place].repeat(2, 1))
    with pytest.raises(LaunchError, match="different operands"):
        run(body.replace("LANES", "32"), *tensors, arch="gfx1100")


@pytest.mark.parametrize(("stride", "lost"), [(0, 0), (1, 0), (2, 2), (32, 62), (33, 0)])
def test_bank_conflicts_are_counted(stride, lost):
    body = f"__shared__ volatile int s[4096]; x[i] = s[i * {stride}];"
    assert run(body, zeros(64), banks=True).bank_conflicts == lost


def test_subnormals_are_flushed_where_the_hardware_flushes_them():
    tiny, ones = torch.full((64, 4), 2.0**-24).half(), torch.ones(64, 4).half()
    sums = [
        multiply("16x16x16f16", tiny, ones, torch.zeros(64, 4), arch)[0, 0] for arch in ("gfx90a", "gfx942")
    ]
    assert sums == [0, 2.0**-20]
    out = torch.ones(64)
    run(
        "using H = Vec<_Float16, 2>; ((float*)z)[i] = __builtin_amdgcn_fdot2(*(H*)x, *(H*)y, 0, false);",
        tiny,
        ones,
        out,
    )
    assert not out.any()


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
