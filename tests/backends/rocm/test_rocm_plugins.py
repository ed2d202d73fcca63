"""What a plugin's HIP kernel is given: named arguments, the epilogue, quantised activations and policies."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, integers, sampled

import gemmcore
from gemmcore import CompileError, GemmSpec, Kernel, LaunchError, Quantized, SpecError, Support, Verified
from gemmcore._selection.trust import Unchecked
from gemmcore.backends.rocm import Epilogue, Program, launcher, quantizing
from gemmcore.backends.rocm.formats import FORMATS, DeviceFormat
from gemmcore.backends.rocm.kernels import common
from gemmcore.backends.rocm.runtime import compiler
from gemmcore.jit import F32, I32, POINTER, Struct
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
    monkeypatch.setenv("GEMMCORE_DISABLE", "rocm.*")  # or what it refuses would compile our kernels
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


# Unsigned codes that count from -128, with an fp32 scale for each group.
OFFSET_INT8 = """
#include <gemmcore/formats/float16.h>
struct OffsetInt8 : FormatBase<8> {
  template <class To>
  static INLINE Vector decode(Codes<OffsetInt8, To> codes, Group) {
    const auto value = [&](int i) { return u8(codes[i / 4] >> i % 4 * 8) - 128.f; };
    return of_pairs<To>([&](int i) { return Float2{value(2 * i), value(2 * i + 1)}; });
  }
};
"""


@pytest.mark.parametrize(
    ("kernel", "arch"),
    sampled(
        [("rocm.decode_quant", "gfx942"), ("rocm.tiled_quant", "gfx942"), ("rocm.tiled_quant", "gfx950")],
        ("rocm.tiled_quant", "gfx942"),
    ),
)
def test_the_kernels_take_another_formats_policy(monkeypatch, kernel, arch):
    make = common.program

    def with_the_policy(*arguments, **config):
        program = make(*arguments, **config)
        return dataclasses.replace(program, source=OFFSET_INT8 + program.source)

    monkeypatch.setattr(common, "program", with_the_policy)
    monkeypatch.setitem(FORMATS, "int8", DeviceFormat("OffsetInt8", "format.h"))
    codes, scales = integers(27, 384, dtype=torch.int8), 2.0 ** (integers(27, 3, dtype=torch.float32) % 3)
    spec = GemmSpec(integers(5, 384), Quantized(codes, scales, "int8"), out_dtype=torch.float32)
    with simulate(arch):
        found = gemmcore.run(
            spec.replace(b=Quantized(codes ^ -128, scales, "int8"), kernel=Unchecked(kernel))
        )
    check_result(found, spec, exact=True)
