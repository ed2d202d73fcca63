"""What a plugin's HIP kernel is given: named arguments, the epilogue, quantised activations and policies."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, integers, sampled

import gemmcore
from gemmcore import CompileError, GemmSpec, Kernel, LaunchError, SpecError, Support, Verified
from gemmcore.backends.rocm import Epilogue, Program, launcher, quantizing
from gemmcore.backends.rocm.formats import FORMATS, DeviceFormat
from gemmcore.backends.rocm.kernels import group_scaled, rows
from gemmcore.backends.rocm.runtime import compiler
from gemmcore.jit import F32, I32, PLAIN, POINTER, Struct
from gemmcore.testing import check_result, simulate

COPY = Program(
    """struct Arguments { const int* source; int* to; int count; float unused; };
    extern "C" __global__ void copy(Arguments args) {
      if (threadIdx.x < args.count) args.to[threadIdx.x] = args.source[threadIdx.x];
    }""",
    "copy",
    64,
    Struct(source=POINTER, to=POINTER, count=I32, unused=F32),
)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (Struct(to=POINTER, source=POINTER, count=I32, unused=F32), "another offset for EntryArguments.to"),
        (Struct(source=POINTER, to=POINTER, count=F32, unused=F32), "another type for EntryArguments.count"),
        (Struct(source=POINTER, to=POINTER), "another size"),
        (Struct(source=POINTER, to=POINTER, number=I32, unused=F32), "no member named 'number'"),
    ],
)
def test_named_fields_are_checked_against_the_compiled_struct(fields, cause):
    with pytest.raises(CompileError, match=cause):
        compiler.code_object(dataclasses.replace(COPY, parameters=fields), "gfx942")


def test_a_simulated_launch_may_touch_only_the_tensors_that_its_fields_point_into():
    source, to, other = torch.arange(8, dtype=torch.int32), *torch.zeros(2, 8, dtype=torch.int32)
    pack = COPY.parameters.packer(source=source[2:].data_ptr(), to=to.data_ptr(), unused=0)
    with simulate("gfx942") as simulation:
        start = launcher(COPY, simulation.target, [1])
        start(pack(count=6), source, to, other)
        assert to.tolist() == [2, 3, 4, 5, 6, 7, 0, 0]
        assert [(each.read, each.written) for each in simulation.launches[-1].traffic] == [(24, 0), (0, 24)]
        with pytest.raises(LaunchError, match="reads 4 bytes at offset 32 of source"):
            start(pack(count=7), source, to)
        with pytest.raises(LaunchError, match="out of bounds: it writes"):
            start(pack(count=1), source)
        with pytest.raises(SpecError, match="launched with the 24 bytes that its Struct packs"):
            start(source, to, 6, 0)


def test_a_program_compiles_for_an_architecture_that_has_no_row():
    assert compiler.code_object(COPY, "gfx908").startswith(b"\x7fELF")


def test_the_example_plugin_passes_the_suite_from_the_command_line(cli, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    gemmcore.register(__import__("hip_plugin"))
    status, printed = cli("test", "--simulate", "gfx942", "--kernel", "example.hip", "--case", "operands")
    assert status == 0 and re.search(r"example.hip on cpu \(simulated gfx942\): [1-9]\d* passed", printed)
    assert cli("test", "--simulate", "gfx1030")[0] == 2


W8A8 = """
struct Arguments { Result<> result; const signed char *a, *b; int k; };
extern "C" __global__ void w8a8(Arguments args) {
  int sum = 0;
  for (int i = 0; i < args.k; ++i) sum += args.a[blockIdx.y * args.k + i] * args.b[blockIdx.x * args.k + i];
  if (threadIdx.x == 0) args.result.finish(0, blockIdx.y, blockIdx.x, sum);
}"""


def test_a_plugin_gets_quantised_activations_scales_and_an_epilogue(add_kernels):
    def build(problem, target):
        epilogue = Epilogue(problem)
        fields = Struct(result=epilogue.struct, a=POINTER, b=POINTER, k=I32)
        start = launcher(Program(epilogue.source + W8A8, "w8a8", 64, fields), target, (problem.n, problem.m))
        pack, result = fields.packer(k=problem.k), epilogue.packer()

        def multiply(spec, out):
            assert spec.quantize_a is None
            a, b = spec.a.data.data_ptr(), spec.b.data.data_ptr()
            start(pack(result=result(spec, out), a=a, b=b), spec, out)

        return quantizing(multiply, problem, target)

    scales = {"a_scales": ("row",), "b_scales": ("row",), "quantizes": ("bf16",)}
    support = Support(
        archs=("gfx942",), formats=(("int8", "int8", "bf16"),), bias=True, epilogues=True, **scales
    )
    add_kernels(Kernel("acme.w8a8", support, build, verified=(Verified("gfx942", "hardware"),)))
    gated = gemmcore.elementwise(lambda total, gate: F.relu(total) * gate).bind(integers(3, 8))
    weight = gemmcore.quantize(integers(8, 48), "int8")
    spec = GemmSpec(
        integers(3, 48), weight, integers(8), quantize_a="int8", epilogue=gated, kernel="acme.w8a8"
    )
    with simulate("gfx942") as simulation:
        check_result(gemmcore.run(spec), spec)
    assert simulation.launches[-1].entry == "w8a8"


# int8 codes with an fp32 power of two for each 64: two vectors to a block, and two blocks to a group.
GROUPED_INT8 = """
#include <gemmcore/formats/float16.h>
struct GroupedInt8 {
  using Scales = float;
  static constexpr int kBits = 8;
  static constexpr bool kHasScaledMfma = false;

  static INLINE Scales load_scales(const auto& operand, u32 row, u32 block, bool inside) {
    return inside ? ((const float*)operand.scales)[row * operand.scale_row_stride + block / 2] : 0;
  }
  static INLINE Decoded<1> decode(const auto& block) {
    Decoded<1> values = {};
    for (int i = 0; i < kBlock; ++i) {
      const signed char code = block.vectors[i / 16][i % 16 / 4] >> i % 4 * 8;
      values.terms[0][i / 8][i % 8 / 2] |= u32(Bf16::round(code * block.scales)) << i % 2 * 16;
    }
    return values;
  }
};
"""


@pytest.mark.parametrize(
    ("tiled", "arch"), sampled([(False, "gfx942"), (True, "gfx942"), (True, "gfx950")], (True, "gfx942"))
)
def test_the_group_scaled_kernels_take_another_formats_policy(monkeypatch, tiled, arch):
    monkeypatch.setitem(FORMATS, "grouped_int8", DeviceFormat("GroupedInt8", "format.h"))
    operands = group_scaled.Operands("bf16", "grouped_int8", False, False, PLAIN)
    config = (
        group_scaled.TiledConfig(operands, 1) if tiled else group_scaled.SplitConfig(operands, 2, 2, False)
    )
    program = dataclasses.replace(config.program(), source=GROUPED_INT8 + config.program().source)
    own = {} if tiled else {"partials": 0, "split_length": 2048, "waves": 2, "batch_invariant": False}

    a, codes, k = integers(5, 320), integers(27, 320, dtype=torch.int8), 320
    scales = 2.0 ** (integers(27, 5, dtype=torch.float32) % 3)
    spec = GemmSpec(a, (codes * scales.repeat_interleave(64, 1)).bfloat16(), out_dtype=torch.float32)
    out, pack = torch.full((5, 27), torch.nan), group_scaled.OPERAND.packer(scale_group_stride=1, shuffled=0)
    packed = program.parameters.pack(
        result=Epilogue(spec.problem).packer()(spec, out),
        a=pack(codes=rows.rows(a), scales=0, scale_row_stride=0),
        b=pack(codes=rows.rows(codes), scales=scales.data_ptr(), scale_row_stride=5),
        k=k,
        rounding=0,
        **own,
    )
    with simulate(arch) as simulation:
        launcher(program, simulation.target, [1])(packed, a, codes, scales, out)
    check_result(out, spec, exact=True)
