"""A gemmcore plugin with one HIP kernel. Run this file to test it with no AMD GPU."""

import sys
from pathlib import Path

import gemmcore
from gemmcore import Dim, Kernel, Launch, Problem, Support, Target, Verified, hookimpl
from gemmcore.backends.rocm import Program, check_available, launcher

SUPPORT = Support(
    archs=("gfx90a", "gfx942", "gfx950"),
    formats=(("fp16", "fp16", "fp16"),),
    m=Dim(max=8),
    n=Dim(max=2**24),
    k=Dim(max=2**30),
)


def build(problem: Problem, target: Target) -> Launch:
    source = Path(__file__).with_name("dot.hip").read_text("utf-8")
    start = launcher(Program(source, "dot", threads=64, parameters="PPPi"), target, (problem.n, problem.m))
    return lambda spec, out: start(spec.a, spec.b, out, problem.k)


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
