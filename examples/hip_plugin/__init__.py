"""A gemmcore plugin with one HIP kernel. Run this file to test it with no AMD GPU."""

import sys
from pathlib import Path

import torch

import gemmcore
from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified, hookimpl
from gemmcore.backends.rocm import Epilogue, Program, check_available, launcher
from gemmcore.formats import stored
from gemmcore.jit import I32, POINTER, Struct

SUPPORT = Support(
    archs=("gfx90a", "gfx942", "gfx950"),
    formats=(("fp16", "fp16", "fp16"),),
    m=Dim(max=8),
    n=Dim(max=2**24),
    k=Dim(max=2**30),
    out=Access.any(),
    bias=Access.any(),
    epilogues=True,
)


def build(problem: Problem, target: Target) -> Launch:
    epilogue = Epilogue(problem)
    source = epilogue.source + Path(__file__).with_name("dot.hip").read_text("utf-8")
    fields = Struct(result=epilogue.struct, a=POINTER, b=POINTER, k=I32)
    start = launcher(Program(source, "dot", threads=64, parameters=fields), target, (problem.n, problem.m))
    pack, result = fields.packer(k=problem.k), epilogue.packer()

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = stored(spec.a).data_ptr(), stored(spec.b).data_ptr()
        start(pack(result=result(spec, out), a=a, b=b), spec, out)

    return launch


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    verified = (Verified("gfx942", "simulated"),)
    return [Kernel("example.hip", SUPPORT, build, 100, check_available=check_available, verified=verified)]


if __name__ == "__main__":
    from gemmcore.testing import check_kernel, simulate

    gemmcore.register(sys.modules[__name__])
    with simulate("gfx942"):
        outcomes = check_kernel("example.hip", "cpu")
    print(sum(outcome.status == "passed" for outcome in outcomes), "cases passed")
